"""Every step counts: rare ones, large ones, and the time between them. What happens once is named and left out."""

import numpy as np
import pytest

from kperf import limits
from kperf.trace.steps import classes
from tests.support import ADD, CORPUS, PyTorch, needs_corpus, steps

SGEMM = "ampere_sgemm_128x64_nn"
LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


def product(trace, issued, start):
    trace.op("aten::mm", issued + 1, issued + 9, dims=[[4096, 4096], [4096, 4096]], types=["float", "float"])
    return trace.kernel(SGEMM, start + 10, start + 2510, issued + 3)


def test_a_host_as_slow_as_the_gpu_hides_no_change(cli):
    def build(trace, now):
        for start in range(now, now + 25020, 2502):
            product(trace, start, start)

    text = cli("advise", steps(build, 25020)).stdout
    assert "GEMMs run in fp32" in text
    assert "with a faster host, it would save 2" in text
    assert "Nothing large is left" not in text


def test_a_step_too_large_to_keep_is_replayed_in_parts(cli, monkeypatch):
    def build(trace, now):
        for index in range(400):
            product(trace, now + 10 * index, now + 2502 * index)
        trace.call("cudaStreamSynchronize", now + 4020, now + 2502 * 400 + 10)

    trace = steps(build, 2502 * 400 + 20, number=2)
    whole = cli.rows("advise", trace)[0]
    monkeypatch.setattr(limits, "SAMPLE_EVENTS", 300)
    monkeypatch.setattr("kperf.trace.samples.sampling._PART_EVENTS", 100)
    in_parts = cli.rows("advise", trace)[0]
    assert (in_parts["remedy"], in_parts["gain_us"]) == ("autocast", pytest.approx(whole["gain_us"], rel=0.02))


def test_a_pause_in_every_fourth_step_is_in_the_mean_and_has_a_finding(cli):
    lengths = [5000, 5000, 5000, 25000] * 3
    ends = np.cumsum(lengths).tolist()

    def build(trace, now):
        end = next(each for each in ends if each > now)
        trace.kernel(ADD, end - 4980, end - 20, end - 4990).call("cudaStreamSynchronize", end - 4980, end - 15)

    cli("ingest", steps(build, lengths))
    assert cli.value("SELECT untraced_step_us FROM regimes") == pytest.approx(10000, rel=0.01)
    [found] = [each for each in cli.rows("advise") if each["remedy"] == "offload-host-work"]
    assert found["gain_us"] == pytest.approx(4500, rel=0.1)
    assert "This happens in 25 % of the steps" in found["evidence"]


def test_a_step_that_is_slow_once_is_named_and_left_out(cli):
    lengths = [5000, 5000, 90000, 5000, 5000, 5000]
    ends = np.cumsum(lengths).tolist()

    def build(trace, now):
        end = next(each for each in ends if each > now)
        trace.kernel(ADD, end - 4980, end - 20, end - 4990).call("cudaStreamSynchronize", end - 4980, end - 15)

    text = cli("advise", steps(build, lengths)).stdout
    assert "mean of 5 steady steps" in text
    assert "Left out as outliers: step 3 takes 90.00 ms" in text
    assert "Nothing large is left" not in text


def test_the_time_between_steps_is_part_of_the_loop(cli):
    trace = PyTorch()
    for now in range(0, 400_000, 80_000):
        trace.range(LOADER, now, now + 32_990).range("train", now + 33_000, now + 79_995)
        trace.kernel(ADD, now + 33_020, now + 79_980, now + 33_010).call(
            "cudaStreamSynchronize", now + 33_020, now + 79_990
        )
    text = cli("advise", trace.save("loop")).stdout
    assert "so an iteration takes 80.00 ms" in text
    gains = {each["remedy"]: each["gain_us"] for each in cli.rows("advise", "loop.json")}
    assert gains["loader-workers"] == pytest.approx(31_000, rel=0.07)


def test_clipping_inside_a_closure_is_not_the_update(cli):
    def build(trace, now):
        trace.range("Optimizer.step#SGD.step", now + 1, now + 90)
        trace.op("autograd::engine::evaluate_function: MmBackward0", now + 5, now + 10, tid=2)
        for place, op in enumerate(["_foreach_norm", "_foreach_mul_", "_foreach_add_"], 1):
            trace.op(f"aten::{op}", now + 20 * place, now + 20 * place + 9)
            trace.kernel("multi_tensor", now + 20 * place + 5, now + 20 * place + 15, now + 20 * place + 1)

    in_update = [row["label"] for row in cli.load(steps(build, 100)) if row["phase"].startswith("Optimizer")]
    assert in_update == ["aten::_foreach_add_"]


@pytest.mark.parametrize(
    ("lengths", "expected"),
    [
        ([10, 10, 10, 10], []),
        ([90, 10, 10, 10], [0]),
        ([90, 40, 10, 10, 10], [0, 1]),
        ([10, 10, 90, 10, 10], [2]),
        ([10, 90, 10, 10, 10, 90, 10, 10], []),  # it comes again
        ([10, 90], []),
    ],
)
def test_outliers(lengths, expected):
    assert np.flatnonzero(classes.outliers(np.array(lengths), np.zeros(len(lengths), bool))).tolist() == expected


def test_a_slow_step_that_is_sure_to_recur_is_no_outlier():
    assert not classes.outliers(np.array([10, 10, 90, 10]), np.array([False, False, True, False])).any()


def test_a_row_far_below_its_kind_is_never_an_all_clear(cli):
    def build(trace, now):
        size = [8, 16, 2048, 64]
        trace.op(
            "aten::_scaled_dot_product_efficient_attention",
            now + 1,
            now + 9,
            dims=[size, size, size, [], [], [], [], []],
            types=["c10::BFloat16"] * 3 + [""] * 5,
            values=["", "", "", "", "False", "0.", "False", ""],
        )
        trace.kernel("fmha_cutlassF_bf16_aligned_64x64_rf_sm80", now + 10, now + 1395, now + 5, grid=4096)

    text = cli("advise", steps(build, 1400)).stdout
    assert "Nothing large is left" not in text
    assert "this kind usually reach 47 %" in text


@needs_corpus
@pytest.mark.parametrize(
    ("name", "said", "not_said"),
    [
        ("engines/gemma2.sqlite", "Step: 11.81 ms (mean of 6", "Nothing large"),
        ("public/serving/sglang-decode.json.gz", "processes 3,025 tokens/s", "Nothing large"),
        ("public/kineto/a100-triton.json.gz", "The step is host-bound", "times the sum"),
        ("public/ranks/graphs16-rank0.json.gz", "outside the compiled code", "record_shapes"),
        ("public/serving/sglang-prefill.json.gz", "This kernel ships with the engine", "Nsight"),
        ("public/nsys/2024.5-a100-cloverleaf.sqlite", "cudaStreamWaitEvent", "PyTorch"),
        ("public/nsys/2022.2-a100-saxpy-mpi.sqlite", "ms), a 2.7", "With no profiler"),
        ("public/serving/vllm-rtx3090.json.gz", "--async-scheduling", "torch.compile"),
    ],
)
def test_first_screens(cli, name, said, not_said):
    text = cli("advise", CORPUS / name).stdout
    assert said in text
    assert not_said not in text
