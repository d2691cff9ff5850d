"""Advice for PyTorch steps that wait for the host must name the cause, and be possible to follow."""

import re

import pytest

from kperf.runner.try_.search_record import Predictor
from tests.support import ADD, PyTorch, steps

GEMM = "nvjet_tst_64x8"
BACKWARD = "autograd::engine::evaluate_function: MmBackward0"
OP_US = 40


def issue(trace, now, ops):
    """Adds one short kernel for each op, given as its name, its kernel and its recorded arguments. Returns the time."""
    for name, kernel, recorded in ops:
        trace.op(name, now + 1, now + 30, **recorded).kernel(kernel, now + 15, now + 18, now + 10)
        now += OP_US
    return now


def layers(count):
    return [("aten::mm", GEMM, {}), *[("aten::add", ADD, {})] * 3] * count


def findings(cli, path):
    return {row["remedy"]: row for row in cli.rows("advise", path)}


@pytest.mark.parametrize(
    ("op", "kernel", "remedy"),
    [
        ("aten::_scaled_dot_product_cudnn_attention", "cudnn_generated_fort_native_sdpa_sm90", "attention-backend"),
        ("aten::cudnn_convolution", "sm90_xmma_fprop_implicit_gemm_bf16", "fixed-shapes"),
        ("aten::to", ADD, "offload-host-work"),
        (None, GEMM, "offload-host-work"),
    ],
)
def test_a_pause_is_attributed_to_the_call_that_it_lies_in(cli, op, kernel, remedy):
    def build(trace, now):
        trace.op(op or "aten::mm", now + (10 if op else 29_000), now + 29_050)
        trace.kernel(kernel, now + 29_020, now + 29_900, now + 29_010)

    found = findings(cli, steps(build, 30_000))
    assert {"attention-backend", "fixed-shapes", "offload-host-work"} & found.keys() == {remedy}
    assert found[remedy]["gain_us"] == pytest.approx(28_000, rel=0.1)
    assert not op or re.search(f"in(side)? `{op}`", found[remedy]["title"] + found[remedy]["evidence"])


@pytest.mark.parametrize(("grows", "remedies"), [(True, {"static-cache"}), (False, {"cuda-graph", "compile"})])
def test_a_growing_kv_cache_is_made_static_before_any_graph(cli, grows, remedies):
    append = ("aten::cat", "CatArrayBatchedCopy", {"dims": [[[1, 8, 230, 64], [1, 8, 1, 64]], []]})
    sampling = ("aten::argmax", "reduce_kernel<ArgMaxOps>", {})

    def build(trace, now):
        issue(trace, now, [*[*layers(2), *[append] * grows] * 10, ("aten::mm", GEMM, {}), sampling])

    found = findings(cli, steps(build, 3800))
    assert {"static-cache", "cuda-graph", "compile"} & found.keys() == remedies


def training(trace, now, updates=0, reads_a_value=False):
    now = issue(trace, now, layers(20))
    if reads_a_value:
        trace.op("aten::item", now + 1, now + 400).copy("DtoH (Device -> Pinned)", 4, now + 8, now + 10, now + 2)
        trace.call("cudaStreamSynchronize", now + 5, now + 399)
        now += 400
    end = issue(trace, now, layers(20))
    trace.op(BACKWARD, now, end)
    issue(trace, end, [("aten::mul_", ADD, {})] * updates)


def test_the_compiler_is_not_promised_to_save_the_hosts_time(cli):
    path = steps(training, 160 * OP_US + 10)
    found = findings(cli, path)
    assert found["compile"]["gain_low_us"] == 0 < found["compile"]["gain_us"] < found["cuda-graph"]["gain_us"] / 2
    assert "torch.compiler.cudagraph_mark_step_begin()" in found["cuda-graph"]["change"]
    assert "up to" in cli("advise", path).stdout


def test_the_layers_of_pytorchs_own_encoder_are_compiled_one_by_one(cli):
    def build(trace, now):
        trace.frame("nn.Module: TransformerEncoder_0", now, now + 80 * OP_US)
        training(trace, now)

    found = findings(cli, steps(build, 160 * OP_US + 10))
    for remedy in ("compile", "cuda-graph"):
        assert "`nn.TransformerEncoder`, so compile each of its `layers`" in found[remedy]["change"]


def test_compiling_the_model_does_not_speed_up_the_update_after_it(cli):
    plain = findings(cli, steps(training, 160 * OP_US + 10))
    updated = findings(cli, steps(lambda trace, now: training(trace, now, updates=80), 240 * OP_US + 10, name="more"))
    for remedy in ("compile", "cuda-graph"):
        assert updated[remedy]["gain_us"] == pytest.approx(plain[remedy]["gain_us"], rel=0.1)
    assert updated["cuda-graph"]["gain_high_us"] > 1.3 * plain["cuda-graph"]["gain_high_us"]


def test_the_compilers_graphs_may_take_the_step_below_its_traced_gpu_time(cli):
    def build(trace, now):
        for began in range(now, now + 160 * OP_US, OP_US):
            name, kernel = ("aten::add", ADD) if (began - now) % (8 * OP_US) else ("aten::mm", GEMM)
            trace.op(name, began + 1, began + 30).kernel(kernel, began + 15, began + 35, began + 10)
        trace.op(BACKWARD, now + 80 * OP_US, now + 160 * OP_US)

    graph = findings(cli, steps(build, 160 * OP_US + 10))["cuda-graph"]
    idle_us = 100 * graph["gain_us"] / graph["gain_pct"] - 160 * 20
    assert graph["gain_us"] <= idle_us < graph["gain_high_us"]


def test_a_synchronization_that_splits_the_model_is_removed_before_a_graph(cli):
    found = findings(cli, steps(lambda trace, now: training(trace, now, reads_a_value=True), 170 * OP_US + 10))
    assert found["remove-sync"]["gain_us"] < found["cuda-graph"]["gain_us"]
    assert (found["remove-sync"]["position"], found["cuda-graph"]["position"]) == (1, 2)


@pytest.mark.parametrize("is_constant", [True, False])
def test_a_mask_of_constant_size_does_not_rule_out_a_graph(cli, is_constant):
    def build(trace, now):
        trace.op("aten::index", now + 1, now + 39).copy("DtoH (Device -> Pinned)", 4, now + 8, now + 10, now + 2)
        trace.call("cudaStreamSynchronize", now + 5, now + 38)
        size = 140 if is_constant else 140 + now
        selected = ("aten::add", ADD, {"dims": [[size], [size], []], "types": ["float", "float", "Scalar"]})
        issue(trace, now + OP_US, [selected, *layers(20)])

    graph = findings(cli, steps(build, 82 * OP_US + 10)).get("cuda-graph")
    assert bool(graph) == is_constant
    if graph:
        assert graph["gain_low_us"] == 0 and graph["gain_pct"] > 80
        assert "compute their indices once, before the loop" in graph["change"]


@pytest.mark.parametrize("varies", [True, False])
def test_batches_of_different_lengths_are_padded_before_a_graph(cli, varies):
    def build(trace, now):
        recorded = {"dims": [[64 + now * varies // 100, 64], [64, 64]], "types": ["float", "float"]}
        end = issue(trace, now, [("aten::mm", GEMM, recorded), ("aten::add", ADD, {})] * 80)
        trace.op(BACKWARD, now + 80 * OP_US, end)

    graph = findings(cli, steps(build, 160 * OP_US + 10))["cuda-graph"]
    assert ("Pad the batches" in graph["change"], graph["gain_low_us"] == 0) == (varies, varies)


def test_each_model_of_a_step_costs_a_call_of_the_compiled_code(cli):
    def gain_us(models):
        def build(trace, now):
            length = 80 * OP_US // models
            for index in range(models):
                trace.frame(f"nn.Module: Net_{index}", now + index * length, now + (index + 1) * length - 1)
            training(trace, now)

        return findings(cli, steps(build, 160 * OP_US + 10, name=f"models{models}"))["cuda-graph"]["gain_us"]

    # Only one pass in two is a backward pass, so two of the four calls are trained.
    assert gain_us(1) - gain_us(4) == pytest.approx(1000 + 2 * 150, rel=0.1)


def test_gathering_the_gradients_for_a_foreach_op_is_not_other_host_work(cli):
    def build(trace, now):
        issue(trace, issue(trace, now, layers(20)) + 5000, [("aten::_foreach_norm", "multi_tensor_apply_kernel", {})])

    assert "offload-host-work" not in findings(cli, steps(build, 81 * OP_US + 5010))


@pytest.mark.parametrize(("callee_end", "site"), [(9, "train.py (main)"), (4 * 3300, "train.py:44 (main)")])
def test_a_frame_that_moved_on_since_the_profiler_started_has_no_line(cli, callee_end, site):
    def build(trace, now):
        if not now:
            trace.frame("train.py(44): main", 0, 4 * 3300).frame("torch/optim/adam.py(7): step", 1, callee_end)
            trace.frame("torch/profiler/profiler.py(236): start_trace", 2, 8)
        issue(trace, now + 10, layers(20))

    assert findings(cli, steps(build, 3300))["cuda-graph"]["site"] == site


@pytest.mark.parametrize("step_count", [1, 4])
def test_an_optimizer_that_steps_for_each_parameter_group_ends_one_step(cli, step_count):
    trace = PyTorch()
    now = 0
    for _ in range(step_count):
        now = issue(trace, now, [*layers(8), ("aten::sum", "reduce_kernel", {})])
        for _ in range(2):
            end = issue(trace, now, [("aten::_fused_adamw_", "multi_tensor_apply_kernel<FusedAdam>", {})])
            trace.range("Optimizer.step#AdamW.step", now, end - 1)
            now = end
    cli("ingest", trace.save("deepspeed"))
    found = cli.sql("select steps, step_us from regimes where steps > 0")
    assert found == [{"steps": 4, "step_us": pytest.approx(35 * OP_US, rel=0.02)}] * (step_count > 1)


def test_a_model_with_2d_and_3d_convolutions_is_not_converted_whole(cli):
    def build(trace, now):
        for began, name in ((now, "aten::conv2d"), (now + 1000, "aten::conv3d")):
            trace.op(name, began + 1, began + 50).kernel("nchwToNhwcKernel", began + 20, began + 400, began + 10)
            trace.kernel("sm90_xmma_fprop_implicit_gemm_bf16", began + 400, began + 990, began + 20)

    assert "Convert each such layer" in findings(cli, steps(build, 2000))["channels-last"]["change"]


def test_the_caller_of_a_librarys_attention_is_not_told_to_fuse_its_launches(cli):
    def build(trace, now):
        recorded = {"dims": [[1, 8, 1, 64], [1, 8, 230, 64], [1, 8, 230, 64]], "types": ["c10::BFloat16"] * 3}
        trace.op("aten::_scaled_dot_product_cudnn_attention", now + 1, now + 50, **recorded)
        for began in (now + 10, now + 20):
            trace.kernel("cudnn_generated_fort_native_sdpa_sm90", began + 5, began + 7, began)

    cli("ingest", steps(build, 60))
    assert "cudnn_attention" in (output := cli("top").stdout)
    assert "fuse its" not in output


@pytest.mark.parametrize(
    ("op", "reason", "has_compile"),
    [
        ("aten::lstm", "leaves PyTorch's RNN modules in eager mode", True),
        ("LeakyReluBackwardBackward0", "does not support this step's double backward pass", False),
    ],
)
def test_the_compiler_is_not_advised_for_what_it_cannot_compile(cli, op, reason, has_compile):
    def build(trace, now):
        trace.op(op, now, now + 4 * OP_US)
        training(trace, now)

    found = findings(cli, steps(build, 160 * OP_US + 10))
    assert reason in found["cuda-graph"]["change"]
    assert "reduce-overhead" not in found["cuda-graph"]["change"]
    assert ("compile" in found) == has_compile


def small_model(trace, now):
    """A model of eight launches, in a step of 48."""
    trace.frame("nn.Module: Policy_0", now, now + 4 * OP_US - 1)
    start = issue(trace, now, [*layers(1), *[("aten::add", ADD, {})] * 20])
    end = issue(trace, start, layers(1))
    trace.op(BACKWARD, start, end)
    issue(trace, end, [("aten::mul_", ADD, {})] * 20)


def test_graphs_around_a_small_model_are_left_to_a_capture_by_hand(cli):
    finding = findings(cli, steps(small_model, 48 * OP_US + 10))["cuda-graph"]
    assert "The graphs of `torch.compile` would save little" in finding["change"]
    assert finding["gain_low_us"] == 0
    assert finding["gain_pct"] > 50


def test_try_predicts_the_compilers_graphs_and_not_a_capture_by_hand():
    trace = [steps(small_model, 48 * OP_US + 10)]
    predictor = Predictor([])
    predictor.advise(trace)
    low, likely, high = predictor.predict(trace, (), ("cuda-graph",))
    assert low < likely < 0 < high


def test_a_gain_within_the_hosts_noise_is_not_promised(cli):
    def build(trace, now):
        end = issue(trace, now, layers(20))
        trace.range("Optimizer.step#Adam.step", end, end + 4 * OP_US)
        names = ("lerp_", "mul_", "addcmul_", "addcdiv_")
        issue(trace, end, [(f"aten::_foreach_{name}", "multi_tensor_apply_kernel", {}) for name in names])

    finding = findings(cli, steps(build, 84 * OP_US + 10))["fuse-optimizer"]
    assert 2 < finding["gain_pct"] < 5
    assert finding["gain_low_us"] == 0
