"""Seconds until each page is drawn in Chromium, on the databases of commands.py."""

import re
import shutil
import statistics
import subprocess
import time
from contextlib import contextmanager

import workloads
from harness import KPERF
from playwright.sync_api import sync_playwright

ROUNDS = 5
SETTLING_MS = 3000
PAGES = {
    "Overview": "/overview",
    "Timeline": "/timeline",
    "Kernels": "/",
    "Roofline": "/roofline",
    "Measurement": "/measurement?id={id}",
    "Ranks": "/ranks",
    "What if": "/what-if",
    "Experiments": "/experiments",
    "Implementations": "/implementations",
    "Check": "/check",
    "Compare": "/compare",
    "History": "/history",
    "Runs": "/runs",
    "SQL": "/sql",
}
# What the browser draws after the server's answer: a grid's rows, a plot's marks, and the timeline.
PARTS = [".ag-row", ".js-plotly-plot .point", ".js-plotly-plot canvas", "canvas[data-shown]"]
IS_DRAWN = """parts => {
    const text = document.querySelector('main')?.textContent;
    return text && !text.includes('no such page') && parts.every(part => document.querySelector(part));
}"""


@contextmanager
def serving(database):
    server = subprocess.Popen([*KPERF, "serve", "--db", database, "--port", "0"], stderr=subprocess.PIPE, text=True)
    try:
        yield re.search(r"(http://\S+)/", server.stderr.readline())[1]
    finally:
        server.terminate()


def follow(page, address):
    page.evaluate("u => { history.pushState(null, '', u); dispatchEvent(new PopStateEvent('popstate')) }", address)


def seconds(page, open_page, parts):
    follow(page, "/nowhere")
    page.wait_for_selector("text=no such page")
    began = time.perf_counter()
    open_page()
    page.wait_for_function(IS_DRAWN, arg=parts, timeout=300_000)
    return time.perf_counter() - began


def time_page(page, root, address):
    """By a link within the open dashboard, and by its address, which loads the whole application first."""
    seconds(page, lambda: follow(page, address), [])
    page.wait_for_timeout(SETTLING_MS)
    parts = [part for part in PARTS if page.query_selector(part)]
    ways = (lambda: follow(page, address), lambda: page.goto(root + address, wait_until="commit"))
    by_link, by_address = (statistics.median(seconds(page, way, parts) for _ in range(ROUNDS)) for way in ways)
    return f"{by_link:.2f} / {by_address:.2f}"


def time_pages(browser, workload, addresses):
    row = workload.longest_row()
    with serving(workload.database) as root:
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.goto(f"{root}/nowhere")
        page.wait_for_selector("text=no such page")
        return [time_page(page, root, address.format(**row)) for address in addresses]


def main():
    args = workloads.parser(__doc__).parse_args()
    named = workloads.build(args)
    pages = {name: address for name, address in PAGES.items() if re.search(args.only, name)}
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        columns = [time_pages(browser, workload, pages.values()) for workload in named.values()]
    workloads.print_row("Page", list(named))
    for name, *cells in zip(pages, *columns, strict=True):
        workloads.print_row(name, cells)


if __name__ == "__main__":
    main()
