"""Whole outputs of the commands on the demo data, so that any change of output is a visible diff.

After a deliberate change, run `python scripts/dev.py test tests/test_snapshots.py --snapshot-update`, and read the diff.
"""

import re
import shlex

import pytest
from syrupy.extensions.single_file import SingleFileSnapshotExtension, WriteMode

from tests.support import DEMO, ROOT, Cli

pytestmark = pytest.mark.parametrize("demo", ["sqlite"], indirect=True)


class TextSnapshot(SingleFileSnapshotExtension):
    file_extension = "txt"
    _write_mode = WriteMode.TEXT


STORED = {
    **{
        f"{command}-{run}": f"{command} --run {run}"
        for command in ("advise", "top", "steps")
        for run in ("bert-fp32", "legacy", "forge", "gb10-glm", "made-up-serving", "graph-prebuilt")
    },
    "advise-memory": "advise --run memory",
    "advise-overlap": "advise --run overlap",
    "advise-sampled": "advise --run sampled",
    "advise-train": "advise --run train.kineto",
    "advise-job": "advise --job '*'",
    "advise-json": "advise --run bert-fp32 --limit 1 --format json",
    "advise-summary": "advise --run bert-fp32 --format summary",
    "top-target": "top --run legacy --regime decode -n 1 --target-sol 80",
    "check-summary": "check --base-commit norm-8-warps --commit norm-1-warp --format summary",
    "advise-markdown": "advise --run bert-tf32 --format markdown",
    "steps-waits": "steps --run train.kineto --waits",
    "steps-by-batch": "steps --run made-up-serving --by-batch",
    "table-legacy": "table --run legacy",
    "table-by-label": "table --run bert-fp32 --by label",
    "what-if-findings": "what-if --run bert-fp32 --finding 1 --finding 2",
    "compare-precision": "compare --base bert-fp32 --new bert-tf32",
    "compare-repeats": "compare --base 'base-*' --new 'slow-*'",
    "check": "check --base-commit norm-8-warps --commit norm-1-warp",
    "history": "history norm --model decoder-repeats",
    "ranks": "ranks",
    "collectives": "collectives",
    "impls": "impls --run h200-reductions --op SumFwd",
    "experiment-list": "experiment list",
    "experiment-try": "experiment show finetune-tried",
    "limit": f"limit {DEMO}/decoder.config.json --hardware h200 --batch 2 --context 1024",
    "report": "report --run bert-fp32 --format markdown",
    "help": "--help",
}
EXPLAINED = {"explain-gemm": ("legacy", "qkv_proj"), "explain-cause": ("forge", "total")}


def transcript(cli, line):
    result = cli.invoke(*shlex.split(line))
    assert result.exit_code != 2, result.output
    text = f"$ kperf {line}\n{result.output}(exit {result.exit_code})\n".replace(f"{ROOT}/", "")
    text = re.sub(r"\d{4}-\d\d-\d\d(?= \(ingested\))", "TODAY", text)
    text = re.sub(r"(?<=Made by: kperf )\S+", "VERSION", text)
    return re.sub(r" +$", "", text.replace("kperf/data/", "data/"), flags=re.M)


@pytest.mark.parametrize("name", STORED)
def test_command(demo, snapshot, name):
    assert transcript(demo, STORED[name]) == snapshot(extension_class=TextSnapshot)


@pytest.mark.parametrize("name", EXPLAINED)
def test_explain(demo, snapshot, name):
    run, label = EXPLAINED[name]
    row_id = demo.value(f"SELECT min(id) FROM kernels WHERE run = '{run}' AND label = '{label}'")
    assert transcript(demo, f"explain {row_id}") == snapshot(extension_class=TextSnapshot)


@pytest.mark.parametrize("name", ["bert-fp32.json.gz", "legacy.sqlite", "gb10-glm.toml", "late-loader"])
def test_ingest(demo, snapshot, name):
    assert transcript(Cli("new.db"), f"ingest {DEMO / name}") == snapshot(extension_class=TextSnapshot)
