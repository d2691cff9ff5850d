"""The run, rank, regime and plan that the pages about a step look at."""

import zlib
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd

from kperf.dashboard import ui
from kperf.db.store import Connection
from kperf.errors import NoMatch
from kperf.name_matching import choose
from kperf.present.kernels import varying, with_lines
from kperf.queries import inventory, jobs, kernels, provenance, top
from kperf.queries.frames import Record
from kperf.queries.selection import NO_PLAN, Filter
from kperf.records.runs import Finding

NO_REGIME, _ALL_REGIMES, _ALL_RANKS = "(no regime)", "(all regimes)", "(all)"
_OF_A_STEP = "rows findings listed sample zoom"  # keys of the address that mean nothing for another step
_OF_A_RUN = f"version rank regime plan {_OF_A_STEP}"


@dataclass
class Scope:
    params: ui.Params  # with every default filled in
    selection: kernels.Selection
    focus: top.Focus | None
    pickers: Any
    kernel_names: dict[int, list[str]]
    run: Record  # its row of the view `runs`
    keys: dict[int, str]  # by id: what names a row in an address

    def rows(self, table: pd.DataFrame) -> list[Record]:
        """For a grid: with source lines, and the record's hash and the kernels' full names to search and to show."""
        return [
            row
            | {"key": self.keys[row["id"]]}
            | {"tip": "\n".join([*self.kernel_names.get(row["id"], [])[:32], f"record {row['record_hash']}"])}
            for row in with_lines(table)
        ]

    def ticked(self, params: ui.Params) -> list[Finding]:
        listed = self.focus.regime.findings if self.focus and self.focus.regime.steps else []
        return [each for each in listed if each.position in ui.whole_numbers(params, "findings")]

    def part(self) -> str | None:
        """Which regime and model the focus is, where the rows have several."""
        several = varying(kernels.without_leftovers(self.selection.rows), "model", "regime")
        if not (self.focus and several):
            return None
        return ", ".join(getattr(self.focus.regime.rows[0], name) or f"no {name}" for name in several)

    def narrowed(self) -> list[Any]:
        """For a page that can show only one of them."""
        return (
            [ui.notice(f"This page shows the largest part of what is chosen: {part}.")] if (part := self.part()) else []
        )

    def page(self, *content: Any) -> ui.Page:
        pinned = self.params | ({"listed": listed} if (listed := _fingerprint(self.focus)) else {})
        return ui.Page([self.pickers, *map(ui.notice, self.selection.notes), *content], pinned, self.params)


def _fingerprint(focus: top.Focus | None) -> str | None:
    """An address names findings by their numbers, which mean others once the list has changed."""
    listed = [(each.remedy, each.target) for each in focus.regime.findings] if focus else []
    return f"{zlib.crc32(repr(listed).encode()) % 2**16:04x}" if listed else None


def lane_name(lane: Record) -> str:
    return f"process {lane['process']}, device {lane['device']}" if lane["rank"] is None else str(lane["rank"])


def of_measurement(connection: Connection, row: Record) -> ui.Params:
    """The scope that holds a row of `all_kernels`."""
    found = {"run": row["run"], "regime": row["regime"] or NO_REGIME}
    if not row["is_current"]:
        found["version"] = str(row["run_id"])
    lanes = jobs.lanes(connection, row["run_id"])
    own = next((lane for lane in lanes if all(lane[key] == row[key] for key in jobs.LANE)), None)
    return found | ({"rank": lane_name(own)} if own and len(lanes) > 1 else {})


def resolve(connection: Connection, params: ui.Params) -> Scope | None:
    """None if there are no measurements. The defaults are the newest run, its pace's rank and its largest regime."""
    offered = facets = inventory.run_facets(connection)
    if offered.empty:
        return None
    chosen = {key: params[key] for key in ("hardware", "model") if params.get(key)}
    choices = {}
    for key in ("hardware", "model"):
        choices[key] = sorted(set(offered[key].dropna()))
        if key in chosen:
            offered = offered[offered[key].isin(choose(key, chosen[key], choices[key]))]
    runs = dict(zip(offered["run"].tolist(), offered["id"].tolist(), strict=True))
    [run_id] = ui.whole_numbers(params, "version")[:1] or [
        runs[choose("run", params["run"], runs)[0]] if params.get("run") else next(iter(runs.values()))
    ]
    lanes = {lane_name(lane): lane for lane in jobs.lanes(connection, min(run_id, 2**31 - 1))}
    lane = _lane(lanes, params, run_id)
    run = inventory.version(connection, lane["run_id"] if lane else run_id)

    where = Filter(version=run["run_id"], hardware=chosen.get("hardware"), model=chosen.get("model"))
    known, filled = (
        inventory.regimes(connection, run["run_id"], where),
        kernels.regimes_of(connection, run["run_id"], lane),
    )
    regimes = {regime or NO_REGIME: regime for regime in [each for each in known if each in filled] or known}
    shown, notes = _regime(params.get("regime"), regimes)
    where = replace(where, regime=None if shown == _ALL_REGIMES else regimes.get(shown, shown))
    plans = list(inventory.plans(connection)["plan"])
    selection = _selection(connection, where, params.get("plan") or None, plans)
    focus = _focus(connection, selection, lane)
    if lane is None and len(lanes) > 1 and params.get("rank") != _ALL_RANKS and focus:
        # Outside a job, the slowest in this regime, as `advise` shows it.
        lane = next((each for each in lanes.values() if _place(each) == focus.regime.place[:2]), None)
        focus = _focus(connection, selection, lane)
    selection.notes += notes
    if params.get("findings") and params.get("listed") not in (None, _fingerprint(focus)):
        selection.notes.append("The findings have changed since this address was saved, so check which are chosen.")
    chosen |= {"run": run["run"], "regime": shown, "plan": selection.plan or NO_PLAN}
    if not run["is_current"]:
        chosen["version"] = str(run["run_id"])
        selection.notes.append(
            f"This is an earlier version of {run['run']}, ingested {str(run['ingested_at'])[:19]} UTC."
        )
    if len(lanes) > 1:
        chosen["rank"] = lane_name(lane) if lane else _ALL_RANKS

    def narrowing(key: str, width: int, resets: str) -> Any:
        """The run stays if it has what is chosen."""
        keeps = ["", *set(facets.loc[facets["run"] == run["run"], key].dropna())]
        return ui.picker(key, key.title(), chosen.get(key), choices[key], resets, width, "any", keeps=sorted(keeps))

    ranks = [*lanes, *([_ALL_RANKS] if len({lane["run_id"] for lane in lanes.values()}) == 1 else [])]
    all_regimes = [*regimes, *([_ALL_REGIMES] if len(known) > 1 else []), shown]
    pickers = [
        narrowing("hardware", 140, f"model run {_OF_A_RUN}"),
        narrowing("model", 180, f"run {_OF_A_RUN}"),
        ui.picker("run", "Run", run["run"], [*runs, run["run"]], _OF_A_RUN, 220),
        ui.picker("rank", "Rank", chosen["rank"], ranks, _OF_A_STEP, 90) if len(lanes) > 1 else None,
        ui.picker("regime", "Regime", shown, all_regimes, _OF_A_STEP, 220),
        ui.picker("plan", "Plan", chosen["plan"], [*plans, NO_PLAN], "", 170),
    ]
    names = provenance.kernel_names(connection, selection.rows["id"])
    return Scope(chosen, selection, focus, ui.row(*pickers), names, run, provenance.row_keys(connection, run["run_id"]))


def _place(lane: Record) -> tuple[int, int]:
    return lane["process"], lane["device"]


def _lane(lanes: dict[str, Record], params: ui.Params, run_id: int) -> Record | None:
    """None where there is no choice, where all are chosen, or where no job says which sets the pace."""
    if len(lanes) < 2 or params.get("rank") == _ALL_RANKS:
        return None
    if params.get("rank"):
        return lanes[choose("rank", params["rank"], lanes)[0]]
    own = [each for each in lanes.values() if each["run_id"] == run_id or not params.get("run")]
    return max(
        (each for each in own if each["rank"] is not None), key=lambda each: bool(each["sets_pace"]), default=None
    )


def _regime(wanted: str | None, regimes: dict[str, str]) -> tuple[str, list[str]]:
    """The one to show, and a note if that is not the one that was asked for."""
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
    """Narrows the selection to the lane."""
    if lane:
        rows = selection.rows
        selection.rows = rows[(rows["process"] == lane["process"]) & (rows["device"] == lane["device"])]
    return next(iter(top.focuses(connection, selection.rows, 1)[0]), None)
