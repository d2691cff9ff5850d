"""Turns benchmark results, as rows of named fields, into measurements.

--where, --column, --unit and --op are applied here, to every results format.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from decimal import Decimal, InvalidOperation
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

from kperf import limits
from kperf.errors import InputError, KperfError, NotForIngest, suggest
from kperf.ingest.csv_table import CsvRow, CsvTable, key, ns_per
from kperf.ingest.rejects import Rejects
from kperf.ingest.results import units
from kperf.ingest.results.op_template import OpTemplate
from kperf.records import (
    Measurement,
    Origin,
    Reading,
    ReadOptions,
    ReportedGpu,
    Stated,
    Subject,
    Times,
    dtypes,
    is_time,
    names,
    pairs,
    shapes,
)
from kperf.wording import count

FIGURES = ("time", "p10", "p90", "bytes", "flops")
# What --column can name. The role `shape` takes a list of fields, which become the axes.
ROLES = (
    *(*FIGURES, "unit", "name", "op", "impl", "shape", "workload", "dtype", "hardware", "model", "regime"),
    *("correct", "peak_class"),
)


class Result(NamedTuple):
    place: str  # where the row is, for messages, such as "line 3"
    origin: Origin
    axes: Mapping[str, str]  # the fields that distinguish its workload from others
    cells: Mapping[str, str]  # its other fields
    units: Mapping[str, str] = {}  # for the cells whose unit the format states
    keys: Mapping[str, Any] = {}  # stored with the measurement, unless they have a role
    subject: Subject = Subject("")
    calls: int | None = None
    stated: Stated = Stated()  # the work that the format implies, unless a role or --op gives another

    def spelling(self, name: str) -> str | None:
        """Returns the row's own spelling of a field's name. Letter case matters only if two fields differ by it."""
        if name in self.axes or name in self.cells:
            return name
        return next((spelling for spelling in (*self.axes, *self.cells) if key(spelling) == key(name)), None)

    def field(self, name: str) -> str:
        spelling = self.spelling(name) or ""
        return self.axes.get(spelling) or self.cells.get(spelling, "")


@dataclass
class Results:
    path: Path
    format: str
    rows: list[Result]
    roles: dict[str, str]  # the cell that has each role, unless --column names another
    table: CsvTable | None = None  # for CSV: parses numbers as the file writes them
    warnings: list[str] = field(default_factory=list)
    gpus: list[ReportedGpu] = field(default_factory=list)
    # Set if kperf chose the axes: the remaining columns. Two rows of one workload must not differ in these.
    other_columns: Sequence[str] | None = None
    timing: str = "benchmark"  # or "trace", if the rows are the parts of one program

    def fault(self, row: Result, problem: str) -> InputError:
        line = row.origin.line_start
        return InputError.at(self.path, line, problem if line else f"{row.place}: {problem}")


def check(options: ReadOptions) -> None:
    """Raises an error if --column, --unit or --op is malformed."""
    for role, _ in pairs(options.column):
        if role.lower() not in ROLES:
            raise KperfError(f"--column has no role {role!r}{suggest(role, ROLES)}; there are {', '.join(ROLES)}")
        if sum(role.lower() == other.lower() for other, _ in pairs(options.column)) > 1 and role.lower() != "shape":
            raise KperfError(f"--column names two fields for {role}; give one")
    if options.unit:
        units.check(options.unit)
    if options.op:
        OpTemplate(options.op)


def named_roles(options: ReadOptions) -> dict[str, str]:
    return {role.lower(): name for role, name in pairs(options.column) if role.lower() != "shape"}


def named_axes(options: ReadOptions) -> list[str]:
    lists = (text for role, text in pairs(options.column) if role.lower() == "shape")
    return [name.strip() for text in lists for name in text.split(",") if name.strip()]


def word(value: Any) -> str:
    """Returns a name or a value in the form that it takes in a shape, without spaces."""
    return re.sub(r"\s+", "_", shapes.spell(value))


def listed(items: Iterable[str], limit: int = 8) -> str:
    distinct = [item[:60] for item in dict.fromkeys(items)]
    return ", ".join(distinct[:limit]) + (", …" if len(distinct) > limit else "")


def flag(option: str, name: str, value: str) -> str:
    return f"--{option} {shlex.quote(f'{name}={value}')}"


@contextmanager
def expecting(path: Path, what: str) -> Iterator[None]:
    """Turns the errors of a reader that assumes a JSON document's layout into an `InputError`."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise InputError.at(
            path, None, f"is not {what} in a layout that kperf knows ({why:.150}); export it again"
        ) from error


def read(results: Results, options: ReadOptions) -> Reading:
    if len(results.rows) > limits.MEASUREMENTS:
        raise InputError.too_many(results.path, limits.MEASUREMENTS)
    return _Reader(results, options).read()


class _Reader:
    def __init__(self, results: Results, options: ReadOptions) -> None:
        self.results = results
        self.options = options
        self.warnings = list(results.warnings)
        self.named = named_roles(options)
        self.axes = named_axes(options)
        self.op = OpTemplate(options.op) if options.op else None
        # A field has one role: with --column impl=name, the name is no longer the label.
        taken = {key(name) for name in self.named.values()} | ({"op"} if "name" in self.named else set())
        self.roles = {role: name for role, name in results.roles.items() if key(name) not in taken} | self.named
        self.unranked: list[str] = []
        # By field, then by the work that --op gives: the field's values in the rows that get that work.
        self.values_by_work: dict[str, dict[str, dict[str, None]]] = defaultdict(lambda: defaultdict(dict))

    def read(self) -> Reading:
        results = self.results
        rejects = Rejects()
        self._require("--where", (name for name, _ in pairs(self.options.where)), results.rows)
        rows = self._selected_rows()
        self._require("--column", (*self.named.values(), *self.axes), rows)
        self._require("--op", self.op.fields if self.op else (), rows)
        if results.table:
            results.table.learn_decimal_mark(self._text(row, role) for row in rows for role in FIGURES)
        reading = Reading(results.format, gpus=results.gpus, warnings=self.warnings)
        reading.first_impl = next((impl for row in rows if (impl := self._text(row, "impl"))), None)
        seen: dict[Subject, Result] = {}
        for row in rows:
            if time_us := rejects.check_time(self._microseconds(row, "time"), row.place):
                measurement = self._measurement(row, time_us)
                if (first := seen.setdefault(measurement.subject, row)) is not row:
                    self._repeated(row, first)
                reading.measurements.append(measurement)
        self._check_gpus({subject.gpu for subject in seen if subject.gpu})
        if self.unranked:
            self.warnings.append(f"{self.named['impl']} is missing, so these are not ranked: {listed(self.unranked)}.")
        self._warn_of_op()
        if not rows and results.warnings:
            raise InputError.at(results.path, None, " ".join(["holds no usable times.", *results.warnings]))
        return rejects.close(results.path, reading)

    def _require(self, option: str, wanted: Iterable[str], rows: list[Result]) -> None:
        for name in wanted:
            if rows and not any(row.spelling(name) for row in rows):
                known = dict.fromkeys(field_name for row in rows for field_name in (*row.axes, *row.cells))
                problem = f"has no field {name!r} for {option}{suggest(name, known)}; it has {listed(known, 40)}"
                raise InputError.at(self.results.path, None, problem)

    def _selected_rows(self) -> list[Result]:
        """Returns the rows that --where selects. A row must match one of the patterns of every field that it names."""
        rows = self.results.rows
        patterns: dict[str, list[str]] = defaultdict(list)
        for name, pattern in pairs(self.options.where):
            patterns[name].append(pattern)
        for name, field_patterns in patterns.items():
            values = dict.fromkeys(row.field(name) for row in rows)
            matching = [{value for value in values if _matches(value, pattern)} for pattern in field_patterns]
            if rows and not all(matching):
                problem = f"no row matches {flag('where', name, field_patterns[matching.index(set())])}"
                among = "" if rows is self.results.rows else "in the rows that the other conditions leave, "
                raise NotForIngest.at(
                    self.results.path, None, f"{problem}; {among}{name} is {listed(filter(None, values), 40)}"
                )
            wanted = set().union(*matching)
            rows = [row for row in rows if row.field(name) in wanted]
        if left_out := len(self.results.rows) - len(rows):
            self.warnings.append(f"--where leaves out {left_out:,} of {count(len(self.results.rows), 'row')}.")
        return rows

    def _text(self, row: Result, role: str) -> str:
        if (name := self.roles.get(role)) is None:
            return ""
        if role not in self.named or (role in FIGURES and name in row.cells):
            return row.cells.get(name, "")
        return row.field(name)

    def _as_csv(self, row: Result, role: str) -> tuple[CsvRow, str]:
        line = row.origin.line_start or 0
        name = self.roles[role]
        return CsvRow(line, line, {name: self._text(row, role)}), name

    def _number(self, row: Result, role: str) -> Decimal | None:
        if not (text := self._text(row, role)):
            return None
        if self.results.table:
            return self.results.table.number(*self._as_csv(row, role))
        try:
            return Decimal(repr(float(text)))
        except (ValueError, InvalidOperation):
            raise self.results.fault(row, f"{self.roles[role]} is {text!r:.40}, which is not a number") from None

    def _count(self, row: Result, role: str) -> int | None:
        if self.results.table and role in self.roles:
            return self.results.table.count(*self._as_csv(row, role))
        value = self._number(row, role)
        if value is not None and not (value.is_finite() and 0 <= value <= limits.COUNT):
            raise self.results.fault(row, f"{self.roles[role]} is {value}; it must be a number from 0 to 2^63")
        return None if value is None else round(value)

    def _microseconds(self, row: Result, role: str) -> float | None:
        value = self._number(row, role)
        return None if value is None else float(value * self._ns_per_unit(row, role) / 1000)

    def _ns_per_unit(self, row: Result, role: str) -> int:
        name = row.spelling(self.roles[role]) or ""
        if units.is_no_time(name):
            raise self.results.fault(row, f"{name} is not a time; name a column of times with --column {role}=NAME")
        column_unit = row.units.get(name) or units.named_in(name)
        cell = self._text(row, "unit") if role == "time" or not column_unit else ""
        if cell and not ns_per(cell):
            timed = next((text for row in self.results.rows if ns_per(text := self._text(row, "unit"))), None)
            remedy = f"keep the times with {flag('where', self.roles['unit'], timed)}" if timed else "kperf reads times"
            raise self.results.fault(
                row, f"{self.roles['unit']} is {cell!r:.40}, which is not a unit of time; {remedy}"
            )
        if column_unit and cell and ns_per(column_unit) != ns_per(cell):
            raise self.results.fault(
                row, f"{name} is in {column_unit}, but {self.roles['unit']} is {cell}; correct one"
            )
        stated = column_unit or cell
        given = self.options.unit
        if stated and given and role == "time" and ns_per(stated) != ns_per(given):
            remedy = "leave --unit out, or drop a remembered one with --clear unit"
            raise self.results.fault(row, f"the file says that its times are in {stated}, not {given}; {remedy}")
        if scale := ns_per(stated or given or ""):
            return scale
        if role != "time":
            return self._ns_per_unit(row, "time")
        raise self.results.fault(row, f"the file does not state the unit of {name}; pass --unit s, ms, us or ns")

    def _measurement(self, row: Result, time_us: float) -> Measurement:
        text = {role: self._text(row, role) for role in self.roles}
        used = {row.spelling(name) for name in self.roles.values()}
        role = "op" if "op" in text else "name"
        if text.get(role) == "":
            raise self.results.fault(row, f"{self.roles[role]} is empty; give it in every row")
        if text.get("impl") == "" and "impl" in self.named:
            self.unranked.append(row.place)
        axes = {word(row.spelling(name)): word(row.field(name)) for name in self.axes if row.field(name)}
        if not self.axes:
            named = {row.spelling(name) for name in self.named.values()}
            axes = {name: value for name, value in row.axes.items() if name not in named}
        given = _stated_shape(text) | axes
        label = text.get(role, "")
        keys = {"op": label.replace(" ", "_")} | given if role == "op" else {}
        moved = self._count(row, "bytes")
        flops = self._count(row, "flops")
        if not keys and not flops:
            flops = None if moved is None else 0
        stated = Stated(keys, bytes=moved, flops=flops) if keys or flops or moved is not None else row.stated
        shape = keys or {name: value for name, value in given.items() if name != "op" or name in axes}
        if self.op and (declared := self._declared(self.op, row, label, given)):
            op_keys, other_keys = declared
            stated = Stated(op_keys)
            shape = op_keys | other_keys
        elif self.op:
            lacking = next(name for name in self.op.fields if not row.field(name))
            stated = Stated(no_floor=f"it has no field {lacking} for --op")
        subject = row.subject._replace(
            label=label or row.cells.get("group") or shape.get("op") or names.stem(self.results.path.name),
            shape=shapes.render(shape),
            regime=text.get("regime", ""),
            timing=self.results.timing,
            gpu=text.get("hardware") or row.subject.gpu,
            model=text.get("model") or None,
            impl=text.get("impl") or None,
            workload=text.get("workload") or text.get("stated_shape") or row.subject.workload,
            dtype=text.get("dtype", "").lower() or row.subject.dtype,
        )
        if subject.impl and not subject.workload and (axes or self.op):
            workload = shapes.render({name: value for name, value in given.items() if name != "dtype"})
            subject = subject._replace(workload=workload or None, dtype=_dtype(shape.get("dtype")))
        p10_us, p90_us = (self._optional_us(row, percentile) for percentile in ("p10", "p90"))
        skipped = {key(name) for name in (*used, *axes) if name}
        kept = {name: value for name, value in row.keys.items() if key(name) not in skipped}
        if text.get("correct"):
            kept["correct"] = text["correct"]
        return Measurement(
            subject,
            Times(time_us, row.calls, p10_us=p10_us, p90_us=p90_us, total_own_us=self._optional_us(row, "total")),
            stated._replace(peak_class=text.get("peak_class") or stated.peak_class),
            row.origin,
            keys=kept,
        )

    def _optional_us(self, row: Result, role: str) -> float | None:
        time_us = self._microseconds(row, role)
        return time_us if time_us and is_time(time_us) else None

    def _declared(
        self, op: OpTemplate, row: Result, label: str, given: dict[str, str]
    ) -> tuple[dict[str, str], dict[str, str]] | None:
        """Returns the op's keys and the rest of the row's shape, or None if the row lacks a field that --op needs."""
        if not all(map(row.field, op.fields)):
            return None
        try:
            keys = op.filled(row.field)
        except KperfError as error:
            raise self.results.fault(row, str(error)) from error
        copied = {word(row.spelling(name)) for name in op.copied}
        read = {word(row.spelling(name)) for name in op.fields}
        key_spellings = {name.lower(): name for name in keys}
        rest = {}
        for name, value in given.items():
            same_key = key_spellings.get(name.lower())
            if name in copied or (same_key and shapes.includes(f"{name}={value}", f"{name}={keys[same_key]}")):
                continue
            if name in keys and name != "op" and name not in read and op.is_fixed(name):
                problem = f"{name} is {value}, but --op says {keys[name]}; write {name}={{{name}}}, or use --where"
                raise self.results.fault(row, problem)
            rest[f"source_{name}" if same_key else name] = value
        for name, value in ({self.roles.get("op") or self.roles.get("name", ""): label} | rest).items():
            if name not in read:
                self.values_by_work[name][shapes.render(keys)][value] = None
        return keys, rest

    def _warn_of_op(self) -> None:
        """Warns if --op gives different rows the same work. One formula seldom fits both forward and backward."""
        for name, by_work in self.values_by_work.items():
            if values := next((group for group in by_work.values() if len(group) > 1), None):
                self.warnings.append(
                    f"--op gives the same work to rows that differ in {name} ({listed(values)}). "
                    f"If it does not fit them all, choose with {flag('where', name, next(iter(values)))}."
                )

    def _repeated(self, row: Result, first: Result) -> None:
        problem = f"repeats the workload and implementation of {first.place}"
        if differing := [name for name in self.results.other_columns or () if row.field(name) != first.field(name)]:
            axes = ",".join([*(self.axes or row.axes), differing[0]])
            remedies = f"{flag('where', differing[0], first.field(differing[0]))}, or {flag('column', 'shape', axes)}"
            raise self.results.fault(row, f"{problem}, but differs in {listed(differing)}; pass {remedies}")
        self.warnings.append(f"{row.place} {problem}.")

    def _check_gpus(self, gpus: set[str]) -> None:
        """Refuses --hardware for several GPUs, since implementations would then be ranked across different GPUs."""
        if self.options.hardware and len(gpus) > 1 and "impl" in self.roles:
            choice = flag("where", self.roles.get("hardware", "gpu"), min(gpus))
            problem = f"has {len(gpus)} GPUs, which --hardware would mix; leave it out, or choose one with {choice}"
            raise InputError.at(self.results.path, None, problem)


def _matches(value: str, pattern: str) -> bool:
    forms = (value.casefold(), value.casefold().replace("_", " "))
    pattern = pattern.casefold()
    is_that_type = dtypes.find(pattern) is not None and dtypes.find(pattern) == dtypes.find(value)
    return is_that_type or any(form == pattern or fnmatchcase(form, pattern) for form in forms)


def _dtype(text: str | None) -> str | None:
    return text and (dtypes.find(text) or text)


def _stated_shape(text: Mapping[str, str]) -> dict[str, str]:
    """Returns the shape keys from a timing table's columns `shape`, `params` and `dtype`."""
    shape = text.get("stated_shape", "")
    params = text.get("params", "").replace(";", " ")
    keys = shapes.parse(shape) or ({"shape": "".join(shape.split())} if shape else {})
    keys |= {name: value.replace(" ", "") for name, value in shapes.parse(params).items()}
    types = [dtypes.find(part) or part.strip() for part in text.get("dtype", "").split("/") if part]
    return keys | dict(zip(("dtype", "out_dtype"), types, strict=False))
