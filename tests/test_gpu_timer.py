"""The analysis behind every GPU time of `kperf bench`, on a trace from scripts/record_timer_fixture.py."""

import gzip
import json

import pytest

from kperf.errors import KperfError
from kperf.gpu.bench.timing_analysis import Recording, calls_by_implementation, summarize
from tests.support import ROOT

FIXTURE = json.loads(gzip.decompress((ROOT / "tests/fixtures/gpu-timer.json.gz").read_bytes()))
RECORDING = Recording(**FIXTURE["recording"])
EVENT_TIMES_US = FIXTURE["event_times_us"]
CALLS = calls_by_implementation(RECORDING)
SUMMARIES = {name: summarize(calls) for name, calls in CALLS.items()}


@pytest.mark.parametrize("name", ["add", "copy", "add_twice", "two_streams"])
def test_the_time_agrees_with_cuda_events(name):
    assert SUMMARIES[name]["time_us"] == pytest.approx(EVENT_TIMES_US[name], rel=0.02)
    assert SUMMARIES[name]["p10_us"] <= SUMMARIES[name]["time_us"] <= SUMMARIES[name]["p90_us"]


def test_each_call_gets_its_own_launches_and_none_of_the_timers():
    launch_counts = {name: {len(call.launches) for call in calls} for name, calls in CALLS.items()}
    assert launch_counts == {
        "add": {1},
        "copy": {1},
        "add_twice": {2},
        "add_twice_with_a_host_gap": {2},
        "two_streams": {2},
        "unjoined_stream": {1},
        "host_only": {0},
    }
    assert {name: len(calls) for name, calls in CALLS.items()} == {name: RECORDING.order.count(name) for name in CALLS}


def test_a_gap_on_the_host_is_not_gpu_time():
    time_us = SUMMARIES["add_twice_with_a_host_gap"]["time_us"]
    assert time_us == pytest.approx(EVENT_TIMES_US["add_twice"], rel=0.02)
    assert EVENT_TIMES_US["add_twice_with_a_host_gap"] > 2 * time_us
    assert SUMMARIES["host_only"]["time_us"] == 0


def test_kernels_that_overlap_count_once():
    summary = SUMMARIES["two_streams"]
    [kernel] = summary["kernels"]
    assert kernel["total_us"] / summary["calls"] == pytest.approx(2 * summary["time_us"], rel=0.02)


def test_only_a_stream_that_nothing_waits_for_is_left_running():
    for name, calls in CALLS.items():
        assert {call.is_left_running for call in calls} == {name == "unjoined_stream"}, name


def test_the_launch_configuration_and_the_clock_are_read_from_the_trace():
    summary = SUMMARIES["add"]
    elements_per_thread = FIXTURE["elements"] / (summary["launch"]["blocks"] * summary["launch"]["threads"])
    assert (summary["launch"]["threads"], elements_per_thread, summary["launch"]["kernel_share"]) == (128, 8, 1)
    assert summary["clock_mhz"] == pytest.approx(1980, rel=0.02)  # the GPU's boost clock
    assert "launch" not in SUMMARIES["copy"]


def test_a_trace_that_lost_calls_is_refused():
    with pytest.raises(KperfError, match=r"the profiler saw (\d+) of \d+ calls"):
        calls_by_implementation(RECORDING._replace(order=[*RECORDING.order, "add"]))
