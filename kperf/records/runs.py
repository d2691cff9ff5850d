"""A run with all that was computed from it. An analysis gives these records, and so does the database's loader."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from statistics import median
from typing import Any, NamedTuple

from kperf.records import Floor, families, shapes
from kperf.records.counters import Counters, unpack
from kperf.records.steps import HARNESS, Lane, Timeline


def is_rival(impl: str | None, subject: str | None) -> bool:
    """In a benchmark, each implementation but the run's subject is a rival."""
    return bool(subject) and impl not in (None, subject)


class Row(NamedTuple):
    """A measurement with its work and its floor. The names are those of its columns in the database."""

    time_us: float
    label: str = ""
    shape: str = ""
    regime: str = ""
    phase: str = ""
    kind: str = "op"
    timing: str = "record"
    gpu: str | None = None
    model: str | None = None
    impl: str | None = None
    process: int | None = None
    device: int | None = None
    leftover: bool = False
    correct: bool | None = None
    calls: int | None = None
    launches: int | None = None
    steps: int | None = None
    own_us: float | None = None
    total_us: float | None = None
    total_own_us: float | None = None
    regime_own_us: float | None = None
    traced_share_pct: float | None = None
    comm_us: float | None = None
    uncounted_us: float | None = None
    op: str | None = None
    bytes: int | None = None
    shared_bytes: int | None = None
    written_bytes: int | None = None
    flops: int | None = None
    peak_class: str | None = None
    no_floor: str | None = None
    assumption: str | None = None
    expected_bytes: int | None = None
    expected_flops: int | None = None
    expected_if: str | None = None
    counted_bytes: int | None = None
    counted_flops: int | None = None
    stated_floor_us: float | None = None
    stated_pct: float | None = None
    kernel_us: float | None = None
    kernel_share: float | None = None
    blocks: int | None = None
    threads: int | None = None
    registers: int | None = None
    smem_bytes: int | None = None
    sms: int | None = None
    waves: float | None = None
    occupancy_pct: float | None = None
    occupancy_limit: str | None = None
    counters: str | None = None
    position: int = 0  # in its run
    id: int | None = None  # once it is stored
    kernel: str | None = None  # the full name of its first kernel
    # The rest depends on a hardware profile. After `hardware`, the fields are those of `Floor`.
    hardware: str | None = None
    memory_floor_us: float | None = None
    compute_floor_us: float | None = None
    latency_floor_us: float | None = None
    floor_us: float | None = None
    sol_pct: float | None = None
    roof: str | None = None
    bound: str | None = None
    recoverable_us: float | None = None
    recoverable_total_us: float | None = None
    recoverable_pct: float | None = None
    recoverable_step_us: float | None = None
    flags: str = ""
    floor_note: str | None = None
    expected_memory_us: float | None = None
    expected_compute_us: float | None = None
    expected_us: float | None = None
    expected_note: str | None = None

    def with_floor(self, hardware: str | None, floor: Floor) -> "Row":
        return Row._make((*self[: -len(floor) - 1], hardware, *floor))

    def at_expected_work(self) -> "Row":
        """Returns the row as the advice judges it: with its expected work and time in place of the least."""
        if self.expected_us is None:
            return self
        return self._replace(
            bytes=self.expected_bytes or self.bytes,
            flops=self.expected_flops or self.flops,
            memory_floor_us=self.expected_memory_us,
            compute_floor_us=self.expected_compute_us,
            floor_us=self.expected_us,
            sol_pct=100 * self.expected_us / (self.time_us + (self.uncounted_us or 0)),
            roof="memory" if self.expected_us == self.expected_memory_us else "compute",
        )

    @property
    def has_loose_floor(self) -> bool:
        return "loose_floor" in self.flags

    @property
    def beats_expected_time(self) -> bool:
        return self.has_loose_floor and self.recoverable_us is None

    def number(self, key: str, default: int = 0) -> int:
        value = shapes.parse(self.shape).get(key, "")
        return int(value) if value.isdigit() else default

    @property
    def counted(self) -> Counters:
        return unpack(self.counters)

    @property
    def peak_pct(self) -> float | None:
        """Its SOL, or else the share of the peak bandwidth that its measured traffic takes, needed or not."""
        if self.sol_pct is not None or self.floor_us is None:
            return self.sol_pct
        return 100 * self.floor_us / self.time_us

    @property
    def family(self) -> str:
        return families.of(self.kind, self.label, self.op, self.phase, filter(None, [self.kernel]))

    @property
    def weight(self) -> int:
        """How often it counts. A benchmark's number of samples is no weight."""
        return 1 if self.timing == "benchmark" else self.calls or 1

    @property
    def weight_us(self) -> float:
        """What all its calls add to the GPU's busy time."""
        return self.weight * self.time_us if self.total_own_us is None else self.total_own_us

    @property
    def added_us(self) -> float:
        """The most that removing all its calls could save. A record may state its own time only per call."""
        if self.total_own_us is None and self.own_us is not None:
            return self.weight * min(self.own_us, self.time_us)
        return self.weight_us


class Finding(NamedTuple):
    """One change that a person can make. Two are the same if `remedy` and `target` are."""

    process: int | None
    device: int | None
    regime: str
    position: int  # among those of its regime, from 1
    kind: str
    title: str
    change: str
    evidence: str
    site: str
    gain_us: float  # off the step with no profiler attached, if nothing else is changed
    gain_low_us: float
    gain_high_us: float
    caveat: str
    gain_pct: float | None  # of that step, or of the GPU's time where there is no step
    remedy: str | None  # None until a run of schema kperf_0002 is refreshed
    target: str | None  # JSON
    gain_left_us: float  # what it saves after the findings above it
    row: int | None  # the position of the measurement, where it concerns one
    best_order: int | None = None  # its place among the findings that are not alternatives, from 1
    best_step_us: float | None = None  # the step once it and those above it are applied
    pointless_after: int | None = None  # the position of the finding that it is an alternative to
    action: str | None = None  # the change in a few words; None until an older run is refreshed
    hidden_gain_us: float | None = None  # what it would save if the host kept up, where that is much more

    @property
    def place(self) -> tuple[int | None, int | None, str]:
        return self.process, self.device, self.regime


class GainBasis(Enum):
    """What a finding's gain is taken from."""

    STEP = auto()
    GPU_TIME = auto()  # of all the regime's calls
    OWN_CALLS = auto()  # the time of its own kernels, in a benchmark of several


class RankStep(NamedTuple):
    """One regime of one rank of a job. Times are per step, and the names are those of the view `ranks`."""

    run_id: int
    line: int  # the position of its timeline
    regime: str
    rank: int
    host: str | None
    compute_us: float
    exposed_comm_us: float
    wait_us: float | None  # None if none of its collectives was matched
    total_wait_us: float | None  # also the waiting that other work hides
    unmatched_us: float  # the part of exposed_comm_us that may be waiting
    matched: int
    last_arrivals: int
    sets_pace: bool = False
    is_straggler: bool = False


@dataclass(frozen=True)
class Run:
    id: int
    name: str
    format: str
    path: str
    rows: Sequence[Row] = ()  # by position
    timelines: Sequence[Timeline] = ()
    lanes: Sequence[Lane] = ()
    findings: Sequence[Finding] = ()
    job: str | None = None
    ranks: Sequence[RankStep] = ()  # all of its job's
    is_outdated: bool = False  # an older reader made its measurements
    has_stale_advice: bool = False  # older rules or words made its findings
    subject: str | None = None  # the implementation under test

    @property
    def communicates(self) -> bool:
        """Whether it has collectives, or calls itself one of several ranks."""
        return any(lane.collectives or (lane.world_size or 1) > 1 for lane in self.lanes)

    @property
    def sets_pace(self) -> bool:
        return any(rank.sets_pace and rank.run_id == self.id for rank in self.ranks)

    @cached_property
    def rows_at_expected_work(self) -> list[Row]:
        return [row.at_expected_work() for row in self.rows]

    @cached_property
    def regimes(self) -> list["Regime"]:
        """The regime with the most time comes first, and of its ranks the one that sets the pace, or the slowest.

        The subject's alternatives are in none, since they are not the user's to tune.
        """
        grouped: dict[tuple[Any, ...], list[Row]] = defaultdict(list)
        for row in self.rows:
            if not (row.leftover or is_rival(row.impl, self.subject)):
                grouped[row.process, row.device, row.regime, row.hardware, row.model].append(row)
        lines = {(line.process, line.device, line.regime): number for number, line in enumerate(self.timelines)}
        regimes = [Regime(self, rows, lines.get(place[:3])) for place, rows in grouped.items()]
        longest_us: dict[tuple[Any, ...], float] = defaultdict(float)
        for regime in regimes:
            longest_us[regime.kind] = max(longest_us[regime.kind], regime.wall_us)

        def order(regime: Regime) -> tuple[bool, float, bool, float]:
            sets_pace = bool(regime.rank and regime.rank.sets_pace)
            return (
                regime.is_outside or not (regime.name or regime.timeline),
                -longest_us[regime.kind],
                not sets_pace,
                -regime.step_us,
            )

        return sorted(regimes, key=order)


@dataclass(frozen=True, eq=False)
class Regime:
    """One regime of one rank."""

    run: Run = field(repr=False)
    rows: Sequence[Row]
    line: int | None  # the position of its timeline

    @property
    def name(self) -> str:
        return self.rows[0].regime

    @property
    def hardware(self) -> str | None:
        return self.rows[0].hardware

    @property
    def kind(self) -> tuple[Any, ...]:
        """What its ranks share."""
        return self.name, self.hardware, self.rows[0].model

    @property
    def place(self) -> tuple[int | None, int | None, str]:
        return *self.lane, self.name

    @property
    def lane(self) -> tuple[int | None, int | None]:
        return self.rows[0].process, self.rows[0].device

    @property
    def timeline(self) -> Timeline | None:
        """None for records, summaries and counters, which have no wall time."""
        found = None if self.line is None else self.run.timelines[self.line]
        return found if found and found.span_us else None

    @property
    def steps(self) -> int | None:
        return self.rows[0].steps

    @property
    def is_kernel_benchmark(self) -> bool:
        return bool(self.timeline and self.timeline.ignored_idle == HARNESS and not self.timeline.is_harness)

    @property
    def is_outside(self) -> bool:
        """Whether it is start-up, a harness or other work beside what its lane is judged by."""
        if self.timeline and self.timeline.ignored_idle:
            return self.timeline.is_harness
        lanes_with_regimes = ((line.process, line.device) for line in self.run.timelines if line.regime)
        return not self.name and self.lane in lanes_with_regimes

    @property
    def gain_basis(self) -> GainBasis:
        if self.steps:
            return GainBasis.STEP
        return GainBasis.OWN_CALLS if self.is_kernel_benchmark else GainBasis.GPU_TIME

    @cached_property
    def busy_us(self) -> float:
        """Of all its steps."""
        return sum(row.weight_us for row in self.rows)

    @cached_property
    def traced_total_us(self) -> float | None:
        """The sum of all kernel times, for records that state each row's share of it. Overlaps count twice in it."""
        totals_us = [100 * row.weight * row.time_us / row.traced_share_pct for row in self.rows if row.traced_share_pct]
        return median(totals_us) if totals_us and self.rows[0].regime_own_us is None else None

    @cached_property
    def total_busy_us(self) -> float | None:
        """The GPU's busy time in all steps, with the kernels that records leave out. None if that is unknown."""
        if self.traced_total_us:
            overlap_us = sum(row.weight * row.time_us - row.added_us for row in self.rows)
            return max(self.traced_total_us - overlap_us, sum(row.added_us for row in self.rows))
        is_profile = all(row.timing == "ncu" for row in self.rows)  # which may hold only some of the kernels
        return self.rows[0].regime_own_us or (self.busy_us if is_profile else None)

    @property
    def has_overlap_in_shares(self) -> bool:
        """Whether the shares that its records state are of clearly more than the GPU's busy time."""
        return (self.traced_total_us or 0) > 1.02 * (self.total_busy_us or 0)

    @property
    def wall_us(self) -> float:
        return (self.timeline and self.timeline.span_us) or self.busy_us

    @property
    def step_us(self) -> float:
        return self.timeline.loop_us if self.timeline else self.busy_us / (self.steps or 1)

    @cached_property
    def rank(self) -> RankStep | None:
        return next((rank for rank in self.run.ranks if (rank.run_id, rank.line) == (self.run.id, self.line)), None)

    @cached_property
    def findings(self) -> list[Finding]:
        """In the order in which to apply them."""
        # Records may hold one regime of several models.
        namesakes = {row.position for row in self.run.rows if row.regime == self.name}
        foreign = namesakes - {row.position for row in self.rows}
        return [finding for finding in self.run.findings if finding.place == self.place and finding.row not in foreign]

    def finding_columns(self, finding: Finding) -> Mapping[str, Any]:
        """Returns the finding as a row of the view `findings`."""
        row_id = None if finding.row is None else self.run.rows[finding.row].id
        values = finding._asdict() | {"run": self.run.name, "run_id": self.run.id, "measurement_id": row_id}
        return {name: values[name] for name in FINDING_COLUMNS}


FINDING_COLUMNS = [
    *("run", "process", "device", "regime", "position", "kind", "title", "change", "evidence", "site"),
    *("gain_us", "gain_low_us", "gain_high_us", "caveat", "gain_pct", "run_id", "remedy", "target", "gain_left_us"),
    *("measurement_id", "best_order", "best_step_us", "pointless_after", "action", "hidden_gain_us"),
]


def leading(regimes: Sequence[Regime]) -> list[Regime]:
    """Returns the regimes to show: each trace's first on each GPU, and all of a file of records."""
    first: dict[Any, Regime] = {}
    for regime in regimes:
        first.setdefault((regime.run.id, regime.hardware) if regime.timeline else regime, regime)
    return list(first.values())
