"""What is known about one night of benchmarks besides its times: its environment, and the tests that did not pass."""

import re
from typing import NamedTuple

BENCHMARK = "benchmark"
CORRECTNESS = "correctness"
FAILED = "failed"
ERROR = "error"  # raised outside the test's body, so it says nothing about the result
SKIPPED = "skipped"
PASSED = "passed"
TEST_KEY = "test"  # the key of a measurement that names its test function

_DATE_IN_NAME = re.compile(r"[-_. ]*(?<!\d)20\d\d[-_]?[01]\d[-_]?[0-3]\d(?:[T_-]\d{4,6}Z?)?(?!\d)")


class Setting(NamedTuple):
    """One value of a night's `meta.json`."""

    section: str  # environment, packages or other
    key: str
    value: str


class Problem(NamedTuple):
    """A test that did not pass. `op`, `workload` and `dtype` are those that its measurements would have had."""

    suite: str  # BENCHMARK or CORRECTNESS
    test: str
    op: str | None
    workload: str
    dtype: str
    outcome: str  # FAILED, ERROR or SKIPPED
    message: str


def series_name(stem: str) -> str:
    """Returns the series of a file with this stem. A date in the name differs from night to night, so it is dropped."""
    return _DATE_IN_NAME.sub("", stem).strip("-_. ") or "results"
