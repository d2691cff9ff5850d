"""Writes today's schema as SQL, and a populated database with its views' rows, as the fixture for later migrations."""

import json
import shutil
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from sqlalchemy import create_engine

from kperf.db import migrate
from tests.nights import write_night

ROOT = Path(__file__).resolve().parents[1]
TARGET = ROOT / "tests/fixtures/databases" / f"{migrate.revisions()[-1]}.db"
RECORD = '[[m]]\nkernel = "k"\nhardware = "mine"\nbytes = 1000\nenergy_j = 0.5\ntime_us = {}\n'
VIEWS = (
    *("kernels", "measurement_kernels", "regimes", "steps", "waits", "runs", "plan_kernels", "implementations"),
    *("experiment_cells", "ceilings", "record_keys", "findings", "jobs", "ranks", "collectives"),
    *("run_environment", "test_problems"),
)


def schema_dump():
    """What the migrations make of an empty SQLite database."""
    with create_engine("sqlite://").connect() as connection:
        migrate.upgrade(connection)
        found = connection.exec_driver_sql(
            """SELECT sql FROM sqlite_master WHERE name NOT LIKE 'sqlite_%'
            ORDER BY type = 'view', type = 'index', rowid"""
        )
        statements = [*found.scalars(), f"INSERT INTO alembic_version VALUES ('{TARGET.stem}')"]
    text = "-- Written by scripts/freeze_database.py from the migrations.\n" + ";\n".join(statements) + ";"
    return "".join(f"{line.rstrip()}\n" for line in text.splitlines())


def populate(folder):
    def kperf(line):
        subprocess.run([sys.executable, "-m", "kperf", *line.split(), "--db", "kperf.db"], cwd=folder, check=True)

    for name in ("graph-prebuilt.sqlite", "decoder.sites.toml", "per-block-counts.json"):
        shutil.copy(ROOT / "data/demo" / name, folder)
    table = (ROOT / "data/demo/h200-reductions.csv").read_text().splitlines(keepends=True)
    (folder / "table.csv").write_text("".join(table[:9]))
    (folder / "gpu.toml").write_text("[hardware.mine]\nbandwidth_gbs = 100\n")
    kperf("hardware add gpu.toml")
    kperf("ingest graph-prebuilt.sqlite --sites decoder.sites.toml --commit abc --tag one --tag two")
    kperf("ingest table.csv per-block-counts.json --hardware h200")
    for time_us in (2, 1):
        (folder / "records.toml").write_text(RECORD.format(time_us))
        kperf("ingest records.toml")
    shutil.copytree(ROOT / "data/demo/late-loader", folder / "job")
    kperf("ingest job")
    write_night(folder / "night", "2026-08-22", crashed=["large"])
    kperf("ingest night")
    kperf("plan add engine --from-run graph-prebuilt --hardware h200")


def main():
    if TARGET.exists():
        sys.exit(f"{TARGET.name} exists, and a released fixture never changes")
    for older in migrate.SCRIPTS.glob("*.sql"):
        older.unlink()
    (migrate.SCRIPTS / f"{TARGET.stem}.sql").write_text(schema_dump())
    with tempfile.TemporaryDirectory() as name:
        populate(Path(name))
        shutil.copy(Path(name) / "kperf.db", TARGET)
    with closing(sqlite3.connect(TARGET)) as db:
        db.row_factory = sqlite3.Row
        views = {view: [dict(row) for row in db.execute(f"SELECT * FROM {view} ORDER BY 1, 2, 3")] for view in VIEWS}
    TARGET.with_suffix(".json").write_text(json.dumps(views) + "\n")


if __name__ == "__main__":
    main()
