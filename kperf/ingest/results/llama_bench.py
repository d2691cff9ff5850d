"""Reads the results of llama.cpp's llama-bench: CSV, JSON, JSON Lines, or its default Markdown table."""

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from kperf import limits
from kperf.errors import InputError
from kperf.ingest.results import result_rows, row_table
from kperf.ingest.results.llama_floors import Judge, Test
from kperf.ingest.results.result_rows import Result, Results, listed, word
from kperf.ingest.results.row_table import RowTable, TableRow
from kperf.parsing import files
from kperf.records import LLAMA_BENCH, Reading, ReadOptions, Subject

_UNITS = dict.fromkeys(("time_ns", "p10_ns", "p90_ns", "avg_ns", "stddev_ns"), "ns")
# Every other field is a setting, and is part of the shape if the file has several values of it.
_NOT_SETTINGS = {
    *(*_UNITS, "avg_ts", "stddev_ts", "samples_ns", "samples_ts", "test_time", "test"),
    *("n_prompt", "n_gen", "n_depth", "build_number", "cpu_info", "gpu_info"),
    *("model_type", "model_filename", "model_size", "model_n_params"),
}
_NOISY_SHARE = 0.1  # of the mean; a larger standard deviation usually means that one repetition was slow
_MAX_TOKENS = 10**7

_MARKDOWN_HEADER = re.compile(r"\|[ *\xa0]*test[ *\xa0]*\|[ *\xa0]*t/s[ *\xa0]*\|", re.I)
_MARKDOWN_NAMES = {
    **{"model": "model_type", "size": "model_size", "params": "model_n_params", "backend": "backends"},
    **{"ngl": "n_gpu_layers", "ncmoe": "n_cpu_moe", "threads": "n_threads", "sm": "split_mode", "fa": "flash_attn"},
    **{"nkvo": "no_kv_offload", "dev": "devices", "ts": "tensor_split", "ot": "tensor_buft_overrides"},
    **{"embd": "embeddings", "fitt": "fit_target", "fitc": "fit_min_ctx", "mmap": "use_mmap"},
}
_TEST_NAME = re.compile(r"(?:pp ?(\d+))?\+?(?:tg ?(\d+))?(?: ?@ ?d ?(\d+))?", re.I)
_RATE = re.compile(r"(\d{1,12}(?:[.,]\d{1,2})?)(?:\s*(?:±|\+/?-)\s*(\d{1,12}(?:[.,]\d{1,2})?))?")
# What the CUDA, ROCm and Vulkan backends print on stderr, above the table.
_DEVICE = re.compile(r"\s*Device (\d+): ([^,]+),|ggml_vulkan: (\d+) = (.+?)(?: \([^()]*\))? \|")


def is_header(columns: set[str]) -> bool:
    return {"n_prompt", "n_gen", "avg_ns"} <= columns


def is_markdown(text: str) -> bool:
    return bool(_MARKDOWN_HEADER.search(files.without_colours(text)))


def json_in(text: str) -> str | None:
    """Returns llama-bench's JSON with blank lines in place of the log that stderr adds, or None for other text."""
    if not re.search(r'"avg_ns"\s*:', text) or '"n_gen"' not in text:
        return None
    is_json = re.compile(r'\s*([{}\]",\d]|\[\s*($|\{))').match
    return "\n".join(line if is_json(line) or '"avg_ns"' in line else "" for line in text.split("\n"))


def from_markdown(path: Path, text: str) -> RowTable:
    return RowTable.of(path, "a Markdown table", _markdown_rows(path, text))


def _markdown_rows(path: Path, text: str) -> Iterator[TableRow]:
    """Yields the rows of every table, with the fields that the other formats have."""
    columns: list[str] = []
    devices: dict[int, str] = {}
    lines = files.without_colours(text).split("\n")
    for number, line in enumerate(lines, 1):
        if device := _DEVICE.match(line):
            index = int(device[1] or device[3])
            devices = (devices if index else {}) | {index: device[2] or device[4]}
        if not line.lstrip().startswith("|"):
            continue
        cells = [cell.strip("* \t\xa0") for cell in line.strip().removeprefix("|").removesuffix("|").split("|")]
        if _MARKDOWN_HEADER.search(line):
            columns = [_MARKDOWN_NAMES.get(title.lower(), title.lower()) for title in cells]
        elif _is_rule(line):
            continue
        elif number < len(lines) and _is_rule(lines[number]):  # the header of some other table
            columns = []
        elif columns and any(cells):
            fields = _markdown_fields(columns, cells) if line.rstrip().endswith("|") else None
            if fields is None:
                raise InputError.at(path, number, "is not a whole row of llama-bench's table; correct or remove it")
            yield row_table.at_line(number, line, fields | {"gpu_info": ", ".join(devices.values())})


def _is_rule(line: str) -> bool:
    return bool(re.fullmatch(r"[\s|:]*-[\s|:-]*", line)) and "|" in line


def _markdown_fields(columns: list[str], cells: list[str]) -> dict[str, str] | None:
    if "tensor_buft_overrides" in columns and len(cells) > len(columns):  # its patterns may hold bars
        start = columns.index("tensor_buft_overrides")
        end = start + len(cells) - len(columns) + 1
        cells = [*cells[:start], "|".join(cells[start:end]), *cells[end:]]
    if len(cells) != len(columns):
        return None
    fields = dict(zip(columns, cells, strict=True))
    test = _TEST_NAME.fullmatch(fields["test"])
    rate = _RATE.fullmatch(fields.pop("t/s"))
    if not (test and rate):
        return None
    prompt, generated, depth = test.groups("0")
    fields |= {"n_prompt": prompt, "n_gen": generated, "n_depth": depth}
    mean, deviation = (float(figure.replace(",", ".")) for figure in rate.groups("0"))
    time_ns = 1e9 * (float(prompt) + float(generated)) / mean if mean else 0
    stddev_ns = time_ns * deviation / mean if mean else 0
    return fields | {"avg_ts": str(mean), "avg_ns": f"{time_ns:.0f}", "stddev_ns": f"{stddev_ns:.0f}"}


def read(table: RowTable, options: ReadOptions) -> Reading:
    fields_by_row = [row.by_key() for row in table.rows]
    settings = _varying_settings(fields_by_row)
    judge = Judge(table.path, options)
    rows = []
    noisy = []
    for row, fields in zip(table.rows, fields_by_row, strict=True):
        test = _test(table, row, fields)
        samples_ns = [float(sample) for sample in re.findall(r"\d+(?:\.\d+)?", fields.get("samples_ns", ""))]
        cells = fields | _times(table, fields, samples_ns) | {"test": test.name, "gpu": test.gpu or ""}
        if not samples_ns and _is_noisy(table, fields):
            noisy.append(f"{test.name} at {row.place}")
        stated = judge.work(test)
        keys = {name: cell for name, cell in fields.items() if cell and not name.startswith("samples_")}
        if stated.bytes:
            keys["formula"] = test.formula
        rows.append(
            Result(
                place=row.place,
                origin=row.origin,
                axes={name: word(table.plain(fields[name])) for name in settings if fields.get(name)},
                cells=cells,
                units=_UNITS,
                keys=keys,
                subject=Subject("", phase=test.phase),
                calls=len(samples_ns) or None,
                stated=stated,
            )
        )
    warnings = judge.finish()
    if noisy:
        warnings.append(
            f"These vary by more than {100 * _NOISY_SHARE:.0f} % between repetitions, and the file has only their "
            f"mean: {listed(noisy)}. With `-o json`, kperf takes the median."
        )
    roles = {
        "name": "test",
        "time": "time_ns",
        "p10": "p10_ns",
        "p90": "p90_ns",
        "hardware": "gpu",
        "model": "model_type",
    }
    return result_rows.read(Results(table.path, LLAMA_BENCH, rows, roles, table.csv, warnings), options)


def _varying_settings(fields_by_row: Sequence[Mapping[str, str]]) -> list[str]:
    """Returns the fields that tell apart the runs of one test. Constant ones would keep two files from matching."""
    names = dict.fromkeys(name for fields in fields_by_row for name in fields if name not in _NOT_SETTINGS)
    varying = [name for name in names if len({fields.get(name, "") for fields in fields_by_row}) > 1]
    for name in ("model_filename", "model_size"):  # two quantizations may have one model_type
        by_type = defaultdict(set)
        for fields in fields_by_row:
            by_type[fields.get("model_type")].add(fields.get(name))
        if any(len(values) > 1 for values in by_type.values()):
            return [name, *varying]
    return varying


def _test(table: RowTable, row: TableRow, fields: Mapping[str, str]) -> Test:
    def integer(name: str, default: int, minimum: int = 0) -> int:
        text = re.sub(r"[\s,']|\.0*$", "", fields.get(name) or str(default))
        if not (re.fullmatch(r"-?\d{1,9}", text) and minimum <= int(text) <= _MAX_TOKENS):
            problem = f"{name} is {fields[name]!r:.40}; it must be a whole number from {minimum} to {_MAX_TOKENS:,}"
            raise table.fault(row, problem)
        return int(text)

    # The Markdown table leaves out the settings that have their default.
    batch = integer("n_batch", 2048, minimum=1)
    test = Test(
        prompt=integer("n_prompt", 0),
        generated=integer("n_gen", 0),
        depth=integer("n_depth", 0),
        batch=batch,
        micro_batch=min(integer("n_ubatch", 512) or batch, batch),
        gpu_layers=integer("n_gpu_layers", -1, minimum=-_MAX_TOKENS),
        settings={name: table.plain(cell) for name, cell in fields.items()},
        line=row.origin.line_start,
    )
    if not (test.prompt or test.generated):
        raise table.fault(row, "has neither n_prompt nor n_gen, so it is no test of llama-bench; remove it")
    return test


def _times(table: RowTable, fields: Mapping[str, str], samples_ns: list[float]) -> dict[str, str]:
    """Returns the median of the repetitions and their spread, or their mean if the file has nothing else."""
    if not samples_ns or max(samples_ns) > limits.COUNT:
        return {"time_ns": fields.get("avg_ns", "")}
    times = {"time_ns": str(statistics.median(samples_ns))}
    if len(samples_ns) > 1:
        p10_ns, p90_ns = np.percentile(samples_ns, [10, 90]).tolist()
        times |= {"p10_ns": str(p10_ns), "p90_ns": str(p90_ns)}
    return times


def _is_noisy(table: RowTable, fields: Mapping[str, str]) -> bool:
    mean, deviation = (table.plain(fields.get(name, "")) for name in ("avg_ns", "stddev_ns"))
    return mean.isdecimal() and deviation.isdecimal() and float(deviation) > _NOISY_SHARE * float(mean) > 0
