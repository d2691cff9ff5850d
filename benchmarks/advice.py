"""kperf's findings against a stopwatch: `python benchmarks/advice.py FOLDER ...`.

A folder holds NAME.before.json.gz, NAME.after.json.gz and expected.csv, whose columns are `file`, `change` (the kind
or the remedy that the change answers) and `untraced_step_us`. benchmarks/programs/capture.py makes one on a GPU.
The table may also have a row for each `case`, with its `remedy`, `before_us` and `after_us`.
"""

import csv
import statistics
import sys
import tempfile
from pathlib import Path

import kperf
from kperf.advice.advisor import rank_samples
from kperf.db import loading
from kperf.db.store import Store
from kperf.replay.edits import Edit
from kperf.replay.regime import Replay

NOTHING = {"position": None, "gain_us": 0, "gain_low_us": 0, "gain_high_us": 0}


def replay_error(path, run_id):
    """An unedited replay against the steps that it was made from."""
    with Store(path).reading() as connection:
        own = rank_samples(loading.run(connection, run_id).regimes[0])
    traced_us = sum(each.weight * (each.end - each.begin) / 1e3 for each in own.samples)
    return abs(Replay([own]).mean_us([Edit()] * len(own.samples), 0) / traced_us - 1)


def lines(folder):
    with (folder / "expected.csv").open() as file:
        for line in csv.DictReader(file):
            if "case" not in line:
                yield line
            for side in (side for side in ("before", "after") if line.get(f"{side}_us")):
                yield {
                    "file": f"{line['case']}.{side}.json.gz",
                    "change": line["remedy"],
                    "untraced_step_us": line[f"{side}_us"],
                }


def read(folder, path):
    """Each trace's line of expected.csv, with what kperf says about it."""
    db, traces = kperf.Database(path), {}
    for line in lines(folder):
        [run] = db.ingest(folder / line["file"])
        [step], findings = db.steps(run=run).query("steps > 0").to_dict("records"), db.sql("SELECT * FROM findings")
        traces[run] = {
            "change": line["change"],
            "measured_us": float(line["untraced_step_us"]),
            "step": step,
            "findings": findings[findings["run"] == run].sort_values("position").to_dict("records"),
            "replay_error": replay_error(path, step["run_id"]),
        }
    return traces


def case(name, before, after):
    earlier, later = (
        {f["remedy"]: f for f in reversed(side["findings"]) if before["change"] in (f["kind"], f["remedy"])}
        for side in (before, after)
    )
    # A kind may have several remedies, as precision has autocast and TF32. The one applied is not listed again.
    ours = min(earlier.values(), key=lambda f: (f["remedy"] in later, f["position"]), default=NOTHING)
    left = later.get(ours.get("remedy"), NOTHING)
    if (ours.get("pointless_after") or 0) > 0:  # an alternative is shown within its finding
        ours = ours | {"position": int(ours["pointless_after"])}
    gain = before["measured_us"] - after["measured_us"]
    return ours | {
        "name": name,
        "change": before["change"],
        "first": before["findings"][0]["remedy"] if before["findings"] else "none",
        "measured_us": gain,
        "within": ours["gain_low_us"] <= gain <= ours["gain_high_us"],
        "error": abs(ours["gain_us"] / gain - 1),
        "width": ours["gain_high_us"] / ours["gain_low_us"] if ours["gain_low_us"] else float("inf"),
        "gone": left["gain_us"] < ours["gain_us"] / 3,
    }


def report(traces):
    names = [
        run.removesuffix(".before") for run, trace in traces.items() if run.endswith(".before") and trace["change"]
    ]
    cases = [case(name, traces[f"{name}.before"], traces[f"{name}.after"]) for name in names]
    print(
        "| Program | Change | Place | Predicted ms | Range | Measured ms | Gone after |",
        "|---|---|---|---:|---:|---:|---|",
        sep="\n",
    )
    for each in cases:
        place = {1: "1", None: "not found"}.get(each["position"], f"{each['position']}, after {each['first']}")
        gain, low, high, measured = (each[f"{key}_us"] / 1e3 for key in ("gain", "gain_low", "gain_high", "measured"))
        print(
            f"| {each['name']} | {each['change']} | {place} | {gain:.1f} | {low:.1f} to {high:.1f} "
            f"| {measured:.1f}{'' if each['within'] else ', outside'} | {'yes' if each['gone'] else 'no'} |"
        )
    slowed = [trace for trace in traces.values() if trace["step"]["step_us"] > 1.2 * trace["measured_us"]]
    untraced = [abs(trace["step"]["untraced_step_us"] / trace["measured_us"] - 1) for trace in slowed]
    counts = {
        "among the first three": sum((each["position"] or 9) <= 3 for each in cases),
        "first": sum(each["position"] == 1 for each in cases),
        "within the range": sum(each["within"] for each in cases),
        "gone after the change": sum(each["gone"] for each in cases),
    }
    print("; ".join(f"{what}: {number} of {len(cases)}" for what, number in counts.items()))
    if cases:
        print(f"high over low, median: {statistics.median(each['width'] for each in cases):.2f}")
        print(f"error of the gain, median: {statistics.median(each['error'] for each in cases):.1%}")
    print(f"error of an unedited replay, mean: {statistics.mean(each['replay_error'] for each in traces.values()):.1%}")
    others = [
        f"{run} ({each['remedy']})"
        for run, trace in traces.items()
        for each in trace["findings"]
        if each["kind"] == "waste" and (each["remedy"] != trace["change"] or run.endswith(".after"))
    ]
    print(f"other findings of waste: {', '.join(others) or 'none'}")
    if untraced:
        print(f"error of untraced_step_us, median of {len(untraced)} slowed by 20 %: {statistics.median(untraced):.1%}")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        with tempfile.TemporaryDirectory() as scratch:
            report(read(Path(name), Path(scratch) / "advice.db"))
