"""How `kperf try` chooses, checks and confirms remedies. The processes are stood in for."""

import itertools
import json
import shutil
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest

import kperf
from kperf.runner.processes import Ended
from kperf.runner.sandbox.spec import Tier
from kperf.runner.try_ import arm_runner, arms, numeric_error, search, trials
from kperf.runner.try_.confirmation import Confirmation
from tests.support import DEMO, write

PLACES = {"models": [], "optimizers": [], "loaders": [], "trainers": [], "files": []}
STEADY_US = [1000, 1005, 995]


def facts(step_us, possible, outputs=(1, 1), **others):
    numerics = {"outputs": [[(2, list(outputs))]], "is_random": others.pop("is_random", False)}
    figures = {
        remedy: {"optimizer": "Adam", "is_pytorchs": False, "submodule": "", "has_own_compile": False}
        for remedy in possible
    }
    common = {"stack": "pytorch", "sites": {"model": ["bert.py:7"]}, "places": PLACES, "peak_memory_bytes": 9}
    return common | {"step_us": step_us, "possible": figures, "numerics": numerics, "has_gpu": False} | others


def stand_in(monkeypatch, process):
    """`process` takes the command, the remedies and the tasks, and returns the facts."""

    def run(program, out, log, remedies, tasks, is_over=None):
        write(log, "output")
        return trials.Outcome(Ended(0, 0.1), process(program.command, tuple(remedies), tasks), traces=[out])

    monkeypatch.setattr(trials.Program, "run", run)


def tried(cli, remedies, *command):
    text = cli("try", *(f"--remedy={remedy}" for remedy in remedies), "bert.py", *command).stdout
    record = json.loads(cli("export", "bert").stdout)
    return text, record, [change["outcome"] for change in record["changes"]]


def with_step_times(cli, monkeypatch, step_times_us):
    """The processes of each arm take the given step times in turn."""
    times_us = {arm: itertools.cycle(times) for arm, times in step_times_us.items()}
    remedies = max(step_times_us, key=len)
    stand_in(monkeypatch, lambda command, arm, tasks: facts(next(times_us[arm]), remedies))
    return tried(cli, remedies)


def test_the_search_follows_the_findings_and_goes_on_past_failures(cli, monkeypatch):
    def run(program, out, log, remedies, tasks, is_over=None):
        write(log, "output")
        outputs = (1, float("nan") if "autocast" in remedies else 1)
        step_us = 9400 if "allow-tf32" in remedies else 32800
        reported = facts(step_us, ("allow-tf32", "autocast", "compile"), outputs, has_gpu=True)
        path = shutil.copy(DEMO / f"bert-{'tf32' if remedies else 'fp32'}.json.gz", out)
        problem = "ran out of memory" if "compile" in remedies else None
        return trials.Outcome(Ended(0, 0.1), reported, problem, [Path(path)] if "trace" in tasks else [])

    monkeypatch.setattr(trials.Program, "run", run)
    text, record, _ = tried(cli, ())
    changes = record["changes"]
    assert [(change["remedy"], change["outcome"]) for change in changes] == [
        *(("autocast", "gave NaN"), ("allow-tf32", "kept"), ("compile", "ran out of memory"))
    ]
    assert (changes[1]["predicted_us"], changes[1]["measured_us"]) == pytest.approx((23_400, 23_400), rel=0.01)
    assert changes[1]["low_us"] < 23_400 < changes[1]["high_us"]
    assert "which is 3.49× as fast" in text and "bert.py:7: Before this runs, add" in text
    assert "bert.py:7: Before this runs, add" in cli("experiment", "show", "bert").stdout
    assert "Gone: GEMMs run in fp32" in cli("compare", "--base", "bert.before", "--new", "bert.after").stdout
    assert "did not take effect" in cli("try", "--remedy", "channels-last", "bert.py").stdout
    assert "kperf has tried nothing" in cli("try", "--exact", "bert.py").stdout


@pytest.mark.parametrize(
    ("with_remedy_us", "outcome"),
    [
        ([800, 805, 795], "kept"),
        ([800, 1100, 700, 1200, 1000, 900], "not proven"),
        ([800, 805, 795, *[1000, 1010, 990] * 3], "not proven"),
    ],
    ids=["steady", "lucky at first", "refuted by the rounds"],
)
def test_noise_is_never_called_a_speed_up(cli, monkeypatch, with_remedy_us, outcome):
    # The second process of the kept arm is its trace.
    text, record, outcomes = with_step_times(cli, monkeypatch, {(): STEADY_US, ("autocast",): with_remedy_us})
    is_kept = outcome == "kept"
    assert outcomes == [outcome]
    assert text.startswith(
        "The step went from 1.00 ms to 800 µs, which is 1.25× as fast (1.2"
        if is_kept
        else "The step takes 1.00 ms, and nothing that was tried is proven to make it faster."
    )
    assert ("torch.autocast" in text) == bool(record.get("lines")) == is_kept
    assert ("bert.after" in [row["run"] for row in cli.rows("runs")]) == is_kept


def test_the_winner_is_confirmed_in_rotated_rounds_of_fresh_processes(cli, monkeypatch):
    _, record, _ = with_step_times(cli, monkeypatch, {(): STEADY_US, ("autocast",): [500, 502, 498]})
    orders = [process["order"] for process in record["screens"][0]["processes"] if "all kept" in process["order"]]
    assert orders == [["all kept", "as written"], ["as written", "all kept"], ["all kept", "as written"]]


def test_a_lucky_remedy_under_a_real_one_is_taken_out_before_the_confirmation(cli, monkeypatch):
    step_times_us = {
        (): STEADY_US,
        ("fuse-optimizer",): [800, 1100, 700, 1200, 1000, 900],
        ("fuse-optimizer", "autocast"): [200, 201, 199],
        ("autocast",): [250, 251, 249],
        ("autocast", "fuse-optimizer"): [250, 251, 249],
    }
    text, _, outcomes = with_step_times(cli, monkeypatch, step_times_us)
    assert outcomes == ["not proven", "kept", "no gain"]
    assert "to 250 µs, which is 4.00× as fast" in text
    assert "torch.autocast" in text and "fused=True" not in text


def test_a_remedy_that_only_pays_under_a_later_one_is_kept(cli, monkeypatch):
    step_times_us = {
        (): STEADY_US,
        ("fuse-optimizer",): [800, 1100, 1110],
        ("fuse-optimizer", "autocast"): [200, 201, 199],
        ("autocast",): [400, 401, 399],
        ("autocast", "fuse-optimizer"): [200, 201, 199],
    }
    text, _, outcomes = with_step_times(cli, monkeypatch, step_times_us)
    assert outcomes == ["no gain", "kept", "kept"]
    assert "to 200 µs, which is 5.00× as fast" in text


@pytest.mark.parametrize("is_random", [False, True])
def test_a_remedy_that_changes_the_results_is_rejected(cli, monkeypatch, is_random):
    masks = itertools.count(2)

    def process(command, arm, tasks):
        dropout = next(masks) if is_random and "check" not in tasks else 1
        outputs = (dropout, -1 if "autocast" in arm else 1)
        return facts(1000 / 2 ** len(arm), ("allow-tf32", "autocast"), outputs, is_random=is_random)

    stand_in(monkeypatch, process)
    text, record, outcomes = tried(cli, ("allow-tf32", "autocast"))
    assert outcomes == ["kept", "changed the outputs by 141 %" + ", with dropout off" * is_random]
    assert "2.00× as fast" in text and record["changes"][0]["output_change"] == 0


def test_batch_norms_may_amplify_rounding_but_not_lose_the_gradients():
    def run(outputs, gradients):
        numerics = {"outputs": [[(2, outputs)]], "gradients": [[(2, gradients)]]}
        return {"numerics": numerics, "trains_batch_norm": True}

    assert numeric_error.problem(run([1, 1], [1, 0]), run([1.2, 0.8], [0, 1])) is None
    assert numeric_error.problem(run([1, 1], [1, 0]), run([1, 1], [0, 0])) == "changed the gradients by 100 %"


def option(flag, is_switch=False, choices=()):
    return {"flag": flag, "is_switch": is_switch, "is_on": False, "choices": list(choices)}


@pytest.mark.parametrize(
    ("remedy", "command", "options", "expected"),
    [
        ("loader-workers", "python t.py -b 8", {"workers": option("--workers")}, "python t.py -b 8 --workers 14"),
        ("autocast", "python t.py -b 8", {"amp": option("--amp", True)}, "python t.py -b 8 --amp"),
        (
            "autocast",
            "torchrun t.py -b 8",
            {"mixed_precision": option("--mixed_precision", choices=("no", "fp16", "bf16"))},
            "torchrun t.py -b 8 --mixed_precision bf16",
        ),
        ("compile", "python t.py --compile=False -b 8", {}, "python t.py -b 8 --compile=True"),
        ("autocast", "python t.py -b 8", {"amp_dtype": option("--amp-dtype")}, None),
        ("autocast", "bash run.sh -b 8", {"amp": option("--amp", True)}, None),
        ("autocast", "python wrapper.py", {"amp": option("--amp", True)}, None),
    ],
)
def test_a_programs_own_flag_is_found(remedy, command, options, expected):
    reported = {"possible": {remedy: {"num_workers": 14} if "workers" in remedy else {}}}
    change = arms.by_own_flag(remedy, command.split(), reported | {"arguments": ["-b", "8"], "options": options})
    assert (change and " ".join(arms.command_of(command.split(), (change,)))) == expected


@pytest.mark.parametrize("flag_works", [True, False])
def test_the_flag_is_tried_first_and_its_command_line_is_reported(cli, monkeypatch, flag_works):
    def process(command, arm, tasks):
        by_flag = flag_works and "--amp" in command
        step_us = 500 if arm or by_flag else 1000
        return facts(step_us, () if by_flag else ("autocast",), arguments=[], options={"amp": option("--amp", True)})

    stand_in(monkeypatch, process)
    text, _, outcomes = tried(cli, ["autocast"])
    assert outcomes == (["kept"] if flag_works else ["did not take effect", "kept"])
    assert ("Run it as `bert.py --amp`." in text, "torch.autocast" in text) == (flag_works, not flag_works)


def searched(monkeypatch, step_us, predicted, budget_s=300):
    """On a clock that each process moves by 10 s, or by 60 s if it is the first to compile."""
    clock, compiled = [0], set()

    def run(program, out, log, remedies, tasks, is_over=lambda: False):
        seconds = 60 if "compile" in remedies and frozenset(remedies) not in compiled else 10
        clock[0] += seconds
        compiled.add(frozenset(remedies))
        reported = facts(step_us(set(remedies)), predicted, has_gpu=True)
        return trials.Outcome(Ended(0, seconds), reported, "was stopped" if is_over() else None, [out])

    def advise(traces):
        clock[0] += 8
        return [SimpleNamespace(remedy=remedy) for remedy in predicted]

    def predict(traces, since, remedies):
        return [sum(map(predicted.get, remedies)) / 1000] * 3

    monkeypatch.setattr(trials.Program, "run", run)
    monkeypatch.setattr(arm_runner, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    sandbox = SimpleNamespace(tier=Tier.NONE, replacing=nullcontext)
    runner = arm_runner.ArmRunner(("train",), sandbox, 9, budget_s, Path(), id, began=0)
    options = search.SearchOptions(("train",), (), False, budget_s, 9)
    confirmation = Confirmation(search.Search(options, runner, advise, predict))
    confirmation.search.run()
    confirmation.run()
    confirmation.drop_unless_proven()
    return confirmation, clock[0]


def test_remedies_that_save_nothing_alone_are_tried_together(monkeypatch):
    both = ("channels-last", "autocast")
    confirmation, _ = searched(monkeypatch, lambda arm: 600 if arm == set(both) else 1000, dict.fromkeys(both, 100))
    assert [(attempt.remedies, attempt.outcome) for attempt in confirmation.search.attempts] == [
        *((("channels-last",), "no gain"), (("autocast",), "no gain"), (both, "kept"))
    ]


def test_small_gains_leave_time_for_the_compiler_the_confirmation_and_storing_the_runs(monkeypatch):
    gains = {"pin-memory": 50, "fuse-optimizer": 50, "channels-last": 50, "compile": 400}
    confirmation, seconds = searched(monkeypatch, lambda arm: 1000 - sum(map(gains.get, arm)), gains)
    assert "compile" in arms.remedies_of(confirmation.search.kept) and confirmation.is_proven
    assert seconds + 2 * 8 <= 300


def test_cuda_graphs_are_tried_before_the_compiler_that_they_include(monkeypatch):
    confirmation, _ = searched(monkeypatch, lambda arm: 500 if arm else 1000, {"compile": 200, "cuda-graph": 500})
    assert [attempt.remedies for attempt in confirmation.search.attempts] == [("cuda-graph",)]


def test_a_single_process_that_contradicts_the_prediction_is_repeated(monkeypatch):
    disturbed_us = itertools.chain([1000], itertools.repeat(500))
    confirmation, _ = searched(monkeypatch, lambda arm: next(disturbed_us) if arm else 1000, {"autocast": 500})
    assert arms.remedies_of(confirmation.search.kept) == ("autocast",) and confirmation.is_proven


def test_a_gain_with_no_time_to_confirm_leaves_the_earlier_one(monkeypatch):
    gains = {"autocast": 300, "compile": 400}
    confirmation, seconds = searched(monkeypatch, lambda arm: 1000 - sum(map(gains.get, arm)), gains, budget_s=190)
    assert [attempt.outcome for attempt in confirmation.search.attempts] == ["kept", "no time to confirm"]
    assert confirmation.is_proven and seconds <= 190


def test_a_budget_too_small_to_confirm_keeps_nothing_and_says_what_it_takes(monkeypatch):
    confirmation, seconds = searched(monkeypatch, lambda arm: 500 if arm else 1000, {"autocast": 500}, budget_s=70)
    assert (confirmation.search.kept, seconds <= 70) == ((), True)
    assert [attempt.outcome for attempt in confirmation.search.attempts] == ["no time to confirm"]
    assert confirmation.search.needed_budget_s == 104


def test_the_python_api_returns_the_record_that_it_stores(cli, monkeypatch, capsys):
    stand_in(monkeypatch, lambda command, arm, tasks: facts(500 if arm else 1000, ["autocast"]))
    record = kperf.Database(cli.db).try_("bert.py", remedies="autocast", run="api")
    assert [(change["remedy"], change["outcome"]) for change in record["changes"]] == [("autocast", "kept")]
    assert "The network is not guarded" in capsys.readouterr().err
    assert json.loads(cli("export", "api").stdout)["lines"] == record["lines"]
