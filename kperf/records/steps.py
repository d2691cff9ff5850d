"""What a trace says about its steps. None stands for unknown."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

CAUSES = ("host", "other", "queue", "unexplained")  # why the GPU did not work on a step
ENGINES = ("vllm", "sglang", "tensorrt-llm")
PYTORCH_STACKS = ("pytorch", "trainer", "lightning", "deepspeed")
LLAMA_CPP = "llama.cpp"
PREFILL_REGIMES = ("prefill", "mixed")  # of an engine
# What the idle time of a regime belongs to, if it says nothing about the program.
HARNESS = "harness"  # a kernel benchmark's timers and checks. Beside several kernels, its launches are this regime
WARM_UP = "warm-up"  # the only pass of its kind is the one in which CUDA loads its kernels


class Step(NamedTuple):
    number: int  # from 1
    step_us: float
    busy_us: float
    requests: int | None = None
    tokens: int | None = None
    start_us: float | None = None  # after the trace's first step began
    between_us: float | None = None  # since the end of the step before it
    is_outlier: bool = False  # it is slow in a way that does not repeat
    stall_us: float = 0.0  # in a regime's only step: a long wait of the GPU for something that the trace lacks


class Wait(NamedTuple):
    cause: str  # one of CAUSES
    site: str
    total_us: float
    site_kind: str = ""  # loader, call, op, frame, range, launch (the site names the next launch) or rest
    gap_us: float | None = None  # how long the gaps are in which this time lies, on average
    in_outlier: bool = False

    @property
    def place(self) -> str:
        return self.site if self.site_kind == "launch" else f"in {self.site}"


class Breakdown(NamedTuple):
    """The parts of the mean steady step, which add up to it."""

    plan_us: float  # in the kernels of a plan
    outside_us: float  # in all other kernels and copies
    comm_us: float  # in collectives that nothing overlaps
    other_us: float  # the GPU ran another regime or process
    host_us: float  # the GPU waited for the host
    unexplained_us: float  # a launch had been issued, and did not start
    queue_us: float  # in the short gaps between queued launches
    unknown_idle_us: float  # a record, or a run from an older kperf, has no causes

    @property
    def idle_us(self) -> float:
        return self.host_us + self.unexplained_us + self.queue_us + self.unknown_idle_us


@dataclass(frozen=True, slots=True)
class Timeline:
    """One regime of one process on one device. The fields are totals over all its steps, unless they say otherwise."""

    regime: str
    busy_us: float
    process: int | None = None
    device: int | None = None
    steps: int | None = None
    span_us: float | None = None
    other_us: float | None = None  # in the span, the GPU ran another regime or process
    host_us: float | None = None  # the GPU waited for the host
    comm_us: float = 0.0  # the collectives' part of busy_us
    between_us: float | None = None  # the mean time from one steady step's end to the next one's beginning
    p50_us: float | None = None
    p99_us: float | None = None
    requests: float | None = None  # the mean per step
    tokens_per_s: float | None = None
    graph_pct: float | None = None  # of its launches
    inferred: bool = False  # no range marks its steps
    ignored_idle: str | None = None  # HARNESS or WARM_UP; its times and samples then hold only the launches
    stack: str | None = None
    has_frames: bool = False  # of Python
    untraced_step_us: float | None = None  # the mean steady step with the time between, with no profiler attached
    counted_bytes: float | None = None  # DRAM traffic of a step, by sampled metrics
    clock_mhz: float | None = None  # the mean while the GPU is busy
    peak_memory_bytes: float | None = None  # of PyTorch's tensors, in any of its steps
    # The limit of one step, from --model-config.
    model_bytes: float | None = None
    model_flops: str | None = None  # JSON, by peak class
    model_tokens: float | None = None
    model_note: str | None = None  # what that leaves out
    model_floor_us: float | None = None
    model_roof: str | None = None
    model_expected_bytes: float | None = None  # with uniform routing, where `model_bytes` is a bound
    model_expected_us: float | None = None
    listed: Sequence[Step] = ()  # a stored run is loaded without them
    left_out: Sequence[Step] = ()  # the outliers, or the step with a stall
    waits: Sequence[Wait] = ()
    samples: bytes | None = None  # see kperf.records.sample

    @property
    def is_harness(self) -> bool:
        return self.regime == self.ignored_idle == HARNESS

    # The steady step is the one that every command reports. It leaves out the outliers and a stall.

    @property
    def steady_steps(self) -> int:
        """A timeline with no steps counts as one."""
        return (self.steps or 1) - sum(step.is_outlier for step in self.left_out)

    @property
    def stall_us(self) -> float:
        return sum(step.stall_us for step in self.left_out)

    @property
    def steady_us(self) -> float:
        """The mean steady step, without the time between steps."""
        return self._steady_span_us() / self.steady_steps

    @property
    def steady_busy_us(self) -> float:
        return self._steady_busy_total_us() / self.steady_steps

    @property
    def idle_pct(self) -> float:
        return max(100 * (1 - self.steady_busy_us / self.steady_us), 0)

    @property
    def loop_us(self) -> float:
        """What a stopwatch gives for one iteration of the traced loop."""
        return self.steady_us + (self.between_us or 0)

    @property
    def real_step_us(self) -> float:
        """The same with no profiler attached, as far as that is known. Gains are predicted against it."""
        return self.untraced_step_us or self.loop_us

    def _steady_span_us(self) -> float:
        outliers_us = sum(step.step_us for step in self.left_out if step.is_outlier)
        return (self.span_us or 0) - outliers_us - self.stall_us

    def _steady_busy_total_us(self) -> float:
        busy_us = self.busy_us - sum(step.busy_us for step in self.left_out if step.is_outlier)
        # Where steps overlap, an outlier's span also holds launches of the others.
        return min(busy_us, self._steady_span_us()) if self.left_out else busy_us

    def without_left_out(self) -> "Timeline":
        """Returns the totals of the steady steps alone. Its waits are in the same order, and an outlier's are 0."""
        if not self.left_out:
            return self
        waits_us = [0.0 if wait.in_outlier else wait.total_us for wait in self.waits]

        def of_cause(*causes: str) -> list[int]:
            return [index for index, wait in enumerate(self.waits) if wait.cause in causes]

        if unexplained := of_cause("unexplained"):
            stalled = max(unexplained, key=waits_us.__getitem__)
            waits_us[stalled] = max(waits_us[stalled] - self.stall_us, 0)
        span_us = self._steady_span_us()
        busy_us = self._steady_busy_total_us()
        # Only these two causes are known for the steady steps alone. The others share the rest of the idle time.
        rest_us = max(span_us - busy_us - sum(waits_us[index] for index in of_cause("host", "unexplained")), 0)
        shared_us = sum(waits_us[index] for index in of_cause("other", "queue"))
        steady_share = min(rest_us / shared_us, 1) if shared_us else 1
        for index in of_cause("other", "queue"):
            waits_us[index] *= steady_share
        return replace(
            self,
            steps=self.steady_steps,
            span_us=span_us,
            busy_us=busy_us,
            comm_us=self.comm_us * busy_us / self.busy_us if self.busy_us else 0.0,
            other_us=self.other_us and self.other_us * steady_share,
            host_us=self.host_us and sum(waits_us[index] for index in of_cause("host")),
            waits=[wait._replace(total_us=time_us) for wait, time_us in zip(self.waits, waits_us, strict=True)],
            left_out=(),
        )

    def steady_waits(self, cause: str) -> list[Wait]:
        """Returns the waits of one cause as means per steady step, the largest first."""
        waits = [wait for wait in self.without_left_out().waits if wait.cause == cause and not wait.in_outlier]
        means = [wait._replace(total_us=wait.total_us / self.steady_steps) for wait in waits]
        return sorted(means, key=lambda wait: -wait.total_us)

    def wait_us(self, cause: str) -> float:
        return sum(wait.total_us for wait in self.steady_waits(cause))

    def breakdown(self, plan_us: float = 0) -> Breakdown:
        """Returns where the steady step goes. `plan_us` is the time of all steps in a plan's kernels."""
        steady = self.without_left_out()
        steps = self.steady_steps
        busy_us = self.steady_busy_us
        comm_us = min(steady.comm_us / steps, busy_us)
        in_plan_us = min(plan_us * steady.busy_us / self.busy_us / steps, busy_us - comm_us) if plan_us else 0.0
        other_us = (steady.other_us or 0) / steps
        host_us, unexplained_us, queue_us = map(self.wait_us, ("host", "unexplained", "queue"))
        unknown_us = self.steady_us - busy_us - other_us - host_us - unexplained_us - queue_us
        return Breakdown(
            plan_us=in_plan_us,
            outside_us=round(busy_us - in_plan_us - comm_us, 6),
            comm_us=comm_us,
            other_us=other_us,
            host_us=host_us,
            unexplained_us=unexplained_us,
            queue_us=queue_us,
            unknown_idle_us=max(round(unknown_us, 6), 0),
        )


class Lane(NamedTuple):
    """One process on one device, which a job may take for a rank."""

    process: int
    device: int
    rank: int | None
    world_size: int | None
    host: str | None
    collectives: int
    log: bytes  # see kperf.records.messages
