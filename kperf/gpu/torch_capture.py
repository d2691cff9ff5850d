"""Captures a block of code with the PyTorch profiler and stores the trace, for machines without nsys."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kperf import vcs
from kperf.db.store import Store
from kperf.gpu import naming
from kperf.gpu.profiler import profiler, require_gpu
from kperf.workflows import folders, ingest


@dataclass
class Captured:
    """Holds the stored run and its trace file once the block has ended."""

    run: str | None = None
    path: Path | None = None


@contextmanager
def capture(run: str = "capture", *, db: str | Path | None = None, **options: Any) -> Iterator[Captured]:
    """Profiles the block and stores it as a run; the options are those of `Database.ingest`.

    With several ranks, each one stores the run `RUN.rankN` of the job `RUN`. If the block raises, nothing is stored.
    """
    torch = require_gpu()
    store = Store(db)
    result = Captured()
    store.prepare()
    torch.cuda.synchronize()  # otherwise earlier work would be traced without its launches
    with profiler(torch, record_shapes=True) as profile:
        yield result
        torch.cuda.synchronize()
    options |= naming.named(run, naming.rank_of_this_process(torch), options.get("as_job"))
    result.path = folders.new_folder(store, run) / f"{folders.file_name(options['run'])}.json.gz"
    profile.export_chrome_trace(str(result.path))
    options.setdefault("commit", vcs.head())
    result.run = ingest.one(store, result.path, ingest.Request.of(options)).run
    print(f"kperf: stored run {result.run} in {store.name}", file=sys.stderr)
