"""Replays a regime: each of its samples, weighted by how often its like occurs."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

from kperf.records.sample import SampleStep
from kperf.replay import ranks
from kperf.replay.constants import OVERHEAD
from kperf.replay.edits import Edit
from kperf.replay.engine import Played
from kperf.replay.fitting import shortened
from kperf.replay.program import Program, program
from kperf.replay.ranks import Counterparts, RankProgram, Rendezvous

_MOST_BEFORE = 3  # usual steps before a rarer one
_STARVED = 0.25  # of the step
_HANDOVER_US = 3000  # taking over a batch that is ready took up to 2 ms
_PACES = [2 ** (step / 32) for step in range(-128, 65)]
_CLOSE = 1.03  # two timings of one step differ by so much


class RankSamples(NamedTuple):
    samples: Sequence[SampleStep]
    steps: int  # of its regime; 0 for a trace with none, whose samples are all of it
    has_stall: bool = False  # its only step has one, which is left out
    rendezvous: Sequence[Mapping[int, Rendezvous]] = ()  # per sample, where its job is replayed
    is_late: bool = False


class Replay:
    """Edits are made for the first rank, one for each of its samples."""

    def __init__(self, job: Sequence[RankSamples], lead_us: float = 0) -> None:
        """`lead_us` is how far the late ranks are behind."""
        own = job[0]
        self.weights, self.lead_us = [sample.weight for sample in own.samples], lead_us
        self.ranks = [[_part(rank, own, index) for index in range(len(own.samples))] for rank in job]
        self._is_late = [rank.is_late for rank in job]
        self._traced_us = sum(sample.weight * (sample.end - sample.begin) for sample in own.samples) / 1e3
        self._starved = [_starved(sample, self._traced_us) for sample in own.samples]
        self._unedited: dict[tuple[tuple[int, ...], float], float] = {}
        if timed_us := own.samples[0].timed_us:
            self._set_pace(self._fitted_pace(timed_us))

    def _set_pace(self, pace: float) -> None:
        self.ranks = [[replace(p, program=replace(p.program, pace=pace)) for p in parts] for parts in self.ranks]
        self._unedited = {}

    def _fitted_pace(self, timed_us: float) -> float:
        """The profiler's cost is an estimate. A timed step is better, so the host's pace is chosen to give that.

        It is changed no further than the step responds: one that waits for the GPU says little about its host.
        """

        def mean_us(pace: float) -> float:
            probe = copy(self)
            probe._set_pace(pace)
            return probe.mean_us([Edit()] * len(self.weights), OVERHEAD.likely)

        estimate_us = mean_us(1)
        if timed_us < estimate_us:
            target_us = max(timed_us, _CLOSE * mean_us(_PACES[0]))
            is_far = _CLOSE * target_us < estimate_us
        else:
            target_us = min(timed_us, mean_us(_PACES[-1]) / _CLOSE)
            is_far = target_us > _CLOSE * estimate_us
        return _PACES[bisect_left(_PACES, target_us, key=mean_us)] if is_far else 1

    @property
    def programs(self) -> list[Program]:
        return [part.program for part in self.ranks[0]]

    def mean_us(self, edits: Sequence[Edit], profiler: float) -> float:
        """A rare step is played after some usual ones, since it may hide behind the work that they have queued."""
        usual_us = self._period_us((0,), edits, profiler)
        total_us = self.weights[0] * usual_us
        for index, weight in enumerate(self.weights[1:], 1):
            before = min(int(self.weights[0] / weight + 1e-9), _MOST_BEFORE)
            total_us += weight * (self._period_us((*[0] * before, index), edits, profiler) - before * usual_us)
        return max(total_us, self.busiest_stream_us(edits) if len(edits) > 1 else 0, self._workers_us(edits))

    def _workers_us(self, edits: Sequence[Edit]) -> float:
        """A loader's workers that fall behind set the pace, however quick the rest of the step becomes."""
        left = [edit.pauses.get(call, 1.0) for edit, calls in zip(edits, self._starved, strict=True) for call in calls]
        return self._traced_us * min(left, default=0)

    def played(self, index: int, edits: Sequence[Edit], profiler: float) -> Played:
        """One sample of the first rank, as if every step were like it."""
        found = ranks.played(self.ranks, [index], edits, profiler)[0]
        period_us = self._period_us((index,), edits, profiler)
        # A straggler that is on time is worked out from the other ranks, and not played.
        return shortened(found, period_us) if period_us < found.period_us else found._replace(period_us=period_us)

    def _period_us(self, cycle: tuple[int, ...], edits: Sequence[Edit], profiler: float) -> float:
        is_unedited = all(edits[index] == Edit() for index in cycle)
        if is_unedited and (cycle, profiler) in self._unedited:
            return self._unedited[cycle, profiler]
        period_us = max(each.period_us for each in ranks.played(self.ranks, cycle, edits, profiler))
        if edits[0].on_time and not all(self._is_late):
            quick = [parts for parts, is_late in zip(self.ranks, self._is_late, strict=True) if not is_late]
            # Without a stage, a pipeline would lose its bubbles too. So no more is won than the straggler is behind.
            without_us = max(each.period_us for each in ranks.played(quick, cycle, edits, profiler))
            period_us = max(without_us, period_us - self.lead_us * len(cycle) / sum(self.weights))
        if is_unedited:
            self._unedited[cycle, profiler] = period_us
        return period_us

    def busiest_stream_us(self, edits: Sequence[Edit]) -> float:
        """No mean step is shorter, though two rare classes could both hide in the same slack of the usual steps."""
        busy_us: dict[int, float] = defaultdict(float)
        for part, weight, edit in zip(self.ranks[0], self.weights, edits, strict=True):
            for index, task in enumerate(part.program.tasks):
                if index not in edit.moved and index not in part.rendezvous:
                    busy_us[task.stream] += weight * max(
                        edit.durations.get(index, task.duration_us) + min(task.gap_us, 0), 0
                    )
        return max(busy_us.values(), default=0)


def _starved(sample: SampleStep, step_us: float) -> list[int]:
    """The host calls that come after a long wait for a loader's worker processes."""
    starts, least_ns = [call.start for call in sample.host_calls], 1e3 * max(_STARVED * step_us, _HANDOVER_US)
    loaders = (each for each in sample.ranges if sample.texts[each.text].kind == "loader" and each.duration > least_ns)
    waits = (each for each in loaders if "MultiProcessing" in sample.texts[each.text].name)
    return [bisect_left(starts, each.start + each.duration // 2) for each in waits]


def _part(rank: RankSamples, pace: RankSamples, index: int) -> RankProgram:
    """The rank's sample that is most like one of the rank that sets the pace."""
    wanted = pace.samples[index]
    if not rank.rendezvous:
        return RankProgram(_program(wanted, rank, is_in_a_job=False))

    def unlikeness(own: int) -> tuple[int, int]:
        length = rank.samples[own].end - rank.samples[own].begin
        return abs(len(rank.rendezvous[own]) - len(pace.rendezvous[index])), abs(length - wanted.end + wanted.begin)

    own = index if rank is pace else min(range(len(rank.samples)), key=unlikeness)
    counterparts = None if rank is pace else Counterparts.of(wanted, rank.samples[own])
    return RankProgram(_program(rank.samples[own], rank, is_in_a_job=True), rank.rendezvous[own], counterparts)


def _program(sample: SampleStep, rank: RankSamples, is_in_a_job: bool) -> Program:
    found, length_us = program(sample), (sample.end - sample.begin) / 1e3
    [traced] = ranks.played([[RankProgram(found)]], [0], [Edit()], 0)
    # A host whose step ends just when its GPU's does was waiting for it, even if no traced call shows that.
    after_us = (sample.end - max(launch.start + launch.duration for launch in sample.launches)) / 1e3
    if rank.steps <= 1 or traced.period_us >= 1.02 * length_us or (is_in_a_job and after_us < 0.02 * length_us):
        found = found.without_tail(sample)
    return found.without_stall() if rank.has_stall else found
