"""A measurement's floor, worked out with its figures."""

from kperf.present import findings, launches
from kperf.present.document import Block, Code, Heading, Table, WithCode
from kperf.queries import inventory
from kperf.queries.frames import Record, records
from kperf.queries.provenance import Explanation
from kperf.roofline.floors import FLAGS, RECOVERABLE, peak_for
from kperf.roofline.hardware import Ceiling
from kperf.wording import estimate, micros, place


def _peak(found: Explanation, peak_class: str | None) -> Ceiling | None:
    kernel = next(iter(found.kernels["name"]), None)
    return peak_for(found.profile, peak_class, kernel) if found.profile else None


def working(found: Explanation) -> str:
    row, profile = found.row, found.profile
    lines = [row["formula"]] if row["formula"] else []
    if row["floor_us"] is None or profile is None:
        rate = (
            [f"rate = {row['bytes']:,} B / {row['time_us']:.3f} µs = {row['rate_gbs']:,.1f} GB/s"]
            if row["bytes"]
            else []
        )
        return "\n".join([*lines, *rate, f"floor = unknown: {row['floor_note']}"])
    counted = "counted" in row["flags"]
    flops = row["counted_flops"] if counted else row["flops"]
    peak_class = "fp32" if counted else row["peak_class"]
    over_link = row["roof"] == "link"
    bandwidth, peak = profile.ceilings[peak_class if over_link else "bandwidth"], _peak(found, peak_class)
    moving_us = row["floor_us"] if over_link else row["memory_floor_us"]
    moved = round(moving_us * bandwidth.value * 1e3)  # the counted, the modelled, or the latter with shared inputs
    if row["compute_floor_us"] is None:
        compute = f"unknown: {row['floor_note']}"
    elif (
        counted
        and row["compute_floor_us"]
        and not (flops and peak and row["compute_floor_us"] <= flops / peak.value / 0.99e6)
    ):
        compute = f"{row['compute_floor_us']:.3f} µs, for which its tensor cores are busy"
    elif row["compute_floor_us"] and peak:
        compute = f"{flops:,} FLOP / {peak.value:g} TFLOP/s ({peak_class}) = {row['compute_floor_us']:.3f} µs"
    elif counted and flops is None:
        compute = "less than its memory floor, since its SMs are mostly idle"
    else:
        compute = "0: it has no FLOPs" if not flops else "0: its peak class is mem"
    time_us = row["time_us"] + (row["uncounted_us"] or 0)
    latency = row["latency_floor_us"]
    least = f"max({row['floor_us']:.3f}, {latency:g})" if latency else f"{row['floor_us']:.3f}"
    own = time_us if row["own_us"] is None else row["own_us"]
    steps = {
        "link floor" if over_link else "memory floor": f"{moved:,} B / {bandwidth.value:g} GB/s = {moving_us:.3f} µs",
        "compute floor": compute,
        "latency floor": f"{latency:g} µs" if latency else "unknown: the profile has none",
        "floor": f"{row['floor_us']:.3f} µs (the {row['roof']} roof); bound: {row['bound'] or 'unknown'}",
        "SOL": f"100 × {row['floor_us']:.3f} / {time_us:.3f} = {row['sol_pct']:.2f} %",
        "recoverable": "unknown: its time includes waiting for other ranks, which `kperf collectives` takes out",
    }
    if (gain_us := row["recoverable_us"]) is not None:
        steps["recoverable"] = f"max(0, min({time_us:.3f} − {least}, own {own:.3f})) = {gain_us:.3f} µs per call"
    if "estimated" in row["flags"].split(","):
        steps["estimate"] = row["floor_note"]
    if row["recoverable_step_us"] is not None:
        product = f"{row['recoverable_total_us']:.3f} µs in all its {row['calls']:,} calls / {row['steps']:,} steps"
        steps["per step"] = f"{product} = {row['recoverable_step_us']:.2f} µs"
    if row["recoverable_pct"] is not None:
        steps["of the regime"] = f"{row['recoverable_pct']:.2f} % of its GPU time"
    if row["traffic_ratio"] is not None:
        steps["counted traffic"] = f"{row['counted_bytes']:,} B, {row['traffic_ratio']:.2f} × the model"
    if stated := [f"{row[key]:g} {unit}" for key, unit in (("stated_floor_us", "µs"), ("stated_pct", "%")) if row[key]]:
        steps["stated"] = ", ".join(stated)
    return "\n".join([*lines, *([""] if lines else []), *(f"{name:<15} = {text}" for name, text in steps.items())])


def why(found: Explanation) -> dict[str, list[str]]:
    """Its launch, its traffic and its cause, as far as they are known."""
    parts = {"Launch": launches.launch(found.record), "Traffic": launches.traffic(found.record), "Cause": _cause(found)}
    return {title: sentences for title, sentences in parts.items() if sentences}


def _cause(found: Explanation) -> list[str]:
    finding = found.finding
    if finding and not found.cause:  # only the replay shows it, as with the launches that a fusion removes
        gain = f"It is finding {finding.position}, and saves {findings.gain(finding, bool(found.record.steps))}."
        return [WithCode(f"{finding.title}."), WithCode(finding.evidence), WithCode(f"Change: {finding.change}"), gain]
    if not found.cause:
        if found.is_near_floor:
            return ["It is near its floor, so tuning it would save little."]
        is_hidden = "overlapped" in found.record.flags
        return ["Most of its time overlaps other kernels, so tuning it would save little."] if is_hidden else []
    text, saved_us = found.cause
    gain = f"Gain: about {estimate(saved_us)} of GPU time per call."
    if finding:
        gain += f" It is finding {finding.position}, and saves {findings.gain(finding, bool(found.record.steps))}."
    return [WithCode(f"{text.title}."), WithCode(text.evidence), WithCode(f"Change: {text.change}"), gain]


def columns(found: Explanation) -> Record:
    """Returns the whole explanation as one row."""
    sections = why(found)
    texts = {title.lower(): " ".join(sections.get(title, ())) for title in ("Launch", "Traffic", "Cause")}
    return found.row | {"working": working(found)} | texts


def timing(row: Record) -> str:
    text = f"Time: {micros(row['time_us'])} µs" + (f" over {row['calls']:,} calls" if row["calls"] else "")
    if row["p10_us"] and row["p90_us"]:
        text += f" (p10 {micros(row['p10_us'])}, p90 {micros(row['p90_us'])})"
    if row["own_us"] is not None:
        text += f"; own time {micros(row['own_us'])} µs"
    return text + (". Timed by ncu, alone and with flushed caches." if row["timing"] == "ncu" else ".")


def flag_meanings(row: Record) -> list[str]:
    return [f"{flag}: {FLAGS[flag]}" for flag in row["flags"].split(",") if flag]


def source(row: Record) -> list[str]:
    where = f"lines {row['line_start']}–{row['line_end']}" if row["line_start"] else row["source_rows"]
    where = f"its median call is {where}" if row["timing"] in ("trace", "ncu") and not row["line_start"] else where
    lines = [f"{row['source_file']}: {where}", f"File SHA-256 {row['source_sha256']}; record hash {row['record_hash']}"]
    return lines if row["is_current"] else [*lines, "This is an earlier version of the run."]


def numbered_text(row: Record) -> str:
    lines = row["raw_text"].removesuffix("\n").split("\n")
    return (
        "\n".join(f"{n:>5}  {line}" for n, line in enumerate(lines, row["line_start"]))
        if row["line_start"]
        else lines[0]
    )


def used_ceilings(found: Explanation) -> list[Record]:
    if not found.profile:
        return []
    peak = _peak(found, found.row["peak_class"])
    rows = records(inventory.ceilings([found.profile]))
    return [
        row
        for row in rows
        if row["ceiling"] in ("bandwidth", "latency") or found.profile.ceilings[row["ceiling"]] is peak
    ]


def blocks(found: Explanation) -> list[Block]:
    row = found.row
    result: list[Block] = [Heading(f"{row['label']} {row['shape']}".strip())]
    result += [place(row["run"], " / ".join(filter(None, (row["regime"], row["phase"]))), row["hardware"]), timing(row)]
    result += [Heading("Floor", 3), Code(working(found)), *flag_meanings(row)]
    if row["floor_us"] is not None:
        result.append(RECOVERABLE)
    for title, sentences in why(found).items():
        result += [Heading(title, 3), *sentences]
    if ceilings := used_ceilings(found):
        result += [
            Heading("Ceilings", 3),
            Table.of(ceilings, ["hardware", "ceiling", "value", "unit", "origin", "note"]),
        ]
    if len(found.kernels):
        result += [Heading("Kernels", 3), Table.of(records(found.kernels), ["launches", "total_us", "name"])]
    result += [Heading("Source", 3), *source(row), *filter(None, [row["source_url"]])]
    return [*result, Code(numbered_text(row))] if row["line_start"] else result
