"""`--format summary`: one small JSON object with the verdict, for programs."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kperf.present import summary
from tests.support import DEMO, write
from tests.test_ab import WRITES, arms
from tests.test_bench import benchmark
from tests.test_try import HEAD, LOOP

KEYS = ["schema", "command", "verdict", "headline", "items", "omitted", "warnings", "next"]


def summary_of(cli, command, *arguments, code=0):
    text = cli(command, "--format", "summary", *arguments, code=code).stdout
    document = json.loads(text)
    assert (list(document), document["schema"], document["command"]) == (KEYS, 1, command)
    assert len(text.encode()) <= 8000
    return document


@pytest.mark.parametrize("demo", ["sqlite"], indirect=True)
@pytest.mark.parametrize(
    ("line", "code", "verdict"),
    [
        ("advise --run bert-fp32", 0, "findings"),
        ("advise --run rank0", 0, "cannot_judge"),
        ("advise", 0, "findings"),
        ("compare --base base-* --new slow-*", 0, "slower"),
        ("compare --base bert-fp32 --new bert-tf32", 0, "unknown"),
        ("check --base base-* --new slow-*", 1, "fail"),
        ("check --base base-[1-4] --new base-[5-8] --min-change 40", 0, "pass"),
        ("check --base bert-fp32 --new bert-tf32", 3, "inconclusive"),
    ],
)
def test_the_verdict_agrees_with_the_exit_code_and_the_next_commands_run(demo, line, code, verdict):
    document = summary_of(demo, *line.split(), code=code)
    assert document["verdict"] == verdict
    assert verdict not in ("slower", "fail") or document["items"][0]["verdict"] == "slower"
    for command in document["next"]:
        assert demo(*shlex.split(command)[1:]).stdout


@pytest.mark.parametrize(
    ("arguments", "headline"),
    [
        (["advise", "absent.json"], "absent.json: no such file"),
        (["advise", "--bogus"], "No such option"),
        (["compare", "--base", "a"], "Missing option '--new'."),
        (["try", "--", "true"], "the program ended without a step"),
    ],
)
def test_errors_have_the_same_form(cli, arguments, headline):
    document = summary_of(cli, *arguments, code=2)
    assert (document["verdict"], headline in document["headline"]) == ("error", True)


def test_a_file_gets_a_summary_with_no_database(cli):
    document = summary_of(cli, "advise", DEMO / "bert-fp32.json.gz")
    assert [(item["remedy"], item.get("alternative_to")) for item in document["items"]] == [
        ("autocast", None),
        ("allow-tf32", 1),
    ]


def test_ab(cli):
    document = summary_of(cli, "ab", *arms(old=100, new=80), "--rounds", 3, "--", "sh", "-c", WRITES)
    assert document["verdict"] == "faster"
    assert document["headline"] == "new is faster than old, at -20.0 % (-20.0 to -20.0); it wins 3 of 3 pairs."
    failed = summary_of(cli, "ab", "--arm", "a=true", "--arm", "b=false", "--rounds", 1, code=1)
    assert (failed["verdict"], failed["items"][0]["verdict"]) == ("fail", "failed")


def test_bench_lists_an_implementation_that_crashed(cli):
    text = """@kperf.benchmark()
def add():
    x = torch.ones(8)
    return {"mine": lambda: x + x, "crashes": lambda: 1 / 0, "reference": lambda: 2 * x}
"""
    document = summary_of(cli, "bench", benchmark(text), code=1)
    assert (document["verdict"], [item.get("verdict") for item in document["items"]]) == ("fail", ["failed", None])
    assert "crashes" in document["items"][0]["problem"]


def test_try(cli):
    script = write(Path("train.py").absolute(), HEAD + LOOP)
    document = summary_of(cli, "try", "--budget", 0, "--", sys.executable, script)
    assert (document["verdict"], document["next"]) == ("unknown", ["kperf experiment show train"])


_TEXTS = st.builds(lambda text, times: text * times, st.text(max_size=5), st.integers(0, 900))


@given(_TEXTS, st.lists(_TEXTS, max_size=30), st.lists(_TEXTS, max_size=9))
def test_a_summary_never_exceeds_its_size_and_counts_what_it_leaves_out(headline, labels, warnings):
    items = [{"label": label, "time_us": float("nan")} for label in labels]
    text = summary.as_json("check", summary.Summary("fail", headline, items, warnings, warnings))
    document = json.loads(text)
    assert len(text.encode()) <= 8000
    assert len(document["items"]) + document["omitted"] == len(items)
