"""Finds the steps that ranges mark: by the user's pattern, by a serving engine, or by a thread's outermost ranges."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from kperf.errors import KperfError
from kperf.trace import vocabulary
from kperf.trace.arrays import pick, split
from kperf.trace.nesting import Intervals, Moments, in_order, innermost, open_at, outermost, roots
from kperf.trace.tables import NEVER, NONE, THREAD_BITS, Bools, Frame, Ints, Text, Trace, name_of
from kperf.trace.vocabulary import EngineStep

# A trailing counter, as in `step 12`. Digits attached to a word belong to the name (`fp8`), except after these words.
_COUNTER = re.compile(
    r"(?:[\s_#:=/\[(-]{1,4}|(?<=step)|(?<=iter)|(?<=iteration)|(?<=epoch)|(?<=layer))\d+[\])]?$", re.I
)
_MIN_NESTED_SHARE = 0.5  # a thread is a helper if this share of its ranges lies inside other threads' steps


class Marks(NamedTuple):
    """The marked steps, with one entry per step in each field."""

    range: Ints
    regime: list[str]
    engine: list[EngineStep | None]
    until: Ints  # the step owns what its thread launches before this time


def without_counter(text: str) -> str:
    text = text.strip()
    return "#" if text.isdigit() else _COUNTER.sub("", text) or text


def plain_name(text: Text) -> str:
    """Returns the name of a range as a regime or a phase, or "" for an op, which cannot be either."""
    if not isinstance(text, str) or ("=" in text and not vocabulary.is_among("steps", text.strip())):
        return ""
    return without_counter(text)


def compile_pattern(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise KperfError(f"--regime-pattern {pattern!r} is not a regular expression: {error}") from error


def find(trace: Trace, issued: Moments, pattern: str | None) -> Marks:
    """Returns the marked steps. A pattern overrides everything; otherwise an engine's ranges win in their process."""
    if pattern:
        return _by_pattern(trace, compile_pattern(pattern))
    engines = _by_engine(trace)
    process = trace.ranges.thread >> THREAD_BITS
    others = _by_nesting(trace, issued, ~np.isin(process, process[engines.range]))
    return Marks(
        np.concatenate([engines.range, others.range]),
        engines.regime + others.regime,
        engines.engine + others.engine,
        np.concatenate([engines.until, others.until]),
    )


def _by_pattern(trace: Trace, pattern: re.Pattern[str]) -> Marks:
    def matched(text: Text) -> str:
        match = pattern.search(name_of(text))
        if not match:
            return ""
        return match[1] if pattern.groups and match[1] else without_counter(name_of(text))

    names = [matched(text) for text in trace.texts]
    chosen = np.flatnonzero(roots(trace.ranges, trace.per_range([bool(name) for name in names])))
    texts = trace.ranges.text[chosen].tolist()
    engines = {index: vocabulary.engine_step(name_of(trace.texts[index])) for index in set(texts)}
    return Marks(
        range=chosen,
        regime=[names[index] for index in texts],
        engine=[engines[index] for index in texts],
        until=trace.ranges.end[chosen],
    )


def _by_engine(trace: Trace) -> Marks:
    """Returns the steps that a serving engine's ranges mark. Each owns its thread's launches until the next one."""
    ranges = trace.ranges
    parsed = [vocabulary.engine_step(text) if isinstance(text, str) else None for text in trace.texts]
    is_engine_range = trace.per_range([step is not None for step in parsed])
    is_step = roots(ranges, is_engine_range)
    chosen = in_order(ranges, is_step)
    inner = np.flatnonzero(is_engine_range & ~is_step)
    inside = split(open_at(outermost, ranges, is_step, Moments(ranges.thread[inner], ranges.start[inner])))
    steps = []
    for index in chosen.tolist():
        # A single nested range describes the same step again. Several are parts of the step, such as draft passes.
        step_ranges = [index, *inner[inside[index]]] if len(inside.get(index, ())) == 1 else [index]
        descriptions = [step for range_index in step_ranges if (step := parsed[ranges.text[range_index]])]
        keys = {key: value for step in reversed(descriptions) for key, value in step.keys.items()}
        stage = next((step.stage for step in descriptions if step.stage), "")
        steps.append(EngineStep(stage, keys, descriptions[0].stack))
    has_next = np.append(ranges.thread[chosen][1:] == ranges.thread[chosen][:-1], False)[: len(chosen)]
    until = np.where(has_next, np.roll(ranges.start[chosen], -1), NEVER)
    return Marks(chosen, [step.regime for step in steps], list(steps), until)


def _by_nesting(trace: Trace, issued: Moments, allowed: Bools) -> Marks:
    """Returns each thread's outermost named ranges as steps, looking inside ranges that wrap a whole loop."""
    ranges = trace.ranges
    names = [plain_name(text) for text in trace.texts]
    names = [
        "" if name and vocabulary.is_library_range(str(text)) else name
        for name, text in zip(names, trace.texts, strict=True)
    ]
    eligible = allowed & (ranges.domain == 0) & trace.per_range([not isinstance(text, Frame) for text in trace.texts])
    has_step_counter = [
        bool(name) and vocabulary.is_among("steps", str(text).strip())
        for name, text in zip(names, trace.texts, strict=True)
    ]
    is_numbered = eligible & trace.per_range(has_step_counter)

    wrappers = np.zeros(len(ranges), bool)
    is_root = roots(ranges, eligible)
    while (outer_wrappers := _wrappers(trace, names, is_root, is_numbered)).any():
        wrappers |= outer_wrappers
        is_root = roots(ranges, eligible & ~wrappers)
    is_step = is_root & trace.per_range([bool(name) for name in names])
    chosen = np.flatnonzero(is_step & ~_on_helper_threads(trace, names, issued, is_step, is_numbered))

    regimes = [names[index] for index in ranges.text[chosen].tolist()]
    # Loops under different names, such as `warmup` and `timed`, must not be mixed.
    enclosing = open_at(innermost, ranges, wrappers, Moments(ranges.thread[chosen], ranges.start[chosen]))
    loops = ["" if index == NONE else names[index] for index in pick(ranges.text, enclosing).tolist()]
    if len(set(loops) - {""}) > 1:
        regimes = [f"{loop}/{regime}" if loop else regime for loop, regime in zip(loops, regimes, strict=True)]
    return Marks(chosen, regimes, [None] * len(chosen), ranges.end[chosen])


def _wrappers(trace: Trace, names: list[str], is_root: Bools, is_numbered: Bools) -> Bools:
    """Returns a mask of the outermost ranges that enclose a loop of numbered steps, and so are not steps themselves."""
    ranges = trace.ranges
    is_wrapper = np.zeros(len(ranges), bool)
    inner = np.flatnonzero(is_numbered & ~is_root)
    if not len(inner):
        return is_wrapper
    enclosing = open_at(outermost, ranges, is_root, Moments(ranges.thread[inner], ranges.start[inner]))
    repeats = Counter(zip(ranges.thread[is_root].tolist(), (names[text] for text in ranges.text[is_root]), strict=True))
    for index, rows in split(enclosing).items():
        name = names[ranges.text[index]]
        is_single = repeats[int(ranges.thread[index]), name] == 1 and not is_numbered[index]
        is_wrapper[index] = index != NONE and len(rows) > 1 and (is_single or vocabulary.is_among("epochs", name))
    return is_wrapper


def _on_helper_threads(trace: Trace, names: list[str], issued: Moments, is_step: Bools, is_numbered: Bools) -> Bools:
    """Returns a mask of the ranges on threads that work inside another thread's steps, as the backward pass does."""
    ranges = trace.ranges
    steps = np.flatnonzero(is_step)
    threads = split(ranges.thread[steps])
    if len(threads) < 2:
        return np.zeros(len(ranges), bool)
    # Only a range that launches something, or is a numbered step, can be the step for other threads' work.
    may_enclose = is_step & is_numbered
    launching = open_at(outermost, ranges, is_step, issued)
    may_enclose[launching[launching != NONE]] = True
    by_process = Intervals(ranges.start, ranges.end, ranges.thread >> THREAD_BITS)
    enclosing = open_at(outermost, by_process, may_enclose, Moments(by_process.thread[steps], ranges.start[steps]))
    name = np.unique(names, return_inverse=True)[1][ranges.text]
    is_nested = (pick(ranges.end, enclosing) >= ranges.end[steps]) & (
        pick(ranges.thread, enclosing) != ranges.thread[steps]
    )
    is_nested &= (
        (enclosing != NONE) & (pick(name, enclosing) != name[steps]) & (is_numbered[enclosing] | ~is_numbered[steps])
    )
    helpers = [thread for thread, rows in threads.items() if is_nested[rows].mean() >= _MIN_NESTED_SHARE]
    return np.isin(ranges.thread, helpers)
