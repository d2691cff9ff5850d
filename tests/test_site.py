"""`kperf publish`: what its pages say, and how they behave in a browser."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

import kperf
from kperf.dashboard.figures import style
from kperf.site import svg
from tests import nights
from tests.browser import watched_page
from tests.published import publish, rows, words
from tests.support import CORPUS, DEMO, needs_corpus, read_csv, record, write

HOSTILE = '<img src=x onerror=alert(1)>"</script></title><b>{{7*7}}'
SOURCE = "https://example.org/m.toml#L{line_start}-L{line_end}"


def ingest_nights(cli, count, **last):
    for day in range(1, count + 1):
        changes = last if day == count else {"scale": 1 + 0.002 * (day % 3)}
        cli("ingest", nights.write_night(Path(f"n{day}"), f"2026-08-{day:02}", **changes))


def test_every_page_of_the_demo_is_small_stamped_and_linked(demo):
    pages = publish(demo)
    linked = {name for page in pages.values() for name in re.findall(r'href="([^"#:]+)\.html"', page)}
    assert linked == set(pages)
    assert {"index", "experiments", "per-block-counts", "tileops-on-h200", "sumfwd", "bert-on-h100"} < linked
    for page in pages.values():
        assert len(page.encode()) < 1_000_000
        assert re.search(r"Commit .+ Date .+ GPU .+ Versions .+ Made by kperf \d", words(page))
        assert not re.search(r"\bsrc=|url\(|@import", page)
        assert not re.search(r"kperf explain \d|--limit|--regime", words(page))


def test_a_model_opens_with_its_plan_and_links_to_its_lines(either):
    text = record(kernel="m::used", model="llm", bytes=10**6) + record(kernel="m::spare", model="llm", bytes=10**6)
    text += record(kernel="m::used", model="llm", hardware="gb10", time_us=7, bytes=10**6)
    either("ingest", write(Path("m.toml"), text), "--source-url", SOURCE, "--commit", "abc123")
    either("plan", "add", "p", write(Path("plan.txt"), "m::used"))
    pages = publish(either)
    inside, outside = pages["llm-on-h200"].split("<h2>")[1:3]
    assert inside.startswith("Kernels this plan launches") and outside.startswith("Kernels outside this plan")
    assert [[row["label"] for row in rows(part)] for part in (inside, outside)] == [["used"], ["spare"]]
    assert f'href="https://example.org/m.toml#L1-L6">{rows(inside)[0]["hash"]}</a>' in inside
    assert "Commit abc123" in words(pages["llm-on-gb10"]) and "GPU gb10 Versions" in words(pages["llm-on-gb10"])
    assert rows(pages["llm-on-gb10"])[0]["time µs"] == "7.00"


@needs_corpus
def test_the_engines_published_tables_are_reproduced(cli):
    expected = read_csv(CORPUS / "records/gb10-glm.expected.csv")
    cli("ingest", CORPUS / "records/gb10-glm.toml")
    cli(
        "plan", "add", "glm", write(Path("p"), "\n".join(row["kernel"] for row in expected if row["section"] == "plan"))
    )
    parts = zip(("plan", "outside"), publish(cli)["index"].split("<h2>")[1:3], strict=True)
    shown = {row["hash"]: row | {"section": section} for section, part in parts for row in rows(part)}
    assert len(shown) == len(expected) == 62
    for theirs in expected:
        ours = shown[theirs["record_hash"]]
        assert (ours["section"], ours["label"]) == (theirs["section"], theirs["kernel"])
        assert float(ours["SOL %"]) == pytest.approx(float(theirs["pct_of_floor"]), abs=0.056)


@needs_corpus
def test_the_librarys_published_tables_are_reproduced(cli):
    cli("ingest", CORPUS / "tables/h200-reduction.csv", "--hardware", "h200")
    pages = publish(cli)
    for theirs in read_csv(CORPUS / "tables/h200-reduction.expected.csv"):
        key = (theirs["workload"], theirs["dtype"])
        [ours] = [row for row in rows(pages[theirs["op"].lower()]) if (row["workload"], row["dtype"]) == key]
        assert float(ours["ratio"]) == pytest.approx(float(theirs["ratio"]), abs=0.021)
        assert float(ours["SOL %"]) == pytest.approx(float(theirs["sol_pct"]), abs=1)
        assert ours["bound"].startswith(theirs["bound"]) and ours["shape"]


def test_a_library_shows_its_newest_night_with_regressions_and_trends(either):
    ingest_nights(either, 8, scale=1.3)
    pages = publish(either)
    assert set(pages) == {"index", "fancyattentionfwd", "fancyscanfwd", "how-to-read-this"}
    for page in pages.values():
        assert "Commit 2026080853 Date 2026-08-08 GPU NVIDIA H200 Versions cuda 13.2, torch 2.13.0" in words(page)
    assert "fails the regression check" in pages["index"] and "Slower than before (3)" in pages["index"]
    [scan] = rows(pages["fancyscanfwd"])
    assert (scan["time µs"], scan["torch µs"], scan["ratio"], scan["bound"]) == ("260.00", "2,000", "7.69", "memory")
    assert float(scan["change %"]) == pytest.approx(30, abs=0.5)
    [trend] = re.findall(r'class="spark".*?points="([^"]*)"', pages["fancyscanfwd"])
    assert len(trend.split()) == 8
    assert "FancyAttentionFwd float16 against bytes" in pages["fancyattentionfwd"]


def test_only_a_night_that_was_compared_is_said_to_pass(cli):
    ingest_nights(cli, 8)
    assert "passes the regression check" in publish(cli)["index"]
    assert "too little evidence" in publish(cli, "--run", "*-08-01")["index"]


def test_wrong_results_are_marked_and_never_ranked(cli):
    ingest_nights(cli, 2, tests=[nights.case("test_scan[a]", "<failure/>", op="FancyScanFwdOp")])
    pages = publish(cli)
    [scan, _] = rows(pages["fancyscanfwd"])
    assert scan["workload"] == "long (wrong result)" and "ratio" not in scan
    assert [row["op"] for row in rows(pages["index"]) if row.get("workload") == "long"] == [
        "FancyScanFwd (wrong result)"
    ]
    assert "<figure" not in pages["fancyscanfwd"] and "<title>FancyScanFwd" not in pages["index"]
    assert "long (wrong result)" in cli("report", "--format", "markdown").stdout


def test_a_wrong_kernel_of_a_model_is_marked(cli):
    cli("ingest", write(Path("m.toml"), record(kernel="bad", bytes=10**6, correct=False) + record(bytes=10**6)))
    page = publish(cli)["index"]
    assert "Wrong results in 1 row" in page and "<title>bad" not in page
    assert {row["label"] for row in rows(page) if "label" in row} == {"bad (wrong result)", "k"}


@pytest.mark.parametrize("crashed", [["long"], ["small", "large", "long"]])
def test_an_op_that_crashed_keeps_its_page(cli, crashed):
    ingest_nights(cli, 2, crashed=crashed)
    pages = publish(cli)
    assert "fails the regression check" in pages["index"] and f"Failed tests ({len(crashed)})" in pages["index"]
    assert "Date 2026-08-02 GPU NVIDIA H200" in words(pages["fancyscanfwd"])
    assert [row["test"] for row in rows(pages["fancyscanfwd"])] == ["test_scan_bench[long-float16]"]


def test_ops_are_grouped_by_their_modules(cli):
    modules = {"Rms": "lib.ops.norm.rms", "Layer": "lib.ops.norm.layer", "Bmm": "lib.ops.gemm"}
    times = nights.timings("ours", 1, 1, 10**6) | nights.timings("torch", 2, 1, 10**6)
    cases = (nights.case(f"test_{op}[w-float16]", op=op, op_module=module, **times) for op, module in modules.items())
    cli("ingest", write(Path("bench.xml"), nights.suite(*cases)), "--hardware", "h200")
    pages = publish(cli)
    assert [(row["family"], row["ops"]) for row in rows(pages["index"]) if "ops" in row] == [
        ("gemm", "1"),
        ("norm", "2"),
    ]
    assert re.findall(r'class="leads"><a href="(\w+)', pages["norm"]) == ["layer", "rms"]


def test_an_experiment_opens_with_its_verdict_in_the_site_and_the_report(cli):
    cli("ingest", DEMO / "per-block-counts.json")
    verdict = kperf.Database(cli.db).experiment("per-block-counts").attrs["verdicts"][0]
    page = words(publish(cli)["per-block-counts"])
    assert page.index(verdict) < page.index("Decision rejected")
    assert verdict in words(cli("report").stdout)


def test_a_stamp_does_not_pass_one_experiments_origin_off_as_that_of_all(cli):
    cli("ingest", write(Path("a.json"), json.dumps({"change": "x", "commit": "abc", "scope": "4 x H100, H2048"})))
    cli("ingest", write(Path("b.json"), json.dumps({"change": "y"})))
    pages = publish(cli)
    assert "Commit abc Date not recorded GPU H100 (mentioned in the record) Versions" in words(pages["a"])
    assert "Commit abc, others not recorded Date" in words(pages["index"])


def test_a_saved_comparison_has_a_page_with_its_gpu(cli):
    cli("ingest", DEMO / "repeats")
    cli("compare", "--base", "base-*", "--new", "slow-*", "--save", "fewer-warps")
    page = publish(cli, "--run", "fewer-warps")["fewer-warps"]
    assert "GPU NVIDIA H200" in words(page) and "slower" in [row.get("verdict") for row in rows(page)]


def test_a_long_page_continues_in_parts_and_loses_no_row(cli):
    cli("ingest", write(Path("m.toml"), "".join(record(kernel=f"k{n}", bytes=10**6 + n) for n in range(4000))))
    parts = [page for name, page in publish(cli).items() if name.startswith("index")]
    assert len(parts) > 1 and max(len(page.encode()) for page in parts) < 1_000_000
    assert len([row for page in parts for row in rows(page) if "hash" in row]) == 4000


def test_a_plot_puts_each_point_where_its_axes_say():
    trace = {"type": "scatter", "mode": "markers", "x": [10, 1000], "y": [0, 3], "hovertext": ["a", "<b>"]}
    axes = {"xaxis": style.axis(type="log", range=[0, 4]), "yaxis": style.axis(range=[0, 4])}
    drawn = svg.draw(style.figure([trace], 188, **axes))
    assert re.findall(r'<use [^>]*x="([^"]+)" y="([^"]+)"', drawn) == [("25.00%", "100.0"), ("75.00%", "25.0")]
    assert re.findall(r'x="50.00%"[^>]*class="x-tick">.*?>(\d+)</text>', drawn) == ["100"]
    assert "<b>" not in drawn


def test_an_empty_selection_is_refused(cli):
    cli("ingest", write(Path("m.toml"), record()))
    assert "no model matches" in cli.refuses("publish", "site", "--model", "x")
    cli("rm", "m")
    assert "there is nothing to show" in cli.refuses("publish", "site")
    assert not Path("site").exists()


def test_pages_fit_a_phone_and_search_and_sort_from_a_folder(browser, cli, tmp_path):
    cli("demo", "--no-serve")
    pages = publish(cli)
    with watched_page(browser, (tmp_path / "site").as_uri(), width=390) as page:
        for name in pages:
            page.open(f"/{name}.html")
            overflowing = (
                "[document.documentElement, ...document.querySelectorAll('.table')].some(e => e.scrollWidth > 390)"
            )
            assert not page.evaluate(overflowing), name
        page.open("/experiments.html")
        page.get_by_role("searchbox").fill("CONTROL won")  # of the conclusion, which the log does not show
        expect(page.locator("tbody tr:visible td.name")).to_have_text(["per-block-counts"])
        page.set_viewport_size({"width": 1280, "height": 800})
        page.open("/sumfwd.html")
        page.get_by_role("columnheader", name="time µs").click()
        times_us = [float(text) for text in page.locator("td[data-title='time µs']").all_text_contents()]
        assert times_us == sorted(times_us) and len(times_us) == 8


def test_hostile_names_stay_text(browser, cli, tmp_path):
    named = dict.fromkeys(("kernel", "model", "regime", "shape"), HOSTILE)
    cli("ingest", write(Path("m.toml"), record(bytes=10**7, **named)), "--commit", HOSTILE, "--run", HOSTILE)
    shared = {"label": HOSTILE, "timing": "benchmark", "op_module": HOSTILE}
    sizes = [{"workload": f"{HOSTILE} N={n}", "bytes": n * 10**6} for n in (1, 2)]
    text = "".join(record(impl=impl, **size, **shared) for impl in (HOSTILE, f"{HOSTILE}2") for size in sizes)
    cli("ingest", write(Path("b.toml"), text))
    processes = [{"order": ["a", HOSTILE], "median_us": {"a": {HOSTILE: 1}, HOSTILE: {HOSTILE: 2}}}]
    document = {"change": HOSTILE, "date": HOSTILE, "gpu": HOSTILE, "processes": processes}
    cli("ingest", write(Path("e.json"), json.dumps(document)), "--run", "../../e")
    pages = publish(cli, "--include-private", "--title", HOSTILE)
    assert len(pages) == 7 and all(re.fullmatch(r"[a-z0-9-]+", name) for name in pages)
    with watched_page(browser, (tmp_path / "site").as_uri()) as page:
        for name in pages:
            page.open(f"/{name}.html")
            expect(page.locator("body")).to_contain_text(HOSTILE)
            assert (page.locator("img, b").count(), page.locator("script").count()) == (0, 1)
