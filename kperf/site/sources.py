"""Says where a page's figures come from, and how they were worked out."""

from kperf.compare.repeats import Repeats
from kperf.present import implementations
from kperf.present.columns import cell
from kperf.present.document import Code, Heading, Table
from kperf.queries import inventory
from kperf.queries.frames import Record, records
from kperf.roofline.floors import RECOVERABLE
from kperf.roofline.hardware import Profile
from kperf.site.pages import Block, Page, Stamp

_FORMULAS = """\
memory floor  = bytes / bandwidth
compute floor = FLOPs / the peak of the row's class
floor         = the larger of the two
SOL           = 100 × floor / time
recoverable   = max(0, min(time − max(floor, latency floor), own time))"""
_METHOD = (
    "Times are medians per call. Bytes are the least traffic: each input read once and each output written once. "
    "Own time is what a call adds to the GPU's busy time, without waiting and overlap. A row is latency-bound "
    "if both its floor and its time are tiny: by default, under 3 and 20 µs.",
    RECOVERABLE,
    implementations.BANDS,
    "A row's hash is the first 12 hex digits of the SHA-256 of its source lines or, for a trace, of its figures.",
)


def stamp(runs: list[Record]) -> Stamp:
    return Stamp.of_all(
        Stamp(
            [cell("commit_sha", run["commit_sha"])] if run["commit_sha"] else [],
            [_date(run)],
            run["gpus"],
            run["versions"],
        )
        for run in runs
    )


def _date(run: Record) -> str:
    """Returns the day of the measurement, or else the nearest day that is known, with what it is."""
    if run["measured_at"]:
        return f"{run['measured_at']!s:.10}"
    if run["committed_at"]:
        return f"{run['committed_at']!s:.10} (committed)"
    return f"{run['ingested_at']!s:.10} (ingested)"


def files(runs: list[Record]) -> list[Block]:
    rows = [
        [run["name"], cell("commit_sha", run["commit_sha"]), _date(run), run["source_file"], run["source_sha256"]]
        for run in runs
    ]
    return [Heading("Sources"), Table.raw(["run", "commit", "date", "file", "SHA-256"], rows)]


def repeats(same: Repeats) -> str:
    return (
        f"This is the median of {len(same.runs)} repeats: {', '.join(same.runs)}. "
        f"The others' GPU time lies from {same.least_pct:+.1f} % to {same.most_pct:+.1f} % of it."
    )


def method(profiles: list[Profile], of_pages: Stamp) -> Page:
    blocks: list[Block] = [Heading("Method"), Code(_FORMULAS), *_METHOD]
    if profiles:
        ceilings = inventory.ceilings(profiles)
        blocks += [Heading("Ceilings"), Table.of(records(ceilings), ceilings.columns)]
    return Page("method", "How to read this", of_pages, blocks)
