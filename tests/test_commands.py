"""What holds for every command: its formats, an empty database, and users' text."""

import csv
import html
import io
import json
import re

import pytest

from kperf.cli import SECTIONS, main
from kperf.present.document import Table, as_text
from kperf.wording import micros
from tests.support import record, write

HOSTILE = ["<img src=x onerror=alert(1)>", "=1+1", "a|b `c` *d*", "\x1b[2Jx", "'; DROP TABLE run; --"]


def test_users_text_stays_text(either, tmp_path):
    either("ingest", write(tmp_path / "m.toml", "".join(record(label=name, regime=name, bytes=1) for name in HOSTILE)))
    assert [row["label"] for row in either.rows("table", "--regime", HOSTILE[-1])] == HOSTILE[-1:]
    assert "\x1b" not in either("table").stdout + either("top").stdout
    assert "'=1+1" in [row["label"] for row in csv.DictReader(io.StringIO(either("table", "--format", "csv").stdout))]
    for text in (either("table", "--format", "markdown").stdout, either("report", "--format", "markdown").stdout):
        assert "<img" not in text
        assert r"a\|b \`c\` \*d\*" in text


COMMANDS = [
    "table",
    "table --by label",
    "top",
    "steps",
    "steps --gaps",
    "runs",
    "verify",
    "plan",
    "hardware",
    "impls",
    "impls --summary",
    "experiment",
]
# The column that names a row, for the commands whose tables list every row.
ROW_NAMES = {"table": "label", "table --by label": "label", "runs": "run", "steps": "regime"}


def from_csv(text, like):
    """Reads a CSV field as the type of the JSON value `like`."""
    if like is None:
        return text or None
    if isinstance(like, str):
        return re.sub(r"^'(?=\s*[=+@-])", "", text)  # the apostrophe keeps a spreadsheet from running a formula
    return json.loads(text)


def markdown_tables(text):
    """Returns the words of each table's header and rows."""
    tables = []
    for block in text.split("\n\n"):
        if block.startswith("|"):
            header, _, *rows = block.splitlines()
            lines = [re.sub(r"(?<!\\)\|", " ", line) for line in (header, *rows)]
            lines = [re.sub(r"(?<!\\)\[(.*?)\]\(.*?\)", r"\1", line) for line in lines]
            tables.append(
                [html.unescape(re.sub(r"\\(.)", r"\1", line)).replace("\u200b", "").split() for line in lines]
            )
    return tables


def text_tables(text, lengths):
    """Returns the words of each table's header and rows, given the number of those lines in each table."""
    lines = text.splitlines()
    rules = [number for number, line in enumerate(lines) if re.fullmatch(r"-[- ]+", line)]
    return [
        [line.split() for line in (lines[rule - 1], *lines[rule + 1 : rule + length])]
        for rule, length in zip(rules, lengths, strict=True)
    ]


@pytest.mark.parametrize("command", [*COMMANDS, "explain 1", "history norm", "compare --base base-* --new slow-*"])
def test_every_format_prints_the_same_rows(demo, command):
    rows = demo.rows(*command.split())
    assert rows
    csv_rows = list(csv.DictReader(io.StringIO(demo(*command.split(), "--format", "csv").stdout)))
    assert [list(row) for row in csv_rows] == [list(row) for row in rows]
    for csv_row, row in zip(csv_rows, rows, strict=True):
        assert {name: from_csv(text, row[name]) for name, text in csv_row.items()} == row
    # The formats for people show rounded values and fewer columns, so they are compared with each other.
    tables = markdown_tables(demo(*command.split(), "--format", "markdown").stdout)
    assert tables == text_tables(demo(*command.split()).stdout, [len(table) for table in tables])
    assert tables
    shown = {word for table in tables for row in table for word in row}
    if command in ROW_NAMES:
        assert {word for row in rows for word in row[ROW_NAMES[command]].split()} <= shown
    if command == "table":
        words_by_id = {int(line[0]): line for table in tables for line in table[1:]}
        assert words_by_id.keys() == {row["id"] for row in rows}
        for row in rows:
            assert micros(row["time_us"]) in words_by_id[row["id"]]


@pytest.mark.parametrize("command", [command for command in COMMANDS if command != "hardware"])
def test_commands_on_a_missing_and_an_empty_database(cli, tmp_path, command):
    assert "run `kperf ingest FILE` first" in cli.refuses(*command.split())
    assert not (tmp_path / "test.db").exists()
    cli.refuses("ingest", "absent")
    assert cli.rows(*command.split()) == []
    cli(*command.split())


def test_a_table_wraps_its_names_to_fit_a_terminal_but_never_its_figures():
    label = "void at::native::vectorized_elementwise_kernel<4, [bold]add[/bold]>"
    table = Table(["id", "label", "time µs"], [True, False, True], [["1", label, "1,234.50"], ["2", "", "0.10"]], {})
    assert as_text([table], 44).splitlines() == [
        "id  label                            time µs",
        "--  ------------------------------  --------",
        " 1  void at::native::vectorized_el  1,234.50",
        "    ementwise_kernel<4,",
        "    [bold]add[/bold]>",
        " 2                                      0.10",
    ]
    assert "1,234.50" in as_text([table], 10)
    assert label in as_text([table]) and as_text([table], 200) == as_text([table])


def test_the_help_lists_each_command_once_under_what_it_is_for(cli):
    assert sorted(" ".join(SECTIONS.values()).split()) == sorted(main.commands)
    assert "Make a program faster:\n  try " in cli("--help").stdout
