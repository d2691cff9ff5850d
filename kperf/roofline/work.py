"""Gives each measurement of a reading its bytes, FLOPs and peak class."""

import re
from dataclasses import replace

from kperf.errors import KperfError, closest_match
from kperf.records import Measurement, Reading, Stated, Work, dtypes, shapes
from kperf.roofline.ops import OpLibrary, peak_class_named

# An fp32 tensor does not show whether the GEMM used TF32, but the kernel's name does.
_TF32_KERNEL = re.compile(r"tf32|xf32|s1688|_S_MX_|nvjet|fmha_cutlass[FB]_f32\w*_sm80", re.I)
# These convolve with fewer multiplications than the formula counts.
_FAST_CONVOLUTION = re.compile(r"winograd|fft|Sp3AsmConv", re.I)
_WIDE_INTEGERS = ("int16", "int32", "int64")  # no tensor core takes these, so they count against the CUDA cores
_NARROW_TYPE = re.compile(r"fp8|fp4|int8|tf32", re.I)  # in a name, it casts doubt on a wider stated dtype
_DIRECT = "a Winograd or FFT convolution saves none of the direct method's FLOPs"


def with_work(reading: Reading, library: OpLibrary, default_dtype: str | None = None) -> Reading:
    """Returns the reading with each measurement's work. A faulty declaration gives one warning, and no floors."""
    solved: dict[tuple[tuple[str, str], ...], Work] = {}
    problems: dict[str, Measurement] = {}
    rows = []
    works = []
    for row in reading.measurements:
        keys = _declaration(row, library)
        if "op" in row.keys and keys and not row.subject.shape:
            row = row._replace(subject=row.subject._replace(shape=shapes.render(keys)))
        rows.append(row)
        stated = _stated_work(row.stated)
        if not keys:
            formula = row.keys.get("formula")  # how a record came by its bytes and FLOPs
            stated = stated._replace(formula=formula if isinstance(formula, str) else None)
            works.append(_with_typed_peak(row, stated, default_dtype))
            continue
        overrides = {"bytes": stated.bytes, "flops": stated.flops, "peak_class": stated.peak_class}
        keys |= {key: str(value) for key, value in overrides.items() if value is not None}
        identity = tuple(keys.items())
        if identity not in solved:
            try:
                solved[identity] = library.work(keys)
            except KperfError as error:
                solved[identity] = Work(no_floor=str(error))
                problems.setdefault(f"{error}. Its time is kept, without a floor", row)
            for key in solved[identity].unused:
                problems.setdefault(f"op {solved[identity].op} has no key {key!r}, so its floor ignores that", row)
        works.append(_with_typed_peak(row, _combined(row, stated, solved[identity]), default_dtype))
    warnings = [f"{_line(row)}{row.subject.label}: {problem}." for problem, row in problems.items()]
    return replace(reading, measurements=rows, work=works, warnings=reading.warnings + warnings)


def _line(row: Measurement) -> str:
    return f"line {row.origin.line_start}, " if row.origin.line_start else ""


def _stated_work(stated: Stated) -> Work:
    peak_class = stated.peak_class and peak_class_named(stated.peak_class)
    return Work(
        stated.op,
        stated.bytes,
        stated.flops,
        peak_class,
        no_floor=stated.no_floor,
        assumption=stated.assumption,
        expected_bytes=stated.expected_bytes,
        expected_flops=stated.expected_flops,
        expected_if=stated.expected_if,
    )


def _with_typed_peak(row: Measurement, work: Work, default_dtype: str | None) -> Work:
    """Gives stated FLOPs that have no peak class the fastest one for the row's dtype, which no kernel can beat."""
    if not work.flops or work.peak_class:
        return work
    stated = row.subject.dtype or row.stated.declaration.get("dtype") or row.keys.get("dtype") or default_dtype
    if not (dtype := dtypes.find(str(stated).partition("/")[0])):
        return work
    peak_class = dtypes.DTYPES[dtype].peak_class
    if dtype == "bool" or peak_class in _WIDE_INTEGERS:
        return work._replace(peak_class="fp32")
    named = _NARROW_TYPE.search(f"{row.subject.label} {row.subject.workload or ''}")
    if named and dtypes.DTYPES[dtype].width > 1:
        work = work._replace(assumption=work.assumption or f"it computes in its stated {dtype}, and not in {named[0]}")
    return work._replace(peak_class=peak_class)


def _declaration(row: Measurement, library: OpLibrary) -> dict[str, str]:
    """Returns the row's declaration.

    A record's op keys are mixed with its other keys, so the library picks them out.
    """
    keys = dict(row.stated.declaration)
    if "op" in row.keys and "op" in keys:
        try:
            known = library.find(keys["op"]).keys
        except KperfError:
            known = ()
        keys |= {key: shapes.spell(value) for key, value in row.keys.items() if closest_match(key, known, cutoff=0.75)}
    return keys


def _combined(row: Measurement, stated: Work, solved: Work) -> Work:
    if solved.no_floor and stated.bytes is not None and solved.op is None:
        return stated._replace(op=None, flops=stated.flops or 0)  # stated bytes hold even if the keys are faulty
    tf32 = solved.peak_class == "fp32" and any(_TF32_KERNEL.search(kernel.name) for kernel in row.kernels)
    is_convolution = solved.op in ("conv", "conv_backward")
    if is_convolution and any(_FAST_CONVOLUTION.search(kernel.name) for kernel in row.kernels):
        solved = solved._replace(assumption=_DIRECT)
    return solved._replace(
        formula=solved.formula or None,
        no_floor=stated.no_floor or solved.no_floor,
        assumption=stated.assumption or solved.assumption,
        expected_bytes=stated.expected_bytes or solved.expected_bytes,
        expected_flops=stated.expected_flops or solved.expected_flops,
        expected_if=stated.expected_if or solved.expected_if,
        peak_class=stated.peak_class or ("tf32" if tf32 else solved.peak_class),
    )
