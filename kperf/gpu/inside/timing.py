"""Times the program's steps in blocks, with no profiler, until the step has settled."""

import time
from collections.abc import Callable
from statistics import median
from typing import NamedTuple

BLOCKS = 3  # the last this many blocks give the step
MIN_BLOCK_STEPS = 4  # so that work which recurs every few steps is included
_MIN_BLOCK_S = 0.3
_SETTLED_RATIO = 1.1  # of the slowest of those blocks to the fastest
# A step that keeps varying is given up on after this many blocks or seconds.
_MAX_BLOCKS = 9
_MAX_SETTLING_S = 8
_LONG_STEP_RATIO = 4  # to the median step


class Block(NamedTuple):
    """Means per step."""

    step_us: float
    loader_us: float  # the host was blocked in a data loader


def _period(steps_s: list[float]) -> int | None:
    """Returns the distance of the last three long steps if it is constant, as with the rollouts of a policy."""
    limit_s = _LONG_STEP_RATIO * median(steps_s)
    long_steps = [index for index, step_s in enumerate(steps_s) if step_s > limit_s]
    if len(long_steps) < 3:
        return None
    first, second, third = long_steps[-3:]
    return third - second if third - second == second - first > 1 else None


class BlockTimer:
    """It synchronizes only between blocks, so the host runs ahead of the GPU as usual."""

    def __init__(self, synchronize: Callable[[], None], loader_seconds: Callable[[], float], workers: int) -> None:
        self.synchronize = synchronize
        self.loader_seconds = loader_seconds
        # Workers deliver their batches in bursts, so a block has a whole number of those.
        self.block_unit = -(-MIN_BLOCK_STEPS // workers) * workers if workers else MIN_BLOCK_STEPS
        self.blocks: list[Block] = []
        self.steps_s: list[float] = []  # on the host
        self.period: int | None = None  # the number of steps after which a long one recurs
        synchronize()
        self.start_s = self.last_step_s = time.perf_counter()
        self._begin_block(self.start_s)

    def _begin_block(self, now_s: float) -> None:
        self.block_steps = 0
        self.block_start_s = now_s
        self.loader_start_s = self.loader_seconds()

    def _end_block(self, now_s: float) -> None:
        times_s = now_s - self.block_start_s, self.loader_seconds() - self.loader_start_s
        self.blocks.append(Block(*(1e6 * time_s / self.block_steps for time_s in times_s)))
        self._begin_block(now_s)

    def count_step(self) -> bool:
        """Returns whether the timing is complete."""
        self.block_steps += 1
        now_s = time.perf_counter()
        self.steps_s.append(now_s - max(self.last_step_s, self.block_start_s))
        self.last_step_s = now_s
        if self.block_steps % self.block_unit or self.last_step_s <= self.block_start_s + _MIN_BLOCK_S:
            return False
        self.synchronize()
        self._end_block(time.perf_counter())
        if not self.period and (period := _period(self.steps_s)) and self.block_unit % period:
            self.block_unit = self.period = period
            self.blocks.clear()  # each held a different share of the long steps
        if len(self.blocks) < BLOCKS:
            return False
        return self.is_settled() or len(self.blocks) >= _MAX_BLOCKS or self.elapsed_s() > _MAX_SETTLING_S

    def end_early(self) -> None:
        """Counts the unfinished block of a program that is exiting."""
        if self.block_steps >= MIN_BLOCK_STEPS:
            self._end_block(self.last_step_s)

    def elapsed_s(self) -> float:
        return self.last_step_s - self.start_s

    def is_settled(self) -> bool:
        steps_us = [block.step_us for block in self.blocks[-BLOCKS:]]
        return max(steps_us) <= _SETTLED_RATIO * min(steps_us)

    def median_block(self) -> Block:
        last = sorted(self.blocks[-BLOCKS:])
        return last[(len(last) - 1) // 2]
