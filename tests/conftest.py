import gc
import itertools
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import psycopg
import pytest
from hypothesis import HealthCheck, settings

from scripts.dev import find_postgres
from tests.browser import chromium, proxy, serving, watched_page
from tests.model_support import described
from tests.support import Cli, unavailable

settings.register_profile(
    "quick", derandomize=True, max_examples=60, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")
gc.set_threshold(50_000)  # with PyTorch and Dash loaded, full collections are slow
PASSWORD = "hunter-two"
_names, _demos = itertools.count(), {}


def pytest_configure():
    """`nohup` and `&` ignore these signals. Children would inherit that, and a test that sends one would hang."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)  # unlike SIG_IGN, a handler is not inherited


def pytest_collection_modifyitems(items):
    """The slow files go first, so that both workers end at about the same time."""
    items.sort(
        key=lambda item: not item.path.name.startswith(("test_dashboard", "test_try", "test_sandbox", "test_database"))
    )


@pytest.fixture(autouse=True)
def _isolated(monkeypatch, tmp_path):
    monkeypatch.delenv("KPERF_DB", raising=False)
    monkeypatch.delenv("KPERF_OPS", raising=False)
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each sandbox would compile PyTorch's sources anew
    monkeypatch.setenv("KPERF_DEBUG", "1")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def postgres_server():
    """A real server on a free local port. Its one user is a superuser, the worst case for read-only SQL."""
    programs = find_postgres() or unavailable("PostgreSQL")
    with tempfile.TemporaryDirectory(prefix="kperf-pg-") as name, socket.socket() as probe:
        folder, user = Path(name), "nobody" if os.geteuid() == 0 else None  # PostgreSQL refuses to run as root
        (folder / "password").write_text(PASSWORD)
        if user:
            shutil.chown(folder, user)
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
        probe.close()

        def run(program, *arguments):
            subprocess.run(
                [programs / program, "-D", "data", *arguments], cwd=folder, user=user, check=True, capture_output=True
            )

        run("initdb", "-U", "kperf", "--pwfile=password", "--auth=md5", "--encoding=UTF8", "--locale=C", "--no-sync")
        run("pg_ctl", "-l", "log", "-w", "-o", f"-p {port} -h 127.0.0.1 -k {folder} -c fsync=off", "start")
        yield f"postgresql://kperf:{PASSWORD}@127.0.0.1:{port}"
        run("pg_ctl", "-m", "immediate", "stop")


def new_postgres(server):
    name = f"test{next(_names)}"
    with psycopg.connect(f"{server}/postgres", autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{server}/{name}"


def _database(request, folder):
    return folder / "test.db" if request.param == "sqlite" else new_postgres(request.getfixturevalue("postgres_server"))


@pytest.fixture
def cli(tmp_path):
    """On a new SQLite database."""
    return Cli(tmp_path / "test.db")


@pytest.fixture(params=["sqlite", "postgres"])
def either(request, tmp_path):
    """On a new database of each engine."""
    return Cli(_database(request, tmp_path))


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def demo(request, tmp_path_factory):
    """On the demo data, in each engine. Tests must not change it."""
    if request.param not in _demos:  # pytest itself keeps only the last engine's
        loaded = Cli(_database(request, tmp_path_factory.mktemp("demo")))
        loaded("demo", "--no-serve")
        _demos[request.param] = loaded
    return _demos[request.param]


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def address(demo):
    """The demo's dashboard. On PostgreSQL it is behind a proxy with a prefix, as a team's would be."""
    with serving(demo) as (url, _), proxy(url) as proxied:
        yield proxied if demo.db.startswith("postgresql") else url


@pytest.fixture
def page(browser, address):
    with watched_page(browser, address) as opened:
        yield opened


@pytest.fixture
def read_model(tmp_path):
    """Describes a model from its config, which it saves in the test's folder."""
    return partial(described, tmp_path)
