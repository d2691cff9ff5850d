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


def serve(
    store: Store,
    notify: Callable[[str], None],
    host: str,
    port: int,
    allowed: Iterable[str] = (),
    open_browser: bool = False,
) -> None:
    with contextlib.suppress(NoDatabase), store.reading():
        pass  # refuses a foreign database, and migrates an older one, before the server loses the right to write
    address = f"[{host}]" if ":" in host else host
    app = create_app(store)
    if address in _LOOPBACK or allowed:
        # Otherwise any web page could read the database by pointing its own name at this machine.
        app.server.config["TRUSTED_HOSTS"] = [*_LOOPBACK, address, *allowed]
    try:
        server = create_server(app.server, host=host, port=port, threads=8)
    except (OSError, ValueError) as error:
        raise KperfError(f"cannot listen on {address}:{port} ({error}); choose another --port or --host") from error
    logging.getLogger("waitress.queue").setLevel(logging.ERROR)
    url = f"http://{address}:{getattr(server, 'effective_port', port)}/"
    if address not in _LOOPBACK:
        notify("warning: whoever can reach this address can read the database; docs/team.md shows how to add a login.")
    notify(f"The dashboard of {store.name} is at {url} (Ctrl-C stops it)")
    if open_browser and sys.stderr.isatty() and (sys.platform != "linux" or os.environ.get("DISPLAY")):
        webbrowser.open(url)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    server.run()
