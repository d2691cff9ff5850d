"""Groups runs by commit, and puts the commits in order."""

import re
from collections import defaultdict
from collections.abc import Hashable
from datetime import datetime
from typing import Any

from sqlalchemy import Connection, Row, select

from kperf import vcs
from kperf.db import schema
from kperf.errors import KperfError, NoMatch

Runs = list[Row[Any]]
# The prefixes that the name of a comparison's side may have.
COMMIT = "commit:"
IDS = "id:"
_MIN_HASH_LENGTH = 4  # as in git


def in_order(connection: Connection) -> list[Runs]:
    """Returns all versions of all runs, grouped by commit, oldest first. A run or job with no commit is its own group.

    Commits that git knew are in git's order, and nights in the order of their dates. Two nights of one commit are two
    groups. Any other commit comes after everything that was ingested before it.
    """
    runs = connection.execute(select(schema.run).order_by(schema.run.c.ingested_at, schema.run.c.id)).all()
    job_of = {row.run_id: ("job", row.job_id) for row in connection.execute(select(schema.job_run))}
    hashes = {run.commit_sha for run in runs if run.committed_at}
    groups: dict[Hashable, Runs] = defaultdict(list)
    for run in runs:
        key = _full_hash(run.commit_sha, hashes) if run.commit_sha else job_of.get(run.id, run.id)
        groups[key, run.measured_at and run.measured_at.date()].append(run)
    latest_position = (datetime.min, 0, datetime.min)
    positioned = []
    for group in groups.values():
        # Commits with the same time are ordered by their depth in the history.
        positions = [
            (run.committed_at or run.measured_at, run.commit_depth or 0, run.measured_at or datetime.min)
            for run in group
            if run.committed_at or run.measured_at
        ]
        position = max(positions, default=latest_position)
        latest_position = max(latest_position, position)
        positioned.append((position, group))
    return [group for _, group in sorted(positioned, key=lambda pair: pair[0])]


def _full_hash(commit: str, hashes: set[str]) -> str:
    """Expands a short hash, which is stored where git could not resolve it, and by older versions of kperf."""
    if not re.fullmatch("[0-9a-f]{7,39}", commit):
        return commit
    return max((sha for sha in hashes if _abbreviates(commit, sha)), key=len, default=commit)


def order_of(groups: list[Runs]) -> str:
    """Returns a sentence that says how these groups are ordered."""
    dated = [any(run.committed_at for run in group) for group in groups]
    if all(dated):
        return "Commits are in git's order."
    if all(any(run.committed_at or run.measured_at for run in group) for group in groups):
        return "Commits are in the order of their dates."
    if not any(dated):
        return "Commits are in the order of ingestion, since git did not know them."
    return "Commits are in git's order. A commit that git did not know comes after what was ingested before it."


def later_nights_without_commit(groups: list[Runs]) -> Runs:
    """Returns the current runs that have no commit, but follow the last run of their series that has one."""
    later: dict[str, Runs] = {}
    for run in (run for group in groups for run in group if run.series and run.is_current):
        if run.commit_sha:
            later[run.series] = []
        elif run.series in later:
            later[run.series].append(run)
    return [run for runs in later.values() for run in runs]


def runs_of(groups: list[Runs], commit: str) -> Runs:
    by_commit: dict[str, Runs] = {}
    for group in groups:
        names = {run.commit_sha for run in group if run.commit_sha}
        runs = next((by_commit[name] for name in names if name in by_commit), [])
        runs += group
        by_commit |= dict.fromkeys(names, runs)
    resolved = vcs.resolve(commit).name
    if exact := by_commit.get(resolved) or by_commit.get(commit):
        return exact
    matches = [sha for sha in by_commit if _abbreviates(resolved, sha) or _abbreviates(sha, resolved)]
    if len({id(by_commit[sha]) for sha in matches}) > 1:
        raise KperfError(f"the commit {resolved!r} is ambiguous: {', '.join(matches)}")
    if not matches:
        raise NoMatch(f"no run has the commit {resolved!r}")
    return by_commit[matches[0]]


def side_name(groups: list[Runs], run_ids: set[int]) -> str:
    """Returns a name that selects exactly these runs: their commit, or else their ids, since versions share a name."""
    runs = [run for group in groups for run in group]
    commit = next((run.commit_sha for run in runs if run.id in run_ids), None)
    if commit and {run.id for group in groups if group[0].commit_sha == commit for run in group} == run_ids:
        return COMMIT + str(commit)
    starts = sorted(run_id for run_id in run_ids if run_id - 1 not in run_ids)
    ends = sorted(run_id for run_id in run_ids if run_id + 1 not in run_ids)
    ranges = (str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True))
    return IDS + ",".join(ranges)


def runs_by_id(groups: list[Runs], ids: str) -> Runs:
    """Returns the runs in a list such as `3-5,9`."""
    all_runs = {run.id: run for group in groups for run in group}
    selected = {}
    for part in ids.split(","):
        if not (match := re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part.strip())):
            raise KperfError(f"{part!r} is not the id of a run; write a list such as {IDS}3-5,9")
        start = int(match[1])
        end = max(start, int(match[2])) if match[2] else start
        for run_id in range(start, end + 1):
            if run_id not in all_runs:
                raise NoMatch(f"no run has the id {run_id}; it may have been removed, or read again")
            selected[run_id] = all_runs[run_id]
    return list(selected.values())


def _abbreviates(short: str, full: str) -> bool:
    return len(short) >= _MIN_HASH_LENGTH and full.startswith(short) and not full.endswith("-dirty")
