"""The pages that give the answer: the overview, the timeline and the ranks; `view`, and the report."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.browser import POINT, PREFIX, fetch, follow, on_one_engine, pick, picker, proxy, says, serving, watched_page
from tests.firefox import firefox
from tests.job_builder import training
from tests.support import DEMO, PyTorch, record, write
from tests.test_experiments import CHANGES

CANVAS = "canvas[data-shown]"


def shown_us(page):
    start, end = map(float, page.locator(CANVAS).get_attribute("data-shown").split(","))
    return end - start


def test_the_overview_opens_on_the_regime_with_the_most_time(page):
    page.open("/overview?run=legacy")
    says(page, "Where the decode step goes")
    says(page, "89.28 ms: 20 steps of 4.46 ms, 79 % idle")
    expect(page.locator(".finding").first).to_contain_text("2.5 ms")
    says(page, "With no profiler attached, the step takes about 3.51 ms")
    page.get_by_role("link", name="prefill").click()
    says(page, "Where the prefill step goes")
    follow(page, "Kernels")
    says(page, "First finding:")
    expect(picker(page, "Regime")).to_have_value("prefill")


def test_ticked_findings_are_replayed_and_lead_to_the_timeline(page):
    page.open("/overview?run=bert-fp32")
    page.get_by_label("2. GEMMs run in fp32").check()
    for _ in range(2):
        expect(page.locator("#replayed")).to_contain_text("3.51×")
        page.reload()
    page.get_by_text("See the replayed step").click()
    expect(page.locator(CANVAS)).to_be_visible()
    with page.expect_download() as download:
        page.get_by_text("Download for Perfetto").click()
    launches = [
        each for each in json.loads(download.value.path().read_text())["traceEvents"] if each.get("cat") == "launch"
    ]
    marked = [each for each in launches if each["pid"] == 2 and each["args"].get("changed_by_finding")]
    assert {each["args"]["label"] for each in marked} == {"aten::addmm"}
    assert all(0 < each["args"]["floor_us"] < each["args"]["time_us"] for each in marked)
    real, replayed = (sum(each["dur"] for each in launches if each["pid"] == pid) for pid in (2, 3))
    assert real - replayed == pytest.approx(23_400, rel=0.01)


def test_the_timeline_zooms_hovers_and_opens_a_launch(browser, cli):
    trace = PyTorch()
    for start in (0, 1000, 2000):
        trace.range("ProfilerStep#1", start, start + 1000).kernel("long_kernel", start + 402, start + 1000, start + 400)
    cli("ingest", trace.save("one"))
    gaps = [each for each in json.loads(cli("timeline").stdout)["traceEvents"] if each.get("cat") == "host"]
    assert [each["dur"] for each in gaps] == [402]
    with serving(cli) as (url, _), watched_page(browser, url) as page:
        page.open("/timeline")
        assert shown_us(page) == 1000
        page.get_by_text("Zoom in").click()
        expect(page).to_have_url(re.compile("zoom=250.000%2C750.000"))
        page.reload()
        assert shown_us(page) == 500
        box = page.locator(CANVAS).bounding_box()
        page.mouse.move(box["x"] + 200, box["y"] + 76)
        expect(page.locator("#timeline-tip")).to_contain_text("waiting for the host")
        page.mouse.move(box["x"] + box["width"] - 50, box["y"] + 56)
        expect(page.locator("#timeline-tip")).to_contain_text("long_kernel")
        page.mouse.down()
        page.mouse.up()
        expect(page.locator("h1")).to_have_text("long_kernel")


def test_every_page_about_a_step_keeps_its_rank(page):
    page.open("/ranks")
    page.get_by_text("What to change on rank 2").click()
    says(page, "The other ranks wait for rank 2")
    pick(page, "Rank", "1")
    says(page, "Shown: rank 1, which waits for rank 2")
    for title in ("Timeline", "Kernels", "Roofline", "What if"):
        follow(page, title)
        expect(picker(page, "Run")).to_have_value("rank1")


def test_a_serving_engine_gets_its_step_time_by_batch_and_over_time(browser, cli):
    trace = PyTorch()
    for number, requests in enumerate((1, 2, 4, 4)):
        start = 1000 * number
        trace.range(f"execute_context_0(0)_generation_{requests}({requests})", start, start + 50)
        trace.kernel("decode", start + 10, start + 200 * requests, start + 5)
    cli("ingest", trace.save("engine"))
    assert [row["start_us"] for row in cli.rows("steps", "--each")] == [0, 1000, 2000, 3000]
    with serving(cli) as (url, _), watched_page(browser, url) as page:
        page.open("/overview")
        says(page, "Step time against batch size")
        expect(page.locator(POINT)).to_have_count(8)


def test_compare_opens_with_where_the_time_moved_and_takes_commits(page):
    page.open("/compare?base=bert-fp32&new=bert-tf32")
    expect(page.locator(".stats")).to_contain_text(re.compile("Predicted gain23.4 ms.*Measured gain23.5 ms"))
    page.open("/compare?base=norm-8-warps&new=commit:norm-1-warp")
    says(page, "norm is 11.8 % slower")
    expect(page.locator(".length.faster")).to_have_count(0)  # the step's change is noise
    picker(page, "Base runs, or a commit").fill("bert")
    page.get_by_role("option", name="bert-fp32").click()
    picker(page, "New runs, or a commit").fill("bert-tf32")
    page.get_by_role("button", name="Compare").click()
    says(page, "too few runs for a verdict")


def test_a_sweep_is_chosen_and_drawn(page):
    page.open("/implementations?op=SumFwd")
    expect(picker(page, "Sweep")).to_have_value("SumFwd bf16 against bytes")
    pick(page, "Op", "SoftmaxFwd")
    expect(page.locator(".x2tick").last).to_have_text("65,536")
    expect(page.locator(".legendtext").last).to_have_text("floor")


def test_history_opens_on_its_step_and_an_experiment_draws_its_gains(browser, either):
    for number, time_us in enumerate([10, 10.1, 9.9, 12, 12.1, 11.9]):
        text = record(shape="M=1", time_us=50 + number / 100) + record(shape="M=2", time_us=time_us)
        either("ingest", write(Path("m.toml"), record(kernel="steady") + text), "--commit", f"c{number}")
    either("ingest", write(Path("tried.json"), json.dumps({"change": "Tried", "changes": CHANGES})))
    with serving(either) as (url, _), watched_page(browser, url) as page:
        page.open("/history")
        expect(picker(page, "Series")).to_have_value("20.0 % slower: M=2")
        page.get_by_text("Compare across this change").click()
        says(page, "k M=2 is 20.0 % slower")
        follow(page, "Experiments")
        expect(page.locator(POINT)).to_have_count(3)
        expect(page.locator(".grid-gains")).to_contain_text("23.5 ms (23 ms to 24.5 ms)")


def test_view_needs_no_database_and_works_under_a_prefix_that_stays(browser, cli):
    command = ("view", training({1: 1500}).save("job"), "--prefix", PREFIX)
    with (
        serving(cli, *command) as (url, server),
        proxy(url, strips=False) as outer,
        watched_page(browser, outer) as page,
    ):
        assert f"{PREFIX}/overview" in server.banner
        page.open("/overview/")
        says(page, "The other ranks wait for rank 1")
        follow(page, "Ranks")
        assert "--prefix" in fetch(f"{url}/another/prefix/")
    assert not Path(cli.db).exists()


@on_one_engine
def test_the_main_pages_in_firefox(address):
    pages = {
        "overview": ".finding",
        "timeline": CANVAS,
        "": ".ag-row",
        "roofline": POINT,
        "ranks": POINT,
        "compare": POINT,
    }
    with firefox() as started:
        assert [page for page, drawn in pages.items() if not started.draws(f"{address}/{page}", drawn)] == []
    assert started.errors == []


def test_the_report_leads_with_findings_folds_repeats_and_holds_a_comparison(cli):
    cli("ingest", DEMO / "repeats")
    text = cli("report", "--format", "markdown").stdout.replace("\\", "")
    assert re.findall(r"median of (\d+) repeats", text) == ["4", "8"]
    assert len(re.findall(r"^## \w+-\d", text, re.M)) == 2
    assert text.index("Gain: about") < text.index("Most to recover")
    assert all(path.name in text for path in (DEMO / "repeats").iterdir())
    compared = cli("report", "--format", "markdown", "--base", "base-*", "--new", "slow-*").stdout
    assert compared.index("Did it help?") < compared.index("1 slower") < compared.index("Gain: about")
