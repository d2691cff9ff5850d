"""The plain records that readers produce and the database stores. None means unknown."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from kperf import limits
from kperf.errors import KperfError
from kperf.records import dtypes
from kperf.records.nights import Problem, Setting
from kperf.records.steps import Lane, Timeline

EMPTY_SHA256 = hashlib.sha256(b"").hexdigest()
# What a measurement's calls are: an attributed op, or a single launch of some kind.
KINDS = ("op", "kernel", "collective", "memset", "memcpy", "graph")
# How a measurement was timed. ncu runs kernels alone, with flushed caches.
TIMINGS = ("trace", "ncu", "benchmark", "record")
# Peak classes of copies, whose ceiling is the link to the host or to another GPU.
LINKS = ("host_link", "gpu_link")
TRACE_FORMATS = ("nsys", "kineto", "rocprof", "xla")
LLAMA_BENCH = "llama-bench"  # the format whose rows are whole forward passes, and not kernels
RESULT_FORMATS = (  # rows of named fields
    *("timings", "triton", "nvbench", "google-benchmark", "pytest-benchmark"),
    *(LLAMA_BENCH, "tritonbench", "flashinfer", "trtexec"),
)
LOOPS = ("outer", "inner")


def record_hash(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def is_time(time_us: float) -> bool:
    """Returns whether the time is usable: not zero, negative, NaN, infinite or absurd."""
    return limits.TIME_US[0] <= time_us <= limits.TIME_US[1]


class Estimate(NamedTuple):
    """A value in three scenarios, ordered by the gain that each gives."""

    low: float
    likely: float
    high: float


LOW, LIKELY, HIGH = SCENARIOS = range(3)  # indices of an estimate


class KernelUse(NamedTuple):
    name: str
    launches: int | None = None
    total_us: float | None = None


class Subject(NamedTuple):
    """What was measured, and where."""

    label: str
    shape: str = ""
    regime: str = ""
    phase: str = ""
    kind: str = "op"
    timing: str = "record"
    gpu: str | None = None  # as the file or --hardware names it
    model: str | None = None
    process: int | None = None
    device: int | None = None
    impl: str | None = None
    workload: str | None = None
    dtype: str | None = None
    comparable: bool = True  # False leaves an implementation out of speed ratios
    leftover: bool = False  # launched before the capture began
    correct: bool | None = None  # whether its result agrees with the reference's


class Times(NamedTuple):
    time_us: float
    calls: int | None = None
    launches: int | None = None
    p10_us: float | None = None
    p90_us: float | None = None
    trimmed_us: float | None = None  # the mean without the fastest and the slowest tenth
    own_us: float | None = None
    total_own_us: float | None = None
    total_us: float | None = None  # the sum of its calls' times
    traced_share_pct: float | None = None
    comm_us: float | None = None  # the collectives' part of total_own_us
    idle_before_us: float | None = None  # the sum of the idle gaps that end at its launches
    uncounted_us: float | None = None  # work that time_us leaves out and the floor includes


class Stated(NamedTuple):
    """What the source says about a call's work."""

    declaration: Mapping[str, str] = {}  # `op` and its keys, for the op library
    op: str | None = None
    bytes: int | None = None
    flops: int | None = None
    peak_class: str | None = None
    no_floor: str | None = None  # why no floor may be given
    assumption: str | None = None  # set where the work is inferred rather than recorded
    counted_bytes: int | None = None
    counted_flops: int | None = None
    stated_floor_us: float | None = None
    stated_pct: float | None = None
    max_error: float | None = None  # of its result, against the reference's
    written_bytes: int | None = None  # the part of its bytes that is output, and may stay in L2
    expected_bytes: int | None = None  # these three are as in `Work`
    expected_flops: int | None = None
    expected_if: str | None = None


class Launch(NamedTuple):
    """The launch configuration and counters of the kernel that takes most of a measurement's time."""

    kernel_us: float | None = None  # the mean of its launches
    kernel_share: float | None = None  # of the measurement's time
    blocks: int | None = None
    threads: int | None = None  # per block
    registers: int | None = None  # per thread
    smem_bytes: int | None = None  # per block
    sms: int | None = None
    capability: str | None = None
    waves: float | None = None
    occupancy_pct: float | None = None
    occupancy_limit: str | None = None
    counters: str | None = None  # see kperf.records.counters


class Origin(NamedTuple):
    raw_text: str = ""
    line_start: int | None = None
    line_end: int | None = None
    source_rows: str | None = None  # the rows of the trace file that hold the median call


class Measurement(NamedTuple):
    """The first stage: what a reader found. `Work`, `Context` and `Floor` are computed from it, in that order."""

    subject: Subject
    times: Times
    stated: Stated = Stated()
    origin: Origin = Origin()
    kernels: Sequence[KernelUse] = ()
    keys: Mapping[str, Any] = {}  # whatever else the source says
    modules: Mapping[str, float] = {}  # own time by PyTorch module path, if the trace has stacks
    launch: Launch = Launch()


class Work(NamedTuple):
    """The minimum bytes and FLOPs of one call."""

    op: str | None = None
    bytes: int | None = None
    flops: int | None = None
    peak_class: str | None = None
    formula: str | None = None
    no_floor: str | None = None
    assumption: str | None = None
    shared_bytes: int | None = None  # its bytes if inputs of equal shape are the same tensor
    unused: tuple[str, ...] = ()  # keys that resemble none of the op's
    # Where the work depends on the data, such as routing or a mask: its usual amount, and the clause that this assumes.
    expected_bytes: int | None = None
    expected_flops: int | None = None
    expected_if: str | None = None


class Context(NamedTuple):
    """What the rest of its run says about a measurement."""

    steps: int | None
    regime_own_us: float | None  # the total that its share is taken of
    contest: int | None  # shared by the implementations of one workload


class Floor(NamedTuple):
    """A measurement's floors and SOL on one hardware profile."""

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
    floor_note: str | None = None  # why there is no floor, or only part of one
    # The floors of the expected work. `bound` and the recoverable times then rest on these.
    expected_memory_us: float | None = None
    expected_compute_us: float | None = None
    expected_us: float | None = None
    expected_note: str | None = None  # what they assume, as a clause


# The columns of the table `measurement`. Where a name occurs twice, the computed work replaces the stated one.
MEASURED = tuple(name for part in (Subject, Times, Stated, Origin, Launch, Work, Context) for name in part._fields)


def measured(row: Measurement, work: Work, context: Context) -> tuple[Any, ...]:
    """Returns the values of MEASURED."""
    return (*row.subject, *row.times, *row.stated, *row.origin, *row.launch, *work, *context)


class ReportedGpu(NamedTuple):
    name: str  # empty if the file gives none
    bandwidth_gbs: float | None = None
    l2_bytes: int | None = None
    # These identify the GPU if its name does not.
    sms: int | None = None  # compute units on AMD GPUs
    memory_bytes: int | None = None
    capability: str | None = None  # such as "9.0"; on AMD it may have the stepping too, as in "11.5.1"
    peak_tflops: tuple[tuple[str, float], ...] = ()  # by peak class

    def described(self, sms: Any, memory_bytes: Any, major: Any, minor: Any) -> "ReportedGpu":
        """Returns the GPU with these values from a file, ignoring any that is not an integer."""
        return self._replace(
            sms=sms if isinstance(sms, int) else None,
            memory_bytes=memory_bytes if isinstance(memory_bytes, int) else None,
            capability=f"{major}.{minor}" if isinstance(major, int) and isinstance(minor, int) else None,
        )


@dataclass(slots=True)
class Cell:
    """One arm of an experiment at one setting, against the reference arm."""

    screen: str
    arm: str
    reference: str | None
    params: str
    times_us: list[float] = field(default_factory=list)  # one per process
    reference_us: list[float] = field(default_factory=list)  # in the same processes, if paired
    stated: dict[str, Any] = field(default_factory=dict)
    tolerance: dict[str, float] = field(default_factory=dict)  # half the last stated digit


class EvidenceHash(NamedTuple):
    kind: str  # "source" or "log"
    name: str
    sha256: str


@dataclass(slots=True)
class Experiment:
    raw_text: str
    change: str | None = None
    decision: str | None = None
    date: str | None = None
    commit_sha: str | None = None
    conclusion: str | None = None
    correctness: str | None = None
    arms: dict[str, str] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)
    hashes: list[EvidenceHash] = field(default_factory=list)


@dataclass(slots=True)
class Reading:
    """Everything that one file holds."""

    format: str
    measurements: list[Measurement] = field(default_factory=list)
    timelines: list[Timeline] = field(default_factory=list)
    gpus: list[ReportedGpu] = field(default_factory=list)
    experiment: Experiment | None = None
    subject: str | None = None
    first_impl: str | None = None  # the first in the file, even if its first time is missing
    warnings: list[str] = field(default_factory=list)
    plan: "Plan | None" = None  # the kernels of the model that --model-config describes
    lanes: list[Lane] = field(default_factory=list)
    work: list[Work] = field(default_factory=list)  # one per measurement, once the op library has seen them
    commit: str | None = None  # as its meta.json names it
    measured_at: datetime | None = None  # UTC
    series: str | None = None
    environment: list[Setting] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)  # the tests that did not pass


FILES = ("sites", "ops", "model_config", "families", "meta")  # the options that name a file
MODEL_OPTIONS = ("batch", "context", "kv_dtype", "tp", "ep", "families")  # which go with a model's config
FILE_LISTS = ("shapes_from", "counters_from", "test_results")  # the options that name several files
TABLE_OPTIONS = ("column", "where", "unit", "op")  # which apply to benchmark results


def pairs(text: str | None) -> list[tuple[str, str]]:
    """Returns the names and values of a repeatable option, from its stored text such as `a=1; b=2`."""
    parts = (part.partition("=") for part in re.split(r";(?=[^;=]+=)", text or "") if part)
    return [(name.strip(), value.strip()) for name, _, value in parts]


def _pairs_text(option: str, given: Any) -> str:
    if isinstance(given, Mapping):
        lists = {name: value if isinstance(value, list | tuple) else [value] for name, value in given.items()}
        given = [f"{name}={value}" for name, values in lists.items() for value in values]
    parsed = [pair for text in ([given] if isinstance(given, str) else given) for pair in pairs(str(text) or "=")]
    for name, value in parsed:
        if not (name and value):
            example = "time=median_ms" if option == "column" else "mode=forward"
            raise KperfError(f"--{option} takes a name and a value, as in {example}, not {name or value!r}")
    return "; ".join(f"{name}={value}" for name, value in sorted(dict.fromkeys(parsed), key=lambda pair: pair[0]))


def _paths(value: Any) -> tuple[Path, ...]:
    return tuple(map(Path, [value] if isinstance(value, str | Path) else value))


@dataclass(frozen=True, slots=True)
class ReadOptions:
    """The options that change how a file is read. A stored run is read again if they differ."""

    hardware: str | None = None
    model: str | None = None
    subject: str | None = None
    dtype: str | None = None
    regime_pattern: str | None = None
    loop: str | None = None
    sites: Path | None = None
    ops: Path | None = None
    shapes_from: tuple[Path, ...] = ()  # traces; before an ingest has looked them up, also folders and names of runs
    counters_from: tuple[Path, ...] = ()
    model_config: Path | None = None
    batch: str | None = None
    context: str | None = None
    kv_dtype: str | None = None
    tp: str | None = None
    ep: str | None = None
    families: Path | None = None
    column: str | None = None  # this and `where` hold several values, which `pairs` splits
    where: str | None = None
    unit: str | None = None
    op: str | None = None
    series: str | None = None
    meta: Path | None = None  # this and `test_results` default to the files of the same night
    test_results: tuple[Path, ...] = ()

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> "ReadOptions":
        """Returns the options that a user typed, checked and converted. Empty values are left out."""
        converters: dict[str, Any] = dict.fromkeys(("dtype", "kv_dtype"), lambda name: dtypes.canonical(str(name)))
        converters |= dict.fromkeys(FILE_LISTS, _paths) | dict.fromkeys(FILES, Path)
        converters |= {name: partial(_pairs_text, name) for name in ("column", "where")}
        for name in ("batch", "context", "tp", "ep"):
            if given.get(name) is not None and not re.fullmatch(r"[1-9]\d{0,8}", str(given[name])):
                raise KperfError(f"--{name} is a whole number from 1, not {given[name]!r}")
        if given.get("loop") not in (None, *LOOPS):
            raise KperfError(f"the loop is outer or inner, not {given['loop']!r}")
        return cls(**{name: converters.get(name, str)(value) for name, value in given.items() if value})


class Plan(NamedTuple):
    kernels: list[str]
    full_names: bool = False  # taken from a trace
    hardware: str | None = None
    model: str | None = None
    warnings: Sequence[str] = ()
    labels: Sequence[str] = ()  # of the rows that launch no kernel, such as a memset
