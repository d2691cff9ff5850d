"""The step in words: where it goes, what limits it, and what the top rows could win."""

from kperf.present.columns import count, duration
from kperf.present.document import Block, Heading, Table
from kperf.present.kernels import known, legend, place, share_column, varying
from kperf.queries import step, top
from kperf.queries.frames import Record, records
from kperf.roofline.floors import RECOVERABLE

_HOST_BOUND, _MUCH_IDLE = 0.5, 0.25  # shares of the step
_APART = {
    "partial_floor": "With a memory floor only, so the gain may be overstated:",
    "no_floor": "Without a floor, by own time:",
}


def parts(line: Record, has_plan: bool) -> dict[str, float]:
    """The parts of a row of `step.split` that are not zero."""
    titles = {
        "plan_us": "plan",
        "outside_us": "outside the plan" if has_plan else "kernels and copies",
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


def focus_blocks(focus: top.Focus, rows: int, target_sol_pct: float) -> list[Block]:
    table, line = focus.rows, focus.line
    title = place(focus.run, focus.regime or ("outside any regime" if line else ""), table["hardware"].iloc[0])
    title += "".join(f" · plan {plan}" for plan in table["plan"].dropna().unique())
    blocks: list[Block] = [Heading(title)]
    if line:
        split = parts(line, table["plan"].notna().any())
        shares = ", ".join(f"{name} {duration(us)} ({100 * us / line['step_us']:.0f} %)" for name, us in split.items())
        blocks += filter(None, (headline(line), limit(line), ranks(line), f"It goes to: {shares}."))
        waits = step.longest_waits(table)
        if len(waits) and idle_share(line) >= 0.05:
            blocks.append(
                f"The most idle time comes before: {', '.join(f'{k} ({duration(v)})' for k, v in waits.items())}."
            )
    names = [
        "id",
        *varying(table, "process", "device", "section"),
        "phase",
        "label",
        "shape",
        "impl",
        *known(table, "calls"),
    ]
    gain = known(table, "recoverable_step_us", "recoverable_us")[:1] + known(table, "recoverable_pct")
    floors = ["time_us", "floor_us", "sol_pct", "bound", *gain, *known(table, "traffic_ratio"), "flags", "remedy"]
    best = focus.worthwhile().head(rows)
    if len(best):
        blocks += [Heading("Most to recover:", 3), Table.of(records(best), ["rank", *names, *floors])]
        chosen = "this row" if len(best) == 1 else f"these {len(best)} rows"
        blocks += filter(None, [outlook(top.what_if(best, line, target_sol_pct), line, chosen)])
        if best["remedy"].notna().any():
            blocks.append("Rows marked `fuse` are mostly launches: fusing, not tuning, is the remedy.")
    for group, heading in _APART.items():
        if len(apart := focus.group(group)):
            copies = ["rate_gbs"] * int((apart["kind"].head(rows) == "memcpy").any())
            spent = [
                "time_us",
                *known(apart, "own_step_us", "total_own_us")[:1],
                *share_column(apart),
                *copies,
                "remedy",
            ]
            columns = names + (floors if group == "partial_floor" else spent)
            blocks += [Heading(heading, 3), Table.of(records(apart.head(rows)), columns)]
            blocks += [f"… and {count(len(apart) - rows, 'smaller row')}."] * (len(apart) > rows)
    return [*blocks, *legend(table)]


def top_blocks(focuses: list[top.Focus], total: int, rows: int, target_sol_pct: float) -> list[Block]:
    blocks = [block for focus in focuses for block in focus_blocks(focus, rows, target_sol_pct)]
    if total > len(focuses):
        blocks.append(f"{count(total - len(focuses), 'more regime')} not shown; choose with --run and --regime.")
    return blocks + [RECOVERABLE] * any(len(focus.worthwhile()) for focus in focuses)
