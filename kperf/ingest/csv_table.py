"""Reads CSV as tools print it and spreadsheets save it: any separator, text above the header, either decimal mark."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from decimal import Decimal
from functools import lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import NamedTuple

from kperf import limits
from kperf.errors import InputError
from kperf.parsing import files
from kperf.records import Origin
from kperf.wording import count

NS_PER_UNIT = {"ns": 1, "us": 10**3, "ms": 10**6, "s": 10**9}
SEPARATORS = ",;\t|"
_UNIT_SPELLINGS = {
    **dict.fromkeys(("ns", "nsec", "nsecond", "nanoseconds"), "ns"),
    **dict.fromkeys(("us", "µs", "μs", "usec", "usecond", "microseconds"), "us"),
    **dict.fromkeys(("ms", "msec", "msecond", "milliseconds"), "ms"),
    **dict.fromkeys(("s", "sec", "second", "seconds"), "s"),
}
_ABSENT = {"", "none", "n/a", "na", "null", "-", "–", "—"}
_SPREADSHEET_ERROR = re.compile(r"#(div/0!|n/a|name\?|null!|num!|ref!|value!|spill!|calc!|#+)", re.I)
_TOTAL = re.compile(r"(grand )?totals?:?", re.I)
_SPACES = re.compile(r"[\s'\u2019]")
_GROUPED = {mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{mark}]\d{{3}})+") for mark in ",."}
_NUMBER = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d{1,3})?|nan|inf(?:inity)?)", re.I | re.A)
HEADER_SEARCH_LINES = 100  # a header with unknown column names must be this near the top
_MAX_ROW_LINES = 10  # a quoted cell may span lines
_MAX_LINES_LISTED = 10  # in a warning
_FORMS_COMPARED = 100  # the last cell is compared with this many cells above it, to detect truncation

csv.field_size_limit(limits.MIB * 16)  # C++ kernel names can pass the default of 128 KiB


class CsvRow(NamedTuple):
    line: int
    last_line: int
    cells: dict[str, str]  # by column key


@lru_cache(maxsize=4096)
def key(header: str) -> str:
    """Returns a column's normalised key: `Total Time (ns)` becomes `total_time_ns`."""
    return re.sub(r"[\s()\[\]-]+", "_", header.strip().lower()).strip("_")


def ns_per(unit: str) -> int | None:
    return NS_PER_UNIT.get(_UNIT_SPELLINGS.get(unit.strip().lower(), ""))


class CsvTable:
    def __init__(self, path: Path, lines: list[str], header: int, separator: str) -> None:
        self.path = path
        self.lines = lines
        self.separator = separator
        self.header_line = header + 1
        self.titles = [files.tidy(title) for title in _cells(lines[header], separator)]
        self.columns = [key(title) for title in self.titles]
        self._decimal_mark: str | None = None
        self._warning_lines: dict[str, dict[int, None]] = defaultdict(
            dict
        )  # each warning, with the lines that it is about

    @classmethod
    def find(cls, path: Path, text: str, is_header: Callable[[set[str]], bool]) -> "CsvTable | None":
        """Returns the table under the first line whose column keys satisfy `is_header`, or None."""
        lines = io.StringIO(text, newline="\n").readlines()
        for index, line in enumerate(islice(lines, limits.LINES_ABOVE_HEADER)):
            for separator in (mark for mark in SEPARATORS if mark in line and len(line) < limits.MIB):
                if is_header({key(title) for title in _cells(line, separator)}):
                    return cls(path, lines, index, separator)
        return None

    @classmethod
    def guess(cls, path: Path, text: str) -> "CsvTable | None":
        """Returns a table with unknown column names.

        Its header is the widest early line that is above a row of numbers.
        """
        lines = io.StringIO(text, newline="\n").readlines()
        top = [
            (index, line)
            for index, line in enumerate(lines[:HEADER_SEARCH_LINES])
            if re.search(r"\w", line) and len(line) < limits.MIB and not line.startswith("#")
        ]
        best = None
        widest = 1
        for (index, line), (next_index, _) in pairwise(top):
            for separator in (mark for mark in SEPARATORS if mark in line):
                below = (line[: limits.MIB] for line in lines[next_index : next_index + _MAX_ROW_LINES])
                cells = _cells(line, separator)
                row = next(csv.reader(below, delimiter=separator))
                titles = [cell for cell in cells if cell.strip()]
                width = len(cells) - next((count for count, cell in enumerate(reversed(cells)) if cell.strip()), 0)
                is_header = len(titles) > 1 and not is_figure(titles[0]) and any(map(is_figure, row))
                if is_header and widest < width <= len(row):
                    best = (index, separator)
                    widest = width
        return cls(path, lines, *best) if best else None

    @property
    def warnings(self) -> list[str]:
        """Returns the warnings about the rows that were read so far."""
        warnings = []
        for warning, lines in self._warning_lines.items():
            numbers = ", ".join(map(str, islice(lines, _MAX_LINES_LISTED)))
            warnings.append(f"line {numbers}{', …' if len(lines) > _MAX_LINES_LISTED else ''}: {warning}.")
        return warnings

    def _warn(self, line: int, warning: str) -> None:
        self._warning_lines[warning][line] = None

    def limit_rows(self, limit: int, times_per_row: int = 1) -> None:
        """Raises an error if the rows that are not empty hold more than `limit` times."""
        max_rows = limit // times_per_row
        if len(self.lines) <= max_rows:
            return
        if sum(len(line) > len(self.columns) for line in self.lines[self.header_line :]) > max_rows:
            raise InputError.too_many(self.path, limit)

    def end_at(self, last_line: int, notes: tuple[str, ...]) -> None:
        """Leaves out the lines below this one, with a warning for each that is neither blank nor a note."""
        for number, line in enumerate(self.lines[last_line:], last_line + 1):
            if line.strip() and not line.startswith(notes):
                self._warn(number, "it is text below the table, and is left out")
        self.lines = self.lines[:last_line]

    def _is_note(self, number: int, line: str, notes: tuple[str, ...]) -> bool:
        """Returns whether to skip the line. One that begins with # may also be a row, such as `#1 gemm,5`."""
        if line.strip() == "```":  # the table was pasted with its Markdown fence
            return True
        if not line.startswith(notes):
            return False
        cells = _cells(line, self.separator)
        if not line.startswith("#") or len(cells) != len(self.titles) or not any(map(is_figure, cells)):
            return True
        if re.match(r"#+\s", line):
            self._warn(number, "it begins with # and a space, so it is left out as a comment")
            return True
        self._warn(number, "it begins with #, and is read as a row; put a space after the # to make it a comment")
        return False

    def rows(self, ragged: bool = False, notes: tuple[str, ...] = ("#",)) -> Iterator[CsvRow]:
        """Yields the data rows. It skips empty ones, totals, repeated headers, and lines that begin with `notes`."""
        first_index = {column: index for index, column in reversed(list(enumerate(self.columns)))}
        repeats = [index for index, column in enumerate(self.columns) if column and index != first_index[column]]
        width = max(index for index, column in enumerate(self.columns) if column) + 1
        numbered = enumerate(islice(self.lines, self.header_line, None), self.header_line + 1)
        source = ("\n" if self._is_note(number, line, notes) else line for number, line in numbered)
        reader = csv.reader(source, delimiter=self.separator, skipinitialspace=True)
        last = self.header_line
        forms = list[tuple[int, int] | None]()
        for raw in self._guarded(reader):
            first = last + 1
            last = self.header_line + reader.line_num
            cells = [files.tidy(cell) for cell in raw]
            if not any(cells) or cells == self.titles:
                continue
            if _TOTAL.fullmatch(next(filter(None, cells))):
                if "" not in cells:
                    self._warn(first, "it is taken for a row of totals, and left out")
                continue
            if last == len(self.lines) and self.text(first, last).count('"') % 2:
                raise self.fault(first, "a quote is never closed; the file may be truncated")
            if any(cells[width:]) or (len(cells) < width and not ragged):
                advice = "quote values that hold the separator" if len(cells) > width else "is the file truncated?"
                raise self.fault(first, f"has {count(len(cells), 'field')}, but the header has {width}; {advice}")
            if not self.lines[last - 1].endswith("\n") and not self._is_complete(cells[-1], forms):
                problem = f"the file ends in {cells[-1][-30:]!r} with no line end, so it may be cut short"
                raise self.fault(last, f"{problem}; if it is complete, add a line end")
            if len(forms) < _FORMS_COMPARED:
                forms.append(_digit_counts(cells[-1]))
            cells += [""] * width
            for index in repeats:
                if cells[index] != cells[first_index[self.columns[index]]]:
                    problem = f"the column {self.columns[index]!r} appears twice, with different values"
                    raise self.fault(first, f"{problem}; remove or rename one")
            yield CsvRow(first, last, dict(zip(self.columns, cells, strict=False)))

    def _is_complete(self, cell: str, forms: list[tuple[int, int] | None]) -> bool:
        """Returns whether the file's last cell is not a number, or has as many digits as every cell above it."""
        if not cell or not re.search(r"[\d.,]$", self.lines[-1]):
            return True
        return len(forms) > 1 and set(forms) == {_digit_counts(cell)} != {None}

    def _guarded(self, reader: Iterator[list[str]]) -> Iterator[list[str]]:
        try:
            yield from reader
        except csv.Error as error:
            raise InputError.at(self.path, None, f"is not valid CSV: {error}") from error

    def text(self, first: int, last: int) -> str:
        return "".join(self.lines[first - 1 : last]).removesuffix("\n") + "\n"

    def origin(self, row: CsvRow) -> Origin:
        return Origin(self.text(row.line, row.last_line), row.line, row.last_line)

    def fault(self, line: int, problem: str) -> InputError:
        return InputError.at(self.path, line, problem)

    def timed(self, *stems: str) -> tuple[str, int] | None:
        """Returns the first column named by a stem and a time unit, and the nanoseconds in that unit."""
        for stem in stems:
            for column in self.columns:
                if column.startswith(f"{stem}_") and (scale := ns_per(column[len(stem) + 1 :])):
                    return column, scale
        return None

    def learn_decimal_mark(self, values: Iterable[str], default: str | None = None) -> None:
        """Sets the decimal mark from the values that are unambiguous. If there are none, `1,234` is refused."""
        marks = {mark for value in values if ("," in value or "." in value) and (mark := _decimal_mark(value))}
        if not marks:
            self._decimal_mark = default
        else:
            self._decimal_mark = marks.pop() if len(marks) == 1 else None

    def number(self, row: CsvRow, column: str | None) -> Decimal | None:
        """Returns the cell as a number, or None for an empty cell or a missing column."""
        written = row.cells.get(column or "", "")
        if written.isascii() and written.isdigit():
            return Decimal(written)
        if written.lower() in _ABSENT:
            return None
        if _SPREADSHEET_ERROR.fullmatch(written):
            self._warn(row.line, f"{column} is {written}, which counts as empty")
            return None
        text = _SPACES.sub("", written).replace("−", "-").removesuffix("%")
        if "," in text or "." in text:
            plain = "." if "," not in text and self.separator != ";" else None
            if not (mark := _decimal_mark(text) or self._decimal_mark or plain):
                problem = f"{column} is {written!r}, where the mark may be for decimals or for thousands"
                raise self.fault(row.line, f"{problem}; write it as 1234, or as 1.2340")
            whole, _, fraction = text.partition(mark)
            other = "," if mark == "." else "."
            text = whole.replace(other, "") if _GROUPED[other].fullmatch(whole) else whole
            text += f".{fraction}" if fraction else ""
        if not _NUMBER.fullmatch(text):
            raise self.fault(row.line, f"{column} is {written!r}, which is not a number; write it as 1234.5")
        return Decimal(text)

    def plain(self, text: str) -> str:
        """Returns a number in its shortest form, such as 1024 for `1024.000000`, and any other text unchanged."""
        if text.isdigit() or not re.fullmatch(r"-?\d[\d.,\s']*(e[-+]?\d\d?)?", text, re.I):
            return text
        try:
            return f"{(self.number(CsvRow(0, 0, {'cell': text}), 'cell') or Decimal()).normalize():f}"
        except InputError:
            return text

    def count(self, row: CsvRow, column: str | None) -> int | None:
        """Returns the cell as an integer.

        A mark before three digits separates thousands, unless the file shows otherwise.
        """
        written = row.cells.get(column or "", "")
        grouped = any(mark != self._decimal_mark and form.fullmatch(written) for mark, form in _GROUPED.items())
        value = Decimal(re.sub("[,.]", "", written)) if grouped else self.number(row, column)
        if value is not None and not (value.is_finite() and 0 <= value <= limits.COUNT and value == int(value)):
            raise self.fault(row.line, f"{column} is {written!r}; it must be a whole number from 0 to 2^63")
        return None if value is None else int(value)

    def column(self, name: str) -> str:
        """Returns the key of a column whose name may be written as one word or several: `GrdX` or `Grd X`."""
        return next((column for column in self.columns if column.replace("_", "") == name), name)

    def microseconds(self, row: CsvRow, timed: tuple[str, int] | None) -> float | None:
        """Returns the row's time in microseconds. `timed` is a result of the method `timed`."""
        value = self.number(row, timed[0]) if timed else None
        return None if value is None or timed is None else float(value * timed[1] / 1000)

    def others(self, row: CsvRow, used: Iterable[str | None]) -> Mapping[str, str]:
        """Returns the row's non-empty cells, except those in the `used` columns."""
        skip = {"", *used}
        return {column: cell for column, cell in row.cells.items() if column not in skip and cell}


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.rstrip("\n")], delimiter=separator, skipinitialspace=True), [])


def _digit_counts(cell: str) -> tuple[int, int] | None:
    """Returns (digits, 0) for an integer, (0, decimals) for a decimal number, and None for other text."""
    match = re.fullmatch(r"-?(\d+)(?:[.,](\d+))?", cell)
    return match and ((0, len(match[2])) if match[2] else (len(match[1]), 0))


def is_figure(cell: str) -> bool:
    return bool(re.fullmatch(r"[\d\s.,eE+-]*\d", cell.strip()) or _SPREADSHEET_ERROR.fullmatch(cell.strip()))


def _decimal_mark(text: str) -> str | None:
    """Returns the decimal mark if this number alone determines it, and otherwise None."""
    text = _SPACES.sub("", text)
    last = max(",.", key=text.rfind)
    other = "," if last == "." else "."
    if other in text:
        return last
    if text.count(last) > 1:
        return other if _GROUPED[last].fullmatch(text) else None
    return None if _GROUPED[last].fullmatch(text) else last
