"""Takes the manual's screenshots from the demo: python scripts/screenshots.py"""

import re
import shutil
import subprocess
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

IMAGES = Path(__file__).parents[1] / "docs/images"
# An address, what must be drawn, and the height to keep.
PAGES = {
    "overview": ("overview?run=train.kineto", ".finding", 772),
    "timeline": ("timeline?run=legacy&findings=1&replay=shown", "canvas[data-shown]", 634),
    "ranks": ("ranks", ".barlayer .point", 620),
    "compare": ("compare?base=bert-fp32&new=bert-tf32", ".scatterlayer .point", 620),
    "roofline": ("roofline?run=legacy&regime=prefill", ".scatterlayer .point", 780),
}

if __name__ == "__main__":
    server = subprocess.Popen([sys.executable, "-m", "kperf", "demo", "--port", "0"], stderr=subprocess.PIPE, text=True)
    try:
        root = next(found[1] for line in server.stderr if (found := re.search(r"(http://\S+)/", line)))
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            for name, (address, drawn, height) in PAGES.items():
                page = browser.new_page(viewport={"width": 1280, "height": height})
                page.goto(f"{root}/{address}")
                page.wait_for_selector(drawn)
                page.wait_for_timeout(500)
                page.screenshot(path=IMAGES / f"{name}.png")
    finally:
        server.terminate()
