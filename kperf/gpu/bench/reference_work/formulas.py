"""Applies the formulas of data/aten*.toml and of the user's ops file to a step, as if a trace had recorded it."""

import json
from functools import cache
from pathlib import Path
from typing import Any

import torch

from kperf.errors import KperfError
from kperf.gpu.bench.reference_work.steps import Step, View
from kperf.records import Work
from kperf.roofline.ops import OpLibrary
from kperf.trace.ops.aten import AtenTable
from kperf.trace.tables import FrameworkOp

# A trace records a dtype as its number in c10::ScalarType.
_SCALAR_TYPES = {
    torch.int32: 3,
    torch.int64: 4,
    torch.float16: 5,
    torch.float32: 6,
    torch.float64: 7,
    torch.bfloat16: 15,
}


class Formulas:
    def __init__(self, ops_file: Path | None) -> None:
        self.library = OpLibrary(*filter(None, [ops_file]))
        self._table = AtenTable(ops_file)
        self._solved: dict[FrameworkOp, Work | None] = {}

    def has(self, op: str) -> bool:
        return self._table.knows(op)

    def is_matrix(self, work: Work) -> bool:
        return work.op in self.library.ops and self.library.ops[work.op].matrix

    def work(self, step: Step) -> Work | None:
        """Returns the work of the op on its own, or None if no formula fits."""
        columns = zip(*map(_as_recorded, step.arguments.values()), strict=True)
        dims, types, values, strides = (json.dumps(column).encode() for column in columns)
        op = FrameworkOp(step.op, dims, types, values, strides)
        if op not in self._solved:
            self._solved[op] = self._solve(op, step.result.dtype)
        return self._solved[op]

    def _solve(self, op: FrameworkOp, dtype: str) -> Work | None:
        try:
            site = self._table.site(op, dtype)
            work = self.library.work(site.work) if site.work else None
        except KperfError:
            return None
        return work._replace(assumption=site.assumption) if work and not work.no_floor else None


@cache
def load(ops_file: Path | None) -> Formulas:
    return Formulas(ops_file)


def _as_recorded(value: Any) -> tuple[Any, str, str, Any]:
    """Returns an argument's shape, type, value and strides in the form of PyTorch's profiler."""
    if isinstance(value, View):
        width = value.layout.shape[-1]
        return value.shape, value.dtype, "", [stride // width for stride in value.layout.strides[:-1]]
    if isinstance(value, list) and any(isinstance(item, View) for item in value):
        return [item.shape if item else [] for item in value], "TensorList", "", []
    if isinstance(value, list):
        return [], "ScalarList", str(value), []
    if isinstance(value, torch.dtype):
        value = _SCALAR_TYPES.get(value)
    return ([], "Scalar", str(value), []) if isinstance(value, int | float) else ([], "", "", [])
