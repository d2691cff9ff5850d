"""Finds the context of a recorded op's call: its nested ops, its neighbours and the model's parameters."""

import math
from bisect import bisect_right
from functools import cached_property

import numpy as np

from kperf.trace.nesting import Moments, in_order, open_at, outermost
from kperf.trace.ops import recorded
from kperf.trace.ops.context import Context
from kperf.trace.ops.parameters import MULTI_TENSOR, Parameter, from_rocm
from kperf.trace.tables import NONE, FrameworkOp, Ints, Symbol, Trace, name_of

_GRADIENT = "torch::autograd::AccumulateGrad"
_OPTIMIZER = "Optimizer.step#"
_NEIGHBOURS = 12  # on each side


class Surroundings:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        ranges = trace.ranges
        # Sorted by thread and start, the ops nested in an op come right after it.
        self._order = in_order(ranges, trace.per_range([isinstance(text, FrameworkOp) for text in trace.texts]))
        self._position = np.full(len(ranges), NONE)
        self._position[self._order] = np.arange(len(self._order))
        self._start = ranges.start[self._order]
        self._thread = ranges.thread[self._order]
        self._text = ranges.text[self._order]
        self._is_rocm = any(name.startswith("hip") for name in trace.call_names)
        self._passes: dict[int, tuple[list[int], list[tuple[Parameter, ...]]]] = {}

    def of(self, op_range: int, kernels: tuple[Symbol, ...]) -> Context:
        ranges = self._trace.ranges
        position = int(self._position[op_range])
        thread = int(ranges.thread[op_range])
        first, last = self._thread_bounds(thread)
        after = position + 1 + int(self._start[position + 1 : last].searchsorted(ranges.end[op_range]))
        in_optimizer = bool(self._in_optimizer[position])
        if any(MULTI_TENSOR in kernel.name for kernel in kernels):
            kernels = tuple(map(from_rocm, kernels)) if self._is_rocm else kernels
            parameters = self._parameters(thread, int(ranges.start[op_range]))
            return Context(kernels, in_optimizer=in_optimizer, parameters=parameters)
        following = self._ops(after, min(after + _NEIGHBOURS, last))
        preceding = self._ops(max(first, position - _NEIGHBOURS), position)[::-1]
        [op] = self._ops(position, position + 1)
        consumer = next(filter(recorded.tensors, following), None) if op.dims.startswith(b"[[],") else None
        inner = self._ops(position + 1, after)
        return Context(kernels, inner, in_optimizer, consumer=consumer, neighbours=following + preceding)

    def _thread_bounds(self, thread: int) -> tuple[int, int]:
        return int(self._thread.searchsorted(thread)), int(self._thread.searchsorted(thread, "right"))

    def _ops(self, first: int, last: int) -> tuple[FrameworkOp, ...]:
        texts = (self._trace.texts[index] for index in self._text[first:last].tolist())
        return tuple(text for text in texts if isinstance(text, FrameworkOp))

    @cached_property
    def _in_optimizer(self) -> np.ndarray:
        steps = self._trace.per_range([name_of(text).startswith(_OPTIMIZER) for text in self._trace.texts])
        return np.not_equal(open_at(outermost, self._trace.ranges, steps, Moments(self._thread, self._start)), NONE)

    def _parameters(self, thread: int, time: int) -> tuple[Parameter, ...]:
        """Returns the parameters that got a gradient in the last backward pass before `time`, or else the first."""
        if thread not in self._passes:
            self._passes[thread] = self._backward_passes(thread)
        starts, passes = self._passes[thread]
        return passes[max(0, bisect_right(starts, time) - 1)] if passes else ()

    def _backward_passes(self, thread: int) -> tuple[list[int], list[tuple[Parameter, ...]]]:
        trace = self._trace
        ranges = self._trace.ranges
        gradients = {
            index: Parameter(math.prod(tensor.shape), len(tensor.shape), tensor.dtype)
            for index, text in enumerate(trace.texts)
            if isinstance(text, FrameworkOp) and text.name == _GRADIENT
            for tensor in recorded.tensors(text)[:1]
        }
        rows: Ints = np.flatnonzero(np.isin(ranges.text, list(gradients)))
        if not len(rows):
            return [], []
        rows = rows[np.argsort(ranges.start[rows], kind="stable")]
        # The main thread waits while the autograd thread runs, so any op on the main thread separates two passes.
        between = self._start[slice(*self._thread_bounds(thread))]
        if (ranges.thread[rows] == thread).any():  # if one thread does both, only the optimizer separates the passes
            between = np.sort(self._start[self._in_optimizer])
        number = between.searchsorted(ranges.start[rows])
        parts = np.split(rows, np.flatnonzero(np.diff(number)) + 1)
        passes = [tuple(gradients[index] for index in ranges.text[part].tolist()) for part in parts]
        return [int(ranges.start[part[0]]) for part in parts], passes
