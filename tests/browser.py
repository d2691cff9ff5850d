"""A real server, and a real Chromium that notes every console error and outside request."""

import re
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

from scripts.dev import find_chromium
from tests.support import unavailable

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@contextmanager
def serving(cli):
    """Yields the address, and the line that announced it."""
    server = cli.process("serve", "--port", "0")
    try:
        banner = server.stderr.readline()
        yield re.search(r"(http://127\.0\.0\.1:\d+)/ ", banner)[1], banner
    finally:
        server.terminate()
        assert "Traceback" not in server.communicate()[1]


def fetch(url, **headers):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        return opener.open(urllib.request.Request(url, headers=headers), timeout=120).read().decode()
    except urllib.error.HTTPError as error:
        return error.read().decode()


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        path = find_chromium() or playwright.chromium.executable_path
        yield (
            playwright.chromium.launch(executable_path=path, args=_QUIET)
            if Path(path).exists()
            else unavailable("Chromium")
        )


@contextmanager
def watched_page(browser, address):
    context = browser.new_context(base_url=address, viewport={"width": 1280, "height": 900})
    page, problems = context.new_page(), []

    def local_only(route):
        if route.request.url.startswith(address):
            route.continue_()
        else:
            problems.append(f"outside request: {route.request.url}")
            route.abort()

    context.route("**/*", local_only)
    page.on("console", lambda message: message.type in ("error", "warning") and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("dialog", lambda dialog: (problems.append("a script ran"), dialog.dismiss()))
    yield page
    context.close()
    assert problems == []
