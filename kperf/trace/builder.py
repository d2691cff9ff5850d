"""Builds a trace, for readers that see events one at a time."""

from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from kperf.trace.tables import NEVER, NONE, Columns, HostCalls, Ints, Launches, Ranges, Symbol, Text, Trace

_LAUNCH_WIDTH = len(fields(Launches))
_RANGE_WIDTH = len(fields(Ranges))
_CALL_WIDTH = len(fields(HostCalls))


class Interned(dict[Any, int]):
    """A dict that numbers its keys in the order in which they are first looked up."""

    def __missing__(self, key: Hashable) -> int:
        self[key] = len(self)
        return self[key]

    def numbers(self, values: Iterable[Hashable]) -> Ints:
        return np.fromiter(map(self.__getitem__, values), np.int64)


class TraceBuilder:
    def __init__(self) -> None:
        self.symbols = Interned()
        self.texts = Interned()
        self.call_names = Interned()
        self._launches = array("q")
        self._ranges = array("q")
        self._calls = array("q")

    def launch(
        self,
        symbol: Symbol,
        start: int,
        end: int,
        row: int,
        *,
        process: int = 0,
        device: int = 0,
        stream: int = 0,
        thread: int = NONE,
        issued: int = 0,
        call: int = NONE,
        replay: int = NONE,
    ) -> None:
        """Adds a GPU launch.

        `call` is the index that `host_call` returned. Without it, `thread` and `issued` decide which ranges enclose the
        launch.
        """
        if not (abs(start) < NEVER and abs(end) < NEVER):
            start = end = 0  # rejected later, with the other launches that have no duration
        if call != NONE:
            issued, _, thread, _ = self._calls[_CALL_WIDTH * call : _CALL_WIDTH * (call + 1)]
        self._launches.extend(
            (start, end, process, device, stream, self.symbols[symbol], row, thread, issued, call, replay, NONE)
        )

    def host_call(self, name: str, start: int, end: int, thread: int) -> int:
        """Adds a CUDA or HIP API call, and returns its index."""
        self._calls.extend((start, min(max(start, end), NEVER), thread, self.call_names[name]))
        return len(self._calls) // _CALL_WIDTH - 1

    def range(self, text: Text, start: int, end: int, thread: int, domain: int = 0) -> None:
        if -NEVER < start <= end:
            self._ranges.extend((min(start, NEVER), min(end, NEVER), thread, self.texts[text], domain))

    def ranges(self, start: Ints, end: Ints, thread: Ints, text: Ints, texts: Sequence[Text]) -> None:
        """Adds many ranges at once, in the default domain. `text` holds indices into `texts`."""
        rows = np.flatnonzero(start <= end)
        used = Interned()
        local_code = used.numbers(text[rows].tolist())
        text_code = self.texts.numbers(texts[index] for index in used)[local_code]
        table = start[rows], np.minimum(end[rows], NEVER), thread[rows], text_code, np.zeros_like(local_code)
        self._ranges.frombytes(np.column_stack(table).tobytes())

    def extend(self, later: "TraceBuilder", threads: Ints, first_row: int) -> None:
        """Appends the contents of `later`, whose launches must have no call or thread yet.

        `threads` maps its thread numbers to this builder's, and `first_row` is added to its row numbers.
        """
        later_rows = Launches(*columns(later._launches, _LAUNCH_WIDTH)).row
        rows = first_row + np.arange(later_rows.max(initial=0) + 1)
        _append_table(self._launches, later._launches, Launches, symbol=self.symbols.numbers(later.symbols), row=rows)
        _append_table(self._ranges, later._ranges, Ranges, thread=threads, text=self.texts.numbers(later.texts))
        call_names = self.call_names.numbers(later.call_names)
        _append_table(self._calls, later._calls, HostCalls, thread=threads, name=call_names)

    def build(self, format: str) -> Trace:
        return Trace(
            format=format,
            launches=Launches(*columns(self._launches, _LAUNCH_WIDTH)),
            symbols=list(self.symbols),
            ranges=Ranges(*columns(self._ranges, _RANGE_WIDTH)),
            texts=list(self.texts),
            host_calls=HostCalls(*columns(self._calls, _CALL_WIDTH)),
            call_names=list(self.call_names),
        )


def columns(rows: "array[int]", width: int) -> list[Ints]:
    """Returns the columns of a flat, row-major table."""
    return [column.copy() for column in np.frombuffer(rows, np.int64).reshape(-1, width).T]


def _append_table(rows: "array[int]", later: "array[int]", table: type[Columns], **renumbered: Ints) -> None:
    names = [column.name for column in fields(table)]
    append(rows, later, len(names), {names.index(name): numbers for name, numbers in renumbered.items()})


def append(rows: "array[int]", later: "array[int]", width: int, renumbered: Mapping[int, Ints]) -> None:
    """Appends the flat table `later` to `rows`. For some columns, `renumbered` maps old values to new ones."""
    table = np.frombuffer(later, np.int64).reshape(-1, width).copy()
    for column, numbers in renumbered.items():
        table[:, column] = numbers[table[:, column]]
    rows.frombytes(table.tobytes())
