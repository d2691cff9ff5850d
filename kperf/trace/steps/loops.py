"""Finds the loop in a sequence of kernel names.

A kernel that runs once per turn cuts the sequence into pieces that look alike. Each such kernel proposes a loop, and
the one that explains most wins: an outer loop has all the kernels of an inner one, and more.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kperf.trace.arrays import split, spread
from kperf.trace.tables import NONE, Bools, Ints

_LENGTH_SLACK = 0.25  # how much a turn's number of launches may differ from the usual
_ALIKE = 0.6  # the share of its launches that a usual turn has in common with the typical one
_LEAST_REPEATED = 4  # launches that must come again before anything counts as a loop
_LEAST_SHARE = 0.1  # of the trace
_OCCASIONAL = 4  # the most launches that logging adds to a step
_AFTER_THE_HEAD = 12  # launches, at most
_PAUSE_NS = 50_000
_MOST_ANCHORS = 2000
_MOST_PROPOSALS = 48
_LAUNCHES_TRIED = 50_000


@dataclass(frozen=True)
class IssueOrder:
    """A lane's launches in the order in which they were issued."""

    name: Ints  # a dense code; grids are left out, since they change with the input
    is_kernel: Bools
    duration: Ints
    lead: Ints  # the time since the launch before it was issued
    replay: Ints
    stems: Ints  # per name, the bits of `vocabulary.stem_kinds`
    is_product: Bools  # per name
    ends_a_step: Bools  # per name


class Turns(NamedTuple):
    """Each turn is the launches from `first` up to, but without, `stop`."""

    first: Ints
    stop: Ints


@dataclass(frozen=True)
class _Loop:
    anchors: Ints  # the places of one launch per turn
    length: int
    typical: Ints  # the names in one turn
    time_share: float
    score: float


def find(sequence: IssueOrder, inner: bool = False, outer_length: int | None = None) -> Turns | None:
    """The outer loop, or the one inside it. `outer_length` gives the launches of an outer turn, if ranges mark it."""
    loops = sorted(_proposals(sequence), key=lambda loop: (-loop.score, loop.length))
    if not loops:
        return None
    best: _Loop | None = _without_occasional_work(loops[0], loops)
    if inner and best:
        best = _inside(outer_length or best.length, loops)
    elif best and _is_one_pass(sequence, best, loops):
        return None
    return _turns(sequence, best) if best else None


def _inside(length: int, loops: list[_Loop]) -> _Loop | None:
    return next((loop for loop in loops if loop.length <= length / 1.5), None)


def _without_occasional_work(outer: _Loop, loops: list[_Loop]) -> _Loop:
    """Logging every tenth step, or another kernel for some shapes, does not make ten steps into one."""
    for inner in loops:
        if inner.length > outer.length / 1.5:
            continue
        turns = int(np.median(np.diff(np.searchsorted(inner.anchors, outer.anchors))))
        added = abs(outer.length - turns * inner.length)
        # The layers of a model also add up to nearly all of its step. But a step has layers, and a layer has none.
        is_nearly_all = added <= _OCCASIONAL and inner.time_share >= 0.97 * outer.time_share
        if (not added and inner.time_share > outer.time_share / 2) or (is_nearly_all and _has_layers(inner, loops)):
            return _without_occasional_work(inner, loops)
    return outer


def _has_layers(outer: _Loop, loops: list[_Loop]) -> bool:
    inside = (
        loop for loop in loops if 3 * loop.length <= outer.length and len(loop.anchors) > 2.5 * len(outer.anchors)
    )
    return any(loop.time_share > outer.time_share / 3 for loop in inside)


def _is_one_pass(sequence: IssueOrder, loop: _Loop, loops: list[_Loop]) -> bool:
    """Whether the turns are a model's layers, or groups of them."""
    return (_follows_a_stem(sequence, loop) and not _has_layers(loop, loops)) or _leads_to_a_head(sequence, loop)


def _leads_to_a_head(sequence: IssueOrder, loop: _Loop) -> bool:
    """Whether the trace ends with a product that no turn has, just after turns that end in nothing.

    A step would end in an update, in the choice of a token, or in a pause in which the host reads its result.
    """
    if len(sequence.name) - loop.anchors[-1] > 2 * loop.length or sequence.ends_a_step[loop.typical].any():
        return False
    places = _some(loop.anchors[:-1][np.diff(loop.anchors) == loop.length], loop.length)[:, None] + np.arange(
        loop.length
    )
    leads = np.median(sequence.lead[places], axis=0)
    if leads.max() > max(10 * np.median(leads), _PAUSE_NS) or not sequence.is_product[loop.typical].any():
        return False
    tail = np.arange(max(len(sequence.name) - _AFTER_THE_HEAD, loop.anchors[-1]), len(sequence.name))
    for place in tail[sequence.is_product[sequence.name[tail]]]:
        namesakes = places[sequence.name[places] == sequence.name[place]]
        if sequence.duration[place] > 3 * sequence.duration[namesakes].max(initial=0):
            return True
    return False


def _follows_a_stem(sequence: IssueOrder, loop: _Loop) -> bool:
    before, within = (
        np.bitwise_or.reduce(sequence.stems[names]) for names in (sequence.name[: loop.anchors[0]], loop.typical)
    )
    return bool(before & ~within)


def _proposals(sequence: IssueOrder) -> list[_Loop]:
    kernels = np.flatnonzero(sequence.is_kernel)
    places = [kernels[rows] for rows in split(sequence.name[kernels]).values() if len(rows) > 1]
    places = sorted(places, key=len)[:_MOST_ANCHORS]
    # Where no kernel runs just once per turn, every n-th launch of a rare one will do.
    places += [place[::stride] for place in places[:8] if (stride := _period(np.diff(place))) > 1]
    distinct: dict[tuple[int, int], Ints] = {}
    for anchors in places:
        gaps = np.diff(anchors)
        length = _usual(gaps)
        in_one_replay = (sequence.replay[anchors[1:]] == sequence.replay[anchors[:-1]]) & (
            sequence.replay[anchors[1:]] != NONE
        )
        regular = _is_regular(gaps, length) & ~in_one_replay
        if regular.mean() >= 0.5 and regular.sum() * length >= _LEAST_REPEATED:
            distinct.setdefault((int(regular.sum()), length), anchors)
    widest = sorted(distinct, key=lambda key: -(key[0] + 1) * key[1])[:_MOST_PROPOSALS]
    elapsed = np.append(0, np.cumsum(sequence.duration))
    return [loop for key in widest if (loop := _judge(sequence, distinct[key], key[1], elapsed))]


def _usual(gaps: Ints) -> int:
    return int(np.partition(gaps, (len(gaps) - 1) // 2)[(len(gaps) - 1) // 2])


def _is_regular(lengths: Ints, length: int) -> Bools:
    return np.abs(lengths - length) <= _LENGTH_SLACK * length


def _period(gaps: Ints) -> int:
    """After how many gaps the same gaps come again; 0 if they do not."""
    middle = gaps[max(len(gaps) // 2 - 500, 0) :][:1000]
    return next((n for n in range(1, min(len(middle) // 2, 200) + 1) if (middle[n:] == middle[:-n]).all()), 0)


def _some(turns: Ints, length: int) -> Ints:
    """Enough turns to judge by. Every n-th one could fall in step with an outer loop."""
    return np.random.default_rng(0).choice(turns, min(len(turns), max(_LAUNCHES_TRIED // length, 8)), replace=False)


def _judge(sequence: IssueOrder, anchors: Ints, length: int, elapsed: Ints) -> _Loop | None:
    gaps = np.diff(anchors)
    typical = _typical(sequence, _some(anchors[:-1][gaps == length], length)[:7], length)
    regular = np.flatnonzero(_is_regular(gaps, length))
    tried = _some(regular, length)
    alike = _likeness(sequence, typical, Turns(anchors[tried], anchors[tried + 1]))
    if np.median(alike) < _ALIKE:
        return None
    good = alike >= _threshold(alike)
    spent = elapsed[anchors[1:]] - elapsed[anchors[:-1]]
    # The last anchor's turn has no anchor after it, and is taken to be like the others.
    scale = (len(regular) + 1) / len(tried)
    time_share = min(scale * spent[tried][good].sum() / elapsed[-1], 1)
    share = (time_share + min(scale * gaps[tried][good].sum() / len(sequence.name), 1)) / 2
    loop = _Loop(anchors, length, typical, time_share, share * len(np.unique(typical)))
    # Two anchors prove nothing, until two whole turns are found around them.
    if share < _LEAST_SHARE or (len(regular) < 3 and _turns(sequence, loop) is None):
        return None
    return loop


def _typical(sequence: IssueOrder, first: Ints, length: int) -> Ints:
    """Of some turns, the names in the one that is most like the others."""
    turns = [sequence.name[place : place + length] for place in first.tolist()]
    return max(turns, key=lambda names: _likeness(sequence, names, Turns(first, first + length)).sum())


def _likeness(sequence: IssueOrder, typical: Ints, turns: Turns) -> NDArray[np.float64]:
    """The share of launches that each turn has in common with the typical one, in whatever order."""
    names, counts = np.unique(typical, return_counts=True)
    column = np.full(len(sequence.stems), len(names))  # the last column takes all other names
    column[names] = np.arange(len(names))
    lengths = turns.stop - turns.first
    width = len(names) + 1
    turn, place = spread(turns.first, lengths)
    table = np.bincount(turn * width + column[sequence.name[place]], minlength=len(lengths) * width).reshape(-1, width)
    return np.asarray(np.minimum(table[:, :-1], counts).sum(axis=1) / np.maximum(lengths, len(typical)), np.float64)


def _threshold(alike: NDArray[np.float64]) -> float:
    """Where turns are all the same, one that differs is something else. Where they vary, more is allowed."""
    return max(float(np.quantile(alike, 0.3, method="higher")) - 0.1, 0.5)


def _turns(sequence: IssueOrder, loop: _Loop) -> Turns | None:
    """Cuts before the anchors, so that as many turns as possible are whole and alike."""
    best, _ = max((_cut(sequence, loop, offset) for offset in _offsets(sequence, loop)), key=lambda cut: cut[1])
    return best if len(best.first) > 1 else None


def _offsets(sequence: IssueOrder, loop: _Loop) -> list[int]:
    """How far before its anchor a turn may begin. The longest pauses of the host are the likeliest places."""
    anchors = loop.anchors
    length = loop.length
    name = sequence.name
    usual = _some(anchors[1:][np.diff(anchors) == length], length)
    pauses = np.argsort(-np.median(sequence.lead[usual[:, None] - np.arange(length)], axis=0), kind="stable")[:4]
    # Else it begins where the first turn starts to agree with the others, or where the last one stops to.
    first = int(anchors[0])
    last = int(anchors[-1])
    example = int(usual[0])
    reach = min(first, length - 1)
    at_start = _agreeing(name[first - reach : first][::-1], name[example - reach : example][::-1])
    at_end = length - _agreeing(name[last : last + length], loop.typical)
    return list(dict.fromkeys(offset for offset in (*pauses.tolist(), at_start, reach, at_end) if offset < length))


def _agreeing(names: Ints, expected: Ints) -> int:
    """How many names at the beginning are the expected ones."""
    return int(np.append(names == expected[: len(names)], False).argmin())


def _cut(sequence: IssueOrder, loop: _Loop, offset: int) -> tuple[Turns, float]:
    """The turns, and their worth: 1 for an exact turn, and little for one that is a tenth off."""
    first = loop.anchors[loop.anchors >= offset] - offset
    gaps = np.diff(first, append=first[-1] + loop.length)
    stop = np.minimum(first + np.where(gaps > (1 + _LENGTH_SLACK) * loop.length, loop.length, gaps), len(sequence.name))
    whole = _is_regular(stop - first, loop.length)
    first, stop = first[whole], stop[whole]
    if len(first) < 2:
        return Turns(first, stop), 0
    alike = _likeness(sequence, loop.typical, Turns(first, stop))
    least = _threshold(alike)
    # A turn that is too long may be a usual one, with other work after it.
    long = np.flatnonzero((alike < least) & (stop - first > loop.length))
    stop[long] = first[long] + loop.length
    alike[long] = _likeness(sequence, loop.typical, Turns(first[long], stop[long]))
    good = alike >= least
    # The capture may have cut the first and the last turn, so these must be as good as the others.
    inner = alike[1:-1][good[1:-1]]
    good[[0, -1]] &= alike[[0, -1]] >= (inner.min() if len(inner) > 1 else 0.95)
    # Nor may the last lack a launch before which the GPU idles for most of a turn, or it would look quick.
    if stop[-1] == len(sequence.name):
        before = slice(first[-2], stop[-2])
        good[-1] &= sequence.lead[before][stop[-1] - first[-1] :].sum() <= 2 * sequence.duration[before].sum()
    return Turns(first[good], stop[good]), round(float((alike[good] ** 10).sum()), 1)
