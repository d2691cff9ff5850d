"""Compare, History and Check open on what changed."""

from pathlib import Path

import pytest

from kperf.dashboard.pages import check, compare, history, kernels
from tests.nights import write_night
from tests.support import record, write
from tests.test_dashboard_steps import asked, parts, text
from tests.test_nightly_gate import Nights, slower


def component(cli, page, id_, **params):
    """Returns the component whose id has these items."""
    found = parts(asked(cli, page.layout, params).content)
    ids = ((part, getattr(part, "id", None)) for part in found)
    return next(part for part, its_id in ids if isinstance(its_id, dict) and id_.items() <= its_id.items())


def benchmark(cli, name, commit, time_us):
    texts = {repeat: record(kernel=name, time_us=time_us + repeat / 100) for repeat in (1, 2, 3)}
    files = [write(Path(f"{name}-{repeat}.toml"), f"# {commit}\n{body}") for repeat, body in texts.items()]
    cli("ingest", *files, "--commit", commit)


@pytest.mark.parametrize("softmax_commits", [("c1", "c2"), ("other", "other")])
def test_compare_opens_on_two_commits_of_one_program(cli, softmax_commits):
    benchmark(cli, "norm", "c1", 10)
    benchmark(cli, "softmax", softmax_commits[0], 30)
    benchmark(cli, "norm", "c2", 25)
    benchmark(cli, "softmax", softmax_commits[1], 30)
    assert asked(cli, compare.layout, {}).pinned == {"base": "commit:c1", "new": "commit:c2"}
    assert "norm is 149.7 % slower" in text(cli, compare)


def test_compare_has_no_default_among_unrelated_programs(cli):
    benchmark(cli, "norm", "c1", 10)
    benchmark(cli, "softmax", "c2", 30)
    assert "Choose the runs to compare" in text(cli, compare)


@pytest.mark.parametrize("has_commits", [True, False])
def test_history_opens_on_a_step_and_not_on_an_outlier(cli, has_commits):
    for number, (stepped_us, odd_us) in enumerate(zip([10] * 4 + [12] * 4, [50, 50, 200, *[50] * 5], strict=True)):
        body = record(kernel="odd", time_us=odd_us + number / 100) + record(kernel="stepped", time_us=stepped_us)
        commit = ["--commit", f"c{number}"] if has_commits else []
        cli("ingest", write(Path(f"m{number}.toml"), body), *commit)
    labels = component(cli, history, {"param": "label"})
    assert labels.value == "stepped"
    assert [option["label"] for option in labels.data] == ["stepped (20.0 % slower)", "odd"]
    assert "Another label changed recently: stepped (20.0 % slower)" in text(cli, history, label="odd")


def add_result(cli, number, time_us, is_correct):
    body = record(kernel="steady") + record(time_us=time_us, correct=is_correct)
    cli("ingest", write(Path("m.toml"), f"# {number}\n{body}"), "--commit", f"c{number}")


def test_history_marks_wrong_results_and_does_not_judge_their_times(either):
    for number in range(6):
        add_result(either, number, 100 if number < 3 else 1, is_correct=number < 3)
    rows = either.rows("history", "k")
    assert [(row["result"], row["step"]) for row in rows] == [(None, None)] * 3 + [("wrong", None)] * 3
    assert "It gives a wrong result at c5, c4, c3." in text(either, history)
    line, crosses = component(either, history, {"plot": "history"}).figure["data"]
    assert (line["x"], crosses["x"]) == ([0, 1, 2], [3, 4, 5])


def test_a_history_of_only_wrong_results(cli):
    add_result(cli, 0, 1, is_correct=False)
    assert "It gives a wrong result at c0." in text(cli, history, label="k")
    assert "It gives a wrong result at c0." in cli("history", "k").stdout


def test_the_check_page_says_what_the_command_says_of_the_newest_night(cli):
    Nights(cli, ops=4).add(slower(("mine", 2)))
    failure = cli("check", code=1).stdout.splitlines()[2]
    assert failure.startswith("Op2 ")
    assert "kperf check: regression" in text(cli, check)
    assert failure in text(cli, check)
    first_row = component(cli, check, {"grid": "changes"}).rowData[0]
    assert {"Op2", "slower"} <= set(first_row["t"])
    assert "kperf check: passed" in text(cli, check, commit="c6")
    assert "/check?commit=c7" in [getattr(part, "href", None) for part in parts(asked(cli, kernels.layout, {}).content)]


def test_the_check_page_names_a_newer_night_that_it_cannot_check(cli):
    cli("ingest", write_night(Path("first"), "2026-03-01"))
    cli("ingest", write_night(Path("second"), "2026-03-02", meta={"date": "2026-03-02", "gpu": "NVIDIA H200"}))
    assert "Newer runs have no commit, so they are not checked" in text(cli, check)


def test_the_check_page_links_to_a_series_that_its_verdict_omits(cli):
    cli("ingest", write_night(Path("first"), "2026-03-01"), "--series", "attention")
    cli("ingest", write_night(Path("second"), "2026-03-02"), "--series", "scan")
    assert "The series attention has no run at this commit." in text(cli, check)


def test_compare_of_two_nights_marks_a_crash_and_leads_to_the_check(cli):
    Nights(cli, quiet=1, ops=2).add(crashed=[1])
    rows = cli.rows("compare", "--base", "c1", "--new", "c2")
    assert {(row["label"], row["verdict"]) for row in rows} == {("Op0", "unknown"), ("Op1", "crashed")}
    assert "/check?commit=c2" in [getattr(part, "href", None) for part in parts(asked(cli, compare.layout, {}).content)]
