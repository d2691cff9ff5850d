"""Detects GEMMs with a dimension that rules out the fast kernels, which load 16 bytes at a time."""

import math
from collections import Counter
from collections.abc import Iterator

from kperf.advice import constants
from kperf.advice.proposal import Proposal, shortened
from kperf.advice.step import AnalysedStep, Call, total_us
from kperf.records import Estimate, families
from kperf.replay.edits import Edit

_ELEMENTS_IN_16_BYTES = {"bf16": 8, "fp16": 8, "tf32": 4, "fp8": 16, "int8": 16}
# CUTLASS puts the alignment in a kernel's name.
_UNALIGNED_KERNEL = r"(bf16|f16|h16816|h1688|h884|s16816|s884)\w*_align[124]\b|s1688gemm_\d\w*_align[12]\b"
_MIN_GEMM_US = 20  # a shorter GEMM is not worth padding
_MIN_REFERENCE_US = 100  # an aligned GEMM must be this long to show what large GEMMs reach
_REFERENCE_MARGIN = 0.25  # the range around that efficiency
_SLOW_SHARE = 0.55  # of the efficiency of aligned GEMMs
_MAX_NAMED_SIZES = 3
_MIN_SIZE_SHARE = 0.1  # a size is named if its GEMMs take more than this share of the unaligned GEMMs' time
_PADDING_MULTIPLE = 64


def _unaligned_sizes(call: Call) -> list[int]:
    """Returns the unaligned dimensions. M matters only for a transposed operand, which the kernel's name then shows."""
    multiple = _ELEMENTS_IN_16_BYTES.get(call.row.peak_class or "", 1)
    sizes = [call.row.number(key) for key in ("MNK" if call.has_kernel(_UNALIGNED_KERNEL) else "NK")]
    return [size for size in sizes if size % multiple and size > multiple]


def _is_reference(call: Call) -> bool:
    is_large = call.row.bound == "compute" and call.time_us > _MIN_REFERENCE_US
    return is_large and call.row.peak_class in ("bf16", "fp16") and not _unaligned_sizes(call)


def _aligned_sol(step: AnalysedStep, gemms: list[Call]) -> Estimate:
    """Returns the share of the speed of light that this trace's own large, aligned GEMMs reach."""
    typical = step.typical_sol("product")
    references = [call for call in gemms if _is_reference(call)]
    if not references:
        return typical
    # A GEMM that is worth padding is large, and large GEMMs do better than the average.
    best = max((call.row.sol_pct for call in references if call.row.sol_pct), default=0) / 100
    mean = sum(call.row.floor_us for call in references if call.row.floor_us) / total_us(references)
    likely = min(max(best, mean), typical.high)
    return Estimate((1 - _REFERENCE_MARGIN) * likely, likely, min((1 + _REFERENCE_MARGIN) * likely, 1))


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    gemms = step.of_family(families.GEMM)
    aligned_sol = _aligned_sol(step, gemms)

    def is_slowed_by_alignment(call: Call) -> bool:
        if call.has_kernel(_UNALIGNED_KERNEL):
            return True
        if not call.row.sol_pct or call.row.bound != "compute":
            return False
        return call.row.sol_pct < 100 * _SLOW_SHARE * aligned_sol.likely and bool(_unaligned_sizes(call))

    calls = [call for call in gemms if call.time_us > _MIN_GEMM_US and is_slowed_by_alignment(call)]
    if not calls:
        return

    def edit(scenario: int) -> Edit:
        def new_us(call: Call) -> float:
            if call.row.floor_us is None:
                return call.time_us * constants.LEFT_BY_ALIGNMENT[scenario]
            sol = step.typical_sol("tf32_gradient") if call.row.peak_class == "tf32" else aligned_sol
            return call.row.floor_us / sol[scenario]

        return shortened(calls, new_us)

    time_by_size: Counter[int] = Counter()
    for call in calls:
        time_by_size.update(dict.fromkeys(_unaligned_sizes(call), round(call.time_us)))
    min_us = _MIN_SIZE_SHARE * total_us(calls)
    sizes = [size for size, time_us in time_by_size.most_common(_MAX_NAMED_SIZES) if time_us > min_us]
    padded = [math.ceil(size / _PADDING_MULTIPLE) * _PADDING_MULTIPLE for size in sizes]
    figures = {"padded": padded, "aligned_pct": 100 * aligned_sol.likely}
    yield Proposal("pad-size", edit, calls, target={"sizes": sizes}, figures=figures)
