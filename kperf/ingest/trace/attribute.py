"""From a trace to its attributed launches: declared ops, then site rules, then framework ops, then bare launches."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from kperf import limits, names, shapes
from kperf.errors import KperfError
from kperf.ingest.trace import aten, regimes, sites
from kperf.ingest.trace.arrays import changes, factorize, group, pick
from kperf.ingest.trace.calls import Calls, Site
from kperf.ingest.trace.model import NEVER, NONE, Bools, FrameworkOp, Ints, Symbol, Trace
from kperf.ingest.trace.nesting import Moments, innermost, open_at, outermost
from kperf.ingest.trace.timeline import own_times
from kperf.records import ReadOptions

OPAQUE_GRAPH = "the kernels of this graph were not traced; capture with --cuda-graph-trace=node"
COLLECTIVE = "a collective is limited by the interconnect, not by DRAM"
HOST_COPY = "a copy that leaves the GPU is limited by the link, not by DRAM"


@dataclass
class Attribution:
    """Columns beside the trace's launches, which are sorted by lane and start."""

    trace: Trace
    lane: Ints  # one per process and device
    collective: Bools
    own: Ints
    regimes: regimes.Regimes
    calls: Calls

    def process_numbers(self) -> Ints:
        return factorize(self.trace.launches.process)[0]


def attribute(trace: Trace, options: ReadOptions) -> Attribution:
    _reject_unsound(trace)
    lane = _sort(trace)
    launches = trace.launches
    collective = np.array([s.kind == "kernel" and names.is_collective(s.name) for s in trace.symbols])
    issued = Moments(launches.thread, launches.issued)
    calls = Calls(len(launches))
    with ThreadPoolExecutor(1) as pool:  # NumPy releases the GIL
        placing = pool.submit(regimes.assign, trace, issued, options.regime_pattern)
        _declared(trace, lane, issued, calls)
    placed = placing.result()
    if options.regime_pattern and not placed.regime.any():
        trace.warnings.append(f"--regime-pattern {options.regime_pattern!r} matches no range that launched anything.")

    if options.sites:
        sites.apply(sites.read_rules(options.sites), trace, lane, placed, calls)
    off_dram = collective | np.array([symbol.leaves_gpu for symbol in trace.symbols])
    _framework(trace, lane, issued, calls, ~off_dram[launches.symbol], options)
    _bare(trace, calls, collective)

    # A call has one floor, so all of it stands where its first launch does.
    for column in (placed.regime, placed.phase, placed.step):
        column[:] = column[calls.leader]
    is_collective = collective[launches.symbol]
    return Attribution(trace, lane, is_collective, own_times(launches, lane, is_collective), placed, calls)


def _reject_unsound(trace: Trace) -> None:
    launches = trace.launches
    duration = launches.end - launches.start
    sound = (duration > 0) & (duration <= limits.LAUNCH_NS)
    if not sound.all():
        bad = np.flatnonzero(~sound)
        where = ", ".join(f"{trace.symbols[launches.symbol[i]].table} {launches.row[i]}" for i in bad[:5])
        problem = f"{len(bad)} rejected: launches whose duration is zero, negative, missing or over an hour ({where})"
        if not sound.any():
            raise KperfError(f"holds no usable times. {problem}")
        trace.warnings.append(f"{problem}.")
        launches.keep(np.flatnonzero(sound))
    if not len(launches):
        raise KperfError("holds no GPU launches; capture with GPU tracing on, while the program runs kernels")
    if endless := int((trace.ranges.end == NEVER).sum()):
        trace.warnings.append(f"{endless} of its ranges never end; they count as open to the end of the trace.")


def _sort(trace: Trace) -> Ints:
    launches = trace.launches
    lane, _ = group(launches.process, launches.device)
    order = np.argsort(launches.start, kind="stable")
    if lane.any():
        order = order[np.argsort(lane[order], kind="stable")]
    # Launches that start together are ordered by what they are, not by their place in the file.
    fresh = changes(launches.start[order]) | changes(lane[order])
    tied = np.flatnonzero(~(fresh & np.append(fresh[1:], True)))
    rows = order[tied]
    rank = np.argsort(sorted(range(len(trace.symbols)), key=lambda index: repr(trace.symbols[index])))
    keys = (launches.issued[rows], launches.stream[rows], rank[launches.symbol[rows]], -launches.end[rows])
    order[tied] = rows[np.lexsort((*keys, launches.start[rows], lane[rows]))]
    launches.keep(order)
    return lane[order]


def _declared(trace: Trace, lane: Ints, issued: Moments, calls: Calls) -> None:
    found = [shapes.declaration(text.name if isinstance(text, FrameworkOp) else text) for text in trace.texts]
    site_of_text = np.array([calls.add(Site.declared(*each)) if each else NONE for each in found], np.int32)
    site = site_of_text[trace.ranges.text]
    op_range = open_at(innermost, trace.ranges, site != NONE, issued)
    replay = np.full(len(op_range), NONE, np.int64)
    if trace.captures:
        captured = pick(open_at(innermost, trace.ranges, site != NONE, Moments(*trace.captures)), trace.launches.node)
        np.copyto(op_range, captured, where=captured != NONE)
        np.copyto(replay, trace.launches.replay, where=captured != NONE)
    rows = np.flatnonzero(op_range != NONE)
    calls.site[rows] = site[op_range[rows]]
    _join(calls, rows, lane[rows], replay[rows], op_range[rows])


def _framework(trace: Trace, lane: Ints, issued: Moments, calls: Calls, allowed: Bools, options: ReadOptions) -> None:
    """The outermost op that has a formula takes the launch; failing that, the innermost op."""
    ops = [text.name if isinstance(text, FrameworkOp) else "" for text in trace.texts]
    if not any(ops):
        return
    table, ranges = aten.AtenTable(options.ops), trace.ranges
    op_range = open_at(outermost, ranges, np.array([table.knows(name) for name in ops])[ranges.text], issued)
    nearest = open_at(innermost, ranges, np.array([aten.is_op(name) for name in ops])[ranges.text], issued)
    np.copyto(op_range, nearest, where=op_range == NONE)
    # The op around a graph launch says nothing about the kernels inside.
    rows = np.flatnonzero((op_range != NONE) & (calls.site == NONE) & allowed & (trace.launches.replay == NONE))
    codes, used = factorize(ranges.text[op_range[rows]])
    texts = (trace.texts[index] for index in used.tolist())
    found = [calls.add(table.site(text, options.dtype)) for text in texts if isinstance(text, FrameworkOp)]
    calls.site[rows] = np.array(found, np.int32)[codes]
    _join(calls, rows, lane[rows], op_range[rows])


def _join(calls: Calls, rows: Ints, *keys: Ints) -> None:
    call, first = group(*keys)
    calls.leader[rows] = rows[first][call]


def _bare(trace: Trace, calls: Calls, collective: Bools) -> None:
    rows = np.flatnonzero(calls.site == NONE)
    codes, used = factorize(trace.launches.symbol[rows])
    symbols = [trace.symbols[index] for index in used.tolist()]
    labels = names.labels(symbol.name for symbol in symbols if symbol.kind == "kernel")
    found = [
        calls.add(bare_site(symbol, labels.get(symbol.name, symbol.name), is_collective), apart=symbol.name)
        for symbol, is_collective in zip(symbols, collective[used].tolist(), strict=True)
    ]
    calls.site[rows] = np.array(found, np.int32)[codes]


def bare_site(symbol: Symbol, label: str, is_collective: bool) -> Site:
    site = Site(label or "(unnamed)", symbol.shape, "collective" if is_collective else symbol.kind)
    if is_collective:
        site.no_floor = COLLECTIVE
    elif symbol.kind == "graph":
        site.no_floor = OPAQUE_GRAPH
    elif symbol.leaves_gpu:
        site.no_floor = HOST_COPY
    if symbol.bytes is not None:
        read_and_written = symbol.kind == "memcpy" and not symbol.leaves_gpu
        site.work = {"bytes": str(symbol.bytes * (2 if read_and_written else 1))}
    return site
