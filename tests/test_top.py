"""`top`, `table` and `explain`."""

import subprocess

from tests.support import Export, by_label, h200, record, write


def test_top_lists_rows_without_a_floor_apart(demo):
    rows = demo.rows("top", "--run", "fused", "--regime", "decode")
    gains = [row["recoverable_step_us"] for row in rows[:-1]]
    assert gains == sorted(gains, reverse=True)
    assert (rows[-1]["label"], rows[-1]["group"], round(rows[-1]["share_pct"], 1)) == ("reduce_kernel", "no_floor", 4.4)


def test_top_leads_with_the_largest_rows_where_few_have_a_floor(cli):
    cli("ingest", h200("train.sqlite"))
    text = cli("top").stdout
    assert (
        text.index("88 % of the GPU time has no whole floor") < text.index("nvjet_sm90") < text.index("Most to recover")
    )


def test_top_shows_the_spread_of_ranks_and_the_slowest(cli):
    cli("ingest", h200("two-process.sqlite"))
    assert "2 ranks take 2.16 ms to 3.63 ms. Shown: the slowest, process 1" in cli("top", "--regime", "decode").stdout
    folded = by_label(cli.rows("table", "--regime", "decode", "--by", "label"))
    assert (folded["norm"]["calls"], round(sum(row["share_pct"] for row in folded.values()), 6)) == (80, 100)


def test_phases_per_step(cli):
    cli("ingest", h200("train.sqlite"), h200("fused.sqlite"))
    cli("plan", "add", "other", "--from-run", "fused")
    rows = cli.rows("table", "--run", "train", "--by", "phase")
    assert [(row["phase"], round(row["own_step_us"])) for row in rows] == [
        ("backward", 1613),
        ("forward", 1230),
        ("optimizer", 214),
    ]


def test_explain_fills_in_the_figures_and_shows_the_lines(cli, tmp_path):
    url = "https://example.org/{commit}/{file}#L{line_start}-L{line_end}"
    path = write(tmp_path / "m 1.toml", "\n" + record(bytes=45024000, flops=1979 * 10**7, peak_class="bf16"))
    cli("ingest", path, "--commit", "abc", "--source-url", url)
    text = cli("explain", 1).stdout
    for part in (
        "memory floor    = 45,024,000 B / 4502.4 GB/s = 10.000 µs",
        "compute floor   = 19,790,000,000 FLOP / 989.5 TFLOP/s (bf16) = 20.000 µs",
        "SOL             = 100 × 20.000 / 100.000 = 20.00 %",
        "https://example.org/abc/m%201.toml#L2-L8",
        "    5  time_us = 100",
    ):
        assert part in text
    assert "no measurement 2" in cli.refuses("explain", 2)


def test_a_committed_file_links_to_its_lines_without_credentials(cli, tmp_path):
    path = write(tmp_path / "repo/m.toml", record())
    for command in (
        "init -q",
        "add .",
        "-c user.name=t -c user.email=t@example.org commit -qm m",
        "remote add origin https://me:t0ken@github.com/o/r.git",
    ):
        subprocess.run(["git", *command.split()], cwd=path.parent, check=True)
    head = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=path.parent, text=True).strip()
    cli("ingest", path)
    assert cli.rows("table")[0]["source_url"] == f"https://github.com/o/r/blob/{head}/m.toml#L1-L4"


def test_top_says_when_copies_dominate(cli, tmp_path):
    cli("ingest", Export().copy(1, 64, 0, 60).copy(8, 64, 60, 80).kernel("k", 80, 100).save(tmp_path / "t.sqlite"))
    assert "Copies to and from the GPU take 60 % of its time" in cli("top").stdout
