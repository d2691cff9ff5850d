"""What went wrong in a library's latest run, and how its times moved: the gate's verdict, and the failed tests."""

import glob
from typing import NamedTuple

from kperf.compare import gate
from kperf.compare.run_comparison import Terms
from kperf.db.store import Connection
from kperf.errors import KperfError
from kperf.queries import series
from kperf.queries.frames import Record, records
from kperf.queries.publication import Run
from kperf.records.nights import SKIPPED
from kperf.site.pages import Notice
from kperf.wording import count

_MAX_NOTICES = 5


class Night(NamedTuple):
    notices: list[Notice]  # the gate's verdict first
    changes: dict[int, Record]  # the rows of its comparison with earlier runs, by measurement id
    failed_tests: list[Record]
    skipped_tests: int


def of_run(connection: Connection, run: Run) -> Night:
    problems = records(series.test_problems(connection, [run.id]))
    failed = [problem for problem in problems if problem["outcome"] != SKIPPED]
    notices = [Notice("This run has no commit, so it is not compared with earlier ones.")]
    changes = {}
    if run.commit_sha:
        try:
            result = gate.check(connection, gate.Candidates(new=glob.escape(run.name)), Terms(), [])
        except KperfError as error:
            notices = [Notice(f"This run cannot be compared with earlier ones: {error}.", "warn")]
        else:
            notices = _notices(result)
            changes = {row["id"]: row for row in records(result.comparison.rows)} if result.comparison else {}
    return Night(notices, changes, failed, len(problems) - len(failed))


def _notices(result: gate.Gate) -> list[Notice]:
    """Leaves out the sentences that quote a test's message, which may hold anything. A table lists those tests."""
    if result.failures:
        first = [text for text in result.failures if text not in result.test_failures][:1]
        opening = f"This run fails the regression check, with {count(len(result.failures), 'failure')}."
        verdict = Notice(" ".join([opening, *first]), "bad")
    elif result.warnings:
        verdict = Notice("There is too little evidence to rule out a regression in this run.", "warn")
    else:
        verdict = Notice("This run passes the regression check against the runs before it.", "good")
    others = [*(Notice(text, "warn") for text in result.warnings), *map(Notice, result.notes)]
    if (more := len(others) - _MAX_NOTICES) > 0:
        others[_MAX_NOTICES:] = [Notice(f"`kperf check` has {count(more, 'more note')}.")]
    return [verdict, *others]
