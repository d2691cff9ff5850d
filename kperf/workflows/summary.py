"""What an ingest found, as the database now has it."""

import shlex
from collections import defaultdict
from dataclasses import dataclass, field

from sqlalchemy import Connection, select

from kperf.db import schema
from kperf.db.runs import Stored
from kperf.roofline.floors import FLAGS, UNDECLARED

_OUTCOMES = {
    "new": "Stored run {}",
    "renamed": "That name is taken, so this is run {}",
    "version": "Stored a new version of run {}",
    "reread": "Read run {} again, with other options",
    "unchanged": "Already stored, and current, as run {}",
}


@dataclass
class Summary:
    run: str
    outcome: str
    format: str
    measurements: int = 0
    launches: int = 0
    hardware: list[str] = field(default_factory=list)
    regimes: list[str] = field(default_factory=list)
    floor_pct: float | None = None  # of the GPU time
    gaps: dict[str, float] = field(default_factory=dict)  # why the rest has no floor, with its share
    flagged: dict[str, int] = field(default_factory=dict)
    subject: str | None = None
    cells: dict[bool | None, int] = field(default_factory=dict)  # an experiment's, by whether they agree
    empty_logs: int = 0
    logs: int = 0
    warnings: list[str] = field(default_factory=list)

    def lines(self) -> list[str]:
        found = [f"{self.measurements:,} measurement{'s' * (self.measurements != 1)}"] if self.measurements else []
        found += [f"{self.launches:,} launches"] * (self.launches > 1) + [f"on {name}" for name in self.hardware]
        if self.cells:
            found.append(f"{sum(self.cells.values())} cells, of which {self.cells.get(True, 0)} were checked and agree")
        lines = [f"{_OUTCOMES[self.outcome].format(self.run)} ({self.format}): {', '.join(found) or 'no times'}."]
        if self.regimes:
            lines.append(f"  Regimes: {'; '.join(self.regimes[:6])}{'; …' * (len(self.regimes) > 6)}")
        if self.floor_pct is not None:
            lines.append(f"  {self.floor_pct:.1f} % of the GPU time has a floor.")
        lines += [f"  {share:.1f} % has none: {why}." for why, share in list(self.gaps.items())[:4] if share >= 0.05]
        if self.gaps.get(UNDECLARED, 0) >= 20 and self.format in ("nsys", "kineto", "rocprof"):
            lines.append(f"  To give those kernels floors, fill in what `kperf sites {shlex.quote(self.run)}` prints.")
        return lines

    def all_warnings(self) -> list[str]:
        """The reader's, and those that depend on what was computed."""
        found = [f"{number} flagged {flag}. {FLAGS[flag]}" for flag, number in sorted(self.flagged.items())]
        if self.measurements and not self.hardware:
            found.append(
                "It does not name its GPU, so it has no floors; pass --hardware (`kperf hardware` lists them)."
            )
        if wrong := self.cells.get(False):
            found.append(f"{wrong} cells disagree with the times per process.")
        if unchecked := self.cells.get(None):
            found.append(f"{unchecked} cells cannot be checked against times per process.")
        if self.empty_logs:
            found.append(
                f"{self.empty_logs} of {self.logs} log hashes are the hash of an empty file: they prove nothing."
            )
        more = [f"… and {len(self.warnings) - 20} more, which `kperf runs --warnings` lists."] * (
            len(self.warnings) > 20
        )
        return self.warnings[:20] + more + found

    def next_command(self) -> list[str]:
        if not self.measurements:
            return ["kperf", "experiment", "show", self.run]
        return ["kperf", "impls" if self.subject else "top", "--run", self.run]


def summarize(connection: Connection, stored: Stored) -> Summary:
    run, m, f, warning = schema.run.c, schema.measurement.c, schema.measurement_floor.c, schema.run_warning.c
    format, subject = connection.execute(select(run.format, run.subject).where(run.id == stored.id)).one()
    summary = Summary(stored.name, stored.outcome, format, subject=subject)
    warnings = select(warning.warning).where(warning.run_id == stored.id).order_by(warning.position)
    summary.warnings = list(connection.scalars(warnings))
    query = select(*m["regime", "launches", "total_own_us", "time_us", "calls", "timing"], schema.measurement_floor)
    rows = connection.execute(query.where(m.run_id == stored.id, f.measurement_id == m.id)).all()
    summary.measurements, summary.launches = len(rows), sum(row.launches or 0 for row in rows)
    summary.hardware = sorted({row.hardware for row in rows if row.hardware})
    summary.regimes = sorted({row.regime for row in rows if row.regime})

    by_reason: dict[str | None, float] = defaultdict(float)
    for row in rows:
        calls = 1 if row.timing == "benchmark" else row.calls or 1  # a benchmark's sample count is no weight
        time_us = row.time_us * calls if row.total_own_us is None else row.total_own_us
        by_reason[row.floor_note if row.floor_us is None else None] += time_us
        for flag in {"suspect", "mismatch", "partial_floor"}.intersection(row.flags.split(",")):
            summary.flagged[flag] = summary.flagged.get(flag, 0) + 1
    if total := sum(by_reason.values()):
        summary.floor_pct = 100 * by_reason[None] / total
        ranked = sorted(by_reason.items(), key=lambda item: -item[1])
        summary.gaps = {reason: 100 * time_us / total for reason, time_us in ranked if reason}

    owner = select(schema.experiment.c.id).where(schema.experiment.c.run_id == stored.id).scalar_subquery()
    cell, evidence = schema.experiment_cell.c, schema.experiment_hash.c
    for agrees in connection.scalars(select(cell.agrees).where(cell.experiment_id == owner)):
        summary.cells[agrees] = summary.cells.get(agrees, 0) + 1
    logs = connection.scalars(
        select(evidence.is_empty).where(evidence.experiment_id == owner, evidence.kind == "log")
    ).all()
    summary.logs, summary.empty_logs = len(logs), sum(logs)
    return summary
