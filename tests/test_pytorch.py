import gzip
import json
import os
from collections import Counter

import numpy as np
import pytest

from kperf.errors import KperfError
from kperf.ingest.traces import json_stream, kineto
from kperf.records import shapes
from tests.support import CORPUS, DEMO, ENCODER, H200, by_label, h200, needs_corpus, read_csv, write

DEVICES = [{"id": 0, "name": "NVIDIA H200"}]


def event(category, name, ts, dur, **args):
    return {"ph": "X", "cat": category, "name": name, "pid": 1, "tid": 1, "ts": ts, "dur": dur, "args": args}


def trace(tmp_path, *events):
    return write(tmp_path / "t.json", json.dumps({"deviceProperties": DEVICES, "traceEvents": events}))


def launched(op, **recorded):
    recorded = {f"Input {key}" if key != "values" else "Concrete Inputs": value for key, value in recorded.items()}
    return [
        event("cpu_op", op, 0, 10, **recorded),
        event("cuda_runtime", "cudaLaunchKernel", 1, 1, correlation=1),
        event("kernel", "k", 5, 20, correlation=1, device=0),
    ]


def share_with_floor(rows):
    return sum(row["total_own_us"] for row in rows if row["floor_us"] is not None) / sum(
        row["total_own_us"] for row in rows
    )


def test_gemms_agree_with_pytorchs_own_count(cli):
    rows = cli.load(h200("train.kineto.json.gz"))
    ours = {(r["label"], *(int(shapes.parse(r["shape"])[key]) for key in "MKN")): r for r in rows if r["op"] == "gemm"}
    expected = read_csv(H200 / "expected/train.kineto.gemms.csv", delimiter=";")
    assert len(ours) == len(expected)
    for theirs in expected:
        (m, k), (_, n) = [size for size in json.loads(theirs["input_shapes"]) if len(size) == 2]
        row = ours[theirs["op"], m, k, n]
        assert (row["calls"], row["calls"] * row["flops"]) == (int(theirs["calls"]), int(theirs["total_flops"]))
        assert row["total_own_us"] == pytest.approx(float(theirs["total_device_us"]), abs=0.01)
    assert share_with_floor([row for row in rows if row["kind"] != "memcpy"]) > 0.8
    assert {row["regime"] for row in rows} == {"step"}


def test_nearly_all_of_the_decoder_gets_a_floor(cli):
    assert share_with_floor(cli.load(h200("decoder.kineto.json.gz"))) > 0.95


def test_convolutions_attention_and_gemms_agree_with_pytorchs_flop_counter(cli):
    rows = cli.load(H200 / "aten-zoo.kineto.json.gz")
    ours = Counter()
    for row in rows:
        ours[row["regime"]] += row["flops"] * row["calls"]
    for case, counted in json.loads((H200 / "expected/aten-zoo.flops.json").read_text()).items():
        if counted:  # PyTorch ignores a causal mask
            assert ours[case] == (counted * 1025 // 2048 if "causal" in case else counted), case
    classes = {row["regime"]: row["peak_class"] for row in rows}
    assert [classes[case] for case in ("single", "tensor_float", "scaled_mm", "int_mm")] == [
        "fp32",
        "tf32",
        "fp8",
        "int8",
    ]


@needs_corpus
@pytest.mark.parametrize("name", ["h100-bert-small", "mi300x-qwen-0.5b"])
def test_public_traces_agree_with_tracelens(cli, name):
    rows = cli.load(CORPUS / f"public/kineto/{name}.json.gz")
    for kind, keys in (
        ("GEMM", {"M": "M", "N": "N", "K": "K"}),
        ("SDPA_fwd", {"q_len": "N_Q", "heads": "H_Q", "batch": "B"}),
    ):
        for theirs in read_csv(CORPUS / f"public/kineto/reference/{name}.{kind}.csv"):
            part = shapes.render({ours: theirs[f"param: {key}"] for ours, key in keys.items()})
            [row] = [row for row in rows if row["label"] == theirs["name"] and shapes.includes(row["shape"], part)]
            flops = row["flops"]
            if theirs.get("param: bias") == "True":
                flops += int(theirs["param: M"]) * int(theirs["param: N"])
            if theirs.get("param: causal") == "True":
                flops *= int(theirs["param: N_Q"]) / (int(theirs["param: N_Q"]) + 1)
            assert flops == pytest.approx(float(theirs["GFLOPS_first"]) * 1e9)
            assert row["bytes"] == pytest.approx(float(theirs["Data Moved (MB)_first"]) * 2**20)
            assert row["total_own_us"] == pytest.approx(float(theirs["Kernel Time (µs)_sum"]), rel=1e-3)


def test_annotations_give_regimes_and_declared_ops(cli):
    rows = by_label(cli.load(ENCODER / "torch-eager.json.gz"))
    assert (rows["attention"]["regime"], rows["attention"]["calls"], rows["attention"]["flops"]) == (
        "encode",
        60,
        4 * 16 * 12 * 64 * 512**2,
    )
    assert rows["layers.N.up"]["shape"] == "op=gemm M=8192 N=2048 K=768 dtype=bf16"
    assert rows["aten::add"]["bytes"] == 3 * 2 * 8192 * 768


def test_emit_nvtx_needs_a_type_and_does_not_guess_a_mask(cli):
    assert "pass --dtype" in cli("ingest", H200 / "emit-nvtx.sqlite").stdout
    assert {row["floor_us"] for row in cli.rows("table")} == {None}
    rows = cli.load(H200 / "emit-nvtx.sqlite", "--dtype", "bfloat16")
    assert [row["bytes"] for row in rows if "M=2048 N=6144" in row["shape"]] == [92274688]
    assert {row["regime"]: row["flops"] for row in rows if "attention" in row["label"]} == {
        "decode": 33554432,
        "prefill": None,
    }


def test_broadcast_and_expanded_inputs_are_read_once(cli, tmp_path):
    recorded = {
        "Dims": [[4, 8], [4, 8], []],
        "type": ["c10::BFloat16", "float", "Scalar"],
        "Strides": [[8, 1], [0, 1], []],
    }
    [row] = cli.load(trace(tmp_path, *launched("aten::add", **recorded)))
    assert row["bytes"] == 64 + 32 + 128


def test_two_kernels_under_one_graph_launch_are_two_rows(cli, tmp_path):
    events = [event("cpu_op", "aten::mm", 0, 9), event("cuda_runtime", "cudaGraphLaunch", 1, 1, correlation=1)]
    events += [event("kernel", name, ts, 2, correlation=1) for name, ts in (("a", 5), ("b", 8))]
    assert "100.0 % has no floor: no op or bytes are declared" in cli("ingest", trace(tmp_path, *events)).stdout
    assert [row["label"] for row in cli.rows("table")] == ["a", "b"]


def test_an_op_without_shapes_has_unknown_work(cli, tmp_path):
    [row] = cli.load(trace(tmp_path, *launched("aten::mm")))
    assert (row["label"], row["time_us"], row["bytes"], row["flops"]) == ("aten::mm", 20, None, None)
    assert "record_shapes=True" in row["floor_note"]


@pytest.mark.parametrize("ts", ["10.6", "9007199254740991.6", '"10.6"'])
def test_no_precision_is_lost(cli, tmp_path, ts):
    later = ts.replace(".6", ".7")
    text = json.dumps({"traceEvents": [event("kernel", "a", "A", 0.3), event("kernel", "b", "B", 0.3)]})
    rows = cli.load(write(tmp_path / "t.json", text.replace('"A"', ts).replace('"B"', later)))
    assert [(row["time_us"], row["own_us"]) for row in rows] == [(0.3, 0.3), (0.3, 0.1)]


def test_absurd_durations_are_rejected_beside_a_sound_kernel(cli, tmp_path):
    path = trace(tmp_path, event("kernel", "a", 0, -1), event("kernel", "b", 5, 7e15), event("kernel", "sound", 9, 2))
    assert "2 rejected" in cli("ingest", path).stderr
    assert [(row["label"], row["own_us"]) for row in cli.rows("table")] == [("sound", 2)]


def test_device_properties_may_follow_the_events(cli, tmp_path):
    text = json.dumps({"traceEvents": launched("aten::mm"), "deviceProperties": DEVICES})
    assert [row["hardware"] for row in cli.load(write(tmp_path / "t.json", text))] == ["h200"]


def test_a_bare_backslash_is_refused_with_its_position(cli, tmp_path):
    text = '{"traceEvents": [\n{"name": "ok"},\n{"name": "C:\\dir"}]}'
    assert f"t.json:3: not valid JSON at byte {text.index('dir')}" in cli.refuses(
        "ingest", write(tmp_path / "t.json", text)
    )


def test_block_boundaries_and_look_alike_seams_change_nothing(cli, tmp_path, monkeypatch):
    document = json.loads(gzip.decompress(h200("decoder.kineto.json.gz").read_bytes()))
    for event in document["traceEvents"][::7]:
        event["note"] = ['}, {"a": 1}, {', [{}, {}]]
    document["stackFrames"] = [{"a": 1}] * 2000
    whole = cli.load(h200("decoder.kineto.json.gz"))
    monkeypatch.setattr(json_stream, "_BLOCK", 3001)
    pieces = cli.load(write(tmp_path / "t.json", json.dumps(document)))[len(whole) :]
    assert [row["record_hash"] for row in pieces] == [row["record_hash"] for row in whole]


@pytest.mark.parametrize("packed", [False, True])
def test_a_truncated_trace_is_refused(cli, tmp_path, packed):
    data = h200("decoder.kineto.json.gz").read_bytes()
    data = data if packed else gzip.decompress(data)
    assert "truncated" in cli.refuses("ingest", write(tmp_path / "t.json", data[: len(data) // 2]))


@pytest.mark.parametrize("name", ["train.kineto.json.gz", "late-loader/rank0.json.gz"])
def test_a_trace_that_is_read_in_parts_is_the_same(name, monkeypatch, tmp_path):
    path = write(tmp_path / "trace.json", gzip.decompress((DEMO / name).read_bytes()))
    whole = kineto.read(path)
    monkeypatch.setattr(kineto, "_PART_BYTES", 1)
    monkeypatch.setattr(kineto, "_LOADING_BYTES", 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(3))
    assert kineto._read_in_parallel(path) is not None
    with np.printoptions(threshold=10**9):
        assert repr(kineto.read(path)) == repr(whole)
    write(path, path.read_bytes()[:-200_000])
    with pytest.raises(KperfError, match="not complete JSON"):
        kineto.read(path)


@pytest.mark.parametrize("us", [0, 8_796_093_022_100, 1_700_000_000_000_000])
@pytest.mark.parametrize("quote", ["", '"'])
def test_times_keep_their_nanoseconds_on_any_clock(us, quote, tmp_path):
    timestamps = [f"{quote}{us + offset}.{ns:03}{quote}" for offset, ns in enumerate((1, 499, 500, 999))]
    events = ",".join(f'{{"ph": "X", "cat": "kernel", "name": "k", "ts": {ts}, "dur": 0.001}}' for ts in timestamps)
    launches = kineto.read(write(tmp_path / "t.json", f'{{"traceEvents": [{events}]}}')).launches
    assert (launches.start.tolist(), launches.end.tolist()) == ([0, 1498, 2499, 3998], [1, 1499, 2500, 3999])


def test_a_time_that_is_not_a_number_is_refused(cli, tmp_path):
    path = trace(tmp_path, event("kernel", "a", 0, 1) | {"ts": "soon"})
    assert f"{path.name}: an event's ts or dur is not a number" in cli.refuses("ingest", path)
