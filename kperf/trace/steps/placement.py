"""The step and the phase of each launch."""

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
_NEGLIGIBLE = 0.02  # of the steps' time
_FEW_MARKED = 0.25  # ranges that hold less of the kernels' time than this mark parts of a step, not steps


@dataclass(frozen=True)
class Steps(Columns):
    """Steps as the host saw them."""

    start: Ints
    end: Ints
    until: Ints  # it owns what its thread launches before this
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
    leftover: Bools

    @cached_property
    def regime(self) -> Ints:
        return pick(self.steps.regime, self.step, 0)

    def following(self, leader: Ints) -> "Placement":
        """A call has one floor, so all of it stands where its first launch does."""
        return replace(self, step=self.step[leader], phase=self.phase[leader])


def place(trace: Trace, lane: Ints, issued: Moments, lost: Ints, options: ReadOptions) -> tuple[Placement, list[str]]:
    """`lost` are the host calls whose launches are missing. Also returns warnings."""
    names = Interned({"": 0})
    warnings = []
    leftover = host.leftovers(trace, lane)
    marked = marks.find(trace, issued, options.regime_pattern)
    ranges = trace.ranges.take(marked.range)
    regime = np.array([names[name] for name in marked.regime], np.int32)
    steps = Steps(ranges.start, ranges.end, marked.until, ranges.thread, regime, marked.range)
    step = _owners(steps, trace.launches.thread, issued)
    engine = list(marked.engine)
    if options.regime_pattern and (step == NONE).all():
        warnings.append(f"--regime-pattern {options.regime_pattern!r} matches no range that launched anything.")

    inner = options.loop == "inner"
    if trace.timing == "trace" and (inner or not (options.regime_pattern or any(engine))):
        step = step.copy()
        found = 0
        for rows, turn, inferred in _inferred(trace, lane, step, leftover, inner):
            step[rows] = np.where(turn == NONE, NONE, len(steps) + turn)
            steps = steps.extended(replace(inferred, regime=np.full(len(inferred), names[INFERRED], np.int32)))
            engine += [None] * len(inferred)
            found += 1
        if inner and not found:
            warnings.append("--loop inner found no loop inside the step, and changes nothing.")
    step, warning = _without_incomplete(trace, steps, step, lost)
    phase = _phases(trace, issued, steps, step, names)
    return Placement(list(names), steps, engine, step, phase, leftover), warnings + warning


def _owners(steps: Steps, thread: Ints, issued: Moments, chosen: Bools | None = None) -> Ints:
    """The step of each moment's thread. A thread with none, as in a backward pass, borrows its process's latest."""
    chosen = np.ones(len(steps), bool) if chosen is None else chosen
    step = open_at(outermost, Intervals(steps.start, steps.until, steps.thread), chosen, issued)
    lacking = np.flatnonzero((step == NONE) & (thread != NONE))
    by_process = Intervals(steps.start, steps.until, steps.thread >> THREAD_BITS)
    step[lacking] = open_at(
        innermost, by_process, chosen, Moments(thread[lacking] >> THREAD_BITS, issued.time[lacking])
    )
    return step


def _inferred(trace: Trace, lane: Ints, step: Ints, leftover: Bools, inner: bool) -> Iterator[tuple[Ints, Ints, Steps]]:
    """For each lane whose steps are inferred: its launches, the step of each, and those steps."""
    launches = trace.launches
    time_ns = launches.end - launches.start
    is_kernel = trace.per_launch([symbol.kind in ("kernel", "graph") for symbol in trace.symbols]) & ~leftover
    for part in runs(lane):
        is_marked = step[part] != NONE
        kernel_ns = time_ns[part] * is_kernel[part]
        is_covered = kernel_ns[is_marked].sum() >= _FEW_MARKED * kernel_ns.sum()
        if not inner and (is_covered or _is_one_pass(trace, int(launches.thread[part].max()))):
            continue
        # Without every API call, the order on the GPU stands for the order of issue.
        rows = part.start + np.flatnonzero(~leftover[part])
        has_calls = (launches.thread[rows] != NONE).all()
        if has_calls:
            rows = rows[np.argsort(launches.issued[rows], kind="stable")]
        began = (launches.issued if has_calls else launches.start)[rows]
        ended = np.maximum(host.accepted(trace, rows) if has_calls else launches.end[rows], began + 1)
        codes = Interned()
        name = np.array([codes[symbol.name] for symbol in trace.symbols], np.int32)[launches.symbol[rows]]
        lead = np.append(0, began[1:] - ended[:-1])
        stems = np.array([vocabulary.stem_kinds(code) for code in codes])
        products = np.array([families.of_kernel(code) == families.PRODUCT for code in codes])
        endings = np.array([vocabulary.ends_a_step(code) for code in codes])
        sequence = loops.IssueOrder(
            name, is_kernel[rows], time_ns[rows], lead, launches.replay[rows], stems, products, endings
        )
        sizes = np.unique(step[part][is_marked], return_counts=True)[1]
        turns = loops.find(sequence, inner, int(np.median(sizes)) if len(sizes) else None)
        if turns is None:
            continue
        first, stop = _after_warm_up(turns, launches.start[rows], launches.end[rows])
        turn = np.full(len(rows), NONE, np.int32)
        number, place = spread(first, stop - first)
        turn[place] = number
        # Marked steps that the loop does not hold are something else, such as the steps after a long start-up.
        if not inner and is_marked.any() and (turn[step[rows] != NONE] != NONE).mean() < 0.5:
            continue
        # A step begins where the one before it ends. The first is given the idle time that the others begin with.
        follows = np.append(False, first[1:] == stop[:-1])
        idle = launches.start[rows[first]] - launches.end[rows[first - 1]]
        usual = max(int(np.median(idle[follows])), 0) if follows.any() else 0
        start = np.where(follows, ended[first - 1], np.minimum(began[first], launches.start[rows[first]] - usual))
        unset = np.full(len(first), NONE)
        yield rows, turn, Steps(start, ended[stop - 1], ended[stop - 1], launches.thread[rows[first]], unset, unset)


def _is_one_pass(trace: Trace, thread: int) -> bool:
    """Whether the thread's process went through its model only once."""
    ranges = trace.ranges
    is_pass = trace.per_range([vocabulary.is_among("passes", name_of(text)) for text in trace.texts])
    texts = ranges.text[is_pass & (ranges.thread >> THREAD_BITS == thread >> THREAD_BITS)]
    return bool(len(texts) and np.bincount(texts).max() == 1)


def _after_warm_up(turns: loops.Turns, start: Ints, end: Ints) -> loops.Turns:
    """Drops the turns up to the last one that loading, compiling or tuning made longer than any later one."""
    first, stop = turns
    finished = np.maximum.accumulate(end)[stop - 1]
    follows = np.append(False, first[1:] == stop[:-1])
    took = finished - np.where(follows, np.roll(finished, 1), start[first])
    longest_later = np.append(np.maximum.accumulate(took[::-1])[::-1][1:], NEVER)
    number = np.arange(len(took))
    is_early = (number < 3) | ((number < len(took) / 2) & (took > 5 * np.median(took)))
    slow = np.flatnonzero(is_early & (took / 1.5 > longest_later) & (number < len(took) - 2))
    skipped = slow[-1] + 1 if len(slow) else 0
    return loops.Turns(first[skipped:], stop[skipped:])


def _without_incomplete(trace: Trace, steps: Steps, step: Ints, lost: Ints) -> tuple[Ints, list[str]]:
    """The GPU worked where launches are missing, so such a step would look idle."""
    if not len(lost):
        return step, []
    calls = trace.host_calls.take(lost)
    used = np.zeros(len(steps), bool)
    used[step[step != NONE]] = True
    chosen = steps.range == NONE if (steps.range == NONE).any() else None
    incomplete = np.setdiff1d(_owners(steps, calls.thread, Moments(calls.thread, calls.start), chosen), [NONE])
    if not len(incomplete):
        return step, []
    graphs = host.named(trace, "GraphLaunch")[lost].sum()
    what = " and ".join(
        f"{number:,} {noun}" for number, noun in ((graphs, "graph replays"), (len(lost) - graphs, "kernels")) if number
    )
    problem = f"The profiler lost launches: {what} have an API call, but no record on the GPU."
    whole = used.sum() - used[incomplete].sum()
    if not whole and (room := _room_for(trace, calls)) <= _NEGLIGIBLE * np.sum((steps.end - steps.start)[used]):
        return step, [f"{problem} They can have taken at most {duration(room / 1e3)} in all."]
    left_out = f"{len(incomplete):,} of {whole + len(incomplete):,} steps are left out"
    return np.where(np.isin(step, incomplete), NONE, step), [f"{problem} {left_out}; their launches are in no regime."]


def _room_for(trace: Trace, lost: HostCalls) -> int:
    """How long the lost launches can have run: each lies between those that were issued before and after it."""
    launches = trace.launches.take(trace.launches.thread != NONE)
    order = np.argsort(launches.issued, kind="stable")
    after = np.unique(np.searchsorted(launches.issued[order], lost.start))
    if after[0] == 0 or after[-1] == len(order):
        return NEVER
    return int(np.maximum(launches.start[order[after]] - launches.end[order[after - 1]], 0).sum())


def _phases(trace: Trace, issued: Moments, steps: Steps, step: Ints, names: Interned) -> Ints:
    """The outermost range inside the step, on the step's thread."""
    ranges = trace.ranges
    launches = trace.launches

    def may_be_phase(text: str) -> bool:
        return "=" in text or not (vocabulary.is_among("plumbing", text) or vocabulary.engine_step(text))

    usable = [may_be_phase(text) if isinstance(text, str) else not isinstance(text, Frame) for text in trace.texts]
    chosen = (ranges.domain == 0) & trace.per_range(usable)
    # Neither a step nor a range around one is a phase.
    used = np.flatnonzero(np.bincount(step + 1, minlength=len(steps) + 1)[1:])
    used = used[steps.thread[used] != NONE]
    marked = used[steps.range[used] != NONE]
    chosen[steps.range[marked]] = False
    # Nor is a range that is open when a marked step begins. Lightning steps the profiler inside such ranges.
    began = Moments(steps.thread[marked], steps.start[marked] - 1)
    while True:
        around = open_at(outermost, ranges, chosen, began)
        crosses = (around != NONE) & (pick(ranges.end, around) > steps.start[marked])
        if not crosses.any():
            break
        chosen &= ~np.isin(ranges.text, ranges.text[around[crosses]])
    while len(used):
        around = open_at(outermost, ranges, chosen, Moments(steps.thread[used], steps.start[used]))
        encloses = (around != NONE) & (pick(ranges.end, around) >= steps.end[used])
        chosen[around[encloses]] = False
        used = used[encloses]

    phase = open_at(outermost, ranges, chosen, issued)
    lender = pick(np.where(steps.range == NONE, NONE, steps.thread), step)
    borrowers = np.flatnonzero((lender != NONE) & (lender != launches.thread))
    phase[borrowers] = open_at(outermost, ranges, chosen, Moments(lender[borrowers], launches.issued[borrowers]))
    phase[(step == NONE) & (step != NONE).any()] = NONE
    return pick(np.array([names[marks.plain_name(text)] for text in trace.texts], np.int32)[ranges.text], phase, 0)
