import pytest

from kperf.records.runs import Row
from kperf.roofline import hardware
from kperf.roofline.floors import floor
from tests.support import CORPUS, DEMO, H200, Export, needs_corpus, read_csv, record, write

GPU = hardware.Profile(
    "test",
    l2_bytes=10**6,
    ceilings={
        name: hardware.Ceiling(value, "stated") for name, value in {"bandwidth": 100, "bf16": 10, "latency": 1}.items()
    },
)


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        (Row(40, bytes=10**6, flops=0), (10, 25, "memory", "memory", 30, "")),
        (Row(40, bytes=10**6, flops=2 * 10**8, peak_class="fp16"), (20, 50, "compute", "compute", 20, "")),
        (Row(40, bytes=10**6, flops=10**12, peak_class="mem"), (10, 25, "memory", "memory", 30, "")),
        (Row(40, bytes=10**6, flops=1, peak_class="fp8"), (10, 25, "memory", None, 30, "partial_floor")),
        (Row(40, bytes=10**6, flops=0, own_us=0), (10, 25, "memory", "memory", 0, "overlapped")),
        (Row(40, bytes=10**6, flops=0, own_us=32), (10, 25, "memory", "memory", 30, "")),
        (Row(5, bytes=10**4, flops=0), (0.1, 2, "memory", "latency", 4, "")),
        (Row(20, bytes=10**4, flops=0), (0.1, 0.5, "memory", "memory", 19, "")),
        (Row(5, bytes=10**6, flops=0), (10, 200, "memory", "memory", 0, "fits_l2")),
        (Row(10, bytes=2 * 10**6, flops=0), (20, 200, "memory", "memory", 0, "suspect")),
        (Row(40, counted_bytes=10**6), (10, None, "memory", None, 30, "counted,partial_floor")),
        (Row(40, counted_bytes=10**6, kind="collective"), (None, None, None, None, None, "no_floor")),
        (Row(40, counted_bytes=10**6, op="host_copy"), (None, None, None, None, None, "no_floor")),
        (Row(40), (None, None, None, None, None, "no_floor")),
    ],
)
def test_floors_sol_and_flags_of_a_row(facts, expected):
    result = floor(facts, GPU)
    assert (result.floor_us, result.sol_pct, result.roof, result.bound, result.recoverable_us, result.flags) == expected


def test_recoverable_time_per_step_and_regime():
    result = floor(Row(40, bytes=10**6, flops=0, calls=8, steps=2, regime_own_us=1000), GPU)
    assert (result.recoverable_step_us, result.recoverable_pct) == (120, 24)


@needs_corpus
def test_every_listed_gpu_has_its_data_sheet():
    for row in read_csv(CORPUS / "hardware/peaks.csv"):
        profile = hardware.Catalog().require(row.pop("reported_name"))
        assert profile.l2_bytes == int(row.pop("l2_mib")) << 20
        stated = {key: float(row[key]) for key in row if row[key]}
        if profile.name in ("rtx-4090", "rtx-5090"):  # the table has the rate with fp32 accumulation
            stated["fp8_tflops"] *= 2
        assert {key: profile.ceilings[hardware.CEILING_KEYS[key]].datasheet for key in stated} == stated


def test_ceilings_say_where_they_come_from(cli, tmp_path):
    origins = {row["ceiling"]: (row["value"], row["origin"]) for row in cli.rows("hardware", "show", "NVIDIA H200")}
    assert (origins["bandwidth"], origins["bf16"]) == ((4502.4, "measured"), (989.5, "datasheet"))
    assert len(cli.rows("hardware")) == len(hardware.bundled())
    assert not (tmp_path / "test.db").exists()
    assert "did you mean 'h200'" in cli.refuses("ingest", DEMO / "fused.sqlite", "--hardware", "h2000")


def test_floors_follow_the_profile_and_measurements_stay(either, tmp_path):
    [before] = either.load(write(tmp_path / "m.toml", record(bytes=45024000)))
    either(
        "hardware",
        "add",
        write(
            tmp_path / "gpu.toml",
            "[hardware.H200]\nbandwidth_gbs = 2251.2\nlatency_max_floor_us = 50\nlatency_max_time_us = 200\n",
        ),
    )
    [after] = either.rows("table")
    assert (before["floor_us"], after["floor_us"], after["bound"], after["latency_floor_us"]) == (
        10,
        20,
        "latency",
        0.7,
    )
    assert (after["id"], after["record_hash"]) == (before["id"], before["record_hash"])
    assert either.value("SELECT value FROM ceilings WHERE ceiling = 'bandwidth'") == 2251.2
    either("hardware", "rm", "h200")
    assert either.sql("SELECT * FROM kernels") == [before]


def test_a_new_profile_takes_over_runs_of_the_gpu_that_it_names(cli, tmp_path):
    cli("ingest", Export("Acme X1").sequence(("c bytes=1000000", "k")).save(tmp_path / "t.sqlite"))
    cli(
        "hardware",
        "add",
        write(tmp_path / "gpu.toml", '[hardware.mine]\nreported_names = ["Acme X1"]\nmeasured.bandwidth_gbs = 400\n'),
    )
    assert [(row["hardware"], row["floor_us"]) for row in cli.rows("table")] == [("mine", 2.5)]


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("bandwith_gbs = 1", "did you mean 'bandwidth_gbs'"),
        ("bandwidth_gbs = 0", "positive number"),
        ("l2_mib = 1", "give bandwidth_gbs"),
    ],
)
def test_faulty_profiles(cli, tmp_path, entry, message):
    assert message in cli.refuses("hardware", "add", write(tmp_path / "gpu.toml", f"[hardware.x]\n{entry}\n"))


def test_no_h200_row_is_suspect_under_the_calibrated_profile(cli):
    cli("hardware", "add", H200 / "h200-calibrated.toml")
    traces = [
        *DEMO.glob("*.sqlite"),
        *DEMO.glob("*.json.gz"),
        DEMO / "forge.ncu-raw.csv.gz",
        *H200.glob("*.sqlite"),
        *H200.glob("*.gz"),
        *H200.glob("*.csv"),
    ]
    rows = cli.load(*traces, DEMO / "repeats", DEMO / "h200-reductions.csv", "--hardware", "h200-calibrated")
    large = [row for row in rows if row["floor_us"] and (row["bytes"] or 0) > 60 << 20]
    assert len(large) > 300
    assert [(row["run"], row["label"], row["sol_pct"]) for row in rows if "suspect" in row["flags"]] == []
    # The ceilings must also be tight: real kernels come near both roofs, or any profile would pass.
    best = {roof: max(row["sol_pct"] for row in large if row["roof"] == roof) for roof in ("memory", "compute")}
    assert best["memory"] > 90
    assert best["compute"] > 70
