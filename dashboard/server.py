"""Serves the dashboard with Waitress."""

import contextlib
import logging
import os
import signal
import sys
import webbrowser
from collections.abc import Callable, Iterable

from waitress.server import create_server

from kperf.dashboard.app import create_app
from kperf.db.store import Store
from kperf.errors import KperfError, NoDatabase

_LOOPBACK = ["127.0.0.1", "localhost", "[::1]"]
_THREADS = 8
_ANY_FREE_PORT = 0


def serve(
    store: Store,
    notify: Callable[[str], None],
    host: str,
    port: int,
    allowed: Iterable[str] = (),
    open_browser: bool = False,
    prefix: str = "",
    or_any_port: bool = False,
    is_demo: bool = False,
    is_temporary: bool = False,
) -> None:
    """Serves until interrupted. `open_browser` opens the first page, and `or_any_port` falls back to a free port."""
    with contextlib.suppress(NoDatabase), store.reading():
        pass  # refuses a foreign database, and migrates an older one, before the server loses the right to write
    address = f"[{host}]" if ":" in host else host
    app = create_app(store, prefix, is_demo, is_temporary)
    if address in _LOOPBACK or allowed:
        # Otherwise any web page could read the database by pointing its own name at this machine.
        app.server.config["TRUSTED_HOSTS"] = [*_LOOPBACK, address, *allowed]
    for tried_port in (port, _ANY_FREE_PORT):
        try:
            server = create_server(app.server, host=host, port=tried_port, threads=_THREADS)
            break
        except (OSError, ValueError) as error:
            if not or_any_port or tried_port == _ANY_FREE_PORT:
                raise KperfError(
                    f"cannot listen on {address}:{port} ({error}); choose another --port or --host"
                ) from error
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    url = f"http://{address}:{getattr(server, 'effective_port', port)}/{prefix.strip('/')}".rstrip("/")
    first_page = f"{url}/demo" if is_demo else f"{url}/overview"
    start = f"; start at {first_page}" if open_browser else ""
    if address not in _LOOPBACK:
        notify(
            "warning: anyone who can reach this address can read the database; docs/runs.md shows how to add a login."
        )
    notify(f"The dashboard of {store.name} is at {url}/ (Ctrl-C stops it){start}")  # scripts read the first address
    if open_browser and sys.stderr.isatty() and (sys.platform != "linux" or os.environ.get("DISPLAY")):
        webbrowser.open(first_page)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server.run()
