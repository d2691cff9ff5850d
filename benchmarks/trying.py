"""`kperf try` on whole scripts, and then the scripts with its lines written in. It needs a GPU.

python benchmarks/trying.py BUDGET NAME ...
"""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from kperf.runner.sandbox import session
from kperf.runner.try_ import trials

SCRIPTS = Path(__file__).parent.absolute() / "programs/scripts"
AUTOCAST = 'with torch.autocast("cuda", torch.bfloat16): '
TF32 = ("import torch\n", 'import torch\ntorch.set_float32_matmul_precision("high")\n')
# What the printed lines come to in each script: some text, and what takes its place.
EDITS = {
    "pictures": {
        "loader-workers": ("shuffle=True", "shuffle=True, num_workers=8, persistent_workers=True"),
        "pin-memory": ("shuffle=True", "shuffle=True, pin_memory=True"),
        "autocast": ("loss = torch", f"{AUTOCAST}loss = torch"),
        "channels-last": ("    optimizer = ", "    model.to(memory_format=torch.channels_last)\n    optimizer = "),
        "fuse-optimizer": ("lr=1e-4", "lr=1e-4, fused=True"),
        "compile": ("    for epoch", "    model.compile()\n    for epoch"),
    },
    "finetune": {
        "autocast": ("logging_steps", "bf16=True, logging_steps"),
        "loader-workers": (
            "logging_steps",
            "dataloader_num_workers=8, dataloader_persistent_workers=True, logging_steps",
        ),
        "store-activations": ("gradient_checkpointing=True", "gradient_checkpointing=False"),
        "compile": ("logging_steps", "torch_compile=True, logging_steps"),
    },
    "module": {
        "autocast": ("max_epochs", 'precision="bf16-mixed", max_epochs'),
        "loader-workers": ("batch_size=64", "batch_size=64, num_workers=8, persistent_workers=True"),
        "pin-memory": ("batch_size=64", "batch_size=64, pin_memory=True"),
        "debugging-off": ("detect_anomaly=True, ", ""),
        "fuse-optimizer": ("lr=1e-4", "lr=1e-4, fused=True"),
        "compile": (
            "\n\n    def training_step",
            "\n        self.net = torch.compile(self.net)\n\n    def training_step",
        ),
    },
    "embed": {
        "autocast": ("vectors = ", f"{AUTOCAST}vectors = "),
        "keep-allocator-cache": ("torch.cuda.empty_cache()", ""),
        "compile": ("texts = ", "model = torch.compile(model)\ntexts = "),
    },
    "recomputed": {
        "store-activations": ("checkpoint(block, x, use_reentrant=False)", "block(x)"),
        "fuse-optimizer": ("lr=1e-5", "lr=1e-5, fused=True"),
        "compile-optimizer": (
            "for _ in range(100",
            "optimizer.step = torch.compile(optimizer.step)\nfor _ in range(100",
        ),
        "compile": ("optimizer = ", "model.compile()\noptimizer = "),
    },
}


def written_ms(name, kept, folder):
    text = (SCRIPTS / f"{name}.py").read_text()
    for old, new in (TF32 if remedy == "allow-tf32" else EDITS[name][remedy] for remedy in kept):
        assert old in text, old
        text = text.replace(old, new, 1)
    (script := folder / "edited.py").write_text(text)
    steps_us, log = [], folder / "edited.log"
    with session.opened() as sandbox:
        for number in range(3):
            (out := folder / f"edited-{number}").mkdir()
            outcome = trials.Program([sys.executable, str(script)], sandbox, 120).run(out, log, (), ["time"])
            steps_us.append(trials.required(outcome, log).step_us)
            print("Written in, the blocks of steps took", outcome.facts["blocks_us"], file=sys.stderr)
    return statistics.geometric_mean(steps_us) / 1e3


def row(name, budget, folder):
    began = time.perf_counter()
    line = [sys.executable, "-m", "kperf", "try", "--budget", budget, "--", sys.executable, SCRIPTS / f"{name}.py"]
    subprocess.run(line, cwd=folder, stdout=sys.stderr, check=True)
    seconds = time.perf_counter() - began
    record = json.loads(next(folder.glob("kperf-traces/*/record.json")).read_text())
    if not (kept := [each for each in record["changes"] if each["outcome"] == "kept"]):
        return f"| {name} | none | | | | | {seconds:.0f} |"
    remedies, after = kept[-1]["arm"].split(" + "), kept[-1]["step_us"] / 1e3
    before = after + sum(each["measured_us"] for each in kept) / 1e3
    figures = f"{before:.1f} | {after:.1f} | {before / after:.2f}× | {written_ms(name, remedies, folder):.1f}"
    return f"| {name} | {', '.join(remedies)} | {figures} | {seconds:.0f} |"


if __name__ == "__main__":
    print(
        "| Script | Kept | Before ms | After ms | Speed-up | Written in, ms | Seconds |\n|---|---|--:|--:|--:|--:|--:|"
    )
    for name in sys.argv[2:]:
        with tempfile.TemporaryDirectory() as scratch:
            print(row(name, sys.argv[1], Path(scratch)), flush=True)
