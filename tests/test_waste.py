"""Work that need not be done: on small real traces, on hand-built steps, and on the ward."""

import pytest

from benchmarks import advice as benchmark
from tests.support import CORPUS, ROOT, needs_corpus, read_csv, steps

WASTE = ROOT / "tests/fixtures/waste"
BF16, NODE = "c10::BFloat16", "autograd::engine::evaluate_function: "


def waste(cli, path):
    return {row["remedy"]: row for row in cli.rows("advise", path) if row["kind"] == "waste"}


class Host:
    """Issues ops one after another, each in 20 µs, onto a GPU that runs them in order."""

    def __init__(self, trace, now):
        self.trace, self.now, self.free = trace, now + 1, now

    def op(self, name, dims, gpu_us=0, *, kernel="elementwise_kernel", values=None, host_us=20):
        recorded = {"dims": dims, "types": [BF16] * len(dims), "values": values or [""] * len(dims)}
        self.trace.op(f"aten::{name}", self.now, self.now + host_us - 1, **recorded)
        if gpu_us:
            start = max(self.free, self.now + 10)
            self.free = start + gpu_us
            self.trace.kernel(kernel, start, self.free, self.now + 5, grid=1056)
        self.now += host_us

    def linear(self, rows, gpu_us, width=4096):
        self.op("linear", [[rows, width], [width, width], []], gpu_us, kernel="nvjet_tst_256x128")

    def node(self, name, body):
        began, self.now = self.now, self.now + 1
        body()
        self.trace.op(NODE + name, began, self.now)
        self.now += 1


def traced(program, period, peak=None):
    def build(trace, now):
        program(host := Host(trace, now))
        trace.call("cudaStreamSynchronize", host.now, max(host.free, host.now) + 1)
        if peak:
            memory = {"Total Allocated": peak, "Bytes": 1, "Device Type": 1, "Device Id": 0}
            trace.events.append({"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": now + 50, "args": memory})

    return steps(build, period)


@pytest.mark.parametrize(
    ("name", "remedy", "measured_us"),
    [
        ("transposed", "cast-weights-once", 1552 - 481),
        ("round_trip", "compute-on-gpu", 55666 - 756),
        ("memory_bank", "preallocate", 2255 - 820),
        ("additive", "causal-flag", 1012 - 450),
        ("w05", "use-float32", 13650 - 7632),
    ],
)
def test_the_remedy_holds_the_stopwatchs_gain_and_is_gone_afterwards(cli, name, remedy, measured_us):
    [found] = waste(cli, WASTE / f"{name}.before.json.gz").values()
    assert (found["remedy"], found["position"]) == (remedy, 1)
    assert found["gain_low_us"] <= measured_us <= found["gain_high_us"]
    assert waste(cli, WASTE / f"{name}.after.json.gz") == {}


def test_layers_a_scan_and_a_class_token_are_no_waste(cli):
    assert waste(cli, WASTE / "stacked.before.json.gz") == {}


def test_in_training_only_frozen_weights_need_no_cast(cli):
    found = waste(cli, WASTE / "frozen.before.json.gz")["cast-weights-once"]
    assert found["evidence"].startswith("8 copies")
    assert found["change"].startswith("Load the frozen weights")


@pytest.mark.parametrize(
    ("peak", "gain_us", "caveat"),
    [
        (None, 4000, "about 4.29 GB more memory, and the GPU has 151 GB in total. To see whether that fits"),
        (50 * 10**9, 4000, "which fits: the step peaks at 50 GB of 151 GB"),
        (133_500 * 10**6, 2000, "which does not fit in 151 GB"),
    ],
)
def test_recomputation_is_undone_as_far_as_memory_allows(cli, peak, gain_us, caveat):
    def program(host):
        def again():
            host.linear(131072, 1000)
            host.op("mm", [[4096, 131072], [131072, 4096]], 1000, kernel="nvjet_tst_256x128")

        for _ in range(4):
            host.linear(131072, 1000)
        for _ in range(4):
            host.node("MmBackward0", again)

    found = waste(cli, path := traced(program, 12020, peak))["store-activations"]
    assert found["gain_us"] == pytest.approx(gain_us, rel=0.01)
    assert caveat in found["caveat"]
    cli("ingest", path)
    assert cli.value("SELECT peak_memory_bytes FROM regimes") == peak


@pytest.mark.parametrize(
    ("is_recurrent", "titles"), [(False, ["A loop runs the same ops on 32 slices, one at a time"]), (True, [])]
)
def test_a_loop_over_slices_counts_unless_it_carries_a_state(cli, is_recurrent, titles):
    def program(host):
        for index in range(32):
            host.op("select", [[32, 8, 512], [], []], values=["", "0", str(index)])
            host.linear(8, 4, width=512)
            if is_recurrent:
                host.op("add", [[8, 512], [8, 512], []], 2)
            host.op("tanh", [[8, 512]], 2)

    assert [row["title"] for row in waste(cli, traced(program, 32 * (60 + 20 * is_recurrent) + 5)).values()] == titles


@pytest.mark.parametrize(("rows", "targets"), [([40, 71, 9, 55, 63], ['{"over": "experts"}']), ([40] * 5, [])])
def test_uneven_rows_tell_experts_from_layers(cli, rows, targets):
    def program(host):
        for each in rows:
            host.linear(each, 4, width=512)
            host.op("silu", [[each, 512]], 2)

    assert [row["target"] for row in waste(cli, traced(program, 205)).values()] == targets


def test_micro_batches_are_one_pass_each_before_one_update(cli):
    def program(host):
        for _ in range(4):
            host.linear(16, 10)
            host.node("MmBackward0", lambda: host.op("mm", [[16, 4096], [4096, 4096]], 10, kernel="nvjet_tst"))

    found = waste(cli, traced(program, 175))["batch-the-loop"]
    assert found["change"].startswith("Make each micro-batch 4 times as large")
    assert found["gain_pct"] == pytest.approx(68, abs=7)  # three of four rounds go


def test_freeing_is_not_a_sync_of_the_users(cli):
    def build(trace, now):
        trace.call("cudaMalloc", now + 1, now + 1001).kernel("gemm", now + 1010, now + 3010, now + 1002, grid=1056)
        trace.call("cudaFree", now + 1010, now + 3510)

    [found] = [row for row in cli.rows("advise", steps(build, 3512)) if row["kind"] != "tune"]
    assert (found["remedy"], found["gain_us"]) == ("keep-allocator-cache", pytest.approx(1510, rel=0.02))


def test_launches_that_return_after_their_kernel_are_a_switch(cli):
    def build(trace, now):
        for start in range(now, now + 2000, 100):
            trace.call("cudaLaunchKernel", start + 30, start + 99)
            trace.event("kernel", "gemm", start + 40, start + 95, correlation=len(trace.events), device=0, stream=7)

    found = waste(cli, steps(build, 2000))["debugging-off"]
    assert found["change"] == "Unset `CUDA_LAUNCH_BLOCKING`."
    assert found["best_step_us"] == pytest.approx(20 * (55 + 1.5), rel=0.01)  # the kernels, and the gaps of a queue


def test_anomaly_detection_and_a_slow_indexed_sum(cli):
    def program(host):
        def checked():
            host.op("mul", [[4096, 4096]] * 2, 30)
            host.op("isnan", [[4096, 4096]], 100)

        for _ in range(3):
            host.node("MulBackward0", checked)
        dims = [[8, 1024], [], [8192, 1024], [], []]
        host.node("IndexBackward0", lambda: host.op("_index_put_impl_", dims, 1000, kernel="indexing_backward_kernel"))

    found = waste(cli, traced(program, 1405))
    assert {name: round(row["gain_us"], -2) for name, row in found.items()} == {
        "index-select": 1000,
        "debugging-off": 300,
    }


@needs_corpus
def test_the_ward(tmp_path):
    traces = benchmark.read(CORPUS / "ward", tmp_path / "ward.db")
    cases = [benchmark.case(n, traces[f"w{n:02}.before"], traces[f"w{n:02}.after"]) for n in range(1, 14)]
    assert sum((each["position"] or 9) <= 3 for each in cases) >= 12
    assert sum(each["position"] == 1 for each in cases) >= 11
    assert sum(each["within"] for each in cases) >= 12
    assert all(each["gone"] for each in cases)
    fixed = [trace for run, trace in traces.items() if run.endswith(".after") or not trace["change"]]
    assert [each["remedy"] for trace in fixed for each in trace["findings"] if each["kind"] == "waste"] == []


@needs_corpus
@pytest.mark.parametrize("script", ["finetune", "pictures"])
def test_sets_of_changes_replay_as_the_stopwatch_found_them(cli, script):
    names = {
        "tf32": "allow-tf32",
        "stored": "store-activations",
        "workers": "loader-workers",
        "layout": "channels-last",
    }
    cli("ingest", CORPUS / f"scripts/{script}.json.gz")
    positions = {row["remedy"]: row["position"] for row in cli.rows("advise")}
    for row in (row for row in read_csv(CORPUS / "scripts/tried.csv") if row["script"] == script):
        chosen = [
            positions[names.get(each, each)] for each in row["changes"].split("+") if each not in ("none", "fused")
        ]
        if chosen:
            [found] = cli.rows("what-if", *(word for each in chosen for word in ("--finding", each)))
            assert found["new_step_us"] == pytest.approx(float(row["step_us"]), rel=0.25)
