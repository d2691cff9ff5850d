"""Queries of stored A/B experiments: a searchable list, and the details of one."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.errors import KperfError
from kperf.ingest.results import experiments as experiment_records
from kperf.name_matching import choose
from kperf.queries.frames import Record, frame, id_list, query, records
from kperf.stats import paired
from kperf.stats.difference import Rules

MIN_CHANGE_PCT = Rules().min_change_pct
# The settings that `kperf ab --trace` writes for a whole step or trace. The others are parts of these.
WHOLE_STEP = "step (wall time)"
WHOLE_TRACE = "all kernels"
TRIED_ON = "Remedies from outside, on "  # the change that `kperf try` records; the command line follows
_CONTEXT_CHARS = 60  # shown on each side of a match
_CELLS = "SELECT count(*) FROM experiment_cell WHERE experiment_id = e.id"
_LOGS = "SELECT count(*) FROM experiment_hash WHERE experiment_id = e.id AND kind = 'log'"
_LIST = f"""
    SELECT r.name AS experiment, e.date, e.decision, e.change, e.conclusion, e.correctness, e.commit_sha,
        ({_CELLS}) AS cells, ({_CELLS} AND NOT agrees) AS disagree,
        ({_CELLS} AND agrees IS NULL AND note IS NOT NULL AND r.format <> 'comparison') AS unchecked,
        ({_LOGS}) AS logs, ({_LOGS} AND is_empty) AS empty_logs, r.source_file, r.source_sha256,
        e.id, e.arms, e.raw_text, r.format
    FROM experiment e JOIN run r ON r.id = e.run_id WHERE {{which}} ORDER BY e.id"""


class Overall(NamedTuple):
    """The verdict on one arm in one screen."""

    screen: str
    arm: str
    reference: str | None
    pooled: paired.Pooled | None  # None if no times are paired by process
    left_out: list[str]  # the settings that are not paired in every process


class Results(NamedTuple):
    overall: list[Overall]
    cells: pd.DataFrame  # with the lists times and reference_times, in µs per process
    min_change_pct: float


@dataclass
class Detail:
    about: Record
    arms: dict[str, str]
    results: Results
    hashes: pd.DataFrame
    judged: pd.DataFrame | None  # a saved comparison's rows, with their intervals and verdicts
    remarks: list[str]  # the problems that its record reports
    texts: dict[str, str]  # its record's text fields, by key
    changes: list[Record]  # each arm's predicted and measured gain, if the record has them
    document: Record  # its whole record


def search(connection: Connection, words: str = "") -> pd.DataFrame:
    """Returns the experiments whose name or record contains every word. The column `match` has the excerpts."""
    table = query(connection, _LIST.format(which="r.is_current"))
    patterns = [re.compile(re.escape(word), re.I) for word in words.split()]
    excerpts_by_row = [_excerpts(row, patterns) for row in records(table)]
    joined = [" · ".join(dict.fromkeys(filter(None, excerpts))) or None for excerpts in excerpts_by_row]
    matches = pd.Series(joined, table.index, object)
    has_all_words = pd.Series([all(excerpts) for excerpts in excerpts_by_row], table.index, bool)
    return table.assign(match=matches).loc[has_all_words].drop(columns=["id", "arms", "raw_text", "format"])


def verdicts(connection: Connection) -> dict[str, list[Overall]]:
    """Returns the verdicts on each experiment's arms, by its name. A saved comparison has no arms to judge."""
    listed = records(query(connection, _LIST.format(which="r.is_current AND r.format <> 'comparison'")))
    return {row["experiment"]: _overalls(experiment_records.screens(_document(row)), MIN_CHANGE_PCT) for row in listed}


def _document(row: Record) -> Record:
    return dict(json.loads(row["raw_text"].lstrip("\ufeff")))


def _excerpts(row: Record, words: list[re.Pattern[str]]) -> list[str | None]:
    passages = experiment_records.passages(_document(row)) if words else []
    shallowest_first = sorted(passages, key=lambda passage: passage[0].count(" / "))
    return [_excerpt(row, shallowest_first, word) for word in words]


def _excerpt(row: Record, passages: list[tuple[str, str]], word: re.Pattern[str]) -> str | None:
    """Returns the text around the word's least nested occurrence in the record.

    The keys of a saved comparison are written by kperf, not by the user, so they are not searched.
    """
    for name in ("change", "conclusion", "decision", "experiment"):
        if match := word.search(row[name] or ""):
            return f"{name}: {_around(match)}"
    for keys, text in passages:
        if match := word.search(text):
            return f"{keys}: {_around(match)}"
        if row["format"] != "comparison" and word.search(keys):
            return f"{keys}: {text:.{2 * _CONTEXT_CHARS}}".removesuffix(": ")
    return None


def _around(match: re.Match[str]) -> str:
    """Returns the match with its context, cut at word boundaries if the text has spaces."""
    before = match.string[: match.start()]
    after = match.string[match.end() :]
    if len(before) > _CONTEXT_CHARS:
        before = "…" + before[-_CONTEXT_CHARS:].split(" ", 1)[-1]
    if len(after) > _CONTEXT_CHARS:
        after = after[:_CONTEXT_CHARS].rsplit(" ", 1)[0] + "…"
    return " ".join((before + match[0] + after).split())


def detail(
    connection: Connection,
    name: str,
    version: int | None = None,
    *,
    min_change_pct: float = MIN_CHANGE_PCT,
    reference: str | None = None,
) -> Detail:
    """Returns one experiment in full. `version` is a run id, and selects an earlier version of it."""
    which = "r.is_current" if version is None else f"r.id = {version:d}"
    listed = {row["experiment"]: row for row in records(query(connection, _LIST.format(which=which)))}
    matching = [] if name in listed else [candidate for candidate in listed if name in candidate]
    matching = matching or choose("experiment", name, listed)
    if len(matching) > 1:
        raise KperfError(f"{name!r} matches several experiments: {', '.join(matching)}")
    return _detail(connection, listed[matching[0]], min_change_pct, reference)


def details(connection: Connection, run_ids: Iterable[int]) -> list[Detail]:
    """Returns those of the runs that are experiments, in full."""
    listed = query(connection, _LIST.format(which=f"r.id IN ({id_list(run_ids)})"))
    return [_detail(connection, about, MIN_CHANGE_PCT, None) for about in records(listed)]


def _detail(connection: Connection, about: Record, min_change_pct: float, reference: str | None) -> Detail:
    hashes = query(
        connection,
        "SELECT kind, name, sha256, is_empty FROM experiment_hash WHERE experiment_id = :id ORDER BY position",
        id=about["id"],
    )
    document = _document(about)
    judged = None
    if about["format"] == "comparison":
        if reference or min_change_pct != MIN_CHANGE_PCT:
            raise KperfError(
                f"{about['experiment']} is a comparison that was judged when it was saved; "
                "to judge it differently, run `kperf compare` again"
            )
        rows = document["rows"]
        judged = frame(rows, list({name: None for row in rows for name in row}))
        results = _judged(_stored_cells(connection, about["id"]), [], min_change_pct)
    else:
        results = results_of(document, min_change_pct, reference)
    results.cells.insert(0, "experiment", about["experiment"])
    return Detail(
        about=about,
        arms=json.loads(about["arms"]),
        results=results,
        hashes=hashes,
        judged=judged,
        remarks=experiment_records.remarks(document),
        texts=experiment_records.texts(document),
        changes=experiment_records.changes(document),
        document=document,
    )


def _stored_cells(connection: Connection, experiment_id: int) -> pd.DataFrame:
    cells = query(
        connection,
        "SELECT screen, arm, reference, params, median_us, geomean_change_pct, repeats_faster, repeats, agrees, note, "
        "times_us AS times, reference_us AS reference_times FROM experiment_cell "
        "WHERE experiment_id = :id ORDER BY position",
        id=experiment_id,
    )
    return cells.assign(**{name: [json.loads(text) for text in cells[name]] for name in ("times", "reference_times")})


def results_of(document: Record, min_change_pct: float, reference: str | None) -> Results:
    """Judges a record. `reference` replaces the reference arm in each screen that has an arm of that name."""
    screens = experiment_records.screens(document)
    if reference is not None:
        check_reference(reference, [arm for screen in screens for arm in screen.arms])
        screens = [screen.against(reference) for screen in screens]
    rows = [
        (cell.screen, cell.arm, cell.reference, cell.params, *paired.recompute(cell), cell.times_us, cell.reference_us)
        for screen in screens
        for cell in screen.cells()
    ]
    names = ["screen", "arm", "reference", "params", *paired.Recomputed._fields, "times", "reference_times"]
    return _judged(frame(rows, names), _overalls(screens, min_change_pct), min_change_pct)


def _overalls(screens: list[experiment_records.Screen], min_change_pct: float) -> list[Overall]:
    return [
        _overall(screen, arm, min_change_pct) for screen in screens for arm in screen.arms if arm != screen.reference
    ]


def check_reference(reference: str, arms: list[str]) -> None:
    if reference not in arms:
        raise KperfError(f"there is no arm {reference!r}; the arms are {', '.join(dict.fromkeys(arms)) or 'unnamed'}")


def _overall(screen: experiment_records.Screen, arm: str, min_change_pct: float) -> Overall:
    settings = list(dict.fromkeys(setting for setting, name in screen.times if name in (arm, screen.reference)))
    # A mean of a step and its kernels would count the kernels twice, and small ones as much as the step.
    settings = [setting for setting in (WHOLE_STEP, WHOLE_TRACE) if setting in settings][:1] or settings

    def times_of(name: str) -> dict[str, dict[int, float]]:
        return {setting: screen.times.get((setting, name), {}) for setting in settings}

    pooled = None
    if screen.reference is not None:
        pooled = paired.pool(times_of(arm), times_of(screen.reference), min_change_pct)
    left_out = [setting for setting in settings if not pooled or setting not in pooled.setting_changes_pct]
    return Overall(screen.name, arm, screen.reference, pooled, left_out)


def _judged(cells: pd.DataFrame, overall: list[Overall], min_change_pct: float) -> Results:
    """Adds to each cell its own interval and verdict, and those of its arm."""
    rows = records(cells)
    pairs = [(cell["times"], cell["reference_times"] if cell["arm"] != cell["reference"] else []) for cell in rows]
    own_names = ["low_pct", "high_pct", "verdict"]
    pooled_names = ["change_pct", *own_names, "is_beyond_min_change"]
    pooled = {(verdict.screen, verdict.arm): verdict.pooled for verdict in overall}
    figures = [
        [getattr(difference, name, None) for name in own_names]
        + [getattr(pooled.get((cell["screen"], cell["arm"])), name, None) for name in pooled_names]
        for cell, difference in zip(rows, paired.judge_cells(pairs, min_change_pct), strict=True)
    ]
    added = frame(figures, [*own_names, *(f"overall_{name}" for name in pooled_names)])
    return Results(overall, cells.join(added), min_change_pct)


def paired_changes(cells: pd.DataFrame) -> pd.DataFrame:
    """Returns a row per cell and process, with the change against the reference arm in that process."""
    rows = [
        (cell["screen"], cell["arm"], cell["params"], process, time_us, base_us, 100 * (time_us / base_us - 1))
        for cell in records(cells)
        for process, (time_us, base_us) in enumerate(zip(cell["times"], cell["reference_times"], strict=False), 1)
        if cell["arm"] != cell["reference"]
    ]
    return pd.DataFrame(rows, columns=["screen", "arm", "params", "process", "time_us", "reference_us", "change_pct"])
