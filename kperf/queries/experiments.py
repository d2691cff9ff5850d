"""Queries of stored A/B experiments: a searchable list, and the details of one."""

import json
import re
from dataclasses import dataclass

import pandas as pd
from sqlalchemy import Connection

from kperf.errors import KperfError
from kperf.ingest.results import experiments as experiment_records
from kperf.name_matching import choose
from kperf.queries.frames import Record, frame, query, records
from kperf.records import Reading
from kperf.stats import difference, paired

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


@dataclass
class Detail:
    about: Record
    arms: dict[str, str]
    cells: pd.DataFrame  # with the lists times and reference_times, in µs per process
    hashes: pd.DataFrame
    judged: pd.DataFrame | None  # a saved comparison's rows, with their intervals and verdicts
    remarks: list[str]  # the problems that its record reports
    texts: dict[str, str]  # its record's text fields, by key
    changes: list[Record]  # each arm's predicted and measured gain, if the record has them


def search(connection: Connection, words: str = "") -> pd.DataFrame:
    """Returns the experiments whose name or record contains every word. The column `match` has the excerpts."""
    table = query(connection, _LIST.format(which="r.is_current"))
    patterns = [re.compile(re.escape(word), re.I) for word in words.split()]
    excerpts_by_row = [_excerpts(row, patterns) for row in records(table)]
    joined = [" · ".join(dict.fromkeys(filter(None, excerpts))) or None for excerpts in excerpts_by_row]
    matches = pd.Series(joined, table.index, object)
    has_all_words = pd.Series([all(excerpts) for excerpts in excerpts_by_row], table.index, bool)
    return table.assign(match=matches).loc[has_all_words].drop(columns=["id", "arms", "raw_text", "format"])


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


def detail(connection: Connection, name: str, version: int | None = None) -> Detail:
    """Returns one experiment in full. `version` is a run id, and selects an earlier version of it."""
    which = "r.is_current" if version is None else f"r.id = {version:d}"
    listed = {row["experiment"]: row for row in records(query(connection, _LIST.format(which=which)))}
    matching = [] if name in listed else [candidate for candidate in listed if name in candidate]
    matching = matching or choose("experiment", name, listed)
    if len(matching) > 1:
        raise KperfError(f"{name!r} matches several experiments: {', '.join(matching)}")
    about = listed[matching[0]]
    of_experiment = "WHERE experiment_id = :id ORDER BY position"
    cells = query(
        connection,
        "SELECT screen, arm, reference, params, median_us, geomean_change_pct, repeats_faster, repeats, agrees, note, "
        f"times_us AS times, reference_us AS reference_times FROM experiment_cell {of_experiment}",
        id=about["id"],
    )
    cells.insert(0, "experiment", about["experiment"])
    cells = cells.assign(**{name: [json.loads(text) for text in cells[name]] for name in ("times", "reference_times")})
    hashes = query(
        connection, f"SELECT kind, name, sha256, is_empty FROM experiment_hash {of_experiment}", id=about["id"]
    )
    document = _document(about)
    judged = None
    if about["format"] == "comparison":
        rows = document["rows"]
        judged = frame(rows, list({name: None for row in rows for name in row}))
    return Detail(
        about=about,
        arms=json.loads(about["arms"]),
        cells=with_verdicts(cells),
        hashes=hashes,
        judged=judged,
        remarks=experiment_records.remarks(document),
        texts=experiment_records.texts(document),
        changes=experiment_records.changes(document),
    )


def with_verdicts(cells: pd.DataFrame) -> pd.DataFrame:
    """Adds each cell's confidence interval and verdict against its reference arm."""
    pairs = [
        (cell["times"], cell["reference_times"] if cell["arm"] != cell["reference"] else []) for cell in records(cells)
    ]
    differences = difference.judge_cells(pairs)
    names = ["low_pct", "high_pct", "verdict"]
    rows = [[result and getattr(result, name) for name in names] for result in differences]
    return cells.join(frame(rows, names))


def cells_of(reading: Reading) -> pd.DataFrame:
    """Returns the cells, with verdicts, of an experiment that is read but not stored."""
    rows = [
        {name: getattr(cell, name) for name in ("screen", "arm", "reference", "params")}
        | paired.recompute(cell)._asdict()
        | {"times": cell.times_us, "reference_times": cell.reference_us}
        for cell in (reading.experiment.cells if reading.experiment else ())
    ]
    return with_verdicts(frame(rows, list(rows[0])))


def paired_changes(cells: pd.DataFrame) -> pd.DataFrame:
    """Returns a row per cell and process, with the change against the reference arm in that process."""
    rows = [
        (cell["screen"], cell["arm"], cell["params"], process, time_us, base_us, 100 * (time_us / base_us - 1))
        for cell in records(cells)
        for process, (time_us, base_us) in enumerate(zip(cell["times"], cell["reference_times"], strict=False), 1)
        if cell["arm"] != cell["reference"]
    ]
    return pd.DataFrame(rows, columns=["screen", "arm", "params", "process", "time_us", "reference_us", "change_pct"])
