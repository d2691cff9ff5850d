"""Builds the pages for comparisons and histories."""

from itertools import groupby

import pandas as pd

from kperf.compare.history import SERIES, UNCONFIRMED, WRONG, has_step, has_wrong_result
from kperf.compare.run_comparison import Comparison, Runs
from kperf.compare.totals import BUSY_TIME, WALL_TIME, WITH_OUTLIERS
from kperf.present import step_diff
from kperf.present.columns import cell
from kperf.present.document import Block, Heading, Table
from kperf.present.kernels import known, varying
from kperf.queries.frames import Record, records
from kperf.stats.difference import MIN_RUNS
from kperf.wording import count, first_few, place, short_shape

VERDICT_COLUMNS = ["base_us", "new_us", "change_pct", "low_pct", "high_pct", "verdict"]
HISTORY_COLUMNS = ["commit_sha", "run", "runs", "time_us", "min_us", "max_us", "step", "change_pct", "result"]
_NOTABLE_VERDICTS = ("wrong", "slower", "faster")  # worst first
_MAX_NAMED_ROWS = 4
_MAX_NAMED_RUNS = 6
_MAX_HISTORY_ROWS = 12  # a longer series shows its change points and its newest commits
_MAX_STEADY_SERIES = 4  # if more have no change point, each gets only one line
_LEADING_RUNS = 3  # of a longer list, these and the last one are named
_TOTAL_NAMES = {WALL_TIME: "The step", WITH_OUTLIERS: "The step with its outliers"}


def _run_names(runs: Runs, all_runs: Runs) -> str:
    """Returns the number and names of the runs. Versions of one run are distinguished by their commits."""
    has_versions = len({run.name for run in all_runs}) < len(all_runs)
    names = [
        f"{run.name} at {cell('commit_sha', run.commit_sha)}" if has_versions and run.commit_sha else run.name
        for run in runs
    ]
    if len(names) > _MAX_NAMED_RUNS:
        names = [*names[:_LEADING_RUNS], "…", names[-1]]
    return f"{count(len(runs), 'run')}: {', '.join(names)}"


def sides(comparison: Comparison) -> str:
    new, base = (_run_names(runs, comparison.base + comparison.new) for runs in (comparison.new, comparison.base))
    return f"New ({new}) against base, the reference ({base})."


def method(comparison: Comparison) -> str:
    rules = comparison.terms.rules
    return (
        f"The intervals (from, to) hold for all rows together at {100 * (1 - rules.alpha):g} % confidence. "
        f"A row is faster or slower if its whole interval is beyond {rules.min_change_pct:g} % and one timer tick, "
        "and the same if its whole interval is within that."
    )


def tally(rows: pd.DataFrame) -> str:
    return ", ".join(f"{number:,} {verdict}" for verdict, number in rows["verdict"].value_counts().items()) or "No rows"


def comparison_columns(rows: pd.DataFrame) -> list[str]:
    context = varying(rows, *(name for name in ("program", "regime", "phase", "workload") if name in rows))
    if "workload" in context and all((row["workload"] or "") in row["shape"] for row in records(rows)):
        context.remove("workload")
    return [
        *context,
        "label",
        "shape",
        "impl",
        *VERDICT_COLUMNS,
        *known(rows, "step_effect_us"),
        "repeats_faster",
        "note",
    ]


def step_columns(steps: pd.DataFrame) -> list[str]:
    return [*varying(steps, "program"), "regime", "label", *VERDICT_COLUMNS, "note"]


def steps(comparison: Comparison) -> list[Block]:
    table = Table.of(records(comparison.steps), step_columns(comparison.steps))
    return [Heading("Totals, judged separately:", 3), table] if len(comparison.steps) else []


def row_names(rows: list[Record], among: list[Record]) -> list[tuple[str, str]]:
    """Returns each row's label, and the words that distinguish it from the other rows with that label."""

    def words(row: Record) -> list[str]:
        parts = (row.get(name) for name in ("program", "regime", "phase", "impl", "workload"))
        return " ".join([*filter(None, parts), short_shape(row["shape"] or "")]).split()

    names = []
    for row in rows:
        namesakes = [words(other) for other in among if other["label"] == row["label"]]
        distinctive = dict.fromkeys(word for word in words(row) if not all(word in other for other in namesakes))
        names.append((row["label"], " ".join(distinctive)))
    return names


def changed(table: pd.DataFrame) -> list[Record]:
    """Returns the rows that are wrong, slower or faster, in that order."""
    return [row for verdict in _NOTABLE_VERDICTS for row in records(table[table["verdict"] == verdict])]


def verdicts(comparison: Comparison) -> list[tuple[str, str]]:
    """Returns the sentences that a comparison opens with, each preceded by its verdict."""
    sentences = [("unknown", "There are too few runs for a verdict.")] if comparison.too_few else []
    all_rows = records(comparison.rows)
    for verdict in _NOTABLE_VERDICTS:
        rows = [row for row in all_rows if row["verdict"] == verdict]
        named_rows = rows[:_MAX_NAMED_ROWS]
        for row, name in zip(named_rows, row_names(named_rows, all_rows), strict=True):
            sentences.append((verdict, _verdict_sentence(" ".join(name).strip(), row)))
        if len(rows) > _MAX_NAMED_ROWS:
            sentences.append((verdict, f"In all, {len(rows):,} rows are {verdict}."))
    if not sentences:
        sentences.append(("same", "No row was found faster or slower."))
    totals = [row for row in records(comparison.steps) if row["label"] != BUSY_TIME and row["low_pct"] is not None]
    for row in totals[:_MAX_NAMED_ROWS]:
        subject = _TOTAL_NAMES.get(row["label"], "The GPU time")
        if len(totals) > 1 and row["regime"]:
            subject += f" of {place(row['program'], row['regime'])}"
        sentences.append((row["verdict"], _verdict_sentence(subject, row)))
    return sentences


def _verdict_sentence(name: str, row: Record) -> str:
    if row["verdict"] == "wrong":
        return f"{name} gives a wrong result."
    interval = f"({row['low_pct']:+.1f} to {row['high_pct']:+.1f} %)"
    if row["verdict"] == "unknown":
        return f"{name} has no verdict yet {interval}: it {row['note']}."
    amount = "the same" if row["verdict"] == "same" else f"{abs(row['change_pct']):.1f} % {row['verdict']}"
    return f"{name} is {amount} {interval}."


def rows_table(comparison: Comparison, rows: list[Record] | None = None) -> Table:
    return Table.of(records(comparison.rows) if rows is None else rows, comparison_columns(comparison.rows))


def evidence(comparison: Comparison, rows: list[Block] | None = None) -> list[Block]:
    """Returns the tables behind the verdicts. `rows` replaces the table of all rows."""
    clear_diffs = [block for diff in comparison.diffs if not diff.is_noise for block in step_diff.blocks(diff)]
    noisy_diffs = [block for diff in comparison.diffs if diff.is_noise for block in step_diff.blocks(diff)]
    return [
        sides(comparison),
        *clear_diffs,
        Heading(f"{tally(comparison.rows)}:", 3),
        *(rows or [rows_table(comparison)]),
        *steps(comparison),
        *noisy_diffs,
        method(comparison),
    ]


def comparison(result: Comparison, rows: list[Block] | None = None) -> list[Block]:
    return [*(text for _, text in verdicts(result)), *evidence(result, rows)]


def conclusion(comparison: Comparison) -> str:
    """Returns the summary that an experiment stores: the step, where its time changed, the gain and the verdicts."""
    summaries = [text for diff in comparison.diffs for text in step_diff.summary(diff)]
    return " ".join([*summaries, *(text for _, text in verdicts(comparison))])


def series_title(row: Record) -> str:
    parts = [row[name] for name in ("label", "shape", "impl", "regime", "phase", "hardware", "model")]
    return " · ".join(filter(None, [*parts, "timed by ncu" if row["timing"] == "ncu" else None]))


def direction(point: Record) -> str:
    return "slower" if point["change_pct"] > 0 else "faster"


def latest_news(points: list[Record]) -> str | None:
    """Returns a few words on a series whose result is wrong now, or on its last change."""
    if points[-1]["result"] == WRONG:
        return "wrong result"
    change = next((point for point in reversed(points) if point["step"]), None)
    if change is None:
        return None
    doubt = ", unconfirmed" if change["step"] == UNCONFIRMED else ""
    return f"{abs(change['change_pct']):.1f} % {direction(change)}{doubt}"


def commit_name(point: Record) -> str:
    return str(cell("commit_sha", point["commit_sha"]) or point["run"])


def wrong_results(points: list[Record]) -> list[str]:
    """Returns a sentence that names the commits with a wrong result, newest first, if there are any."""
    names = [commit_name(point) for point in reversed(points) if point["result"] == WRONG]
    if not names:
        return []
    return [
        f"It gives a wrong result at {first_few(names, _MAX_NAMED_RUNS)}. The time of a wrong result is not judged."
    ]


def series_choices(histories: list[list[Record]]) -> list[str]:
    """Returns a short title for each series: its last change, and the parts of its title that not all series share."""
    all_parts = [series_title(points[0]).split(" · ") for points in histories]
    common = set(all_parts[0]).intersection(*all_parts)
    titles: list[str] = []
    for points, parts in zip(histories, all_parts, strict=True):
        distinctive = [part for part in parts if part not in common] or parts
        title = " · ".join(map(short_shape, distinctive))
        if change := latest_news(points):
            title = f"{change}: {title}"
        titles.append(f"{title} (different kernels, {len(titles) + 1})" if title in titles else title)
    return titles


def stepped(points: list[Record]) -> list[str]:
    """Returns a sentence for each change point of a series, or one that says why there is none."""
    sentences = [
        f"It became {abs(point['change_pct']):.1f} % {direction(point)} "
        f"at {commit_name(point)} "
        f"({point['low_pct']:+.1f} to {point['high_pct']:+.1f} %)."
        + (" That is unconfirmed until it has three runs on each side." if point["step"] == UNCONFIRMED else "")
        for point in points
        if point["step"]
    ]
    if sentences:
        return sentences
    right = [point for point in points if point["result"] != WRONG]
    if len(right) < 2 or sum(point["runs"] for point in right) < 2 * MIN_RUNS:
        return ["Too few runs to find a change point: that takes three on each side."]
    return ["No change point was found."]


def basis(points: list[Record]) -> str:
    """Returns how the series is ordered and judged."""
    order = str(points[0]["order"])
    if not has_step(points) or points[0]["timing"] in ("benchmark", "record"):
        return order
    # A median moves in timer ticks, so without this note the table would seem to contradict the size of a change.
    return f"{order} The times shown are medians, but changes in traces are judged on trimmed means."


def _history_table(points: list[Record]) -> list[Block]:
    if len(points) <= _MAX_HISTORY_ROWS:
        return [Table.of(points, HISTORY_COLUMNS)]
    steps = {index for index, point in enumerate(points) if point["step"] or point["result"]}
    newest = range(len(points) - _MAX_HISTORY_ROWS // 2, len(points))
    shown = sorted({0, *steps, *(index - 1 for index in steps), *newest})
    omitted = f"{count(len(points) - len(shown), 'commit')} with no change not shown; --format csv prints them."
    return [Table.of([points[index] for index in shown], HISTORY_COLUMNS), omitted]


def _steady_row(points: list[Record]) -> Record:
    spread = {"min_us": min(point["min_us"] for point in points), "max_us": max(point["max_us"] for point in points)}
    return points[-1] | spread | {"runs": sum(point["runs"] for point in points)}


def history(table: pd.DataFrame) -> list[Block]:
    histories = [list(points) for _, points in groupby(records(table), lambda point: point["series"])]
    notable = [points for points in histories if has_step(points) or has_wrong_result(points)]
    steady = [points for points in histories if not (has_step(points) or has_wrong_result(points))]
    is_brief = len(steady) > _MAX_STEADY_SERIES
    blocks: list[Block] = []
    for points in notable if is_brief else histories:
        blocks += [
            Heading(series_title(points[0]), 3),
            *_history_table(points),
            *wrong_results(points),
            *stepped(points),
            basis(points),
        ]
    if is_brief:
        names = ["label", *varying(table, *SERIES[1:]), "runs", "time_us", "min_us", "max_us"]
        blocks += [
            Heading(f"{len(steady):,} series with no change point, each with its newest time:", 3),
            Table.of(list(map(_steady_row, steady)), names),
            "--shape picks one of them.",
        ]
    return blocks
