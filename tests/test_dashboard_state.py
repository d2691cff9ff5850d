"""What a tab remembers, and pages that stay open while the database changes."""

import csv
import io
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from kperf.dashboard import address, downloads, remembered
from kperf.dashboard.pages import kernels, measurement, ranks, roofline, what_if
from kperf.errors import KperfError, NoMatch
from tests.browser import follow, pick, picker, says, serving, watched_page
from tests.job_builder import training
from tests.support import CORPUS, h200, needs_corpus, record, write
from tests.test_dashboard_changes import component
from tests.test_dashboard_steps import asked, parts, text


def words(content):
    return "".join(part for part in parts(content) if isinstance(part, str))


def test_open_pages_keep_their_rows_when_the_run_is_read_again(cli):
    cli("ingest", h200("legacy.sqlite"), h200("fused.sqlite"))
    page = parts(asked(cli, what_if.layout, {"run": "legacy"}).content)
    drawn = next(part.data for part in page if getattr(part, "id", None) == "what-if-scope")
    selected = component(cli, what_if, {"grid": "what-if"}, run="legacy").selectedRows
    before = words(asked(cli, what_if.update_prediction, drawn, selected, 80, []))
    traces = component(cli, roofline, {"plot": "roofline-0"}, run="legacy").figure["data"]
    link = address.parse(next(trace["customdata"][0] for trace in traces if "customdata" in trace).partition("?")[2])
    label = cli.value(f"SELECT label FROM kernels WHERE id = {link['id']}")

    cli("ingest", h200("legacy.sqlite"), "--model", "another")
    assert cli.sql(f"SELECT id FROM kernels WHERE id = {link['id']}") == []
    assert "3 rows at 80 % SOL" in before
    assert words(asked(cli, what_if.update_prediction, drawn, selected, 80, [])) == before
    assert text(cli, measurement, **link).startswith(label)
    gone = words(asked(cli, what_if.update_prediction, drawn, {"ids": ["r000000000"]}, 80, []))
    assert "no longer has 1 of the ticked rows" in gone
    with pytest.raises(KperfError, match="findings have changed"):
        asked(cli, what_if.update_prediction, drawn | {"listed": "other"}, selected, 80, ["1"])


def test_a_plan_that_is_added_applies_on_reload_unless_none_was_chosen(cli):
    cli("ingest", h200("legacy.sqlite"))
    url = {key: value for key, value in asked(cli, kernels.layout, {}).pinned.items() if value}
    cli("plan", "add", "new", "--from-run", "legacy")
    assert "Kernels outside this plan" in text(cli, kernels, **url)
    assert asked(cli, kernels.layout, url | {"plan": "none"}).pinned["plan"] == "none"


@pytest.mark.parametrize(("page", "key"), [(ranks, "job"), (kernels, "run"), (kernels, "hardware"), (kernels, "rank")])
def test_a_remembered_choice_that_is_gone_gives_way_but_a_link_does_not(cli, page, key):
    cli("ingest", training({1: 1500}).save("job"))

    def opened(requested):
        return asked(cli, lambda connection: remembered.page(page.layout, connection, {key: "gone"}, requested))

    default = opened({})
    assert f"so this page shows its default: no {key} matches 'gone'" in words(default.content)
    assert default.pinned[key] == asked(cli, page.layout, {}).pinned.get(key)
    with pytest.raises(NoMatch):
        opened({key: "gone"})


def test_downloads_follow_every_sort_key(cli):
    rows = [("a", 1), ("b", 3), ("a", 4), ("b", 2)]
    cli("ingest", write(Path("m.toml"), "".join(record(kernel=k, shape=f"M={t}", time_us=t) for k, t in rows)))

    def times(name, params):
        return [
            float(row["time_us"]) for row in csv.DictReader(io.StringIO(asked(cli, downloads._FILES[name], params)))
        ]

    assert times("kernels.csv", {"sort-kernels": "label:desc,time_us:asc"}) == [2, 3, 1, 4]
    query = "SELECT label, time_us FROM kernels"
    assert times("query.csv", {"query": query, "sort-result": "c0:asc,c1:desc"}) == [4, 1, 3, 2]


def test_a_tab_keeps_its_query_sorting_and_search(browser, cli):
    for name in ("first", "second"):
        cli("ingest", write(Path(f"{name}.toml"), record(kernel=name, op="no_such_op")), "--commit", f"at-{name}")
    with serving(cli) as (url, _), watched_page(browser, url) as page:
        page.open("/sql?query=SELECT run, time_us FROM kernels")
        page.locator('.ag-header-cell[col-id="c1"]').click()
        page.locator('.ag-header-cell[col-id="c0"]').click(modifiers=["Shift"])
        expect(page.locator("a.download")).to_have_attribute("href", re.compile("sort-result=c1%3Adesc%2Cc0%3Aasc"))
        follow(page, "Runs")
        expect(page.locator("#count-warnings")).to_have_text("2 warnings")
        page.get_by_label("Search").fill("at-second")
        expect(page.locator('.grid-warnings .ag-row [col-id="run"]')).to_have_text(["second"])
        follow(page, "SQL")
        expect(page.locator(".ag-sort-order:visible")).to_have_text(["2", "1"])
        page.get_by_label("Query").fill("SELECT 'typed, not run'")
        follow(page, "Runs")
        expect(page.locator("#count-warnings")).to_have_text("1 of 2 warnings")
        follow(page, "SQL")
        expect(page.get_by_label("Query")).to_have_value("SELECT 'typed, not run'")


def test_ranks_forgets_a_job_that_is_gone(browser, cli):
    cli("ingest", training({1: 1500}).save("job"))
    with serving(cli) as (url, _), watched_page(browser, url) as page:
        page.open("/runs")
        page.evaluate("""sessionStorage.setItem("choices", '{"run": "gone", "rank": "1"}')""")
        follow(page, "Ranks")
        says(page, re.compile("What you last chose is gone.*Rank 1 is the straggler"))
        follow(page, "Overview")
        says(page, "The other ranks wait for rank 1")
        expect(page.locator("main")).not_to_contain_text("gone")


@needs_corpus
def test_a_highlight_leaves_the_zoom_of_another_step_and_keeps_the_ticks(browser, cli):
    faults = CORPUS / "faults"
    cli("ingest", faults / "loader-stalls-every-fourth-step.json", faults / "optimizer-every-fourth-step.json")
    with serving(cli) as (url, _), watched_page(browser, url) as page:
        page.open("/timeline")
        page.locator("canvas[data-shown]").wait_for()
        page.get_by_text("Zoom in").click()
        expect(page).to_have_url(re.compile("zoom="))
        picker(page, "Highlight a finding").click()
        page.get_by_role("option", name="1.").click()
        says(page, "Step 4 of 8: 16.01 ms")
        start_us, end_us = map(float, page.locator("canvas[data-shown]").get_attribute("data-shown").split(","))
        assert end_us - start_us >= 16_012

        page.open("/overview?run=loader-stalls-every-fourth-step&findings=1,2")
        page.get_by_text("Show in the timeline").last.click()
        expect(picker(page, "Highlight a finding")).to_have_value(re.compile(r"^2\. "))
        follow(page, "Overview")
        expect(page.locator(".finding input:checked")).to_have_count(2)


@needs_corpus
def test_the_ends_of_long_regimes_and_kernel_names_are_visible(browser, cli):
    cli("ingest", CORPUS / "records/gb10-glm.toml")
    is_whole = "element => element.scrollWidth <= element.clientWidth"
    with serving(cli) as (url, _), watched_page(browser, url) as page:
        page.open("/")
        assert picker(page, "Regime").evaluate(is_whole)
        pick(page, "Regime", "(all regimes)")
        says(page, "KV≈128k")
        name = page.locator(".grid-top .cut").get_by_text("dense_gemv_bf16_batchm_few_fp32out", exact=True)
        assert name.evaluate(is_whole)
