"""What holds for the replay of any step. The steps come from a small model of a host and a GPU."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kperf.analysis import findings
from kperf.records import ReadOptions
from kperf.replay.edits import Edit
from kperf.roofline.hardware import Catalog
from kperf.workflows import file_analysis
from tests.support import PyTorch, steps

# The host's time before a launch, its kernel's, its stream, and whether the host then waits for the GPU.
LAUNCH = st.tuples(
    st.sampled_from([3, 20, 300]), st.sampled_from([4, 50, 900]), st.sampled_from([7, 7, 9]), st.booleans()
)
PROGRAM = st.lists(LAUNCH, min_size=1, max_size=12)
SHARES = st.lists(st.sampled_from([0, 0.3, 1]), min_size=12, max_size=12)


def advisor_of(program):
    trace, host, free = PyTorch(), 0, {7: 0, 9: 0}
    for number in range(5):
        began = host
        for place, (think, length, stream, waits) in enumerate(program):
            start = max(host + think + 5, free[stream] + 1.5)
            trace.kernel(f"k{place}", start, start + length, host + think, stream=stream)
            host, free[stream] = host + think + 2, start + length
            if waits or place == len(program) - 1:
                returned = max(host + 1, *free.values()) + 2
                trace.call("cudaDeviceSynchronize", host + 1, returned)
                host = returned
        trace.range(f"ProfilerStep#{number}", began, host)
    [run] = file_analysis.runs([trace.save("model")], ReadOptions(), [], lambda message: None)
    return findings.advisor_of(run.regimes[0], Catalog()), host / 5


def shortening(step, shares):
    tasks, calls = step.program.tasks, range(len(step.sample.host_calls))
    return Edit(
        durations={
            index: task.duration_us * share for (index, task), share in zip(enumerate(tasks), shares, strict=False)
        },
        host=dict(zip(calls, reversed(shares), strict=False)),
        unblocked=frozenset(call for call, share in zip(calls, shares, strict=False) if not share),
    )


@given(PROGRAM)
def test_unedited_it_gives_the_traced_mean(program):
    advisor, mean_us = advisor_of(program)
    assert advisor.replay.mean_us(advisor.estimator.baseline, 0) == pytest.approx(mean_us, rel=0.01, abs=1)


@given(PROGRAM, SHARES, st.sampled_from([0, 1]))
def test_an_edit_that_only_shortens_never_makes_it_longer(program, shares, profiler):
    advisor, _ = advisor_of(program)
    edits = [shortening(step, shares) for step in advisor.steps]
    assert (
        advisor.replay.mean_us(edits, profiler) <= advisor.replay.mean_us(advisor.estimator.baseline, profiler) + 1e-6
    )


@given(PROGRAM, SHARES)
def test_no_result_is_under_its_busiest_stream(program, shares):
    advisor, _ = advisor_of(program)
    [step] = advisor.steps
    edit, busy_us = shortening(step, shares), {7: 0, 9: 0}
    for index, launch in enumerate(step.sample.launches):
        busy_us[launch.stream] += edit.durations[index]
    assert advisor.replay.mean_us([edit], 1) >= max(busy_us.values()) - 1e-6


@given(PROGRAM)
def test_no_finding_wins_more_than_the_step_has(program):
    advisor, _ = advisor_of(program)
    for gain in advisor.gains():
        assert 0 <= gain.saved_us.low <= gain.saved_us.likely <= gain.saved_us.high < advisor.untraced_us


@pytest.mark.parametrize("edit", [Edit({0: 0}), Edit(moved=frozenset({0}))], ids=["removed", "moved"])
def test_a_launch_that_goes_leaves_the_stall_before_it(edit):
    trace = PyTorch()
    for number in range(5):
        began = 10_000 * number
        trace.kernel("late", began + 9000, began + 9100, began + 10)
        trace.kernel("next", began + 9102, began + 9990, began + 20)
        trace.call("cudaDeviceSynchronize", began + 30, began + 9995)
        trace.range(f"ProfilerStep#{number}", began, began + 10_000)
    [run] = file_analysis.runs([trace.save("model")], ReadOptions(), [], lambda message: None)
    advisor = findings.advisor_of(run.regimes[0], Catalog())
    assert advisor.replay.mean_us([edit] * len(advisor.steps), 0) == pytest.approx(9900, abs=5)


@pytest.mark.parametrize(
    ("kernel_us", "timed_us", "step_us"),
    [(10, 1500, 1500), (10, 3800, 3800), (10, 9000, 9000), (99, 1500, 4000), (50, 1500, 2100)],
    ids=["quicker host", "slower host", "slower than traced", "bound by the GPU", "no quicker than its kernels"],
)
def test_a_step_that_was_timed_with_no_profiler_sets_the_hosts_pace(cli, kernel_us, timed_us, step_us):
    def build(trace, now):
        for began in range(now + 10, now + 4000, 100):
            trace.op("aten::relu", began, began + 20).kernel("relu", began + 9, began + 9 + kernel_us, began + 2)

    path = steps(build, 4000)
    path.write_text(json.dumps({"kperfTimedStepNs": 1000 * timed_us} | json.loads(path.read_text())))
    cli("ingest", path)
    assert cli.value("select untraced_step_us from regimes") == pytest.approx(step_us, rel=0.05)
    assert (cli.value("select max(gain_us) from findings") or 0) < step_us
