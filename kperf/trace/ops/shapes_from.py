"""Gives launches the ops that the same launches have in another trace: a graph's capture, or an eager run.

Sequences of kernels are matched by name and grid. A launch gets an op only if every best match agrees on it.
Where grids are missing, an eager run must show in another way that it had the same shapes.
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

_SHORTEST_MATCH = 4  # kernels in a row, unless the whole sequence is shorter
_LEAST_MATCHED = 0.5  # of a sequence. Less than this may be another program, or other shapes
_TELLING = 8  # so many kernels in a row, with their grids, are no accident even then
_TOKEN_KEYS = ("M", "rows", "tokens")
_TIMES_DIFFER = 0.1  # the most by which the same kernels on the same shapes differ, as a share of their time
_UNCONFIRMED = (
    "have the names of an eager run's kernels but no grids to compare, and neither their times nor the step's tokens "
    "show the same shapes; pass a trace of the graph's capture"
)


class Stretch(NamedTuple):
    """Kernels that were issued one after another: a captured graph, or what a lane ran eagerly."""

    symbols: list[Symbol]
    sites: list[Site | None]
    calls: list[int]
    durations: list[int]
    is_graph: bool


def stretches(trace: Trace, lane: Ints, calls: Calls) -> list[Stretch]:
    launches = trace.launches
    is_kernel = trace.per_launch([symbol.kind == "kernel" for symbol in trace.symbols])
    # A replay with no ops of its own would only disagree with its capture, and so would a launch with no API call.
    rows = np.flatnonzero(is_kernel & (launches.thread != NONE) & ((launches.replay == NONE) | ~calls.free))
    rows = rows[np.argsort(launches.issued[rows], kind="stable")]
    graph = np.where(launches.stream[rows] >= FIRST_GRAPH, launches.stream[rows], 0)
    sites = [*calls.sites, None]
    return [
        Stretch(
            [trace.symbols[index] for index in launches.symbol[rows[part]].tolist()],
            [sites[index] for index in calls.site[rows[part]].tolist()],
            calls.leader[rows[part]].tolist(),
            (launches.end[rows[part]] - launches.start[rows[part]]).tolist(),
            bool(graph[part[0]]),
        )
        for part in split(group(lane[rows], graph)[0]).values()
    ]


def _tokens(site: Site | None) -> int:
    return next((int(site.work[key]) for key in _TOKEN_KEYS if site and site.work.get(key, "").isdigit()), 0)


def _batch(stretch: Stretch) -> int:
    """The number of tokens that a graph was captured for; 0 where that does not apply."""
    sizes = Counter(filter(None, map(_tokens, stretch.sites if stretch.is_graph else [])))
    return sizes.most_common(1)[0][0] if sizes else 0


@dataclass(frozen=True)
class _Match:
    """Per kernel of a sequence."""

    site: Ints  # or NONE
    leader: Ints  # the place of its call's first kernel
    doubted: Bools  # its name matched, but nothing showed the same shapes

    @classmethod
    def empty(cls, length: int) -> "_Match":
        return cls(np.full(length, NONE), np.arange(length), np.zeros(length, bool))


class _Lender:
    """All stretches end to end, with a separator after each."""

    def __init__(self, lent: Sequence[Stretch]) -> None:
        self.names = Interned({"": 0})
        self.grids = Interned({"": 0})
        self.sites = list[Site]()
        known = Interned()
        rows = list[tuple[int, ...]]()
        self.unnamed: dict[int, list[int]] = defaultdict(list)  # the places of graphs with no kernel names, by length
        for stretch in lent:
            if stretch.is_graph and not any(symbol.name for symbol in stretch.symbols):
                self.unnamed[len(stretch.symbols)].append(len(rows))
            sizes = Counter(stretch.calls)
            batch = _batch(stretch)
            seen: Counter[int] = Counter()
            kernels = zip(stretch.symbols, stretch.sites, stretch.calls, stretch.durations, strict=True)
            for symbol, site, call, duration in kernels:
                if site and known[site.identity] == len(self.sites):
                    self.sites.append(site)
                role = (known[site.identity] if site else NONE, seen[call], sizes[call])
                rows.append((*self.codes(symbol), *role, batch, NONE if stretch.is_graph else duration))
                seen[call] += 1
            rows.append((NONE, 0, NONE, 0, 1, 0, NONE))
        columns = np.array(rows, np.int64).reshape(-1, 7).T
        self.name, self.grid, self.site, self.place_in_call, self.call_size, self.batch, self.duration = columns
        self.tokens = np.array([*map(_tokens, self.sites), 0])[self.site]
        self._places = split(self.name)

    def codes(self, symbol: Symbol) -> tuple[int, int]:
        """Profilers spell template arguments differently, so only the short name counts."""
        return self.names[names.short_name(names.demangled(symbol.name))], self.grids[symbol.grid]

    def match(self, name: Ints, grid: Ints, duration: Ints, tokens: int | None) -> _Match:
        found = _Match.empty(len(name))
        start = 0
        matches = []
        while start < len(name):
            places, length = self._longest(name[start:], grid[start:])
            if length >= min(_SHORTEST_MATCH, len(name)):
                matches.append((start, places, length))
                start += length
            else:
                start += 1
        if sum(length for *_, length in matches) < _LEAST_MATCHED * len(name):
            with_grids = [match for match in matches if grid[match[0]] and self.grid[match[1]].all()]
            matches = [with_grid for with_grid in with_grids if with_grid[2] >= _TELLING]
        for start, places, length in matches:
            part = slice(start, start + length)
            alike = self._same_shapes(places, grid[part], duration[part], tokens)
            found.doubted[part] = not len(alike)
            self._agree(found, start, self._for_batch(alike, tokens), length)
        return found if matches else self._by_length(name, tokens)

    def _longest(self, name: Ints, grid: Ints) -> tuple[Ints, int]:
        """The places at which the longest beginning of the sequence stands, and its length."""
        places = self._places.get(int(name[0]), np.zeros(0, np.int64))
        length = 0
        for wanted, its_grid in zip(name, grid, strict=True):
            there = places + length
            fits = (self.name[there] == wanted) & (
                (self.grid[there] == its_grid) | (self.grid[there] == 0) | (its_grid == 0)
            )
            if not fits.any():
                break
            places = places[fits]
            length = length + 1
        return places, length

    def _same_shapes(self, places: Ints, grid: Ints, duration: Ints, tokens: int | None) -> Ints:
        """Names alone fit any shapes. A capture needs no more evidence, since it is the graph that is replayed."""
        there = places[:, None] + np.arange(len(grid))
        is_capture = self.duration[places] == NONE
        by_grids = ((self.grid[there] != 0) & (grid != 0)).mean(axis=1) >= 0.5
        by_times = np.abs(self.duration[there] - duration).sum(axis=1) <= _TIMES_DIFFER * duration.sum()
        # Tokens overrule times, because a product that waits for its weights takes as long for any few rows.
        sized = np.count_nonzero(self.tokens[there], axis=1) * bool(tokens)
        by_tokens = 2 * (self.tokens[there] == (tokens or 0)).sum(axis=1) > sized
        alike: Ints = places[is_capture | by_grids | np.where(sized, by_tokens, by_times)]
        return alike

    def _for_batch(self, places: Ints, tokens: int | None) -> Ints:
        """An engine replays the smallest of its graphs that holds the step's tokens."""
        batch = self.batch[places]
        if not tokens or not batch.any():
            return places
        large_enough = batch[batch >= tokens]
        return places[batch == large_enough.min()] if len(large_enough) else places[:0]

    def _agree(self, found: _Match, start: int, places: Ints, length: int) -> None:
        """Notes the ops on which all these places agree. A call that the match cuts would get too much work."""
        if not len(places):
            return
        offset = np.arange(length)
        there = places[:, None] + offset
        site, place, size = (column[there] for column in (self.site, self.place_in_call, self.call_size))
        agreed = ((site == site[0]) & (place == place[0]) & (size == size[0])).all(axis=0)
        first = offset - place[0]
        whole = (first >= 0) & (first + size[0] <= length)
        usable = agreed & whole & (np.bincount(first.clip(0), agreed, length)[first.clip(0)] == size[0])
        found.site[start + offset[usable]] = site[0][usable]
        found.leader[start + offset[usable]] = start + first[usable]

    def _by_length(self, name: Ints, tokens: int | None) -> _Match:
        """A capture with no kernel names fits a replay of its length, if equal ops then launch equal kernels."""
        found = _Match.empty(len(name))
        places = []
        for place in self.unnamed.get(len(name), []) if len(name) >= _TELLING else []:
            there = place + np.flatnonzero(self.site[place : place + len(name)] != NONE)
            roles = [self.site[there], self.place_in_call[there]]
            kinds = len(group(*roles)[1])
            if kinds <= len(there) / 2 and len(group(*roles, name[there - place])[1]) == kinds:
                places.append(place)
        self._agree(found, 0, self._for_batch(np.array(places, np.int64), tokens), len(name))
        return found


def claim(trace: Trace, lane: Ints, placed: Placement, calls: Calls, lent: Sequence[Stretch]) -> tuple[Calls, str]:
    """Also returns a sentence on how much was matched."""
    launches = trace.launches
    lender = _Lender(lent)
    name, grid = np.array([lender.codes(symbol) for symbol in trace.symbols], np.int64).T
    is_kernel = trace.per_launch([symbol.kind == "kernel" for symbol in trace.symbols]) & ~placed.leftover
    wanting = is_kernel & np.array([*(site.shapeless for site in calls.sites), True])[calls.site]
    # A replay is matched as a whole, and so are a step's other launches, in the order of their API calls.
    rows = np.flatnonzero(is_kernel)
    rows = rows[np.argsort(launches.issued[rows], kind="stable")]
    sequence, _ = group(lane[rows], launches.replay[rows], placed.step[rows])
    site = np.full(len(launches), NONE)
    leader = np.arange(len(launches))
    doubted = np.zeros(len(launches), bool)
    duration = launches.end - launches.start
    repeats: dict[tuple[bytes, int | None], list[Ints]] = defaultdict(list)
    for members in (rows[part] for part in split(sequence).values()):
        if wanting[members].any():
            step = placed.step[members[0]]
            engine = placed.engine[step] if step != NONE else None
            repeats[launches.symbol[members].tobytes(), engine.tokens if engine else None].append(members)
    for (_, tokens), same in repeats.items():
        symbol = launches.symbol[same[0]]
        table = np.array(same)
        found = lender.match(name[symbol], grid[symbol], np.median(duration[table], axis=0).astype(np.int64), tokens)
        site[table] = found.site
        leader[table] = table[:, found.leader]
        doubted[table] = found.doubted

    has_shape = np.array([*(not site.shapeless for site in lender.sites), False])[site]
    taken = np.flatnonzero(has_shape & ~np.isin(leader, leader[is_kernel & ~wanting]) & wanting)
    share = 100 * duration[taken].sum() / max(duration[wanting].sum(), 1)
    outcome = f"{len(taken):,} of the {wanting.sum():,} kernels that had no op or shape ({share:.1f} % of their time)"
    if left := np.count_nonzero(doubted & wanting):
        outcome += f". Another {left:,} {_UNCONFIRMED}"
    return calls.claim(taken, lender.sites, site[taken], leader[taken]), outcome
