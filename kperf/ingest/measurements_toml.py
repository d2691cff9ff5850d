"""Reads `measurements.toml`, which has one `[[m]]` table per record."""

import re
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from kperf import limits
from kperf.errors import InputError, NotForIngest, closest_match
from kperf.parsing import files
from kperf.parsing.toml_layout import TableLines, array_tables, line_of
from kperf.records import (
    KINDS,
    TIMINGS,
    KernelUse,
    Launch,
    Measurement,
    Origin,
    Reading,
    ReportedGpu,
    Stated,
    Subject,
    Times,
    counters,
    is_time,
    names,
    shapes,
)
from kperf.records.steps import CAUSES, Step, Timeline, Wait

SHAPE_MARK = " · "
Check = tuple[Callable[[Any], bool], str]  # a test of a value, and what the error message says it must be


def _within(low: float, high: float) -> Callable[[Any], bool]:
    return lambda value: files.is_number(value) and low <= value <= high


def _integer(low: int, high: int) -> Check:
    return lambda value: _within(low, high)(value) and value == int(value), f"a whole number from {low}, without quotes"


def _is_kernel(item: Any) -> bool:
    fields = {"name": item} if isinstance(item, str) else item
    return isinstance(fields, dict) and "name" in fields and not any(_faults(fields, _KERNEL, strict=True))


_TEXT: Check = (lambda value: isinstance(value, str), "text in quotes")
_TIME: Check = (
    lambda value: files.is_number(value) and is_time(value),
    "a positive, finite number of µs, without quotes",
)
_DURATION: Check = (_within(0, 1e15), "a number of µs from 0, without quotes")
_AMOUNT: Check = (_within(0, limits.COUNT), "a number from 0 to 2^63, without quotes")
_FLAG: Check = (lambda value: isinstance(value, bool), "true or false")
_COUNT = _integer(1, limits.COUNT)
_INDEX = _integer(0, 2**31 - 1)
_KERNEL = {"name": _TEXT, "launches": _COUNT, "total_us": _DURATION}


def _decodes(value: object, kind: type) -> bool:
    try:
        return isinstance(value, str) and msgspec.json.decode(value, type=kind) is not None
    except msgspec.DecodeError:
        return False


REGIME = {"name": _TEXT, "process": _INDEX, "device": _INDEX, "steps": _COUNT}
REGIME |= dict.fromkeys(
    ("busy_us", "span_us", "other_us", "host_us", "p50_us", "p99_us", "untraced_step_us"), _DURATION
)
REGIME |= dict.fromkeys(("between_us", "counted_bytes", "clock_mhz", "model_bytes", "model_tokens"), _AMOUNT)
REGIME |= {"model_expected_bytes": _AMOUNT, "peak_memory_bytes": _AMOUNT, "stack": _TEXT, "model_note": _TEXT}
REGIME["model_flops"] = (lambda value: _decodes(value, dict[str, float]), "JSON of FLOPs by peak class")
REGIME |= dict.fromkeys(("requests", "tokens_per_s", "graph_pct"), _AMOUNT) | {"inferred": _FLAG}
_STEP = {**dict.fromkeys(("number", "requests", "tokens"), _INDEX), "is_outlier": _FLAG}
_STEP |= dict.fromkeys(("step_us", "busy_us", "start_us", "between_us", "stall_us"), _DURATION)
_WAIT = {"site": _TEXT, "site_kind": _TEXT, "total_us": _DURATION, "gap_us": _DURATION, "in_outlier": _FLAG}
_WAIT["cause"] = (lambda value: value in CAUSES, "a cause of idle time")


def _tables_of(checks: dict[str, Check], *required: str) -> Check:
    def is_valid(table: Any) -> bool:
        return isinstance(table, dict) and table.keys() >= set(required) and not _faults(table, checks, strict=True)

    return lambda value: isinstance(value, list) and all(map(is_valid, value)), "a list as `kperf export` writes it"


_REGIME_TABLE = REGIME | {
    "left_out": _tables_of(_STEP, "number", "step_us", "busy_us"),
    "waits": _tables_of(_WAIT, "cause", "site", "total_us"),
}
_GPU = {"name": _TEXT, "bandwidth_gbs": _AMOUNT, "l2_bytes": _COUNT}
_GPU |= {"sms": _COUNT, "memory_bytes": _COUNT, "capability": _TEXT}
_GPU_PEAKS = {"fp32_tflops": "fp32", "fp64_tflops": "fp64"}
_GPU |= dict.fromkeys(_GPU_PEAKS, _AMOUNT)
# Keys that map to the measurement's field of the same name.
FIELDS: dict[str, Check] = {
    **dict.fromkeys(("label", "shape", "phase", "model", "impl", "workload", "peak_class", "no_floor"), _TEXT),
    **dict.fromkeys(("assumption", "expected_if"), _TEXT),
    **dict.fromkeys(("expected_bytes", "expected_flops"), _AMOUNT),
    **dict.fromkeys(("time_us", "p10_us", "p90_us", "trimmed_us"), _TIME),
    **dict.fromkeys(("own_us", "total_own_us", "total_us", "comm_us", "idle_before_us", "uncounted_us"), _DURATION),
    **dict.fromkeys(("bytes", "written_bytes", "flops", "counted_bytes", "counted_flops"), _AMOUNT),
    **{"calls": _COUNT, "launches": _COUNT, "process": _INDEX, "device": _INDEX},
    "traced_share_pct": (_within(0, 100.001), "a percentage from 0 to 100"),
    **dict.fromkeys(("comparable", "leftover"), _FLAG),
}
# The keys of a record's table `launch`.
_LAUNCH = {
    **dict.fromkeys(("kernel_us", "kernel_share", "waves", "occupancy_pct"), _AMOUNT),
    **dict.fromkeys(("blocks", "threads", "registers", "smem_bytes", "sms"), _INDEX),
    **dict.fromkeys(("capability", "occupancy_limit"), _TEXT),
    "counters": (lambda value: _decodes(value, counters.Counters), "JSON of counters"),
}
KEYS: dict[str, Check] = {
    **FIELDS,
    **dict.fromkeys(("kernel", "file", "hardware", "regime", "regime_name", "notes", "op", "formula"), _TEXT),
    **dict.fromkeys(("floor_us", "pct_of_floor"), (_within(0, 1e15), "a number from 0, without quotes")),
    "kernels": (lambda value: isinstance(value, list) and all(map(_is_kernel, value)), "a list of kernel names"),
    "launch": (
        lambda value: not isinstance(value, dict) or not _faults(value, _LAUNCH, strict=True),
        "a table as `kperf export` writes it",
    ),
}
_INTEGERS = {"bytes", "written_bytes", "flops", "counted_bytes", "counted_flops"}
_INTEGERS |= {"calls", "launches", "process", "device"}
_PARTS: list[tuple[Any, list[Any]]] = [
    (part, [part._field_defaults.get(name) for name in part._fields]) for part in (Subject, Times, Stated)
]
_CONSUMED = {*FIELDS, "hardware", "regime", "regime_name", "kernels", "kind", "timing"}

_TYPO_SIMILARITY = 0.85  # an unused key that is this close to a known one is probably a typo

_FILE_LEVEL_KEYS = ("subject", "exported_from_sha256", "warnings")
_RECORD = re.compile(r"^[ \t]*\[\[[ \t]*m[ \t]*\]\]", re.M | re.I)
_CALLS = re.compile(
    r"n ?= ?(\d+|\d{1,3}(?:[,_ ]\d{3})+) calls?\b(?:.*?(?<![\d.,])(\d+(?:[.,]\d+)?) ?% of regime)?", re.I
)
_PEAK = re.compile(r"peak class[:= ]+(\w+)", re.I)
_SOLO = re.compile(r"median solo[:= ]+(\d+(?:\.\d+|,\d\d?)?) ?(ns|us|µs|μs|ms)\b", re.I)


def read(path: Path, text: str) -> Reading:
    if text.count("[[") > limits.MEASUREMENTS and len(_RECORD.findall(text)) > limits.MEASUREMENTS:
        raise InputError.too_many(path, limits.MEASUREMENTS)
    document = files.read_toml(path, text)
    tables = {name: iter(value) for name, value in document.items() if isinstance(value, list)}
    lines = text.split("\n")
    reading = Reading("records", subject=str(document["subject"]) if "subject" in document else None)
    stored_warnings = document.get("warnings", [])
    reading.warnings += map(str, stored_warnings if isinstance(stored_warnings, list) else [stored_warnings])
    spans = array_tables(text)
    defaults, faults = _defaults(document, spans, lines, reading.warnings)
    unused_keys: dict[str, int] = {}
    for span in spans:
        checks = {"m": KEYS, "regime": _REGIME_TABLE, "gpu": _GPU}.get(span.name.lower())
        if checks is None:
            reading.warnings.append(f"line {span.first}: [[{span.name}]] is not read; a record starts with [[m]].")
            continue
        entry = next(tables[span.name])
        fields = entry
        if not entry.keys() <= checks.keys():
            fields = {key.lower() if key.lower() in checks else key: value for key, value in entry.items()}
        problems = _faults(fields, checks)
        if len(fields) < len(entry):
            problems.append(("", "gives a key twice, in different letter case"))
        if defaults and checks is KEYS:
            fields = defaults | fields
        problems += _missing(fields, span.name.lower())
        faults += [(line_of(key, lines, span), problem) for key, problem in problems]
        if problems:
            continue
        if checks is _REGIME_TABLE:
            timeline = _timeline(fields)
            if timeline.left_out and not (timeline.steady_steps > 0 and timeline.steady_us > 0):
                faults.append((line_of("left_out", lines, span), "left_out leaves no steady step; remove that key"))
            reading.timelines.append(timeline)
        elif checks is _GPU:
            stated = {key: fields[key] for key in checks if key in fields and key not in _GPU_PEAKS}
            peaks = tuple((name, fields[key]) for key, name in _GPU_PEAKS.items() if key in fields)
            reading.gpus.append(ReportedGpu(**stated, peak_tflops=peaks))
        else:
            origin = Origin("\n".join(lines[span.first - 1 : span.last]) + "\n", span.first, span.last)
            row = _measurement(fields, origin, lambda note: reading.warnings.append(f"line {span.first}: {note}"))  # noqa: B023
            reading.measurements.append(row)
            for key in row.keys:
                unused_keys.setdefault(key, span.first)
    if faults:
        raise InputError.listing(path, faults)
    if not reading.measurements:
        raise NotForIngest.at(path, None, f"holds no records; each starts with a line [[m]]{_other_use(document)}")
    for key, line in unused_keys.items():
        if key not in KEYS and (match := closest_match(key, KEYS, cutoff=_TYPO_SIMILARITY)):
            reading.warnings.append(f"line {line}: the key {key!r} is kept but not used (did you mean {match!r}?).")
    return reading


def _timeline(fields: dict[str, Any]) -> Timeline:
    left_out = list({step["number"]: Step(**step) for step in fields.get("left_out", ())}.values())
    return Timeline(
        regime=fields["name"],
        listed=left_out,
        left_out=left_out,
        waits=[Wait(**wait) for wait in fields.get("waits", ())],
        **{key: fields[key] for key in REGIME if key in fields and key != "name"},
    )


def _defaults(
    document: dict[str, Any], spans: list[TableLines], lines: list[str], warnings: list[str]
) -> tuple[dict[str, Any], list[tuple[int, str]]]:
    """Returns the keys above the first table, which are defaults for every record, and the faults in them."""
    arrays = {span.name for span in spans}
    defaults = {}
    for key, value in document.items():
        if isinstance(value, dict):
            warnings.append(f"[{key}] is not read; keys for all records go above the first table.")
        elif key not in arrays and key not in _FILE_LEVEL_KEYS:
            defaults[key.lower() if key.lower() in KEYS else key] = value
    faults = _faults(defaults, KEYS)
    valid = {key: value for key, value in defaults.items() if key not in dict(faults)}
    return valid, [(line_of(key, lines, TableLines("", 1, len(lines))), problem) for key, problem in faults]


def _other_use(document: dict[str, Any]) -> str:
    uses = {"hardware": "kperf hardware add", "site": "--sites", "op": "--ops", "budget": "kperf check --budgets"}
    return "".join(f". This looks like a file for `{use}`" for key, use in uses.items() if key in document)


def _faults(fields: dict[str, Any], checks: dict[str, Check], strict: bool = False) -> list[tuple[str, str]]:
    """Returns each invalid key with its problem. With `strict`, an unknown key is also invalid."""
    return [
        (key, f"{key} must be {checks[key][1]}, not {value!r:.60}" if key in checks else f"unknown key {key!r}")
        for key, value in fields.items()
        if (not checks[key][0](value) if key in checks else strict)
    ]


def _missing(fields: dict[str, Any], table: str) -> list[tuple[str, str]]:
    problems = []
    for key in {"m": ("time_us",), "regime": ("name", "busy_us"), "gpu": ("name",)}[table]:
        if key not in fields:
            misspelt = closest_match(key, fields.keys() - KEYS.keys())
            problems.append(f"[[{table}]] has no {key}; add it" + (f" (it has {misspelt!r})" if misspelt else ""))
    if table == "m" and not (str(fields.get("kernel", "")).strip() or str(fields.get("label", "")).strip()):
        problems.append('[[m]] has no name; add kernel = "…" or label = "…"')
    return [("", problem) for problem in problems]


def _measurement(fields: dict[str, Any], origin: Origin, warn: Callable[[str], None]) -> Measurement:
    regime, _, shape = fields.get("regime", "").replace("\xa0", " ").partition(SHAPE_MARK)
    kernel = fields.get("kernel", "").strip()
    clauses, unread = _clauses(fields.get("notes", ""))
    for clause in unread:
        warn(f"cannot read the clause {clause[:40]!r} of notes, so it is ignored.")
    label = "::".join(filter(None, (_stem(fields.get("file", "")), names.short_name(kernel))))
    values = {"label": label, "shape": shape.strip(), **clauses}
    keys = {}
    for key, value in fields.items():
        if key in FIELDS:
            values[key] = round(value) if key in _INTEGERS else value
        elif key not in _CONSUMED:
            keys[key] = value
    values["label"] = values["label"] if values["label"].strip() else label
    values["regime"] = fields.get("regime_name", regime.strip())
    values["gpu"] = fields.get("hardware") or None
    values["stated_floor_us"] = fields.get("floor_us")
    values["stated_pct"] = fields.get("pct_of_floor")
    for key, choices in (("kind", KINDS), ("timing", TIMINGS)):  # common words, which may mean something else
        if key in fields:
            (values if fields[key] in choices else keys)[key] = fields[key]
    if values.get("impl") and isinstance(fields.get("dtype"), str):
        values["dtype"] = fields["dtype"]
    shape_keys = shapes.parse(values["shape"]) if "op" in values["shape"] else {}
    if "op" in fields:
        values["declaration"] = shapes.parse(f"op={fields['op']}")
    elif "bytes" in values:
        values |= {"flops": values.get("flops", 0), "op": shape_keys.get("op")}
    elif "no_floor" not in values and "op" in shape_keys:
        values["declaration"] = shape_keys

    listed = fields.get("kernels", [kernel] if kernel else [])
    kernels = [KernelUse(item) if isinstance(item, str) else KernelUse(**item) for item in listed]
    subject, times, stated = (part._make(map(values.get, part._fields, defaults)) for part, defaults in _PARTS)
    launch = Launch(**keys.pop("launch")) if isinstance(keys.get("launch"), dict) else Launch()
    return Measurement(subject, times, stated, origin, kernels, keys, launch=launch)


@lru_cache(maxsize=1024)
def _stem(file: str) -> str:
    return PurePosixPath(file.replace("\\", "/")).stem


@lru_cache(maxsize=1024)
def _clauses(notes: str) -> tuple[dict[str, Any], list[str]]:
    """Returns the values that the clauses of `notes` give, and the clauses that could not be read.

    A clause counts only if it begins with the agreed words. Elsewhere, the same words quote other kernels.
    """
    unread = []
    values: dict[str, Any] = {}
    for clause in (files.tidy(part) for part in notes.split(";")):
        if match := _CALLS.match(clause):
            parsed = {"calls": float(re.sub(r"\D", "", match[1]))}
            parsed |= {"traced_share_pct": float(match[2].replace(",", "."))} if match[2] else {}
        elif match := _PEAK.match(clause):
            values.setdefault("peak_class", match[1])
            continue
        elif match := _SOLO.match(clause):
            parsed = {"own_us": float(match[1].replace(",", ".")) * {"ns": 1e-3, "ms": 1e3}.get(match[2].lower(), 1)}
        elif clause.lower().startswith(("median solo", "peak class")):
            parsed = {"own_us": -1}  # invalid on purpose, so that the clause is reported as unreadable
        else:
            continue
        if _faults(parsed, FIELDS):
            unread.append(clause)
        else:
            values = {key: round(value) if key in _INTEGERS else value for key, value in parsed.items()} | values
    return values, unread
