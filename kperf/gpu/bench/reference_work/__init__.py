"""Derives a workload's least bytes and FLOPs from one call of its reference, as for a perfectly fused kernel.

`recording` lists the ops of the call. `forward` finds what is known to be zero, and the precision of the data.
`accounting` walks back from the outputs, and asks `reads` which elements each op needs.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from kperf.errors import KperfError
from kperf.gpu.bench.reference_work import accounting, formulas, recording

__all__ = ["work_of"]


def work_of(call: Callable[[], Any], ops_file: str | None = None) -> dict[str, Any]:
    """Runs the call once, and returns its work as keys of a record. Only the call's own exceptions are raised.

    The keys are `bytes`, `written_bytes`, `flops`, `peak_class`, `formula` and perhaps `assumption`; or `no_floor`.
    """
    try:
        known = formulas.load(Path(ops_file) if ops_file else None)
    except KperfError as error:
        return {"no_floor": str(error)}
    recorded = recording.record(call, known.has)
    if recorded.problem:
        return {"no_floor": recorded.problem}
    try:
        return accounting.work(recorded, known)
    except Exception as error:  # the times are worth keeping without a floor
        return {"no_floor": recording.describe_failure(error)}
