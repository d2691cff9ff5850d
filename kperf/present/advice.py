"""The step in words: where it goes, what limits it, and what the top rows could win."""

import pandas as pd

from kperf.present.columns import count, duration
from kperf.present.document import Block, Heading, Table
from kperf.present.kernels import known, legend, place, share_column, varying
from kperf.queries import step, top
from kperf.queries.frames import Record, records
from kperf.roofline.floors import RECOVERABLE

_HOST_BOUND, _MUCH_IDLE = 0.5, 0.25  # shares of the step
_FUSE = "Rows marked `fuse` are mostly launches: fusing, not tuning, is the remedy."
_AT_THE_FLOOR = "No row has time worth recovering."
_APART = {
    "partial_floor": "With a memory floor only, so the gain may be overstated:",
    "no_floor": "Without a floor, by own time:",
}


def parts(line: Record, rows: pd.DataFrame) -> dict[str, float]:
    """The parts of a row of `step.split` that are not zero."""
    titles = {
        "plan_us": "plan",
        "outside_us": "outside the plan" if rows["plan"].notna().any() else "kernels and copies",
        "comm_us": "exposed communication",
        "other_us": "other regimes or processes",
        "idle_us": "idle",
    }
    return {title: line[name] for name, title in titles.items() if line[name] > 1e-6 * line["step_us"]}


def headline(line: Record) -> str:
    busy = f"{duration(line['busy_us'])} busy, {line['idle_pct']:.0f} % idle"
    if line["steps"]:
        return f"Step: {duration(line['step_us'])} (mean of {line['steps']:,}); the GPU is {busy}."
    return f"No range marks a step here. From first launch to last: {duration(line['step_us'])}; the GPU is {busy}."


def idle_share(line: Record) -> float:
    return float(line["idle_us"] / line["step_us"])


def limit(line: Record) -> str | None:
    """What to do first, where that is not to tune a kernel."""
    idle = idle_share(line)
    if not line["steps"]:
        if idle < _HOST_BOUND:
            return None
        return (
            "The GPU mostly waits for the host in this span, which may include start-up. "
            "Wrap each step in an NVTX range to measure the steady state."
        )
    remedy = "Capture the step in a CUDA graph, or remove syncs and host work; the profiler adds to the gaps too."
    if idle >= _HOST_BOUND:
        return f"The host, not the kernels, is the limit: faster kernels would barely shorten this step. {remedy}"
    if line["comm_us"] >= _MUCH_IDLE * line["step_us"]:
        return "Exposed communication is a large part of the step: overlap it, or look for a rank that arrives late."
    return f"Idle time is a large part of the step. {remedy}" if idle >= _MUCH_IDLE else None


def ranks(line: Record) -> str | None:
    if line["ranks"] < 2:
        return None
    return (
        f"{line['ranks']} ranks take {duration(line['fastest_step_us'])} to {duration(line['step_us'])}. "
        f"Shown: the slowest, process {line['process']} on device {line['device']}."
    )


def outlook(result: top.WhatIf, line: Record | None, rows: str) -> str | None:
    opening = f"If {rows} reached {result.target_sol_pct:g} % of the speed of light"
    if not result.speedup:
        return None
    if result.step_us and result.new_step_us:
        caveat = " That needs a host that keeps up." if line and idle_share(line) >= _HOST_BOUND else ""
        change = f"{duration(result.step_us)} to {duration(result.new_step_us)}"
        return f"{opening}, the step would go from {change} at best: {result.speedup:.2f}× as fast.{caveat}"
    return f"{opening}, the GPU time would fall by at most {result.saved_pct:.1f} %: {result.speedup:.2f}× as fast."


def blind_spot(focus: top.Focus) -> str | None:
    if (share := focus.unranked_pct()) < 50:
        return None
    hint = " No GPU is named: ingest with --hardware." * bool(focus.rows["hardware"].isna().all())
    return f"{share:.0f} % of the GPU time has no whole floor, so the largest rows come first.{hint}"


def transfers(focus: top.Focus) -> str | None:
    if (share := focus.transfer_pct()) < 25:
        return None
    return f"Copies to and from the GPU take {share:.0f} % of its time: move less data, pin it, or overlap the copies."


def _step_blocks(line: Record, table: pd.DataFrame) -> list[Block]:
    split = parts(line, table)
    shares = ", ".join(f"{name} {duration(us)} ({100 * us / line['step_us']:.0f} %)" for name, us in split.items())
    return [*filter(None, (headline(line), limit(line), ranks(line), f"It goes to: {shares}.", waits(line, table)))]


def waits(line: Record, table: pd.DataFrame) -> str | None:
    longest = ", ".join(f"{label} ({duration(us)})" for label, us in step.longest_waits(table).items())
    return f"The most idle time comes before {longest}." if longest and idle_share(line) >= 0.05 else None


def gain_columns(table: pd.DataFrame) -> list[str]:
    gain = known(table, "recoverable_step_us", "recoverable_us")[:1] + known(table, "recoverable_pct")
    return ["time_us", "floor_us", "sol_pct", "bound", *gain]


def focus_blocks(focus: top.Focus, rows: int, target_sol_pct: float) -> list[Block]:
    table, line = focus.rows, focus.line
    title = place(focus.run, focus.regime or ("outside any regime" if line else ""), table["hardware"].iloc[0])
    title += "".join(f" · plan {plan}" for plan in table["plan"].dropna().unique())
    names = ["id", *varying(table, "process", "device", "section"), "phase", "label", "shape", "impl"]
    names += known(table, "calls")
    floors = [*gain_columns(table), *known(table, "traffic_ratio"), "flags", "remedy"]
    ranked: list[Block] = []
    if len(best := focus.worthwhile().head(rows)):
        ranked += [Heading("Most to recover:", 3), Table.of(records(best), ["rank", *names, *floors])]
        chosen = "this row" if len(best) == 1 else f"these {len(best)} rows"
        ranked += filter(None, [outlook(top.what_if(best, line, target_sol_pct), line, chosen)])
    apart: list[Block] = []
    shown = [best]
    for group, heading in _APART.items():
        if len(found := focus.group(group)):
            shown.append(first := found.head(rows))
            spent = ["time_us", *known(first, "own_step_us", "total_own_us")[:1], *share_column(first)]
            spent += [*["rate_gbs"] * int((first["kind"] == "memcpy").any()), "remedy"]
            apart += [Heading(heading, 3), Table.of(records(first), names + (spent if group == "no_floor" else floors))]
            more = f"… and {count(len(found) - rows, 'smaller row')}; `kperf table --by label` adds up their shapes."
            apart += [more] * (len(found) > rows)
    tables = [warning, *apart, *ranked] if (warning := blind_spot(focus)) else ranked + apart
    listed = table[table["id"].isin([id_ for part in shown for id_ in part["id"]])]
    notes = [_FUSE] * int(listed["remedy"].notna().any()) + legend(listed)
    opening = [*(_step_blocks(line, table) if line else ()), *filter(None, [transfers(focus)])]
    return [Heading(title), *opening, *(tables or [_AT_THE_FLOOR]), *notes]


def top_blocks(focuses: list[top.Focus], total: int, rows: int, target_sol_pct: float) -> list[Block]:
    blocks = [block for focus in focuses for block in focus_blocks(focus, rows, target_sol_pct)]
    if total > len(focuses):
        blocks.append(f"{count(total - len(focuses), 'more regime')} not shown; choose with --run and --regime.")
    return blocks + [RECOVERABLE] * any(len(focus.worthwhile()) for focus in focuses)
