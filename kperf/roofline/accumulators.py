"""A GeForce card runs fp16 and fp8 GEMMs at half their peak if they accumulate in fp32, as most kernels do."""

import re

from kperf.roofline.hardware import Ceiling, Profile

# cuBLAS and CUTLASS name the accumulator's dtype. PyTorch's attention and generated kernels use fp32 for fp16 inputs.
_NAMES_FP32 = {
    "fp16": re.compile(r"_s\d{3,5}[a-z]|f16_?f32|nvjet_hs|flash_(fwd|bwd)|fmha|^triton_"),
    "fp8": re.compile(r"e[45]m[23]f32"),
}
_NAMES_FP16 = re.compile(r"_h\d{3,5}[a-z]|f16f16_f16f16|nvjet_hh")
_TIMES_BF16 = {"fp16": 1, "fp8": 2}  # bf16 always accumulates in fp32
_DOUBLED_ABOVE = 1.5  # measured rates are not exactly twice each other


def peak_for(profile: Profile, peak_class: str | None, kernel: str | None) -> Ceiling | None:
    """Returns the highest peak that the kernel may have."""
    if not peak_class or not (peaks := _by_accumulator(profile, peak_class)):
        return profile.ceiling(peak_class)
    with_fp16, with_fp32 = peaks
    return with_fp32 if _NAMES_FP32[peak_class].search(kernel or "") else with_fp16


def likely_peak(profile: Profile, peak_class: str | None, kernel: str | None) -> Ceiling | None:
    """Returns the peak with fp32 accumulation, if that is lower and the kernel's name leaves the accumulator open."""
    if not peak_class or not (peaks := _by_accumulator(profile, peak_class)):
        return None
    is_named = _NAMES_FP32[peak_class].search(kernel or "") or _NAMES_FP16.search(kernel or "")
    return None if is_named else peaks[1]


def _by_accumulator(profile: Profile, peak_class: str) -> tuple[Ceiling, Ceiling] | None:
    """Returns the peaks with fp16 and with fp32 accumulation, or None if they are the same."""
    if peak_class not in _TIMES_BF16:
        return None
    peak, fp16, bf16 = map(profile.ceilings.get, (peak_class, "fp16", "bf16"))
    if not (peak and fp16 and bf16) or _rated(fp16) < _DOUBLED_ABOVE * _rated(bf16):
        return None
    halved = bf16 if peak_class == "fp16" else bf16._replace(value=_TIMES_BF16[peak_class] * bf16.value)
    if peak.value > _DOUBLED_ABOVE * halved.value:
        return peak, halved
    return peak._replace(value=2 * peak.value), peak  # `kperf calibrate` measures with fp32 accumulation


def _rated(ceiling: Ceiling) -> float:
    return ceiling.datasheet or ceiling.value
