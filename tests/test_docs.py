"""Runs what the docs show. In a `console` block, the lines below a command must match its whole output."""

import re
import shlex
from pathlib import Path

import click
import pytest

import kperf
from kperf.cli import main
from kperf.parsing import files
from kperf.roofline import ops
from kperf.roofline.floors import FLAGS
from scripts import cli_reference, remedy_reference
from tests.support import ROOT, Cli, write

PAGES = sorted([ROOT / "README.md", ROOT / "CHANGELOG.md", *ROOT.glob("docs/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", page.read_text(), re.M | re.S)


def expanded(word):
    return sorted(map(str, Path().glob(word))) if "/" in word and "*" in word else [word]


def normalised(text):
    """Ignores the widths of a table's columns."""
    lines = (re.sub(r"--+", "--", re.sub(r"  +", "  ", line.strip())) for line in text.strip().splitlines())
    return "".join(f"{line}\n" for line in lines)


def is_shown(output, shown):
    """`…` stands for whole paragraphs, or for rows and columns of a table. It cannot cut a sentence from a paragraph."""
    paragraphs = []
    for paragraph in re.split(r"(?<=\n)\n", normalised(shown)):
        if paragraph == "…\n":
            paragraphs.append(r"(?s:.+\n)")
            continue
        pattern = ""
        for line in paragraph.splitlines():
            if line == "…":
                pattern += r"(?:.*  .*\n)+"
            else:
                parts = line.split("…") if "  " in line else [line]
                pattern += ".*".join(map(re.escape, parts)) + r"\n"
        paragraphs.append(pattern)
    return bool(re.fullmatch(r"\n".join(paragraphs), normalised(output)))


def test_an_example_cannot_leave_out_a_sentence():
    output = "Title\n\nIt saves 3 ms. It is pointless.\nChange: this.\n\na  b  c\n1  2  3\n4  5  6\n"
    assert is_shown(output, "…\n\nIt saves 3 ms. It is pointless.\nChange: this.\n\n…")
    assert is_shown(output, "Title\n\n…\n\na  …  c\n…\n4    5    6")
    assert not is_shown(output, "…\n\nIt saves 3 ms. …\nChange: this.\n\n…")
    assert not is_shown(output, "…\n\n…\nChange: this.\n\n…")
    assert not is_shown(output, "Title")


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "console")], ids=lambda page: page.name)
def test_console_examples(page, tmp_path):
    for folder in ("data", "examples", "tests"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    for text in blocks(page, "toml"):
        write(tmp_path / text.split()[1], text)
    cli = Cli("kperf.db")
    for example in re.split(r"^\$ kperf ", "".join(blocks(page, "console")), flags=re.M)[1:]:
        command, _, shown = example.partition("\n")
        words = [argument for word in shlex.split(command, comments=True) for argument in expanded(word)]
        output = cli(*words, code=1 if command.endswith("exits 1") else 0).stdout
        assert not shown or is_shown(output, shown), f"$ kperf {command}\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_other_commands_parse_and_links_lead_somewhere(page):
    for line in re.findall(
        r"(?:^|run: )kperf (.*?)(?: &&.*)?$", "".join(blocks(page, "sh") + blocks(page, "yaml")), re.M
    ):
        command, words = main, shlex.split(line, comments=True)
        while isinstance(command, click.Group) and words:
            command = command.commands[words.pop(0)]
        command.make_context("kperf", words)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]


def test_python_examples(tmp_path):
    (tmp_path / "data").symlink_to(ROOT / "data")
    exec(blocks(ROOT / "docs/python.md", "python")[0], {})
    reader = {}
    exec(blocks(ROOT / "docs/architecture.md", "python")[0], reader)
    table = reader["CsvTable"].find(tmp_path, "routine,begin_ns,finish_ns\nk,5,9\n", reader["is_header"])
    assert reader["read"](table).launches.end.tolist() == [9]


def test_the_documented_queries_are_the_consoles_and_find_something(demo):
    queries = blocks(ROOT / "docs/sql.md", "sql")
    examples = files.read_toml(files.DATA / "queries.toml").values()
    assert set(queries) <= set(examples)
    assert all(demo.sql(query) for query in examples)


@pytest.mark.parametrize(("script", "page"), [(cli_reference, "cli.md"), (remedy_reference, "remedies.md")])
def test_the_generated_references_are_current(script, page):
    assert (ROOT / "docs" / page).read_text() == script.reference(), f"run: python {script.__file__} > docs/{page}"


def test_every_op_flag_method_and_view_column_is_documented(demo):
    def words(name):
        return set(re.findall(r"\w+", (ROOT / "docs" / name).read_text()))

    assert set(ops.bundled().ops) <= words("ops.md")
    assert set(FLAGS) <= words("method.md")
    assert {name for name in (*kperf.__all__, *vars(kperf.Database)) if not name.startswith("_")} <= words("python.md")
    for view in (
        "kernels",
        "measurement_kernels",
        "regimes",
        "steps",
        "waits",
        "findings",
        "runs",
        "implementations",
        "experiment_cells",
        "ceilings",
    ):
        assert set(demo.sql(f"SELECT * FROM {view} LIMIT 1")[0]) <= words("sql.md")
