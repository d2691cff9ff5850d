"""A trace must explain the step that was timed before the profiler started, or say that it does not."""

import json

import numpy as np
import pytest

from kperf.runner.try_.search_record import Predictor
from kperf.trace.steps import classes
from tests.support import CORPUS, needs_corpus, steps

WORKERS = "enumerate(DataLoader)#_MultiProcessingDataLoaderIter.__next__"
SERIAL = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"
GEMM_US = 10_000


def training(waits_us, timed_us=None, loader=WORKERS, timed_loader=None, has_pinning_thread=False):
    """Returns a trace whose steps wait for a batch, and then for one fp32 GEMM. `timed_loader` is wait, workers, limit."""
    remaining_us = iter(waits_us)

    def build(trace, now):
        loaded = now + 10 + next(remaining_us)
        if loader:
            trace.range(loader, now + 10, loaded)
        if has_pinning_thread:
            trace.call("cudaHostAlloc", loaded - 100, tid=2)
        trace.op("aten::mm", loaded + 5, loaded + 20, dims=[[6144, 6144]] * 2, types=["float"] * 2)
        trace.kernel("sm80_xmma_gemm_f32f32_f32f32_f32", loaded + 20, loaded + 20 + GEMM_US, loaded + 10)
        trace.call("cudaStreamSynchronize", loaded + 25, loaded + 25 + GEMM_US)

    path = steps(build, [wait_us + GEMM_US + 50 for wait_us in waits_us])
    header = {"kperfTimedStepNs": 1000 * timed_us} if timed_us else {}
    if timed_loader:
        wait_us, workers, limit = timed_loader
        header |= {"kperfLoaderWaitNs": 1000 * wait_us, "kperfLoaderWorkers": workers, "kperfWorkerLimit": limit}
    path.write_text(json.dumps(header | json.loads(path.read_text())))
    return path


def findings(cli, path):
    return {row["remedy"]: row for row in cli.rows("advise", path)}


@pytest.mark.parametrize(("timed_us", "steady_steps"), [(20_000, 4), (10_200, 2), (None, 2)])
def test_slow_steps_are_no_outliers_if_the_timed_step_has_them_too(cli, timed_us, steady_steps):
    cli("ingest", training([20_000, 20_000, 200, 200], timed_us))
    assert cli.value("select steady_steps from regimes") == steady_steps


def test_what_a_slow_loader_hides_is_listed_after_it(cli):
    path = training([20_000, 20_000, 200, 200], 20_000)
    loader, autocast, *_ = cli.rows("advise", path)
    assert (loader["remedy"], loader["gain_us"]) == ("loader-workers", pytest.approx(10_000, rel=0.02))
    assert (autocast["remedy"], autocast["gain_us"]) == ("autocast", 0)
    assert autocast["gain_left_us"] > GEMM_US / 2
    assert "Gain: nothing alone, and about 8.07 ms per step once the host keeps up." in cli("advise", path).stdout


def test_a_long_step_is_no_outlier_if_the_others_are_too_fast_even_with_the_profiler():
    lengths = np.array([16] * 15 + [568])
    is_long = lengths > 16
    assert not classes.without_typical(is_long, lengths, timed_ns=28).any()
    assert classes.without_typical(is_long, lengths, timed_ns=15).sum() == 1


def test_try_predicts_a_range_for_what_the_loader_hid(cli):
    traces = [training([20_000, 20_000, 200, 200], 20_000)]
    predictor = Predictor([])
    predictor.advise(traces)
    low, likely, high = predictor.predict(traces, ("loader-workers",), ("autocast",))
    assert low < likely == pytest.approx(8070 / 10_000, rel=0.02)
    assert likely < high < 1


def test_a_wait_that_the_trace_lacks_is_inferred_but_not_promised(cli):
    found = findings(cli, training([200] * 4, 30_000))["loader-workers"]
    assert (found["gain_low_us"], found["gain_us"]) == (0, pytest.approx(20_000, rel=0.02))
    assert "The likely cause is the loader" in found["evidence"]


@pytest.mark.parametrize(
    ("loader", "timed_loader", "gain_us", "change"),
    [
        (WORKERS, (20_000, 1, 14), 20_000, "Increase `num_workers` to 14,"),
        (WORKERS, (20_000, 4, 6), 30_000 * (1 - (4 / 6) ** 0.85), "Increase `num_workers` to 6,"),
        (WORKERS, (20_000, 6, 6), 15_000, "The cores allow no more workers."),
        (SERIAL, (20_000, 0, 14), 19_600, "num_workers=14,"),
        (SERIAL, (20_000, 0, 2), 30_000 - 20_000 * 0.5**0.85, "num_workers=2,"),
    ],
)
def test_the_timed_wait_and_the_cores_decide_the_gain_of_workers(cli, loader, timed_loader, gain_us, change):
    found = findings(cli, training([200] * 4, 30_000, loader, timed_loader))["loader-workers"]
    assert found["gain_us"] == pytest.approx(gain_us, rel=0.02)
    assert (found["gain_low_us"] == 0) == ("no more" in change)
    assert change in found["change"]
    assert "the host waited 20.00 ms per step" in found["evidence"]


def test_a_wait_that_only_the_trace_has_gets_no_finding(cli):
    cli("ingest", training([8000] * 4, 10_200, timed_loader=(150, 4, 14)))
    assert cli.value("select untraced_step_us from regimes") == pytest.approx(10_200, rel=0.01)
    assert cli.value("select count(*) from findings where remedy = 'loader-workers'") == 0


@pytest.mark.parametrize("options", [{"loader": None}, {"timed_loader": (150, 4, 14)}], ids=["no loader", "fast one"])
def test_time_that_the_trace_lacks_is_stated_and_no_finding_claims_it(cli, options):
    path = training([200] * 4, 30_000, **options)
    assert "The trace does not explain 19." in cli("advise", path).stdout
    found = findings(cli, path)
    assert "loader-workers" not in found
    assert found["autocast"]["gain_pct"] == pytest.approx(100 * found["autocast"]["gain_us"] / 30_000)


@pytest.mark.parametrize(
    ("timed_us", "verdict"), [(10_000, "near_limit"), (11_000, "cannot_judge"), (8000, "cannot_judge")]
)
def test_a_trace_that_differs_from_its_timed_step_gets_no_all_clear(cli, timed_us, verdict):
    def build(trace, now):
        trace.op("aten::mm", now + 5, now + 20, dims=[[16384, 16384]] * 2, types=["c10::BFloat16"] * 2)
        trace.kernel("nvjet_tst_256x128", now + 20, now + 9990, now + 10)
        trace.call("cudaStreamSynchronize", now + 25, now + 9995)

    path = steps(build, 10_000)
    path.write_text(json.dumps({"kperfTimedStepNs": 1000 * timed_us} | json.loads(path.read_text())))
    assert json.loads(cli("advise", path, "--format", "summary").stdout)["verdict"] == verdict


def test_another_threads_calls_do_not_hide_a_wait_for_the_loader(cli):
    found = findings(cli, training([200_000] * 3, has_pinning_thread=True))["loader-workers"]
    assert (found["position"], found["gain_us"]) == (1, pytest.approx(180_000, rel=0.02))


@needs_corpus
@pytest.mark.parametrize(
    ("name", "first", "measured"),
    [
        ("wild/scripts/mnist", "loader-workers", {"loader-workers": 4830}),
        ("wild/scripts/imagenet", "loader-workers", {}),
        ("wild/scripts/nanogpt", "cuda-graph", {"cuda-graph": 15_781 / 2, "compile": 15_781 * (1 - 1 / 1.17)}),
        ("wild/scripts/words", "cuda-graph", {"compile": 0}),
        ("wild/scripts/generate", "attention-backend", {"static-cache": 51_453 - 16_000 / 4.13}),
        ("faults/advice-loader-bound-with-no-finding", "loader-workers", {}),
    ],
)
def test_public_scripts(cli, name, first, measured):
    found = findings(cli, CORPUS / f"{name}.json.gz")
    assert found[first]["position"] == 1
    assert found[first]["gain_pct"] > (55 if "faults" in name else 30)
    for remedy, gain_us in measured.items():
        assert found[remedy]["gain_low_us"] <= gain_us <= found[remedy]["gain_high_us"]
