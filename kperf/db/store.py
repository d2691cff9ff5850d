"""A database, named by a path or a URL, and its transactions."""

import os
import re
import shutil
import sqlite3
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from urllib.parse import quote

import platformdirs
from sqlalchemy import URL, Connection, Engine, NullPool, create_engine, make_url, text
from sqlalchemy.exc import ArgumentError, DBAPIError

from kperf.db import migrate, profiles
from kperf.db.clone import clone
from kperf.errors import DatabaseError, NoDatabase, ReadOnly
from kperf.redaction import redact
from kperf.roofline.hardware import Profile

__all__ = ["Connection", "Store"]

_LOCK_WAIT_S = 600  # writers queue; none should see a lock error
_CACHE = "PRAGMA cache_size = -65536"  # KiB; with the default of 2 MiB, a large ingest writes its indexes many times
_MAY_NOT_WRITE = re.compile("read-?only|permission denied|must be owner|unable to open")
_ADVISORY_LOCK = 0x6B70657266


class Store:
    def __init__(self, target: str | Path | None = None, notify: Callable[[str], None] = lambda message: None) -> None:
        """Connects only when used. `notify` hears of a migration."""
        self._url = _parse(str(target or os.environ.get("KPERF_DB") or "kperf.db"))
        self.path = Path(self._url.database or "").expanduser().absolute() if self.is_sqlite else None
        where = self._url.database if self.is_sqlite else self._url.set(query={}).render_as_string()
        self.name = str(where).replace("+psycopg", "")
        self.may_write = True
        self._notify = notify
        self._stand_in: Store | None = None
        self._engine = self._create_engine()

    @property
    def is_sqlite(self) -> bool:
        return self._url.drivername == "sqlite"

    def _create_engine(self) -> Engine:
        if self.is_sqlite:
            return create_engine("sqlite://", creator=self._connect_sqlite, poolclass=NullPool)
        try:
            settings = {"connect_timeout": 15, "client_encoding": "utf8"}
            return create_engine(self._url, poolclass=NullPool, connect_args=settings)
        except ImportError as error:
            raise DatabaseError("PostgreSQL needs a driver: pip install 'psycopg[binary]'") from error
        except (ArgumentError, ValueError) as error:
            raise DatabaseError(f"{self.name} has options that are not valid") from error

    def _connect_sqlite(self) -> sqlite3.Connection:
        return sqlite3.connect(_uri(self.path or Path()), uri=True, timeout=_LOCK_WAIT_S, isolation_level=None)

    @contextmanager
    def _transaction(self, write: bool) -> Iterator[Connection]:
        if write and not self.may_write:
            raise ReadOnly(f"{self.name} is open for reading only")
        if self.is_sqlite:
            opening = (
                ["PRAGMA foreign_keys = ON", _CACHE, "BEGIN IMMEDIATE"]
                if write
                else ["PRAGMA query_only = ON", "BEGIN"]
            )
        elif write:
            opening = [f"SELECT pg_advisory_xact_lock({_ADVISORY_LOCK})"]
        else:
            opening = ["SET TRANSACTION ISOLATION LEVEL REPEATABLE READ, READ ONLY", "SET LOCAL jit = off"]
        try:
            with self._engine.connect() as connection:
                self._check_encoding(connection)
                for statement in opening:
                    connection.execute(text(statement))
                yield connection
                if write:
                    connection.commit()
        except (DBAPIError, sqlite3.Error) as error:
            problem = self._describe(getattr(error, "orig", error), write)
            raise (ReadOnly if write and _MAY_NOT_WRITE.search(problem) else DatabaseError)(problem) from None

    def _check_encoding(self, connection: Connection) -> None:
        driver: Any = connection.connection.driver_connection
        if not self.is_sqlite and driver.info.parameter_status("server_encoding") == "SQL_ASCII":
            remedy = "make one with `createdb --encoding UTF8 --template template0`"
            raise DatabaseError(f"{self.name} has the encoding SQL_ASCII, and kperf needs UTF8; {remedy}")

    def _describe(self, error: BaseException, write: bool) -> str:
        cause = " ".join(str(error).split())
        for secret in filter(None, (self._url.password, self._url.query.get("password"))):
            cause = cause.replace(str(secret), "***")
        if "not a database" in cause:
            return f"{self.name} is not a kperf database, and was left untouched; give --db a new or empty one"
        if "unable to open" in cause:
            cause += "; check that its folder exists and can be written"
        elif "disk" in cause and "malformed" not in cause:
            cause += "; free some disk space and run the command again"
        return redact(f"{self.name}: {cause}" + (". Nothing was changed" if write else ""))

    @contextmanager
    def reading(self) -> Iterator[Connection]:
        """One consistent, read-only view of the database."""
        absent = NoDatabase(f"there is no database at {self.name}; run `kperf ingest FILE` first, or pass --db")
        if self.path and not self.path.exists():
            raise absent
        with self._transaction(write=False) as connection:
            revision = migrate.revision_of(connection, self.name)
            if revision == migrate.revisions()[-1]:
                yield connection
                return
        if revision is None:
            raise absent
        try:
            if not self._stand_in:
                self.prepare()
        except ReadOnly:
            self._stand_in = self._migrated_copy(revision)
        with (self._stand_in or self)._transaction(write=False) as connection:
            yield connection

    def profiles(self) -> list[Profile]:
        """Its hardware profiles, which are read without migrating or otherwise changing it."""
        if self.path and not self.path.exists():
            return []
        with self._transaction(write=False) as connection:
            return profiles.stored(connection) if migrate.revision_of(connection, self.name) else []

    @contextmanager
    def writing(self) -> Iterator[Connection]:
        """All or nothing, one writer at a time."""
        self.prepare()
        with self._transaction(write=True) as connection:
            yield connection

    def prepare(self) -> None:
        """Creates the database, or backs up and migrates an older one."""
        with self._transaction(write=False) as connection:
            if migrate.revision_of(connection, self.name) == migrate.revisions()[-1]:
                return None
        with self._transaction(write=True) as connection:
            revision = migrate.revision_of(connection, self.name)  # another process may have been first
            if revision == migrate.revisions()[-1]:
                return None
            if revision is None:
                return migrate.create(connection)
            connection.execute(text("UPDATE alembic_version SET version_num = version_num"))  # may it be written?
            try:
                backup = self._backup_path(revision)
                unfinished = backup.with_name(f".{backup.name.partition(f'.{revision}.')[0]}.unfinished")
                try:
                    self._copy(connection, revision, unfinished)
                    migrate.upgrade(connection)
                    unfinished.replace(backup)
                finally:
                    unfinished.unlink(missing_ok=True)
            except OSError as error:
                raise DatabaseError(f"cannot back up {self.name} before migrating it: {error}") from error
        self._notify(f"Migrated {self.name} to this kperf's schema. The backup is {backup}.")
        return self._shrink()

    def _shrink(self) -> None:
        """Returns the space that a migration freed to the file system. That cannot be done inside a transaction."""
        try:
            with self._engine.connect().execution_options(isolation_level="AUTOCOMMIT") as connection:
                connection.execute(text("VACUUM" if self.is_sqlite else "VACUUM FULL measurement"))
        except DBAPIError as error:
            self._notify(f"warning: could not shrink {self._describe(error.orig or error, write=False)}")

    def _backup_path(self, revision: str) -> Path:
        """A team's data must not land in whatever folder the command runs in."""
        stem = self.path
        if not stem:
            folder = platformdirs.user_state_path("kperf")
            folder.mkdir(0o700, parents=True, exist_ok=True)
            stem = folder / re.sub(r"\W", "_", self._url.database or "kperf")
        return Path(f"{stem}.{revision}.{datetime.now(UTC):%Y%m%dT%H%M%S.%f}.bak")

    def _copy(self, connection: Connection, revision: str, target: Path) -> None:
        """Into an SQLite file of the same schema, which no more people can read than can read this database."""
        if self.path:
            return self._copy_file(self.path, target)
        _new_file(target, 0o600)
        with Store(target).filling(revision) as filled:
            return clone(connection, filled)

    def _copy_file(self, source: Path, target: Path) -> None:
        """Unlike SQLite's backup, this leaves out the free pages, which may hold what a removed run had."""
        _new_file(target, 0o600 | source.stat().st_mode & 0o066)
        with closing(self._connect_sqlite()) as connection:
            connection.execute("VACUUM INTO ?", [_uri(target)])

    @contextmanager
    def copying_file(self, target: Path) -> Iterator[Connection]:
        """Copies an SQLite database in one go, and yields a writer of the copy. It gets its name once it is whole."""
        with self.reading():
            source = self._stand_in or self
        assert source.path
        unfinished = target.with_name(f".{target.name}.unfinished")
        try:
            source._copy_file(source.path, unfinished)
            with Store(unfinished).writing() as connection:
                yield connection
            if target.exists():
                raise DatabaseError(f"another process has just created {target}; copy into a new database")
            unfinished.replace(target)
        except OSError as error:
            raise DatabaseError(f"cannot write {target}: {error.strerror}. Nothing was changed") from None
        except sqlite3.Error as error:
            raise DatabaseError(Store(target)._describe(error, write=True)) from None
        finally:
            with suppress(OSError):
                unfinished.unlink()

    def _migrated_copy(self, revision: str) -> "Store":
        """Stands in for an older database that cannot be written to."""
        folder = tempfile.mkdtemp(prefix="kperf-")
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        copy = Store(Path(folder, "copy.db"))
        with self._transaction(write=False) as connection:
            self._copy(connection, revision, Path(folder, "copy.db"))
        with copy._transaction(write=True) as connection:
            migrate.upgrade(connection)
        self._notify(f"{self.name} has an older schema and cannot be written to, so a temporary copy of it is read.")
        return copy

    @contextmanager
    def filling(self, revision: str = "head") -> Iterator[Connection]:
        """Like `writing`, but a new database comes to exist only with its content, never as a valid empty one."""
        is_new = self.path is not None and not self.path.exists()
        try:
            with self._transaction(write=True) as connection:
                if is_empty := migrate.revision_of(connection, self.name) is None:
                    migrate.create(connection, revision)
                    yield connection
        except BaseException:
            if is_new and self.path and self.path.is_file() and not self.path.stat().st_size:
                self.path.unlink()
            raise
        if not is_empty:
            with self.writing() as connection:
                yield connection

    def is_at(self, path: Path) -> bool:
        return self.path is not None and path.resolve() == self.path.resolve()

    def stored_path(self, path: Path) -> str:
        """Relative where the file is in the database's folder, so that the two can move together."""
        path = path.resolve()
        folder = self.path.parent.resolve() if self.path else None
        return str(path.relative_to(folder) if folder and path.is_relative_to(folder) else path)

    def located(self, stored: str) -> Path:
        return self.path.parent / stored if self.path else Path(stored)


def _uri(path: Path) -> str:
    """Not mode=ro for readers: they must be able to roll back what a killed writer left."""
    return f"file:{quote(os.fsencode(path))}?mode=rwc"


def _new_file(path: Path, mode: int) -> None:
    path.unlink(missing_ok=True)
    path.touch(mode)


def _parse(target: str) -> URL:
    if "://" not in target and "password=" not in target:
        return URL.create("sqlite", database=target)
    invalid = DatabaseError(
        "--db takes a path, or a URL such as postgresql://user@host/db (write @ in a password as %40)"
    )
    try:
        url = make_url(target)
    except (ArgumentError, ValueError):
        raise invalid from None
    backend = url.get_backend_name()
    if backend == "sqlite" and url.database:
        return URL.create("sqlite", database=url.database)
    if backend not in ("postgresql", "postgres") or "@" in f"{url.host}{url.database}":
        raise invalid
    return url.set(drivername="postgresql+psycopg")
