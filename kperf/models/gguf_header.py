"""Reads the keys and the tensor list of a GGUF file. The file is mapped, and the tensors' data is never touched."""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFReader, GGUFValueType

from kperf.errors import InputError
from kperf.models.config_keys import LARGEST_SIZE, MOST_LAYERS
from kperf.parsing import files
from kperf.records import dtypes


class Tensor(NamedTuple):
    shape: tuple[int, ...]  # the inputs first, then the outputs, then the experts
    dtype: str
    values: int
    bytes: int


class _Reader(GGUFReader):
    """A reader that skips long lists. A tokenizer's would take many seconds to parse, and a corrupt length forever."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        order = "<" if self.endianess.name == "LITTLE" else ">"
        data = self.data.data
        kind, count = struct.unpack_from(f"{order}IQ", data, orig_offs)
        if count <= MOST_LAYERS:
            return super()._get_field_parts(orig_offs, raw_type)
        end = orig_offs + 12
        if count > LARGEST_SIZE:
            raise ValueError(f"a list has {count} entries")
        if kind == GGUFValueType.STRING:
            for _ in range(count):
                end += 8 + struct.unpack_from(f"{order}Q", data, end)[0]
        else:
            end += count * self.gguf_scalar_to_np[GGUFValueType(kind)]().itemsize
        return end - orig_offs, [], [], []


class _HeaderReader(_Reader):
    """A reader for the first part of a file, which lacks the tensors' data."""

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
        if offset >= getattr(self, "data_offset", math.inf):
            return np.broadcast_to(np.zeros(1, dtype), int(count))
        return super()._get(offset, dtype, count, override_order)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    try:
        with files.reading(path):
            reader = (_HeaderReader if path.name.lower().endswith(".gguf.head") else _Reader)(path)
        keys = {name: field.contents() for name, field in reader.fields.items() if not name.startswith("tokenizer.")}
    except (ValueError, LookupError, OverflowError, RecursionError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            problem = "has a type of tensor that the gguf package does not know; run `pip install -U gguf`"
        else:
            problem = f"is truncated, or is not a GGUF file ({error!s:.80}); download it again"
        raise InputError.at(path, None, problem) from error
    tensors = {}
    for tensor in reader.tensors:
        if (dtype := dtypes.find(tensor.tensor_type.name)) is None:
            raise InputError.at(
                path, None, f"{tensor.name} has the type {tensor.tensor_type.name}, which kperf does not know"
            )
        shape = tuple(map(int, tensor.shape))
        if not shape or not all(shape):
            raise InputError.at(path, None, f"{tensor.name} is empty; convert the model again")
        tensors[tensor.name] = Tensor(shape, dtype, tensor.n_elements, tensor.n_bytes)
    return keys, tensors
