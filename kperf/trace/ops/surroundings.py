"""Finds the context of a recorded op's call in the trace."""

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
        # The ops by thread and start, so that those inside an op follow it.
        self._order = in_order(ranges, trace.per_range([isinstance(text, FrameworkOp) for text in trace.texts]))
        self._place = np.full(len(ranges), NONE)
        self._place[self._order] = np.arange(len(self._order))
        self._start, self._thread, self._text = (
            column[self._order] for column in (ranges.start, ranges.thread, ranges.text)
        )
        self._is_rocm = any(name.startswith("hip") for name in trace.call_names)
        self._passes: dict[int, tuple[list[int], list[tuple[Parameter, ...]]]] = {}

    def of(self, op_range: int, kernels: tuple[Symbol, ...]) -> Context:
        ranges = self._trace.ranges
        place = int(self._place[op_range])
        thread = int(ranges.thread[op_range])
        first, last = self._span(thread)
        after = place + 1 + int(self._start[place + 1 : last].searchsorted(ranges.end[op_range]))
        in_optimizer = bool(self._in_optimizer[place])
        if any(MULTI_TENSOR in kernel.name for kernel in kernels):
            kernels = tuple(map(from_rocm, kernels)) if self._is_rocm else kernels
            return Context(kernels, (), in_optimizer, self._parameters(thread, int(ranges.start[op_range])))
        following = self._ops(after, min(after + _NEIGHBOURS, last))
        preceding = self._ops(max(first, place - _NEIGHBOURS), place)[::-1]
        [op] = self._ops(place, place + 1)
        consumer = next(filter(recorded.tensors, following), None) if op.dims.startswith(b"[[],") else None
        return Context(kernels, self._ops(place + 1, after), in_optimizer, (), consumer, following + preceding)

    def _span(self, thread: int) -> tuple[int, int]:
        return int(self._thread.searchsorted(thread)), int(self._thread.searchsorted(thread, "right"))

    def _ops(self, first: int, last: int) -> tuple[FrameworkOp, ...]:
        texts = (self._trace.texts[index] for index in self._text[first:last].tolist())
        return tuple(text for text in texts if isinstance(text, FrameworkOp))

    @cached_property
    def _in_optimizer(self) -> np.ndarray:
        steps = self._trace.per_range([name_of(text).startswith(_OPTIMIZER) for text in self._trace.texts])
        return np.not_equal(open_at(outermost, self._trace.ranges, steps, Moments(self._thread, self._start)), NONE)

    def _parameters(self, thread: int, time: int) -> tuple[Parameter, ...]:
        """Those that got a gradient in the last backward pass before this time, or else in the first one after it."""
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
        # The program's thread waits while autograd's runs, so any op of its own lies between two passes.
        between = self._start[slice(*self._span(thread))]
        if (ranges.thread[rows] == thread).any():  # with one thread for both, only the optimizer parts them
            between = np.sort(self._start[self._in_optimizer])
        number = between.searchsorted(ranges.start[rows])
        parts = np.split(rows, np.flatnonzero(np.diff(number)) + 1)
        passes = [tuple(gradients[index] for index in ranges.text[part].tolist()) for part in parts]
        return [int(ranges.start[part[0]]) for part in parts], passes
