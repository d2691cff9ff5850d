"""Applies site rules, which give a label and an op to sequences of launches that the trace does not annotate."""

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

_MAX_NAMES_LISTED = 20  # in a warning


class StreamOrder:
    """The launches in the order of each stream, which is the order that rules describe. A position indexes it."""

    def __init__(self, trace: Trace, lane: Ints) -> None:
        stream, _ = group(lane, trace.launches.stream)
        self.launch = np.argsort(stream, kind="stable")
        self.stream = stream[self.launch]
        self.symbol = trace.launches.symbol[self.launch]
        self._positions = split(self.symbol)

    def positions(self, symbols: list[int]) -> Ints:
        parts = [self._positions[symbol] for symbol in symbols if symbol in self._positions]
        return np.sort(np.concatenate([np.zeros(0, np.int64), *parts]))

    def at(self, positions: Ints, offset: int) -> Ints:
        """Returns the symbol `offset` launches after each position, or NONE past the end of its stream."""
        target = (positions + offset).clip(0, len(self.symbol) - 1)
        in_stream = (target == positions + offset) & (self.stream[target] == self.stream[positions])
        return np.where(in_stream, self.symbol[target], NONE)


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
        """Returns the positions at which the rule's launches begin."""
        positions = self._sequence.positions(self.symbols(rule.launches[0]))
        window = (*rule.preceded_by, *rule.launches, *rule.followed_by)
        for offset, pattern in enumerate(window, -len(rule.preceded_by)):
            positions = positions[np.isin(self._sequence.at(positions, offset), self.symbols(pattern))]
        if rule.regime is not None:
            wanted = np.array([_glob(rule.regime, name) for name in self._placed.names])
            positions = positions[wanted[self._placed.regime[self._sequence.launch[positions]]]]
        return positions


def claim(rules: list[Rule], trace: Trace, lane: Ints, placed: Placement, calls: Calls) -> tuple[Calls, list[str]]:
    """Returns the calls with the rules applied, and warnings."""
    sequence = StreamOrder(trace, lane)
    matcher = _Matcher(list(trace.symbols), sequence, placed)
    taken = ~calls.free[sequence.launch]
    unused_rules = []
    warnings = []
    by_priority = sorted(rules, key=lambda rule: rule.priority, reverse=True)
    for (length, _), tier in groupby(by_priority, lambda rule: rule.priority):
        sites = {}
        by_site = defaultdict(list)
        for rule in sorted(tier, key=lambda rule: rule.shape, reverse=True):
            positions = matcher.matches(rule)
            site = Site.declared(rule.label, rule.shape)
            sites[site.identity] = site
            by_site[site.identity].append(positions)
            if not len(positions):
                unused_rules.append(rule)
        claims = [_available_matches(np.unique(np.concatenate(matches)), length, taken) for matches in by_site.values()]
        spans = np.concatenate(claims)
        which = np.repeat(np.arange(len(claims)), [len(claimed) for claimed in claims])
        claim_count = np.bincount(spans.ravel(), minlength=len(taken))
        is_unambiguous = (claim_count[spans] == 1).all(axis=1)
        members = sequence.launch[spans[is_unambiguous]]
        calls = calls.claim(
            members.ravel(), sites.values(), which[is_unambiguous].repeat(length), members[:, 0].repeat(length)
        )
        if not is_unambiguous.all():
            ambiguous_sites = [site for index, site in enumerate(sites.values()) if index in which[~is_unambiguous]]
            warnings.append(
                f"{(claim_count > 1).sum():,} launches are ambiguous and stay unassigned: they match the site rules of "
                f"{_listed(ambiguous_sites)}. Tell these apart with preceded_by, followed_by or regime."
            )
        taken |= claim_count > 0
    if unused_rules:
        warnings.append(f"{len(unused_rules)} of {len(rules)} site rules match nothing: {_listed(unused_rules)}.")
    return calls, warnings


def _available_matches(positions: Ints, length: int, taken: Bools) -> Ints:
    """Returns a row of positions for each match that uses no taken launch.

    Of overlapping matches, the first is kept.
    """
    positions = positions[~taken[positions[:, None] + np.arange(length)].any(axis=1)]
    if (np.diff(positions) < length).any():
        kept: list[int] = []
        for position in positions.tolist():
            if not kept or position >= kept[-1] + length:
                kept.append(position)
        positions = np.array(kept)
    return positions[:, None] + np.arange(length)


def _listed(named: list[Site] | list[Rule]) -> str:
    items = sorted(f"{item.label} ({item.shape})" if item.shape else item.label for item in named)
    if len(items) > _MAX_NAMES_LISTED:
        items[_MAX_NAMES_LISTED:] = [f"and {len(items) - _MAX_NAMES_LISTED} more"]
    return "; ".join(items)
