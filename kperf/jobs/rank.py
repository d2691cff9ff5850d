"""Describes one rank of a job, with its log of collectives as arrays."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kperf.records.messages import Log, Message
from kperf.records.steps import Lane
from kperf.trace.tables import Columns, Ints


@dataclass(frozen=True)
class Entries(Columns):
    """The columns of a log. `start` and `end` are on the machine's clock."""

    message: Ints
    sequence: Ints
    start: Ints
    end: Ints
    exposed: Ints
    head: Ints
    tail: Ints
    line: Ints
    step: Ints

    @classmethod
    def of(cls, log: Log) -> "Entries":
        start = np.array(log.start, np.int64) + log.origin
        return cls(
            message=np.array(log.message, np.int64),
            sequence=np.array(log.sequence, np.int64),
            start=start,
            end=start + np.array(log.duration, np.int64),
            exposed=np.array(log.exposed, np.int64),
            head=np.array(log.head, np.int64),
            tail=np.array(log.tail, np.int64),
            line=np.array(log.line, np.int64),
            step=np.array(log.step, np.int64),
        )

    def exposed_in_last(self, length: Ints) -> Ints:
        """Returns the exposed time within the last `length` nanoseconds of each collective.

        Between the head and the tail, exposed time is assumed to be spread evenly.
        """
        middle = self.end - self.start - self.head - self.tail
        in_middle = np.clip(length - self.tail, 0, middle) / np.maximum(middle, 1)
        spread = np.round(in_middle * (self.exposed - self.head - self.tail)).astype(np.int64)
        exposed: Ints = np.minimum(length, self.tail) + spread + np.clip(length - self.tail - middle, 0, self.head)
        return exposed


@dataclass(frozen=True)
class Rank:
    number: int
    host: str | None
    run_id: int
    messages: Sequence[Message]
    entries: Entries
    machine: str | int | None = None  # equal for the ranks of one machine; None if the traces do not show it

    def shares_clock_with(self, other: "Rank") -> bool:
        """Returns whether both ranks are in one file. Two files from one machine may count from different origins."""
        return self.run_id == other.run_id


def machines(lanes: Sequence[Lane]) -> Sequence[str | int | None]:
    """Returns a label for each lane's machine: its host's name, or else the machine's first rank.

    Launchers give a machine's consecutive ranks its GPUs in order. That shows only if each process sees all of them.
    """
    if all(lane.host for lane in lanes):
        return [lane.host for lane in lanes]
    firsts = [None if lane.rank is None else lane.rank - lane.device for lane in lanes]
    if None in firsts or min(Counter(firsts).values()) < 2:
        return [lane.host for lane in lanes]
    return firsts
