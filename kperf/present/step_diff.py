"""Describes a comparison of whole steps: the change, where the time moved, and the findings that disappeared."""

from kperf.compare.step_diff import StepDiff
from kperf.present.document import Block, Heading, Table
from kperf.queries.frames import Record, records
from kperf.wording import duration, estimate, place

COLUMNS = ["part", "base_us", "new_us", "moved_us"]
_NOTABLE_SLOWDOWN = 1.05  # traced over untraced step time
_TWO_PROGRAMS = "The two sides have little work in common, so they seem to be different programs."


def is_slowed(diff: StepDiff) -> bool:
    """Returns whether the profiler's overhead on either side is large enough to mention."""
    pairs = zip(diff.step_us, diff.untraced_us, strict=True)
    return any(traced_us > _NOTABLE_SLOWDOWN * untraced_us for traced_us, untraced_us in pairs)


def measured_gain_us(diff: StepDiff) -> float:
    before, after = diff.untraced_us if is_slowed(diff) else diff.step_us
    return before - after


def change(diff: StepDiff) -> str:
    """Returns the relative change. If it may be noise, no number is given, since it would be read as a result."""
    before, after = diff.step_us
    return "(this may be noise)" if diff.is_noise else f"({100 * (after / before - 1):+.1f} %)"


def untraced(diff: StepDiff) -> list[str]:
    if not is_slowed(diff) or diff.is_noise:
        return []
    before, after = map(estimate, diff.untraced_us)
    return [f"With no profiler, it went from about {before} to {after}."]


def step(diff: StepDiff) -> str:
    before, after = map(duration, diff.step_us)
    return " ".join([f"The step went from {before} to {after} {change(diff)}.", *untraced(diff)])


def signed(moved_us: float) -> str:
    return ("+" if moved_us > 0 else "−") + duration(abs(moved_us))


def has_gain(diff: StepDiff) -> bool:
    return diff.predicted is not None and measured_gain_us(diff) > 0 and not diff.is_noise


def gone(diff: StepDiff) -> list[str]:
    """Returns sentences on the findings that the new side no longer has, with their predicted and measured gain."""
    if not diff.predicted or not has_gain(diff):
        return [] if diff.is_one_program else [_TWO_PROGRAMS]
    measured = "measured with the profiler's cost taken out" if is_slowed(diff) else "measured"
    gain = (
        f"was predicted at {estimate(diff.predicted.gain_us)} ({estimate(diff.predicted.gain_low_us)} to "
        f"{estimate(diff.predicted.gain_high_us)}), and is {measured} at {estimate(measured_gain_us(diff))}."
    )
    listed = [f"Gone: {finding.title} ({finding.kind})." for finding in diff.gone]
    return [f"{listed[0]} Its gain {gain}"] if len(listed) == 1 else [*listed, f"Their combined gain {gain}"]


def summary(diff: StepDiff) -> list[str]:
    moved = [
        f"{row['part']} {signed(row['moved_us'])}"
        for row in records(diff.parts)
        if abs(row["moved_us"]) >= max(diff.step_us) / 100
    ]
    where = [f"The time moved in: {', '.join(moved)}."] if moved and not diff.is_noise else []
    return [f"{place(diff.program, diff.regime)}: {step(diff)}", *where, *gone(diff)]


def rows(diff: StepDiff) -> list[Record]:
    before, after = diff.step_us
    return [*records(diff.parts), {"part": "step", "base_us": before, "new_us": after, "moved_us": after - before}]


def title(diff: StepDiff) -> str:
    return f"{place(diff.program, diff.regime)}: where the time moved"


def blocks(diff: StepDiff) -> list[Block]:
    heading = Heading(title(diff), 3)
    return [heading, step(diff), *gone(diff), Table.of(rows(diff), COLUMNS)]
