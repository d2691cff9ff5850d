"""`export` and `report`, and the database in other tools."""

import shutil
import subprocess

import pytest

from tests.support import Cli, Export, by_label, h200, record, unavailable, write


@pytest.mark.parametrize(
    "name",
    [
        "two-process.sqlite",
        "train.sqlite",
        "train.kineto.json.gz",
        "decoder.ncu-raw.csv",
        "gb10-glm.toml",
        "h200-reductions.csv",
        "unknown GPU",
    ],
)
def test_an_export_ingests_to_the_same_figures(cli, tmp_path, name):
    path = h200(name) if "." in name else Export("Acme").sequence(("c bytes=9", "k")).save(tmp_path / "t.sqlite")
    cli("ingest", path, "--run", "r")
    cli("export", "r", "-o", "r.toml")
    other = Cli(tmp_path / "other.db")
    other("ingest", "r.toml")
    provenance = {"source_file", "source_sha256", "line_start", "line_end", "record_hash", "source_rows", "op"}
    for view in ("kernels", "regimes", "measurement_kernels", "implementations"):
        ours, theirs = (
            [{k: v for k, v in row.items() if k not in provenance} for row in database.sql(f"SELECT * FROM {view}")]
            for database in (cli, other)
        )
        assert theirs == ours


def test_the_sqlite3_shell_gives_the_same_figures(cli):
    shell = shutil.which("sqlite3") or unavailable("sqlite3")
    cli("ingest", h200("legacy.sqlite"))
    query = "SELECT sol_pct FROM kernels WHERE label = 'attn' AND regime = 'prefill' UNION ALL SELECT max(idle_pct) FROM regimes"
    theirs = subprocess.check_output([shell, cli.db, query], text=True).split()
    assert list(map(float, theirs)) == pytest.approx(
        [by_label(cli.rows("table", "--regime", "prefill"))["attn"]["sol_pct"], 79.1555], abs=1e-4
    )


def test_the_markdown_report_has_tables_ceilings_method_lines_and_hashes(demo):
    text = demo("report", "--run", "gb10-glm", "--format", "markdown").stdout
    assert all(
        f"## {title}" in text
        for title in ("Kernels this plan launches", "Kernels outside this plan", "Ceilings", "Method", "Sources")
    )
    assert all(
        row["record_hash"] in text and f"{row['line_start']}–{row['line_end']}" in text
        for row in demo.rows("table", "--run", "gb10-glm")
    )


def test_a_regime_of_only_outliers_is_refused(cli, tmp_path):
    regime = '[[regime]]\nname = "r"\nsteps = 1\nbusy_us = 5\nspan_us = 9\n'
    outlier = "left_out = [{number = 1, step_us = 9, busy_us = 5, is_outlier = true}]\n"
    refusal = cli.refuses("ingest", write(tmp_path / "r.toml", regime + outlier + record(regime="r")))
    assert "r.toml:6: left_out leaves no steady step" in refusal
