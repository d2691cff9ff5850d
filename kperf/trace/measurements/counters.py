"""Gives each launch its counters: the trace's own, or those of the same kernel in a file of `--counters-from`."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kperf.records import names
from kperf.trace.arrays import split
from kperf.trace.tables import NONE, Ints, Symbol, Trace

# A profiler that counts runs a kernel alone, with cold caches and perhaps a lower clock. Past this, it did other work.
_QUICKER = 0.7
_SLOWER = 1.6
_COLD_NS = 5000


class Counted(NamedTuple):
    source: str
    row: Ints  # by launch: its row of the figures, or NONE
    figures: Mapping[str, NDArray[np.float64]]

    def of(self, name: str, launches: Ints | slice = slice(None)) -> NDArray[np.float64]:
        """NaN where it is unknown."""
        return np.append(self.figures[name], np.nan)[self.row[launches]]


def own(trace: Trace) -> Counted:
    return Counted(trace.format, trace.launches.row, trace.counters)


def _blocks(symbol: Symbol) -> int:
    """A file of rocprofv3's counters has only the product of the grid."""
    return math.prod(map(int, symbol.grid.split("x"))) if symbol.grid else 0


def _spellings(name: str) -> tuple[str, str]:
    """Its name with and without template arguments. Profilers differ in casts, spaces and the names of parameters."""
    name = names.demangled(name)
    short = names.short_name(name)
    arguments = re.match(r"<.*>(?=\(|$)", name.partition(short)[2].strip())
    plain = re.sub(r"\([\w ]+\)|(?<=\d)[ul]+\b|\s", "", arguments[0] if arguments else "")
    return short + plain.replace("true", "1").replace("false", "0"), short


def _may_be_one(ours: Symbol, theirs: Symbol) -> bool:
    """Of two kernels with one short name: whether no known figure of their blocks differs."""
    (threads, registers, smem) = ours.block[:3]
    (their_threads, their_registers, their_smem) = theirs.block[:3]
    is_as_large = smem is None or their_smem is None or abs(smem - their_smem) <= 16 + smem / 100  # ncu may round it
    return is_as_large and all(
        None in pair or pair[0] == pair[1] for pair in ((threads, their_threads), (registers, their_registers))
    )


def joined(trace: Trace, lenders: Sequence[Trace]) -> tuple[Counted, str]:
    """By name and launch shape, and of several such launches by time. Also returns a sentence on what was matched."""
    offered: dict[Hashable, list[tuple[Symbol, int, int]]] = defaultdict(list)
    rows: list[dict[str, float]] = []
    for lender in lenders:
        launches = lender.launches
        for index, time_ns, row in zip(launches.symbol, launches.end - launches.start, launches.row, strict=True):
            symbol = lender.symbols[index]
            offered[_spellings(symbol.name)[1], _blocks(symbol)].append((symbol, time_ns, len(rows)))
            rows.append({name: values[row] for name, values in lender.counters.items()})
    found = np.full(len(trace.launches), NONE, np.int32)
    duration = trace.launches.end - trace.launches.start
    is_kernel = trace.per_launch([symbol.kind == "kernel" for symbol in trace.symbols])
    refuted = set()
    for index, members in split(trace.launches.symbol).items():
        symbol = trace.symbols[index]
        full, short = _spellings(symbol.name)
        alike = [each for each in offered.get((short, _blocks(symbol)), []) if _may_be_one(symbol, each[0])]
        same = [each for each in alike if _spellings(each[0].name)[0] == full]
        if not (same := same or (alike if _is_only_one(symbol, trace, alike) else [])):
            continue
        times, places = np.array(sorted(each[1:] for each in same)).T
        nearest = np.searchsorted(np.sqrt(times[1:] * times[:-1].astype(float)), duration[members])
        fits = (_QUICKER * duration[members] - _COLD_NS <= times[nearest]) & (
            times[nearest] <= _SLOWER * duration[members] + _COLD_NS
        )
        found[members[fits]] = places[nearest[fits]]
        refuted |= set() if fits.any() else {short}
    figures = {name: np.array([row.get(name, np.nan) for row in rows]) for name in {n for row in rows for n in row}}
    share = 100 * duration[found != NONE].sum() / max(duration[is_kernel].sum(), 1)
    outcome = f"--counters-from matched {(found != NONE).sum():,} of {is_kernel.sum():,} launches"
    outcome += f" ({share:.1f} % of their time)."
    if refuted:
        listed = ", ".join(sorted(refuted)[:5]) + (" and more" if len(refuted) > 5 else "")
        outcome += (
            f" It took quite another time for {listed}, so those counters are of other code or sizes, and unused."
        )
    return Counted(lenders[0].format, found, figures), outcome


def _is_only_one(symbol: Symbol, trace: Trace, alike: Sequence[tuple[Symbol, int, int]]) -> bool:
    """Whether its short name and launch shape stand for one kernel in each file."""
    if len({each[0].name for each in alike}) != 1:
        return False
    short = _spellings(symbol.name)[1]
    shaped = (each for each in trace.symbols if (each.grid, each.block) == (symbol.grid, symbol.block))
    return all(each.name == symbol.name or _spellings(each.name)[1] != short for each in shaped)
