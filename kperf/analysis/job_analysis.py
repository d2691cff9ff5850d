"""Analyses a job's runs together: each rank's step breakdown, the collectives, and the pace setter's findings."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from kperf.advice.advisor import JobReplay, rank_samples
from kperf.advice.step import Lateness
from kperf.analysis import findings
from kperf.analysis.lateness import lateness
from kperf.jobs import grouping, shares
from kperf.jobs.ceilings import Timed
from kperf.jobs.matching import match
from kperf.jobs.rank import Entries, Rank, machines
from kperf.jobs.traffic import Traffic, traffic
from kperf.jobs.warnings import warnings
from kperf.records import messages
from kperf.records.names import natural
from kperf.records.runs import RankStep, Regime, Run
from kperf.records.sample import SampleStep
from kperf.records.steps import Lane
from kperf.replay.ranks import Rendezvous
from kperf.replay.regime import RankSamples
from kperf.roofline.hardware import Catalog
from kperf.trace import vocabulary
from kperf.trace.tables import NONE

# Only the ranks that wait least are replayed with the pace setter, since the others delay nobody.
_STRAGGLERS_REPLAYED = 2
_OTHERS_REPLAYED = 3
_NUMBERED = "The files have no rank numbers, so the ranks are numbered in order of file name and device."


def _rank_lanes(run: Run) -> list[Lane]:
    """Returns the lanes that count as ranks: those with collectives, or else those with a rank number, or else all."""
    lanes = sorted(run.lanes, key=lambda lane: (lane.device, lane.process))
    return [lane for lane in lanes if lane.collectives] or [lane for lane in lanes if lane.rank is not None] or lanes


def candidate(runs: Iterable[Run], job_id: int | None = None) -> grouping.Candidate:
    """Returns one candidate job for runs that are known to belong together."""
    candidates = []
    for run in runs:
        if lanes := _rank_lanes(run):
            logs = [messages.unpack(lane.log) for lane in lanes]
            candidates.append(grouping.Candidate.of(run.id, run.path, lanes[0].rank, lanes[0].world_size, logs))
    first, *others = candidates
    for other in others:
        first.merge(other)
    first.job_id = job_id
    return first


def grouped(
    runs: Iterable[Run], stored: Sequence[grouping.Candidate] = (), is_asked: bool = False
) -> list[grouping.Candidate]:
    """Returns the jobs that these runs form with each other and with the stored jobs.

    `is_asked` means that the user declared them to be one job.
    """
    new = [candidate([run]) for run in runs if run.lanes and (is_asked or run.communicates)]
    groupable = [job for job in new if is_asked or job.ranks]
    alone = [job for job in new if not is_asked and not job.ranks]  # with no rank numbers, they cannot be matched
    return grouping.candidates([*stored, *groupable], is_asked) + alone


def regime_of(run: Run, rank: RankStep) -> Regime:
    return next(regime for regime in run.regimes if regime.line == rank.line)


class Job:
    def __init__(self, runs: Sequence[Run], load_run: Callable[[int], Run]) -> None:
        """`runs` may be outlines, with no rows or samples.

        `load_run` returns a whole run by its id. It is called only for the few ranks that are examined in detail.
        """
        self.runs = {run.id: run for run in runs}
        self._load_run = cache(load_run)
        lanes = [(run, lane) for run in runs for lane in _rank_lanes(run)]
        self.is_numbered = any(lane.rank is None for _, lane in lanes)  # by kperf, since the files have no rank numbers
        lanes.sort(key=lambda pair: (natural(pair[0].name) if self.is_numbered else [], pair[1].rank or 0))
        self.world_size = None if self.is_numbered else lanes[0][1].world_size
        self.ranks = []
        self._is_cut = False
        self._lines = []
        machine_of = machines([lane for _, lane in lanes])
        for index, (run, lane) in enumerate(lanes):
            log = messages.unpack(lane.log)
            number = index if self.is_numbered else lane.rank or 0
            self.ranks.append(Rank(number, lane.host, run.id, log.messages, Entries.of(log), machine_of[index]))
            self._is_cut |= log.is_cut
            lane_lines = [
                shares.Line(index, position, line.regime, line.steps, line.span_us, line.busy_us, line.comm_us)
                for position, line in enumerate(run.timelines)
                if line.span_us and (line.process, line.device) == (lane.process, lane.device)
            ]
            self._lines += [line for line in lane_lines if line.steps] or lane_lines
        self.matched = match(self.ranks, self.world_size)
        self.is_complete = self.world_size in (None, len(self.ranks))

    @cached_property
    def steps(self) -> list[RankStep]:
        """Each rank's step in each regime. The longest regime decides which rank sets the pace."""
        by_regime = defaultdict(list)
        by_rank = defaultdict(list)
        for line in self._lines:
            by_regime[line.regime].append(line)
            by_rank[line.rank].append(line)
        steps = []
        pace_rank = None
        for lines in sorted(by_regime.values(), key=lambda lines: -sum(line.span_us for line in lines)):
            parts = [shares.share(line, self.ranks[line.rank], self.matched, by_rank[line.rank]) for line in lines]
            stragglers = shares.stragglers(lines, parts)
            if pace_rank is None:
                pace_rank = lines[shares.pace(lines, parts, stragglers)].rank
            for index, (line, part) in enumerate(zip(lines, parts, strict=True)):
                rank = self.ranks[line.rank]
                place = (rank.run_id, line.position, line.regime, rank.number, rank.host)
                steps.append(RankStep._make((*place, *part[:-1], line.rank == pace_rank, index in stragglers)))
        return steps

    @property
    def pace(self) -> Run | None:
        """The whole run of the rank that sets the pace."""
        run_id = next((step.run_id for step in self.steps if step.sets_pace), None)
        return None if run_id is None else replace(self._load_run(run_id), ranks=self.steps)

    def collectives(self, catalog: Catalog, timed: Sequence[Timed]) -> list[Traffic]:
        hardware = Counter(row.hardware for row in (self.pace.rows if self.pace else ())).most_common(1)
        profile = catalog.profiles.get(hardware[0][0] or "") if hardware else None
        return traffic(self.ranks, self.matched, self.is_complete and len(self.ranks) > 1, profile, timed)

    def notes(self) -> list[str]:
        notes = warnings(self.ranks, self.matched, self.world_size, self._is_cut)
        if self.is_numbered and len({rank.run_id for rank in self.ranks}) > 1:
            return [*notes, _NUMBERED]
        return notes

    def advised(self, catalog: Catalog) -> Run | None:
        """Returns the run that sets the pace, with findings from replaying the ranks together."""
        replays = {step.line: replay for step in self.steps if step.sets_pace and (replay := self.replay(step))}
        return self.pace and findings.with_findings(self.pace, catalog, replays)

    def replay(self, pace: RankStep) -> JobReplay | None:
        """Returns None unless this rank's collectives are matched with those of another rank that has samples."""
        regime_steps = [step for step in self.steps if step.regime == pace.regime and step.wait_us is not None]
        regime_steps.sort(key=lambda step: (step.wait_us, step.rank))
        if pace not in regime_steps:
            return None
        stragglers = [step for step in regime_steps if step.is_straggler][:_STRAGGLERS_REPLAYED]
        others = [step for step in regime_steps if not step.is_straggler][:_OTHERS_REPLAYED]
        pace_samples = self._samples(pace)
        peer_samples = [samples for step in stragglers + others if step != pace and (samples := self._samples(step))]
        if not pace_samples or not peer_samples:
            return None
        late = lateness_among(regime_steps, self.runs, self._load_run)
        return JobReplay([pace_samples, *peer_samples], late, self.is_complete)

    def _samples(self, step: RankStep) -> RankSamples | None:
        """Returns the rank's samples with their collectives. None if it has no samples, or its log ends too early."""
        run = self._load_run(step.run_id)
        if not (samples := rank_samples(regime_of(run, step))):
            return None
        index = next(index for index, rank in enumerate(self.ranks) if rank.number == step.rank)
        rendezvous = []
        for sample in samples.samples:
            by_launch = self._rendezvous(index, step, sample, run)
            if by_launch is None:
                return None
            rendezvous.append(by_launch)
        return samples._replace(rendezvous=rendezvous, is_late=step.is_straggler)

    def _rendezvous(self, index: int, step: RankStep, sample: SampleStep, run: Run) -> dict[int, Rendezvous] | None:
        """Returns the sample's matched collectives by launch, or None if the log has a different number of them."""
        rank = self.ranks[index]
        transfer_ns = self.matched.transfer[index]
        is_collective = [kernel.kind == "kernel" and vocabulary.is_collective(kernel.name) for kernel in sample.kernels]
        launches = [
            number
            for number, launch in enumerate(sample.launches)
            if is_collective[launch.kernel] and run.rows[launch.measurement].regime == step.regime
        ]
        entries = np.flatnonzero((rank.entries.line == step.line) & (rank.entries.step == sample.number)).tolist()
        entries = entries[sample.collectives_before :]
        if sample.is_part:
            entries = entries[: len(launches)]
        if len(launches) != len(entries):
            return None
        exposed_ns = rank.entries.exposed_in_last(np.maximum(transfer_ns, 0))
        by_launch = {}
        count_by_group = Counter[int]()
        for launch, entry in zip(launches, entries, strict=True):
            if transfer_ns[entry] == NONE:
                continue
            # The ranks' samples may be different steps, so a collective is identified by its position in the step.
            group = int(self.matched.group[index][entry])
            count_by_group[group] += 1
            message = rank.messages[rank.entries.message[entry]]
            transfer_us = int(transfer_ns[entry]) / 1e3
            exposed_us = int(exposed_ns[entry]) / 1e3
            by_launch[launch] = Rendezvous(
                group, count_by_group[group], message.kind, message.bytes, transfer_us, exposed_us
            )
        return by_launch


def lateness_among(steps: Sequence[RankStep], runs: dict[int, Run], load_run: Callable[[int], Run]) -> Lateness | None:
    """Returns why the worst straggler is late. `steps` are of one regime, and `runs` contain their timelines."""
    timelines = [(step, runs[step.run_id].timelines[step.line]) for step in steps]
    return lateness(timelines, lambda step: regime_of(load_run(step.run_id), step))
