"""The pages of a kernel library: an overview, a page for each family of ops, and one for each op."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import pandas as pd

from kperf.dashboard.figures import ratios, sweep, trends
from kperf.db.store import Connection
from kperf.present import implementations as present
from kperf.present.document import Heading, Table
from kperf.queries import implementations, publication
from kperf.queries.frames import Record, records
from kperf.queries.publication import Run
from kperf.site import nightly, sources
from kperf.site.pages import Block, Folded, Link, Notice, Page, Plot, Search, Stats, linked
from kperf.wording import count, speedup

SECTION = "Kernel libraries"
_OTHER_FAMILY = "other"
_MAX_LISTED = 10  # a longer table of changes or failures is folded
_FURTHEST_BEHIND = 10
_MAX_PLOTTED_OPS = 80
_OPEN_SWEEPS = 2
_CORRECTNESS = {
    "all": "Its results were checked, and are correct.",
    "some": "Only some of its results were checked for correctness.",
    "none": "Its results were not checked for correctness in this run.",
}
_NAMES = ["op", "workload", "dtype"]
_CHANGE_COLUMNS = [*_NAMES, "base_us", "time_us", "change_pct", "low_pct", "high_pct", "recent_times", "ratio"]
_BEHIND_COLUMNS = [*_NAMES, "ratio", "time_us", "best_other", "best_other_us", "sol_pct", "bound"]
_CHANGE_KEYS = ("verdict", "base_us", "change_pct", "low_pct", "high_pct", "recent_times")


class Library:
    """Builds the pages of one run."""

    def __init__(
        self, connection: Connection, run: Run, workloads: pd.DataFrame, runs: list[Record], include_private: bool
    ) -> None:
        """`runs` are the run and its repeats."""
        self._key = f"library-{run.id}"
        self._runs = runs
        self._stamp = sources.stamp(runs)
        self._night = nightly.of_run(connection, run)
        self._table = workloads
        wide, self._alternatives = implementations.widened(workloads)
        self._rows = [row | self._change(row) for row in records(wide)]
        self._include_private = include_private
        self._by_op: dict[str, list[Record]] = defaultdict(list)
        for row in self._rows:
            self._by_op[row["op"]].append(row)
        self._failed_tests: dict[str | None, list[Record]] = defaultdict(list)
        for test in self._night.failed_tests:
            self._failed_tests[test["op"]].append(test)
        # An op whose benchmarks all crashed keeps its page, so that links to it lead to the reason.
        self._ops = list(dict.fromkeys([*self._by_op, *filter(None, self._failed_tests)]))
        known = publication.families(connection, run.id, self._ops)
        self._family_of = {op: known.get(op, _OTHER_FAMILY) for op in self._ops} if known else {}
        self._op_rows = self._summaries({op: op for op in self._ops})
        self._family_rows = self._summaries(self._family_of) if known else {}
        self._sweeps = defaultdict(list)
        for size_sweep in implementations.sweeps(connection, run.name):
            if any(row["impl"] == run.subject for row in size_sweep.rows):
                self._sweeps[size_sweep.op].append(size_sweep)
        self.run_name = str(run.name)
        self.title = " on ".join(filter(None, (run.subject or run.series, ", ".join(self._stamp.gpus))))

    def _change(self, row: Record) -> Record:
        compared = self._night.changes.get(row["id"], {}) if row["id"] else {}
        change = {key: compared.get(key) for key in _CHANGE_KEYS}
        has_changed = change["verdict"] in ("slower", "faster")
        has_trend = len(change["recent_times"] or ()) > 1 and row["correct"] is not False
        return change | {
            "recent_times": change["recent_times"] if has_trend else None,
            "latest_change_pct": change["change_pct"] if has_changed else None,
        }

    def pages(self, opening: Sequence[Block], is_one_of_several: bool) -> list[Page]:
        suffix = f" · {self.title}" if is_one_of_several else ""
        return [
            self._overview(opening),
            *(self._family_page(family, suffix) for family in self._family_rows),
            *(self._op_page(op, suffix) for op in self._ops),
        ]

    def _op_key(self, op: str | None) -> str | None:
        return op and f"{self._key}/op/{op}"

    def _family_key(self, family: str) -> str:
        return f"{self._key}/family/{family}"

    def _by_op_table(self, rows: list[Record], columns: Sequence[str]) -> Table:
        return linked(Table.of(rows, columns), "op", (self._op_key(row["op"]) for row in rows))

    def _overview(self, opening: Sequence[Block]) -> Page:
        standing = present.standing(self._table) if self._rows else ["No workload has a time."]
        whole = self._summaries(dict.fromkeys(self._ops, "")).get("", {})
        blocks = [*opening, _stats(whole, self._rows, self._night.failed_tests), *standing]
        blocks += [Heading("Regressions and failures"), *self._night.notices, *self._problems(self._rows, None)]
        if self._night.skipped_tests:
            blocks.append(f"The run skipped {count(self._night.skipped_tests, 'test')}.")
        if self._family_of:
            blocks += self._families()
        else:
            blocks += _ratio_plot(self._rows)
        behind = sorted((row for row in self._rows if row["ratio_band"] == "behind"), key=lambda row: row["ratio"])
        if behind:
            blocks += [Heading("Furthest behind"), self._by_op_table(behind[:_FURTHEST_BEHIND], _BEHIND_COLUMNS)]
        blocks += [*self._op_summaries(), *sources.files(self._runs)]
        summary = " ".join([*standing, *(notice.text for notice in self._night.notices[:1] if notice.kind != "info")])
        return Page(self._key, self.title, self._stamp, blocks, summary=summary, section=SECTION)

    def _problems(self, rows: list[Record], ops: Sequence[str] | None) -> list[Block]:
        """Returns the tables of what failed or changed among these rows, and in the tests of these ops or of all."""
        failed = (
            self._night.failed_tests if ops is None else [test for op in ops for test in self._failed_tests.get(op, ())]
        )
        test_columns = ["op", "test", "suite", "outcome", *(["message"] if self._include_private else [])]
        wrong = [row for row in rows if row["ratio_band"] == "wrong"]
        by_size = sorted(rows, key=lambda row: -abs(row["change_pct"] or 0))
        groups = [
            ("Slower than before", [row for row in by_size if row["verdict"] == "slower"], _CHANGE_COLUMNS),
            ("Wrong results", wrong, [*_NAMES, "time_us"]),
            ("Failed tests", failed, test_columns),
            ("Faster than before", [row for row in by_size if row["verdict"] == "faster"], _CHANGE_COLUMNS),
        ]
        blocks: list[Block] = []
        for title, listed, columns in groups:
            if listed:
                blocks += [Heading(f"{title} ({len(listed):,})", 3), self._by_op_table(listed[:_MAX_LISTED], columns)]
            if rest := listed[_MAX_LISTED:]:
                blocks.append(Folded(f"The other {len(rest):,}", self._by_op_table(rest, columns)))
        return blocks

    def _summaries(self, group_of: dict[str, str]) -> dict[str, Record]:
        """Returns a summary for each group of ops, by name. A group that has no times gets one too."""
        grouped = self._table.assign(op=self._table["op"].map(group_of))
        summaries = {row["op"]: row for row in records(implementations.per_op(grouped))}
        failed = Counter(group_of[test["op"]] for test in self._night.failed_tests if test["op"])
        slower = Counter(group_of[row["op"]] for row in self._rows if row["verdict"] == "slower")
        empty = dict.fromkeys(present.SUMMARY_COLUMNS)
        return {
            name: summaries.get(name, empty) | {"op": name, "failed": failed.get(name), "slower": slower.get(name)}
            for name in sorted(set(group_of.values()), key=str.casefold)
        }

    def _families(self) -> list[Block]:
        sizes = Counter(self._family_of.values())
        rows = [row | {"family": family, "ops": sizes[family]} for family, row in self._family_rows.items()]
        table = Table.of(rows, ["family", "ops", *present.SUMMARY_COLUMNS[1:], "slower", "failed"])
        by_family = [row | {"family": self._family_of[row["op"]]} for row in self._rows]
        return [
            Heading("Families"),
            linked(table, "family", map(self._family_key, self._family_rows)),
            *_ratio_plot(sorted(by_family, key=lambda row: row["family"]), "family"),
        ]

    def _op_summaries(self) -> list[Block]:
        rows = [
            row | {"family": self._family_of.get(op), "checked": _checked(self._by_op.get(op, []))}
            for op, row in self._op_rows.items()
        ]
        table = self._by_op_table(rows, ["op", "family", "checked", *present.SUMMARY_COLUMNS[1:], "slower", "failed"])
        return [Heading("Ops"), present.BANDS, Search("Find an op"), table]

    def _family_page(self, family: str, suffix: str) -> Page:
        ops = sorted((op for op in self._ops if self._family_of[op] == family), key=str.casefold)
        rows = [row for op in ops for row in self._by_op.get(op, ())]
        failed = [test for op in ops for test in self._failed_tests.get(op, ())]
        blocks = [_stats(self._family_rows[family], rows, failed), *self._problems(rows, ops), *_ratio_plot(rows)]
        blocks += [Heading("Workloads"), present.BANDS, Search("Find an op, workload or dtype")]
        for op in ops:
            if op_rows := self._by_op.get(op):
                blocks += [Link(op, f"{self._op_key(op)}"), _workloads(op_rows, self._alternatives)]
        return Page(self._family_key(family), family + suffix, self._stamp, blocks, self._key, is_digest=True)

    def _op_page(self, op: str, suffix: str) -> Page:
        rows = self._by_op.get(op, [])
        failed = self._failed_tests.get(op, [])
        blocks: list[Block] = [_stats(self._op_rows[op], rows, failed)]
        if any(row["correct"] is False for row in rows):
            blocks.append(Notice("This op gives wrong results. Those rows are neither ranked nor plotted.", "bad"))
        elif rows:
            blocks.append(_CORRECTNESS[_checked(rows)])
        if rows:
            blocks += [_workloads(rows, self._alternatives), present.BANDS]
        blocks += self._problems([], [op])
        if with_trends := [row for row in rows if row["recent_times"]]:
            blocks += [Heading("Trend"), Plot("", trends.figure(with_trends), trends.CAPTION)]
        plots = [Plot(present.sweep_title(each), sweep.figure(each)) for each in self._sweeps.get(op, ())]
        if plots:
            blocks += [Heading("Time against size"), *plots[:_OPEN_SWEEPS]]
            blocks += [Folded(plot.title, plot._replace(title="")) for plot in plots[_OPEN_SWEEPS:]]
        parent = self._family_key(self._family_of[op]) if self._family_of else self._key
        return Page(f"{self._op_key(op)}", op + suffix, self._stamp, blocks, parent)


def _checked(rows: list[Record]) -> str:
    """Returns how many of the rows were checked for correctness, as a word."""
    checked = sum(row["correct"] is not None for row in rows)
    return "none" if not checked else "all" if checked == len(rows) else "some"


def _stats(summary: Record, rows: list[Record], failed_tests: list[Record]) -> Stats:
    bands = Counter(row["ratio_band"] for row in rows)
    geomean = summary.get("geomean_ratio")
    items = [("Workloads", f"{len(rows):,}", ""), *([("Geomean ratio", speedup(geomean), "")] if geomean else [])]
    counts = [
        ("Ahead", bands["ahead"], "good"),
        ("Level", bands["level"], ""),
        ("Behind", bands["behind"], "bad"),
        ("At the ceiling", sum(row["sol_band"] == "at ceiling" for row in rows), ""),
    ]
    only_if_any = [
        ("Not rated", bands["not rated"], "soft"),
        ("No time", bands[implementations.MISSING], "soft"),
        ("Regressions", sum(row["verdict"] == "slower" for row in rows), "bad"),
        ("Wrong results", bands["wrong"], "bad"),
        ("Failed tests", len(failed_tests), "bad"),
    ]
    counts += [item for item in only_if_any if item[1]]
    return Stats([*items, *((title, f"{number:,}", kind if number else "") for title, number, kind in counts)])


def _ratio_plot(rows: list[Record], by: str = "op") -> list[Block]:
    rated = [row for row in rows if row["ratio"] and row["ratio_band"] != "wrong"]
    if not rated or len({row[by] for row in rated}) > _MAX_PLOTTED_OPS:
        return []
    return [Plot("", ratios.figure(rated, by), "Each point is a workload.")]


def _workloads(rows: list[Record], alternatives: list[str]) -> Table:
    """Returns one op's table, with the ratio first. A SOL's colour shows its band, unless that is a warning."""
    leading = ["workload", "shape", "dtype", "ratio", "ratio_band"]
    leading += ["hardware"] if len({row["hardware"] for row in rows} - {None}) > 1 else []
    hidden = ["op"] if any(row["sol_band"] == "suspect" for row in rows) else ["op", "sol_band"]
    figures = [name for name in present.workload_columns(alternatives) if name not in (*leading, *hidden)]
    shown = [row | {"shape": _dimensions(row)} for row in rows]
    return Table.of(shown, [*leading, *figures, "recent_times", "latest_change_pct"])


def _dimensions(row: Record) -> str:
    """Returns what the shape adds to the op, the workload's name and the dtype."""
    named = row["workload"].split()
    words = (word for word in row["shape"].split() if word not in named and not word.startswith(("op=", "dtype=")))
    return " ".join(words).removeprefix("shape=")
