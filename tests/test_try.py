"""`kperf try`, with real processes on CPU PyTorch. The scripts sleep, so that a remedy's gain is beyond any noise."""

import gzip
import itertools
import json
import subprocess
import sys
import venv
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from kperf.advice import remedies
from kperf.gpu.inside.compiling import Compiler
from kperf.gpu.inside.remedies import Patcher
from kperf.gpu.inside.report import Report
from kperf.runner.processes import Ended
from kperf.runner.sandbox import session
from kperf.runner.try_ import numeric_error, patch, search, trials
from tests.support import DEMO, write

HEAD = "import atexit, os, shutil, time, torch\nmodel = torch.nn.Linear(4, 4)\n"
LOOP = """
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=True)
for step in range(10**9):
    model(torch.ones(4)).sum().backward()
    optimizer.step()
"""
TRAIN = """import time, torch
from torch.utils.checkpoint import checkpoint

class Slow(torch.nn.Linear):
    def forward(self, x):
        return checkpoint(lambda x: time.sleep(0.03) or super(Slow, self).forward(x), x, use_reentrant=False)

model = Slow(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, fused=True)
while True:
    model(torch.randn(8, 4)).square().sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), "model.pt")
"""


def script(text, name="train.py"):
    return [sys.executable, str(write(Path(name).absolute(), text))]


def once(command, remedies=(), trace=False, timeout_s=100):
    (out := Path(f"out{len(list(Path().glob('out*')))}").absolute()).mkdir()
    with session.opened() as sandbox:
        program = trials.Program(command, sandbox, timeout_s)
        return program.run(out, out.with_suffix(".log"), remedies, ["trace" if trace else "time"])


def test_it_keeps_what_wins_and_hands_over_a_patch_that_it_has_timed(cli, monkeypatch):
    monkeypatch.setattr(search.Search, "_can_repeat", lambda *given: False)
    write(Path("model.pt"), "precious")
    result = cli("try", "--patch", "faster.patch", "--", *script(TRAIN))
    assert "rounds of the patched script against the original" in result.stdout
    assert "--- a/train.py" in result.stdout
    assert "Call the function directly" not in result.stdout  # the diff holds that change
    assert "    -        return checkpoint(" in result.stdout
    assert [line.split(".")[0] for line in result.stderr.splitlines()[:2]] == [
        "The program really runs, a few steps at a time",
        "The network is not guarded",
    ]
    [change] = json.loads(cli("export", "train").stdout)["changes"]
    assert (change["remedy"], change["outcome"]) == ("store-activations", "kept")
    assert change["measured_us"] == pytest.approx(30_000, rel=0.5)
    assert (change["output_change"], change["gradient_change"]) == (0, 0)
    assert [row["run"] for row in cli.rows("runs")] == ["train", "train.before", "train.after"]
    assert "    -        return checkpoint(" in cli("experiment", "show", "train").stdout
    assert (Path("model.pt").read_text(), Path("train.py").read_text()) == ("precious", TRAIN)
    subprocess.run(["git", "apply", "faster.patch"], check=True)
    assert "checkpoint(" not in Path("train.py").read_text()


def test_a_patch_never_replaces_another_kind_of_file(cli):
    assert "train.py exists and is not a patch" in cli.refuses("try", "--patch", "train.py", "--", *script(TRAIN))


def test_trackers_are_off_and_no_worker_is_left():
    write(Path("wandb.py"), "def init(mode='online'):\n    assert mode == 'disabled'\n")
    text = """
import wandb
wandb.init(mode="online")
atexit.register(lambda: print("exited"))
torch.jit.trace(model, torch.ones(4))
batches = iter(torch.utils.data.DataLoader(range(99), num_workers=2))
next(batches)
print(os.getpid(), batches._workers[0].pid, flush=True)
"""
    assert once(script(HEAD + text + LOOP)).problem is None
    assert_ended(Path("out0.log").read_text().splitlines()[-1])


def assert_ended(pids):
    left = [psutil.Process(pid) for pid in map(int, pids.split()) if psutil.pid_exists(pid)]
    assert {each.status() for each in left} <= {psutil.STATUS_ZOMBIE}


@pytest.mark.parametrize(
    ("stack", "text"),
    [
        (
            "trainer",
            """import transformers as hf
class Net(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": super().forward(x).sum()}
options = hf.TrainingArguments("saved", save_steps=1, save_total_limit=1, max_steps=10**6, report_to="wandb")
hf.Trainer(Net(4, 4), options, train_dataset=[{"x": torch.ones(4), "labels": 1}] * 64).train()
""",
        ),
        (
            "lightning",
            """import lightning
class Net(lightning.LightningModule):
    def training_step(self, batch):
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
net = Net()
net.net = model
lightning.Trainer(default_root_dir="saved", max_epochs=-1).fit(net, torch.utils.data.DataLoader(torch.ones(3, 4)))
""",
        ),
    ],
    ids=["trainer", "lightning"],
)
def test_frameworks_are_known_and_leave_their_checkpoints_alone(stack, text):
    Path("saved").mkdir()
    write(Path("saved/checkpoint-0/model.pt"), "precious")
    outcome = once(script(HEAD + text), ["autocast"])
    assert (outcome.problem, outcome.facts["stack"], "autocast" in outcome.facts["possible"]) == (None, stack, True)
    assert "train.py:" in outcome.facts["sites"]["trainer"][0]
    assert [str(path) for path in Path("saved").rglob("*")] == ["saved/checkpoint-0", "saved/checkpoint-0/model.pt"]


def test_an_inference_loop_is_traced_in_another_environment_behind_a_wrapper(monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create("other", symlinks=True)
    packages = next(Path("other").glob("lib/*/site-packages"))
    for each in Path(torch.__file__).parents[1].iterdir():
        if "kperf" not in each.name:
            (packages / each.name).symlink_to(each)
    text = (
        "import importlib.util\nassert not importlib.util.find_spec('kperf')\nwhile True:\n    model(torch.ones(4))\n"
    )
    script(HEAD + text, "serve.py")
    [trace] = once(["sh", "-c", "other/bin/python -m serve; touch after"], trace=True).traces
    events = json.loads(trace.read_text())["traceEvents"]
    assert sum(each.get("name") == "aten::linear" and each["args"]["Input Dims"][0] == [4] for each in events) == 4
    assert any("serve.py" in each.get("name", "") for each in events) and not Path("after").exists()


@pytest.mark.parametrize(("steps", "is_timed"), [(10**9, True), (12, False), (8, False)])
def test_a_trace_states_the_timed_step_and_a_short_program_still_gets_one(steps, is_timed):
    command = script(HEAD + LOOP.replace("10**9", str(steps)) + "    time.sleep(0.01)")
    (out := Path("out").absolute()).mkdir()
    with session.opened() as sandbox:
        outcome = trials.Program(command, sandbox, 100).timed_and_traced(out, Path("log"))
    stated_ns = json.loads(outcome.traces[0].read_text()).get("kperfTimedStepNs")
    assert stated_ns == (round(1e3 * outcome.step_us) if is_timed else None)


def test_trials_share_their_bytecode_where_python_would_keep_none(monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    write(Path("layers.py"), "")
    with session.opened() as sandbox:
        trials.Program(script("import layers"), sandbox, 100).run(Path(), Path("log"), (), ["time"])
        assert list(sandbox.disk.shared.rglob("layers.*.pyc"))
    assert not sandbox.disk.shared.exists() and not Path("__pycache__").exists()


def test_torchrun_gives_a_trace_for_each_rank_though_a_wrapper_resets_the_path(monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    script(
        HEAD
        + "torch.distributed.init_process_group('gloo')\nmodel = torch.nn.parallel.DistributedDataParallel(model)"
        + LOOP
    )
    outcome = once(
        ["sh", "-c", "PYTHONPATH=. torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 train.py"],
        trace=True,
    )
    assert [path.name[:5] for path in outcome.traces] == ["rank0", "rank1"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (["sleep", "100"], "the program took no step for 1 s"),
        (["true"], "the program ended without a step"),
        ([sys.executable, "-c", "1 / 0"], "crashed: it failed with status 1: ZeroDivisionError"),
    ],
)
def test_a_program_without_steps_is_refused_in_time(cli, command, message):
    assert message in cli.refuses("try", "--timeout", 1, "--", *command)


def test_an_exception_is_shown_though_a_wrapper_discards_the_output_and_the_status(cli):
    script("import torch\n\nraise KeyError('lr')")
    said = cli.refuses("try", "--", "sh", "-c", f"{sys.executable} train.py > train.log 2>&1; true")
    assert "the program crashed: it raised an exception: KeyError: 'lr'." in said
    assert 'train.py", line 3' in said


def test_the_command_line_is_stored_without_its_secrets(cli):
    python, path = script(HEAD + "print(os.environ['HF_TOKEN'], flush=True)" + LOOP)
    cli("try", "--budget", 0, "--", "sh", "-c", f"HF_TOKEN=one/s3cr3t {python} {path}")
    assert [row["run"] for row in cli.rows("runs")] == ["train", "train.before"]
    written = [file for file in Path().rglob("*") if file.is_file()]
    assert Path("test.db") in written
    assert [file for file in written if b"s3cr3t" in file.read_bytes()] == []


def test_a_python_that_ignores_pythonpath_is_entered_through_the_sandbox():
    python, path = script(HEAD + LOOP)
    assert once(["env", "-i", python, "-I", path]).problem is None
    assert not list(Path(torch.__file__).parents[1].glob("kperf_inside*"))


def test_a_python_that_kperf_cannot_enter_is_stopped(cli):
    command = [sys.executable, "-I", "-c", "import torch, time; time.sleep(99)"]
    assert "kperf cannot get inside" in cli.refuses("try", "--no-sandbox", "--", *command)


def test_remedies_take_effect_together_and_the_numerics_show_it():
    text = """
os.environ["CUDA_LAUNCH_BLOCKING"] = "1"
torch.autograd.set_detect_anomaly(True)
model = torch.nn.Conv2d(3, 8, 3)
optimizer = torch.optim.Adam(model.parameters())
for number, batch in enumerate(torch.utils.data.DataLoader(torch.randn(1, 3, 9, 9).expand(10**6, -1, -1, -1))):
    (result := model(batch)).square().sum().backward()
    optimizer.step()
    torch.cuda.empty_cache()
    if number == 2:
        print("seen", torch.is_anomaly_enabled(), model.weight.is_contiguous(), optimizer.param_groups[0]["fused"], result.dtype, flush=True)
        os.system("echo blocking $CUDA_LAUNCH_BLOCKING.")
"""
    chosen = ["debugging-off", "channels-last", "fuse-optimizer", "autocast", "keep-allocator-cache"]
    before, after = (once(script(HEAD + text), each).facts for each in ((), chosen))
    logs = [path.read_text() for path in sorted(Path().glob("out*.log"))]
    assert "seen True True None torch.float32\nblocking 1." in logs[0]
    assert "seen False False True torch.float32\nblocking ." in logs[1]
    assert after["possible"].keys() >= set(chosen) and "allow-tf32" not in after["possible"]
    assert all(1e-4 < numeric_error.relative_error(name, before, after) < 0.03 for name in ("outputs", "gradients"))


def test_every_model_and_optimizer_is_named_and_a_changed_update_shows_in_the_outputs():
    text = """
head = torch.nn.Linear(4, 4)
first = torch.optim.SGD(model.parameters(), lr=0.01)
second = torch.optim.SGD(head.parameters(), lr=0.01)
first.param_groups[0]["lr"] = float(os.environ["RATE"])
while True:
    hidden = model(torch.ones(4))
    head(hidden).sum().backward()
    second.step(), first.step()
"""
    before, after = (once(["env", f"RATE={rate}", *script(HEAD + text)]).facts for rate in (0.01, 0.5))
    lines = {what: [site.rpartition(":")[2] for site in before["sites"][what]] for what in ("model", "optimizer")}
    assert lines == {"model": ["9", "10"], "optimizer": ["5", "6"]}
    assert numeric_error.relative_error("outputs", before, after) > 0.01


def test_kperf_does_not_trip_over_unusual_models():
    text = """
import dataclasses
torch.backends.fp32_precision = "tf32"
torch.nn.Linear(4, 4, device="meta")(torch.ones(4, device="meta"))
Result = dataclasses.make_dataclass("Result", ["value"])
class Net(torch.nn.LazyLinear):
    cls_to_become = None
    def forward(self, x):
        return Result(super().forward(x))
net = Net(4)
net(torch.ones(4))
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
torch.vmap(model)(torch.ones(3, 4))
while True:
    net(torch.ones(4)).value.sum().backward()
    model(torch.nested.nested_tensor([torch.ones(2, 4), torch.ones(3, 4)]))
    optimizer.step()
"""
    outcome = once(script(HEAD + text))
    assert outcome.problem is None
    assert [size for step in outcome.facts["numerics"]["outputs"] for size, _ in step] == [4]


@pytest.mark.parametrize("is_off", [False, True])
def test_compile_reaches_pytorchs_own_classes_or_says_that_it_took_no_effect(monkeypatch, is_off):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", str(int(is_off)))
    text = "import functools\ntorch.compile = functools.partial(torch.compile, backend='eager')\n"
    possible = once(script(HEAD + text + "model = torch.nn.Sequential(model)" + LOOP), ["compile"]).facts["possible"]
    assert ("compile" in possible) != is_off
    assert is_off or "`model = torch.compile(model)`" in remedies.edit("compile", "pytorch", possible["compile"])[1]


def test_a_compiled_optimizer_does_not_vouch_for_a_model_that_the_compiler_skips():
    text = """import functools
torch.compile = functools.partial(torch.compile, backend="eager")
class Net(torch.nn.Linear):
    @torch.compiler.disable
    def forward(self, x):
        return super().forward(x)
model = Net(4, 4)
"""
    command = script(HEAD + text + LOOP.replace("SGD", "RMSprop").replace(", fused=True", ""))
    possible = once(command, ["compile-optimizer", "compile"]).facts["possible"]
    assert ("compile-optimizer" in possible, "compile" in possible) == (True, False)


def test_the_compiler_does_not_put_a_checkpoint_back():
    text = """
from torch.utils.checkpoint import checkpoint
def show(graph, inputs):
    print("compiled", "checkpoint" in graph.code, flush=True)
    return graph.forward
class Net(torch.nn.Linear):
    @torch.compile(backend=show)
    def forward(self, x):
        return checkpoint(torch.sin, x @ self.weight, use_reentrant=False)
model = Net(4, 4)
"""
    assert "store-activations" in once(script(HEAD + text + LOOP), ["store-activations"]).facts["possible"]
    assert [line for line in Path("out0.log").read_text().splitlines() if "compiled" in line] == ["compiled False"]


@pytest.mark.parametrize(
    ("pattern", "said", "runs"),
    [
        ("bert-fp32.json.gz", "1. The model runs in 32-bit precision", 1),
        ("late-loader/*.json.gz", "1. The other ranks wait", 4),
    ],
)
def test_profile_stores_an_untouched_programs_traces_and_ends_with_its_findings(cli, monkeypatch, pattern, said, runs):
    """The process is stood in for, with a GPU's recorded traces."""
    padding = (b" " * size for size in itertools.count())  # so that no two captures are one file

    def run(program, out, log, remedies, tasks, is_over):
        assert (list(program.command), tasks) == (["python", "bert.py"], ["time", "trace"])
        texts = [gzip.decompress(path.read_bytes()) + next(padding) for path in sorted(DEMO.glob(pattern))]
        traces = [write(out / f"rank{rank}.json", text) for rank, text in enumerate(texts)]
        return trials.Outcome(Ended(0, 0.1), {"has_gpu": True}, None, traces)

    monkeypatch.setattr(trials.Program, "run", run)
    for times in (1, 2):
        assert cli("profile", "--torch", "--", "python", "bert.py").stdout.count(said) == 1
        assert [row["run"][:4] for row in cli.rows("runs")] == ["bert"] * runs * times


LOADER = """
class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6
    def __getitem__(self, index):
        time.sleep(0.02)
        return torch.ones(4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for batch in torch.utils.data.DataLoader(Slow(), num_workers=1):
    model(batch).sum().backward()
    optimizer.step()
"""


def test_the_wait_for_the_loader_is_timed_and_the_trace_shows_it_too():
    (out := Path("out").absolute()).mkdir()
    with session.opened() as sandbox:
        outcome = trials.Program(script(HEAD + LOADER), sandbox, 100).timed_and_traced(out, Path("log"))
    trace = json.loads(outcome.traces[0].read_text())
    assert (trace["kperfLoaderWorkers"], trace["kperfLoaderWaitNs"] > trace["kperfTimedStepNs"] / 2) == (1, True)
    # Starting the profiler refills the queue, so that the first steps after it do not wait.
    steps_us = [event["dur"] for event in trace["traceEvents"] if event.get("name", "").startswith("ProfilerStep")]
    assert sum(steps_us) > 3 * 20_000


def test_an_optimizer_that_steps_for_each_group_counts_once():
    text = HEAD + LOOP + "    optimizer.step()\n    time.sleep(0.02)\n"
    assert once(script(text)).step_us > 20_000


def test_the_first_request_of_generate_is_not_timed():
    text = """
import transformers as hf
sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, vocab_size=16)
llama = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, eos_token_id=None))
cold_steps = iter(range(40))
llama.lm_head.register_forward_pre_hook(lambda *given: time.sleep(0 if next(cold_steps, None) is None else 0.06))
while True:
    llama.generate(torch.ones(1, 2, dtype=torch.long), max_new_tokens=40)
"""
    outcome = once(script(HEAD + text))
    assert (outcome.problem, outcome.step_us < 40_000, "compile" in outcome.facts["possible"]) == (None, True, False)


def test_results_are_compared_with_dropout_off():
    text = """
torch.manual_seed(0)
layer = torch.nn.TransformerEncoderLayer(16, 2, 16, dropout=0.5)
model = torch.nn.Sequential(torch.nn.Linear(4, 16), layer, torch.nn.Dropout(0.5), torch.nn.Linear(16, 4))
torch.rand(int(os.environ["DRAWN"]))
"""
    command = script(HEAD + text + LOOP.replace("ones(4)", "ones(3, 4)"))
    with session.opened() as sandbox:
        programs = [trials.Program(["env", f"DRAWN={drawn}", *command], sandbox, 100) for drawn in (1, 99)]
        before = programs[0].run(Path(), Path("log"), (), ["check"]).facts
        after = programs[1].run(Path(), Path("log"), ["autocast"], ["check"]).facts
    assert 0 < numeric_error.relative_error("outputs", before, after) < 0.03
    assert numeric_error.problem(before, after) is None


def test_the_programs_own_options_are_reported_without_their_values():
    text = """import argparse
parser = argparse.ArgumentParser()
parser.add_argument("-j", "--workers", type=int, default=0)
parser.add_argument("--amp", action="store_true")
parser.add_argument("--password")
parser.parse_args()
"""
    options = once([*script(HEAD + text + LOOP), "--password", "hunter2"]).facts["options"]
    assert (options["workers"]["flag"], options["amp"]["is_switch"]) == ("--workers", True)
    assert "hunter2" not in json.dumps(options)


def test_a_checkpoint_option_of_a_later_release_is_not_passed_on():
    def checkpoint(function, *arguments, use_reentrant=None, newer_option=False, **options):
        raise AssertionError

    module = SimpleNamespace(checkpoint=checkpoint)
    patcher = object.__new__(Patcher)
    patcher.should_store_activations = lambda: True
    patcher._patch_checkpoint(module)
    assert module.checkpoint(dict, use_reentrant=False, newer_option=True, scale=2) == {"scale": 2}


@pytest.mark.parametrize(
    ("body", "submodule"),
    [
        (torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.ReLU()), "body"),
        (torch.nn.TransformerEncoder(torch.nn.TransformerEncoderLayer(4, 1, 4), 2, None, False), "body.layers.*"),
    ],
)
def test_cuda_graphs_leave_out_the_part_of_a_model_that_keeps_a_tensor(body, submodule):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.body = body
            self.head = torch.nn.Linear(4, 4)

        def forward(self, x):
            self.mask = torch.ones(4)
            return self.head(self.body(x * self.mask))

    report = Report(Path())
    facade = SimpleNamespace(Tensor=torch.Tensor, nn=torch.nn)  # with no `compile` to wrap
    compiler = Compiler(facade, lambda remedy, **figures: report.mark_possible(remedy, **figures), report, {})
    model = Model()
    compiler.patch_model(model, model.forward, is_on_gpu=True)(torch.ones(1, 4))
    assert report.facts["possible"]["cuda-graph"] == {
        "has_own_compile": False,
        "is_pytorchs": True,
        "submodule": submodule,
    }


def test_a_step_is_marked_once_though_it_calls_several_models():
    text = """import torch
generator, critic = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(critic.parameters(), lr=0.01)
with torch.no_grad():
    critic(torch.zeros(4))
while True:
    real = critic(torch.ones(4))
    fake = generator(torch.ones(4))
    (critic(fake) - real).backward()
    optimizer.step()
"""
    facts = once(script(text)).facts
    facts["possible"]["cuda-graph"] = {"submodule": ""}
    [patched] = patch.write(["cuda-graph"], facts, Path.cwd()).files.values()
    lines = [line.strip() for line in patched.decode().splitlines()]
    marked = [line for previous, line in itertools.pairwise(lines) if "mark_step_begin" in previous]
    assert marked == ["graphed(critic)(torch.zeros(4))", "real = graphed(critic)(torch.ones(4))"]
