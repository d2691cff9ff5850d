"""Queries everything about one measurement: its values, kernels, ceilings and source."""

import hashlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

import pandas as pd
from sqlalchemy import ColumnElement, Connection, select

from kperf.advice import row_gains
from kperf.advice.remedies import Text
from kperf.analysis import findings
from kperf.db import profiles, schema, secrets
from kperf.db.texts import Texts
from kperf.errors import KperfError
from kperf.queries import advised
from kperf.queries.frames import Record, id_list, query, records, valid_id
from kperf.queries.selection import outdated
from kperf.records import LLAMA_BENCH
from kperf.records.counters import SourceLine
from kperf.records.runs import Finding, GainBasis, Regime, Row
from kperf.roofline.hardware import Profile

_NEAR_FLOOR_SOL_PCT = 70
_NOTABLE_GAIN = 0.1  # of a call's time


class Cause(NamedTuple):
    """Why one row is slow, and how much time its fix saves per call."""

    text: Text
    saved_us: float
    saved_low_us: float
    saved_high_us: float
    remedy: str
    line: SourceLine | None  # the line at fault


@dataclass
class Explanation:
    row: Record  # the columns of `all_kernels`, with formula, raw_text, stated figures and source_url
    profile: Profile | None
    kernels: pd.DataFrame
    notes: list[str]
    record: Row
    finding: Finding | None  # its own, or else the first that fixes it along with other rows
    other_findings: list[Finding]  # of this row alone
    gain_basis: GainBasis
    cause: Cause | None
    is_near_floor: bool  # False if it has a finding or a cause


def explain(connection: Connection, measurement_id: int) -> Explanation:
    rows = query(
        connection,
        "SELECT k.*, m.formula, m.raw_text, m.stated_floor_us, m.stated_pct, m.uncounted_us "
        "FROM all_kernels k JOIN measurement m ON m.id = k.id WHERE k.id = :id",
        id=valid_id(measurement_id),
    )
    if rows.empty:
        raise KperfError(f"there is no measurement {measurement_id}; `kperf table` lists the ids")
    [columns] = records(with_links(connection, rows))
    columns["raw_text"] = columns["raw_text"] or _long_text(connection, measurement_id)
    run = advised.run(connection, columns["run_id"])
    row = next(row for row in run.rows if row.id == measurement_id)
    regime = next((regime for regime in run.regimes if any(other is row for other in regime.rows)), None)
    own_findings = [finding for finding in run.findings if finding.row == row.position]
    finding = next(iter(own_findings), None)
    cause = None
    if regime and not finding and (shared := _shared_finding(connection, regime, row)):
        finding = shared
    elif regime:
        if regime.run.format != LLAMA_BENCH:
            cause = _cause(regime, row, has_finding=finding is not None)
        if cause:
            finding = next((finding for finding in own_findings if finding.remedy == cause.remedy), None)
    has_sound_floor = row.bound is not None and "counted" not in row.flags
    of_row = "WHERE measurement_id = :id ORDER BY position"
    current = select(schema.run).where(schema.run.c.id == run.id, schema.run.c.is_current)
    return Explanation(
        row=columns,
        profile=profiles.catalog(connection).profiles.get(columns["hardware"]),
        kernels=query(
            connection, f"SELECT name, short_name, launches, total_us FROM measurement_kernel {of_row}", id=row.id
        ),
        notes=outdated(connection.execute(current)),
        record=row,
        finding=finding,
        gain_basis=regime.gain_basis if regime else GainBasis.GPU_TIME,
        other_findings=[other for other in own_findings if other is not finding],
        cause=cause,
        is_near_floor=has_sound_floor and not finding and not cause and (row.sol_pct or 0) >= _NEAR_FLOOR_SOL_PCT,
    )


def _long_text(connection: Connection, measurement_id: int) -> str:
    """Returns a source text that is stored compressed, with its secrets redacted."""
    row = connection.execute(select(schema.measurement).where(schema.measurement.c.id == measurement_id)).one()
    text = Texts(connection, row.run_id).of(row)
    [[redacted]] = secrets.redact_rows(["raw_text"], [[text]], secrets.stored_values(connection))
    return str(redacted)


def _shared_finding(connection: Connection, regime: Regime, row: Row) -> Finding | None:
    """Returns the finding that `advise` gives for this row and others, such as fused attention."""
    shared = [finding for finding in regime.findings if finding.row is None]
    if not shared or not (advisor := advised.advisor_of(connection, regime)):
        return None
    fixes = {(change.remedy, change.target) for change in advisor.changes if change.explains(row)}
    return next((finding for finding in shared if (finding.remedy, finding.target) in fixes), None)


def _cause(regime: Regime, row: Row, has_finding: bool) -> Cause | None:
    if not (gain := row_gains.of_row(regime, row)):
        return None
    low_us, saved_us, high_us = (time_us * (regime.steps or 1) / row.weight for time_us in gain.saved_us)
    if not has_finding and saved_us < _NOTABLE_GAIN * row.time_us:
        return None
    return Cause(findings.text_of(gain), saved_us, low_us, high_us, gain.change.remedy, gain.change.figures.get("line"))


def line_at_fault(regime: Regime, finding: Finding) -> SourceLine | None:
    """Returns the kernel's source line that a finding blames, if ncu's source page names one."""
    row = next((row for row in regime.rows if row.position == finding.row), None)
    if row is None or row.counted.source != "ncu":
        return None
    cause = _cause(regime, row, has_finding=True)
    return cause.line if cause and cause.remedy == finding.remedy else None


def causes(connection: Connection, run_id: int) -> dict[int | None, Cause | None]:
    """Returns the cause of each row with ncu's counters, by its id. It is None if no fix has a notable gain."""
    regimes = advised.run(connection, run_id).regimes
    counted = [(regime, row) for regime in regimes for row in regime.rows if row.counted.source == "ncu"]
    return {row.id: _cause(regime, row, has_finding=False) for regime, row in counted}


def with_links(connection: Connection, rows: pd.DataFrame) -> pd.DataFrame:
    """Adds `source_url`, from each run's template."""
    runs = query(
        connection, f"SELECT id, source_url, commit_sha FROM run WHERE id IN ({id_list(rows['run_id'].unique())})"
    )
    by_id = {run["id"]: run for run in records(runs)}
    links = [
        _link(by_id[row["run_id"]], row) for row in records(rows[["run_id", "source_file", "line_start", "line_end"]])
    ]
    return rows.assign(source_url=pd.Series(links, rows.index, object))


def _link(run: Record, row: Record) -> str | None:
    """Fills in the run's URL template for a row. Returns None if the template needs a value that is missing."""
    url: str | None = run["source_url"]
    if not url or not url.startswith(("https://", "http://")):
        return None
    url = url if row["line_start"] else url.partition("#")[0]
    for name, value in (row | {"file": row["source_file"], "commit": run["commit_sha"]}).items():
        if value is None and f"{{{name}}}" in url:
            return None
        url = url.replace(f"{{{name}}}", quote(str(value)))
    return url


def kernel_names(connection: Connection, ids: Iterable[int]) -> dict[int, list[str]]:
    """Returns the full names of each measurement's kernels, by measurement id."""
    table = query(
        connection,
        "SELECT measurement_id AS id, name FROM measurement_kernel "
        f"WHERE measurement_id IN ({id_list(ids)}) ORDER BY measurement_id, position",
    )
    names: dict[int, list[str]] = {}
    for id_, name in zip(table["id"].tolist(), table["name"].tolist(), strict=True):
        names.setdefault(id_, []).append(name)
    return names


def row_keys(connection: Connection, run_id: int) -> dict[int, str]:
    """Returns a short key for each measurement id. Unlike the id, the key stays the same when the run is read again."""
    return _keys(connection, schema.measurement.c.run_id == run_id)


def with_keys(connection: Connection, table: pd.DataFrame) -> pd.DataFrame:
    """Adds `run` and `key` to rows that have a measurement's `id`, so that links to them outlast a new reading."""
    found = query(
        connection, f"SELECT id, run_id, run, label FROM all_kernels WHERE id IN ({id_list(table['id'].dropna())})"
    )
    columns = schema.measurement.c
    keys = _keys(connection, columns.run_id.in_(set(found["run_id"].tolist())) & columns.label.in_(set(found["label"])))
    runs = dict(zip(found["id"].tolist(), found["run"], strict=True))
    return table.assign(run=table["id"].map(runs), key=table["id"].map(keys))


def _keys(connection: Connection, condition: ColumnElement[bool]) -> dict[int, str]:
    columns = schema.measurement.c
    identifying = ("process", "device", "regime", "phase", "label", "shape", "impl", "workload")
    statement = select(columns.id, columns.run_id, *(columns[name] for name in identifying)).where(condition)
    occurrences: Counter[tuple[int, str]] = Counter()
    keys = {}
    for id_, run_id, *identity in connection.execute(statement.order_by(columns.position)):
        text = repr(identity)
        occurrences[run_id, text] += 1
        keys[id_] = "r" + hashlib.sha256(f"{text}{occurrences[run_id, text]}".encode()).hexdigest()[:9]
    return keys


def find(connection: Connection, id_: int, run: str, key: str) -> int | None:
    """Returns the id of the measurement that a saved link refers to.

    The key is looked up in the version of the run that contains `id_`, and then in the current version.
    """
    runs = schema.run.c
    measurements = schema.measurement.c
    contains_id = runs.id.in_(select(measurements.run_id).where(measurements.id == valid_id(id_)))
    versions = select(runs.id).where(runs.name == run, contains_id | runs.is_current).order_by(runs.id)
    for run_id in connection.scalars(versions).all():
        for measurement_id, row_key in row_keys(connection, run_id).items():
            if row_key == key:
                return measurement_id
    return None
