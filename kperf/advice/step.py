"""A sample step joined with its measurements, which is what a detector examines. Times are in microseconds."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

from kperf.advice.ops import Op, parse_arguments, top_level_ops
from kperf.records import Estimate, families
from kperf.records.runs import Row
from kperf.records.sample import SampleStep, Text
from kperf.replay.loaders import Loader
from kperf.replay.program import Program
from kperf.replay.ranks import Rendezvous
from kperf.roofline import usual
from kperf.roofline.hardware import Profile

_STEPS_TO_SHOW_FIXED_SHAPES = 3


@dataclass(frozen=True)
class Call:
    """One call of an op, or one launch that has no op."""

    row: Row
    family: str
    launches: Mapping[int, float]  # the duration of each launch by its index in the sample, longest first
    kernels: tuple[str, ...]  # the kernel names, in the same order
    enclosing: tuple[Text, ...]  # the ranges in which it was issued, innermost first

    @property
    def time_us(self) -> float:
        return sum(self.launches.values())

    @property
    def is_pytorch_native(self) -> bool:
        if self.row.label.startswith("aten::"):
            return True
        return self.row.kind == "kernel" and self.has_kernel(r"at::|softmax_warp")

    @property
    def is_backward(self) -> bool:
        return self.inside("autograd::engine") is not None

    def has_kernel(self, pattern: str) -> bool:
        return any(re.search(pattern, name) for name in self.kernels)

    def inside(self, pattern: str) -> Text | None:
        """Returns the innermost enclosing range whose name starts with the pattern."""
        return next((text for text in self.enclosing if re.match(pattern, text.name)), None)

    @property
    def dims(self) -> list[Any]:
        """Returns the sizes of its op's arguments, or an empty list if they were not recorded."""
        op = self.inside(re.escape(self.row.label) + "$")
        return parse_arguments(op.dims) if op else []


class Lateness(NamedTuple):
    """Describes the stragglers of a job. Every field but `ranks` is about the slowest of them."""

    ranks: list[int]
    lead_us: float  # how much less it waits than a typical rank, per traced step
    cause: str  # host, more work, slower or idle
    account: str  # a sentence that says what it did while the others waited
    site: str


@dataclass(frozen=True)
class AnalysedStep:
    sample: SampleStep
    program: Program
    rows: Sequence[Row]  # the measurements of its run, by position
    profile: Profile | None
    regime: str
    is_kernel_benchmark: bool
    repeats: int  # the number of steps in the regime; 0 for a trace without steps, whose sample is the whole trace
    stack: str
    rendezvous: Mapping[int, Rendezvous]  # by launch; empty unless every rank of its job is known
    lateness: Lateness | None
    peak_memory_bytes: float | None = None
    loader: Loader | None = None  # of its regime
    explained: set[int] = field(default_factory=set)  # the launches for which an earlier detector has a remedy
    explained_waits: set[int] = field(default_factory=set)  # the same for host calls that block or follow a pause

    def enclosing(self, range_index: int) -> Iterator[Text]:
        """Yields the text of a range, and then those of the ranges that contain it."""
        while range_index >= 0:
            yield self.sample.texts[self.sample.ranges[range_index].text]
            range_index = self.sample.ranges[range_index].parent

    def range_name(self, range_index: int) -> str:
        return self.sample.texts[self.sample.ranges[range_index].text].name

    @cached_property
    def calls(self) -> list[Call]:
        """Returns the calls in the order in which they were issued."""
        launches = self.sample.launches
        indices_by_call = defaultdict(list)
        for index in sorted(range(len(launches)), key=lambda index: launches[index].host_call):
            indices_by_call[launches[index].call].append(index)
        calls = []
        for indices in indices_by_call.values():
            first = launches[indices[0]]
            row = self.rows[first.measurement]
            longest_first = sorted(indices, key=lambda index: -launches[index].duration)
            kernels = tuple(self.sample.kernels[launches[index].kernel].name for index in longest_first)
            family = families.of(row.kind, row.label, row.op, row.phase, kernels)
            durations_us = {index: launches[index].duration / 1e3 for index in longest_first}
            calls.append(Call(row, family, durations_us, kernels, tuple(self.enclosing(first.range))))
        return calls

    @cached_property
    def ops(self) -> list[Op]:
        return top_level_ops(self.sample, self.calls)

    @cached_property
    def micro_batches(self) -> list[list[Op]]:
        """Returns the ops of each forward pass with its backward pass. Gradient accumulation gives several."""
        batches: list[list[Op]] = []
        forward: list[Op] = []
        for is_forward, segment in groupby(self.ops, lambda op: op.is_forward):
            if is_forward:
                forward = list(segment)
            elif any(op.is_matmul for op in forward):
                if batches and any(op.is_optimizer for op in forward):
                    return []  # an optimizer runs between the passes, as in a GAN, so they are separate steps
                batches.append([*forward, *segment])
        return batches

    def of_family(self, *wanted: str) -> list[Call]:
        return [call for call in self.calls if call.family in wanted]

    def is_unexplained(self, call: Call) -> bool:
        return self.explained.isdisjoint(call.launches)

    @cached_property
    def early_start_us(self) -> list[float]:
        """How long each launch ran beside its stream's previous one, as with programmatic dependent launch."""
        stream_ends: dict[int, int] = {}
        overlaps_us = []
        for launch in self.sample.launches:
            end = stream_ends.get(launch.stream, launch.start)
            overlaps_us.append(min(max(end - launch.start, 0), launch.duration - launch.own) / 1e3)
            stream_ends[launch.stream] = max(end, launch.start + launch.duration)
        return overlaps_us

    def unexplained_calls_by_row(self) -> dict[int, list[Call]]:
        """Returns the calls for which no earlier detector has a remedy, by the position of their row."""
        calls_by_row = defaultdict(list)
        for call in filter(self.is_unexplained, self.calls):
            calls_by_row[call.row.position].append(call)
        return calls_by_row

    @cached_property
    def is_training(self) -> bool:
        return any(call.is_backward or call.family == families.OPTIMIZER for call in self.calls)

    @cached_property
    def is_compiled(self) -> bool:
        has_marker = any(re.match("Torch-Compiled Region|CompiledFunction", text.name) for text in self.sample.texts)
        return has_marker or bool(self.of_family(families.GENERATED))

    @cached_property
    def is_steady(self) -> bool:
        """Returns whether the host's work recurs in later steps. A step that captures a graph is start-up."""
        return bool(self.repeats) and not any("StreamBeginCapture" in call.name for call in self.sample.host_calls)

    @cached_property
    def _shows_shapes(self) -> bool:
        return self.repeats >= _STEPS_TO_SHOW_FIXED_SHAPES and any(text.dims for text in self.sample.texts)

    @cached_property
    def _steady_rows(self) -> set[int]:
        """The positions of the rows that the mean step calls as often as this one."""
        counts = Counter(call.row.position for call in self.calls)
        rows = ((self.rows[position], count) for position, count in counts.items())
        return {row.position for row, count in rows if row.steps and row.calls == count * row.steps}

    @cached_property
    def has_fixed_shapes(self) -> bool:
        """Returns whether each shape is known to occur equally often in every step."""
        return self._shows_shapes and all(call.row.position in self._steady_rows for call in self.calls)

    @cached_property
    def has_varying_shapes(self) -> bool:
        """Returns whether all of its GEMMs are known to change their shapes, as when each batch has its own length."""
        gemms = self.of_family(families.GEMM)
        return self._shows_shapes and bool(gemms) and self._steady_rows.isdisjoint(call.row.position for call in gemms)

    def typical_sol(self, kind: str) -> Estimate:
        """Returns the share of the speed of light that a kernel of this kind reaches on this GPU."""
        return usual.share(kind, self.profile.name if self.profile else None)

    def ceiling(self, name: str) -> float | None:
        ceiling = self.profile.ceiling(name) if self.profile else None
        return ceiling.value if ceiling else None

    def memory_floor_us(self, size_bytes: float | None) -> float:
        """Returns the time to move the bytes at peak DRAM bandwidth, or 0 if the size or the GPU is unknown."""
        bandwidth_gbs = self.ceiling("bandwidth")
        return size_bytes / bandwidth_gbs / 1e3 if size_bytes and bandwidth_gbs else 0.0


def site(weighted_ranges: Iterable[tuple[float, Iterable[Text]]], default: str) -> str:
    """Returns the user's innermost frame and the module path with the most time, or the default if there are no stacks.

    Each item of `weighted_ranges` is a time and the ranges that enclose it.
    """
    time_ns: Counter[str] = Counter()
    for time_us, enclosing in weighted_ranges:
        texts = list(enclosing)
        frame = next((text.name for text in texts if text.kind == "frame"), "")
        location = re.sub(r": (.*)", r" (\1)", re.sub(r"\((\d+)\): ", r":\1: ", frame))
        modules = "/".join(re.sub(r"_\d+$", "", text.name) for text in reversed(texts) if text.kind == "module")
        time_ns[", ".join(filter(None, (location, modules)))] += round(1e3 * time_us) + 1
    return next((name for name, _ in time_ns.most_common() if name), default)


def site_of(calls: Sequence[Call]) -> str:
    return site(((call.time_us, call.enclosing) for call in calls), largest(calls).label)


def largest(calls: Sequence[Call]) -> Row:
    """Returns the measurement in which these calls spend the most time."""
    time_ns: Counter[int] = Counter()
    for call in calls:
        time_ns[call.row.position] += round(1e3 * call.time_us)
    [(position, _)] = time_ns.most_common(1)
    return next(call.row for call in calls if call.row.position == position)


def total_us(calls: Iterable[Call]) -> float:
    return sum(call.time_us for call in calls)


def total_bytes(calls: Iterable[Call]) -> float:
    """Returns the bytes of those calls whose size is known."""
    return sum(call.row.bytes for call in calls if call.row.bytes)


def launches_of(calls: Iterable[Call]) -> list[int]:
    return [index for call in calls for index in call.launches]
