"""Reads the sources of problems and solutions before they run, since an agent may edit them meanwhile."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from kperf.errors import KperfError
from kperf.gpu.bench.problems import solutions
from kperf.gpu.bench.problems.catalog import Catalog
from kperf.gpu.bench.problems.solutions import BuildSpec, Source
from kperf.parsing import files


class Snapshot(NamedTuple):
    problem_sha256: str  # attempts are compared only while the problem stays the same
    sources: dict[str, Source]  # by solution


def take(catalog: Catalog) -> dict[str, Snapshot]:
    """Returns a snapshot of each problem that has solutions."""
    return {
        problem.name: Snapshot(
            _sha256(problem.path, problem.workloads_path),
            {name: _source(Path(path)) for name, path in problem.solutions.items()},
        )
        for problem in catalog.problems
        if problem.solutions
    }


def _sha256(*paths: str | None) -> str:
    return hashlib.sha256("".join(files.sha256(Path(path)) for path in paths if path).encode()).hexdigest()


def _source(path: Path) -> Source:
    try:
        return solutions.read(path)
    except KperfError:  # the benchmark process reports why, and the attempt is stored all the same
        text = path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""
        return Source(path, path.stem, BuildSpec(""), {}, {path.name: text})
