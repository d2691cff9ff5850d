"""Steps that no range marks."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kperf.records import ReadOptions
from kperf.workflows.reading import read
from tests.support import Export

LAYER = ["norm", "qkv", "attention", "out", "add", "norm", "up", "act", "down", "add"]
FORWARD = ["embedding", *LAYER * 4, "norm", "head", "argmax"]
TRAIN = [*FORWARD, "loss", *[f"{name}_backward" for name in LAYER] * 4, "adam", "adam"]
START_UP = ["normal"] * 30 + ["fill", "tune"] * 400


def steps(tmp_path, names, loop=None, slow=()):
    """Returns the number of steps, and a step's length in launches. Every launch has a different grid."""
    export, now = Export(), 0
    for number, name in enumerate(names):
        now += 10 + (100_000 if number in slow else 0)
        export.kernel(name, now + 2, now + 9, now, grid=number + 1)
    lines = [line for line in read(export.save(tmp_path / "t.sqlite"), ReadOptions(loop=loop)).timelines if line.steps]
    return next(((line.steps, round(line.span_us / line.steps / 10)) for line in lines), None)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (FORWARD * 2, (2, 44)),
        (TRAIN * 7, (7, 87)),
        (START_UP + TRAIN * 5 + ["save"] * 9, (5, 87)),
        (TRAIN * 6 + FORWARD * 4, (6, 87)),
        ((TRAIN * 10 + ["mean"]) * 3, (30, 87)),  # logging now and then
        ((TRAIN[:-2] * 4 + ["clip", "scale", "norm2", "adam", "adam"]) * 3, (3, 345)),
        (["a", "b", "b", "a", "a", "b"] * 9, (9, 6)),  # no kernel runs only once
        ((["a", "b"] * 5 + ["c", "d"] * 5) * 4, (4, 20)),
        (["k"] * 50, (50, 1)),
        (FORWARD, None),  # only its layers repeat
        (TRAIN, None),
        ([f"k{n}" for n in range(40)], None),
        (["a", "b", "a"], None),
    ],
)
def test_steps_are_inferred_from_repeating_kernels(tmp_path, names, expected):
    assert steps(tmp_path, names) == expected


@given(head=st.integers(0, 86), tail=st.integers(0, 86), repeats=st.integers(3, 6), start_up=st.booleans())
def test_partial_steps_at_the_edges_change_nothing(tmp_path, head, tail, repeats, start_up):
    step_count, length = steps(
        tmp_path, (START_UP if start_up else TRAIN[87 - head :]) + TRAIN * repeats + TRAIN[:tail]
    )
    assert (step_count - repeats in (0, 1), length) == (True, 87)


@pytest.mark.parametrize("seed", range(5))
def test_kernels_that_change_with_the_input(tmp_path, seed):
    choose = random.Random(seed)
    names = []
    for _ in range(20):
        tile = choose.choice("abcdef")
        names += [f"{name}_{tile}" if name in ("qkv", "up", "down", "head") else name for name in TRAIN]
    assert steps(tmp_path, names) == (20, 87)


def test_a_slow_start_is_warm_up_but_a_stall_that_comes_again_is_not(tmp_path):
    assert steps(tmp_path, TRAIN * 8, slow=[5, 100]) == (6, 87)
    assert steps(tmp_path, TRAIN * 8, slow=[100, 100 + 4 * 87])[0] == 8


def test_nested_loops(tmp_path):
    prefill = [
        "mask",
        "arange",
        "cumsum",
        *(f"{name}_long" if name in ("qkv", "up", "attention") else name for name in FORWARD),
    ]
    names = (prefill + FORWARD * 5) * 4
    assert (steps(tmp_path, names), steps(tmp_path, names, "inner")) == ((4, 267), (20, 44))


@pytest.mark.parametrize(("head_us", "expected"), [(400, []), (7, [12])])
def test_layers_that_lead_to_a_head_are_one_pass(tmp_path, head_us, expected):
    """A prefill of llama.cpp has no embedding kernel, so only its end tells it from a loop."""
    export, now = Export(), 0
    for name in [*["rms_norm", "mul_mat_q", "rope", "mul_mat_q", "add"] * 12, "rms_norm", "mul_mat_q"]:
        now += 10
        export.kernel(name, now + 2, now + 2 + (head_us if now == 620 else 7), now)
    assert [
        line.steps for line in read(export.save(tmp_path / "t.sqlite"), ReadOptions()).timelines if line.steps
    ] == expected


def test_a_last_iteration_that_ends_before_the_pause_is_not_a_step(tmp_path):
    body = [f"k{number}" for number in range(12)]
    names = [name for extra in (0, 1, 0, 0, 1) for name in (*body[:4], *["scale"] * extra, *body[4:], "norm")] + body
    pauses = [number for number, name in enumerate(names) if name == "norm"]
    assert steps(tmp_path, names, slow=pauses)[1] == pytest.approx(10_013, abs=1)
