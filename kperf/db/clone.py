"""Copies all rows between two databases with the same schema revision, even across SQLite and PostgreSQL."""

from sqlalchemy import Connection, DateTime, MetaData, Table, select, text

from kperf.db.rows import insert_tuples

_BATCH_ROWS = 5000


def clone(source: Connection, target: Connection) -> None:
    """Copies every table. They are reflected, so that an older database can be backed up before it is migrated."""
    source_schema = MetaData()
    target_schema = MetaData()
    target_schema.reflect(target)
    source_schema.reflect(source, only=list(target_schema.tables))
    for table in target_schema.sorted_tables:
        if table.name == "alembic_version":
            continue
        rows = source.execute(select(source_schema.tables[table.name]), execution_options={"yield_per": _BATCH_ROWS})
        if any(isinstance(column.type, DateTime) for column in table.c):  # SQLAlchemy must choose their spelling
            for batch in rows.mappings().partitions():
                target.execute(table.insert(), [dict(row) for row in batch])
        else:
            insert_tuples(target, table, list(rows.keys()), rows)
        if "id" in table.c and (last := _last_id(source, table)):
            _set_last_id(target, table, last)


def _last_id(connection: Connection, table: Table) -> int | None:
    """Returns the highest id ever assigned, which may belong to a deleted row."""
    if connection.dialect.name == "sqlite":
        query = "SELECT seq FROM sqlite_sequence WHERE name = :name"
    else:
        query = "SELECT pg_sequence_last_value(CAST(pg_get_serial_sequence(:name, 'id') AS regclass))"
    return connection.scalar(text(query), {"name": table.name})  # type: ignore[no-any-return]


def _set_last_id(connection: Connection, table: Table, last: int) -> None:
    queries = ["SELECT setval(pg_get_serial_sequence(:name, 'id'), :last)"]
    if connection.dialect.name == "sqlite":
        queries = [
            "DELETE FROM sqlite_sequence WHERE name = :name",
            "INSERT INTO sqlite_sequence VALUES (:name, :last)",
        ]
    for query in queries:
        connection.execute(text(query), {"name": table.name, "last": last})
