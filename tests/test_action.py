"""The GitHub Action's scripts, with a stand-in for the `gh` command."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, record, write

ACTION = ROOT / "action"
# It keeps one comment in a file, and lists its id if that begins with the marker.
GH = """#!/bin/bash
echo "$*" >> calls.txt
for word; do [[ $word == body=@* ]] && cp "${word#body=@}" posted.md && exit; done
[[ -f posted.md && $(head -1 posted.md) == "$MARKER" ]] && echo 7
exit 0
"""


def run(script, event="pull_request", **variables):
    write(Path("bin/gh"), GH).chmod(0o755)
    write(Path("bin/kperf"), f'#!/bin/sh\nPYTHONPATH="{ROOT}" exec "{sys.executable}" -m kperf "$@"\n').chmod(0o755)
    environment = os.environ | {
        "PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}",
        "RUNNER_TEMP": str(Path.cwd()),
        "GITHUB_EVENT_NAME": event,
        "GITHUB_REF": "refs/heads/main",
        "GITHUB_STEP_SUMMARY": "summary.md",
        "GITHUB_OUTPUT": "output.txt",
        "GITHUB_REPOSITORY": "team/kernels",
        "DEFAULT_BRANCH": "main",
        "PULL_REQUEST": "12",
        "NAME": "h200 --> $(x)",
        "BUDGETS": "",
        "MIN_CHANGE": "2",
    }
    return subprocess.run(["bash", ACTION / script], env=environment | variables, capture_output=True).returncode


def test_a_pull_request_is_checked_on_a_copy_and_has_one_comment(cli):
    def check(commit, time_us, event="pull_request", measure='kperf ingest m.toml --commit "$COMMIT"'):
        write(Path("m.toml"), record(time_us=time_us))
        return run("check.sh", event, KPERF_DB=str(cli.db), COMMIT=commit, MEASURE=measure)

    assert check("first", 100, "push") == 3
    assert (check("slow", 200), run("comment.sh")) == (1, 0)
    assert "k is 100.0 % slower." in Path("posted.md").read_text()
    assert [row["commit_sha"] for row in cli.sql("SELECT commit_sha FROM run")] == ["first"]
    assert (check("broken", 100, measure="false"), run("comment.sh")) == (2, 0)
    assert Path("posted.md").read_text().startswith("<!-- kperf check: h200_______x_ -->\n## kperf check: error")
    assert re.findall(r"--method (\w+) (\S+)", Path("calls.txt").read_text()) == [
        ("POST", "repos/team/kernels/issues/12/comments"),
        ("PATCH", "repos/team/kernels/issues/comments/7"),
    ]
    assert Path("output.txt").read_text().split() == ["status=3", "status=1", "status=2"]


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_actionlint_accepts_the_manuals_workflow_and_the_action():
    [workflow] = re.findall(r"^```yaml\n(.*?)^```$", (ROOT / "docs/ci.md").read_text(), re.M | re.S)
    shutil.copytree(ACTION, "action")
    Path(".github/workflows").mkdir(parents=True)
    write(Path(".github/workflows/kernels.yml"), re.sub(r"\S+/kperf/action@\S+", "./action", workflow))
    subprocess.run(["git", "init", "--quiet"], check=True)
    result = subprocess.run(["actionlint", "-ignore", 'label "gpu" is unknown'], capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("", 0)
