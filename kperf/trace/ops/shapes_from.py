"""Copies ops and shapes to launches from the same launches in another trace: a graph capture, or an eager run.

Sequences of kernels are matched by name and grid. A launch gets an op only if every best match agrees on it. Where
grids are missing, an eager run must show in another way that it had the same shapes.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kperf.records import names
from kperf.trace.arrays import group, split
from kperf.trace.builder import Interned
from kperf.trace.ops.calls import Calls, Site
from kperf.trace.ops.captured import FIRST_GRAPH
from kperf.trace.steps.placement import Placement
from kperf.trace.tables import NONE, Bools, Ints, Symbol, Trace

_MIN_MATCH_LENGTH = 4  # consecutive kernels, unless the whole sequence is shorter
_MIN_MATCHED_SHARE = 0.5  # if less of a sequence matches, it may be another program, or have other shapes
_CONCLUSIVE_LENGTH = 8  # this many consecutive kernels with equal grids are no coincidence, even then
_MIN_SHARE_WITH_GRIDS = 0.5  # grids confirm the shapes if both traces have them for this share of the kernels
_TOKEN_KEYS = ("M", "rows", "tokens")
_TIME_TOLERANCE = 0.1  # the same kernels on the same shapes differ by at most this share of their time
_UNCONFIRMED = (
    "have the names of an eager run's kernels but no grids to compare, and neither their times nor the step's tokens "
    "show the same shapes; pass a trace of the graph's capture"
)


class Segment(NamedTuple):
    """A segment of kernels that were issued consecutively: a captured graph, or what a lane ran eagerly."""

    symbols: list[Symbol]
    sites: list[Site | None]
    calls: list[int]
    durations: list[int]
    is_graph: bool


def segments(trace: Trace, lane: Ints, calls: Calls) -> list[Segment]:
    """Returns the trace's kernels as segments: one for each captured graph, and one for each lane's eager launches."""
    launches = trace.launches
    is_kernel = trace.per_launch([symbol.kind == "kernel" for symbol in trace.symbols])
    # A replay with no ops would only disagree with its capture, and so would a launch with no API call.
    rows = np.flatnonzero(is_kernel & (launches.thread != NONE) & ((launches.replay == NONE) | ~calls.free))
    rows = rows[np.argsort(launches.issued[rows], kind="stable")]
    graph = np.where(launches.stream[rows] >= FIRST_GRAPH, launches.stream[rows], 0)
    sites = [*calls.sites, None]
    return [
        Segment(
            symbols=[trace.symbols[index] for index in launches.symbol[rows[part]].tolist()],
            sites=[sites[index] for index in calls.site[rows[part]].tolist()],
            calls=calls.leader[rows[part]].tolist(),
            durations=(launches.end[rows[part]] - launches.start[rows[part]]).tolist(),
            is_graph=bool(graph[part[0]]),
        )
        for part in split(group(lane[rows], graph)[0]).values()
    ]


def _tokens(site: Site | None) -> int:
    return next((int(site.work[key]) for key in _TOKEN_KEYS if site and site.work.get(key, "").isdigit()), 0)


def _batch(segment: Segment) -> int:
    """Returns the number of tokens that a graph was captured for, or 0 if that does not apply."""
    sizes = Counter(filter(None, map(_tokens, segment.sites if segment.is_graph else [])))
    return sizes.most_common(1)[0][0] if sizes else 0


@dataclass(frozen=True)
class _Match:
    """The result of matching a sequence, with one entry per kernel."""

    site: Ints  # or NONE
    leader: Ints  # the position of its call's first kernel
    unconfirmed: Bools  # its name matched, but nothing confirmed the shapes

    @classmethod
    def empty(cls, length: int) -> "_Match":
        return cls(np.full(length, NONE), np.arange(length), np.zeros(length, bool))


class _ShapeSource:
    """The source trace's segments, laid end to end with a separator after each."""

    def __init__(self, source_segments: Sequence[Segment]) -> None:
        self.names = Interned({"": 0})
        self.grids = Interned({"": 0})
        self.sites = list[Site]()
        known = Interned()
        rows = list[tuple[int, ...]]()
        # by length, the positions of graphs that have no kernel names
        self.unnamed: dict[int, list[int]] = defaultdict(list)
        for segment in source_segments:
            if segment.is_graph and not any(symbol.name for symbol in segment.symbols):
                self.unnamed[len(segment.symbols)].append(len(rows))
            sizes = Counter(segment.calls)
            batch = _batch(segment)
            seen: Counter[int] = Counter()
            kernels = zip(segment.symbols, segment.sites, segment.calls, segment.durations, strict=True)
            for symbol, site, call, duration in kernels:
                if site and known[site.identity] == len(self.sites):
                    self.sites.append(site)
                role = (known[site.identity] if site else NONE, seen[call], sizes[call])
                rows.append((*self.codes(symbol), *role, batch, NONE if segment.is_graph else duration))
                seen[call] += 1
            rows.append((NONE, 0, NONE, 0, 1, 0, NONE))
        columns = np.array(rows, np.int64).reshape(-1, 7).T
        self.name, self.grid, self.site, self.call_position, self.call_size, self.batch, self.duration = columns
        self.tokens = np.array([*map(_tokens, self.sites), 0])[self.site]
        self._positions = split(self.name)

    def codes(self, symbol: Symbol) -> tuple[int, int]:
        """Returns the codes of a symbol's short name and grid. Profilers spell template arguments differently."""
        return self.names[names.short_name(names.demangled(symbol.name))], self.grids[symbol.grid]

    def match(self, name: Ints, grid: Ints, duration: Ints, tokens: int | None) -> _Match:
        result = _Match.empty(len(name))
        start = 0
        matches = []
        while start < len(name):
            positions, length = self._longest_prefix(name[start:], grid[start:])
            if length >= min(_MIN_MATCH_LENGTH, len(name)):
                matches.append((start, positions, length))
                start += length
            else:
                start += 1
        if sum(length for *_, length in matches) < _MIN_MATCHED_SHARE * len(name):
            matches = [
                (start, positions, length)
                for start, positions, length in matches
                if grid[start] and self.grid[positions].all() and length >= _CONCLUSIVE_LENGTH
            ]
        for start, positions, length in matches:
            part = slice(start, start + length)
            confirmed = self._same_shapes(positions, grid[part], duration[part], tokens)
            result.unconfirmed[part] = not len(confirmed)
            self._store_agreed(result, start, self._for_batch(confirmed, tokens), length)
        return result if matches else self._by_length(name, tokens)

    def _longest_prefix(self, name: Ints, grid: Ints) -> tuple[Ints, int]:
        """Returns the positions at which the longest prefix of the sequence occurs, and the prefix's length."""
        positions = self._positions.get(int(name[0]), np.zeros(0, np.int64))
        length = 0
        for wanted_name, wanted_grid in zip(name, grid, strict=True):
            indices = positions + length
            grid_fits = (self.grid[indices] == wanted_grid) | (self.grid[indices] == 0) | (wanted_grid == 0)
            fits = (self.name[indices] == wanted_name) & grid_fits
            if not fits.any():
                break
            positions = positions[fits]
            length += 1
        return positions, length

    def _same_shapes(self, positions: Ints, grid: Ints, duration: Ints, tokens: int | None) -> Ints:
        """Returns the positions whose kernels ran on the same shapes, which equal names alone do not show.

        A capture needs no further evidence, since it is the very graph that is replayed.
        """
        indices = positions[:, None] + np.arange(len(grid))
        is_capture = self.duration[positions] == NONE
        by_grids = ((self.grid[indices] != 0) & (grid != 0)).mean(axis=1) >= _MIN_SHARE_WITH_GRIDS
        by_times = np.abs(self.duration[indices] - duration).sum(axis=1) <= _TIME_TOLERANCE * duration.sum()
        # Token counts override times, because a memory-bound GEMM takes the same time for any small number of rows.
        with_tokens = np.count_nonzero(self.tokens[indices], axis=1) * bool(tokens)
        by_tokens = 2 * (self.tokens[indices] == (tokens or 0)).sum(axis=1) > with_tokens
        confirmed: Ints = positions[is_capture | by_grids | np.where(with_tokens, by_tokens, by_times)]
        return confirmed

    def _for_batch(self, positions: Ints, tokens: int | None) -> Ints:
        """Returns the positions in the smallest graph that holds the step's tokens: the one that an engine replays."""
        batch = self.batch[positions]
        if not tokens or not batch.any():
            return positions
        large_enough = batch[batch >= tokens]
        return positions[batch == large_enough.min()] if len(large_enough) else positions[:0]

    def _store_agreed(self, result: _Match, start: int, positions: Ints, length: int) -> None:
        """Stores in `result` the ops on which all the positions agree.

        A call that is only partly inside the match is skipped, since it would be given too much work.
        """
        if not len(positions):
            return
        offset = np.arange(length)
        indices = positions[:, None] + offset
        site, position_in_call, size = (column[indices] for column in (self.site, self.call_position, self.call_size))
        agreed = ((site == site[0]) & (position_in_call == position_in_call[0]) & (size == size[0])).all(axis=0)
        first = offset - position_in_call[0]
        is_complete = (first >= 0) & (first + size[0] <= length)
        usable = agreed & is_complete & (np.bincount(first.clip(0), agreed, length)[first.clip(0)] == size[0])
        result.site[start + offset[usable]] = site[0][usable]
        result.leader[start + offset[usable]] = start + first[usable]

    def _by_length(self, name: Ints, tokens: int | None) -> _Match:
        """Matches a replay to an equally long capture without kernel names, if equal ops launch equal kernels."""
        result = _Match.empty(len(name))
        positions = []
        for position in self.unnamed.get(len(name), []) if len(name) >= _CONCLUSIVE_LENGTH else []:
            indices = position + np.flatnonzero(self.site[position : position + len(name)] != NONE)
            roles = [self.site[indices], self.call_position[indices]]
            kinds = len(group(*roles)[1])
            if kinds <= len(indices) / 2 and len(group(*roles, name[indices - position])[1]) == kinds:
                positions.append(position)
        self._store_agreed(result, 0, self._for_batch(np.array(positions, np.int64), tokens), len(name))
        return result


def claim(
    trace: Trace, lane: Ints, placed: Placement, calls: Calls, source_segments: Sequence[Segment]
) -> tuple[Calls, str]:
    """Returns the calls with the copied shapes, and a description of how much was matched."""
    launches = trace.launches
    source = _ShapeSource(source_segments)
    name, grid = np.array([source.codes(symbol) for symbol in trace.symbols], np.int64).T
    is_kernel = trace.per_launch([symbol.kind == "kernel" for symbol in trace.symbols]) & ~placed.leftover
    lacks_shape = is_kernel & np.array([*(site.shapeless for site in calls.sites), True])[calls.site]
    # Each replay is matched as one sequence, and so are a step's other launches, in the order of their API calls.
    rows = np.flatnonzero(is_kernel)
    rows = rows[np.argsort(launches.issued[rows], kind="stable")]
    sequence, _ = group(lane[rows], launches.replay[rows], placed.step[rows])
    site = np.full(len(launches), NONE)
    leader = np.arange(len(launches))
    unconfirmed = np.zeros(len(launches), bool)
    duration = launches.end - launches.start
    repeats: dict[tuple[bytes, int | None], list[Ints]] = defaultdict(list)
    for members in (rows[part] for part in split(sequence).values()):
        if lacks_shape[members].any():
            step = placed.step[members[0]]
            engine = placed.engine[step] if step != NONE else None
            repeats[launches.symbol[members].tobytes(), engine.tokens if engine else None].append(members)
    for (_, tokens), occurrences in repeats.items():
        symbol = launches.symbol[occurrences[0]]
        table = np.array(occurrences)
        matched = source.match(name[symbol], grid[symbol], np.median(duration[table], axis=0).astype(np.int64), tokens)
        site[table] = matched.site
        leader[table] = table[:, matched.leader]
        unconfirmed[table] = matched.unconfirmed

    has_shape = np.array([*(not site.shapeless for site in source.sites), False])[site]
    taken = np.flatnonzero(has_shape & ~np.isin(leader, leader[is_kernel & ~lacks_shape]) & lacks_shape)
    share = 100 * duration[taken].sum() / max(duration[lacks_shape].sum(), 1)
    outcome = (
        f"{len(taken):,} of the {lacks_shape.sum():,} kernels that had no op or shape ({share:.1f} % of their time)"
    )
    if unconfirmed_count := np.count_nonzero(unconfirmed & lacks_shape):
        outcome += f". Another {unconfirmed_count:,} {_UNCONFIRMED}"
    return calls.claim(taken, source.sites, site[taken], leader[taken]), outcome
