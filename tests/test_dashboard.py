import json
import re

import pytest
from playwright.sync_api import expect

from tests.browser import POINT, click_point, fetch, labels, on_one_engine, pick, serving, watched_page
from tests.support import h200, record, write

IMAGE = "<img src=x onerror=alert(1)>"


def test_every_page_opens_from_the_menu_and_fits(page):
    page.open("/")
    for title, text, drawn in [
        ("Overview", "Segments of the capture", ".finding"),
        ("Timeline", "115 launches", "canvas[data-shown]"),
        ("Roofline", "Time against bytes on h200", POINT),
        ("What if", "Step, replayed", ".ag-row"),
        ("Ranks", "Rank 2 is the straggler", POINT),
        ("Implementations", "tileops against the best alternative", POINT),
        ("Experiments", "the reference arm is afd", POINT),
        ("Compare", "1 slower", POINT),
        ("History", "norm-1-warp", POINT),
        ("Runs", "gb10-glm.toml", ".ag-row"),
        ("SQL", "measurement_kernels", ".ag-row"),
        ("Kernels", "Kernels outside this plan", ".ag-row"),
    ]:
        page.locator("nav").get_by_text(title, exact=True).click()
        expect(page.locator("main")).to_contain_text(text)
        expect(page.locator(drawn).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280


@on_one_engine
def test_the_menu_is_grouped_by_task_and_follows_the_keyboard(page):
    page.open("/runs")
    expect(page.get_by_role("group", name="Catch regressions").get_by_role("link")).to_have_text(
        ["Check", "Compare", "History"]
    )
    assert page.locator("header").bounding_box()["height"] < 60  # one row
    page.locator("nav").get_by_text("History").focus()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("nav .current")).to_have_text("SQL")


def test_pickers_set_the_address_and_back_restores_the_view(page):
    page.open("/")
    pick(page, "Regime", "decode")
    expect(page.locator("main")).to_contain_text("The step is host-bound")
    expect(labels(page, "outside")).to_have_text(["norm", "act"])
    pick(page, "Hardware", "gb10")
    expect(labels(page, "plan")).to_have_count(12)
    expect(page).to_have_url(re.compile(r"/\?hardware=gb10&.*run=gb10-glm"))
    page.go_back()
    expect(labels(page, "outside")).to_have_text(["norm", "act"])
    pick(page, "Plan", "none")
    expect(labels(page, "kernels")).to_have_count(10)


@on_one_engine
def test_sorting_and_searching_survive_a_reload(page):
    page.open("/?run=legacy&regime=decode")
    page.locator('.grid-plan .ag-header-cell[col-id="sol_pct"]').click()
    page.get_by_label("Search").fill("proj")
    for _ in range(2):
        expect(labels(page, "plan")).to_have_text(["gate_up_proj", "down_proj", "qkv_proj", "o_proj"])
        expect(labels(page, "outside")).to_have_count(0)
        page.reload()


@on_one_engine
def test_a_cell_can_be_selected_to_copy_it(page):
    page.open("/?run=legacy&regime=decode")
    cell = page.locator('.grid-plan .ag-cell[col-id="time_us"]').first
    box = cell.bounding_box()
    cell.hover(position={"x": 2, "y": box["height"] / 2})
    page.mouse.down()
    cell.hover(position={"x": box["width"] - 2, "y": box["height"] / 2})
    page.mouse.up()
    assert page.evaluate("getSelection().toString()").strip() == cell.inner_text() != ""


def test_filters_apply_to_the_tables_and_the_download(page):
    page.open("/?run=gb10-glm")
    pick(page, "Flag", "fits_l2")
    expect(labels(page, "outside")).to_have_count(1)
    expect(page.locator(".flag")).to_have_attribute("title", re.compile("last-level cache"))
    with page.expect_download() as download:
        page.get_by_text("Download CSV").click()
    assert len(download.value.path().read_text().splitlines()) == 2


@on_one_engine
def test_a_point_opens_its_measurement(page):
    page.open("/roofline?run=legacy&regime=prefill")
    named = page.locator(".scatterlayer").first.locator(".trace:has(.point):has(.textpoint)")
    plan, outside = named.nth(0), named.nth(1)
    click_point(page, outside.locator(".point").first)
    expect(page.locator("h1")).to_have_text("norm")
    expect(page.locator("main")).to_contain_text("33,562,624 B / 4502.4 GB/s = 7.454 µs")
    page.go_back()
    click_point(page, plan.locator(".point").first)  # the largest, on which three smaller ones lie
    expect(page.locator("h1")).to_have_text("gate_up_proj")


@on_one_engine
def test_a_tiny_op_does_not_stretch_the_roofline(page):
    page.open("/roofline?run=train.kineto")
    expect(page.locator("main")).to_contain_text("may lie below the axis")
    ticks = page.locator(".yaxislayer-above").first
    expect(ticks).to_contain_text("1,000")
    expect(ticks).not_to_contain_text("0.00")
    box = page.locator(".nsewdrag").first.bounding_box()
    page.mouse.dblclick(box["x"] + 30, box["y"] + 30)
    expect(ticks).to_contain_text("0.0001")


def test_what_if_follows_the_rows_and_the_target(page):
    page.open("/what-if?run=legacy&regime=prefill")
    expect(page.locator("#prediction")).to_contain_text("1.26×")
    expect(page.locator(".ag-row-selected")).to_have_count(3)
    page.locator('.ag-row[row-index="1"] .ag-checkbox-input').click()
    expect(page.locator("#prediction")).not_to_contain_text("1.26×")
    page.get_by_role("slider").press("End")
    for _ in range(2):
        expect(page.locator("#prediction")).to_contain_text("1.54 ms")  # norm and act, with their launches
        expect(page.locator(".ag-row-selected")).to_have_count(2)
        page.reload()


def test_forms(page):
    page.open("/compare")
    page.get_by_label("Base runs").fill("base-[1-4]")
    page.get_by_label("Paired").check()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".grid-changes")).to_contain_text("faster in")
    page.open("/experiments")
    page.get_by_label("Was it tried before?").fill("absent")
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("No experiment mentions")
    page.open("/history?label=norm")
    expect(page.locator("main")).to_contain_text("slower at norm-1-warp")


def test_the_console_shows_every_column_of_its_first_example(page):
    page.open("/sql")
    last = page.locator(".ag-row").first.locator(".ag-cell").last
    expect(last).to_have_attribute("col-id", "c5")
    cell, grid = last.bounding_box(), page.locator(".grid-result").bounding_box()
    assert cell["x"] + cell["width"] <= grid["x"] + grid["width"] + 1


def test_the_console_reads_and_refuses_to_write(page):
    page.open("/sql")
    for query, text in (
        ("SELECT 'forty' || '-two' AS answer", "forty-two"),
        ("DELETE FROM run", "only one read-only query"),
        ("SELECT a.id FROM measurement a, run b", "The first 2,000 rows"),
    ):
        expect(page.locator(".ag-row, .notice.bad").first).to_be_visible()
        page.get_by_label("Query").fill(query)
        page.keyboard.press("Control+Enter")
        expect(page.locator("main")).to_contain_text(text)


@pytest.mark.parametrize(
    "path",
    [
        "/nowhere",
        "/?run=absent",
        "/measurement?id=x",
        "/measurement?id=99999999999",
        "/what-if?sol=0",
        "/overview?version=99999999999",
        "/overview?run=rank0&rank=9",
        "/ranks?job=absent",
        "/history?label=absent",
        "/compare?base=x&new=y",
    ],
)
def test_a_bad_address_gets_a_message(page, path):
    page.open(path)
    expect(page.locator(".notice.bad")).to_be_visible()


@on_one_engine
def test_the_dark_theme_is_remembered(page):
    page.open("/")
    page.get_by_label("Light or dark").click()
    page.reload()
    expect(page.locator(".card").first).to_have_css("background-color", "rgb(27, 31, 39)")


def test_another_sites_name_is_not_answered(address):
    assert "norm" in fetch(f"{address}/download/kernels.csv")
    assert "not trusted" in fetch(f"{address}/download/kernels.csv", Host="rebound.example")


def test_an_empty_database_says_what_to_run_and_a_new_ingest_shows(browser, cli, tmp_path):
    with serving(cli) as (url, _), watched_page(browser, url) as page:
        page.open("/")
        expect(page.locator("main")).to_contain_text("kperf ingest FILE")
        assert not (tmp_path / "test.db").exists()
        cli("ingest", h200("train.sqlite"))
        page.reload()
        expect(page.locator("main")).to_contain_text("Where the step goes")


def test_hostile_names_stay_text_in_pages_plots_reports_and_downloads(browser, cli, tmp_path):
    names = (IMAGE, "=1+1", "</script><b>x")
    shared = {
        "bytes": 10**7,
        "flops": 10**7,
        "peak_class": "bf16",
        "regime": IMAGE,
        "model": IMAGE,
        "workload": IMAGE,
        "traced_share_pct": 9,
    }
    for run, time_us in (("a", 100), ("b", 200)):
        text = "".join(record(kernel=name, label=name, impl=IMAGE, time_us=time_us, **shared) for name in names)
        cli("ingest", write(tmp_path / f"{run}.toml", text), "--commit", IMAGE + run, "--tag", IMAGE)
    processes = [{"order": ["a", IMAGE], "median_us": {"a": {IMAGE: 1}, IMAGE: {IMAGE: 2}}}]
    cli("ingest", write(tmp_path / "e.json", json.dumps({"change": IMAGE, "processes": processes})))
    cli("report", "-o", "report.html")
    with serving(cli) as (url, _), watched_page(browser, url) as page:
        for path in (
            "/",
            "/overview",
            "/roofline",
            "/measurement?id=1",
            "/what-if",
            "/implementations",
            "/experiments",
            "/compare?base=a&new=b",
            "/history",
            "/runs",
            "/sql?query=SELECT label FROM kernels",
        ):
            page.open(path)
            expect(page.locator(f".ag-row, .meters, {POINT}").first).to_be_attached()
            expect(page.locator("main")).to_contain_text("<img src=x")
            assert page.locator("main img, main b:text-is('x')").count() == 0
        assert ",'=1+1," in fetch(f"{url}/download/kernels.csv")
    with watched_page(browser, tmp_path.as_uri()) as page:
        page.open("/report.html")
        expect(page.locator("figure use title", has_text="</script><b>x")).to_have_count(4)
        expect(page.locator("td", has_text=IMAGE).first).to_be_visible()
        assert page.locator("img, b").count() == 0


def test_what_if_replays_the_ticked_findings(page):
    page.open("/what-if?run=bert-fp32&rows=")
    page.get_by_label("2. GEMMs run in fp32").check()
    for _ in range(2):
        expect(page.locator("#prediction")).to_contain_text("3.51×")
        page.reload()
