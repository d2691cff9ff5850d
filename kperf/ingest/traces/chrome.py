"""Shared by the readers of Chrome traces: an event's common fields, its times, its ids and its name."""

import re
from collections.abc import Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np

from kperf.errors import KperfError
from kperf.trace.tables import NEVER, NONE, Ints

_NULL = msgspec.Raw(b"null")
_FINE_US = 2**43  # below this, a float of microseconds still resolves nanoseconds
# Larger times are corrupt.
_TIMESTAMP_LIMIT_US = 1e19
_DURATION_LIMIT_US = 1e15


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    name: msgspec.Raw = msgspec.Raw(b"")  # raw, since profilers may write stray bytes in names
    pid: int | str | None = None
    tid: int | str | None = None
    ts: msgspec.Raw = _NULL  # left as text, so that `Clock` can parse many at once
    dur: msgspec.Raw = _NULL


@lru_cache(maxsize=1 << 16)
def text(raw: bytes) -> str:
    return str(msgspec.json.decode(raw.decode(errors="replace") or '""') or "")


def parse_int(value: Any, default: int = NONE) -> int:
    """Returns an id or a size, which some profilers write as text, or `default` if it is invalid."""
    if type(value) is int:
        return value if 0 <= value < NEVER else default
    is_whole = value is not None and re.fullmatch(r"[0-9]{1,18}(\.0)?", str(value))
    return int(str(value).removesuffix(".0")) if is_whole else default


class Clock:
    def __init__(self, origin: int | None = None) -> None:
        self._origin = origin

    @property
    def origin(self) -> int:
        return self._origin or 0

    def intervals(self, events: Sequence[Event]) -> tuple[Ints, Ints]:
        """Returns the events' starts and ends in nanoseconds from the first event, and (0, 0) for invalid times."""
        begun = [event.ts for event in events]
        lasted = [b"0" if event.ph in ("i", "I") else event.dur for event in events]  # an instant has no length
        ts, dur = (np.array(_numbers(column, float), float) for column in (begun, lasted))
        start, end = np.zeros((2, len(events)), np.int64)
        if not len(rows := np.flatnonzero((abs(ts) < _TIMESTAMP_LIMIT_US) & (abs(dur) < _DURATION_LIMIT_US))):
            return start, end
        if max(abs(ts[rows]).max(), abs(self.origin) / 1000) < _FINE_US:
            fraction, us = np.modf(ts[rows])
            ns = 1000 * us.astype(np.int64) + np.rint(1000 * fraction).astype(np.int64)
        else:
            ns = np.array(
                [round(1000 * exact_us) for exact_us in _numbers([begun[row] for row in rows], Decimal)], object
            )
        self._origin = int(ns[0]) if self._origin is None else self._origin
        is_near = abs(ns - self._origin) < NEVER
        rows = rows[is_near]
        start[rows] = ns[is_near] - self._origin
        end[rows] = start[rows] + np.rint(1000 * dur[rows]).astype(np.int64)
        return start, end


def _numbers(raw_values: Sequence[Any], kind: Any) -> list[Any]:
    """Returns raw JSON values as numbers of type `kind`. Some profilers write times as strings."""
    try:
        return msgspec.json.decode(b"[%b]" % b",".join(raw_values), type=list[kind | None], strict=False)
    except (msgspec.ValidationError, UnicodeDecodeError) as error:
        problem = str(error).partition(" - at ")[0]
        raise KperfError(f"an event's ts or dur is not a number ({problem}); export the trace again") from error
