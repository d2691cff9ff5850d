"""Estimates the size of a tensor list that is too long to be recorded, from the parameters and the op's kernels.

PyTorch's multi-tensor kernels give each block one chunk of one tensor. So their grids count the list's chunks, and the
parameters say how full those are.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from kperf.records import dtypes
from kperf.trace.ops.arguments import Unknown
from kperf.trace.tables import Symbol

MULTI_TENSOR = "multi_tensor_apply"
# These are the constants of PyTorch's `multi_tensor_apply`.
_CHUNK_ELEMENTS = 65536
_BLOCK_THREADS = 512
_MAX_BLOCKS = 320  # per launch
_MAX_TENSORS = {1: 110, 2: 64, 3: 48, 4: 36, 5: 30}  # per launch, by the number of tensor lists
_MIN_TENSORS_WHEN_FULL = {**_MAX_TENSORS, 1: 60, 2: 60}  # a launch fills up sooner if each tensor has a scalar
_CUDA_13_SCALE = 7  # built with CUDA 13, a launch takes this many times the blocks and the tensors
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
    """Returns the dtype that a multi-tensor kernel was compiled for. For a copy, that is the smaller of its two."""
    types = [
        dtypes.find(word) for kernel in kernels for pair in _FUNCTOR_TYPES.findall(kernel.name)[:1] for word in pair
    ]
    return min(filter(None, types), key=lambda name: dtypes.DTYPES[name].width, default=None)


def blocks(kernels: Sequence[Symbol]) -> list[int]:
    """Returns the number of blocks in each launch, or [] if the trace has no grids."""
    counts = [int(kernel.grid.partition("x")[0] or 0) for kernel in kernels]
    return counts if all(counts) else []


def from_rocm(kernel: Symbol) -> Symbol:
    """Returns the kernel with its grid in blocks, since some ROCm versions report it in threads.

    No launch on ROCm has as many blocks as a block has threads, so the two cannot be confused.
    """
    count = sum(blocks([kernel]))
    return kernel._replace(grid=str(count // _BLOCK_THREADS)) if count and count % _BLOCK_THREADS == 0 else kernel


def estimate(kernels: Sequence[Symbol], parameters: Sequence[Parameter], dtype: str) -> Estimate:
    """Returns the estimated elements per tensor list. `kernels` are the call's multi-tensor launches."""
    if not kernels:
        raise Unknown("its tensor list is too long for the profiler to record the shapes")
    # An optimizer may keep copies of the parameters in a higher precision.
    candidates = [parameter for parameter in parameters if parameter.dtype == dtype] or list(parameters)
    groups = {
        "the parameters": candidates,
        "the parameters with several axes": [parameter for parameter in candidates if parameter.axes > 1],
        "the parameters with one axis": [parameter for parameter in candidates if parameter.axes <= 1],
    }
    lists = int(match[1]) if (match := _LISTS.search(kernels[0].name)) else 1
    grids = blocks(kernels)
    for name, group in groups.items():
        if group and (_chunks(group) == sum(grids) if grids else _fits_launch_count(group, len(kernels), lists)):
            evidence = "its grids confirm" if grids else "its number of launches allows"
            elements = sum(parameter.elements for parameter in group)
            return Estimate(elements, f"its lists match {name} that got a gradient, as {evidence}")
    # Every launch but the last is full, either of tensors or of blocks.
    chunks = sum(grids) or (len(kernels) - 1 - len(candidates) // _MIN_TENSORS_WHEN_FULL[lists]) * _MAX_BLOCKS
    if 0 < chunks <= _chunks(candidates):
        return Estimate(
            _min_elements(candidates, chunks), "its lists hold the smallest parameters that its launches allow"
        )
    if not grids:
        raise Unknown("its lists are too long to be recorded, and neither grids nor gradients show their size")
    # Only a tensor's last chunk can be short, and it holds at least one element. Assume the larger launches of CUDA 13,
    # unless a launch was full with fewer blocks than those hold.
    is_small = any(count == _MAX_BLOCKS or count < _CUDA_13_SCALE * _MIN_TENSORS_WHEN_FULL[5] for count in grids[:-1])
    max_tensors = _MAX_TENSORS[lists] * (1 if is_small and max(grids) <= _MAX_BLOCKS else _CUDA_13_SCALE)
    full_chunks = sum(max(0, count - max_tensors) for count in grids)
    return Estimate(
        full_chunks * _CHUNK_ELEMENTS + chunks - full_chunks, "its lists hold the fewest elements that its grids allow"
    )


def _chunks(parameters: Sequence[Parameter]) -> int:
    return sum(-(-parameter.elements // _CHUNK_ELEMENTS) for parameter in parameters)


def _fits_launch_count(parameters: Sequence[Parameter], launches: int, lists: int) -> bool:
    by_blocks = _chunks(parameters) / _MAX_BLOCKS
    count = len(parameters)
    return (
        max(by_blocks, count / _MAX_TENSORS[lists]) <= launches <= by_blocks + count / _MIN_TENSORS_WHEN_FULL[lists] + 1
    )


def _min_elements(parameters: Sequence[Parameter], chunks: int) -> int:
    """Returns the fewest elements that this many of the parameters' chunks can hold, taking short chunks first."""
    short = sorted(
        parameter.elements % _CHUNK_ELEMENTS for parameter in parameters if parameter.elements % _CHUNK_ELEMENTS
    )[:chunks]
    return sum(short) + (chunks - len(short)) * _CHUNK_ELEMENTS
