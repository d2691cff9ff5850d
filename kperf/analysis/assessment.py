"""kperf's whole answer about one regime. Every command and page that gives a verdict renders this record."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Any, NamedTuple

from kperf.advice import floor_coverage, row_gains
from kperf.advice.advisor import LARGE_PCT, MIN_GAIN_PCT
from kperf.analysis.findings import is_advised, timed_excess_us
from kperf.records import LLAMA_BENCH, TRACE_FORMATS, names
from kperf.records.runs import Finding, Regime, Row
from kperf.records.steps import ENGINES, LLAMA_CPP, PYTORCH_STACKS, WARM_UP, Breakdown, Step, Timeline

REGIMES_SHOWN = 8

# Shares of the step.
_LARGE = 0.2
_NOTABLE = 0.05
_EXPLAINS_IDLE = 0.25  # a finding that saves this share of the idle time accounts for it
_MOST = 0.5
_MIN_STEPS = 3  # with fewer, a CUDA graph that is built in them may be built only once
_NOTABLY_MORE = 1.05  # from this ratio to the sum of the floors on, the sum of the expected times is named as well
_PROFILER_SLOWDOWN = 1.05  # from this ratio on, the step with no profiler is named as well


class Verdict(StrEnum):
    FINDINGS = "findings"  # there is something to change
    NEAR_LIMIT = "near_limit"  # it is proven that little is left
    CANNOT_JUDGE = "cannot_judge"


class Reason(Enum):
    """Why kperf cannot call a regime near its limit."""

    OTHER_RANK = auto()  # another rank of its job has the findings
    OUTDATED = auto()  # an older kperf stored too little
    NO_FLOOR = auto()
    SLOW_ROWS = auto()  # they are far below their kind, for no known cause
    LOOSE_FLOORS = auto()  # rows are far from their floors, but their work may be more than the least
    WHOLE_MODEL = auto()  # its rows are whole forward passes, which hide their kernels and their idle time
    NO_STEPS = auto()
    NO_SAMPLES = auto()
    COLD = auto()  # its only step is the one in which the kernels are loaded
    IDLE = auto()
    COMMUNICATION = auto()
    OWN_TRAFFIC = auto()  # the floors rest on the traffic that the kernels had
    LEFT_OUT = auto()  # much of the capture is outliers
    TIMED_STEP = auto()  # the trace does not match the step that was timed before it; negative if it is slower
    UNLISTED = auto()  # records list only some of the kernels
    WEAK_FLOORS = auto()  # most kernels are too short for their floors to mean much


class Gap(NamedTuple):
    """Something that the findings leave open."""

    reason: Reason
    time_us: float = 0  # per step, or in all where there are no steps
    rows: Sequence[Row] = ()


class Bottleneck(NamedTuple):
    """What holds the step back, other than its kernels."""

    cause: str  # host, unexplained or communication
    time_us: float
    share: float
    has_finding: bool = False

    @property
    def is_main(self) -> bool:
        return self.share >= _MOST


class Stage(NamedTuple):
    """One finding, applied after those above it."""

    finding: Finding
    before_us: float
    after_us: float


class Outside(NamedTuple):
    """The GPU's work outside every regime, which is start-up, warm-up or a benchmark's harness. It is not ranked."""

    upload_bytes: int
    upload_us: float
    other_copies_us: float  # with the memsets
    kernels_us: float


class Distance(NamedTuple):
    """How far the step is from the sum of its floors."""

    floors_us: float
    ratio: float
    is_of_busy_time: bool  # the step is so idle that only the GPU's busy time is compared
    mfu_pct: float | None
    expected_us: float | None  # the sum with each row's expected work, if some floors are loose


@dataclass(frozen=True)
class Assessment:
    """Times are means per steady step. Where there are no steps, they are totals."""

    regime: Regime
    verdict: Verdict
    step_us: float | None  # None for records and counters, which have no wall time
    untraced_step_us: float | None  # with the time between steps and no profiler, where that clearly differs
    breakdown: Breakdown | None
    excluded: Sequence[Step]  # the outliers, or the step with a stall
    outside: Outside | None  # where it is notable beside the regime
    judged_pct: float  # of the GPU's time has a whole floor that rests on its op
    distance: Distance | None
    bottlenecks: Sequence[Bottleneck]  # the largest first
    findings: Sequence[Finding]  # in the order in which to apply them
    stages: Sequence[Stage]
    has_large_gain: bool
    gaps: Sequence[Gap]  # those that could hide more than the findings save
    minor_gaps: Sequence[Gap]
    underfilled: Sequence[Row]  # large kernels with too few blocks, that have no finding of their own
    needs_more_steps: bool
    needs_stacks: bool  # with Python stacks, the findings would name their lines

    def alternatives(self, finding: Finding) -> list[Finding]:
        return [other for other in self.findings if other.pointless_after == finding.position]

    @property
    def main_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if not finding.pointless_after]

    @property
    def mostly_without_floor(self) -> Gap | None:
        """The rows without a whole floor, if they are most of the GPU's time."""
        gap = next((gap for gap in (*self.gaps, *self.minor_gaps) if gap.reason is Reason.NO_FLOOR), None)
        return gap if gap and gap.time_us >= floor_coverage.own_us(self.regime, self.regime.rows) / 2 else None


class Advice(NamedTuple):
    """The answer of `kperf advise`, for files or for stored runs."""

    assessments: list[Assessment]  # of the regimes that are shown
    findings: list[Mapping[str, Any]]  # of all selected regimes, as rows of the view `findings`
    not_shown: int  # further runs or regimes
    notes: Sequence[str] = ()

    @property
    def verdict(self) -> Verdict:
        """All is near its limit only if every regime was shown and is."""
        verdicts = {assessment.verdict for assessment in self.assessments}
        if Verdict.FINDINGS in verdicts:
            return Verdict.FINDINGS
        return Verdict.NEAR_LIMIT if verdicts == {Verdict.NEAR_LIMIT} and not self.not_shown else Verdict.CANNOT_JUDGE


def in_listing_order(findings: Iterable[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """Sorts rows of `findings`: the newest run first, its regimes by their largest gain, and each in its order."""
    by_regime = defaultdict(list)
    for finding in findings:
        by_regime[finding["run_id"], finding["process"], finding["device"], finding["regime"]].append(finding)
    regimes = sorted(by_regime.values(), key=lambda rows: (-rows[0]["run_id"], -max(row["gain_us"] for row in rows)))
    return [finding for rows in regimes for finding in sorted(rows, key=lambda row: row["position"])]


def assess(regime: Regime) -> Assessment:
    line = regime.timeline
    largest_gain_us = max((finding.gain_us for finding in regime.findings), default=0)
    has_large_gain = _has_large_gain(regime.findings)
    open_gaps = _gaps(regime, has_large_gain)
    of_floors = [gap for gap in open_gaps if gap.reason in (Reason.NO_FLOOR, Reason.LOOSE_FLOORS)]
    minor_gaps = [gap for gap in of_floors if has_large_gain and gap.time_us <= largest_gain_us]
    gaps = [gap for gap in open_gaps if gap not in minor_gaps]
    is_trace = line is not None and regime.run.format in TRACE_FORMATS
    differs = line is not None and _differs_without_profiler(line)
    return Assessment(
        regime=regime,
        verdict=_verdict(regime, has_large_gain, gaps),
        step_us=line.steady_us if line else None,
        untraced_step_us=line.real_step_us if line and differs else None,
        breakdown=line.breakdown() if line else None,
        excluded=line.left_out if line else (),
        outside=outside(regime, _NOTABLE),
        judged_pct=100 * floor_coverage.judged_share(regime),
        distance=_distance(regime, line) if line and line.steps else None,
        bottlenecks=_bottlenecks(line, largest_gain_us) if line else (),
        findings=regime.findings,
        stages=_stages(regime),
        has_large_gain=has_large_gain,
        gaps=gaps,
        minor_gaps=minor_gaps,
        underfilled=_underfilled(regime),
        needs_more_steps=bool(line and is_trace and _may_be_start_up(line)),
        needs_stacks=bool(line and regime.findings and _lacks_stacks(regime, line)),
    )


def _differs_without_profiler(line: Timeline) -> bool:
    shorter_us, longer_us = sorted((line.loop_us, line.real_step_us))
    return longer_us > _PROFILER_SLOWDOWN * shorter_us


def outside(regime: Regime, min_share: float = 0) -> Outside | None:
    """Returns the work outside the regimes of this one's lane, if it takes at least a share of this one's time."""
    in_lane = (other for other in regime.run.regimes if other.lane == regime.lane and other is not regime)
    rows = [row for other in in_lane if other.is_outside for row in other.rows]
    if not rows or sum(row.weight_us for row in rows) < min_share * regime.busy_us:
        return None
    uploads = [row for row in rows if row.label == names.UPLOAD]
    upload_us = sum(row.weight_us for row in uploads)
    copies_us = sum(row.weight_us for row in rows if row.kind in ("memcpy", "memset"))
    return Outside(
        upload_bytes=sum(row.weight * row.number("bytes") for row in uploads),
        upload_us=upload_us,
        other_copies_us=copies_us - upload_us,
        kernels_us=sum(row.weight_us for row in rows) - copies_us,
    )


def _has_large_gain(findings: Sequence[Finding]) -> bool:
    """Several small gains count together. A gain of unknown share may be large."""
    if any(finding.gain_pct is None or finding.hidden_gain_us for finding in findings):
        return True
    total_pct = sum(
        (finding.gain_pct or 0) * finding.gain_left_us / finding.gain_us
        for finding in findings
        if finding.gain_us and not finding.pointless_after
    )
    return total_pct >= LARGE_PCT or any((finding.gain_pct or 0) >= LARGE_PCT for finding in findings)


def _verdict(regime: Regime, has_large_gain: bool, gaps: Sequence[Gap]) -> Verdict:
    if has_large_gain:
        return Verdict.FINDINGS
    if not gaps:
        return Verdict.NEAR_LIMIT
    # Small findings are the answer where the only doubt is what the file does not hold.
    is_only_incomplete = all(gap.reason in (Reason.NO_STEPS, Reason.UNLISTED) for gap in gaps)
    return Verdict.FINDINGS if regime.findings and is_only_incomplete else Verdict.CANNOT_JUDGE


def _gaps(regime: Regime, has_large_gain: bool) -> list[Gap]:
    """Returns every reason that the regime is not proven to be near its limit.

    Beside a large gain only the rows that no finding could be about and a mismatch with the timed step are listed. The
    change moves the rest.
    """
    if not is_advised(regime):
        return [Gap(Reason.OTHER_RANK)]
    gaps = [Gap(Reason.OUTDATED)] if regime.run.has_stale_advice and not regime.findings else []
    if rows := floor_coverage.unjudged(regime):
        gaps.append(Gap(Reason.NO_FLOOR, floor_coverage.own_us(regime, rows), rows))
    if regime.run.format == LLAMA_BENCH:
        return [*gaps, Gap(Reason.WHOLE_MODEL)]
    if excess_us := timed_excess_us(regime):
        gaps.append(Gap(Reason.TIMED_STEP, excess_us))
    if has_large_gain:
        return gaps + _loose_floors(regime, [row for row in regime.rows if row.beats_expected_time])
    slow_groups = floor_coverage.slow_rows(regime.rows, regime.step_us * (regime.steps or 1))
    gaps += [Gap(Reason.SLOW_ROWS, floor_coverage.own_us(regime, rows), rows) for rows in slow_groups]
    slow_positions = {row.position for rows in slow_groups for row in rows}
    gaps += _loose_floors(regime, [row for row in regime.rows if row.position not in slow_positions])
    if line := regime.timeline:
        gaps += _gaps_in_time(regime, line, max(excess_us, 0))
    elif regime.total_busy_us and regime.traced_total_us:
        unlisted_us = regime.total_busy_us - sum(row.added_us for row in regime.rows)
        gaps += [Gap(Reason.UNLISTED, unlisted_us)] if unlisted_us > _NOTABLE * regime.total_busy_us else []
    if not gaps and floor_coverage.rests_on_traffic(regime):
        gaps.append(Gap(Reason.OWN_TRAFFIC))
    if not gaps and not (floor_coverage.floors_us(regime) and floor_coverage.is_judged(regime)):
        gaps.append(Gap(Reason.WEAK_FLOORS))
    return gaps


def _loose_floors(regime: Regime, candidates: list[Row]) -> list[Gap]:
    rows = floor_coverage.unproven(candidates, regime.step_us * (regime.steps or 1))
    return [Gap(Reason.LOOSE_FLOORS, floor_coverage.own_us(regime, rows), rows)] if rows else []


def _gaps_in_time(regime: Regime, line: Timeline, unexplained_us: float) -> list[Gap]:
    if line.ignored_idle:
        return [Gap(Reason.COLD)] if line.ignored_idle == WARM_UP else []
    if not line.steps:
        return [Gap(Reason.NO_STEPS)]
    gaps = [] if line.samples else [Gap(Reason.NO_SAMPLES)]
    idle_us = line.real_step_us - line.steady_busy_us - unexplained_us
    comm_us = line.breakdown().comm_us
    # An engine's idle time gets a finding only if an option removes it, so the lack of one proves less.
    max_idle_share = _NOTABLE if line.stack in (*ENGINES, LLAMA_CPP) else _LARGE
    if idle_us > max_idle_share * line.real_step_us:
        gaps.append(Gap(Reason.IDLE, idle_us))
    elif comm_us > _LARGE * line.steady_us:
        gaps.append(Gap(Reason.COMMUNICATION, comm_us))
    captured_us = regime.wall_us + sum(step.between_us or 0 for step in line.left_out)
    left_out_us = captured_us / line.steps - line.steady_us
    if left_out_us >= _NOTABLE * line.loop_us:
        gaps.append(Gap(Reason.LEFT_OUT, left_out_us))
    return gaps


def _distance(regime: Regime, line: Timeline) -> Distance | None:
    floors_us = floor_coverage.floors_us(regime)
    if not floors_us or floor_coverage.rests_on_traffic(regime):
        return None
    floors_us = max(floors_us, line.model_floor_us or 0)  # overlapping kernels count with only a part of theirs
    expected_us = floor_coverage.expected_us(regime)
    if expected_us and expected_us < _NOTABLY_MORE * floors_us:
        expected_us = None
    is_stalled = line.wait_us("unexplained") > _MOST * line.steady_us
    if is_stalled or line.steady_busy_us < _NOTABLE * line.real_step_us:
        return Distance(
            floors_us, line.steady_busy_us / floors_us, is_of_busy_time=True, mfu_pct=None, expected_us=None
        )
    mfu_pct = None if line.model_roof == "memory" else floor_coverage.mfu_pct(regime, line.real_step_us)
    return Distance(
        floors_us, line.real_step_us / floors_us, is_of_busy_time=False, mfu_pct=mfu_pct, expected_us=expected_us
    )


def _bottlenecks(line: Timeline, largest_gain_us: float) -> list[Bottleneck]:
    parts = line.breakdown()
    idle_us = line.real_step_us - line.steady_busy_us
    is_idle_explained = largest_gain_us > 0 and largest_gain_us >= _EXPLAINS_IDLE * idle_us
    candidates = (
        ("host", parts.host_us, _NOTABLE),
        ("unexplained", parts.unexplained_us, _NOTABLE),
        ("communication", parts.comm_us, _LARGE),
    )
    bottlenecks = [
        Bottleneck(cause, time_us, min(time_us / line.steady_us, 1), has_finding=cause == "host" and is_idle_explained)
        for cause, time_us, least_share in candidates
        if time_us >= least_share * line.steady_us
    ]
    return sorted(bottlenecks, key=lambda bottleneck: -bottleneck.time_us)


def _stages(regime: Regime) -> list[Stage]:
    return [
        Stage(finding, finding.best_step_us + finding.gain_left_us, finding.best_step_us)
        for finding in regime.findings
        if regime.steps and finding.best_step_us is not None
    ]


def _underfilled(regime: Regime) -> list[Row]:
    """Returns the large rows that have the cause `more-blocks` but no finding, as when the host hides them."""
    with_finding = {finding.row for finding in regime.findings}
    large = [row for row in regime.rows if row.weight_us >= MIN_GAIN_PCT / 100 * regime.busy_us and row.kernel_us]
    rows = [
        row for row in large if row.position not in with_finding and row_gains.cause_of(regime, row) == "more-blocks"
    ]
    return sorted(rows, key=lambda row: -row.weight_us)


def _may_be_start_up(line: Timeline) -> bool:
    if line.ignored_idle:
        return False
    if not line.steps:
        return True
    if line.steady_steps < _MIN_STEPS and any("GraphInstantiate" in wait.site for wait in line.steady_waits("host")):
        return True
    return line.steps == 1 and not line.left_out and line.idle_pct > 100 * _LARGE


def _lacks_stacks(regime: Regime, line: Timeline) -> bool:
    return regime.run.format == "kineto" and line.stack in PYTORCH_STACKS and not line.has_frames


def main_reason_for_no_floor(rows: Sequence[Row]) -> str:
    """Returns the note that covers the most of these rows' time."""
    time_ns: Counter[str] = Counter()
    for row in rows:
        time_ns[row.floor_note or ""] += round(1e3 * row.weight_us)
    return time_ns.most_common(1)[0][0]
