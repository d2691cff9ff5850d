"""Finds the matmuls and convolutions whose results are used only linearly, so that algebra can save their FLOPs."""

from typing import NamedTuple

from kperf.gpu.bench.reference_work import kinds
from kperf.gpu.bench.reference_work.steps import Step, View

NOT_MERGED = "consecutive matmuls or convolutions are not merged"


class Use(NamedTuple):
    """What all the later ops do with a tensor."""

    summed: float = 1.0  # this many of its elements are added up before anything nonlinear sees them
    product: str | None = None  # the only kind of product that it goes into, if it goes nowhere else

    def joined(self, other: "Use") -> "Use":
        return Use(min(self.summed, other.summed), self.product if self.product == other.product else None)


def product_kind(step: Step) -> str | None:
    """Batched matmuls are a kind of their own, since merging one with a projection multiplies the work by the heads."""
    if step.name in kinds.CONVOLUTIONS:
        return "convolution"
    if step.name not in kinds.MATMULS:
        return None
    return "batched" if step.result.ndim > 2 else "matmul"


def use_of_operand(step: Step, operand: View, use_of_result: Use) -> Use:
    if step.name in kinds.SUMS:
        return use_of_result._replace(summed=use_of_result.summed * max(1, operand.numel / step.result.numel))
    if step.name in kinds.MATMULS and operand == step["self"] and "self" not in kinds.MATMULS[step.name]:
        return use_of_result
    if kind := product_kind(step):
        return Use(product=kind)
    return use_of_result if _is_linear_in(step, operand) else Use()


def _is_linear_in(step: Step, operand: View) -> bool:
    if step.name in ("mul", "div"):
        is_scaled = all(view.numel < operand.numel for _, view in step.operands() if view is not operand)
        return is_scaled and (step.name == "mul" or operand is step["self"]) and not step["rounding_mode"]
    is_affine = step.name in kinds.COPIES or step.name in ("add", "sub", "rsub", "neg")
    return is_affine or kinds.is_batch_norm_with_fixed_statistics(step)
