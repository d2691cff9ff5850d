"""Names each rank's capture, so that the runs of all ranks form one job and do not collide."""

import os
from typing import Any

from kperf.records import launcher


def rank_of_this_process(torch: Any = None) -> int | None:
    distributed = getattr(torch, "distributed", None)
    if distributed and distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return int(distributed.get_rank())
    launched = launcher.rank_in(os.environ)
    return launched[0] if launched else None


def named(name: str, rank: int | None, as_job: str | None) -> dict[str, Any]:
    """Returns the ingest options `run` and `as_job`."""
    if rank is None:
        return {"run": name, "as_job": as_job}
    return {"run": f"{name}.rank{rank}", "as_job": as_job or name}
