"""What changes win together, and what a comparison says of them afterwards."""

import pytest

from tests.support import CORPUS, DEMO, h200, needs_corpus, steps, write

PRODUCT = {"dims": [[4096, 4096], [4096, 4096]], "types": ["float", "float"]}
CONVOLUTION = {
    "dims": [[64, 256, 56, 56], [256, 256, 3, 3], [], [], [], [], [], [], []],
    "types": ["float", "float", "", *["ScalarList"] * 3, "Scalar", "ScalarList", "Scalar"],
    "values": ["", "", "", "[1, 1]", "[1, 1]", "[1, 1]", "False", "[0, 0]", "1"],
}


def mixed(name, convolution, convolution_us):
    def build(trace, now):
        trace.op("aten::mm", now + 1, now + 9, **PRODUCT).kernel(
            "sm80_xmma_gemm_f32f32_ffma", now + 10, now + 9010, now + 3
        )
        trace.op("aten::convolution", now + 11, now + 19, **CONVOLUTION)
        trace.kernel(convolution, now + 9011, now + 9011 + convolution_us, now + 13)
        trace.call("cudaStreamSynchronize", now + 20, now + 9015 + convolution_us)

    return steps(build, 9020 + convolution_us, name=name)


def test_a_remedy_that_went_for_one_target_stays_for_the_other(cli):
    before = mixed("before", "sm80_xmma_fprop_implicit_gemm_f32f32_f32f32_f32_ffma", 5000)
    cli("ingest", before, mixed("after", "sm90_xmma_fprop_implicit_gemm_f32f32_tf32f32_f32", 1000))
    text = cli("compare", "--base", "before", "--new", "after").stdout
    assert "Gone: Convolutions run in fp32" in text
    assert "Gone: GEMMs" not in text


def test_two_programs_have_no_predicted_gain(cli):
    cli("ingest", DEMO / "bert-fp32.json.gz", mixed("other", "fprop_tf32", 1000))
    text = cli("compare", "--base", "bert-fp32", "--new", "other", "--allow-different-hardware").stdout
    assert "seem to be different programs" in text
    assert "predicted" not in text


def test_advice_on_a_file_takes_the_profiles_of_a_database_and_stores_nothing(cli, tmp_path):
    profile = "[hardware.h100]\nbandwidth_gbs = 3350\nfp32_tflops = 67\ntf32_tflops = 67\nbf16_tflops = 67\n"
    cli("hardware", "add", write(tmp_path / "flat.toml", profile))
    assert "precision" not in [row["kind"] for row in cli.rows("advise", DEMO / "bert-fp32.json.gz")]
    assert cli.value("SELECT count(*) FROM runs") == 0


def test_another_gpu_than_the_files_is_pointed_out(cli):
    assert "NVIDIA H200" in cli("advise", h200("fused.sqlite"), "--hardware", "b200").stderr


def test_launches_that_go_save_the_hosts_time_too(cli):
    rows = cli.load(h200("legacy.sqlite"))
    small = [
        f"--row={row['id']}" for row in rows if row["regime"] == "decode" and row["label"] in ("norm", "act", "rope")
    ]
    [result] = cli.rows("what-if", *small, "--regime", "decode")
    assert 1.2 < result["speedup"] < 2.2


def test_no_gain_exceeds_the_kernel_that_it_is_taken_from(cli):
    cli("ingest", h200("graph-prebuilt.sqlite"), "--sites", DEMO / "decoder.sites.toml")
    rows = cli.sql(
        "SELECT gain_high_us, time_us * calls / 20 AS per_step_us, launches / 20 AS launches "
        "FROM findings JOIN kernels ON kernels.id = measurement_id"
    )
    assert rows
    assert all(row["gain_high_us"] <= row["per_step_us"] + 1.5 * (row["launches"] - 1) for row in rows)


@needs_corpus
def test_fusing_experts_wins_little_where_their_bytes_are_weights(cli):
    serving = CORPUS / "public/serving"
    rows = cli.rows("advise", serving / "vllm-decode.json.gz", "--shapes-from", serving / "vllm-decode-capture.json.gz")
    assert not [row for row in rows if "Fuse" in row["change"] and row["gain_pct"] > 10]


@needs_corpus
@pytest.mark.parametrize(
    ("base", "new", "is_one"), [("c05.before", "c05.after", True), ("c01.before", "c07.after", False)]
)
def test_one_program_or_two(cli, base, new, is_one):
    cli("ingest", CORPUS / f"clinic/{base}.json.gz", CORPUS / f"clinic/{new}.json.gz")
    assert ("was predicted at" in cli("compare", "--base", base, "--new", new).stdout) == is_one
