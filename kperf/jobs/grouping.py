"""Decides which runs are ranks of one job. Two jobs, or two captures of one rank, are never merged."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import PurePath

from kperf.records import messages
from kperf.records.messages import Log

_MAX_START_GAP_NS = 600 * 10**9  # machines' clocks may differ by seconds, but captures further apart are different jobs


@dataclass
class Candidate:
    """Runs that belong to one job, and the facts that distinguish them from another job's."""

    run_ids: list[int]
    world_size: int | None
    ranks: set[int]  # the ranks that the files report
    began: int
    pattern: str  # the first file's path without its rank
    # By process group: the kinds and sizes of its collectives, and their lowest and highest sequence number.
    contents: dict[Hashable, set[Hashable]] = field(default_factory=lambda: defaultdict(set))
    sequences: dict[Hashable, tuple[int, int]] = field(default_factory=dict)
    job_id: int | None = None  # set if this is a job that is already stored

    @classmethod
    def of(cls, run_id: int, path: str, rank: int | None, world_size: int | None, logs: Sequence[Log]) -> "Candidate":
        began = min(log.origin + min(log.start, default=0) for log in logs)
        candidate = cls([run_id], world_size, set() if rank is None else {rank}, began, _without_rank(path, rank))
        for log in logs:
            for index, sequence in set(zip(log.message, log.sequence, strict=True)):
                message = log.messages[index]
                if message.kind in messages.POINT_TO_POINT or not (message.group or message.group_size == world_size):
                    continue
                group = message.group, message.first
                candidate.contents[group].add((message.kind, None if message.kind == "alltoall" else message.bytes))
                if sequence >= 0:
                    candidate._widen(group, sequence, sequence)
        return candidate

    def _widen(self, group: Hashable, low: int, high: int) -> None:
        known = self.sequences.get(group, (low, high))
        self.sequences[group] = min(known[0], low), max(known[1], high)

    def merge(self, other: "Candidate") -> None:
        self.run_ids += other.run_ids
        self.ranks |= other.ranks
        self.world_size = self.world_size or other.world_size
        for group, content in other.contents.items():
            self.contents[group] |= content
        for group, (low, high) in other.sequences.items():
            self._widen(group, low, high)

    def admits(self, other: "Candidate") -> bool:
        """Returns whether the other candidate can be part of the same job."""
        if self.ranks & other.ranks or len({self.world_size, other.world_size} - {None}) > 1:
            return False
        if self.job_id is not None and other.job_id is not None:
            return False
        for group in self.sequences.keys() & other.sequences.keys():
            low, high = self.sequences[group]
            other_low, other_high = other.sequences[group]
            if high < other_low or other_high < low:
                return False
        return all(self.contents[group] & other.contents[group] for group in self.contents.keys() & other.contents)


def _without_rank(path: str, rank: int | None) -> str:
    """Returns the path with its rank as a wildcard: `job/rank3.json` becomes `job/rank*.json`.

    If the path lacks the word `rank`, the last number that equals the rank is replaced.
    """
    if re.search(word := rf"(?i)(rank\W?_?)0*{rank}(?!\d)", path):
        return re.sub(word, r"\1*", path)
    return re.sub(rf"^(.*)(?<!\d)0*{rank}(?!\d)", r"\1*", path)


def candidates(runs: Iterable[Candidate], is_asked: bool) -> list[Candidate]:
    """Returns the runs grouped into jobs. Files with the same name pattern are joined first.

    `is_asked` says that the user called them one job.
    """
    by_pattern: dict[str, list[Candidate]] = defaultdict(list)
    for run in runs:
        _join(by_pattern[run.pattern], run, is_asked=True)
    jobs: list[Candidate] = []
    by_name = [candidate for candidates in by_pattern.values() for candidate in candidates]
    # Stored jobs come first, in the order of their ids.
    by_name.sort(key=lambda candidate: (candidate.job_id is None, candidate.job_id or 0, candidate.began))
    for candidate in by_name:
        _join(jobs, candidate, is_asked)
    return jobs


def _join(known: list[Candidate], new: Candidate, is_asked: bool) -> None:
    def is_plausible(candidate: Candidate) -> bool:
        """Merges `new` into the closest known candidate that admits it, or else appends it."""
        return is_asked or abs(candidate.began - new.began) <= _MAX_START_GAP_NS

    def distance(candidate: Candidate) -> tuple[bool, int]:
        return PurePath(candidate.pattern).parent != PurePath(new.pattern).parent, abs(candidate.began - new.began)

    if target := min(
        (candidate for candidate in known if is_plausible(candidate) and candidate.admits(new)),
        key=distance,
        default=None,
    ):
        target.merge(new)
        target.job_id = new.job_id if target.job_id is None else target.job_id
    else:
        known.append(new)


def _common_prefix(sequences: Sequence[Sequence[str]]) -> list[str]:
    return [items[0] for items in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))]


def name_for(runs: Sequence[str], paths: Sequence[str]) -> str:
    """Returns a job's name: the common prefix of the runs' names, or else the name of their folder."""
    if len(runs) == 1:
        return runs[0]
    shared = "".join(_common_prefix(runs))
    if shared not in runs:
        shared = re.sub(r"(?i)[\W_]*(rank|gpu|worker)?[\W_]*\d*$", "", shared)
    folder = PurePath(*_common_prefix([PurePath(path).parent.parts for path in paths])).name
    return shared if len(shared) > 2 else folder or "job"
