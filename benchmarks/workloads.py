"""The three databases on which commands and pages are timed. They are kept, since a year takes minutes to build."""

import argparse
import json
import subprocess
from pathlib import Path
from typing import NamedTuple

import nights
from harness import KPERF, ROOT, run

NIGHTS = 365
CORPUS = ROOT.parent / "shared/corpus"


class Workload(NamedTuple):
    database: Path
    files: list  # what `kperf ingest` takes to add one run

    def first_row(self, query):
        command = [*KPERF, "sql", query, "--format", "json", "--db", self.database]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)[0]

    def longest_row(self):
        """Of the newest run."""
        newest = "SELECT max(run_id) FROM kernels"
        return self.first_row(f"SELECT id, run, label FROM kernels WHERE run_id = ({newest}) ORDER BY time_us DESC")


def parser(description):
    made = argparse.ArgumentParser(description=description)
    made.add_argument("folder", type=Path, help="for the databases, which are kept and used again")
    made.add_argument("--capture", type=Path, default=CORPUS / "wild/llama/qwen3-8b-decode.sqlite")
    made.add_argument("--model-config", type=Path, default=CORPUS / "wild/llama/qwen3-8b.gguf.head")
    made.add_argument("--trace", type=Path, default=CORPUS / "public/serving/vllm-decode-capture.json.gz")
    made.add_argument("--only", default="", help="a regular expression for the rows to time")
    return made


def build(args):
    folder = args.folder
    year = Workload(folder / f"{NIGHTS}-nights.db", [nights.write_night(folder / "last", NIGHTS)])
    if not year.database.exists():
        nights.build(year.database, folder / "inputs", NIGHTS)
    capture = Workload(folder / "capture.db", [args.capture, "--model-config", args.model_config])
    trace = Workload(folder / "trace.db", [args.trace])
    for workload in (capture, trace):
        run([*KPERF, "ingest", *workload.files, "--db", workload.database])
    return {f"{NIGHTS} nights": year, "llama.cpp": capture, "Python stacks": trace}


def print_row(name, cells):
    texts = ["–" if cell is None else cell if isinstance(cell, str) else f"{cell:.2f}" for cell in cells]
    print(f"| {name} | {' | '.join(texts)} |", flush=True)
