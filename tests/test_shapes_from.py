"""Ops for launches that have none, from a capture or an eager run."""

import pytest

from tests.support import CLINIC, CORPUS, DEMO, Export, PyTorch, by_label, needs_corpus, read_csv

COVERED = "SELECT sum(share_pct) FROM kernels WHERE floor_us IS NOT NULL AND regime <> '' AND run = '{}'"
KERNELS = ["gemm", "relu", "gemm", "relu"] * 2


def layers(trace, rows, start=0, *, captured=False, named=True, us=3, grids=True):
    """Adds eight ops on this many rows, which either run eagerly or are only captured into a graph."""
    if captured:
        trace.call("cudaStreamBeginCapture", start).call("cudaStreamEndCapture", start + 95)
    for number, kernel in enumerate(KERNELS):
        at = start + 10 * number + 5
        if kernel == "gemm":
            trace.op("aten::mm", at, at + 5, dims=[[rows, 64], [64, 64]], types=["float", "float"])
        else:
            trace.op("aten::relu", at, at + 5, dims=[[rows, 64]], types=["float"])
        if captured:
            trace.call("hipLaunchKernel", at + 1, **({"kernel": kernel} if named else {}))
        else:
            trace.kernel(kernel, at + 3, at + 3 + us, at + 1, grid=rows)
            if not grids:
                del trace.events[-1]["args"]["grid"]
    return trace


def replay(trace, start=0, grid=8, kernels=KERNELS, step="step"):
    trace.range(step, start, start + 100).call("cudaGraphLaunch", start + 1)
    correlation = len(trace.events)
    for number, kernel in enumerate(kernels):
        trace.event(
            "kernel",
            kernel,
            start + 10 * number + 5,
            start + 10 * number + 9,
            correlation=correlation,
            device=0,
            grid=[grid, 1, 1],
        )
    return trace


def products(cli, run="graph"):
    return [(row["shape"], row["calls"]) for row in cli.rows("table", "--run", run) if row["op"] == "gemm"]


def test_an_eager_run_by_file_by_name_and_after_a_refresh(cli, monkeypatch):
    cli("ingest", CLINIC / "compiled_graph.before.json.gz")
    result = cli("ingest", CLINIC / "compiled_graph.after.json.gz", "--shapes-from", "compiled_graph.before")
    assert "matched 186 of the 186 kernels" in result.stderr
    assert (
        "Already stored"
        in cli(
            "ingest", CLINIC / "compiled_graph.after.json.gz", "--shapes-from", CLINIC / "compiled_graph.before.json.gz"
        ).stdout
    )
    monkeypatch.setattr("kperf.version.current", lambda: "2.other")
    assert "Runs read again: 2" in cli("refresh").stdout
    assert cli.value(COVERED.format("compiled_graph.after")) > 99
    flops = cli.sql("SELECT sum(flops * calls) AS flops FROM kernels WHERE op = 'gemm' GROUP BY run")
    assert flops[0] == flops[1]
    assert "did you mean 'compiled_graph.before'" in cli.refuses(
        "ingest", CLINIC / "c08.after.json.gz", "--shapes-from", "compiled.before"
    )
    assert "has no ops with shapes" in cli.refuses(
        "ingest", DEMO / "bert-fp32.json.gz", "--shapes-from", CLINIC / "c08.after.json.gz"
    )


def test_other_grids_are_other_shapes_and_match_nothing(cli):
    result = cli("ingest", replay(PyTorch()).save("graph"), "--shapes-from", layers(PyTorch(), 16).save("eager"))
    assert "matched 0 of the 8 kernels" in result.stderr


@pytest.mark.parametrize(
    ("step", "us", "matches"),
    [("step", 4, True), ("step", 6, False), ("step[DECODE bs=16]", 6, True), ("step[DECODE bs=8]", 4, False)],
)
def test_without_grids_the_tokens_or_the_times_must_show_the_same_shapes(cli, step, us, matches):
    eager = layers(PyTorch(), 16, us=us, grids=False).save("eager")
    result = cli("ingest", replay(PyTorch(), step=step).save("graph"), "--shapes-from", eager)
    assert products(cli) == ([("op=gemm M=16 N=64 K=64 dtype=fp32", 4)] if matches else [])
    assert ("no grids to compare" in result.stderr) != matches


def test_an_export_takes_ops_from_a_pytorch_trace(cli, tmp_path):
    export = Export()
    for number, kernel in enumerate(KERNELS):
        export.kernel(f"void ns::{kernel}<(int)4>(float *)", 10 * number + 5, 10 * number + 9, 10 * number, grid=8)
    cli("ingest", export.save(tmp_path / "graph.sqlite"), "--shapes-from", layers(PyTorch(), 8).save("eager"))
    assert sum(calls for _, calls in products(cli)) == 4


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize(
    ("step", "rows"),
    [("step[DECODE bs=7]", 8), ("step[DECODE bs=9]", 16), ("step[DECODE bs=17]", None), ("step", None)],
)
def test_the_steps_batch_selects_among_many_graphs_and_nothing_is_guessed(cli, named, step, rows):
    capture = layers(layers(PyTorch(), 8, captured=True, named=named), 16, 200, captured=True, named=named).save(
        "capture"
    )
    cli("ingest", replay(PyTorch(), step=step).save("graph"), "--shapes-from", capture)
    assert products(cli) == ([(f"op=gemm M={rows} N=64 K=64 dtype=fp32", 4)] if rows else [])


def test_a_capture_with_no_names_must_fit_the_pattern_of_the_replay(cli):
    capture = layers(PyTorch(), 8, captured=True, named=False).save("capture")
    cli("ingest", replay(PyTorch(), kernels=list("abcdefgh")).save("graph"), "--shapes-from", capture)
    assert products(cli) == []


def test_a_step_of_several_pieces_in_the_trace_that_holds_their_capture(cli):
    trace = replay(replay(layers(PyTorch(), 8, captured=True), 200, kernels=KERNELS[:4]), 300, kernels=KERNELS[4:])
    cli("ingest", trace.save("graph"))
    assert products(cli) == [("op=gemm M=8 N=64 K=64 dtype=fp32", 4)]


def paged(step, time_us):
    trace = PyTorch().range(step, 0, 100)
    dims = [[2, 8, 64], [2, 2, 64], [2, 2, 64], [2, 8, 64]]
    return (
        trace.op("vllm::unified_attention_with_output", 1, 9, dims=dims, types=["c10::BFloat16"] * 4)
        .op("aten::unbind", 1.2, 1.5, dims=[[2, 9000, 16, 2, 64]], types=["c10::BFloat16"])
        .kernel("attn", 10, 10 + time_us, 2)
        .save("t")
    )


def test_paged_attention_takes_its_lengths_from_the_step(cli):
    [row] = cli.load(paged("execute_2_context_0(sq0sk0sqsq0sqsk0)_generation_2(sq2sk90000sqsq2sqsk90000)", 50))
    assert (row["bytes"], row["flops"], row["flags"]) == (
        2 * 128 * (2 * 8 + 90_000 * 2),
        4 * 8 * 64 * 90_000,
        "estimated",
    )
    assert "no window" in row["floor_note"]


@pytest.mark.parametrize(
    ("step", "why"),
    [
        ("execute_2_context_0(sq0sk0sqsq0sqsk0)_generation_2(sq2sk90000sqsq2sqsk90000)", "is withdrawn"),
        ("step[DECODE bs=2]", "does not state"),
    ],
)
def test_paged_attention_has_no_floor_where_lengths_are_unknown_or_refuted(cli, step, why):
    [row] = cli.load(paged(step, 3))
    assert (row["floor_us"], why in row["floor_note"]) == (None, True)


@needs_corpus
@pytest.mark.parametrize(("name", "least_pct"), [("sglang-decode", 99), ("vllm-decode", 98), ("sglang-prefill", 99.9)])
def test_serving_traces_agree_with_tracelens(cli, name, least_pct):
    folder = CORPUS / "public/serving"
    capture = ["--shapes-from", folder / f"{name}-capture.json.gz"] if "decode" in name else []
    rows = cli.load(folder / f"{name}.json.gz", "--hardware", "mi300x", *capture)
    assert cli.value(COVERED.format(name)) >= least_pct
    assert [row["label"] for row in rows if "suspect" in row["flags"]] == []
    for kind, op in (("GEMM", "gemm"), ("InferenceAttention_fwd", "paged_attention")):
        theirs = {float(row["GFLOPS_first"]) for row in read_csv(folder / f"reference/{name}.{kind}.csv")} - {0}
        assert sorted({row["flops"] / 1e9 for row in rows if row["op"] == op}) == pytest.approx(
            sorted(theirs), rel=2e-3
        )
    if name == "vllm-decode":  # gate, up and down, of 32 tokens at 4 experts each
        assert (
            by_label([row for row in rows if "moe" in str(row["op"])])["vllm::moe_forward"]["flops"]
            == 2 * 128 * 3 * 3072 * 2944
        )
