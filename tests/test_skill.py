"""Runs the commands that the package's SKILL.md teaches."""

import json
import re
import shlex
import shutil

import pytest
import torch

from tests.support import DEMO, ROOT

SKILL = (ROOT / "kperf/SKILL.md").read_text()
COMMANDS = re.findall(r"^ *kperf (.*)$", SKILL, re.M)
EXAMPLES = {
    "PROBLEM": ROOT / "examples/softmax/softmax.py",
    "SOLUTION": ROOT / "examples/softmax/fused.py",
    "NAME": "softmax",
    "TRACE": DEMO / "bert-fp32.json.gz",
}


def run(cli, command):
    return cli(*(EXAMPLES.get(word, word) for word in shlex.split(command))).stdout


def test_the_front_matter_follows_the_agent_skills_format():
    name, description = re.match(r"---\nname: (.*)\ndescription: (.*)\n---\n", SKILL).groups()
    assert name == "kperf"  # it must be the name of its folder
    assert len(description) <= 1024
    assert ": " not in description  # plain YAML text cannot hold that


def test_the_commands_work_in_their_order(cli):
    reference, attempt, history, advice = (run(cli, command) for command in COMMANDS if "--counters" not in command)
    assert json.loads(reference)["items"][0]["subject"] == "reference"
    assert json.loads(attempt)["items"][0]["verdict"] == "first"
    assert "The best is attempt 1" in history
    assert json.loads(advice)["verdict"] == "findings"


@pytest.mark.skipif(not (torch.cuda.is_available() and shutil.which("ncu")), reason="--counters needs a GPU and ncu")
def test_the_command_for_counters_works(cli):
    [command] = [command for command in COMMANDS if "--counters" in command]
    assert json.loads(run(cli, command))["verdict"] == "pass"
