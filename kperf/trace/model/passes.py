"""Cuts a lane's launches into calls of attention and of products, and those into passes through a model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

from kperf.trace import vocabulary
from kperf.trace.tables import Ints, Trace

ATTENTION = "attention"
PRODUCT = "product"
EXPERTS = "experts"
FEEDERS = ("norm", "add_norm", "act")
_NEAR = 3  # launches between a softmax and the products of its attention
_WORKSPACE_BYTES = 4096  # a library clears so little just before a product


@dataclass
class Call:
    part: str  # or "" for a kernel whose name does not tell
    rows: list[int]  # its launches
    symbol: int  # of the launch that says what it is
    time_us: float
    place: int  # of its last launch, in its lane
    feeder: "Call | None" = None  # the norm or activation that runs just before a product


class Pass(NamedTuple):
    step: int
    attention: list[Call]  # one for each layer
    between: list[list[Call]]  # before the first of those, after each, and so after the last
    is_followed: bool  # by another, whose first products then end the last of those lists


def calls_of(trace: Trace, rows: Ints) -> list[Call]:
    """`rows` are a lane's launches in order."""
    symbols = trace.symbols
    launches = trace.launches
    parts = [vocabulary.part_of(symbol.name) if symbol.kind == "kernel" else symbol.kind for symbol in symbols]
    symbol = launches.symbol[rows].tolist()
    times = ((launches.end - launches.start)[rows] / 1e3).tolist()
    found: list[Call] = []
    feeder = None
    for place, (row, index, time_us) in enumerate(zip(rows.tolist(), symbol, times, strict=True)):
        part = parts[index]
        last = found[-1] if found else Call("", [], 0, 0, 0)
        is_rest = part == f"{last.part}_rest" or (part == "product_rest" and last.part == EXPERTS)
        if (is_rest or part == last.part == ATTENTION) and place - last.place <= _NEAR:
            last.rows = [*last.rows, row]
            last.time_us = last.time_us + time_us
            last.place = place
        elif part in (ATTENTION, PRODUCT, EXPERTS, "softmax", ""):
            before = symbols[symbol[place - 1]]
            is_cleared = (
                place and part == PRODUCT and before.kind == "memset" and (before.bytes or 0) <= _WORKSPACE_BYTES
            )
            own = [int(rows[place - 1]), row] if is_cleared else [row]
            is_fed = feeder and feeder.place == place - len(own)
            found.append(Call(part, own, index, time_us, place, feeder if is_fed else None))
        elif part in FEEDERS:
            feeder = Call(part, [row], index, time_us, place)
    if not any(call.part == ATTENTION for call in found):
        found = _with_unfused_attention(found)
    return [call for call in found if call.part != "softmax"]


def _with_unfused_attention(calls: list[Call]) -> list[Call]:
    """A product, a softmax and a product. A router's softmax is followed by the choice of experts."""
    found: list[Call] = []
    for call in calls:
        if [each.part for each in (*found[-2:], call)] == [PRODUCT, "softmax", PRODUCT] and call.place - found[
            -1
        ].place <= _NEAR + 1:
            parts = [*found[-2:], call]
            rows = [row for part in parts for row in part.rows]
            time_us = sum(part.time_us for part in parts)
            found[-2:] = [Call(ATTENTION, rows, found[-1].symbol, time_us, call.place)]
        else:
            found.append(call)
    return found


def with_loop_joined(calls: list[Call], before: int, after: int) -> list[Call]:
    """A loop over experts as one call, if so many calls stand before and after it."""
    loop = calls[before : len(calls) - after]
    if len(loop) <= 3:
        return calls
    rows = [row for call in loop for row in call.rows]
    time_us = sum(call.time_us for call in loop)
    return [*calls[:before], Call(EXPERTS, rows, loop[0].symbol, time_us, 0), *calls[len(calls) - after :]]


def attention_per_step(calls: Sequence[Call], step: Ints) -> int:
    """The usual number; of the whole lane, where it has no steps."""
    counts = Counter(int(step[call.rows[0]]) for call in calls if call.part == ATTENTION)
    in_steps = [number for index, number in counts.items() if index >= 0] or list(counts.values())
    return Counter(in_steps).most_common(1)[0][0] if in_steps else 0


def passes(calls: Sequence[Call], step: Ints, layers: int) -> Iterator[Pass]:
    """An inferred step may begin with the head of the pass before it, so only its attention must lie within it."""
    anchors = [place for place, call in enumerate(calls) if call.part == ATTENTION]
    edges = [-1, *anchors, len(calls)]
    first = 0
    for index, same in groupby(anchors, lambda place: int(step[calls[place].rows[0]])):
        size = len(list(same))
        for start in range(first, first + size, layers) if size % layers == 0 else ():
            between = [list(calls[edges[at] + 1 : edges[at + 1]]) for at in range(start, start + layers + 1)]
            yield Pass(
                index,
                [calls[place] for place in anchors[start : start + layers]],
                between,
                start + layers < len(anchors),
            )
        first += size
