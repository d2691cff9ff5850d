"""Sets up what a checkout needs, then runs something. It needs only Python.

python scripts/dev.py demo [OPTIONS]   open the dashboard on the demo data (any kperf command works here)
python scripts/dev.py test [OPTIONS]   run the tests; the options go to pytest
python scripts/dev.py lint             run ruff, mypy and the import rules
"""

import compileall
import hashlib
import os
import shutil
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def find_postgres():
    """The folder that holds initdb."""
    found = [
        shutil.which("initdb"),
        ROOT / ".tools/bin/initdb",
        *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb")),
    ]
    return next((Path(path).resolve().parent for path in found if path and Path(path).exists()), None)


def find_chromium():
    """The headless shell takes a fifth less time than the whole browser."""
    names = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
    return next(filter(None, map(shutil.which, names)), None)


def find_firefox():
    return next(filter(None, map(shutil.which, ("firefox-esr", "firefox"))), None)


def succeeds(*command):
    return subprocess.run(list(map(str, command)), check=False).returncode == 0


def install_packages(extras):
    stamp = VENV / f"installed{extras}"
    wanted = hashlib.sha256((ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest()
    if stamp.exists() and stamp.read_text() == wanted:
        return
    print(f"Installing kperf into {VENV}", file=sys.stderr)
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    if not succeeds(PYTHON, "-m", "pip", "install", "--quiet", "--editable", f"{ROOT}{extras}"):
        sys.exit("pip failed; see above")
    stamp.write_text(wanted)


def install_programs():
    """Two browsers and a database server, from Debian if possible. Tests that lack one skip, except in CI."""
    present = {"chromium": find_chromium(), "postgresql": find_postgres(), "sqlite3": shutil.which("sqlite3")}
    present |= {"firefox-esr": find_firefox(), "chromium-headless-shell": find_chromium()}
    missing = [name for name, path in present.items() if not path]
    if missing and shutil.which("apt-get") and (os.geteuid() == 0 or shutil.which("sudo")):
        apt = [*(["sudo"] if os.geteuid() else []), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"]
        print(f"Installing {', '.join(missing)}", file=sys.stderr)
        succeeds(*apt, "update")
        for name in missing:
            succeeds(*apt, "install", "-y", "--no-install-recommends", name)
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda and not find_postgres():
        succeeds(conda, "create", "-y", "-q", "-p", ROOT / ".tools", "-c", "conda-forge", "postgresql")
    if not find_chromium():
        succeeds(PYTHON, "-m", "playwright", "install", "chromium")


def main(arguments):
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("kperf needs Python 3.11 or later")
    if not arguments:
        sys.exit(__doc__)
    task = arguments[0]
    install_packages("[dev]" if task in ("test", "lint") else "")
    if task == "lint":
        os.chdir(ROOT)
        checks = [("ruff", "check"), ("ruff", "format", "--check"), ("mypy",), ("lint-imports",)]
        results = [succeeds(PYTHON.parent / name, *options) for name, *options in checks]
        sys.exit(0 if all(results) else 1)
    command = ["kperf", *arguments]
    if task == "test":
        install_programs()
        for folder in ("kperf", "dashboard", "migrations"):  # the tests start kperf hundreds of times
            compileall.compile_dir(ROOT / folder, quiet=1)
        os.chdir(ROOT)
        command = ["pytest", "--numprocesses=2", "--dist=loadfile", "--no-loadscope-reorder", *arguments[1:]]
    os.execv(PYTHON, [PYTHON, "-m", *command])


if __name__ == "__main__":
    main(sys.argv[1:])
