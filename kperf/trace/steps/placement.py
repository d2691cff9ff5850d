"""Assigns each launch to a step and a phase."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from kperf.records import ReadOptions, families
from kperf.trace import vocabulary
from kperf.trace.arrays import pick, runs, spread
from kperf.trace.builder import Interned
from kperf.trace.nesting import Intervals, Moments, innermost, open_at, outermost
from kperf.trace.steps import loops, marks
from kperf.trace.tables import NEVER, NONE, THREAD_BITS, Bools, Columns, Frame, HostCalls, Ints, Trace, name_of
from kperf.trace.vocabulary import EngineStep
from kperf.trace.waits import host
from kperf.wording import duration

INFERRED = "step"
_NEGLIGIBLE_LOST_SHARE = 0.02  # lost launches are ignored if they can have taken at most this share of the steps' time
_MIN_MARKED_SHARE = 0.25  # ranges that cover less of the kernel time than this mark parts of a step, not steps
_MIN_MARKED_IN_LOOP = 0.5  # an inferred loop replaces marked steps only if it holds this share of their launches

# An early iteration is warm-up if it takes this many times as long as every later one.
_WARM_UP_RATIO = 1.5
# It is early if it is among the first few, or if it is in the first half and this many times as long as the median.
_EARLY_ITERATIONS = 3
_LATE_WARM_UP_RATIO = 5


@dataclass(frozen=True)
class Steps(Columns):
    """The steps, with their times on the host."""

    start: Ints
    end: Ints
    until: Ints  # the step owns what its thread launches before this time
    thread: Ints
    regime: Ints  # index into the placement's names
    range: Ints  # the range that marks it, or NONE if it is inferred


@dataclass(frozen=True)
class Placement:
    names: list[str]  # of regimes and phases; the first is ""
    steps: Steps
    engine: list[EngineStep | None]  # per step, what a serving engine says about it
    step: Ints  # per launch, or NONE
    phase: Ints
    leftover: Bools  # per launch: it was issued before the capture began

    @cached_property
    def regime(self) -> Ints:
        return pick(self.steps.regime, self.step, 0)

    def following(self, leader: Ints) -> "Placement":
        """Returns the placement with every launch in the step and phase of its call's first launch.

        A call has one floor, so it cannot be split between steps.
        """
        return replace(self, step=self.step[leader], phase=self.phase[leader])


def place(trace: Trace, lane: Ints, issued: Moments, lost: Ints, options: ReadOptions) -> tuple[Placement, list[str]]:
    """Returns each launch's step and phase, and warnings. `lost` holds the host calls whose launches are missing."""
    names = Interned({"": 0})
    warnings = []
    leftover = host.leftovers(trace, lane)
    marked = marks.find(trace, issued, options.regime_pattern)
    ranges = trace.ranges.take(marked.range)
    regime = np.array([names[name] for name in marked.regime], np.int32)
    steps = Steps(ranges.start, ranges.end, marked.until, ranges.thread, regime, marked.range)
    step = _owning_steps(steps, trace.launches.thread, issued)
    engine = list(marked.engine)
    if options.regime_pattern and (step == NONE).all():
        warnings.append(f"--regime-pattern {options.regime_pattern!r} matches no range that launched anything.")

    inner = options.loop == "inner"
    if trace.timing == "trace" and (inner or not (options.regime_pattern or any(engine))):
        step = step.copy()
        inferred_lanes = 0
        for rows, iteration, inferred in _inferred_steps(trace, lane, step, leftover, inner):
            step[rows] = np.where(iteration == NONE, NONE, len(steps) + iteration)
            steps = steps.extended(replace(inferred, regime=np.full(len(inferred), names[INFERRED], np.int32)))
            engine += [None] * len(inferred)
            inferred_lanes += 1
        if inner and not inferred_lanes:
            warnings.append("--loop inner found no loop inside the step, and changes nothing.")
    step, lost_warnings = _without_incomplete(trace, steps, step, lost)
    phase = _phases(trace, issued, steps, step, names)
    return Placement(list(names), steps, engine, step, phase, leftover), warnings + lost_warnings


def _owning_steps(steps: Steps, thread: Ints, issued: Moments, chosen: Bools | None = None) -> Ints:
    """Returns the step that each moment belongs to.

    A thread with no steps, such as the autograd thread, uses the latest open step of its process.
    """
    chosen = np.ones(len(steps), bool) if chosen is None else chosen
    step = open_at(outermost, Intervals(steps.start, steps.until, steps.thread), chosen, issued)
    unplaced = np.flatnonzero((step == NONE) & (thread != NONE))
    by_process = Intervals(steps.start, steps.until, steps.thread >> THREAD_BITS)
    step[unplaced] = open_at(
        innermost, by_process, chosen, Moments(thread[unplaced] >> THREAD_BITS, issued.time[unplaced])
    )
    return step


def _inferred_steps(
    trace: Trace, lane: Ints, step: Ints, leftover: Bools, inner: bool
) -> Iterator[tuple[Ints, Ints, Steps]]:
    """Yields, for each lane whose steps are inferred, its launches, the step of each launch, and the steps."""
    launches = trace.launches
    time_ns = launches.end - launches.start
    is_kernel = trace.per_launch([symbol.kind in ("kernel", "graph") for symbol in trace.symbols]) & ~leftover
    for part in runs(lane):
        is_marked = step[part] != NONE
        kernel_ns = time_ns[part] * is_kernel[part]
        is_covered = kernel_ns[is_marked].sum() >= _MIN_MARKED_SHARE * kernel_ns.sum()
        if not inner and (is_covered or _is_one_pass(trace, int(launches.thread[part].max()))):
            continue
        # If any API call is missing, the execution order stands in for the issue order.
        rows = part.start + np.flatnonzero(~leftover[part])
        has_calls = (launches.thread[rows] != NONE).all()
        if has_calls:
            rows = rows[np.argsort(launches.issued[rows], kind="stable")]
        began = (launches.issued if has_calls else launches.start)[rows]
        ended = np.maximum(host.accepted(trace, rows) if has_calls else launches.end[rows], began + 1)
        sequence = _issue_order(trace, rows, is_kernel[rows], host_gap=np.append(0, began[1:] - ended[:-1]))
        launches_per_step = np.unique(step[part][is_marked], return_counts=True)[1]
        iterations = loops.find(sequence, inner, int(np.median(launches_per_step)) if len(launches_per_step) else None)
        if iterations is None:
            continue
        first, stop = _after_warm_up(iterations, launches.start[rows], launches.end[rows])
        iteration = np.full(len(rows), NONE, np.int32)
        number, position = spread(first, stop - first)
        iteration[position] = number
        # If the loop does not contain the marked steps, it is something else, such as a long start-up before them.
        if not inner and is_marked.any() and (iteration[step[rows] != NONE] != NONE).mean() < _MIN_MARKED_IN_LOOP:
            continue
        # A step begins where the previous one ends. The first gets the idle time that the others begin with.
        follows = np.append(False, first[1:] == stop[:-1])
        idle = launches.start[rows[first]] - launches.end[rows[first - 1]]
        median_idle = max(int(np.median(idle[follows])), 0) if follows.any() else 0
        start = np.where(follows, ended[first - 1], np.minimum(began[first], launches.start[rows[first]] - median_idle))
        unset = np.full(len(first), NONE)
        end = ended[stop - 1]
        thread = launches.thread[rows[first]]
        yield rows, iteration, Steps(start=start, end=end, until=end, thread=thread, regime=unset, range=unset)


def _issue_order(trace: Trace, rows: Ints, is_kernel: Bools, host_gap: Ints) -> loops.IssueOrder:
    launches = trace.launches
    kernel_names = Interned()
    name_of_symbol = np.array([kernel_names[symbol.name] for symbol in trace.symbols], np.int32)
    return loops.IssueOrder(
        name=name_of_symbol[launches.symbol[rows]],
        is_kernel=is_kernel,
        duration=launches.end[rows] - launches.start[rows],
        host_gap=host_gap,
        replay=launches.replay[rows],
        stems=np.array([vocabulary.stem_kinds(name) for name in kernel_names]),
        is_gemm=np.array([families.of_kernel(name) == families.GEMM for name in kernel_names]),
        ends_a_step=np.array([vocabulary.ends_a_step(name) for name in kernel_names]),
    )


def _is_one_pass(trace: Trace, thread: int) -> bool:
    """Returns whether the thread's process ran its model only once."""
    ranges = trace.ranges
    is_pass = trace.per_range([vocabulary.is_among("passes", name_of(text)) for text in trace.texts])
    texts = ranges.text[is_pass & (ranges.thread >> THREAD_BITS == thread >> THREAD_BITS)]
    return bool(len(texts) and np.bincount(texts).max() == 1)


def _after_warm_up(iterations: loops.Iterations, start: Ints, end: Ints) -> loops.Iterations:
    """Returns the iterations after the last one that loading, compiling or autotuning made slower than the rest."""
    first, stop = iterations
    finished = np.maximum.accumulate(end)[stop - 1]
    follows = np.append(False, first[1:] == stop[:-1])
    durations = finished - np.where(follows, np.roll(finished, 1), start[first])
    longest_later = np.append(np.maximum.accumulate(durations[::-1])[::-1][1:], NEVER)
    number = np.arange(len(durations))
    is_early = (number < _EARLY_ITERATIONS) | (
        (number < len(durations) / 2) & (durations > _LATE_WARM_UP_RATIO * np.median(durations))
    )
    slow = np.flatnonzero(is_early & (durations / _WARM_UP_RATIO > longest_later) & (number < len(durations) - 2))
    skipped = slow[-1] + 1 if len(slow) else 0
    return loops.Iterations(first[skipped:], stop[skipped:])


def _without_incomplete(trace: Trace, steps: Steps, step: Ints, lost: Ints) -> tuple[Ints, list[str]]:
    """Returns each launch's step, without the steps that have lost launches, and warnings.

    The GPU was busy where launches are missing, so such a step would wrongly look idle.
    """
    if not len(lost):
        return step, []
    calls = trace.host_calls.take(lost)
    used = np.zeros(len(steps), bool)
    used[step[step != NONE]] = True
    chosen = steps.range == NONE if (steps.range == NONE).any() else None
    incomplete = np.setdiff1d(_owning_steps(steps, calls.thread, Moments(calls.thread, calls.start), chosen), [NONE])
    if not len(incomplete):
        return step, []
    graphs = host.named(trace, "GraphLaunch")[lost].sum()
    lost_counts = " and ".join(
        f"{number:,} {noun}" for number, noun in ((graphs, "graph replays"), (len(lost) - graphs, "kernels")) if number
    )
    problem = f"The profiler lost launches: {lost_counts} have an API call, but no record on the GPU."
    complete_count = used.sum() - used[incomplete].sum()
    if not complete_count and (max_lost_ns := _max_lost_ns(trace, calls)) <= _NEGLIGIBLE_LOST_SHARE * np.sum(
        (steps.end - steps.start)[used]
    ):
        return step, [f"{problem} They can have taken at most {duration(max_lost_ns / 1e3)} in all."]
    left_out = f"{len(incomplete):,} of {complete_count + len(incomplete):,} steps are left out"
    return np.where(np.isin(step, incomplete), NONE, step), [f"{problem} {left_out}; their launches are in no regime."]


def _max_lost_ns(trace: Trace, lost: HostCalls) -> int:
    """Returns an upper bound on the lost launches' time: each ran between the launches issued before and after it."""
    launches = trace.launches.take(trace.launches.thread != NONE)
    order = np.argsort(launches.issued, kind="stable")
    after = np.unique(np.searchsorted(launches.issued[order], lost.start))
    if after[0] == 0 or after[-1] == len(order):
        return NEVER
    return int(np.maximum(launches.start[order[after]] - launches.end[order[after - 1]], 0).sum())


def _phases(trace: Trace, issued: Moments, steps: Steps, step: Ints, names: Interned) -> Ints:
    """Returns each launch's phase: the outermost range inside its step, on the step's thread."""
    ranges = trace.ranges
    launches = trace.launches

    def may_be_phase(text: str) -> bool:
        return "=" in text or not (vocabulary.is_among("plumbing", text) or vocabulary.engine_step(text))

    usable = [may_be_phase(text) if isinstance(text, str) else not isinstance(text, Frame) for text in trace.texts]
    chosen = (ranges.domain == 0) & trace.per_range(usable)
    # Neither a step nor a range that encloses one is a phase.
    used = np.flatnonzero(np.bincount(step + 1, minlength=len(steps) + 1)[1:])
    used = used[steps.thread[used] != NONE]
    marked = used[steps.range[used] != NONE]
    chosen[steps.range[marked]] = False
    # Nor is a range that is open when a marked step begins. Lightning steps the profiler inside such ranges.
    began = Moments(steps.thread[marked], steps.start[marked] - 1)
    while True:
        enclosing = open_at(outermost, ranges, chosen, began)
        crosses = (enclosing != NONE) & (pick(ranges.end, enclosing) > steps.start[marked])
        if not crosses.any():
            break
        chosen &= ~np.isin(ranges.text, ranges.text[enclosing[crosses]])
    while len(used):
        enclosing = open_at(outermost, ranges, chosen, Moments(steps.thread[used], steps.start[used]))
        encloses = (enclosing != NONE) & (pick(ranges.end, enclosing) >= steps.end[used])
        chosen[enclosing[encloses]] = False
        used = used[encloses]

    phase = open_at(outermost, ranges, chosen, issued)
    step_thread = pick(np.where(steps.range == NONE, NONE, steps.thread), step)
    on_other_thread = np.flatnonzero((step_thread != NONE) & (step_thread != launches.thread))
    phase[on_other_thread] = open_at(
        outermost, ranges, chosen, Moments(step_thread[on_other_thread], launches.issued[on_other_thread])
    )
    phase[(step == NONE) & (step != NONE).any()] = NONE
    name_of_text = np.array([names[marks.plain_name(text)] for text in trace.texts], np.int32)
    return pick(name_of_text[ranges.text], phase, 0)
