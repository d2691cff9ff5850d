"""Gives each measurement of a reading its bytes, FLOPs and peak class."""

import re

from kperf import shapes
from kperf.errors import KperfError, near
from kperf.records import Measurement, Reading
from kperf.roofline.ops import OpLibrary, Work, peak_class_named

# fp32 tensors say nothing about the unit that multiplied them; the kernel's name does.
_TF32_KERNEL = re.compile(r"tf32|xf32|tensorop_s1688", re.I)


def add_work(reading: Reading, library: OpLibrary) -> None:
    """A faulty declaration costs its rows their floor, and gives one warning."""
    solved: dict[tuple[tuple[str, str], ...], Work] = {}
    problems: dict[str, Measurement] = {}
    for row in reading.measurements:
        if row.peak_class:
            row.peak_class = peak_class_named(row.peak_class)
        if not row.work:
            continue
        keys = _declaration(row, library)
        identity = tuple(keys.items())
        if identity not in solved:
            try:
                solved[identity] = library.work(keys)
            except KperfError as error:
                solved[identity] = Work(no_floor=str(error))
                problems.setdefault(f"{error}. Its time is kept, without a floor", row)
            for key in solved[identity].unused:
                problems.setdefault(f"op {solved[identity].op} has no key {key!r}, so its floor ignores that", row)
        _apply(row, solved[identity])
    for problem, row in problems.items():
        reading.warnings.append(f"{f'line {row.line_start}, ' if row.line_start else ''}{row.label}: {problem}.")


def _declaration(row: Measurement, library: OpLibrary) -> dict[str, str]:
    """A record's op keys stand among its other keys; only the library can tell them apart."""
    keys = dict(row.work)
    if "op" in row.keys and "op" in keys:
        try:
            known = library.find(keys["op"]).keys
        except KperfError:
            known = ()
        keys |= {key: shapes.spell(value) for key, value in row.keys.items() if near(key, known, cutoff=0.75)}
        row.shape = row.shape or shapes.render(keys)
    stated = {"bytes": row.bytes, "flops": row.flops, "peak_class": row.peak_class}
    return keys | {key: str(value) for key, value in stated.items() if value is not None}


def _apply(row: Measurement, work: Work) -> None:
    row.op, row.formula = work.op, work.formula or None
    if work.no_floor and row.bytes is not None and work.op is None:
        row.flops = row.flops or 0  # stated bytes stand, whatever is wrong with the op's keys
        return
    row.no_floor = row.no_floor or work.no_floor
    tf32 = work.peak_class == "fp32" and any(_TF32_KERNEL.search(kernel.name) for kernel in row.kernels)
    row.peak_class = row.peak_class or ("tf32" if tf32 else work.peak_class)
    row.bytes, row.flops = work.bytes, work.flops
