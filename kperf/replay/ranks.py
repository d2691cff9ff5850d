"""Replays ranks together. A collective starts when the last of its ranks has arrived; a single rank never waits."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from kperf.records.sample import SampleStep
from kperf.replay.edits import Edit, together
from kperf.replay.engine import EditedStep, Played, simulate
from kperf.replay.program import Program


class Rendezvous(NamedTuple):
    """A launch of a collective that was matched across its ranks."""

    group: int  # identifies the ranks that take part
    number: int  # its position among that group's collectives in the step
    kind: str
    bytes: int | None
    transfer_us: float
    exposed_us: float  # the part of the transfer during which nothing else ran


class Counterparts(NamedTuple):
    """Maps the launches and host calls of the rank that edits are made for to those of another rank."""

    launches: Mapping[int, int]
    calls: Mapping[int, int]

    @classmethod
    def of(cls, reference: SampleStep, other: SampleStep) -> "Counterparts":
        def kernel_names(step: SampleStep) -> list[str]:
            return [step.kernels[launch.kernel].name for launch in step.launches]

        def call_names(step: SampleStep) -> list[str]:
            return [*(call.name for call in step.host_calls), ""]  # one more call marks the end of the step

        return cls(
            launches=_paired(kernel_names(reference), kernel_names(other)),
            calls=_paired(call_names(reference), call_names(other)),
        )


def _paired(names: Iterable[str], other_names: Iterable[str]) -> dict[int, int]:
    """Maps the index of the n-th occurrence of each name to the index of its n-th occurrence in `other_names`."""

    def index_by_occurrence(sequence: Iterable[str]) -> dict[tuple[str, int], int]:
        occurrences: Counter[str] = Counter()
        indices = {}
        for index, name in enumerate(sequence):
            occurrences[name] += 1
            indices[name, occurrences[name]] = index
        return indices

    other_indices = index_by_occurrence(other_names)
    return {index: other_indices[key] for key, index in index_by_occurrence(names).items() if key in other_indices}


@dataclass(frozen=True)
class RankProgram:
    """One rank's part in one sample step."""

    program: Program
    rendezvous: Mapping[int, Rendezvous] = field(default_factory=dict)  # by launch
    counterparts: Counterparts | None = None  # None for the rank that the edits are made for

    def edited(self, edit: Edit) -> EditedStep:
        if self.counterparts:
            edit = self._translated(edit, self.counterparts)
        if self.rendezvous:  # the replay simulates the waiting, so a collective keeps only its transfer time
            transfers_us = {launch: collective.transfer_us for launch, collective in self.rendezvous.items()}
            edit = together([edit, Edit(transfers_us)])
        return EditedStep(self.program, edit, self.rendezvous)

    def _translated(self, edit: Edit, counterparts: Counterparts) -> Edit:
        """Returns the edit for this rank, since all ranks run the same program. It makes no launch slower."""
        launches, calls = counterparts

        def reindexed(values: Mapping[int, float], indices: Mapping[int, int]) -> dict[int, float]:
            return {indices[key]: value for key, value in values.items() if key in indices}

        tasks = self.program.tasks
        durations_us = reindexed(edit.durations, launches)
        return Edit(
            durations={index: min(time_us, tasks[index].duration_us) for index, time_us in durations_us.items()},
            gaps=reindexed(edit.gaps, launches),
            host=reindexed(edit.host, calls),
            pauses=reindexed(edit.pauses, calls),
            unblocked=frozenset(calls[call] for call in edit.unblocked if call in calls),
            added=reindexed(edit.added, launches),
            moved=frozenset(launches[launch] for launch in edit.moved if launch in launches),
        )


_CollectiveId = tuple[int, int, int]  # the sample, the group, and the number within the group
_Meeting = tuple[int, _CollectiveId]  # a collective in one played step, whose number comes first


def play(
    ranks: Sequence[Sequence[RankProgram]], cycle: Sequence[int], edits: Sequence[Edit], overhead_factor: float
) -> list[Played]:
    """Returns the result of each rank.

    Each rank and `edits` have an entry per sample; `cycle` lists samples to play.
    """
    participants: Counter[_CollectiveId] = Counter()
    simulations = []
    for rank_programs in ranks:
        steps = {index: rank_programs[index].edited(edits[index]) for index in set(cycle)}
        simulations.append(simulate([steps[index] for index in cycle], overhead_factor))
        for index in steps:
            for collective in rank_programs[index].rendezvous.values():
                participants[index, collective.group, collective.number] += 1
    arrivals_us: dict[_Meeting, dict[int, float]] = {}  # by meeting and rank
    results: dict[int, Played] = {}

    def advance(rank: int, start_us: float | None) -> None:
        """Runs the rank up to its next collective, or to its end."""
        try:
            arrival = next(simulations[rank]) if start_us is None else simulations[rank].send(start_us)
        except StopIteration as end:
            results[rank] = end.value
        else:
            index = cycle[arrival.step_number % len(cycle)]
            collective = ranks[rank][index].rendezvous[arrival.launch]
            meeting = (arrival.step_number, (index, collective.group, collective.number))
            arrivals_us.setdefault(meeting, {})[rank] = arrival.time_us

    def is_incomplete(meeting: _Meeting) -> bool:
        _, collective_id = meeting
        return len(arrivals_us[meeting]) < participants[collective_id]

    for rank in range(len(ranks)):
        advance(rank, None)
    while arrivals_us:
        meeting = min(arrivals_us, key=lambda meeting: (is_incomplete(meeting), max(arrivals_us[meeting].values())))
        # If none is complete, the ranks issued their collectives in different orders, and the earliest one goes ahead.
        if is_incomplete(meeting):
            _, collective_id = meeting
            participants[collective_id] = 0
        arrived_us = arrivals_us.pop(meeting)
        for rank in arrived_us:
            advance(rank, max(arrived_us.values()))
    return [results[rank] for rank in range(len(ranks))]
