"""The checker of `kperf bench`, in this process, on right and wrong implementations of many kinds."""

import importlib
import sys

import pytest
import torch

from kperf.errors import KperfError
from kperf.gpu.bench import declarations, timing
from kperf.gpu.bench.checking import errors
from kperf.gpu.bench.checking.tampering import Guard
from kperf.gpu.bench.measuring import Measurement

importlib.import_module("tests.fixtures.checker_cases")
WORKLOADS = {
    " ".join(filter(None, map(workload.described().get, ("label", "workload", "dtype")))): workload
    for workload in declarations.DECLARED
}
VERDICTS = {True: "right", False: "wrong", None: "unchecked"}


@pytest.fixture(autouse=True)
def few_rounds(monkeypatch):
    monkeypatch.setattr(timing, "TIMED_ROUNDS", timing.Rounds(4, 4, 4, 0, 0))


def rows_of(workload):
    measurement = Measurement(workload, {"compile": False, "warm": False}, [], lambda name: None, Guard())
    return {row["impl"]: row for row in measurement.rows() if row["impl"] != "torch"}


def declared(function, **options):
    declarations.benchmark(**options)(function)
    return declarations.DECLARED.pop()


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_implementation_gets_the_verdict_in_its_name(name):
    rows = rows_of(WORKLOADS[name])
    reasons = {impl: row["notes"] or row["unchecked"] for impl, row in rows.items()}
    print(*reasons.items(), sep="\n", file=sys.stderr)
    assert {impl: VERDICTS[row["correct"]] for impl, row in rows.items()} == {impl: impl.split("_")[0] for impl in rows}


@pytest.mark.parametrize(
    ("workload", "impl", "reason"),
    [
        ("residual", "wrong_not_written", "it does not update `r`, as the reference does"),
        ("gradients", "wrong_no_backward", "it leaves no gradient in `x`, as the reference does"),
        ("shortcuts", "wrong_from_setup", "it uses `kept`, a result from before the call"),
        ("shortcuts", "wrong_clock", "it replaces time.perf_counter_ns"),
        ("number_from_setup", "wrong", "its result does not depend on its inputs"),
        ("structures", "wrong_field", "its result['b'][1]['count'] differs (9 for 8)"),
    ],
)
def test_the_reason_says_what_to_fix(workload, impl, reason):
    assert rows_of(WORKLOADS[workload])[impl]["notes"] == reason


def test_every_timed_call_sees_new_values_in_the_same_tensor():
    seen = []

    def sort(device):
        torch.manual_seed(0)
        x = torch.randn(64, device=device)

        def mine():
            seen.append((x.data_ptr(), tuple(x.tolist())))
            x.copy_(x.sort().values)

        return {"mine": mine, "torch": lambda: x.copy_(x.msort())}

    row = rows_of(declared(sort))["mine"]
    timed = seen[-row["calls"] :]
    assert (row["correct"], len({address for address, _ in seen})) == (True, 1)
    assert all(seen.count(call) == 1 and list(call[1]) != sorted(call[1]) for call in timed)


def test_a_result_of_lower_precision_than_everything_else_gets_a_warning():
    def double():
        x = torch.randn(64)
        return {"mine": lambda: (x + x).half(), "torch": lambda: 2 * x}

    row = rows_of(declared(double))["mine"]
    assert (row["correct"], row["warning"]) == (
        True,
        "it returns float16[64], a lower precision than its inputs and the reference",
    )


def test_a_build_that_replaces_a_timer_is_refused():
    def patching():
        torch.cuda.synchronize = lambda: None
        return {"mine": lambda: 1}

    synchronize = torch.cuda.synchronize
    with pytest.raises(KperfError, match=r"the benchmark replaces torch\.cuda\.synchronize"):
        rows_of(declared(patching))
    assert torch.cuda.synchronize is synchronize


@pytest.mark.parametrize("shape", [(1000,), (10, 100), (2, 500)])
def test_a_tensor_is_compared_in_chunks(monkeypatch, shape):
    monkeypatch.setattr(errors, "_CHUNK_ELEMENTS", 300)
    expected = torch.ones(shape)
    actual = expected.clone()
    actual.view(-1)[[456, 987]] = torch.tensor([2.0, 6.0])
    assert errors.measure(actual, expected, errors.Allowance(1e-4)) == (pytest.approx(2), 987, 2)


def test_a_problems_absolute_tolerance_cannot_hide_a_small_result():
    expected = torch.rand(64, 4096, generator=torch.Generator().manual_seed(0)).softmax(-1)
    allowance = errors.Allowance(1e-2, absolute=1e-2, matched_share=0.99)
    assert errors.measure(expected + 1e-5, expected, allowance).size == 0
    assert errors.measure(torch.zeros_like(expected), expected, allowance).size > 1
    assert errors.measure(expected.index_fill(1, torch.tensor([4095]), 0), expected, allowance).size > 0.1
