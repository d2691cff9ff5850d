"""Which schema a database has, and the way from there to today's."""

from pathlib import Path

from sqlalchemy import Connection, inspect, text

from kperf.errors import DatabaseError

SCRIPTS = Path(__file__).parents[1] / "migrations"


def revisions() -> list[str]:
    """Oldest first. Read from the file names, since loading Alembic would slow every command."""
    return sorted(f"kperf_{path.name[1:5]}" for path in (SCRIPTS / "versions").glob("r[0-9][0-9][0-9][0-9]_*.py"))


def revision_of(connection: Connection, name: str) -> str | None:
    """None for an empty database. One that is not kperf's, or is from a newer kperf, is refused."""
    tables = set(inspect(connection).get_table_names())
    if not tables:
        return None
    found = connection.scalar(text("SELECT version_num FROM alembic_version")) if "alembic_version" in tables else None
    if found in revisions():
        return str(found)
    if found and (str(found).startswith("kperf_") or {"run", "measurement"} <= tables):
        raise DatabaseError(f"{name} was made by a newer kperf (schema {found}); upgrade kperf to use it")
    hint = (
        "it is an nsys export: pass it to `kperf ingest`" if "StringIds" in tables else "give --db a new or empty one"
    )
    raise DatabaseError(f"{name} is not a kperf database, and was left untouched; {hint}")


def create(connection: Connection, revision: str = "head") -> None:
    """Fills an empty database. A dump of what the migrations make spares SQLite a third of a second of Alembic."""
    dump = SCRIPTS / f"{revisions()[-1] if revision == 'head' else revision}.sql"
    if connection.dialect.name == "sqlite" and dump.exists():
        for statement in dump.read_text(encoding="utf-8").split(";\n"):
            connection.exec_driver_sql(statement)
    else:
        upgrade(connection, revision)


def upgrade(connection: Connection, revision: str = "head") -> None:
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(SCRIPTS).replace("%", "%%"))
    command.upgrade(config, revision)
