"""Draws a definition's random inputs. The format gives no distribution, so an input's name decides its domain."""

import math
import re
from typing import Any

import torch

from kperf.errors import KperfError
from kperf.gpu.bench.problems.definitions import TensorSpec

_MAX_INTEGER = 1024
_PROBABILITIES = re.compile(r"probs|(attn|attention|routing)_weights")
_POSITIVE = re.compile(r"(.*_)?(r?std|var|variance)\d*")
_LOG_DECAY = re.compile(r"g|A_log|A_cumsum")
_ROTATION = re.compile(r"(rope_)?(cos|sin)(_cached)?")
_WEIGHT_MATRIX = re.compile(r"(.*_)?(weights?|projs?|weight_matrix)\d*")


def torch_dtype(name: str) -> Any:
    dtype = getattr(torch, "float4_e2m1fn_x2" if name == "float4_e2m1" else name, None)
    if not isinstance(dtype, torch.dtype):
        raise KperfError(f"this PyTorch has no dtype {name!r}; use a name such as bfloat16 or int32")
    return dtype


def draw(name: str, spec: TensorSpec, shape: tuple[int, ...], device: Any) -> Any:
    dtype = torch_dtype(spec.dtype)
    if spec.dtype.startswith("float4"):  # every byte is a valid pair of values
        packed_shape = (*shape[:-1], shape[-1] // 2)
        return torch.randint(0, 256, packed_shape, dtype=torch.uint8, device=device).view(dtype)
    if dtype == torch.bool:
        return torch.randint(0, 2, shape, dtype=dtype, device=device)
    if not (dtype.is_floating_point or dtype.is_complex):
        limits = torch.iinfo(dtype)
        low, high = max(limits.min, -_MAX_INTEGER), min(limits.max + 1, _MAX_INTEGER)
        return torch.randint(low, high, shape, dtype=dtype, device=device)
    if dtype.itemsize == 1:  # randn has no fp8
        return torch.randn(shape, device=device).clamp(-2, 2).to(dtype)
    return _in_domain(name, (spec.description or "").lower(), torch.randn(shape, dtype=dtype, device=device))


def _in_domain(name: str, description: str, normal: Any) -> Any:
    """Maps normal values to those for which the reference is defined, and does not overflow."""
    if name.endswith("_mask"):
        is_square = normal.dim() >= 2 and normal.shape[-1] == normal.shape[-2]
        if is_square and (name in ("attention_mask", "causal_mask") or "causal" in description):
            return torch.full_like(normal, torch.finfo(normal.dtype).min).triu(1)
        return (normal > normal.mean()).to(normal.dtype)
    if _PROBABILITIES.fullmatch(name):
        return normal.softmax(-1)
    if _POSITIVE.fullmatch(name):
        return normal.abs() + 0.1
    if name == "A_cumsum":
        return (-0.05 * normal.abs()).cumsum(-1)
    if _LOG_DECAY.fullmatch(name) or (name == "A" and re.search("decay|state|negative", description)):
        return -normal.abs()
    if _ROTATION.fullmatch(name):
        return normal.cos() if "cos" in name else normal.sin()
    if _WEIGHT_MATRIX.fullmatch(name) and normal.dim() >= 2:
        return normal / math.sqrt(max(normal.shape[-1], 1))
    return normal
