"""The cases that the demo's first page offers."""

from typing import NamedTuple

from sqlalchemy import Connection

from kperf.parsing import files
from kperf.queries.selection import current_runs


class Case(NamedTuple):
    field: str  # the kind of work, such as training
    question: str
    text: str
    run: str  # which must be stored for the case to open
    page: str
    params: dict[str, str]


def stored(connection: Connection) -> list[Case]:
    """Returns the cases whose runs are in the database."""
    runs = {run.name for run in current_runs(connection)}
    cases = (Case(**case) for case in files.read_toml(files.DATA / "demo" / "demo.toml")["case"])
    return [case for case in cases if case.run in runs]
