"""Detects attention with a square mask tensor. If that is the causal mask, half of the work can be skipped."""

from collections.abc import Iterator

from kperf.advice import constants
from kperf.advice.ops import parse_arguments, shape_of, shapes_of
from kperf.advice.proposal import Proposal, shortened
from kperf.advice.step import AnalysedStep, Call
from kperf.records import families
from kperf.replay.edits import Edit

_MIN_TOKENS = 512  # on a shorter sequence a kernel skips few blocks, and a mask is usually for padding
_MASK_ARGUMENT = 3  # after the query, key and value
_HEAD_AXIS = -3


def _differs_by_head(call: Call) -> bool:
    """Returns whether each head has its own mask, which makes it a bias, such as a position bias."""
    op = call.inside(r"aten::scaled_dot_product_attention")
    if op is None or len(shapes := shapes_of(op)) <= _MASK_ARGUMENT:
        return False
    mask_shape = shapes[_MASK_ARGUMENT]
    strides = parse_arguments(op.strides)
    mask_strides = shape_of(strides[_MASK_ARGUMENT]) if len(strides) > _MASK_ARGUMENT else ()
    is_broadcast = len(mask_strides) > 2 and mask_strides[_HEAD_AXIS] == 0
    return len(mask_shape) > 2 and mask_shape[_HEAD_AXIS] > 1 and not is_broadcast


def _has_square_mask(call: Call) -> bool:
    length = call.row.number("q_len")
    if length < _MIN_TOKENS or length != call.row.number("kv_len") or call.row.number("causal"):
        return False
    has_square_argument = any(isinstance(dims, list) and dims[-2:] == [length, length] for dims in call.dims)
    return has_square_argument and not _differs_by_head(call) and call.row.number("head_dim") != length


def detect(step: AnalysedStep) -> Iterator[Proposal]:
    calls = [call for call in step.of_family(families.ATTENTION) if _has_square_mask(call)]
    if all(call.is_backward for call in calls):  # backward ops do not show the mask as the user passed it
        return

    def edit(scenario: int) -> Edit:
        def new_us(call: Call) -> float:
            sol = step.typical_sol("attention_backward" if call.is_backward else "attention")
            fastest_us = call.row.floor_us / 2 / sol.high if call.row.floor_us else 0
            return max(call.time_us * constants.LEFT_BY_CAUSAL_FLAG[scenario], fastest_us)

        return shortened(calls, new_us)

    yield Proposal("causal-flag", edit, calls, figures={"length": calls[0].row.number("q_len")})
