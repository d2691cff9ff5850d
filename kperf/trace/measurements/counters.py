"""Gives each launch its counters: from the trace itself, or from the same kernel in a `--counters-from` file."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kperf.records import names
from kperf.records.counters import SourceLine
from kperf.trace.arrays import split
from kperf.trace.tables import NONE, Ints, Symbol, Trace

# A counter profiler runs a kernel alone, with cold caches and perhaps a lower clock, so its time differs. Outside these
# ratios to the traced time, and this margin, the kernel did different work.
_MIN_TIME_RATIO = 0.7
_MAX_TIME_RATIO = 1.6
_COLD_CACHE_NS = 5000
_MAX_NAMES_LISTED = 5  # in the message


class _ProfiledLaunch(NamedTuple):
    symbol: Symbol
    time_ns: int
    row: int  # of its counters


class Counted(NamedTuple):
    source: str
    row: Ints  # per launch, its row in `figures`, or NONE
    figures: Mapping[str, NDArray[np.float64]]
    source_lines: Mapping[int, dict[str, SourceLine]]  # by row

    def of(self, name: str, launches: Ints | slice = slice(None)) -> NDArray[np.float64]:
        """Returns a counter's value for each launch, with NaN where it is unknown."""
        return np.append(self.figures[name], np.nan)[self.row[launches]]


def of_trace(trace: Trace) -> Counted:
    return Counted(trace.format, trace.launches.row, trace.counters, trace.source_lines)


def blocks_of(symbol: Symbol) -> int:
    """Returns the number of blocks in the grid, which is all that rocprofv3's counter file records of it."""
    return math.prod(map(int, symbol.grid.split("x"))) if symbol.grid else 0


def is_same_work(profiled_ns: Any, traced_ns: Any) -> Any:
    """Returns whether a kernel's time under the counter profiler fits its traced time. It takes arrays too."""
    return (_MIN_TIME_RATIO * traced_ns - _COLD_CACHE_NS <= profiled_ns) & (
        profiled_ns <= _MAX_TIME_RATIO * traced_ns + _COLD_CACHE_NS
    )


def _spellings(name: str) -> tuple[str, str]:
    """Returns the kernel's name with and without template arguments.

    Profilers differ in casts, spaces and parameter names, so those are removed.
    """
    name = names.demangled(name)
    short = names.short_name(name)
    arguments = re.match(r"<.*>(?=\(|$)", name.partition(short)[2].strip())
    plain = re.sub(r"\([\w ]+\)|(?<=\d)[ul]+\b|\s", "", arguments[0] if arguments else "")
    return short + plain.replace("true", "1").replace("false", "0"), short


def _may_be_same_kernel(ours: Symbol, theirs: Symbol) -> bool:
    """Returns whether two kernels with the same short name agree in every known property of their blocks."""
    block = ours.block
    other = theirs.block
    if block.smem_bytes is not None and other.smem_bytes is not None:
        rounding = 16 + block.smem_bytes / 100  # ncu may round the size
        if abs(block.smem_bytes - other.smem_bytes) > rounding:
            return False
    pairs = (block.threads, other.threads), (block.registers, other.registers)
    return all(None in pair or pair[0] == pair[1] for pair in pairs)


def joined(trace: Trace, sources: Sequence[Trace]) -> tuple[Counted, str]:
    """Returns the counters of `sources` matched to the trace's launches, and a sentence on what was matched.

    Launches are matched by name and launch configuration, and then by the nearest time.
    """
    offered: dict[Hashable, list[_ProfiledLaunch]] = defaultdict(list)
    rows: list[dict[str, float]] = []
    source_lines = {}
    for source in sources:
        launches = source.launches
        for index, time_ns, row in zip(launches.symbol, launches.end - launches.start, launches.row, strict=True):
            symbol = source.symbols[index]
            offered[_spellings(symbol.name)[1], blocks_of(symbol)].append(_ProfiledLaunch(symbol, time_ns, len(rows)))
            if row in source.source_lines:
                source_lines[len(rows)] = source.source_lines[row]
            rows.append({name: values[row] for name, values in source.counters.items()})
    counter_row = np.full(len(trace.launches), NONE, np.int32)
    duration = trace.launches.end - trace.launches.start
    is_kernel = trace.per_launch([symbol.kind == "kernel" for symbol in trace.symbols])
    rejected = set()
    for index, members in split(trace.launches.symbol).items():
        symbol = trace.symbols[index]
        full, short = _spellings(symbol.name)
        same_config = offered.get((short, blocks_of(symbol)), [])
        similar = [launch for launch in same_config if _may_be_same_kernel(symbol, launch.symbol)]
        candidates = [launch for launch in similar if _spellings(launch.symbol.name)[0] == full]
        if not candidates and _is_unambiguous(symbol, trace, similar):
            candidates = similar
        if not candidates:
            continue
        times, candidate_rows = np.array(sorted((launch.time_ns, launch.row) for launch in candidates)).T
        # Geometric means of neighbouring times are the boundaries between the candidates.
        nearest = np.searchsorted(np.sqrt(times[1:] * times[:-1].astype(float)), duration[members])
        fits = is_same_work(times[nearest], duration[members])
        counter_row[members[fits]] = candidate_rows[nearest[fits]]
        if not fits.any():
            rejected.add(short)

    counter_names = {name for row in rows for name in row}
    figures = {name: np.array([row.get(name, np.nan) for row in rows]) for name in counter_names}
    share = 100 * duration[counter_row != NONE].sum() / max(duration[is_kernel].sum(), 1)
    outcome = f"--counters-from matched {(counter_row != NONE).sum():,} of {is_kernel.sum():,} launches"
    outcome += f" ({share:.1f} % of their time)."
    if rejected:
        listed = ", ".join(f"`{name}`" for name in sorted(rejected)[:_MAX_NAMES_LISTED])
        if len(rejected) > _MAX_NAMES_LISTED:
            listed += " and more"
        outcome += f" The counters of {listed} are not used: their times show other code or sizes."
    return Counted(sources[0].format, counter_row, figures, source_lines), outcome


def with_peaks(trace: Trace, sources: Sequence[Trace]) -> Trace:
    """Returns the trace with the peaks that the counter files state for GPUs of the same name."""
    peaks = {gpu.name: gpu.peak_tflops for source in sources for gpu in source.gpus.values() if gpu.peak_tflops}
    gpus = {place: gpu._replace(peak_tflops=peaks.get(gpu.name, gpu.peak_tflops)) for place, gpu in trace.gpus.items()}
    return replace(trace, gpus=gpus)


def _is_unambiguous(symbol: Symbol, trace: Trace, similar: Sequence[_ProfiledLaunch]) -> bool:
    """Returns whether the symbol's short name and launch configuration identify a single kernel in each file."""
    if len({launch.symbol.name for launch in similar}) != 1:
        return False
    short = _spellings(symbol.name)[1]
    shaped = (other for other in trace.symbols if (other.grid, other.block) == (symbol.grid, symbol.block))
    return all(other.name == symbol.name or _spellings(other.name)[1] != short for other in shaped)
