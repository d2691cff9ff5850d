"""Output that is still in L2 when a call ends costs no DRAM time."""

import pytest

from kperf.parsing.toml_writing import toml_table

H100_GBS = 3350
HALF_OF_L2 = 25 << 20
MIB = 1 << 20
FORMULA = "from the reference, with all of its ops fused\nbytes = 1 read + 1 written = 2"


def ingest(cli, tmp_path, **work):
    path = tmp_path / "bench.toml"
    header = toml_table(None, {"subject": "mine", "timing": "benchmark", "hardware": "h100"})
    rows = [toml_table("m", {"label": "norm", "workload": "w", "impl": impl, **work}) for impl in ("mine", "torch")]
    path.write_text("\n".join([header, *rows]))
    cli("ingest", path)
    return cli.sql("SELECT * FROM kernels WHERE impl = 'mine'")[0]


@pytest.mark.parametrize(("written", "cached"), [(0, 0), (MIB, MIB), (128 * MIB, HALF_OF_L2)])
def test_the_memory_floor_leaves_out_up_to_half_of_l2(cli, tmp_path, written, cached):
    row = ingest(cli, tmp_path, bytes=256 * MIB, written_bytes=written, time_us=100)
    assert row["bytes"] == 256 * MIB
    assert row["floor_us"] == pytest.approx((256 * MIB - cached) / H100_GBS / 1e3)


@pytest.mark.parametrize(("time_us", "band"), [(38, "at ceiling"), (32, "suspect")])
def test_a_declared_op_is_suspect_only_if_its_dram_rate_is_impossible(cli, tmp_path, time_us, band):
    """128 MiB take 40.1 µs at the data sheet's rate, and 32.2 µs without half of L2."""
    shape = "op=rms_norm rows=8192 N=4096 dtype=bf16"
    ingest(cli, tmp_path, shape=shape, written_bytes=64 * MIB, time_us=time_us)
    assert [row["sol_band"] for row in cli.rows("impls")] == [band]


def test_explain_shows_the_formula_and_the_deduction(cli, tmp_path):
    row = ingest(cli, tmp_path, bytes=256 * MIB, written_bytes=128 * MIB, formula=FORMULA, time_us=100)
    [explained] = cli.rows("explain", row["id"])
    assert explained["working"].splitlines()[:5] == [
        *FORMULA.splitlines(),
        "",
        "DRAM traffic    = 268,435,456 B − 26,214,400 B of output that may stay in L2 = 242,221,056 B",
        "memory floor    = 242,221,056 B / 3350 GB/s = 72.305 µs",
    ]
