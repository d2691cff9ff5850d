"""The names that a side of a comparison can have, and the pair that the user most likely wants to compare."""

import glob
import re
from collections import defaultdict
from functools import cache
from itertools import combinations
from typing import NamedTuple

from sqlalchemy import Connection

from kperf.compare import commits, programs
from kperf.queries.frames import id_list, query, records

_BASELINE_NAME = r"(?i)(.*[-_.])?(base(line)?|before|old)([-_.]|$)"
_MAX_REPEATS = 20  # a larger family of numbered runs is not offered as one set of repeats
_RECENT_SIDES = 12  # of each kind, among which a pair is looked for

Sides = dict[str, tuple[int, ...]]  # the ids of each name's runs


class Choices(NamedTuple):
    """Commits are in their own order. The others are in the order of first ingest, which a refresh does not change."""

    repeats: Sides  # globs of numbered runs, such as `base-*`
    commits: Sides
    runs: Sides  # and jobs

    def newest_first(self) -> list[str]:
        return list(dict.fromkeys(name for sides in self for name in reversed(sides)))


def offered(connection: Connection) -> Choices:
    table = query(
        connection,
        "SELECT r.id, coalesce(j.name, r.name) AS name FROM run r LEFT JOIN job_run x ON x.run_id = r.id "
        "LEFT JOIN job j ON j.id = x.job_id WHERE r.is_current "
        "AND EXISTS (SELECT 1 FROM measurement WHERE run_id = r.id) ORDER BY r.ingested_at, r.id",
    )
    runs: Sides = defaultdict(tuple)
    for row in records(table):
        runs[row["name"]] += (row["id"],)
    names_by_stem = defaultdict(list)
    for name in runs:
        if match := re.fullmatch(r"(.+[-_.])\d+", name):
            names_by_stem[match[1]].append(name)
    repeats = {
        f"{glob.escape(stem)}*": tuple(run_id for name in names for run_id in runs[name])
        for stem, names in names_by_stem.items()
        if 2 <= len(names) <= _MAX_REPEATS
    }
    by_commit: Sides = defaultdict(tuple)
    for group in commits.in_order(connection):
        if group[0].commit_sha:
            by_commit[commits.COMMIT + group[0].commit_sha] += tuple(run.id for run in group)
    return Choices(repeats, dict(by_commit), dict(runs))


def likely_pair(connection: Connection, choices: Choices) -> tuple[str, str]:
    """Returns the newest base and new side that measure the same program, or two empty names.

    They are two commits, two sets of repeats, or the only two runs.
    """
    ingested = query(connection, "SELECT id FROM run ORDER BY ingested_at, id")["id"]
    position = {run_id: index for index, run_id in enumerate(ingested)}
    pairs = []
    # Commits come first, because in a tie they also cover the other programs that were measured with them.
    for sides in (choices.commits, choices.repeats, choices.runs if len(choices.runs) == 2 else {}):
        if pair := _newest_related_pair(connection, sides):
            pairs.append((max(position[run_id] for name in pair for run_id in sides[name]), pair))
    if not pairs:
        return "", ""
    _, pair = max(pairs, key=lambda found: found[0])
    base, new = sorted(pair, key=lambda name: not re.match(_BASELINE_NAME, name))
    return base, new


def _newest_related_pair(connection: Connection, sides: Sides) -> tuple[str, str] | None:
    @cache
    def work(name: str) -> programs.Work:
        columns = "label, kind, shape, weight_us"
        sql = f"SELECT {columns} FROM all_kernels WHERE run_id IN ({id_list(sides[name])}) AND NOT leftover"
        return programs.work_of(query(connection, sql))

    for new, base in combinations([*reversed(sides)][:_RECENT_SIDES], 2):
        if programs.have_common_work(work(base), work(new)):
            return base, new
    return None
