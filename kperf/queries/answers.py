"""The results that combine several queries. The CLI and `Database` both call these."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import pandas as pd
from sqlalchemy import Connection

from kperf.analysis.assessment import REGIMES_SHOWN, Advice
from kperf.analysis.predictions import WhatIf
from kperf.errors import KperfError
from kperf.queries import findings, jobs, kernels, modules, provenance, step
from kperf.queries import timeline as timelines
from kperf.queries import top as row_ranking
from kperf.queries import what_if as replays
from kperf.queries.frames import frame
from kperf.queries.kernels import Selection
from kperf.queries.selection import Filter
from kperf.records.runs import Regime
from kperf.wording import count

_RECOMPUTED = (
    "kperf's rules have changed since this run was ingested, so its findings were recomputed; "
    "`kperf refresh` stores them for SQL."
)


class Answer(NamedTuple):
    rows: pd.DataFrame
    selection: Selection  # the measurements that the rows were made from


class Prediction(NamedTuple):
    regime: Regime
    result: WhatIf

    def rows(self) -> pd.DataFrame:
        row = {"run": self.regime.run.name, "regime": self.regime.name} | self.result._asdict()
        if not self.regime.steps:  # with no steps, these times are totals over all recorded calls
            row |= {"step_us": None, "new_step_us": None}
        return frame([row], list(row))


def table(connection: Connection, where: Filter, by: str | None = None) -> Answer:
    selection = kernels.measurements(connection, where.for_folding(by))
    selection = replace(selection, rows=provenance.with_links(connection, selection.rows))
    rows = modules.split(connection, selection.rows) if by == "module" else selection.rows
    return Answer(kernels.fold(rows, by) if by else rows, selection)


def advise(connection: Connection, where: Filter, most_shown: int | None = REGIMES_SHOWN) -> Advice:
    selection = kernels.measurements(connection, where)
    focuses, not_shown = row_ranking.focuses(connection, selection.rows, most_shown or len(selection.rows))
    rows = jobs.at_pace(connection, selection.rows)
    notes = list(selection.notes)
    if findings.with_stale_advice(connection, rows):
        notes.append(_RECOMPUTED)
    return Advice([focus.assessment for focus in focuses], findings.of(connection, rows), not_shown, notes)


def what_if(
    connection: Connection, where: Filter, positions: Collection[int], row_ids: Collection[int], target_sol_pct: float
) -> Prediction:
    """Returns the predicted effect of the changes on the regime that `advise` shows first."""
    regime = _first_regime(connection, where)
    if not (result := replays.what_if(connection, regime, positions, row_ids, target_sol_pct)):
        raise KperfError("these rows have no recorded share of a regime's time, so their effect on it is unknown")
    return Prediction(regime, result)


def timeline(connection: Connection, where: Filter, positions: Collection[int]) -> timelines.Picture:
    """Returns the timeline of the regime that `advise` shows first, with a replay if any findings are given."""
    return timelines.picture(connection, _first_regime(connection, where), positions, replay=bool(positions))


def _first_regime(connection: Connection, where: Filter) -> Regime:
    focuses, _ = row_ranking.focuses(connection, kernels.measurements(connection, where).rows, 1)
    if not focuses:
        raise KperfError("there are no measurements; `kperf ingest` a trace")
    return focuses[0].regime


def top(connection: Connection, where: Filter, target_sol_pct: float) -> Answer:
    selection = kernels.measurements(connection, where)
    own_rows = kernels.without_rivals(connection, selection.rows)
    if rivals := len(selection.rows) - len(own_rows):
        selection.notes.append(f"Not ranked: {count(rivals, 'row')} of the subject's alternatives; see `kperf impls`.")
    rows = jobs.at_pace(connection, kernels.without_leftovers(own_rows), by=["run_id"])
    ranked = row_ranking.rank(rows, findings.of(connection, rows))
    return Answer(row_ranking.gains(ranked, target_sol_pct), selection)


def steps(connection: Connection, where: Filter, detail: str = "split") -> Answer:
    """Returns a row per rank and regime, or one of `step.DETAILS`."""
    selection = kernels.measurements(connection, where)
    return Answer(step.DETAILS[detail](connection, selection.rows), selection)
