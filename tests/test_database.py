import json
import resource
import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine

from kperf.db import migrate, schema
from kperf.db.clone import clone
from kperf.db.store import Store
from kperf.errors import DatabaseError
from kperf.records import record_hash
from scripts import freeze_database
from tests.browser import fetch, serving
from tests.conftest import PASSWORD, new_postgres
from tests.support import DEMO, ROOT, Cli, h200, record, write

RELEASED = ROOT / "tests/fixtures/databases"
VIEWS = (
    "kernels",
    "measurement_kernels",
    "regimes",
    "steps",
    "waits",
    "runs",
    "plan_kernels",
    "implementations",
    "experiment_cells",
    "ceilings",
    "record_keys",
)


def contents(cli):
    """Every view, spelt the same for both engines."""

    def plain(value):
        return round(float(value), 6) if isinstance(value, int | float) else value and value.removesuffix(".000000")

    return {
        view: sorted(json.dumps([plain(value) for value in row.values()]) for row in cli.sql(f"SELECT * FROM {view}"))
        for view in VIEWS
    }


def finish(process):
    output, errors = process.communicate(timeout=300)
    return process.returncode, output + errors


def test_a_new_sqlite_database_has_what_the_migrations_make():
    def statements(text):
        """Alembic lists the constraints of a table that it has copied in any order."""
        return sorted(sorted(line.rstrip(",") for line in each.splitlines()) for each in text.split(";\n"))

    dump = migrate.SCRIPTS / f"{migrate.revisions()[-1]}.sql"
    assert statements(dump.read_text()) == statements(freeze_database.schema_dump())


def test_the_models_and_the_migrations_agree(either):
    with Store(either.db).writing() as connection:
        assert (
            compare_metadata(MigrationContext.configure(connection, opts={"compare_type": True}), schema.metadata) == []
        )
        reflected = type(schema.metadata)()
        reflected.reflect(connection)
    for name, table in schema.metadata.tables.items():  # Alembic does not compare checks
        ours, theirs = (
            {c.name for c in each.constraints if str(c.name).startswith("ck_")}
            for each in (table, reflected.tables[name])
        )
        assert ours == theirs


@pytest.mark.parametrize(
    "change",
    [
        "UPDATE measurement SET time_us = 0",
        "UPDATE measurement SET run_id = 99",
        "UPDATE measurement_floor SET bound = 'x'",
    ],
)
def test_constraints_are_real(either, change):
    either("ingest", h200("fused.sqlite"))
    with pytest.raises(DatabaseError, match="constraint"), Store(either.db).writing() as connection:
        connection.exec_driver_sql(change)


@pytest.mark.parametrize("revision", migrate.revisions())
def test_a_database_of_every_released_schema_opens_whole(tmp_path, revision):
    cli = Cli(shutil.copyfile(RELEASED / f"{revision}.db", tmp_path / "old.db"))
    for view, rows in json.loads((RELEASED / f"{revision}.json").read_text()).items():
        assert cli.sql(f"SELECT {', '.join(rows[0])} FROM {view} ORDER BY 1, 2, 3") == rows
    cli("verify")
    cli("ingest", h200("legacy.sqlite"))


def test_migrating_compresses_long_texts_shrinks_the_file_and_finds_the_series(either, tmp_path):
    old = shutil.copyfile(RELEASED / "kperf_0003.db", tmp_path / "old.db")
    text = "<testcase>" + "é" * 200_000 + "</testcase>\n"
    with closing(sqlite3.connect(old)) as db, db:
        [(run_id,)] = db.execute("UPDATE run SET figures_sha256 = NULL WHERE name = 'table' RETURNING id")
        change = "UPDATE measurement SET raw_text = ?, record_hash = ? WHERE run_id = ? RETURNING id"
        ids = sorted(row[0] for row in db.execute(change, (text, record_hash(text), run_id)))
        db.execute("UPDATE measurement SET raw_text = raw_text || 'edited' WHERE id = ?", ids[-1:])
    with create_engine(f"sqlite:///{old}").connect() as source, Store(either.db).filling("kperf_0003") as target:
        clone(source, target)

    assert "warning" not in either("runs").stderr
    assert either.sql("SELECT run, series FROM runs WHERE series IS NOT NULL") == [{"run": "table", "series": "table"}]
    assert either.value("SELECT id FROM measurement WHERE length(raw_text) > 1000") == ids[-1]
    assert either.rows("explain", ids[0])[0]["raw_text"] == text
    assert [row["bad_records"] for row in either.rows("verify", "table", code=1)] == [1]
    if not either.db.startswith("postgresql"):
        assert Path(either.db).stat().st_size < old.stat().st_size / 3


def test_an_older_database_is_backed_up_then_migrated(either, tmp_path, monkeypatch):
    either("ingest", h200("fused.sqlite"))
    before, last, scripts = contents(either), migrate.revisions()[-1], migrate.SCRIPTS
    later = shutil.copytree(scripts, tmp_path / "migrations")
    header = f"from alembic import op\nrevision = 'kperf_9999'\ndown_revision = '{last}'\ndef upgrade():\n    op.execute('CREATE TABLE later (x INTEGER)')\n"
    monkeypatch.setattr(migrate, "SCRIPTS", later)
    write(later / "versions/r9999_later.py", header + "    op.execute('nonsense')\n")
    assert "Nothing was changed" in either.refuses("runs")
    for backup in tmp_path.rglob("*.bak"):
        backup.unlink()
    write(later / "versions/r9999_later.py", header)
    assert "The backup is" in either("runs").stderr
    assert (contents(either), either.sql("SELECT * FROM later")) == (before, [])
    monkeypatch.setattr(migrate, "SCRIPTS", scripts)
    [backup] = tmp_path.rglob("*.bak")
    if either.db.startswith("postgresql"):
        assert (backup.parent, backup.stat().st_mode & 0o077) == (tmp_path / "state/kperf", 0)
    assert contents(Cli(backup)) == before
    assert "made by a newer kperf" in either.refuses("ingest", h200("legacy.sqlite"))


@pytest.mark.parametrize("command", [("ingest", DEMO / "legacy.sqlite"), ("table",), ("serve", "--port", "0")])
@pytest.mark.parametrize("kind", ["export", "text", "newer"])
def test_other_files_given_as_the_database_are_refused_and_untouched(tmp_path, command, kind):
    path = write(
        tmp_path / "in/x.db", {"export": h200("fused.sqlite").read_bytes(), "text": b"notes\n" * 99, "newer": b""}[kind]
    )
    if kind == "newer":
        Store(path).prepare()
        with closing(sqlite3.connect(path)) as db, db:
            db.execute("UPDATE alembic_version SET version_num = 'kperf_9999'")
    before = path.read_bytes()
    assert ("newer kperf" if kind == "newer" else "not a kperf database") in Cli(path).refuses(*command)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_copy_moves_everything_between_the_engines(demo, postgres_server, tmp_path):
    there, back = Cli(new_postgres(postgres_server)), Cli(tmp_path / "back.db")
    assert PASSWORD not in demo("copy", there.db).output
    back("copy", there.db, back.db)
    assert contents(back) == contents(there) == contents(demo)
    assert {row["file"] for row in back.rows("verify")} == {"same"}
    assert "already holds data" in demo.refuses("copy", back.db)
    highest = demo.value("SELECT max(id) FROM kernels")
    there("rm", "legacy")
    again = Cli(tmp_path / "again.db")
    there("copy", again.db)
    for each in (there, again):
        assert each.load(h200("train.sqlite"))[-66]["id"] > highest


def test_a_copy_of_a_file_has_its_rows_and_its_mode_and_nothing_of_a_removed_run(cli, tmp_path):
    cli("ingest", h200("legacy.sqlite"), write(Path("m.toml"), record(kernel="unreleased_kernel")))
    cli("rm", "m")
    Path(cli.db).chmod(0o600)
    copy = Cli(tmp_path / "backups/100%.db")
    assert "No such file or directory. Nothing was changed" in cli.refuses("copy", copy.db)
    Path("backups").mkdir()
    assert "Copied 1 run " in cli("copy", copy.db).stdout
    assert contents(copy) == contents(cli)
    assert b"unreleased_kernel" not in Path(copy.db).read_bytes()
    assert [(path.name, path.stat().st_mode & 0o777) for path in Path("backups").iterdir()] == [("100%.db", 0o600)]


def test_no_password_is_printed(postgres_server):
    url = new_postgres(postgres_server)
    assert PASSWORD not in Cli(url)("ingest", h200("fused.sqlite")).output
    by_query = url.replace(f":{PASSWORD}", "") + f"?password={PASSWORD}"
    for bad in (
        url + "x",
        by_query.replace("/test", "/absent"),
        url.replace(PASSWORD, f"x@{PASSWORD}"),
        url.replace(PASSWORD, PASSWORD * 2),
        url.replace("postgresql", "mysql"),
        f"host=x password={PASSWORD}",
    ):
        assert PASSWORD not in Cli(bad).refuses("runs")
    assert PASSWORD not in Cli(url).refuses("runs", url)
    with serving(Cli(url)) as (address, server):
        assert PASSWORD not in server.banner + fetch(f"{address}/_dash-layout")


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM run",
        "DROP VIEW kernels",
        "SELECT 1; DELETE FROM run",
        "SELECT 1; COMMIT; DELETE FROM run",
        "WITH gone AS (DELETE FROM run RETURNING id) SELECT * FROM gone",
        "SELECT * INTO copied FROM run",
        "CREATE TEMP TABLE t AS SELECT 1",
        "PRAGMA query_only = OFF",
        "ATTACH '{file}' AS other",
        "VACUUM INTO '{file}'",
        "SELECT load_extension('{file}')",
        "SELECT readfile('{own}')",
        "COPY run TO '{file}'",
        "SELECT pg_read_file('PG_VERSION')",
        "SELECT \"pg_read_file\"('PG_VERSION')",
        "SELECT U&\"pg\\005fread_file\"('PG_VERSION')",
        "SELECT ('PG_VERSION'::text).pg_read_file",
        "SELECT query_to_xml('select pg_re' || 'ad_file(''PG_VERSION'')', true, true, '')",
        "SELECT lo_import('PG_VERSION')",
        "SELECT * FROM pg_hba_file_rules",
        "SELECT setval('run_id_seq', 1)",
        "",
    ],
)
def test_sql_cannot_write_attach_or_read_files(demo, tmp_path, query):
    runs = demo.value("SELECT count(*) FROM run")
    assert demo.refuses("sql", query.format(file=tmp_path / "made", own=Path(__file__))).startswith("error: ")
    assert (demo.value("SELECT count(*) FROM run"), list(tmp_path.iterdir())) == (runs, [])


def test_sql_takes_ordinary_queries_and_stops_a_runaway(demo):
    assert demo.sql("-- note\nWITH n AS (SELECT 1 AS a) SELECT a, 'x:y %s ?' AS a FROM n;") == [
        {"a": 1, "a:2": "x:y %s ?"}
    ]
    endless = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
    assert "past the limit of 0.2 s" in demo.refuses("sql", endless, "--timeout", "0.2")
    assert "nonsense" in demo.refuses("sql", "SELECT nonsense FROM kernels")


def many_records(tmp_path):
    return write(
        tmp_path / "many.toml", "".join(record(kernel=f"k{n}", bytes=n, notes="x" * 200) for n in range(12_000))
    )


def is_writing(cli):
    if "://" not in cli.db:
        return Path(f"{cli.db}-journal").exists()
    with psycopg.connect(cli.db) as connection:
        return connection.execute(
            "SELECT count(*) FROM pg_stat_activity WHERE backend_xid IS NOT NULL AND datname = current_database()"
        ).fetchone()[0]


@pytest.mark.parametrize("delay", [0, 0.4])
def test_a_killed_ingest_changes_nothing_and_can_be_run_again(either, tmp_path, delay):
    either("ingest", h200("fused.sqlite"))
    before, path = contents(either), many_records(tmp_path)
    process = either.process("ingest", path)
    while not is_writing(either):
        assert process.poll() is None
        time.sleep(0.005)
    time.sleep(delay)
    committed = not is_writing(either)
    process.kill()
    finish(process)
    assert contents(either) == before or (
        delay and (committed or either.value("SELECT count(*) FROM kernels") == 12_020)
    )
    assert len(either.load(path)) == 12_020
    either("verify")


def test_an_ingest_killed_while_it_creates_the_database_can_be_run_again(cli):
    process = cli.process("ingest", h200("fused.sqlite"))
    while not is_writing(cli) and process.poll() is None:
        time.sleep(0.001)
    process.kill()
    finish(process)
    assert len(cli.load(h200("fused.sqlite"))) == 20


def test_a_full_disk_changes_nothing(cli, tmp_path):
    cli("ingest", h200("fused.sqlite"))
    before, path, room = contents(cli), many_records(tmp_path), Path(cli.db).stat().st_size + 200_000
    code, output = finish(
        cli.process("ingest", path, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    )
    assert (code, "free some disk space" in output, "Traceback" in output) == (2, True, False)
    assert contents(cli) == before
    assert len(cli.load(path)) == 12_020


def test_eight_ingests_at_once_beside_a_reading_dashboard(either):
    names = ["fused", "legacy", "overlap", "train", "fused", "fused", "legacy", "two-process"]
    with serving(either) as (address, _):
        processes = [either.process("ingest", h200(f"{name}.sqlite")) for name in names]
        deadline = time.monotonic() + 240
        while any(process.poll() is None for process in processes) and time.monotonic() < deadline:
            page = fetch(f"{address}/download/kernels.csv")
            assert page.startswith(("plan,", "there is no database", "\n")), page
            time.sleep(0.1)
        results = [finish(process) for process in processes]
    assert [code for code, _ in results] == [0] * 8, results
    assert sorted(run["run"] for run in either.rows("runs")) == sorted(set(names))
    assert either.value("SELECT count(*) FROM kernels") == 20 + 20 + 16 + 66 + 82
