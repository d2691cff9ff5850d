"""Alembic migrations: the only way that a schema comes to exist."""
