"""Reads A/B experiment records in JSON.

They share no schema, so a screen (one comparison of arms over some settings) is recognised by its keys.
"""

import json
import re
import statistics
from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from kperf.errors import InputError, KperfError
from kperf.parsing import files
from kperf.records import Cell, EvidenceHash, Experiment, Reading, is_time, shapes

_SHA256 = re.compile(r"\b[0-9a-f]{64}\b", re.I)
_FIGURES = ("median_us", "geomean_change_pct", "repeats_faster", "paired_change_pct")
_SCREEN_KEYS = ("processes", "table", "repeats", "cells", "columns")
_DESCRIPTION_KEYS = ("change", "purpose", "question", "method")
_CHANGE_TEXTS = ("arm", "remedy", "outcome")
_CHANGE_FIGURES = (
    *("predicted_us", "predicted_low_us", "predicted_high_us", "measured_us", "low_us", "high_us", "step_us"),
    *("peak_memory_bytes", "output_change", "gradient_change"),
)
Node = dict[str, Any]


class Screen(NamedTuple):
    """One comparison of arms over some settings."""

    name: str
    reference: str | None
    times: dict[tuple[str, str], dict[int, float]]  # in µs, by setting and arm, and then by process
    stated: dict[tuple[str, str], Node]  # the figures of the record's own table
    tolerance: dict[str, float]

    @property
    def arms(self) -> list[str]:
        return list(dict.fromkeys(arm for _, arm in (*self.stated, *self.times)))

    def against(self, reference: str | None) -> "Screen":
        """Returns the screen with another of its arms as the reference. Stated changes then no longer apply."""
        if reference == self.reference or reference not in self.arms:
            return self
        medians = {key: {"median_us": figures["median_us"]} for key, figures in self.stated.items()}
        return self._replace(reference=reference, stated=medians)

    def cells(self) -> list[Cell]:
        """Returns a cell for each setting and arm."""
        cells = []
        for setting, arm in dict.fromkeys([*self.stated, *self.times]):
            arm_times = self.times.get((setting, arm), {})
            reference_times = self.times.get((setting, self.reference or ""), {})
            is_paired = arm_times.keys() <= reference_times.keys()
            paired = [reference_times[number] for number in arm_times] if is_paired else []
            figures = self.stated.get((setting, arm), {})
            times_us = list(arm_times.values())
            cells.append(Cell(self.name, arm, self.reference, setting, times_us, paired, figures, self.tolerance))
        return cells


def recognises(document: Any) -> bool:
    if not isinstance(document, dict):
        return False
    return bool({"change", "decision"} & files.folded(document).keys()) or any(_screens(document))


def _walk(node: Any, trail: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yields every value in the document, with the path of keys that leads to it."""
    yield trail, node
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node, 1):
            yield from _walk(child, (*trail, str(key)))


def _screens(document: Node) -> Iterator[tuple[tuple[str, ...], Node]]:
    for trail, node in _walk(document):
        if isinstance(node, dict) and "processes" not in trail:
            screen = files.folded(node)
            if any(isinstance(screen.get(key), list) for key in _SCREEN_KEYS):
                yield trail, screen


def _as_text(value: Any) -> str | None:
    """Returns a value of any type as readable text."""
    if isinstance(value, dict):
        return "; ".join(
            f"{key}: {text}" for key, item in value.items() if "log" not in key and (text := _as_text(item))
        )
    if isinstance(value, list):
        return ", ".join(filter(None, map(_as_text, value)))
    if value is None or isinstance(value, str):
        return value
    return json.dumps(value)


def read(path: Path, text: str, document: Node) -> Reading:
    top = files.folded(document)
    experiment = Experiment(
        text,
        change=next((_as_text(top[key]) for key in _DESCRIPTION_KEYS if key in top), None),
        decision=_as_text(top.get("decision")) or ("kept" if top.get("commit") or top.get("commits") else None),
        date=_as_text(top.get("date")),
        commit_sha=_as_text(top.get("commit") or top.get("commits")),
        conclusion=_as_text(top.get("conclusion")),
        correctness=_as_text(top.get("correctness")),
        hashes=list(_hashes(document)),
    )
    reading = Reading("experiment", experiment=experiment, warnings=remarks(document))
    for trail, node in _walk(document):
        if trail and trail[-1].lower() == "arms" and isinstance(node, dict) and "processes" not in trail:
            experiment.arms = {arm: _as_text(about) or "" for arm, about in node.items()} | experiment.arms
    try:
        all_screens = screens(document)
    except KperfError as error:
        raise InputError.at(path, None, str(error)) from error
    for screen in all_screens:
        if not screen.arms:
            warning = f"Screen {screen.name!r} has no times in a layout that kperf knows; its text is kept."
            reading.warnings.append(warning)
        experiment.cells += screen.cells()
    if not experiment.cells and not experiment.change and not experiment.decision:
        raise InputError.at(path, None, "names no change and holds no times in a layout that kperf knows")
    return reading


def screens(document: Node) -> list[Screen]:
    nodes = list(_screens(document))
    shared_axis = next(filter(None, (_axis(node) for _, node in nodes)), None)
    by_name: dict[str, Screen] = {}
    for trail, node in nodes:
        name = _screen_name(trail, node)
        name = f"{name} ({'/'.join(trail)})" if name in by_name else name
        try:
            by_name[name] = _screen(name, node, _axis(node) or shared_axis)
        except KperfError as error:
            raise KperfError(f"screen {name!r}: {error}") from error
    return list(by_name.values())


def remarks(document: Node) -> list[str]:
    """Returns the record's notes on what went wrong or was left out."""
    lists = (value for key in ("failures", "notes") if isinstance(value := document.get(key), list))
    return [line for lines in lists for line in lines if isinstance(line, str)]


def passages(document: Node) -> Iterator[tuple[str, str]]:
    """Yields each value as text, with the keys that lead to it. A float gives "", since its digits match any search."""
    for trail, node in _walk(document):
        if node is not None and not isinstance(node, dict | list):
            keys = " / ".join(key for key in trail if not key.isdigit())
            yield keys, "" if isinstance(node, float) else _as_text(node) or ""


def texts(document: Node) -> dict[str, str]:
    """Returns the record's free text, such as `motivation` and `scope`, and the lines that `kperf try` printed."""
    fields = {key: text for key, text in document.items() if isinstance(text, str) and "sha256" not in key.lower()}
    lines = document["lines"] if changes(document) and isinstance(document.get("lines"), list) else []
    return fields | {f"line {number} to write": str(line) for number, line in enumerate(lines, 1)}


def changes(document: Node) -> list[Node]:
    """Returns each arm's predicted and measured gain, or [] if `changes` is not in the form that kperf writes."""
    rows = document.get("changes")
    if not isinstance(rows, list) or not all(map(_is_change, rows)):
        return []
    return [
        {key: row[key] for key in _CHANGE_TEXTS}
        | {key: _finite(row.get(key)) for key in _CHANGE_FIGURES}
        | {"flags": str(row.get("flags") or "")}
        for row in rows
    ]


def _finite(value: float | None) -> float | None:
    return value if value is not None and abs(value) < 1e300 else None


def _is_change(row: Any) -> bool:
    if not isinstance(row, dict) or not all(isinstance(row.get(key), str) for key in _CHANGE_TEXTS):
        return False
    return all(row.get(key) is None or type(row[key]) in (int, float) for key in _CHANGE_FIGURES)


def _screen_name(trail: tuple[str, ...], screen: Node) -> str:
    if isinstance(screen.get("name"), str):
        return str(screen["name"])
    keyed = [part for part in trail if part.lower() not in ("screen", "screens") and not part.isdigit()]
    settings = shapes.render({key: value for key, value in screen.items() if files.is_number(value)})
    number = trail[-1] if trail and trail[-1].isdigit() else 1
    return "/".join(keyed) or (settings if trail else "") or f"screen {number}"


def _hashes(document: Node) -> Iterator[EvidenceHash]:
    """Yields the SHA-256 hashes of logs and sources that the record cites."""
    for trail, node in _walk(document):
        key_path = "/".join(trail).lower()
        if isinstance(node, dict) and _SHA256.fullmatch(str(digest := files.folded(node).get("log_sha256"))):
            name = "/".join(str(node[key]) for key in ("pod", "log") if key in node) or key_path
            yield EvidenceHash("log", name, str(digest).lower())
        elif (
            isinstance(node, str)
            and not key_path.endswith("log_sha256")
            and ("log" in key_path or "sha256" in key_path)
        ):
            for line in node.splitlines():
                if match := _SHA256.match(line.strip()):
                    name = line.strip()[match.end() :].strip(" *") or "/".join(trail)
                    is_log = "log" in key_path or name.endswith(".log")
                    yield EvidenceHash("log" if is_log else "source", name, match[0].lower())


def _time(value: Any, where: str) -> float:
    """Returns a time, or the median of a process's blocks."""
    if isinstance(value, dict):
        value = value.get("median_us", value.get("blocks_us"))
    if isinstance(value, list) and value:
        return statistics.median(_time(block, where) for block in value)
    if not files.is_number(value) or not is_time(value):
        raise KperfError(f"{where} is {value!r:.40}; a time must be a positive, finite number of µs, without quotes")
    return float(value)


def _tables(screen: Node, key: str) -> list[Node]:
    items = screen.get(key)
    return [item for item in items if isinstance(item, dict)] if isinstance(items, list) else []


def _axis(screen: Node) -> str | None:
    """Returns the name of the setting that a screen varies, such as `tokens`, if its table gives one."""
    rows = _tables(screen, "table")
    return next((key for row in rows for key, value in row.items() if not isinstance(value, dict | list)), None)


def _screen(name: str, screen: Node, axis: str | None) -> Screen:
    """Reads a screen's processes and its stated table."""
    prefix = f"{axis}=" if axis else ""
    processes = [files.folded(process) for process in _tables(screen, "processes")]
    table = _tables(screen, "table")
    times: dict[tuple[str, str], dict[int, float]] = defaultdict(dict)  # by setting and arm, then process
    for number, process in enumerate(processes, 1):
        by_arm: Any = next((process[key] for key in ("median_us", "blocks_us", "cells") if key in process), {})
        for arm, by_setting in by_arm.items() if isinstance(by_arm, dict) else ():
            for setting, value in by_setting.items() if isinstance(by_setting, dict) else [("", by_setting)]:
                if value is not None:
                    where = f"the time of {arm} at {setting} in process {number}"
                    times[prefix + setting if setting else "", arm][number] = _time(value, where)
    for row in _tables(screen, "repeats"):
        for key, values in row.items():
            if key.endswith("_us") and isinstance(values, list):
                times[_setting(row), key[:-3]] = {number: _time(value, key) for number, value in enumerate(values)}

    stated = {
        (_setting(row), arm): {key: value for key, value in files.folded(figures).items() if key in _FIGURES}
        for row in table
        for arm, figures in row.items()
        if isinstance(figures, dict) and "median_us" in files.folded(figures)
    }
    if isinstance(screen.get("summary"), dict) and isinstance(screen.get("columns"), list):
        arms = [re.sub(r"[ _]median.*|[ _]us$", "", str(title)) for title in screen["columns"]]
        for setting, values in screen["summary"].items():
            for arm, value in zip(arms, values if isinstance(values, list) else [], strict=False):
                stated[prefix + setting, arm] = {"median_us": value}
    # A table may name more of the setting than the processes do.
    short = {(setting.split(" ")[0], arm): (setting, arm) for setting, arm in stated}
    if len(short) == len(stated):
        times = {short.get(key, key): by_process for key, by_process in times.items()}

    reference = _as_text(screen.get("reference")) if screen.get("reference") in [arm for _, arm in times] else None
    reference = reference or _reference(processes, stated, [arm for _, arm in (*times, *stated)])
    return Screen(name, reference, dict(times), stated, _tolerances(stated))


def _setting(row: Node) -> str:
    return shapes.render({key: value for key, value in row.items() if not isinstance(value, dict | list)})


def _reference(processes: list[Node], stated: dict[tuple[str, str], Node], arms: list[str]) -> str | None:
    """Returns the first arm of the first process, or else the arm whose stated change is always 0, or the control."""
    order = processes[0].get("order") if processes else None
    if isinstance(order, list) and order:
        return str(order[0])
    changed = {arm for (_, arm), figures in stated.items() if figures.get("geomean_change_pct") != 0}
    unchanged = [arm for _, arm in stated if arm not in changed]
    controls = [arm for arm in arms if arm == "control"]
    return next(iter(unchanged or controls or (arms if processes else [])), None)


def _tolerances(stated: dict[tuple[str, str], Node]) -> dict[str, float]:
    """Returns the rounding error of each stated column, which is half of its last digit.

    JSON drops trailing zeros, so the value with the most digits shows how a column was rounded.
    """
    digits: dict[str, int] = {}
    for (setting, arm), figures in stated.items():
        _time(figures["median_us"], f"the stated median of {arm} at {setting}")
        for key, value in figures.items():
            for item in value if key == "paired_change_pct" and isinstance(value, list) else [value]:
                if not files.is_number(item) or abs(item) > 1e12 or (key == "repeats_faster" and not 0 <= item < 1e6):
                    raise KperfError(
                        f"{key} of {arm} at {setting} is {item!r:.40}; it must be a number, without quotes"
                    )
                digits[key] = max(digits.get(key, 0), -int(Decimal(repr(item)).as_tuple().exponent))
    return {key: 0.5 * 10**-count + 1e-9 for key, count in digits.items()}
