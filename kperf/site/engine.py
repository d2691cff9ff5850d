"""The page of a model on a GPU, or of a program that names no model."""

from dataclasses import replace

import pandas as pd

from kperf.compare.repeats import Repeats
from kperf.dashboard.figures import roofline
from kperf.db.store import Connection
from kperf.present import advice, step
from kperf.present import kernels as kernel_tables
from kperf.present import top as top_text
from kperf.present.document import Heading, Table
from kperf.queries import inventory, kernels, provenance, publication, top
from kperf.queries.frames import records
from kperf.queries.kernels import Selection
from kperf.queries.selection import Filter
from kperf.site import sources
from kperf.site.pages import Block, Folded, Notice, Page, Plot, Search
from kperf.wording import count

SECTION = "Models and programs"
_MAX_REGIMES = 12  # with findings
_TOP_ROWS = 5
_OPEN_ROWS = 30  # without a plan, a longer table is folded
_NAMED_WRONG_ROWS = 8


def pages(
    connection: Connection,
    rows: pd.DataFrame,
    where: Filter,
    repeats: list[Repeats],
    run_ids: dict[str, int],
    findings: int,
) -> list[Page]:
    """Returns a page for each model and GPU of the selected rows. `run_ids` has the ids of their repeats too."""
    result = []
    rows = rows.sort_values("run_id", ascending=False, kind="stable")  # the newest first
    names = rows["model"].fillna(rows["run"])
    groups = rows.groupby([names, rows["hardware"].fillna(""), rows["model"].isna()], sort=False)
    for number, ((name, hardware, _), group) in enumerate(groups):
        selections = _by_plan(connection, group, where)
        title = f"{name} on {hardware}" if hardware else str(name)
        shown_runs = list(dict.fromkeys(group["run"]))
        own_repeats = [same for same in repeats if same.shown in shown_runs]
        all_runs = [*shown_runs, *(run for same in own_repeats for run in same.runs)]
        runs = publication.runs(connection, [run_ids[run] for run in all_runs])
        blocks, summary = _blocks(connection, selections, own_repeats, findings)
        stamp = sources.stamp(runs)
        if len(stamp.gpus) > 1:  # one file may hold the records of several GPUs
            stamp = stamp._replace(gpus=[str(hardware)] if hardware else [])
        result.append(Page(f"engine-{number}", title, stamp, [*blocks, *sources.files(runs)], None, summary, SECTION))
    return result


def _by_plan(connection: Connection, group: pd.DataFrame, where: Filter) -> list[Selection]:
    """Returns the group's rows with their sections. Each run gets the plan that fits it, as in `kperf table --run`."""
    [first] = records(group.head(1))
    by_plan: dict[str | None, Selection] = {}
    for run_id in dict.fromkeys(group["run_id"].tolist()):
        of_run = replace(where, version=run_id, model=first["model"], hardware=first["hardware"])
        selection = kernels.measurements(connection, of_run)
        selection.rows = provenance.with_links(connection, selection.rows[selection.rows["id"].isin(group["id"])])
        if merged := by_plan.get(selection.plan):
            merged.rows = pd.concat([merged.rows, selection.rows], ignore_index=True)
            merged.unmeasured = [name for name in merged.unmeasured if name in selection.unmeasured]
            merged.notes = list(dict.fromkeys([*merged.notes, *selection.notes]))
        else:
            by_plan[selection.plan] = selection
    return list(by_plan.values())


def _blocks(
    connection: Connection, selections: list[Selection], repeats: list[Repeats], findings: int
) -> tuple[list[Block], str]:
    """Returns the page and its summary. It opens with its plan's tables, or without a plan with its findings."""
    rows = pd.concat([selection.rows for selection in selections], ignore_index=True)
    notices: list[Block] = [Notice(note, "warn") for selection in selections for note in selection.notes]
    if rows.empty:
        return notices, "No measurement is in the scope of the plan."
    is_wrong = rows["correct"].eq(False)
    if is_wrong.any():
        labels = list(dict.fromkeys(rows.loc[is_wrong, "label"]))
        named = ", ".join(labels[:_NAMED_WRONG_ROWS]) + (", …" if len(labels) > _NAMED_WRONG_ROWS else "")
        wrong = f"Wrong results in {count(int(is_wrong.sum()), 'row')}, left out of the plots: {named}."
        notices.insert(0, Notice(wrong, "bad"))
    planned = [block for selection in selections if selection.plan for block in kernel_tables.tables(selection, True)]
    unplanned = [
        Folded(count(len(block.cells), "row"), block)
        if isinstance(block, Table) and len(block.cells) > _OPEN_ROWS
        else block
        for selection in selections
        if not selection.plan
        for block in kernel_tables.tables(selection, True)
    ]
    legend = kernel_tables.legend(rows)
    focuses, not_shown = top.focuses(connection, rows, _MAX_REGIMES)
    blocks = [
        *notices,
        *([Search("Find a kernel"), *planned, *legend] if planned else []),
        *(block for focus in focuses for block in _findings(connection, focus, repeats, findings)),
        *advice.not_shown(not_shown),
        *_plots(connection, rows[~is_wrong]),
        *unplanned,
        *([] if planned else legend),
    ]
    if is_wrong.any():
        return blocks, wrong
    return blocks, advice.headline(focuses[0].assessment) if focuses else ""


def _findings(connection: Connection, focus: top.Focus, repeats: list[Repeats], findings: int) -> list[Block]:
    regime = focus.regime
    heading, *rest = advice.blocks(focus.assessment, findings, in_terminal=False)
    blocks: list[Block] = [
        heading,
        *(sources.repeats(same) for same in repeats if same.shown == regime.run.name),
        *rest,
    ]
    if regime.timeline:
        blocks += [Heading("Where the time goes", 3), step.split(regime.timeline, focus.plan_us)]
    return [*blocks, *top_text.ranking_blocks(top.ranking(connection, focus, _TOP_ROWS))]


def _plots(connection: Connection, rows: pd.DataFrame) -> list[Block]:
    plots = [Plot(*plot) for plot in roofline.plots(rows, inventory.profiles_of(connection, rows))]
    if not plots:
        return []
    if left_out := roofline.left_out(rows):
        plots[-1] = plots[-1]._replace(caption=f"{plots[-1].caption} {left_out}")
    return [Heading("Against the hardware's limits"), *plots]
