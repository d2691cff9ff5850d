"""How soon each page is usable on 1,000 runs and 200,000 measurements, beside the same page on the small demo."""

import argparse
import hashlib
import random
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from harness import KPERF
from playwright.sync_api import sync_playwright

from kperf.db import plans, runs
from kperf.db.store import Store
from kperf.records import KernelUse, Measurement, Origin, Plan, Reading, Stated, Subject, Times
from kperf.records.steps import Timeline
from kperf.roofline import ops
from kperf.roofline.work import with_work
from kperf.workflows import demo, storing

ROW, POINT = ".ag-row", ".scatterlayer .point"
# The address on the large database, the one on the demo, and what must be drawn.
PAGES = {
    "Overview": ("/overview", "/overview", ".meters"),
    "Timeline": ("/timeline?run=legacy", "/timeline", "canvas[data-shown]"),
    "Ranks": ("/ranks", "/ranks", f"main:has({POINT}) {ROW}"),
    "Kernels": ("/", "/", f".grid-outside {ROW}"),
    "Roofline": ("/roofline", "/roofline", POINT),
    "Measurement": ("/measurement?id=150000", "/measurement?id=800", POINT),
    "What if": ("/what-if", "/what-if", ROW),
    "Implementations": ("/implementations", "/implementations", f"main:has({POINT}) {ROW}"),
    "Experiments": ("/experiments", "/experiments", POINT),
    "Compare": ("/compare?base=c198-*&new=c199-*", "/compare", f"main:has({POINT}) {ROW}"),
    "History": ("/history", "/history", POINT),
    "Runs": ("/runs", "/runs", ROW),
    "SQL": ("/sql", "/sql", ROW),
}


def fill(store):
    """200 commits of five runs, each with 200 measurements, on top of the demo."""
    noise = random.Random(0)
    with store.writing() as connection:
        for number in range(1000):
            rows = []
            for n in range(200):
                time_us = (5 + n) * noise.gauss(1.1 if number >= 600 else 1, 0.005)
                work = {"op": "gemm", "M": "2", "N": str(2048 + 256 * n), "K": "4096", "dtype": "bf16"}
                shape = " ".join(f"{key}={value}" for key, value in work.items())
                place = {"timing": "trace", "gpu": "NVIDIA H200", "model": "large", "process": 0, "device": 0}
                figures = {"calls": 10, "launches": 10, "own_us": time_us, "total_own_us": 10 * time_us}
                kernels = [
                    KernelUse(f"void engine::gemm_{n}<{'Tile<64, 128>, ' * 12}float>(float *)", 10, 10 * time_us)
                ]
                subject, times = Subject(f"site{n}", shape, "decode", **place), Times(time_us, **figures)
                rows.append(Measurement(subject, times, Stated(work), Origin("x" * 600), kernels))
            busy = sum(row.times.total_own_us for row in rows)
            reading = Reading("nsys", rows, [Timeline("decode", busy, 0, 0, 10, 1.2 * busy, 0)])
            reading = with_work(reading, ops.bundled())
            name, digest = f"c{number // 5}-{number % 5}", hashlib.sha256(str(number).encode()).hexdigest()
            storing.store(connection, runs.Source(f"{name}.sqlite", digest, commit_sha=f"c{number // 5}"), reading)
        plans.store(connection, "engine", Plan([f"gemm_{n}" for n in range(0, 200, 2)]), "benchmark", None)


def measure(browser, database, column):
    """Seconds per page: following a link in the open dashboard, and loading its address in a new tab."""
    server = subprocess.Popen([*KPERF, "serve", "--db", database, "--port", "0"], stderr=subprocess.PIPE, text=True)
    try:
        root = re.search(r"(http://\S+)/", server.stderr.readline())[1]
        context = browser.new_context(viewport={"width": 1280, "height": 900})
        page = context.new_page()

        def follow(address):
            page.evaluate(
                "u => { history.pushState(null, '', u); dispatchEvent(new PopStateEvent('popstate')) }", address
            )

        def timed(open_page, address, ready):
            follow("/nowhere")
            page.wait_for_selector(".notice.bad")
            began = time.perf_counter()
            open_page(address)
            page.wait_for_function("selector => document.querySelector(selector)", arg=ready)
            return time.perf_counter() - began

        page.goto(root)
        page.wait_for_selector(ROW)
        ways = (follow, lambda address: page.goto(root + address, wait_until="commit"))
        return {
            name: [statistics.median(timed(way, entry[column], entry[2]) for _ in range(5)) for way in ways]
            for name, entry in PAGES.items()
        }
    finally:
        server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a folder in which the databases are kept for the next time")
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        folder = parser.parse_args().keep or Path(scratch)
        small, large = folder / "small.db", folder / "large.db"
        if not large.exists():
            folder.mkdir(parents=True, exist_ok=True)
            demo.load(Store(small))
            fill(Store(shutil.copy(small, large)))
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        on_large, on_small = measure(browser, large, 0), measure(browser, small, 1)
    print("| Page | By link | By address | Demo, by link | Demo, by address |\n|---|---:|---:|---:|---:|")
    for name in PAGES:
        print(f"| {name} | " + " | ".join(f"{seconds:.2f}" for seconds in on_large[name] + on_small[name]) + " |")


if __name__ == "__main__":
    main()
