"""Advice must be possible to follow: each remedy is worded for its stack, and its PyTorch runs."""

import re
import warnings

import pytest
import torch
import torch.utils.checkpoint

from kperf.analysis import remedies
from kperf.records.steps import ENGINES

OWN = ("pytorch", "trainer", "lightning")
# What Jinja would fill in, spelt out.
FILLED = {
    r'\{\{ "bfloat16" if has_bf16 else "float16" \}\}': ["bfloat16", "float16"],
    r'\{\{ "bf16" if has_bf16 else "fp16" \}\}': ["bf16", "fp16"],
    r'\{\{ "bf16" if has_bf16 else "16" \}\}': ["bf16", "16"],
    r"\{\{ format \}\}": ["torch.channels_last", "torch.channels_last_3d"],
    r'\{\{ optimizer( or "AdamW")? \}\}': ["Adam", "AdamW", "SGD"],
}


def snippets():
    """What stands in backticks and is a call or an assignment."""
    found = set()
    for template in (each for stack in OWN for each in remedies.offered(stack).values()):
        for code in re.findall(r"`([^`]+)`", template):
            pattern = next((each for each in FILLED if re.search(each, code)), None)
            found |= {re.sub(pattern, value, code) for value in FILLED[pattern]} if pattern else {code}
    return sorted(code for code in found if re.match(r"torch\.|[\w.]+(\(| = )", code))


def names(code):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    is_volume = "_3d" in code
    model = (torch.nn.Conv3d if is_volume else torch.nn.Conv2d)(2, 2, 1).to(device)
    q = torch.ones(1, 2, 8, 16, device=device)
    found = {
        "torch": torch,
        "model": model,
        "self": model,
        "optimizer": torch.optim.RMSprop(model.parameters()),
        "batch": torch.ones(2, 2, *[4] * (3 if is_volume else 2), device=device),
        "dataset": list(range(8)),
        "DataLoader": torch.utils.data.DataLoader,
        "values": [q.sum(), q.mean()],
        "token": q,
        "table": torch.ones(4, 2),
        "target": torch.ones(4, 2),
        "source": torch.ones(2, 2),
        "indices": torch.tensor([1, 1]),
        "pinned": torch.empty(q.shape),
    }
    if "TrainingArguments" in code:
        pytest.importorskip("accelerate")
        found["TrainingArguments"] = pytest.importorskip("transformers").TrainingArguments
    if code.startswith("Trainer("):
        found["Trainer"] = pytest.importorskip("lightning").Trainer
    return found | dict.fromkeys("qkv", q)


@pytest.fixture
def _settings():
    cudnn = torch.backends.cudnn
    before = torch.get_float32_matmul_precision(), cudnn.allow_tf32, cudnn.benchmark
    yield
    torch.set_float32_matmul_precision(before[0])
    cudnn.allow_tf32, cudnn.benchmark = before[1:]


@pytest.mark.usefixtures("_settings")
@pytest.mark.parametrize("code", snippets())
def test_a_snippet_runs(code):
    needs_gpu = re.search(r'to\("cuda"|make_graphed|empty\(.*pin_memory|TrainingArguments\((tf32|bf16|fp16)', code)
    if needs_gpu and not torch.cuda.is_available():
        pytest.skip("it needs a GPU")
    scope = names(code)
    with warnings.catch_warnings(action="ignore"):  # of a machine with no GPU, or with few cores
        exec(f"result = None\n{code}" if " = " in code else f"result = {code}", scope)
    assert "result" in scope


def test_there_are_snippets_to_run():
    assert "torch.optim.SGD(model.parameters(), fused=True)" in snippets()
    assert len(snippets()) > 40


@pytest.mark.parametrize(
    "name", re.findall(r'"(\w+)"', re.search(r"optimizer in \((.*?)\)", remedies.offered("pytorch")["cuda-graph"])[1])
)
def test_an_optimizer_that_is_told_to_be_capturable_can_be(name):
    assert getattr(torch.optim, name)([torch.ones(1)], capturable=True).defaults["capturable"]


@pytest.mark.parametrize(
    ("stacks", "foreign"),
    [
        (("jax",), r"torch|cudaStream|CUBLAS|api \}\}"),
        (("hip",), r"CUBLAS|cuDNN|`cuda"),
        (("cuda", "hip"), r"DataLoader|model ="),
        (ENGINES, r"model =|DataLoader|Nsight|torch\.cuda"),
    ],
)
def test_no_stack_is_told_what_only_another_can_do(stacks, foreign):
    for stack in stacks:
        changes = {
            remedy: text for remedy, text in remedies.offered(stack).items() if remedy != "tune" or stack in ENGINES
        }
        assert changes
        assert not [remedy for remedy, text in changes.items() if re.search(foreign, text)]
