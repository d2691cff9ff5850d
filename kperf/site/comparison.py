"""The page of a comparison of two sets of runs."""

from kperf.compare.run_comparison import Comparison
from kperf.dashboard.figures import intervals
from kperf.present import changes
from kperf.present.document import Table
from kperf.queries.frames import Record, records
from kperf.site.pages import Block, Folded, Page, Plot, Stamp
from kperf.wording import count

_OPEN_ROWS = 30


def plot(rows: list[Record], min_change_pct: float) -> list[Block]:
    figure, omitted = intervals.figure(rows, min_change_pct)
    caption = f"The table also has {count(omitted, 'smaller row')}." if omitted else ""
    return [Plot("", figure, caption)] if figure["data"] else []


def page(comparison: Comparison, stamp: Stamp) -> Page:
    """Of a long table, only the rows that changed are open."""
    blocks: list[Block]
    if len(comparison.rows) <= _OPEN_ROWS:
        blocks = [*changes.comparison(comparison)]
    else:
        changed = changes.changed(comparison.rows)[:_OPEN_ROWS]
        shown: Table | str = changes.rows_table(comparison, changed) if changed else "No row is known to have changed."
        every_row = Folded(f"All {len(comparison.rows):,} rows", changes.rows_table(comparison))
        blocks = [*changes.comparison(comparison, [shown]), every_row]
    blocks += [*comparison.notes, *plot(records(comparison.rows), comparison.terms.rules.min_change_pct)]
    return Page("comparison", "Did it help?", stamp, blocks)
