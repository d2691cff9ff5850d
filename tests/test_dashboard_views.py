"""A page shows the run that it names, and what is on screen is what is counted and downloaded."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from kperf.dashboard import grid_filters
from kperf.parsing import files
from tests.browser import POINT, follow, labels, on_one_engine, pick, picker, says, serving, watched_page
from tests.job_builder import two_ranks_in_one_export
from tests.support import DEMO, h200, read_csv, record, write


@pytest.fixture
def own(browser, cli):
    """A page on a database of the test's own."""
    with serving(cli) as (url, _), watched_page(browser, url) as page:
        yield page


def test_a_stopped_server_leaves_no_old_figures(browser, cli):
    cli("ingest", h200("legacy.sqlite"), h200("fused.sqlite"))
    with serving(cli) as (url, server), watched_page(browser, url, tolerated="ERR_|Callback|fetch|Object") as page:
        page.open("/overview")
        says(page, "What to change")
        server.terminate()
        server.wait()
        pick(page, "Run", "legacy")
        expect(page.get_by_text("The server did not answer")).to_be_visible()
        expect(page.locator("main")).to_be_hidden()


def test_a_saved_address_keeps_its_view_after_an_ingest(own, cli):
    cli("ingest", h200("legacy.sqlite"))
    own.open("/")
    expect(own).to_have_url(re.compile("run=legacy&regime=decode"))
    cli("ingest", h200("fused.sqlite"))
    own.reload()
    expect(picker(own, "Run")).to_have_value("legacy")


def test_a_measurement_and_an_earlier_version_keep_their_run(own, cli):
    for time_us in (111, 222):
        cli(
            "ingest",
            write(Path("m.toml"), record(time_us=time_us, bytes=10**8, regime="b") + record(regime="a", time_us=999)),
        )
    cli("ingest", h200("fused.sqlite"))
    own.open("/runs")
    own.locator(".grid-runs").get_by_role("link", name="m", exact=True).last.click()
    says(own, "This is an earlier version of m")
    pick(own, "Regime", "b")
    says(own, "111.00")
    labels(own, "kernels").click()
    expect(own.locator("h1")).to_be_visible()
    follow(own, "What if")
    says(own, "111.00")


def test_history_leads_to_a_run_its_siblings_and_a_comparison(page):
    page.open("/history?label=norm")
    page.get_by_role("link", name="slow-1").click()
    expect(page.locator(".title a")).to_have_text("slow-1")
    expect(page.locator(".key a")).to_have_text(["slow-2", "slow-3", "slow-4"])
    expect(page.locator(".key a").first).to_have_attribute("href", re.compile(r"run=slow-2&row=\w+"))
    page.get_by_text("Compare across this change").click()
    says(page, "1 slower")


def test_a_plan_applies_only_to_runs_that_it_fits(own, cli):
    cli("ingest", h200("train.sqlite"), h200("legacy.sqlite"))
    cli("plan", "add", "glm", DEMO / "gb10-glm.plan.txt")
    own.open("/")
    says(own, "No plan applies")
    cli("plan", "add", "glm", DEMO / "gb10-glm.plan.txt", "--hardware", "gb10")
    own.open("/roofline?plan=glm")
    says(own, "Plan glm is for another GPU or model")
    expect(own.locator(POINT).first).to_be_visible()
    own.open("/roofline?run=train")
    says(own, re.compile(r"Not drawn: \d+ rows, with 9\d % of the GPU time"))


def test_the_console_runs_again_and_restores_an_example(own, cli):
    cli("ingest", write(Path("a.toml"), record()))
    own.open("/sql?query=SELECT 1000 %2B count(*) FROM run")
    says(own, "1001")
    cli("ingest", write(Path("b.toml"), record(time_us=5)))
    own.get_by_role("button", name="Run").click()
    says(own, "1002")
    for _ in range(2):
        own.get_by_text("What should be fused?").click()
        expect(own.get_by_label("Query")).to_have_value(re.compile("launches_per_call"))
        own.get_by_label("Query").fill("edited")


def test_example_queries_give_shares_per_rank(cli):
    cli("ingest", two_ranks_in_one_export())
    cli("plan", "add", "other", write(Path("plan.txt"), "absent_kernel\n"))
    for query in files.read_toml(files.DATA / "queries.toml").values():
        assert all(value < 100.001 for row in cli.sql(query) for name, value in row.items() if name.endswith("_pct"))


@on_one_engine
def test_the_count_and_the_download_are_what_is_on_screen(page):
    page.open("/?run=legacy&regime=decode&plan=none")
    page.locator('.grid-kernels .ag-header-cell[col-id="sol_pct"]').click()
    page.get_by_label("Search").fill("PROJ gemm")
    expect(page.locator("#count-kernels")).to_have_text("4 of 10 rows")
    with page.expect_download() as download:
        page.get_by_text("Download CSV").click()
    expect(labels(page, "kernels")).to_have_text([row["label"] for row in read_csv(download.value.path())])
    page.open("/implementations?q=bfloat16+zzz")
    says(page, re.compile(r"0 of \d+ workloads"))
    expect(page.locator(".grid-per-op .ag-row").first).to_be_visible()
    page.open("/implementations")
    expect(page.locator(".grid-workloads .ag-row a").first).to_have_attribute("href", re.compile(r"&row=\w+"))


@on_one_engine
def test_a_match_in_hidden_text_is_found_and_shown(page, demo):
    page.open("/?run=legacy&regime=decode&q=rsqrt")
    expect(page.locator(".grid-outside mark")).to_have_text("rsqrt")
    digest = demo.value("SELECT source_sha256 FROM runs WHERE run = 'fused'")
    page.open("/runs")
    page.get_by_label("Search").fill(digest)
    expect(page.locator(".grid-runs mark")).to_have_text(digest)


def test_an_experiment_shows_where_it_mentions_a_word(own, cli):
    processes = [{"order": ["a", "b"], "median_us": {"a": {"x": 1}, "b": {"x": 2}}}]
    cli("ingest", write(Path("e.json"), json.dumps({"change": "c", "machine": "one H100", "processes": processes})))
    own.open("/experiments?words=h100")
    says(own, "one H100")


def sides(cli, side, slower):
    for run in range(3):
        rows = [
            record(
                label="mm", shape=f"M={n}", time_us=(200 - n) * (1 + run / 1000) * (1.2 if slower and n == 59 else 1)
            )
            for n in range(60)
        ]
        cli("ingest", write(Path(f"{side}-{run}.toml"), f"# {side}\n" + "".join(rows)))


def test_compare_draws_the_slower_row_keeps_its_sides_and_takes_what_people_type(own, cli):
    sides(cli, "one", slower=False)
    sides(cli, "two", slower=True)
    cli("ingest", *Path().glob("one-*.toml"), "--model", "m")
    own.open("/compare")
    says(own, "1 slower")
    ticks = own.locator(".ytick")
    expect(ticks.first).to_contain_text("mm M=59")
    assert len(set(ticks.all_text_contents())) == ticks.count()
    own.get_by_label("Minimum change").fill("25%")
    own.get_by_label("Base runs").fill("one-* ")
    own.keyboard.press("Enter")
    says(own, "60 same")
    own.get_by_label("Minimum change").fill("five")
    own.keyboard.press("Enter")
    says(own, "'five' is not a percentage")
    own.open("/compare?base=one-[01]&new=two-*&paired=1")
    says(own, "untick “Paired”")


def test_a_saved_comparison_shows_its_verdicts(own, cli):
    sides(cli, "one", slower=False)
    sides(cli, "two", slower=True)
    cli("compare", "--base", "one-*", "--new", "two-*", "--save", "saved")
    own.open("/experiments")
    says(own, "1 slower")
    expect(own.locator("main")).not_to_contain_text("cannot be checked")
    assert "1 slower" in cli("experiment", "show", "saved").stdout


def test_runs_lists_every_warning_of_the_ingest(own, cli):
    said = cli("ingest", write(Path("m.toml"), record(time_us=1, bytes=10**10) + record(op="no_such_op"))).stderr
    warnings = re.findall(r"^warning: m.toml: (.*)", said, re.M)
    assert len(warnings) == 2
    own.open("/runs")
    expect(own.locator('.ag-row [col-id="warning"]')).to_have_text([text.replace("`", "") for text in warnings])


@on_one_engine
def test_points_are_sized_by_own_time(page):
    page.open("/roofline?run=gb10-glm")
    expect(page.locator(POINT).first).to_be_visible()
    markers = page.evaluate(
        "[...document.querySelectorAll('main .js-plotly-plot')].at(-1).data.map(each => each.marker)"
    )
    points = [pair for each in markers if each for pair in zip(each["size"], each["symbol"], strict=True)]
    assert any(symbol.endswith("-open") for _, symbol in points)
    assert not max(points)[1].endswith("-open")


def test_names_are_cut_where_they_agree():
    names = ["prefill of a long prompt, M=128", "prefill of a long prompt, M=1024", "decode"]
    assert [name[at:] for name, at in zip(names, grid_filters.common_prefix_lengths(names), strict=True)] == [
        "128",
        "1024",
        "decode",
    ]


@on_one_engine
def test_enter_opens_the_focused_row(page):
    page.open("/?run=legacy&regime=decode")
    page.locator('.grid-outside .ag-row [col-id="time_us"]').first.click()
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("norm")


@pytest.mark.parametrize("width", [390, 800])
@on_one_engine
def test_narrow_windows(browser, address, width):
    with watched_page(browser, address, width) as page:
        page.open("/overview")
        for title in ("Timeline", "Kernels", "Ranks", "Compare", "Overview", "SQL"):
            follow(page, title)
            expect(page.locator(".card").first).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") <= width, title
        assert page.get_by_label("Query").bounding_box()["width"] > 0.8 * width
        assert page.evaluate(
            "[...document.querySelectorAll('nav a')].every(a => a.getBoundingClientRect().right < innerWidth)"
        )


@on_one_engine
def test_choices_outlast_other_pages_and_a_choice_of_hardware(page):
    page.open("/?run=train.kineto&plan=fused-engine")
    page.locator('.grid-outside .ag-header-cell[col-id="sol_pct"]').click()
    follow(page, "Overview")
    page.get_by_label("3. Chains of small memory-bound ops").check()
    expect(page.locator("#replayed")).to_contain_text("Gain")
    for title in ("SQL", "Ranks", "Overview"):
        follow(page, title)
    pick(page, "Hardware", "h200")
    expect(page.locator("nav .current")).to_have_attribute("href", re.compile("hardware=h200"))
    expect(page.get_by_label("3. Chains of small memory-bound ops")).to_be_checked()
    follow(page, "Kernels")
    expect(picker(page, "Plan")).to_have_value("fused-engine")
    expect(page.locator('.grid-outside .ag-header-cell[col-id="sol_pct"]')).to_have_attribute("aria-sort", "descending")


def test_the_new_views_draw(page, demo):
    page.open("/overview?run=sampled")
    says(page, "That takes at least 845 µs, for at most 2,368 tokens/s")
    page.get_by_role("link", name="10 % like step 3").click()
    says(page, re.compile("Step 3 of 20.*DRAM is the sampled bandwidth"))
    box = page.locator("canvas[data-shown]").bounding_box()
    page.mouse.move(box["x"] + 0.85 * box["width"], box["y"] + 125)
    expect(page.locator("#timeline-tip")).to_contain_text(re.compile(r"DRAM: [23],\d+ GB/s"))
    page.open("/overview?run=memory")
    says(page, "Peak memory1.13 GB")
    page.open("/overview?run=train.kineto")
    stages = re.findall(r"\(finding \d\): ([\d.]+ ms)", demo("advise", "--run", "train.kineto").stdout)
    assert len(stages) == 3
    says(page, re.compile(f"The best set of changes.*{'.*'.join(f'to {step}' for step in stages)}.*× as fast"))
    page.get_by_text("Replay this set").click()
    expect(picker(page, "Highlight a finding")).to_have_value("Findings 1,2,3")
    page.open("/overview?run=made-up-serving")
    says(page, "56 % like step 104")
    expect(page.locator(POINT)).to_have_count(240)
    row = demo.value("SELECT id FROM kernels WHERE run = 'forge' AND label = 'transpose'")
    page.open(f"/measurement?id={row}")
    says(page, re.compile("bank conflicts.*Achieved occupancy94 %.*Its op needs537 MBIt moves520 MB", re.DOTALL))


@on_one_engine
def test_the_replayed_step_is_in_view_and_the_canvas_leaves_the_wheel_and_the_menu_alone(page):
    page.open("/timeline?run=memory&findings=1,2&replay=shown")
    canvas = page.locator("canvas[data-shown]")
    box, shown = canvas.bounding_box(), canvas.get_attribute("data-shown")
    tip, seen = page.locator("#timeline-tip"), ""
    for y in range(round(box["y"]) + 56, 600, 20):
        page.mouse.move(box["x"] + 0.36 * box["width"], y)
        seen += tip.text_content()
    assert "A call takes" in seen
    page.mouse.click(box["x"] + box["width"] - 30, box["y"] + 56, button="right")
    expect(tip).to_contain_text("A call takes")
    page.mouse.wheel(0, 100)
    page.wait_for_function("scrollY > 0")
    assert ("/timeline" in page.url, canvas.get_attribute("data-shown")) == (True, shown)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -200)
    expect(canvas).not_to_have_attribute("data-shown", shown)


def test_a_saved_address_outlasts_a_new_reading_and_a_new_plan(own, cli):
    cli("ingest", h200("legacy.sqlite"))
    own.open("/what-if?regime=prefill")
    own.locator('.ag-row[row-index="1"] .ag-checkbox-input').click()
    expect(own).to_have_url(re.compile(r"rows=r\w+%2Cr\w+&"))
    saved, link = own.url, labels(own, "what-if").first
    name, address = link.text_content(), link.get_attribute("href")
    cli("ingest", h200("legacy.sqlite"), "--model", "another")
    cli("plan", "add", "new", "--from-run", "legacy")
    own.goto(saved)
    expect(own.locator(".ag-row-selected")).to_have_count(2)
    expect(picker(own, "Plan")).to_have_value("new")
    own.open(address)
    expect(own.locator("h1")).to_have_text(name)


@on_one_engine
def test_a_rooflines_names_go_with_their_series_and_a_zoom_keeps_its_ticks(page):
    page.open("/roofline?run=forge")
    expect(page.locator(".scatterlayer .textpoint").get_by_text("row_sum")).to_be_visible()
    expect(page.locator(".ytick")).to_have_text(["50", "100", "200", "500", "1,000"])
    expect(page.locator(".xtick")).to_have_text(["200M", "500M", "1G"])
    page.evaluate("Plotly.relayout(document.querySelector('main .js-plotly-plot'), {'yaxis.range': [2.46, 2.8]})")
    expect(page.locator(".ytick")).to_have_text(["300", "400", "500", "600"])
    page.locator(".legendtoggle").click()
    expect(page.locator(".scatterlayer .textpoint")).to_have_count(0)
