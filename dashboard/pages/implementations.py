"""The Implementations page: one implementation, the subject, compared with its alternatives."""

from typing import Any

from dash import html

from kperf.dashboard import grid_filters, ui
from kperf.dashboard.figures import ratios
from kperf.dashboard.figures import sweep as sweep_figure
from kperf.dashboard.grid import counted, grid, to_measurement
from kperf.db.store import Connection
from kperf.present import implementations as present
from kperf.queries import implementations, provenance, series
from kperf.queries.frames import records
from kperf.queries.selection import current_runs


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    runs = [run.name for run in reversed(series.in_order(current_runs(connection))) if run.subject]
    if not runs:
        return ui.Page(ui.empty("No implementations yet", present.NONE_YET))
    run = params.get("run") or runs[0]
    op = params.get("op") or None
    all_workloads = implementations.workloads(connection, run)
    table = all_workloads[all_workloads["op"] == op] if op else all_workloads
    pickers = ui.row(
        ui.picker("run", "Run", run, runs, "op sweep", 260),
        ui.picker("op", "Op", op, all_workloads["op"], "sweep", unset="all"),
    )
    if table.empty:
        return ui.Page([pickers, ui.empty("No workloads here")])
    wide, alternatives = implementations.widened(table)
    rows = records(provenance.with_keys(connection, wide))
    columns = present.workload_columns(alternatives)
    if not (table["bound"] == "compute").any():  # then it says little, and the columns would not fit in 1280 pixels
        columns.remove("tflops")
    workloads = grid("workloads", rows, columns, params, ("workload", lambda row: row["id"] and to_measurement(row)))
    row_count = counted(
        "workloads", len(grid_filters.as_shown("workloads", rows, columns, params)), len(rows), "workload"
    )
    per_op = grid(
        "per-op",
        records(implementations.per_op(table)),
        present.SUMMARY_COLUMNS,
        params,
        ("op", lambda row: ui.url("/implementations", run=run, op=row["op"])),
        searched=False,
    )
    page = [
        pickers,
        ui.card(
            f"{table['subject'].iloc[0]} against the best alternative",
            *map(html.P, present.standing(table)),
            ui.plot("ratios", ratios.figure(rows, "workload" if op else "op"))
            if table["ratio"].notna().any()
            else None,
            note=present.BANDS,
        ),
        *_sweep_card(connection, implementations.sweeps(connection, run), op, params),
        ui.row(ui.search(params, "op, workload, dtype…"), ui.download("implementations.csv", params, run=run, op=op)),
        ui.card("Per workload", workloads, aside=row_count),
        ui.card("Per op", per_op) if len(implementations.timed(table)) else None,
    ]
    return ui.Page(page, {"run": run})


def _sweep_card(
    connection: Connection, sweeps: list[implementations.Sweep], op: str | None, params: ui.Params
) -> list[Any]:
    by_title = {present.sweep_title(sweep): sweep for sweep in sweeps if op in (None, sweep.op)}
    if not by_title:
        return []
    title = params["sweep"] if params.get("sweep") in by_title else next(iter(by_title))
    picker = ui.picker("sweep", "Sweep", title, by_title, width=560)
    sweep = by_title[title]
    keys = provenance.row_keys(connection, sweep.rows[0]["run_id"])
    linked = [row | {"key": keys[row["id"]]} for row in sweep.rows]
    plot = ui.plot("sweep", sweep_figure.figure(sweep._replace(rows=linked)))
    return [ui.card("Time against size", picker, plot, note="A line joins only the sizes of one variant of a problem.")]
