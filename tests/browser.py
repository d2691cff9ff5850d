"""A real server, and a real Chromium that notes every console error and outside request."""

import re
import threading
import urllib.error
import urllib.request
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from scripts.dev import find_chromium
from tests.support import unavailable

expect.set_options(timeout=30_000)
PREFIX, POINT = "/user/someone/proxy/8050", ".scatterlayer .point"
# For what the browser does by itself, whichever database the page came from.
on_one_engine = pytest.mark.parametrize("demo", ["sqlite"], indirect=True)
_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
_LOCAL_ONLY = (
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"  # intercepting requests would turn the cache off
)


@contextmanager
def serving(cli, *command):
    """Yields the address, and the process with the line that announced it as its `banner`."""
    server = cli.process(*command or ["serve"], "--port", "0")
    try:
        server.banner = next(line for line in server.stderr if "http://" in line)
        yield re.search(r"http://127\.0\.0\.1:\d+", server.banner)[0], server
    finally:
        server.terminate()
        assert "Traceback" not in server.communicate()[1]


@contextmanager
def proxy(address, strips=True):
    """Serves `address` under PREFIX and nowhere else, as JupyterHub does."""

    class Handler(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{PREFIX}/"):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            with closing(HTTPConnection(address.removeprefix("http://"))) as upstream, suppress(ConnectionError):
                path = self.path.removeprefix(PREFIX) if strips else self.path
                upstream.request(self.command, path, body, dict(self.headers))
                response = upstream.getresponse()
                self.send_response_only(response.status)
                for header in response.getheaders():
                    self.send_header(*header)
                self.end_headers()
                self.wfile.write(response.read())

        do_GET = do_POST = forward

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}{PREFIX}"
        server.shutdown()


def fetch(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return opener.open(urllib.request.Request(url, headers=headers), timeout=120).read().decode()
    except urllib.error.HTTPError as error:
        return error.read().decode()


@contextmanager
def chromium():
    """One tab for many tests, since a new one must fetch and compile all the scripts again."""
    with sync_playwright() as playwright:
        path = find_chromium() or playwright.chromium.executable_path
        if not Path(path).exists():
            unavailable("Chromium")
        yield playwright.chromium.launch(executable_path=path, args=[*_QUIET, _LOCAL_ONLY]).new_page()


@contextmanager
def watched_page(page, address, width=1280, tolerated=None):
    """`page.open` takes a path below the address."""
    problems = []

    def note_outside(request):
        if not request.url.startswith((address, "blob:", "data:")):
            problems.append(f"outside request: {request.url}")

    listeners = {
        "request": note_outside,
        "console": lambda message: message.type in ("error", "warning") and problems.append(message.text),
        "pageerror": lambda error: problems.append(str(error)),
        "dialog": lambda dialog: (problems.append("a script ran"), dialog.dismiss()),
    }
    page.set_viewport_size({"width": width, "height": 800})
    page.open = lambda path: page.goto(address + path)
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        yield page
    finally:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
        page.keyboard.up("Control")  # which a test may have held
        # A page that is still drawing could note its choices again, so they are cleared as it goes.
        page.evaluate("addEventListener('pagehide', () => { localStorage.clear(); sessionStorage.clear() })")
        page.goto("about:blank")
    assert [problem for problem in problems if not (tolerated and re.search(tolerated, problem))] == []


def labels(page, grid):
    return page.locator(f'.grid-{grid} .ag-row [col-id="label"] a')


def picker(page, label):
    return page.get_by_role("textbox", name=label, exact=True)


def pick(page, label, option):
    picker(page, label).click()
    page.get_by_role("option", name=option, exact=True).click()


def follow(page, title):
    page.locator("nav").get_by_text(title, exact=True).click()
    expect(page.locator("nav .current")).to_have_text(title)


def says(page, text):
    expect(page.locator("main")).to_contain_text(text)


def click_point(page, point):
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2, steps=3)
    expect(page.locator(".hovertext")).to_be_visible()
    page.mouse.down()
    page.mouse.up()
