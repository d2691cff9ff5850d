"""A serving engine is recognized by its own names, and is told only of options that it has on that GPU."""

import re

import pytest

from kperf.advice import backends, remedies
from kperf.records.runs import Row
from tests.support import CORPUS, DEMO, PyTorch, needs_corpus

VLLM_DECODE = "execute_context_0(0)_generation_8(8)"
VLLM_PREFILL = "execute_context_1(300)_generation_0(0)"
TRTLLM_DECODE = "[Executor] _forward_step 3: 0 ctx reqs, 8 gen reqs"
TRTLLM_PREFILL = "[Executor] _forward_step 3: 1 ctx reqs, 300 ctx tokens, 0 gen reqs"


def host_bound(step_name, kernel="rms_norm_kernel", frame=None, has_graph=False):
    """Returns a trace of steps that launch 40 short kernels one by one, after a graph's replay if there is one."""
    trace = PyTorch()
    for now in range(0, 4000, 1000):
        trace.range(step_name, now, now + 999)
        if frame:
            trace.frame(frame, now + 1, now + 998)
        if has_graph:
            correlation = len(trace.call("cudaGraphLaunch", now + 2).events)
            for start in range(now + 10, now + 90, 2):
                trace.event("kernel", "gemm", start, start + 2, correlation=correlation, device=0, stream=7)
        for issued in range(now + 100, now + 980, 22):
            trace.kernel(kernel, issued + 5, issued + 7, issued)
    return trace.save("engine")


@pytest.mark.parametrize(
    ("step_name", "names", "stack"),
    [
        (VLLM_DECODE, {}, "vllm"),
        (VLLM_DECODE, {"frame": "sglang/srt/managers/scheduler.py(9): run_batch"}, "sglang"),
        (VLLM_DECODE, {"kernel": "create_flashinfer_kv_indices_triton"}, "sglang"),
        (VLLM_DECODE, {"kernel": "void tensorrt_llm::kernels::finalizeMoeRoutingKernel<half>(int)"}, "vllm"),
        ("step[DECODE bs=8]", {"kernel": "void vllm::rms_norm_kernel<half>(int)"}, "sglang"),
        (TRTLLM_DECODE, {}, "tensorrt-llm"),
    ],
)
def test_an_engine_is_known_by_its_own_names_before_its_step_ranges(cli, step_name, names, stack):
    cli("ingest", host_bound(step_name, **names))
    assert cli.value("SELECT stack FROM regimes") == stack


@needs_corpus
@pytest.mark.parametrize("name", ["sglang-decode", "sglang-prefill", "vllm-decode"])
def test_real_engines_are_told_apart(cli, name):
    cli("ingest", CORPUS / f"public/serving/{name}.json.gz")
    assert cli.value("SELECT stack FROM regimes") == name.partition("-")[0]


def graph_changes(cli, trace):
    return [row["change"] for row in cli.rows("advise", trace) if row["remedy"] == "cuda-graph"]


@pytest.mark.parametrize(
    ("step_name", "options"),
    [
        (VLLM_PREFILL, "`--max-cudagraph-capture-size` of at least 300,"),
        ("step[DECODE bs=8]", "without `--disable-decode-cuda-graph`, and with a `--cuda-graph-max-bs-decode`"),
        ("step[EXTEND bs=1 toks=300]", "breakable`, and with a `--cuda-graph-max-bs-prefill` of at least 300,"),
        (TRTLLM_DECODE, "give `cuda_graph_config` `enable_padding: true`"),
        (TRTLLM_PREFILL, "let `prefill_capture_num_tokens` reach at least 300,"),
    ],
)
def test_prefill_and_decode_have_their_own_graph_options(cli, step_name, options):
    [change] = graph_changes(cli, host_bound(step_name))
    assert options in change


def test_launches_that_no_option_captures_get_no_graph_finding(cli):
    assert graph_changes(cli, host_bound(VLLM_DECODE, "top_k_sampling", has_graph=True)) == []
    assert graph_changes(cli, host_bound(VLLM_PREFILL, "flash_fwd_kernel", has_graph=True)) == []
    [change] = graph_changes(cli, host_bound(VLLM_DECODE, "flash_fwd_kernel", has_graph=True))
    assert "FULL_AND_PIECEWISE" in change


ATTENTION = "op=paged_attention dtype=bf16"


@pytest.mark.parametrize(
    ("stack", "hardware", "shape", "named"),
    [
        ("vllm", "h100", ATTENTION, "--attention-backend FLASH_ATTN FLASHINFER TRITON_ATTN"),
        ("vllm", "b200", f"{ATTENTION} kv_dim=576", "--attention-backend FLASHINFER_MLA CUTLASS_MLA TRITON_MLA"),
        ("vllm", "rtx-3090", "op=routed_gemm dtype=bf16 wdtype=mxfp4", "--moe-backend marlin humming"),
        ("vllm", "mi300x", "op=routed_moe dtype=bf16", "--moe-backend aiter triton VLLM_ROCM_USE_AITER=1"),
        ("vllm", "h100", "op=gemm dtype=bf16 wdtype=int4", "--linear-backend machete marlin humming"),
        ("vllm", "h100", "op=gemm dtype=bf16", ""),
        ("vllm", "h100", "op=rms_norm dtype=bf16", ""),
        ("sglang", "mi300x", ATTENTION, "--attention-backend aiter triton SGLANG_USE_AITER=1"),
        ("sglang", "h200", "op=routed_moe dtype=bf16 wdtype=fp8", "--moe-runner-backend deep_gemm cutlass triton"),
        ("sglang", "h200", "op=gemm dtype=fp8", "--fp8-gemm-backend deep_gemm flashinfer_deepgemm triton"),
        ("sglang", "unknown-gpu", ATTENTION, "--attention-backend flashinfer triton"),
        ("tensorrt-llm", "b200", "op=moe dtype=nvfp4", "--config moe_config.backend CUTLASS TRTLLM CUTEDSL"),
        ("pytorch", "h100", ATTENTION, ""),
    ],
)
def test_backends_fit_the_kernel_the_weights_and_the_gpu(stack, hardware, shape, named):
    row = Row(1.0, label="k", shape=shape, op=shape.split()[0].removeprefix("op="), hardware=hardware)
    text = backends.instructions(row, stack, is_amd=hardware.startswith("mi"))
    assert re.findall("`([^`]+)`", text) == named.split()


def test_the_cause_of_an_engines_slow_kernel_is_fixed_by_replacing_it():
    row = Row(20.0, "attn", ATTENTION, op="paged_attention", hardware="h100", blocks=4, sms=132, threads=128)
    figures = {"row": row, "stack": "sglang", "is_amd": False, "share": 1.0, "is_library_kernel": True, "filled_pct": 0}
    text = remedies.text("more-blocks", figures)
    assert (text.action, text.change, text.caveat) == (
        "Replace the kernel of `attn`",
        "Start the server with each of these values of `--attention-backend`, and keep the fastest: `fa3`, "
        "`flashinfer`, `triton`.",
        "A backend may not support this model or its quantization, and may be slower at other batch sizes.",
    )


def test_llama_cpp_is_told_of_its_own_options_and_source(cli):
    cli("ingest", DEMO / "llama-cpp.sqlite", "--model-config", DEMO / "qwen3-8b.gguf.head")
    findings = cli.sql("SELECT regime, change FROM findings")
    assert {finding["regime"] for finding in findings} == {"prefill", "decode"}
    for finding in findings:
        is_prefill = finding["regime"] == "prefill"
        assert ("-DGGML_CUDA_FORCE_CUBLAS=ON" if is_prefill else "`ggml/src/ggml-cuda`") in finding["change"]
    assert not [text for text in remedies.offered("llama.cpp").values() if "{{ api }}M" in text or "Stream" in text]
