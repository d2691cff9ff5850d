"""Builds a trace, for readers that meet events one at a time."""

from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from kperf.trace.tables import NEVER, NONE, HostCalls, Ints, Launches, Ranges, Symbol, Text, Trace


class Interned(dict[Any, int]):
    """Numbers values in the order in which they are first looked up."""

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
        """`call` is what `host_call` returned. Without one, `thread` and `issued` place the launch in ranges."""
        if not (abs(start) < NEVER and abs(end) < NEVER):
            start = end = 0  # rejected later, with the other launches that have no duration
        if call != NONE:
            issued, _, thread, _ = self._calls[4 * call : 4 * call + 4]
        self._launches.extend(
            (start, end, process, device, stream, self.symbols[symbol], row, thread, issued, call, replay, NONE)
        )

    def host_call(self, name: str, start: int, end: int, thread: int) -> int:
        self._calls.extend((start, min(max(start, end), NEVER), thread, self.call_names[name]))
        return len(self._calls) // 4 - 1

    def range(self, text: Text, start: int, end: int, thread: int, domain: int = 0) -> None:
        if -NEVER < start <= end:
            self._ranges.extend((min(start, NEVER), min(end, NEVER), thread, self.texts[text], domain))

    def ranges(self, start: Ints, end: Ints, thread: Ints, text: Ints, texts: Sequence[Text]) -> None:
        """Many at once, in the default domain. `text` indexes `texts`."""
        rows = np.flatnonzero(start <= end)
        used = Interned()
        own = used.numbers(text[rows].tolist())
        number = self.texts.numbers(texts[each] for each in used)[own]
        table = start[rows], np.minimum(end[rows], NEVER), thread[rows], number, np.zeros_like(own)
        self._ranges.frombytes(np.column_stack(table).tobytes())

    def extend(self, later: "TraceBuilder", threads: Ints, first_row: int) -> None:
        """With launches that have no call or thread yet. `threads` gives our number for each of its own."""
        rows = first_row + np.arange(columns(later._launches, len(fields(Launches)))[6].max(initial=0) + 1)
        append(
            self._launches, later._launches, len(fields(Launches)), {5: self.symbols.numbers(later.symbols), 6: rows}
        )
        append(self._ranges, later._ranges, len(fields(Ranges)), {2: threads, 3: self.texts.numbers(later.texts)})
        append(
            self._calls,
            later._calls,
            len(fields(HostCalls)),
            {2: threads, 3: self.call_names.numbers(later.call_names)},
        )

    def build(self, format: str) -> Trace:
        return Trace(
            format,
            Launches(*columns(self._launches, len(fields(Launches)))),
            list(self.symbols),
            Ranges(*columns(self._ranges, len(fields(Ranges)))),
            list(self.texts),
            HostCalls(*columns(self._calls, len(fields(HostCalls)))),
            list(self.call_names),
        )


def columns(rows: "array[int]", width: int) -> list[Ints]:
    return [column.copy() for column in np.frombuffer(rows, np.int64).reshape(-1, width).T]


def append(rows: "array[int]", later: "array[int]", width: int, renumbered: Mapping[int, Ints]) -> None:
    """`renumbered` has, by column, the new value of each old one."""
    table = np.frombuffer(later, np.int64).reshape(-1, width).copy()
    for column, numbers in renumbered.items():
        table[:, column] = numbers[table[:, column]]
    rows.frombytes(table.tobytes())
