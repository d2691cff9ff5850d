"""Rows of a table whose time cannot be used. They are reported and left out; the others are kept."""

from pathlib import Path

from kperf.errors import InputError
from kperf.records import Reading, is_time


class Rejects:
    def __init__(self) -> None:
        self._found: list[str] = []

    def sound(self, time_us: float | None, where: str) -> float | None:
        """The time if it can be used; else None, and a note."""
        if time_us is not None and is_time(time_us):
            return time_us
        self._found.append(f"{where}: {'no time' if time_us is None else f'{time_us:g} µs'}")
        return None

    def close(self, path: Path, reading: Reading) -> Reading:
        listed = "; ".join(self._found[:20]) + ("; …" if len(self._found) > 20 else "")
        note = f"{len(self._found)} rejected: a time must be positive and finite ({listed})."
        if not reading.measurements:
            raise InputError.at(path, None, f"holds no usable times. {note}" if self._found else "holds no timed rows")
        if self._found:
            reading.warnings.append(note)
        return reading
