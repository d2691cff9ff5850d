"""What `top` says about a regime: its step, the rows with the most to recover, and the verdict."""

import pandas as pd

from kperf.advice import floor_coverage
from kperf.analysis.assessment import Assessment
from kperf.analysis.predictions import WhatIf
from kperf.analysis.runs import lacks_work
from kperf.present import advice, step
from kperf.present.document import Block, Heading, Table, WithCode
from kperf.present.kernels import expected_columns, known, legend, share_column, varying
from kperf.queries import top
from kperf.queries.frames import records
from kperf.records import families
from kperf.records.runs import Regime
from kperf.roofline.floors import RECOVERABLE
from kperf.wording import count, estimate, place

_FUSE = "Rows marked `fuse` are dominated by launch overhead, so they need fusion and not tuning."
_AT_THE_FLOOR = "No row has time worth recovering."
_ORDER = "Rows with a finding come first, in the order of `kperf advise`."
_UNRANKED = {
    "partial_floor": "With a memory floor only, so the gain may be overstated:",
    "beats_expected": "Faster than their expected time, so what they could recover is unknown:",
    "no_floor": "Without a floor, by own time:",
    "collective": "Collectives, with their waiting; `kperf collectives` takes that out:",
}
_MUCH_COPYING = 0.25  # of the GPU's time


def at_target(result: WhatIf, regime: Regime, rows: int, target_sol_pct: float) -> list[str]:
    opening = (
        f"If {'this row' if rows == 1 else f'these {rows} rows'} reached {target_sol_pct:g} % of the speed of light"
    )
    speedup = f"{result.speedup:.2f}× as fast"
    if regime.timeline and regime.timeline.samples:
        change = f"{estimate(result.step_us)} to {estimate(result.new_step_us)}"
        effect = f"the replayed {'step' if regime.steps else 'trace'} would go from {change}"
    else:
        whole = "step" if regime.timeline and regime.steps else "GPU time"
        effect = f"the {whole} would fall by {100 * result.gain_us / result.step_us:.1f} %"
    return [
        f"{opening}, {effect}: {speedup}. That is your target, not a prediction.",
        *advice.assumptions(result, regime),
    ]


def blind_spot(assessment: Assessment) -> str | None:
    if not (gap := assessment.mostly_without_floor):
        return None
    regime = assessment.regime
    share_pct = 100 * gap.time_us / floor_coverage.own_us(regime, regime.rows)
    hint = " No GPU is named: ingest with --hardware." if regime.hardware is None and not lacks_work(regime.run) else ""
    return f"{share_pct:.0f} % of the GPU time has no whole floor, so the largest rows come first.{hint}"


def transfers(regime: Regime) -> list[str]:
    copying_us = floor_coverage.own_us(regime, (row for row in regime.rows if row.family == families.TRANSFER))
    share = copying_us / (floor_coverage.own_us(regime, regime.rows) or 1)
    return [f"Copies to and from the GPU take {100 * share:.0f} % of its time."] if share >= _MUCH_COPYING else []


def gain_columns(table: pd.DataFrame) -> list[str]:
    gain = known(table, "recoverable_step_us", "recoverable_us")[:1] + known(table, "recoverable_pct")
    return ["time_us", "floor_us", "sol_pct", *expected_columns(table), "bound", *gain]


def focus_blocks(ranking: top.Ranking) -> list[Block]:
    focus = ranking.focus
    regime = focus.regime
    others = step.other_regimes(regime)
    title = place(regime.run.name, regime.name or ("outside any regime" if regime.is_outside else ""), regime.hardware)
    title += "".join(f" · plan {plan}" for plan in focus.rows["plan"].dropna().unique())
    split = [step.split(regime.timeline, focus.plan_us)] if regime.timeline and not regime.is_kernel_benchmark else []
    return [
        Heading(title),
        *step.opening(focus.assessment),
        *split,
        *step.bottlenecks(focus.assessment),
        *transfers(regime),
        *others,
        *ranking_blocks(ranking),
    ]


def ranking_blocks(ranking: top.Ranking) -> list[Block]:
    focus, best = ranking.focus, ranking.best
    regime = focus.regime
    ranked: list[Block] = []
    if len(best):
        columns = ["rank", *_names(focus.rows), *_floors(focus.rows), *known(best, "finding")]
        ranked += [Heading("Most to recover:", 3), Table.of(records(best), columns)]
    if ranking.tuned and ranking.target_sol_pct:
        ranked += at_target(ranking.tuned, regime, len(best), ranking.target_sol_pct)
    elif regime.has_overlap_in_shares:
        ranked.append(advice.busy_time_of_records(regime))
    unranked = [block for group in _UNRANKED for block in _unranked_blocks(focus, group, ranking.rows)]
    tables = [warning, *unranked, *ranked] if (warning := blind_spot(focus.assessment)) else ranked + unranked
    listed = pd.concat([best, focus.unranked().groupby("group").head(ranking.rows)])
    notes = [_ORDER] if best["finding"].notna().any() else []
    notes += [_FUSE] if listed["remedy"].notna().any() else []
    return [*(tables or [_AT_THE_FLOOR]), *notes, *legend(listed)]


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


def _unranked_blocks(focus: top.Focus, group: str, rows: int) -> list[Block]:
    large = focus.unranked()
    first = large[large["group"] == group].head(rows)
    if first.empty:
        return []
    figures = _floors(focus.rows)
    if group == "beats_expected":
        figures = ["time_us", "floor_us", "sol_pct", *expected_columns(first), *share_column(first)]
    elif group != "partial_floor":
        figures = ["time_us", *known(first, "own_step_us", "total_own_us")[:1], *share_column(first)]
        figures += ["rate_gbs", "remedy"] if (first["kind"] == "memcpy").any() else ["remedy"]
    blocks: list[Block] = [Heading(_UNRANKED[group], 3), Table.of(records(first), _names(focus.rows) + figures)]
    if more := len(focus.group(group)) - len(first):
        blocks.append(f"… and {count(more, 'smaller row')}; `kperf table --by label` adds up their shapes.")
    return blocks


def top_blocks(rankings: list[top.Ranking], more: int) -> list[Block]:
    blocks: list[Block] = []
    for ranking in rankings:
        assessment = ranking.focus.assessment
        blocks += [*focus_blocks(ranking), *map(WithCode, advice.underfilled(assessment))]
        blocks += [Heading("`kperf advise` says:", 3), *advice.ending(assessment)]
    blocks += advice.not_shown(more)
    return [*blocks, RECOVERABLE] if any(len(ranking.best) for ranking in rankings) else blocks
