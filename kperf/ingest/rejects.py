"""Collects the rows whose time cannot be used. They are reported and left out, and the other rows are kept."""

from pathlib import Path

from kperf.errors import InputError
from kperf.records import Reading, is_time

_MAX_LISTED = 20


class Rejects:
    def __init__(self) -> None:
        self._rejected: list[str] = []

    def check_time(self, time_us: float | None, where: str) -> float | None:
        """Returns the time if it is usable. Otherwise it records the row as rejected, and returns None."""
        if time_us is not None and is_time(time_us):
            return time_us
        self._rejected.append(f"{where}: {'no time' if time_us is None else f'{time_us:g} µs'}")
        return None

    def close(self, path: Path, reading: Reading) -> Reading:
        """Returns the reading with a warning about the rejected rows, or raises an error if no row is left."""
        listed = "; ".join(self._rejected[:_MAX_LISTED]) + ("; …" if len(self._rejected) > _MAX_LISTED else "")
        note = f"{len(self._rejected)} rejected: a time must be positive and finite ({listed})."
        if not reading.measurements:
            raise InputError.at(
                path, None, f"holds no usable times. {note}" if self._rejected else "holds no timed rows"
            )
        if self._rejected:
            reading.warnings.append(note)
        return reading
