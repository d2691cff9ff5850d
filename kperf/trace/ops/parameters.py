"""The size of a list of tensors that is too long to be recorded, from the model's parameters and the op's kernels.

PyTorch's multi-tensor kernels give each block one chunk of one tensor. So their grids count the list's chunks,
and the parameters say how full those are.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kperf.records import dtypes
from kperf.trace.ops.arguments import Unknown
from kperf.trace.tables import Symbol

MULTI_TENSOR = "multi_tensor_apply"
_CHUNK = 65536
_THREADS = 512  # of a block
_MOST_BLOCKS = 320  # of one launch
_MOST_TENSORS = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}  # of one launch, by the number of lists that it is passed
_FEWEST_TENSORS = {**_MOST_TENSORS, 1: 60, 2: 60}  # at which a launch is full, if each tensor brings a scalar
_LARGER = 7  # built with CUDA 13, a launch takes so many times the blocks and the tensors
_LISTS = re.compile(r"Metadata<(?:[^,>]*(?:<\w+>)?, ?)?([1-5])>")
_FUNCTOR_TYPES = re.compile(r"Functor<((?:c10::complex<\w+>|[^,<>])+), ?([^,<>]+)")


class Parameter(NamedTuple):
    elements: int
    axes: int
    dtype: str


class Estimate(NamedTuple):
    elements: int
    assumption: str


def element_type(kernels: Sequence[Symbol]) -> str | None:
    """The type that a multi-tensor kernel was compiled for; of a copy's two, the narrower."""
    found = [
        dtypes.find(word) for kernel in kernels for pair in _FUNCTOR_TYPES.findall(kernel.name)[:1] for word in pair
    ]
    return min(filter(None, found), key=lambda name: dtypes.DTYPES[name].width, default=None)


def blocks(kernels: Sequence[Symbol]) -> list[int]:
    """Per launch, or nothing if the trace has no grids."""
    counts = [int(kernel.grid.partition("x")[0] or 0) for kernel in kernels]
    return counts if all(counts) else []


def from_rocm(kernel: Symbol) -> Symbol:
    """Some ROCm versions state a grid in threads. No launch there has as many blocks as one block has threads."""
    count = sum(blocks([kernel]))
    return kernel._replace(grid=str(count // _THREADS)) if count and count % _THREADS == 0 else kernel


def estimate(kernels: Sequence[Symbol], parameters: Sequence[Parameter], dtype: str) -> Estimate:
    """`kernels` are the call's multi-tensor launches."""
    if not kernels:
        raise Unknown("the trace does not record the shapes of so long a list of tensors")
    # An optimizer may keep copies of the parameters in a wider type.
    own = [parameter for parameter in parameters if parameter.dtype == dtype] or list(parameters)
    groups = {
        "the parameters": own,
        "the parameters with several axes": [each for each in own if each.axes > 1],
        "the parameters with one axis": [each for each in own if each.axes <= 1],
    }
    lists = int(match[1]) if (match := _LISTS.search(kernels[0].name)) else 1
    grids = blocks(kernels)
    for name, group in groups.items():
        if group and (_chunks(group) == sum(grids) if grids else _could_take(group, len(kernels), lists)):
            evidence = "its grids confirm" if grids else "its number of launches allows"
            elements = sum(each.elements for each in group)
            return Estimate(elements, f"its lists match {name} that got a gradient, as {evidence}")
    # Every launch but the last is full, either of tensors or of blocks.
    chunks = sum(grids) or (len(kernels) - 1 - len(own) // _FEWEST_TENSORS[lists]) * _MOST_BLOCKS
    if 0 < chunks <= _chunks(own):
        return Estimate(_emptiest(own, chunks), "its lists match the least of the parameters that its launches allow")
    if not grids:
        raise Unknown("its lists are too long to be recorded, and neither grids nor gradients show their size")
    # Only a tensor's last chunk can be short, and it holds an element at least.
    # Launches are of the larger kind unless one was full with fewer blocks than those hold.
    is_small = any(count == _MOST_BLOCKS or count < _LARGER * _FEWEST_TENSORS[5] for count in grids[:-1])
    most_tensors = _MOST_TENSORS[lists] * (1 if is_small and max(grids) <= _MOST_BLOCKS else _LARGER)
    full = sum(max(0, count - most_tensors) for count in grids)
    return Estimate(full * _CHUNK + chunks - full, "its lists hold the fewest elements that its grids allow")


def _chunks(parameters: Sequence[Parameter]) -> int:
    return sum(-(-parameter.elements // _CHUNK) for parameter in parameters)


def _could_take(parameters: Sequence[Parameter], launches: int, lists: int) -> bool:
    by_blocks = _chunks(parameters) / _MOST_BLOCKS
    count = len(parameters)
    return max(by_blocks, count / _MOST_TENSORS[lists]) <= launches <= by_blocks + count / _FEWEST_TENSORS[lists] + 1


def _emptiest(parameters: Sequence[Parameter], chunks: int) -> int:
    """The elements in so many of the parameters' chunks, taking the short ones first."""
    short = sorted(parameter.elements % _CHUNK for parameter in parameters if parameter.elements % _CHUNK)[:chunks]
    return sum(short) + (chunks - len(short)) * _CHUNK
