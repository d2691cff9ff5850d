"""What the runs of one job say together: each rank's share of the step, the collectives, and the pace's findings."""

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
from kperf.jobs.rank import Entries, Rank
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

_STRAGGLERS, _OTHERS = 2, 3  # are replayed with the pace: those that wait least, since the rest hold nobody up
_NUMBERED = "The files do not say which ranks they are, so they are numbered in the order of their names and devices."


def _rank_lanes(run: Run) -> list[Lane]:
    """The lanes that communicate, or else the one that the file calls a rank, or else all."""
    lanes = sorted(run.lanes, key=lambda lane: (lane.device, lane.process))
    return [lane for lane in lanes if lane.collectives] or [lane for lane in lanes if lane.rank is not None] or lanes


def candidate(runs: Iterable[Run], job_id: int | None = None) -> grouping.Candidate:
    """Runs that are known to belong together."""
    first, *others = (
        grouping.Candidate.of(
            run.id, run.path, lanes[0].rank, lanes[0].world_size, [messages.unpack(e.log) for e in lanes]
        )
        for run in runs
        if (lanes := _rank_lanes(run))
    )
    for other in others:
        first.take_in(other)
    first.job_id = job_id
    return first


def grouped(
    runs: Iterable[Run], stored: Sequence[grouping.Candidate] = (), is_asked: bool = False
) -> list[grouping.Candidate]:
    """The jobs that these runs form with each other and with stored ones. `is_asked`: the user called them one job."""
    new = [candidate([run]) for run in runs if run.lanes and (is_asked or run.communicates)]
    alone = [each for each in new if not is_asked and not each.ranks]  # nothing says whose ranks they are
    return grouping.candidates([*stored, *(each for each in new if is_asked or each.ranks)], is_asked) + alone


def regime_of(run: Run, rank: RankStep) -> Regime:
    return next(each for each in run.regimes if each.line == rank.line)


class Job:
    def __init__(self, runs: Sequence[Run], whole: Callable[[int], Run]) -> None:
        """The runs need neither rows nor samples.

        `whole` gives those, by id, for the few ranks that are looked into.
        """
        self.runs, self._whole = {run.id: run for run in runs}, cache(whole)
        lanes = [(run, lane) for run in runs for lane in _rank_lanes(run)]
        self.is_numbered = any(lane.rank is None for _, lane in lanes)  # by kperf, since the files do not say
        lanes.sort(key=lambda each: (natural(each[0].name) if self.is_numbered else [], each[1].rank or 0))
        self.world_size = None if self.is_numbered else lanes[0][1].world_size
        self.ranks, self._is_cut, self._lines = [], False, []
        for index, (run, lane) in enumerate(lanes):
            log = messages.unpack(lane.log)
            number = index if self.is_numbered else lane.rank or 0
            self.ranks.append(Rank(number, lane.host, run.id, log.messages, Entries.of(log)))
            self._is_cut |= log.is_cut
            own = [
                shares.Line(index, position, line.regime, line.steps, line.span_us, line.busy_us, line.comm_us)
                for position, line in enumerate(run.timelines)
                if line.span_us and (line.process, line.device) == (lane.process, lane.device)
            ]
            self._lines += [line for line in own if line.steps] or own
        self.matched = match(self.ranks, self.world_size)
        self.is_complete = self.world_size in (None, len(self.ranks))

    @cached_property
    def steps(self) -> list[RankStep]:
        """The regime with the most time decides which rank sets the pace."""
        regimes, by_rank = defaultdict(list), defaultdict(list)
        for line in self._lines:
            regimes[line.regime].append(line)
            by_rank[line.rank].append(line)
        found, pace = [], None
        for lines in sorted(regimes.values(), key=lambda lines: -sum(line.span_us for line in lines)):
            parts = [shares.share(line, self.ranks[line.rank], self.matched, by_rank[line.rank]) for line in lines]
            late = shares.stragglers(lines, parts)
            pace = lines[shares.pace(lines, parts, late)].rank if pace is None else pace
            for index, (line, part) in enumerate(zip(lines, parts, strict=True)):
                rank = self.ranks[line.rank]
                place = (rank.run_id, line.position, line.regime, rank.number, rank.host)
                found.append(RankStep._make((*place, *part[:-1], line.rank == pace, index in late)))
        return found

    @property
    def pace(self) -> Run | None:
        """The whole run of the rank that sets the pace."""
        run_id = next((step.run_id for step in self.steps if step.sets_pace), None)
        return None if run_id is None else replace(self._whole(run_id), ranks=self.steps)

    def collectives(self, catalog: Catalog, timed: Sequence[Timed]) -> list[Traffic]:
        hardware = Counter(row.hardware for row in (self.pace.rows if self.pace else ())).most_common(1)
        profile = catalog.profiles.get(hardware[0][0] or "") if hardware else None
        return traffic(self.ranks, self.matched, self.is_complete and len(self.ranks) > 1, profile, timed)

    def notes(self) -> list[str]:
        found = warnings(self.ranks, self.matched, self.world_size, self._is_cut)
        return found + ([_NUMBERED] if self.is_numbered and len({rank.run_id for rank in self.ranks}) > 1 else [])

    def advised(self, catalog: Catalog) -> Run | None:
        """The run that sets the pace, with the findings of the ranks together."""
        replays = {step.line: found for step in self.steps if step.sets_pace and (found := self.replay(step))}
        return self.pace and findings.with_findings(self.pace, catalog, replays)

    def replay(self, pace: RankStep) -> JobReplay | None:
        """None unless the pace's collectives are matched with those of another rank that has samples."""
        same = [step for step in self.steps if step.regime == pace.regime and step.wait_us is not None]
        same.sort(key=lambda step: (step.wait_us, step.rank))
        if pace not in same:
            return None
        late, others = [step for step in same if step.is_straggler], [step for step in same if not step.is_straggler]
        chosen = [pace, *(step for step in late[:_STRAGGLERS] + others[:_OTHERS] if step != pace)]
        own, *rest = map(self._samples, chosen)
        if not own or not any(rest):
            return None
        return JobReplay([own, *filter(None, rest)], lateness_among(same, self.runs, self._whole), self.is_complete)

    def _samples(self, step: RankStep) -> RankSamples | None:
        """None if the rank has no samples, or its log does not reach that far."""
        run = self._whole(step.run_id)
        if not (found := rank_samples(regime_of(run, step))):
            return None
        index = next(index for index, rank in enumerate(self.ranks) if rank.number == step.rank)
        rendezvous = [self._rendezvous(index, step, each, run) for each in found.samples]
        if any(each is None for each in rendezvous):
            return None
        return found._replace(rendezvous=[each or {} for each in rendezvous], is_late=step.is_straggler)

    def _rendezvous(self, index: int, step: RankStep, sample: SampleStep, run: Run) -> dict[int, Rendezvous] | None:
        rank, transfer = self.ranks[index], self.matched.transfer[index]
        is_collective = [each.kind == "kernel" and vocabulary.is_collective(each.name) for each in sample.kernels]
        launches = [
            number
            for number, launch in enumerate(sample.launches)
            if is_collective[launch.kernel] and run.rows[launch.measurement].regime == step.regime
        ]
        entries = np.flatnonzero((rank.entries.line == step.line) & (rank.entries.step == sample.number)).tolist()
        entries = entries[sample.collectives_before :][: len(launches) if sample.is_part else None]
        if len(launches) != len(entries):
            return None
        exposed = rank.entries.exposed_in_last(np.maximum(transfer, 0))
        found, seen = {}, Counter[int]()
        for launch, entry in zip(launches, entries, strict=True):
            if transfer[entry] != NONE:
                # The ranks' samples may be different steps, so a collective is known by its place in the step.
                group, message = int(self.matched.group[index][entry]), rank.messages[rank.entries.message[entry]]
                seen[group] += 1
                times = int(transfer[entry]) / 1e3, int(exposed[entry]) / 1e3
                found[launch] = Rendezvous(group, seen[group], message.kind, message.bytes, *times)
        return found


def lateness_among(steps: Sequence[RankStep], runs: dict[int, Run], whole: Callable[[int], Run]) -> Lateness | None:
    """`steps` are of one regime, and `runs` hold their timelines."""
    lines = [(step, runs[step.run_id].timelines[step.line]) for step in steps]
    return lateness(lines, lambda step: regime_of(whole(step.run_id), step))
