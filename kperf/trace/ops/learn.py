"""Learns site rules from an attributed trace, and writes them as TOML for people to review."""

import json
import re
from collections import defaultdict
from dataclasses import replace

import numpy as np

from kperf.trace import vocabulary
from kperf.trace.analysis import Analysis
from kperf.trace.arrays import group, split, totals
from kperf.trace.ops.site_rules import Pattern, Rule
from kperf.trace.ops.sites import StreamOrder
from kperf.trace.tables import NEVER, NONE, Ints, Symbol

_REACH = 8  # the most neighbours that a rule may name
# (before, after), fewest first; what came before is the better guide to what a launch is.
_CONTEXTS = sorted(
    ((before, after) for before in range(_REACH + 1) for after in range(_REACH + 1 - before)),
    key=lambda context: context[0] + 3.5 * context[1],
)
_LARGE_PCT = 1  # of the GPU time. A kernel with a tenth of that is listed if it repeats within a step
_HEADER = """\
# Site rules for `kperf ingest --sites`. A rule matches consecutive launches on one stream.
# In a kernel's name (full or short) and grid, * and ? are wildcards.
"""


class _Learner:
    def __init__(self, analysis: Analysis) -> None:
        self.found = analysis
        self.symbols = analysis.trace.symbols
        self.sequence = StreamOrder(analysis.trace, analysis.lane)
        self.site = analysis.calls.site[self.sequence.launch]
        self.regime = analysis.placed.regime[self.sequence.launch]
        self.main = np.bincount(self.regime, analysis.own[self.sequence.launch]).argmax()  # with the most time
        self.annotated = np.array([site.kind == "op" for site in analysis.calls.sites])[self.site]
        self.call, first = group(analysis.calls.leader[self.sequence.launch])
        self.first = first
        self.length = np.bincount(self.call)
        last = np.zeros(len(first), np.int64)
        np.maximum.at(last, self.call, np.arange(len(self.call)))
        self.unbroken = (last - first + 1 == self.length) & (self.sequence.stream[first] == self.sequence.stream[last])
        self.notes: list[str] = []

    def rules(self) -> list[Rule]:
        is_op = self.annotated[self.first]
        for site in np.unique(self.site[self.first[is_op & ~self.unbroken]]).tolist():
            label = self.found.calls.sites[site].label
            self.notes.append(f"Some calls of {label} span streams or enclose other launches; no rule covers those.")
        usable = np.flatnonzero(is_op & self.unbroken)
        kinds = []
        for length, rows in split(self.length[usable]).items():
            places = self.first[usable[rows]]
            kind, _ = group(self.site[places], *(self.sequence.symbol[places + offset] for offset in range(length)))
            kinds += [(places[same], length) for same in split(kind).values()]
        kinds.sort(key=lambda kind: np.where(self.regime[kind[0]] == self.main, kind[0], kind[0] + NEVER // 2).min())
        worthy = [kind for kind in kinds if self._is_worth_a_rule(*kind)]
        if len(worthy) < len(kinds):
            self.notes.append(f"{len(kinds) - len(worthy):,} small calls of PyTorch's ops have no shapes, and no rule.")
        return list(dict.fromkeys(rule for places, length in worthy for rule in self._rules_for(places, length)))

    def _is_worth_a_rule(self, places: Ints, length: int) -> bool:
        site = self.found.calls.sites[self.site[places[0]]]
        own = self.found.own[self.sequence.launch]
        if "::" not in site.label or not site.shape.startswith("grid="):
            return True
        return bool(100 * sum(own[places + offset].sum() for offset in range(length)) >= _LARGE_PCT * own.sum())

    def _rules_for(self, places: Ints, length: int) -> list[Rule]:
        """Rules that match these calls, which share a site and a sequence of launches, and no rival."""
        site = self.found.calls.sites[self.site[places[0]]]
        symbols = self.sequence.symbol[places[0] : places[0] + length].tolist()
        rule = Rule(site.label, site.shape, self._patterns(symbols))
        rivals = self.sequence.places(symbols[:1])
        for offset, symbol in enumerate(symbols):
            rivals = rivals[self.sequence.at(rivals, offset) == symbol]
        call = self.call[rivals]
        in_longer_call = (call == self.call[rivals + length - 1]) & (self.length[call] > length) & self.unbroken[call]
        rivals = np.setdiff1d(rivals[~in_longer_call], places)
        if not len(rivals):
            return [rule]
        # Unannotated launches that look the same in every way are taken for more calls of this op.
        for others in (rivals, rivals[self.annotated[rivals]]):
            if told := self._by_neighbours(rule, places, others):
                return told
        own = set(self.regime[places].tolist())
        theirs = set(self.regime[rivals[self.annotated[rivals]]].tolist())
        if not own & theirs:
            return [replace(rule, regime=self.found.placed.names[regime]) for regime in sorted(own)]
        self.notes.append(f"No neighbour tells {site.label} ({site.shape}) from another op; both stay unassigned.")
        return [rule]

    def _by_neighbours(self, rule: Rule, places: Ints, rivals: Ints) -> list[Rule]:
        length = len(rule.launches)
        pending = self._windows(places, length)
        others = self._windows(rivals, length)
        told: list[Rule] = []
        while pending:
            best: tuple[int, int, int, set[tuple[int, ...]]] = (0, 0, 0, set())
            for before, after in _CONTEXTS:
                part = slice(_REACH - before, _REACH + after)
                free = {w[part] for w in pending if NONE not in w[part]} - {w[part] for w in others}
                covered = sum(w[part] in free for w in pending)
                if covered > best[0]:
                    best = (covered, before, after, free)
            covered, before, after, free = best
            if not covered:
                # A call at the very edge of the trace has too few neighbours to matter.
                return told if all(NONE in w for w in pending) else []
            told += [
                replace(rule, preceded_by=self._patterns(w[:before]), followed_by=self._patterns(w[before:]))
                for w in sorted(free)
            ]
            pending = {w for w in pending if w[_REACH - before : _REACH + after] not in free}
        return told

    def _windows(self, places: Ints, length: int) -> set[tuple[int, ...]]:
        columns = [self.sequence.at(places, offset) for offset in (*range(-_REACH, 0), *range(length, length + _REACH))]
        _, first = group(*columns)
        return set(zip(*(column[first].tolist() for column in columns), strict=True))

    def _patterns(self, symbols: list[int] | tuple[int, ...]) -> tuple[Pattern, ...]:
        return tuple(self._pattern(self.symbols[index]) for index in symbols)

    def _pattern(self, symbol: Symbol) -> Pattern:
        """A Tensile kernel's name is cut after its tile, where that tells it from the others."""
        name = symbol.name
        if (match := re.match(r"Cijk_.*?_MT\d+x\d+x\d+_", name)) and len(
            {s.name for s in self.symbols if s.name.startswith(match[0])}
        ) == 1:
            name = f"{match[0]}*"
        return Pattern(name, symbol.grid or None, symbol.bytes)

    def blanks(self) -> list[str]:
        """An entry to fill in for each call that has no op, in the order of launch. A layer's calls stand once.

        A product that serves several weights gets an entry for each launch that it follows.
        """
        own = self.found.own[self.sequence.launch]
        sequence = self.sequence
        parts = [vocabulary.part_of(symbol.name) if symbol.kind == "kernel" else symbol.kind for symbol in self.symbols]
        is_rest, is_product = (
            np.array([part.endswith(end) for part in parts] + [False]) for end in ("_rest", "product")
        )
        is_wanted = [symbol.kind == "kernel" and not vocabulary.is_collective(symbol.name) for symbol in self.symbols]
        places = np.flatnonzero(~self.annotated & np.array(is_wanted)[sequence.symbol])
        places = places[~is_rest[sequence.symbol[places]] | (sequence.at(places, -1) == NONE)]
        symbol = sequence.symbol[places]
        following = sequence.at(places, 1)
        rest = np.where(is_rest[following], following, NONE)
        spent = own[places] + np.where(rest == NONE, 0, own[np.minimum(places + 1, len(own) - 1)])
        before = self._telling(symbol, np.where(is_product[symbol], sequence.at(places, -1), NONE), spent)
        kind, first = group(symbol, rest, before)
        shares = 100 * totals(kind, spent, len(first)) / own.sum()
        counts = np.bincount(kind)
        steps = max(len(np.unique(self.found.placed.step)) - 1, 1)
        is_listed = (shares >= _LARGE_PCT) | ((counts >= 2 * steps) & (shares >= _LARGE_PCT / 10))
        began = self._order(kind, places)
        entries = []
        for each in sorted(np.flatnonzero(is_listed).tolist(), key=began.__getitem__):
            at = first[each]
            launches, earlier = (
                [s for s in own_symbols if s != NONE] for own_symbols in ((symbol[at], rest[at]), (before[at],))
            )
            rule = Rule(self.found.calls.sites[self.site[places[at]]].label, "op=", self._patterns(launches))
            mean_us = spent[kind == each].mean() / 1e3
            comment = f"{shares[each]:.1f} % of the GPU time, {counts[each]:,} calls of {mean_us:,.1f} µs"
            entries.append(_comment(comment) + _toml(replace(rule, preceded_by=self._patterns(earlier))))
        if left := int((~is_listed).sum()):
            entries.append(
                _comment(
                    f"{left:,} smaller kernels, with {shares[~is_listed].sum():.1f} % of the GPU time, are not listed."
                )
            )
        return entries

    @staticmethod
    def _telling(symbol: Ints, before: Ints, spent: Ints) -> Ints:
        """The launch before each, where its kernel takes clearly different times after different ones."""
        found = np.full(len(symbol), NONE)
        for rows in split(symbol).values():
            times = [np.median(spent[rows[same]]) for same in split(before[rows]).values()]
            if max(times) > 1.2 * min(times):
                found[rows] = before[rows]
        return found

    def _order(self, kind: Ints, places: Ints) -> list[int]:
        """When each kind is first launched in the regime with the most time, or else at all."""
        start = self.found.trace.launches.start[self.sequence.launch[places]]
        began = np.full(kind.max(initial=-1) + 1, NEVER)
        np.minimum.at(
            began, kind, start - start.min(initial=0) + np.where(self.regime[places] == self.main, 0, NEVER // 2)
        )
        return list(began.tolist())


def _quoted(value: object) -> str:
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def _comment(text: str) -> str:
    return "# " + "".join(char if char.isprintable() else " " for char in text) + "\n"


def _toml(rule: Rule) -> str:
    key, shape = ("op", rule.shape[3:]) if rule.shape.startswith("op=") else ("shape", rule.shape)
    lines = ["[[site]]", f"label = {_quoted(rule.label)}", f"{key} = {_quoted(shape)}"]
    if rule.regime is not None:
        lines.append(f"regime = {_quoted(rule.regime)}")
    for name in ("preceded_by", "launches", "followed_by"):
        tables = [
            ", ".join(f"{field} = {_quoted(value)}" for field, value in pattern._asdict().items() if value is not None)
            for pattern in getattr(rule, name)
        ]
        if tables:
            lines += [f"{name} = [", *(f"    {{ {table} }}," for table in tables), "]"]
    return "\n".join(lines) + "\n"


def site_rules(analysis: Analysis) -> str:
    learner = _Learner(analysis)
    by_label = defaultdict(list)
    for rule in learner.rules():
        by_label[rule.label].append(_toml(rule))
    parts = [_HEADER + "".join(map(_comment, learner.notes)), *(text for texts in by_label.values() for text in texts)]
    if blanks := learner.blanks():
        advice = (
            'These kernels have no op. Fill one in (op = "gemm M=2 N=4096 K=4096 dtype=bf16"); the rest are ignored.'
        )
        parts += [_comment(advice), *blanks]
    return "\n".join(parts)
