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

_MAX_NEIGHBOURS = 8  # that one rule may name
_FOLLOWING_COST = 3.5  # a preceding launch identifies a launch better than a following one, so it is tried first
# The numbers of neighbours (before, after) to try, cheapest first.
_CONTEXTS = sorted(
    ((before, after) for before in range(_MAX_NEIGHBOURS + 1) for after in range(_MAX_NEIGHBOURS + 1 - before)),
    key=lambda context: context[0] + _FOLLOWING_COST * context[1],
)
_LARGE_PCT = 1  # a kernel with this share of the GPU time is listed
_REPEATED_PCT = _LARGE_PCT / 10  # and so is one with this share, if it repeats within a step
_DISTINCT_TIME_RATIO = 1.2  # launches of one kernel whose times differ by more are probably different ops
_HEADER = """\
# Site rules for `kperf ingest --sites`. A rule matches consecutive launches on one stream.
# In a kernel's name (full or short) and grid, * and ? are wildcards.
"""


class _Learner:
    """Derives rules from the launches in stream order. A position is an index into that order."""

    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.symbols = analysis.trace.symbols
        self.sequence = StreamOrder(analysis.trace, analysis.lane)
        self.site = analysis.calls.site[self.sequence.launch]
        self.regime = analysis.placed.regime[self.sequence.launch]
        # the regime with the most time
        self.main = np.bincount(self.regime, analysis.own[self.sequence.launch]).argmax()
        self.annotated = np.array([site.kind == "op" for site in analysis.calls.sites])[self.site]
        self.call, first = group(analysis.calls.leader[self.sequence.launch])
        self.first = first  # per call, the position of its first launch
        self.length = np.bincount(self.call)
        last = np.zeros(len(first), np.int64)
        np.maximum.at(last, self.call, np.arange(len(self.call)))
        self.is_contiguous = (last - first + 1 == self.length) & (
            self.sequence.stream[first] == self.sequence.stream[last]
        )
        self.notes: list[str] = []

    def rules(self) -> list[Rule]:
        is_op = self.annotated[self.first]
        for site in np.unique(self.site[self.first[is_op & ~self.is_contiguous]]).tolist():
            label = self.analysis.calls.sites[site].label
            self.notes.append(f"Some calls of {label} span streams or enclose other launches; no rule covers those.")
        usable = np.flatnonzero(is_op & self.is_contiguous)
        kinds = []
        for length, rows in split(self.length[usable]).items():
            positions = self.first[usable[rows]]
            kind, _ = group(
                self.site[positions], *(self.sequence.symbol[positions + offset] for offset in range(length))
            )
            kinds += [(positions[members], length) for members in split(kind).values()]
        # List the calls of the main regime first, in launch order.
        kinds.sort(key=lambda kind: np.where(self.regime[kind[0]] == self.main, kind[0], kind[0] + NEVER // 2).min())
        kept = [kind for kind in kinds if self._is_worth_a_rule(*kind)]
        if len(kept) < len(kinds):
            self.notes.append(f"{len(kinds) - len(kept):,} small calls of PyTorch's ops have no shapes, and no rule.")
        return list(dict.fromkeys(rule for positions, length in kept for rule in self._rules_for(positions, length)))

    def _is_worth_a_rule(self, positions: Ints, length: int) -> bool:
        site = self.analysis.calls.sites[self.site[positions[0]]]
        own_ns = self.analysis.own[self.sequence.launch]
        if "::" not in site.label or not site.shape.startswith("grid="):
            return True
        return bool(
            100 * sum(own_ns[positions + offset].sum() for offset in range(length)) >= _LARGE_PCT * own_ns.sum()
        )

    def _rules_for(self, positions: Ints, length: int) -> list[Rule]:
        """Returns rules that match these calls, which share a site and a sequence of launches, and no other op."""
        site = self.analysis.calls.sites[self.site[positions[0]]]
        symbols = self.sequence.symbol[positions[0] : positions[0] + length].tolist()
        rule = Rule(site.label, site.shape, self._patterns(symbols))
        rivals = self.sequence.positions(symbols[:1])
        for offset, symbol in enumerate(symbols):
            rivals = rivals[self.sequence.at(rivals, offset) == symbol]
        call = self.call[rivals]
        in_longer_call = (
            (call == self.call[rivals + length - 1]) & (self.length[call] > length) & self.is_contiguous[call]
        )
        rivals = np.setdiff1d(rivals[~in_longer_call], positions)
        if not len(rivals):
            return [rule]
        # If nothing distinguishes the unannotated rivals from these calls, they are treated as more calls of this op.
        for others in (rivals, rivals[self.annotated[rivals]]):
            if rules := self._by_neighbours(rule, positions, others):
                return rules
        regimes = set(self.regime[positions].tolist())
        rival_regimes = set(self.regime[rivals[self.annotated[rivals]]].tolist())
        if not regimes & rival_regimes:
            return [replace(rule, regime=self.analysis.placed.names[regime]) for regime in sorted(regimes)]
        self.notes.append(f"No neighbour separates {site.label} ({site.shape}) from another op; both are left out.")
        return [rule]

    def _by_neighbours(self, rule: Rule, positions: Ints, rivals: Ints) -> list[Rule]:
        """Returns variants of the rule whose neighbours match `positions` but no rival, or [] if there are none."""
        length = len(rule.launches)
        pending = self._windows(positions, length)
        rival_windows = self._windows(rivals, length)
        rules: list[Rule] = []
        while pending:
            best: tuple[int, int, int, set[tuple[int, ...]]] = (0, 0, 0, set())
            for before, after in _CONTEXTS:
                part = slice(_MAX_NEIGHBOURS - before, _MAX_NEIGHBOURS + after)
                unique = {window[part] for window in pending if NONE not in window[part]} - {
                    window[part] for window in rival_windows
                }
                covered = sum(window[part] in unique for window in pending)
                if covered > best[0]:
                    best = (covered, before, after, unique)
            covered, before, after, unique = best
            if not covered:
                # A call at the very edge of the trace has too few neighbours to matter.
                return rules if all(NONE in window for window in pending) else []
            rules += [
                replace(rule, preceded_by=self._patterns(window[:before]), followed_by=self._patterns(window[before:]))
                for window in sorted(unique)
            ]
            pending = {
                window for window in pending if window[_MAX_NEIGHBOURS - before : _MAX_NEIGHBOURS + after] not in unique
            }
        return rules

    def _windows(self, positions: Ints, length: int) -> set[tuple[int, ...]]:
        columns = [
            self.sequence.at(positions, offset)
            for offset in (*range(-_MAX_NEIGHBOURS, 0), *range(length, length + _MAX_NEIGHBOURS))
        ]
        _, first = group(*columns)
        return set(zip(*(column[first].tolist() for column in columns), strict=True))

    def _patterns(self, symbols: list[int] | tuple[int, ...]) -> tuple[Pattern, ...]:
        return tuple(self._pattern(self.symbols[index]) for index in symbols)

    def _pattern(self, symbol: Symbol) -> Pattern:
        """Returns the pattern for a symbol. A Tensile kernel's name is cut after its tile size, if that is unique."""
        name = symbol.name
        if tile := re.match(r"Cijk_.*?_MT\d+x\d+x\d+_", name):
            same_tile = {other.name for other in self.symbols if other.name.startswith(tile[0])}
            if len(same_tile) == 1:
                name = f"{tile[0]}*"
        return Pattern(name, symbol.grid or None, symbol.bytes)

    def blanks(self) -> list[str]:
        """Returns an entry to fill in for each call that has no op, in launch order. A layer's calls are listed once.

        A GEMM kernel that serves several weights gets one entry for each kernel that precedes it.
        """
        own_ns = self.analysis.own[self.sequence.launch]
        sequence = self.sequence
        parts = [vocabulary.part_of(symbol.name) if symbol.kind == "kernel" else symbol.kind for symbol in self.symbols]
        # A follow-up, such as a split-K reduction, belongs to the previous launch. The extra element is for NONE.
        is_follow_up = np.array([part.endswith("_rest") for part in parts] + [False])
        is_gemm = np.array([part.endswith("product") for part in parts] + [False])
        is_wanted = [symbol.kind == "kernel" and not vocabulary.is_collective(symbol.name) for symbol in self.symbols]
        positions = np.flatnonzero(~self.annotated & np.array(is_wanted)[sequence.symbol])
        positions = positions[~is_follow_up[sequence.symbol[positions]] | (sequence.at(positions, -1) == NONE)]
        symbol = sequence.symbol[positions]
        following = sequence.at(positions, 1)
        follow_up = np.where(is_follow_up[following], following, NONE)
        call_ns = own_ns[positions] + np.where(follow_up == NONE, 0, own_ns[np.minimum(positions + 1, len(own_ns) - 1)])
        before = self._distinguishing_predecessor(
            symbol, np.where(is_gemm[symbol], sequence.at(positions, -1), NONE), call_ns
        )
        kind, first = group(symbol, follow_up, before)
        shares = 100 * totals(kind, call_ns, len(first)) / own_ns.sum()
        counts = np.bincount(kind)
        steps = max(len(np.unique(self.analysis.placed.step)) - 1, 1)
        is_listed = (shares >= _LARGE_PCT) | ((counts >= 2 * steps) & (shares >= _REPEATED_PCT))
        first_start = self._listing_order(kind, positions)
        entries = []
        for index in sorted(np.flatnonzero(is_listed).tolist(), key=first_start.__getitem__):
            example = first[index]
            launches = [code for code in (symbol[example], follow_up[example]) if code != NONE]
            earlier = [] if before[example] == NONE else [before[example]]
            rule = Rule(self.analysis.calls.sites[self.site[positions[example]]].label, "op=", self._patterns(launches))
            mean_us = call_ns[kind == index].mean() / 1e3
            comment = f"{shares[index]:.1f} % of the GPU time, {counts[index]:,} calls of {mean_us:,.1f} µs"
            entries.append(_comment(comment) + _toml(replace(rule, preceded_by=self._patterns(earlier))))
        if unlisted := int((~is_listed).sum()):
            share = shares[~is_listed].sum()
            entries.append(
                _comment(f"{unlisted:,} smaller kernels, with {share:.1f} % of the GPU time, are not listed.")
            )
        return entries

    @staticmethod
    def _distinguishing_predecessor(symbol: Ints, before: Ints, call_ns: Ints) -> Ints:
        """Returns the kernel before each launch if the launch's time clearly depends on it, and otherwise NONE."""
        predecessor = np.full(len(symbol), NONE)
        for rows in split(symbol).values():
            times = [np.median(call_ns[rows[members]]) for members in split(before[rows]).values()]
            if max(times) > _DISTINCT_TIME_RATIO * min(times):
                predecessor[rows] = before[rows]
        return predecessor

    def _listing_order(self, kind: Ints, positions: Ints) -> list[int]:
        """Returns a sort key for each kind of call: its first launch in the main regime, or else its first anywhere."""
        start = self.analysis.trace.launches.start[self.sequence.launch[positions]]
        first_start = np.full(kind.max(initial=-1) + 1, NEVER)
        penalty = np.where(self.regime[positions] == self.main, 0, NEVER // 2)
        np.minimum.at(first_start, kind, start - start.min(initial=0) + penalty)
        return list(first_start.tolist())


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
    """Returns the text of a site rules file for the trace, with blank entries for the kernels that have no op."""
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
