"""Resolves the run, rank, regime and plan that the pages about a step show."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from kperf.dashboard import commands, ui
from kperf.dashboard.address import to_measurement
from kperf.db.store import Connection
from kperf.errors import KperfError, NoMatch
from kperf.name_matching import choose
from kperf.present.kernels import varying, with_lines
from kperf.queries import inventory, jobs, kernels, provenance, top
from kperf.queries.frames import Record
from kperf.queries.selection import NO_PLAN, Filter
from kperf.records.runs import Finding

NO_REGIME = "(no regime)"
_ALL_REGIMES = "(all regimes)"
_ALL_RANKS = "(all)"
# The keys of the URL that lose their meaning when another step, or another run, is chosen.
_STEP_KEYS = "rows findings highlight listed sample zoom"
_RUN_KEYS = f"version rank regime plan {_STEP_KEYS}"
_MAX_TOOLTIP_KERNELS = 32
_MAX_RUN_ID = 2**31 - 1  # a larger id from the URL would overflow PostgreSQL's integer


@dataclass
class Scope:
    params: ui.Params  # with every default filled in
    selection: kernels.Selection
    focus: top.Focus | None
    pickers: Any
    kernel_names: dict[int, list[str]]
    run: Record  # its row of the view `runs`
    keys: dict[int, str]  # by id: the stable key that names the row in a URL

    def rows(self, table: pd.DataFrame) -> list[Record]:
        """Returns the rows for a grid, with source lines and a searchable tooltip of kernel names and the
        record's hash.
        """
        rows = []
        for row in with_lines(table):
            kernel_names = self.kernel_names.get(row["id"], [])[:_MAX_TOOLTIP_KERNELS]
            tooltip = "\n".join([*kernel_names, f"record {row['record_hash']}"])
            rows.append(row | {"key": self.keys[row["id"]], "tip": tooltip})
        return rows

    def measurement_url(self, row_id: int) -> str:
        return to_measurement({"id": row_id, "run": self.run["run"], "key": self.keys[row_id]})

    def ticked(self, params: ui.Params, key: str = "findings") -> list[Finding]:
        if not (self.focus and self.focus.regime.steps):
            return []
        positions = ui.whole_numbers(params, key)
        return [finding for finding in self.focus.regime.findings if finding.position in positions]

    def part(self) -> str | None:
        """Returns the model and regime in focus, if the selected rows have several."""
        columns = varying(kernels.without_leftovers(self.selection.rows), "model", "regime")
        if not (self.focus and columns):
            return None
        return ", ".join(getattr(self.focus.regime.rows[0], name) or f"no {name}" for name in columns)

    def narrowed(self) -> list[Any]:
        """Returns a notice for a page that can show only one of several selected models or regimes."""
        part = self.part()
        return [ui.notice(f"This page shows the largest part of the selection: {part}.")] if part else []

    def as_drawn(self) -> ui.Params:
        """Returns the parameters by which a later request finds this scope, and notices that its findings changed."""
        fingerprint = _fingerprint(self.focus)
        return self.params | ({"listed": fingerprint} if fingerprint else {})

    def page(self, *content: Any) -> ui.Page:
        pinned = {"plan": None, **self.as_drawn()}  # a plan that does not apply leaves the URL
        return ui.Page([self.pickers, *map(ui.notice, self.selection.notes), *content], pinned, self.params)


def _fingerprint(focus: top.Focus | None) -> str | None:
    """Returns a short hash of the findings. A URL names findings by number, so it must notice when the list changes."""
    if not focus or not focus.regime.findings:
        return None
    identities = [(finding.remedy, finding.target) for finding in focus.regime.findings]
    return f"{zlib.crc32(repr(identities).encode()) % 2**16:04x}"


def lane_name(lane: Record) -> str:
    return f"process {lane['process']}, device {lane['device']}" if lane["rank"] is None else str(lane["rank"])


def of_measurement(connection: Connection, row: Record) -> ui.Params:
    """Returns the URL parameters of the scope that contains a row of `all_kernels`."""
    params = {"run": row["run"], "regime": row["regime"] or NO_REGIME}
    if not row["is_current"]:
        params["version"] = str(row["run_id"])
    lanes = jobs.lanes(connection, row["run_id"])
    row_lane = next((lane for lane in lanes if all(lane[key] == row[key] for key in jobs.LANE)), None)
    if row_lane and len(lanes) > 1:
        params["rank"] = lane_name(row_lane)
    return params


def resolve(connection: Connection, params: ui.Params) -> Scope | None:
    """Returns the scope that the URL selects, or None if there are no measurements.

    The defaults are the newest run, the rank that sets its pace, and its largest regime.
    """
    facets = inventory.run_facets(connection)
    if facets.empty:
        return None
    chosen = {key: params[key] for key in ("hardware", "model") if params.get(key)}
    choices, runs = _narrowed_runs(facets, chosen)
    run_id = _run_id(params, runs)
    lanes = {lane_name(lane): lane for lane in jobs.lanes(connection, min(run_id, _MAX_RUN_ID))}
    lane = _chosen_lane(lanes, params, run_id)
    run = inventory.version(connection, lane["run_id"] if lane else run_id)

    where = Filter(version=run["run_id"], hardware=chosen.get("hardware"), model=chosen.get("model"))
    run_regimes = inventory.regimes(connection, run["run_id"], where)
    lane_regimes = kernels.regimes_of(connection, run["run_id"], lane)
    offered_regimes = [regime for regime in run_regimes if regime in lane_regimes] or run_regimes
    regimes = {regime or NO_REGIME: regime for regime in offered_regimes}
    shown_regime, regime_notes = _chosen_regime(params.get("regime"), regimes)
    where = replace(where, regime=None if shown_regime == _ALL_REGIMES else regimes.get(shown_regime, shown_regime))

    plans = list(inventory.plans(connection)["plan"])
    selection = _selection(connection, where, params.get("plan") or None, plans)
    focus = _focus(connection, selection, lane)
    if lane is None and len(lanes) > 1 and params.get("rank") != _ALL_RANKS and focus:
        # Outside a job, show the slowest process in this regime, as `advise` does.
        slowest = focus.regime.lane
        lane = next((other for other in lanes.values() if (other["process"], other["device"]) == slowest), None)
        focus = _focus(connection, selection, lane)

    selection.notes += regime_notes
    if (params.get("findings") or params.get("highlight")) and params.get("listed") not in (None, _fingerprint(focus)):
        selection.notes.append("The findings have changed since this link was saved, so check which ones are selected.")
    chosen |= {"run": run["run"], "regime": shown_regime}
    if selection.plan or params.get("plan") == NO_PLAN:  # the lack of a plan is no choice: one may be added later
        chosen["plan"] = selection.plan or NO_PLAN
    if not run["is_current"]:
        chosen["version"] = str(run["run_id"])
        ingested_at = str(run["ingested_at"])[:19]  # up to the seconds
        selection.notes.append(f"This is an earlier version of {run['run']}, ingested {ingested_at} UTC.")
    if len(lanes) > 1:
        chosen["rank"] = lane_name(lane) if lane else _ALL_RANKS

    def facet_picker(key: str, width: int, resets: str) -> Any:
        # Choosing a value that the current run has, or clearing the picker, keeps the run.
        keeps = ["", *set(facets.loc[facets["run"] == run["run"], key].dropna())]
        return ui.picker(key, key.title(), chosen.get(key), choices[key], resets, width, "any", keeps=sorted(keeps))

    is_one_run = len({other["run_id"] for other in lanes.values()}) == 1
    rank_options = [*lanes, *([_ALL_RANKS] if is_one_run else [])]
    regime_options = [*regimes, *([_ALL_REGIMES] if len(run_regimes) > 1 else []), shown_regime]
    pickers = [
        facet_picker("hardware", 140, f"model run {_RUN_KEYS}"),
        facet_picker("model", 180, f"run {_RUN_KEYS}"),
        ui.picker("run", "Run", run["run"], [*runs, run["run"]], _RUN_KEYS, 220),
        ui.picker("rank", "Rank", chosen["rank"], rank_options, _STEP_KEYS, 90) if len(lanes) > 1 else None,
        ui.picker("regime", "Regime", shown_regime, regime_options, _STEP_KEYS, 220),
        ui.picker("plan", "Plan", chosen.get("plan", NO_PLAN), [*plans, NO_PLAN], "", 170),
    ]
    names = provenance.kernel_names(connection, selection.rows["id"])
    keys = provenance.row_keys(connection, run["run_id"])
    commands.know_rows(run["run"], keys)
    return Scope(chosen, selection, focus, ui.row(*pickers), names, run, keys)


def resolve_again(connection: Connection, drawn: ui.Params, ticked: list[str]) -> Scope:
    """Returns the scope of a page that is open, whose run may have been ingested again since `as_drawn`."""
    scope = resolve(connection, drawn)
    if scope is None or scope.focus is None or scope.params["regime"] != drawn["regime"]:
        raise KperfError("The run no longer has these measurements. Reload the page.")
    if ticked and drawn.get("listed") != _fingerprint(scope.focus):
        raise KperfError("The run's findings have changed since this page was loaded. Reload the page.")
    return scope


def _narrowed_runs(facets: pd.DataFrame, chosen: ui.Params) -> tuple[dict[str, list[str]], dict[str, int]]:
    """Returns the options of the hardware and model pickers, and the ids of the runs that match what is chosen."""
    choices = {}
    for key in ("hardware", "model"):
        choices[key] = sorted(set(facets[key].dropna()))
        if key in chosen:
            facets = facets[facets[key].isin(choose(key, chosen[key], choices[key]))]
    return choices, dict(zip(facets["run"].tolist(), facets["id"].tolist(), strict=True))


def _run_id(params: ui.Params, runs: dict[str, int]) -> int:
    if versions := ui.whole_numbers(params, "version"):
        return versions[0]
    if params.get("run"):
        return runs[choose("run", params["run"], runs)[0]]
    return next(iter(runs.values()))


def _chosen_lane(lanes: dict[str, Record], params: ui.Params, run_id: int) -> Record | None:
    """Returns the rank to show, or None if there is only one, if all are chosen, or if the run is not part of a job."""
    if len(lanes) < 2 or params.get("rank") == _ALL_RANKS:
        return None
    if params.get("rank"):
        return lanes[choose("rank", params["rank"], lanes)[0]]
    ranks = [lane for lane in lanes.values() if lane["rank"] is not None]
    if params.get("run"):
        ranks = [lane for lane in ranks if lane["run_id"] == run_id]
    return max(ranks, key=lambda lane: bool(lane["sets_pace"]), default=None)


def _chosen_regime(wanted: str | None, regimes: dict[str, str]) -> tuple[str, list[str]]:
    """Returns the regime to show, and a note if that is not the one that was asked for."""
    first = next(iter(regimes), NO_REGIME)
    try:
        if wanted and wanted != _ALL_REGIMES:
            choose("regime", wanted, regimes)
    except NoMatch:
        return first, [f"Nothing here ran in {wanted}, so {first} is shown."]
    return wanted or first, []


def _selection(connection: Connection, where: Filter, plan: str | None, plans: list[str]) -> kernels.Selection:
    is_gone = plan not in (None, NO_PLAN, *plans)
    selection = kernels.measurements(connection, replace(where, plan=NO_PLAN if is_gone else plan))
    if is_gone:
        selection.notes.append(f"There is no plan {plan}, so this run is shown without a plan.")
    elif plan and selection.rows.empty:
        selection = kernels.measurements(connection, replace(where, plan=NO_PLAN))
        selection.notes.append(f"Plan {plan} is for another GPU or model, so this run is shown without a plan.")
    selection.rows = provenance.with_links(connection, selection.rows)
    return selection


def _focus(connection: Connection, selection: kernels.Selection, lane: Record | None) -> top.Focus | None:
    """Narrows the selection to the lane, which is one process on one GPU, and returns its largest regime."""
    if lane:
        rows = selection.rows
        selection.rows = rows[(rows["process"] == lane["process"]) & (rows["device"] == lane["device"])]
    return next(iter(top.focuses(connection, selection.rows, 1)[0]), None)
