"""Interprets the optional keys `correct` and `max_error` of a record or a table row."""

import math
from dataclasses import replace

from kperf.records import Measurement, Reading
from kperf.wording import count

_BOOLEAN_WORDS = dict.fromkeys(("true", "yes", "y", "1", "1.0", "ok", "pass", "passed", "correct"), True)
_BOOLEAN_WORDS |= dict.fromkeys(
    ("false", "no", "n", "0", "0.0", "fail", "failed", "wrong", "incorrect", "mismatch"), False
)
_UNCHECKED = ("not_verified", "not_run", "not_supported", "skipped", "none", "n/a")


def marked(reading: Reading) -> Reading:
    """Returns the reading with each row's correctness set from its keys, and warnings about wrong results."""
    if not any("correct" in row.keys or "max_error" in row.keys for row in reading.measurements):
        return reading
    rows = list(map(_with_correctness, reading.measurements))
    warnings = list(reading.warnings)
    if wrong := sum(row.subject.correct is False for row in rows):
        warnings.append(f"The result is wrong in {count(wrong, 'row')}. Those are kept, but have no floor and no rank.")
    undecided = {str(row.keys["correct"]) for row in rows if row.subject.correct is None and "correct" in row.keys}
    if unread := {text for text in undecided if text.lower() not in _UNCHECKED}:
        warnings.append(f"`correct` is {min(unread)[:40]!r}, which kperf cannot read; write true or false.")
    return replace(reading, measurements=rows, warnings=warnings)


def _with_correctness(row: Measurement) -> Measurement:
    try:
        error = float(str(row.keys.get("max_error")).replace(",", "."))
    except ValueError:
        error = math.nan
    subject = row.subject._replace(correct=_BOOLEAN_WORDS.get(str(row.keys.get("correct")).strip().lower()))
    return row._replace(subject=subject, stated=row.stated._replace(max_error=error if math.isfinite(error) else None))
