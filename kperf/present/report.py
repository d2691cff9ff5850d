"""What a report says, whatever it is written as."""

from kperf.present import advice
from kperf.present import kernels as tables
from kperf.present.document import Block, Code, Heading, Table
from kperf.queries import inventory
from kperf.queries.frames import records
from kperf.queries.kernels import Selection
from kperf.queries.top import Focus
from kperf.roofline.floors import RECOVERABLE
from kperf.roofline.hardware import Profile

TITLE = "Kernel measurements"
REGIMES = 12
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
    "A row's hash is the first 12 hex digits of the SHA-256 of its source lines or, for a trace, of its figures.",
)


def answer(focuses: list[Focus], total: int) -> list[Block]:
    return advice.top_blocks(focuses, total, rows=5, target_sol_pct=80)


def details(selection: Selection, profiles: list[Profile]) -> list[Block]:
    blocks = [*tables.tables(selection, hashes=True), *selection.notes, *tables.legend(selection.rows)]
    if profiles:
        ceilings = inventory.ceilings(profiles)
        blocks += [Heading("Ceilings"), Table.of(records(ceilings), ceilings.columns)]
    sources = selection.rows[["run", "source_file", "source_sha256"]].drop_duplicates()
    blocks += [Heading("Method"), Code(_FORMULAS), *_METHOD, Heading("Sources")]
    return [*blocks, Table.raw(["run", "file", "SHA-256"], [list(row.values()) for row in records(sources)])]
