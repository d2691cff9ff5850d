"""Stored A/B experiments: a searchable list, and one in full."""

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

_CONTEXT = 60  # characters on each side of a match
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
    remarks: list[str]  # what its record says went wrong
    texts: dict[str, str]  # its record's words, by their keys
    changes: list[Record]  # each arm's predicted and measured gain, if it has them


def search(connection: Connection, words: str = "") -> pd.DataFrame:
    """The experiments whose name or record holds every word. `match` says where."""
    table = query(connection, _LIST.format(which="r.is_current"))
    patterns = [re.compile(re.escape(word), re.I) for word in words.split()]
    excerpts = [_excerpts(row, patterns) for row in records(table)]
    matches = pd.Series(
        [" · ".join(dict.fromkeys(filter(None, each))) or None for each in excerpts], table.index, object
    )
    is_found = pd.Series([all(each) for each in excerpts], table.index, bool)
    return table.assign(match=matches).loc[is_found].drop(columns=["id", "arms", "raw_text", "format"])


def _document(row: Record) -> Record:
    return dict(json.loads(row["raw_text"].lstrip("\ufeff")))


def _excerpts(row: Record, words: list[re.Pattern[str]]) -> list[str | None]:
    passages = experiment_records.passages(_document(row)) if words else []
    top_first = sorted(passages, key=lambda each: each[0].count(" / "))
    return [_excerpt(row, top_first, word) for word in words]


def _excerpt(row: Record, passages: list[tuple[str, str]], word: re.Pattern[str]) -> str | None:
    """Where the word stands nearest the record's top. The keys of a saved comparison are kperf's, and match nothing."""
    for name in ("change", "conclusion", "decision", "experiment"):
        if match := word.search(row[name] or ""):
            return f"{name}: {_around(match)}"
    for keys, text in passages:
        if match := word.search(text):
            return f"{keys}: {_around(match)}"
        if row["format"] != "comparison" and word.search(keys):
            return f"{keys}: {text:.{2 * _CONTEXT}}".removesuffix(": ")
    return None


def _around(match: re.Match[str]) -> str:
    """The match between whole words, where the language has spaces."""
    before, after = match.string[: match.start()], match.string[match.end() :]
    if len(before) > _CONTEXT:
        before = "…" + before[-_CONTEXT:].split(" ", 1)[-1]
    if len(after) > _CONTEXT:
        after = after[:_CONTEXT].rsplit(" ", 1)[0] + "…"
    return " ".join((before + match[0] + after).split())


def detail(connection: Connection, name: str, version: int | None = None) -> Detail:
    """`version` is the id of a run, which may be an earlier version."""
    which = "r.is_current" if version is None else f"r.id = {version:d}"
    listed = {row["experiment"]: row for row in records(query(connection, _LIST.format(which=which)))}
    found = [] if name in listed else [each for each in listed if name in each]
    found = found or choose("experiment", name, listed)
    if len(found) > 1:
        raise KperfError(f"{name!r} matches several experiments: {', '.join(found)}")
    about = listed[found[0]]
    own = "WHERE experiment_id = :id ORDER BY position"
    cells = query(
        connection,
        "SELECT screen, arm, reference, params, median_us, geomean_change_pct, repeats_faster, repeats, agrees, note, "
        f"times_us AS times, reference_us AS reference_times FROM experiment_cell {own}",
        id=about["id"],
    )
    cells.insert(0, "experiment", about["experiment"])
    cells = cells.assign(**{name: [json.loads(text) for text in cells[name]] for name in ("times", "reference_times")})
    hashes = query(connection, f"SELECT kind, name, sha256, is_empty FROM experiment_hash {own}", id=about["id"])
    document, judged = _document(about), None
    if about["format"] == "comparison":
        rows = document["rows"]
        judged = frame(rows, list({name: None for row in rows for name in row}))
    said = (
        experiment_records.remarks(document),
        experiment_records.texts(document),
        experiment_records.changes(document),
    )
    return Detail(about, json.loads(about["arms"]), with_verdicts(cells), hashes, judged, *said)


def with_verdicts(cells: pd.DataFrame) -> pd.DataFrame:
    pairs = [
        (cell["times"], cell["reference_times"] if cell["arm"] != cell["reference"] else []) for cell in records(cells)
    ]
    found = difference.judge_cells(pairs)
    names = ["low_pct", "high_pct", "verdict"]
    return cells.join(frame([[each and getattr(each, name) for name in names] for each in found], names))


def cells_of(reading: Reading) -> pd.DataFrame:
    """Of an experiment that is not stored."""
    rows = [
        {name: getattr(cell, name) for name in ("screen", "arm", "reference", "params")}
        | paired.recompute(cell)._asdict()
        | {"times": cell.times_us, "reference_times": cell.reference_us}
        for cell in (reading.experiment.cells if reading.experiment else ())
    ]
    return with_verdicts(frame(rows, list(rows[0])))


def paired_changes(cells: pd.DataFrame) -> pd.DataFrame:
    """A row per cell and process: its change against the reference in that process."""
    rows = [
        (cell["screen"], cell["arm"], cell["params"], process, own, theirs, 100 * (own / theirs - 1))
        for cell in records(cells)
        for process, (own, theirs) in enumerate(zip(cell["times"], cell["reference_times"], strict=False), 1)
        if cell["arm"] != cell["reference"]
    ]
    return pd.DataFrame(rows, columns=["screen", "arm", "params", "process", "time_us", "reference_us", "change_pct"])
