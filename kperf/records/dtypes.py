"""Element types: their spellings, sizes and peak classes."""

import re
from functools import lru_cache
from typing import NamedTuple

from kperf.errors import KperfError, suggest


class DType(NamedTuple):
    width: float  # bytes per element, with the block scales that the format prescribes
    peak_class: str  # of a GEMM in this dtype
    spellings: str


DTYPES = {
    "fp64": DType(8, "fp64", "f64 float64 double"),
    "fp32": DType(4, "fp32", "f32 float32 float"),
    "tf32": DType(4, "tf32", "tfloat32"),
    "bf16": DType(2, "bf16", "bfloat16"),
    "fp16": DType(2, "fp16", "f16 float16 half"),
    "fp8": DType(1, "fp8", "f8 float8 e4m3 e5m2 float8e8m0fnu"),
    "mxfp8": DType(1 + 1 / 32, "fp8", ""),
    "fp4": DType(1 / 2, "fp4", "f4 float4 e2m1 float4e2m1fnx2"),
    "nvfp4": DType(1 / 2 + 1 / 16, "fp4", ""),
    "mxfp4": DType(1 / 2 + 1 / 32, "fp4", ""),
    "int64": DType(8, "int64", "i64 long longint longlong"),
    "int32": DType(4, "int32", "i32 int"),
    "int16": DType(2, "int16", "i16 short shortint"),
    "int8": DType(1, "int8", "i8 s8 char signedchar"),
    "int4": DType(1 / 2, "int4", "i4 s4 uint4 u4"),
    "int3": DType(3 / 8, "int4", ""),
    "int2": DType(1 / 4, "int4", ""),
    "nf4": DType(1 / 2, "int4", ""),
    "uint64": DType(8, "int64", "u64 longunsignedint unsignedlong"),
    "uint32": DType(4, "int32", "u32 unsignedint"),
    "uint16": DType(2, "int16", "u16 shortunsignedint unsignedshort"),
    "uint8": DType(1, "int8", "u8 byte unsignedchar"),
    "bool": DType(1, "int8", ""),
    "c64": DType(8, "fp32", "complex64 complex<float>"),
    "c128": DType(16, "fp64", "complex128 complex<double>"),
}
# GGML's types, as the bytes and the elements of one block. llama.cpp multiplies them as 8-bit integers.
_GGML_BLOCKS = {
    **{"q1_0": (18, 128), "q4_0": (18, 32), "q4_1": (20, 32), "q5_0": (22, 32), "q5_1": (24, 32), "q8_0": (34, 32)},
    **{"q8_1": (36, 32), "q2_K": (84, 256), "q3_K": (110, 256), "q4_K": (144, 256), "q5_K": (176, 256)},
    **{"q6_K": (210, 256), "q8_K": (292, 256), "iq1_s": (50, 256), "iq1_m": (56, 256), "iq2_xxs": (66, 256)},
    **{"iq2_xs": (74, 256), "iq2_s": (82, 256), "iq3_xxs": (98, 256), "iq3_s": (110, 256), "iq4_nl": (18, 32)},
    **{"iq4_xs": (136, 256), "tq1_0": (54, 256), "tq2_0": (66, 256)},
}
DTYPES |= {name: DType(size / values, "int8", "") for name, (size, values) in _GGML_BLOCKS.items()}
COMPLEX = ("c64", "c128")
_BY_SPELLING = {word.lower(): name for name, dtype in DTYPES.items() for word in (name, *dtype.spellings.split())}


@lru_cache(maxsize=1024)
def find(spelling: str) -> str | None:
    """Returns the canonical name, or None: `c10::BFloat16` and `torch.bfloat16` are both `bf16`."""
    word = re.sub(r"^(torch\.|c10::|at::|__nv_|__)|[\s_]", "", spelling.strip().lower())
    if re.fullmatch(r"(fp8|f8|float8)?e[45]m[23](fn)?(uz)?", word):
        return "fp8"
    # GGML's names must keep their underscores, or a label such as q40 would match a type.
    return _BY_SPELLING.get(word) or _BY_SPELLING.get(spelling.strip().lower())


def is_block_quantized(name: str) -> bool:
    """Returns whether the dtype is one of GGML's, or MXFP4: each small block of weights has its own scale."""
    return name in _GGML_BLOCKS or name == "mxfp4"


def canonical(spelling: str) -> str:
    if name := find(spelling):
        return name
    raise KperfError(f"unknown type {spelling!r}{suggest(spelling, _BY_SPELLING)}")


def kind(name: str) -> int:
    """Returns the dtype's rank in PyTorch's type promotion: bool, integer, floating point, complex."""
    if name == "bool":
        return 0
    if "int" in name:
        return 1
    return 3 if name in COMPLEX else 2


def is_floating(name: str) -> bool:
    return kind(name) > kind("int64")


def promoted(names: list[str]) -> str:
    """Returns the dtype that PyTorch promotes tensors of these dtypes to."""
    widest = max(names, key=lambda name: (kind(name), DTYPES[name].width))
    # In each of these pairs, neither dtype can represent the other.
    for pair, wider in (({"bf16", "fp16"}, "fp32"), ({"int8", "uint8"}, "int16"), ({"c64", "fp64"}, "c128")):
        if widest in pair and pair <= set(names):
            return wider
    return widest
