"""A measurement's floor, worked out with its figures."""

from kperf.present import findings, launches
from kperf.present.document import Block, Code, Heading, Table, WithCode
from kperf.queries import inventory
from kperf.queries.frames import Record, records
from kperf.queries.provenance import Explanation
from kperf.records.counters import SourceLine
from kperf.records.runs import Finding, GainBasis, Row
from kperf.redaction import redact
from kperf.roofline.accumulators import peak_for
from kperf.roofline.floors import (
    FLAGS,
    RECOVERABLE,
    cached_output_bytes,
    counted_compute_floors_us,
    counted_flops_by_class,
)
from kperf.roofline.hardware import Ceiling, Profile
from kperf.wording import estimate, micros, place


def _peak(explanation: Explanation, peak_class: str | None) -> Ceiling | None:
    kernel = next(iter(explanation.kernels["name"]), None)
    return peak_for(explanation.profile, peak_class, kernel) if explanation.profile else None


def working(explanation: Explanation) -> str:
    """Returns the op's formula, and then each step from its bytes and FLOPs to its recoverable time."""
    row = explanation.row
    lines = [row["formula"]] if row["formula"] else []
    if row["floor_us"] is None or explanation.profile is None:
        if row["bytes"]:
            lines.append(f"rate = {row['bytes']:,} B / {row['time_us']:.3f} µs = {row['rate_gbs']:,.1f} GB/s")
        return "\n".join([*lines, f"floor = unknown: {row['floor_note']}"])
    if lines:
        lines.append("")
    steps = _floor_steps(explanation, explanation.profile) | _expected_steps(explanation.record)
    steps |= _recoverable_steps(row) | _cross_checks(row)
    return "\n".join([*lines, *(f"{name:<15} = {text}" for name, text in steps.items())])


def _floor_steps(explanation: Explanation, profile: Profile) -> dict[str, str]:
    row = explanation.row
    if row["roof"] == "link":
        name, bandwidth, transfer_us = "link floor", profile.ceilings[row["peak_class"]], row["floor_us"]
    else:
        name, bandwidth, transfer_us = "memory floor", profile.ceilings["bandwidth"], row["memory_floor_us"]
    # The floor may rest on counted bytes, modelled bytes or shared inputs, so its bytes are worked back from it.
    moved_bytes = round(transfer_us * bandwidth.value * 1e3)
    latency_us = row["latency_floor_us"]
    ratio = f"100 × {row['floor_us']:.3f} / {_whole_time_us(row):.3f} = {explanation.record.peak_pct:.2f} %"
    shares = {"SOL": ratio}
    if row["sol_pct"] is None:
        shares = {"bandwidth used": ratio, "SOL": "unknown: it may need less than the traffic that was measured"}
    traffic = {}
    if cached_bytes := cached_output_bytes(explanation.record, profile):
        deduction = f"{moved_bytes + cached_bytes:,} B − {cached_bytes:,} B of output that may stay in L2"
        traffic = {"DRAM traffic": f"{deduction} = {moved_bytes:,} B"}
    return {
        **traffic,
        name: f"{moved_bytes:,} B / {bandwidth.value:g} GB/s = {transfer_us:.3f} µs",
        "compute floor": _compute_floor(explanation),
        "latency floor": f"{latency_us:g} µs" if latency_us else "unknown: the profile has none",
        "floor": f"{row['floor_us']:.3f} µs (the {row['roof']} roof); bound: {row['bound'] or 'unknown'}",
        **shares,
    }


def _expected_steps(row: Row) -> dict[str, str]:
    if row.expected_us is None:
        return {}
    compute = "unknown" if row.expected_compute_us is None else f"{row.expected_compute_us:.3f}"
    roofs = f"max(memory {row.expected_memory_us:.3f}, compute {compute})"
    share = f"{row.at_expected_work().sol_pct:.2f} % of its time"
    return {"expected": f"{roofs} = {row.expected_us:.3f} µs, or {share}, if {row.expected_note}"}


def _whole_time_us(row: Record) -> float:
    return float(row["time_us"] + (row["uncounted_us"] or 0))


def _compute_floor(explanation: Explanation) -> str:
    row = explanation.row
    floor_us = row["compute_floor_us"]
    if floor_us is None:
        return f"unknown: {row['floor_note']}"
    is_counted = "counted" in row["flags"]
    flops = row["counted_flops"] if is_counted else row["flops"]
    peak_class = row["peak_class"]
    if floor_us and is_counted and explanation.profile:
        floors_us = counted_compute_floors_us(explanation.record, explanation.profile)
        peak_class = max(floors_us, key=floors_us.__getitem__)
        flops_by_class = counted_flops_by_class(explanation.record)
        if peak_class not in flops_by_class:
            return f"{floor_us:.3f} µs, the busy time of its {peak_class}"
        flops = round(flops_by_class[peak_class])
    if floor_us and (peak := _peak(explanation, peak_class)):
        return f"{flops:,} FLOP / {peak.value:g} TFLOP/s ({peak_class}) = {floor_us:.3f} µs"
    if is_counted and flops is None:
        return "less than its memory floor, since its SMs are mostly idle"
    return "0: its peak class is mem" if flops else "0: it has no FLOPs"


def _recoverable_steps(row: Record) -> dict[str, str]:
    steps = {"recoverable": "unknown: its time includes waiting for other ranks, which `kperf collectives` takes out"}
    if row["expected_us"] is not None:
        steps["recoverable"] = "unknown: it beats its expected time, so it does less work, by an unknown amount"
    if row["recoverable_us"] is not None:
        time_us = _whole_time_us(row)
        own_us = time_us if row["own_us"] is None else row["own_us"]
        floor = f"{row['expected_us'] or row['floor_us']:.3f}"
        if row["latency_floor_us"]:
            floor = f"max({floor}, {row['latency_floor_us']:g})"
        formula = f"max(0, min({time_us:.3f} − {floor}, own {own_us:.3f}))"
        steps["recoverable"] = f"{formula} = {row['recoverable_us']:.3f} µs per call"
    if "estimated" in row["flags"].split(","):
        steps["estimate"] = row["floor_note"]
    if row["recoverable_step_us"] is not None:
        formula = f"{row['recoverable_total_us']:.3f} µs in all its {row['calls']:,} calls / {row['steps']:,} steps"
        steps["per step"] = f"{formula} = {row['recoverable_step_us']:.2f} µs"
    if row["recoverable_pct"] is not None:
        steps["of the regime"] = f"{row['recoverable_pct']:.2f} % of its GPU time"
    return steps


def _cross_checks(row: Record) -> dict[str, str]:
    steps = {}
    if row["traffic_ratio"] is not None:
        steps["counted traffic"] = f"{row['counted_bytes']:,} B, {row['traffic_ratio']:.2f} × the model"
    if stated := [f"{row[key]:g} {unit}" for key, unit in (("stated_floor_us", "µs"), ("stated_pct", "%")) if row[key]]:
        steps["stated"] = ", ".join(stated)
    return steps


def why(explanation: Explanation) -> dict[str, list[str]]:
    """Returns sentences on its launch, its traffic and its cause, as far as those are known."""
    row = explanation.record
    cause = [
        *_cause(explanation),
        *(_other_finding(finding, explanation.gain_basis) for finding in explanation.other_findings),
    ]
    parts = {"Launch": launches.launch(row), "Traffic": launches.traffic(row), "Cause": cause}
    return {title: sentences for title, sentences in parts.items() if sentences}


def _cause(explanation: Explanation) -> list[str]:
    finding = explanation.finding
    if finding and not explanation.cause:  # only the replay shows it, as with the launches that a fusion removes
        gain = _finding_gain(finding, explanation.gain_basis)
        return [WithCode(f"{finding.title}."), WithCode(finding.evidence), WithCode(f"Change: {finding.change}"), gain]
    if not explanation.cause:
        if explanation.is_near_floor:
            return ["It is near its floor, so tuning it would save little."]
        is_hidden = "overlapped" in explanation.record.flags
        return ["Most of its time overlaps other kernels, so tuning it would save little."] if is_hidden else []
    text = explanation.cause.text
    gain = f"Gain: about {estimate(explanation.cause.saved_us)} of GPU time per call."
    if finding:
        gain += f" {_finding_gain(finding, explanation.gain_basis)}"
    return [WithCode(f"{text.title}."), WithCode(text.evidence), WithCode(f"Change: {text.change}"), gain]


def _finding_gain(finding: Finding, basis: GainBasis) -> str:
    return f"It is finding {finding.position}, and saves {findings.gain(finding, basis)}."


def _other_finding(finding: Finding, basis: GainBasis) -> str:
    return WithCode(f"Also: {finding.title}. {_finding_gain(finding, basis)}")


def line_at_fault(explanation: Explanation) -> str | None:
    """Returns `file:line`, and below it the line's text if the profiler had the file."""
    if not explanation.cause or not (line := explanation.cause.line):
        return None
    return f"{redact(line.site)}\n{numbered_line(line)}" if line.text else redact(line.site)


def numbered_line(line: SourceLine) -> str:
    return redact(f"{line.line:>5}  {line.text}")


def columns(explanation: Explanation) -> Record:
    """Returns the whole explanation as one row."""
    sections = why(explanation)
    texts = {title.lower(): " ".join(sections.get(title, ())) for title in ("Launch", "Traffic", "Cause")}
    return explanation.row | {"working": working(explanation), "line_at_fault": line_at_fault(explanation)} | texts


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


def used_ceilings(explanation: Explanation) -> list[Record]:
    if not explanation.profile:
        return []
    peaks = [_peak(explanation, explanation.row["peak_class"])]
    if "counted" in explanation.row["flags"]:
        peaks = [
            _peak(explanation, name) for name, flops in counted_flops_by_class(explanation.record).items() if flops
        ]
    rows = records(inventory.ceilings([explanation.profile]))
    return [
        row
        for row in rows
        if row["ceiling"] in ("bandwidth", "latency")
        or any(explanation.profile.ceilings[row["ceiling"]] is peak for peak in peaks)
    ]


def blocks(explanation: Explanation) -> list[Block]:
    row = explanation.row
    result: list[Block] = [Heading(f"{row['label']} {row['shape']}".strip())]
    result += [place(row["run"], " / ".join(filter(None, (row["regime"], row["phase"]))), row["hardware"]), timing(row)]
    result += [Heading("Floor", 3), Code(working(explanation)), *flag_meanings(row)]
    if row["floor_us"] is not None:
        result.append(RECOVERABLE)
    for title, sentences in why(explanation).items():
        result += [Heading(title, 3), *sentences]
    if line := line_at_fault(explanation):
        result += [Heading("Line at fault", 3), Code(line)]
    if ceilings := used_ceilings(explanation):
        result += [
            Heading("Ceilings", 3),
            Table.of(ceilings, ["hardware", "ceiling", "value", "unit", "origin", "note"]),
        ]
    if len(explanation.kernels):
        result += [Heading("Kernels", 3), Table.of(records(explanation.kernels), ["launches", "total_us", "name"])]
    result += [Heading("Source", 3), *source(row), *filter(None, [row["source_url"]])]
    return [*result, Code(numbered_text(row))] if row["line_start"] else result
