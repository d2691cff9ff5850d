"""Reads TritonBench's CSV: the input, and then a column `IMPL-METRIC` for each implementation and metric."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from kperf import limits
from kperf.errors import NotForIngest
from kperf.ingest.csv_table import HEADER_SEARCH_LINES, SEPARATORS, CsvTable, is_figure, key
from kperf.ingest.results import result_rows, row_table, timing_table
from kperf.ingest.results.result_rows import Result, Results, listed, word
from kperf.ingest.results.row_table import RowTable, TableRow
from kperf.records import Reading, ReadOptions, dtypes, names

_METRIC = re.compile(r"([^;,\t|]+)-(latency|speedup|accuracy|tflops|gbps)", re.I)
_TUPLE = re.compile(r"[(\[]([^()\[\]]*)[)\]]")
_SUMMARY_ROWS = ("average", "hashes")
_AVERAGE_ROW = re.compile(r"^\W*average\b", re.I | re.M)
_SIMPLE_AVERAGE = re.compile(r"[\d.,e-]+")  # --simple-output joins the averages in one cell
_SPREAD = re.compile(r"\s*\(±.*\)$")
_GENERATED_NAME = re.compile(r"op_(.+)_\w{8}")


def find(path: Path, text: str) -> CsvTable | None:
    """Returns the table, if the text is TritonBench's. Other tables have columns such as `p50-latency` too."""
    for index, line in enumerate(islice(io.StringIO(text[: limits.MIB]), HEADER_SEARCH_LINES)):
        for separator in (mark for mark in SEPARATORS if mark in line):
            label, *titles = (title.strip() for title in next(csv.reader([line], delimiter=separator)))
            impls = [match[1] for title in titles if (match := _METRIC.fullmatch(title))]
            if not impls or any(timing_table.STATISTIC.fullmatch(key(impl)) for impl in impls):
                continue
            if label.lower() == "x_val" or _TUPLE.match(label) or _AVERAGE_ROW.search(text):
                return CsvTable(path, io.StringIO(text, newline="\n").readlines(), index, separator)
    return None


def read(csv_table: CsvTable, options: ReadOptions) -> Reading:
    impls = [title[: -len("-latency")] for title in csv_table.titles if title.lower().endswith("-latency")]
    if not impls:
        problem = "is TritonBench's output without times; run it with --metrics latency, and kperf computes rates"
        raise NotForIngest.at(csv_table.path, csv_table.header_line, problem)
    csv_table.limit_rows(limits.MEASUREMENTS, len(impls))
    table = row_table.from_csv(csv_table, ragged=True)
    warnings: list[str] = []
    table = table._replace(rows=list(_inputs(table, warnings)))
    if "time" in result_rows.named_roles(options):
        return timing_table.read(table, options)
    stem = names.stem(table.path.name)
    label = generated[1] if (generated := _GENERATED_NAME.fullmatch(stem)) else ""
    rows = []
    failures = []
    for row in table.rows:
        axes = _axes(table, row)
        for impl in impls:
            metrics = _metrics(row, impl, impls)
            # The message of an implementation that failed is in its first column.
            message = next(iter(metrics.values()))
            latency = _SPREAD.sub("", metrics.pop("latency"))
            if not is_figure(latency) and message:
                failures.append(f"{impl} at {row.place} ({message.splitlines()[0][:40]})")
                continue
            cells = {
                "impl": impl,
                "time": latency,
                "accuracy": table.plain(metrics.get("accuracy", "")),
                "group": label,
            }
            keys = {name: cell for name, cell in metrics.items() if cell}
            rows.append(Result(f"{row.place}, {impl}", row.origin, axes, cells, {"time": "ms"}, keys))
    if failures:
        warnings.append(f"These failed, and have no time: {listed(failures)}.")
    roles = {"impl": "impl", "time": "time", "correct": "accuracy"}
    return result_rows.read(Results(table.path, "tritonbench", rows, roles, csv_table, warnings), options)


def _inputs(table: RowTable, warnings: list[str]) -> Iterator[TableRow]:
    """Yields the rows that are inputs, and warns of other text among them."""
    other_lines = []
    for row in table.rows:
        first, *figures = row.cells.values()
        if any(_METRIC.fullmatch(cell) for cell in figures):
            raise table.fault(row, "begins a second table; save each operator's results in a file of its own")
        if first.lower() in _SUMMARY_ROWS:
            continue
        if any(figures):
            yield row
        elif not _SIMPLE_AVERAGE.fullmatch(first) or row is not table.rows[-1]:
            other_lines.append(row.place)
    if other_lines:
        warnings.append(f"These hold no results, and are left out: {listed(other_lines)}.")


def _metrics(row: TableRow, impl: str, impls: list[str]) -> dict[str, str]:
    """Returns the implementation's cells by metric. Names may have hyphens: `cudnn-9-latency` is not of `cudnn`."""
    longer = tuple(f"{other}-" for other in impls if other.startswith(f"{impl}-"))
    return {
        key(title[len(impl) + 1 :]): cell
        for title, cell in row.cells.items()
        if title.startswith(f"{impl}-") and not title.startswith(longer)
    }


def _axes(table: RowTable, row: TableRow) -> dict[str, str]:
    """Returns the input's fields: `(2048, 1024)` below `(M, H)` gives M and H."""
    label = table.columns[0]
    text = row.cells[label]
    if not (values := _TUPLE.fullmatch(text)):
        return {_field_name(label): word(table.plain(text))}
    parts = [part.strip(" '\"") for part in values[1].split(",") if part.strip()]
    parts = [(part.startswith("torch.") and dtypes.find(part)) or word(part) for part in parts]
    fields = [_field_name(name) for name in label.split(",")]
    if len(set(fields)) != len(parts):
        fields = [f"arg{index}" for index in range(len(parts))]
    return dict(zip(fields, parts, strict=False))


def _field_name(label: str) -> str:
    return re.sub(r"\W+", "_", label).strip("_") or "x_val"
