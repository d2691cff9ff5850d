"""Installs kperf outside the checkout, from the built wheel and from a git URL, and opens the demo."""

import json
import re
import subprocess
import sys
import tempfile
import urllib.request
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def run(*command, cwd):
    return subprocess.run(list(map(str, command)), cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def check_demo(folder, database):
    kperf = folder / "env/bin/kperf"
    with subprocess.Popen(
        [kperf, "demo", "--port", "0", "--db", database], cwd=folder, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            url = next(match[0] for line in server.stderr if (match := re.search(r"http://\S+", line)))
            local = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            for path, expected in (("", "kperf"), ("assets/cells.js", "Sol"), ("download/kernels.csv", "gate_up_proj")):
                assert expected in local.open(url + path).read().decode(), path
        finally:
            server.terminate()
    top = json.loads(
        run(kperf, "top", "--db", database, "--run", "legacy", "--regime", "decode", "--format", "json", cwd=folder)
    )
    assert top[0]["label"] == "norm"
    assert "Roofline of h200" in run(kperf, "report", "--db", database, "--run", "fused", cwd=folder)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        run(sys.executable, "-m", "build", "--outdir", folder, ROOT, cwd=folder)  # the wheel is built from the sdist
        [wheel] = folder.glob("*.whl")
        names = zipfile.ZipFile(wheel).namelist()
        assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"kperf"}
        assert {"kperf/py.typed", "kperf/SKILL.md"} <= set(names)
        venv.create(folder / "env", with_pip=True)
        pip = folder / "env/bin/pip"
        run(pip, "install", "--quiet", wheel, cwd=folder)
        check_demo(folder, "wheel.db")
        run(pip, "uninstall", "--quiet", "--yes", "kperf-db", cwd=folder)
        run(pip, "install", "--quiet", f"git+{ROOT.as_uri()}", cwd=folder)
        check_demo(folder, "git.db")
    print("The demo works from the wheel and from a git URL.")


if __name__ == "__main__":
    main()
