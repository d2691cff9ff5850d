"""Site rules: a label and an op for sequences of launches, where a trace declares none."""

import fnmatch
from collections import defaultdict
from itertools import groupby

import numpy as np

from kperf.records import names
from kperf.trace.arrays import group, split
from kperf.trace.ops.calls import Calls, Site
from kperf.trace.ops.site_rules import Pattern, Rule
from kperf.trace.steps.placement import Placement
from kperf.trace.tables import NONE, Bools, Ints, Symbol, Trace


class StreamOrder:
    """The launches in the order of each stream, which is the order that rules describe."""

    def __init__(self, trace: Trace, lane: Ints) -> None:
        stream, _ = group(lane, trace.launches.stream)
        self.launch = np.argsort(stream, kind="stable")
        self.stream = stream[self.launch]
        self.symbol = trace.launches.symbol[self.launch]
        self._places = split(self.symbol)

    def places(self, symbols: list[int]) -> Ints:
        return np.sort(
            np.concatenate([np.zeros(0, np.int64), *(self._places[s] for s in symbols if s in self._places)])
        )

    def at(self, places: Ints, offset: int) -> Ints:
        """The symbol `offset` launches from each place; NONE past the end of its stream."""
        there = (places + offset).clip(0, len(self.symbol) - 1)
        return np.where(
            (there == places + offset) & (self.stream[there] == self.stream[places]), self.symbol[there], NONE
        )


def _glob(pattern: str, text: str) -> bool:
    return fnmatch.fnmatchcase(text, pattern.replace("[", "[[]"))  # kernel names are full of brackets


class _Matcher:
    def __init__(self, symbols: list[Symbol], sequence: StreamOrder, placed: Placement) -> None:
        self._symbols = symbols
        self._sequence = sequence
        self._placed = placed
        self._by_name = defaultdict(list)
        for index, symbol in enumerate(symbols):
            self._by_name[symbol.name].append(index)
        self._named: dict[str, list[int]] = {}

    def symbols(self, pattern: Pattern) -> list[int]:
        if pattern.kernel not in self._named:
            self._named[pattern.kernel] = [
                index
                for name, indices in self._by_name.items()
                if _glob(pattern.kernel, name) or _glob(pattern.kernel, names.short_name(name))
                for index in indices
            ]
        return [
            index
            for index in self._named[pattern.kernel]
            if (pattern.grid is None or _glob(pattern.grid, self._symbols[index].grid))
            and pattern.bytes in (None, self._symbols[index].bytes)
        ]

    def matches(self, rule: Rule) -> Ints:
        """The places at which the rule's launches begin."""
        places = self._sequence.places(self.symbols(rule.launches[0]))
        window = (*rule.preceded_by, *rule.launches, *rule.followed_by)
        for offset, pattern in enumerate(window, -len(rule.preceded_by)):
            places = places[np.isin(self._sequence.at(places, offset), self.symbols(pattern))]
        if rule.regime is not None:
            wanted = np.array([_glob(rule.regime, name) for name in self._placed.names])
            places = places[wanted[self._placed.regime[self._sequence.launch[places]]]]
        return places


def claim(rules: list[Rule], trace: Trace, lane: Ints, placed: Placement, calls: Calls) -> tuple[Calls, list[str]]:
    """The calls with the rules applied, and warnings."""
    sequence = StreamOrder(trace, lane)
    matcher = _Matcher(list(trace.symbols), sequence, placed)
    taken = ~calls.free[sequence.launch]
    idle = []
    warnings = []
    for (length, _), tier in groupby(sorted(rules, key=lambda rule: rule.priority, reverse=True), lambda r: r.priority):
        sites = {}
        by_site = defaultdict(list)
        for rule in sorted(tier, key=lambda rule: rule.shape, reverse=True):
            places = matcher.matches(rule)
            site = Site.declared(rule.label, rule.shape)
            sites[site.identity] = site
            by_site[site.identity].append(places)
            if not len(places):
                idle.append(rule)
        claims = [_free(np.unique(np.concatenate(found)), length, taken) for found in by_site.values()]
        spans = np.concatenate(claims)
        which = np.repeat(np.arange(len(claims)), [len(each) for each in claims])
        wanted = np.bincount(spans.ravel(), minlength=len(taken))
        clear = (wanted[spans] == 1).all(axis=1)
        members = sequence.launch[spans[clear]]
        calls = calls.claim(members.ravel(), sites.values(), which[clear].repeat(length), members[:, 0].repeat(length))
        if not clear.all():
            torn = [site for index, site in enumerate(sites.values()) if index in which[~clear]]
            warnings.append(
                f"{(wanted > 1).sum():,} launches are ambiguous and stay unassigned: they match the site rules of "
                f"{_some(torn)}. Tell these apart with preceded_by, followed_by or regime."
            )
        taken |= wanted > 0
    if idle:
        warnings.append(f"{len(idle)} of {len(rules)} site rules match nothing: {_some(idle)}.")
    return calls, warnings


def _free(places: Ints, length: int, taken: Bools) -> Ints:
    """The matches that touch no taken launch, a row of places each. Of overlapping ones the first stays."""
    places = places[~taken[places[:, None] + np.arange(length)].any(axis=1)]
    if (np.diff(places) < length).any():
        kept: list[int] = []
        for place in places.tolist():
            if not kept or place >= kept[-1] + length:
                kept.append(place)
        places = np.array(kept)
    return places[:, None] + np.arange(length)


def _some(named: list[Site] | list[Rule]) -> str:
    items = sorted(f"{each.label} ({each.shape})" if each.shape else each.label for each in named)
    return "; ".join(items[:20]) + (f"; and {len(items) - 20} more" if len(items) > 20 else "")
