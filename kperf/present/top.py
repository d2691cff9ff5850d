"""What `top` says about a regime: its step, the rows with the most to recover, and what they could win."""

import pandas as pd

from kperf.advice import floor_coverage
from kperf.analysis.findings import WhatIf
from kperf.present import advice, launches, step
from kperf.present.document import Block, Heading, Table
from kperf.present.kernels import known, legend, share_column, varying
from kperf.queries import top
from kperf.queries.frames import records
from kperf.records import families
from kperf.records.runs import Regime
from kperf.roofline.floors import RECOVERABLE
from kperf.wording import count, estimate, place

_FUSE = "Rows marked `fuse` are mostly launches: fusing, not tuning, is the remedy."
_AT_THE_FLOOR = "No row has time worth recovering."
_APART = {
    "partial_floor": "With a memory floor only, so the gain may be overstated:",
    "no_floor": "Without a floor, by own time:",
    "collective": "Collectives, with their waiting; `kperf collectives` takes that out:",
}


def outlook(result: WhatIf, regime: Regime, rows: str, target_sol_pct: float) -> str:
    opening = f"By tuning alone: if {rows} reached {target_sol_pct:g} % of the speed of light"
    change = f"{estimate(result.step_us)} to {estimate(result.new_step_us)}: {result.speedup:.2f}× as fast"
    if regime.timeline and regime.timeline.samples:
        return f"{opening}, the replayed {'step' if regime.steps else 'trace'} would go from {change}."
    saved = f"{100 * result.gain_us / result.step_us:.1f} %: {result.speedup:.2f}× as fast"
    return f"{opening}, the {'step' if regime.timeline and regime.steps else 'GPU time'} would fall by at most {saved}."


def blind_spot(regime: Regime) -> str | None:
    if (
        share := floor_coverage.own_us(regime, floor_coverage.unjudged(regime))
        / (floor_coverage.own_us(regime, regime.rows) or 1)
    ) < 0.5:
        return None
    hint = " No GPU is named: ingest with --hardware." if regime.hardware is None else ""
    return f"{100 * share:.0f} % of the GPU time has no whole floor, so the largest rows come first.{hint}"


def transfers(regime: Regime) -> list[str]:
    copying_us = floor_coverage.own_us(regime, (row for row in regime.rows if row.family == families.TRANSFER))
    share = copying_us / (floor_coverage.own_us(regime, regime.rows) or 1)
    return [f"Copies to and from the GPU take {100 * share:.0f} % of its time."] if share >= 0.25 else []


def gain_columns(table: pd.DataFrame) -> list[str]:
    gain = known(table, "recoverable_step_us", "recoverable_us")[:1] + known(table, "recoverable_pct")
    return ["time_us", "floor_us", "sol_pct", "bound", *gain]


def focus_blocks(found: top.Ranking) -> list[Block]:
    focus, regime = found.focus, found.focus.regime
    others = step.other_regimes(regime)
    title = place(regime.run.name, regime.name or ("outside any regime" if others else ""), regime.hardware)
    title += "".join(f" · plan {plan}" for plan in focus.rows["plan"].dropna().unique())
    split = [step.split(regime.timeline, focus.plan_us)] if regime.timeline else []
    return [
        Heading(title),
        *step.opening(regime),
        *split,
        *step.limits(regime),
        *transfers(regime),
        *others,
        *ranking_blocks(found),
    ]


def ranking_blocks(found: top.Ranking) -> list[Block]:
    focus, best, table = found.focus, found.best, found.focus.rows
    ranked: list[Block] = []
    if len(best):
        ranked += [Heading("Most to recover:", 3), Table.of(records(best), ["rank", *_names(table), *_floors(table)])]
        chosen = "this row" if len(best) == 1 else f"these {len(best)} rows"
        ranked += [outlook(found.tuned, focus.regime, chosen, found.target_sol_pct)] if found.tuned else []
    apart = [block for group in _APART for block in _apart_blocks(focus, group, found.rows)]
    tables = [warning, *apart, *ranked] if (warning := blind_spot(focus.regime)) else ranked + apart
    listed = pd.concat([best, focus.apart().groupby("group").head(found.rows)])
    notes = [_FUSE, *legend(listed)] if listed["remedy"].notna().any() else legend(listed)
    return [*(tables or [_AT_THE_FLOOR]), *notes, *launches.starved(focus.regime, but_findings=False)]


def _names(table: pd.DataFrame) -> list[str]:
    return [
        "id",
        *varying(table, "process", "device", "section"),
        "phase",
        "label",
        "shape",
        "impl",
        *known(table, "calls"),
    ]


def _floors(table: pd.DataFrame) -> list[str]:
    return [*gain_columns(table), *known(table, "traffic_ratio"), "flags", "remedy"]


def _apart_blocks(focus: top.Focus, group: str, rows: int) -> list[Block]:
    large = focus.apart()
    first = large[large["group"] == group].head(rows)
    if first.empty:
        return []
    figures = _floors(focus.rows)
    if group != "partial_floor":
        figures = ["time_us", *known(first, "own_step_us", "total_own_us")[:1], *share_column(first)]
        figures += ["rate_gbs", "remedy"] if (first["kind"] == "memcpy").any() else ["remedy"]
    blocks: list[Block] = [Heading(_APART[group], 3), Table.of(records(first), _names(focus.rows) + figures)]
    if more := len(focus.group(group)) - len(first):
        blocks.append(f"… and {count(more, 'smaller row')}; `kperf table --by label` adds up their shapes.")
    return blocks


def top_blocks(found: list[top.Ranking], more: int) -> list[Block]:
    blocks = [block for each in found for block in focus_blocks(each)]
    blocks += [advice.not_shown(more)] if more else []
    if any(len(each.best) for each in found):
        blocks.append(RECOVERABLE)
    if found and (ending := advice.ending(first := found[0].focus.regime)):
        which = f"For {place(first.run.name, first.name)}, " if len(found) > 1 else ""
        blocks += [Heading(f"{which}`kperf advise` says:", 3), *ending]
    return blocks
