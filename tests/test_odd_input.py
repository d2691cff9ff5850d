"""Input that is easily misread: each is read right, or named."""

from pathlib import Path

import psycopg
import pytest
from click.testing import CliRunner

from kperf import limits
from kperf.cli import main
from tests.support import Cli, Export, PyTorch, record, write

BUDGET = 'label = "k"\nmax_time_us = {}\n'
SITE = 'label = "a"\nlaunches = ["k"]\n'


@pytest.mark.parametrize(
    ("option", "text", "message"),
    [
        (
            "--budgets",
            f"[[budget]]\n{BUDGET.format(200)}[[budgets]]\n",
            "4: unknown table 'budgets' (did you mean 'budget'?)",
        ),
        (
            "--budgets",
            f"[[budget]]\n{BUDGET.format(200)}min_sol = 3\n",
            "4: unknown key 'min_sol' (did you mean 'min_sol_pct'?)",
        ),
        (
            "--budgets",
            f"[[budget]]\n{BUDGET.format(1)}[[budget]]\n{BUDGET.format('true')}",
            "6: max_time_us must be a positive",
        ),
        ("--budgets", f"[budget]\n{BUDGET.format(1)}", "1: budget must be a list; for tables, write [[budget]]"),
        ("--sites", f"[[site]]\n{SITE}[[sites]]\n{SITE}", "4: unknown table 'sites' (did you mean 'site'?)"),
        ("--sites", f"[[site]]\n{SITE}[[Site]]\n{SITE}regim = 'x'", "7: unknown key 'regim' (did you mean 'regime'?)"),
        ("--ops", "[op.a]\nbytes = 1\n[ops.b]\nbytes = 1", "3: unknown table 'ops' (did you mean 'op'?)"),
        (
            "hardware",
            "[hardware.a]\nbandwidth_gbs = 1\n[hardwar.b]",
            "3: unknown table 'hardwar' (did you mean 'hardware'?)",
        ),
        (
            "hardware",
            "[hardware.a]\nlike = 'h200'\n[hardware.a.measured]\nbandwith_gbs = 1",
            "4: unknown key 'bandwith_gbs'",
        ),
    ],
)
def test_an_unknown_table_or_key_is_an_error_with_its_line(cli, option, text, message):
    cli("ingest", source := write(Path("m.toml"), record()), "--commit", "c")
    command = {"--budgets": ["check", option], "hardware": ["hardware", "add"]}.get(option, ["ingest", source, option])
    assert f"f.toml:{message}" in cli.refuses(*command, write(Path("f.toml"), text))


def test_tables_in_another_letter_case_add_to_the_others(cli):
    cli("ingest", write(Path("m.toml"), record()), "--commit", "c")
    budgets = write(
        Path("b.toml"), f"[[budget]]\n{BUDGET.format(50)}[[Budget]]\n{BUDGET.format(200).upper().replace('K', 'k')}"
    )
    assert [row["verdict"] for row in cli.rows("check", "--budgets", budgets, code=1)] == ["broken", "kept"]
    cli("hardware", "add", write(Path("h.toml"), "[hardware.a]\nbandwidth_gbs = 1\n[Hardware.b]\nBandwidth_GBs = 2"))
    assert {"a", "b"} <= {row["hardware"] for row in cli.rows("hardware")}


@pytest.mark.parametrize(
    ("text", "times", "warning"),
    [
        ("kernel,time_us\n# a note\n#1 gemm,5\nnorm,7\n", [5, 7], "line 3: it begins with #, and is read as a row"),
        ("kernel,time_us\n# gemm,5\nnorm,7\n", [7], "line 2: it begins with # and a space"),
        ("time_us,kernel\n#DIV/0!,gemm\n7,norm\n", [7], "line 2: time_us is #DIV/0!"),
        ("kernel,time_us\ngemm,5\nTotal,5\n", [5], "line 3: it is taken for a row of totals"),
    ],
)
def test_ambiguous_rows_give_a_warning(cli, text, times, warning):
    assert warning in cli("ingest", write(Path("t.csv"), text)).stderr
    assert [row["time_us"] for row in cli.sql("SELECT time_us FROM kernels ORDER BY id")] == times


def test_a_last_number_with_no_line_end_is_stored_only_if_it_is_complete(cli):
    table = "kernel,time_us\ngemm,5.25\nadd,1.50\nnorm,12.75"
    assert "t.csv:4: the file ends in '12.7' with no line end" in cli.refuses(
        "ingest", write(Path("t.csv"), table[:-1])
    )
    assert [row["time_us"] for row in cli.load(write(Path("t.csv"), table))] == [5.25, 1.5, 12.75]


def test_a_plans_line_with_a_space_is_named(cli):
    assert "line 1: 'my kernel'" in cli("plan", "add", "p", write(Path("p.txt"), "my kernel\ngemm\n")).stderr


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_every_reader_takes_utf_16(cli, encoding):
    def saved(name, text):
        return write(Path(name), f"\ufeff{text}".encode(encoding))

    trace = PyTorch().kernel("µ", 5, 105, 1).save("plain").read_text()
    files = [saved("a.toml", record(kernel="µ")), saved("b.csv", "kernel,time_us\nµ,100\n"), saved("c.json", trace)]
    rows = cli.load(*files, "--sites", saved("s.toml", f"[[site]]\n{SITE}"))
    assert [(row["label"], row["time_us"]) for row in rows] == [("µ", 100)] * 3
    assert "1 kernels" in cli("plan", "add", "p", saved("p.txt", "µ\n")).stdout


def test_a_database_in_sql_ascii_gets_a_message(postgres_server):
    with psycopg.connect(f"{postgres_server}/postgres", autocommit=True) as connection:
        connection.execute("CREATE DATABASE plain ENCODING 'SQL_ASCII' TEMPLATE template0")
    assert "needs UTF8" in Cli(f"{postgres_server}/plain").refuses("ingest", write(Path("m.toml"), record()))


@pytest.mark.parametrize(
    ("error", "code", "message"),
    [(MemoryError, 2, "ran out of memory"), (KeyError, 2, "a fault of its own"), (KeyboardInterrupt, 130, "")],
)
def test_no_crash_exits_as_a_regression(cli, monkeypatch, error, code, message):
    def fail(*arguments):
        raise error

    cli("ingest", write(Path("m.toml"), record()))
    monkeypatch.delenv("KPERF_DEBUG")
    monkeypatch.setattr("kperf.db.readonly._sqlite", fail)
    result = CliRunner().invoke(main, ["--db", cli.db, "sql", "SELECT 1"])
    assert (result.exit_code, message in result.stderr, "Traceback" in result.stderr) == (code, True, False)


@pytest.mark.parametrize(
    ("name", "text"),
    [("t.csv", "kernel,time_us\n" + "gemm,x\n" * 4), ("m.toml", "[[m]]\n=\n" * 4), ("j.xml", "<testcase " * 4)],
)
def test_too_many_rows_are_refused_before_they_are_parsed(cli, monkeypatch, name, text):
    monkeypatch.setattr(limits, "MEASUREMENTS", 3)
    assert "more measurements than the limit of 3" in cli.refuses("ingest", write(Path(name), text))


def test_an_oversized_trace_is_refused_before_it_is_hashed(cli, monkeypatch):
    monkeypatch.setattr("kperf.parsing.files.sha256", pytest.fail)
    with write(Path("huge.json"), '{"traceEvents": [').open("ab") as file:
        file.truncate(limits.TRACE_JSON_BYTES + 1)
    assert "larger than the limit" in cli.refuses("ingest", "huge.json")
    Path("huge.json").unlink()


@pytest.mark.parametrize(("depth", "is_refused"), [(limits.RANGE_DEPTH, False), (5000, True)])
def test_nested_ranges_are_limited(cli, depth, is_refused):
    export = Export().kernel("k", 6000, 6001, 5999)
    for level in range(depth):
        export.range("r", level, 12000 - level)
    stderr = cli("ingest", export.save(Path("t.sqlite")), code=2 if is_refused else 0).stderr
    assert ("nest deeper" in stderr) == is_refused
