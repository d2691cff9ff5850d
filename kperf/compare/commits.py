"""Runs by commit, and commits in order."""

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
COMMIT, IDS = "commit:", "id:"  # how the name of a comparison's side may begin


def in_order(connection: Connection) -> list[Runs]:
    """All versions of all runs, grouped by commit, oldest first. A run or job without a commit stands alone.

    Commits that git knew are in git's order. Each of the others follows all that was ingested before it.
    """
    runs = connection.execute(select(schema.run).order_by(schema.run.c.ingested_at, schema.run.c.id)).all()
    job_of = {row.run_id: ("job", row.job_id) for row in connection.execute(select(schema.job_run))}
    hashes = {run.commit_sha for run in runs if run.committed_at}
    groups: dict[Hashable, Runs] = defaultdict(list)
    for run in runs:
        groups[_spelt_out(run.commit_sha, hashes) if run.commit_sha else job_of.get(run.id, run.id)].append(run)
    latest, keyed = (datetime.min, 0), []
    for group in groups.values():
        own = max(((run.committed_at, run.commit_depth or 0) for run in group if run.committed_at), default=None)
        latest = max(latest, own or latest)
        keyed.append((own or latest, group))
    return [group for _, group in sorted(keyed, key=lambda pair: pair[0])]


def _spelt_out(commit: str, hashes: set[str]) -> str:
    """A short hash that was stored where git could not resolve it, or by an older kperf."""
    longer = [sha for sha in hashes if _abbreviates(commit, sha)] if re.fullmatch("[0-9a-f]{7,39}", commit) else []
    return max(longer, key=len, default=commit)


def order_of(groups: list[Runs]) -> str:
    """In words, for these groups."""
    dated = [any(run.committed_at for run in group) for group in groups]
    if all(dated):
        return "Commits are in git's order."
    if not any(dated):
        return "Commits are in the order of ingestion, since git did not know them."
    return "Commits are in git's order. Each of those that git did not know follows what was ingested before it."


def runs_of(groups: list[Runs], commit: str) -> Runs:
    known = {run.commit_sha: group for group in groups for run in group if run.commit_sha}
    typed, commit = commit, vcs.resolve(commit).name
    if exact := known.get(commit) or known.get(typed):
        return exact
    found = [sha for sha in known if _abbreviates(commit, sha) or _abbreviates(sha, commit)]
    if len({id(known[sha]) for sha in found}) > 1:
        raise KperfError(f"the commit {commit!r} is ambiguous: {', '.join(found)}")
    if not found:
        raise NoMatch(f"no run has the commit {commit!r}")
    return known[found[0]]


def side_name(groups: list[Runs], run_ids: set[int]) -> str:
    """A name for exactly these runs. Earlier versions share their names, so short of a whole commit it takes ids."""
    for group in groups:
        if group[0].commit_sha and {run.id for run in group} == run_ids:
            return COMMIT + str(group[0].commit_sha)
    firsts, lasts = (sorted(each for each in run_ids if each + step not in run_ids) for step in (-1, 1))
    return IDS + ",".join(str(a) if a == b else f"{a}-{b}" for a, b in zip(firsts, lasts, strict=True))


def runs_by_id(groups: list[Runs], ids: str) -> Runs:
    """From a list such as `3-5,9`."""
    known = {run.id: run for group in groups for run in group}
    found = {}
    for part in ids.split(","):
        if not (ends := re.fullmatch(r"([0-9]{1,18})(?:-([0-9]{1,18}))?", part.strip())):
            raise KperfError(f"{part!r} is not the id of a run; write a list such as {IDS}3-5,9")
        for run_id in range(int(ends[1]), max(int(ends[1]), int(ends[2] or 0)) + 1):
            if run_id not in known:
                raise NoMatch(f"no run has the id {run_id}; it may have been removed, or read again")
            found[run_id] = known[run_id]
    return list(found.values())


def _abbreviates(short: str, full: str) -> bool:
    return len(short) >= 4 and full.startswith(short) and not full.endswith("-dirty")
