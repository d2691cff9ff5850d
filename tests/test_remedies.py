"""Advice must be possible to follow: each remedy is worded for its stack, and its PyTorch code does what it claims."""

import re
import warnings
from types import SimpleNamespace

import pytest
import torch
import torch.utils.checkpoint

from kperf.advice import remedies
from kperf.records.steps import ENGINES

PYTORCH_STACKS = ("pytorch", "trainer", "lightning", "deepspeed")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The values that Jinja can fill in.
FILLED = {
    r'\{\{ "bfloat16" if has_bf16 else "float16" \}\}': ["bfloat16", "float16"],
    r'\{\{ "bf16" if has_bf16 else "fp16" \}\}': ["bf16", "fp16"],
    r'\{\{ "bf16" if has_bf16 else "16" \}\}': ["bf16", "16"],
    r"\{\{ worker_limit or 8 \}\}": ["8"],
    r"\{\{ format \}\}": ["torch.channels_last", "torch.channels_last_3d"],
    r'\{\{ optimizer( or "AdamW")? \}\}': ["Adam", "AdamW", "SGD"],
}


def snippets():
    """Returns the code in backticks that is a call, an assignment or a name in PyTorch."""
    codes = set()
    for stack in PYTORCH_STACKS:
        for template in remedies.offered(stack).values():
            for code in re.findall(r"`([^`]+)`", template):
                pattern = next((pattern for pattern in FILLED if re.search(pattern, code)), None)
                codes |= {re.sub(pattern, value, code) for value in FILLED[pattern]} if pattern else {code}
    return sorted(code for code in codes if re.match(r"torch\.|[\w.]+(\(| = )", code))


def scope_for(code):
    """Returns the names that a snippet may use, in a program that has the problem which the remedy fixes."""
    is_volume = "_3d" in code
    model = (torch.nn.Conv3d if is_volume else torch.nn.Conv2d)(2, 2, 3).to(DEVICE)
    q, k, v = torch.randn(3, 1, 2, 8, 16, device=DEVICE)
    batch = torch.randn(2, 2, *[4] * (3 if is_volume else 2), device=DEVICE)
    scope = {
        "torch": torch,
        "model": model,
        "self": model,
        "optimizer": torch.optim.RMSprop(model.parameters()),
        "batch": batch.double() if code == "batch.float()" else batch.cpu() if ".to(" in code else batch,
        "dataset": list(range(8)),
        "DataLoader": torch.utils.data.DataLoader,
        "values": [torch.tensor(3.0, device=DEVICE), torch.tensor(-4.0, device=DEVICE)],
        "token": q,
        "pinned": torch.zeros(q.shape),
        "table": torch.randn(4, 2),
        "target": torch.zeros(4, 2),
        "source": torch.randn(3, 2),
        "indices": torch.tensor([1, 3, 1]),
        "q": q,
        "k": k,
        "v": v,
    }
    if "zero_grad" in code:
        model.weight.grad = torch.ones_like(model.weight)
    if "TrainingArguments" in code:
        pytest.importorskip("accelerate")
        scope["TrainingArguments"] = pytest.importorskip("transformers").TrainingArguments
    if code.startswith("Trainer("):
        scope["Trainer"] = pytest.importorskip("lightning").Trainer
    return scope


def is_compiled_with(options):
    def check(run):
        compiler = run.model.dynamo_ctx.compiler_config
        return run.model._orig_mod is run.self and all(compiler[name] == value for name, value in options.items())

    return check


def has_memory_format(name, memory_format):
    def check(run):
        tensor = run.model.weight if name == "model" else run.batch
        return tensor.is_contiguous(memory_format=memory_format) and not tensor.is_contiguous()

    return check


def autocasts_to(dtype):
    def check(run):
        with run.result:
            return torch.get_autocast_dtype("cuda") == dtype and (
                DEVICE == "cpu" or run.model(run.batch).dtype == dtype
            )

    return check


def takes_a_fused_step(run):
    weight = run.model.weight.detach().clone()
    run.model(run.batch).sum().backward()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run.result.step()
    is_fused = any(event.name.startswith("aten::_fused_") for event in profile.events())
    return is_fused and not torch.equal(weight, run.model.weight)


def allows_only_flash_attention(run):
    with run.result:
        return torch.backends.cuda.flash_sdp_enabled() and not torch.backends.cuda.math_sdp_enabled()


def equals_causal_attention(run):
    is_future = torch.ones(8, 8, device=DEVICE).triu(1).bool()
    scores = (run.q @ run.k.mT / 4).masked_fill(is_future, -torch.inf)
    return torch.allclose(run.result, scores.softmax(-1) @ run.v, atol=1e-3)


def equals_indexed_accumulation(run):
    return torch.allclose(run.target, torch.zeros(4, 2).index_put_((run.indices,), run.source, accumulate=True))


def replays_a_graph(run):
    with torch.profiler.profile() as profile:
        run.result(run.batch)
    return any("GraphLaunch" in event.name for event in profile.events())


def has_copied_the_token(run):
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return torch.equal(run.pinned, run.token.cpu())


# What must hold after each snippet has run. `run` has the snippet's variables, and its value as `result`.
EFFECTS = {
    "DataLoader(dataset, num_workers=8, pin_memory=True, persistent_workers=True)": lambda run: (
        (run.result.num_workers, run.result.pin_memory, run.result.persistent_workers) == (8, True, True)
    ),
    "DataLoader(dataset, pin_memory=True)": lambda run: run.result.pin_memory,
    "Trainer(detect_anomaly=False)": lambda run: run.result._detect_anomaly is False,
    # On a CPU, Lightning replaces fp16 with bf16.
    'Trainer(precision="16-mixed")': lambda run: run.result.precision.endswith("16-mixed"),
    'Trainer(precision="bf16-mixed")': lambda run: run.result.precision == "bf16-mixed",
    'TrainingArguments(accelerator_config={"non_blocking": True})': lambda run: (
        run.result.accelerator_config.non_blocking
    ),
    "TrainingArguments(bf16=True)": lambda run: run.result.bf16 and not run.result.fp16,
    "TrainingArguments(fp16=True)": lambda run: run.result.fp16 and not run.result.bf16,
    "TrainingArguments(tf32=True)": lambda run: torch.backends.fp32_precision == "tf32",
    "TrainingArguments(dataloader_num_workers=8, dataloader_persistent_workers=True)": lambda run: (
        run.result.dataloader_num_workers == 8 and run.result.dataloader_persistent_workers
    ),
    'TrainingArguments(dataloader_pin_memory=True, accelerator_config={"non_blocking": True})': lambda run: (
        run.result.dataloader_pin_memory and run.result.accelerator_config.non_blocking
    ),
    "TrainingArguments(activation_checkpointing=False)": lambda run: not run.result.activation_checkpointing,
    "TrainingArguments(logging_nan_inf_filter=False)": lambda run: not run.result.logging_nan_inf_filter,
    'TrainingArguments(optim="adamw_torch_fused")': lambda run: run.result.optim.name == "ADAMW_TORCH_FUSED",
    "TrainingArguments(torch_compile=True)": lambda run: run.result.torch_compile_backend == "inductor",
    # The remedy relies on the mode alone turning the compiler on.
    'TrainingArguments(torch_compile_mode="reduce-overhead")': lambda run: run.result.torch_compile,
    # The remedy calls this value the default.
    "TrainingArguments(torch_empty_cache_steps=None)": lambda run: (
        run.result.torch_empty_cache_steps is run.TrainingArguments().torch_empty_cache_steps
    ),
    "batch = batch.contiguous(memory_format=torch.channels_last)": has_memory_format("batch", torch.channels_last),
    "batch = batch.contiguous(memory_format=torch.channels_last_3d)": has_memory_format(
        "batch", torch.channels_last_3d
    ),
    "batch.float()": lambda run: (run.batch.dtype, run.result.dtype) == (torch.float64, torch.float32),
    'batch.to("cuda", non_blocking=True)': lambda run: run.result.is_cuda and torch.equal(run.result.cpu(), run.batch),
    "model = torch.compile(model)": is_compiled_with({"triton.cudagraphs": False}),
    'model = torch.compile(model, mode="max-autotune-no-cudagraphs")': is_compiled_with(
        {"max_autotune": True, "triton.cudagraphs": False}
    ),
    'model = torch.compile(model, mode="reduce-overhead")': is_compiled_with({"triton.cudagraphs": True}),
    "model.to(memory_format=torch.channels_last)": has_memory_format("model", torch.channels_last),
    "model.to(memory_format=torch.channels_last_3d)": has_memory_format("model", torch.channels_last_3d),
    "model.to(torch.bfloat16)": lambda run: {weight.dtype for weight in run.model.parameters()} == {torch.bfloat16},
    "optimizer.step = torch.compile(optimizer.step)": lambda run: hasattr(
        run.optimizer.step, "_torchdynamo_orig_callable"
    ),
    "pinned.copy_(token, non_blocking=True)": has_copied_the_token,
    "table.index_select(0, indices)": lambda run: torch.equal(run.result, run.table[run.indices]),
    "target.index_add_(0, indices, source)": equals_indexed_accumulation,
    "torch._foreach_mul_(values, 0.9)": lambda run: torch.stack(run.values).tolist() == pytest.approx([2.7, -3.6]),
    "torch._foreach_norm(values)": lambda run: torch.stack(run.result).tolist() == [3, 4],
    "torch.arange(8, device=batch.device)": lambda run: run.result.device == run.batch.device,
    'torch.autocast("cuda", torch.bfloat16)': autocasts_to(torch.bfloat16),
    'torch.autocast("cuda", torch.float16)': autocasts_to(torch.float16),
    "torch.autograd.set_detect_anomaly(False)": lambda run: not torch.is_anomaly_enabled(),
    "torch.backends.cuda.enable_cudnn_sdp(False)": lambda run: not torch.backends.cuda.cudnn_sdp_enabled(),
    "torch.compiler.cudagraph_mark_step_begin()": lambda run: (
        torch._inductor.cudagraph_trees.MarkStepBox.mark_step_counter < 0
    ),
    "torch.backends.cudnn.allow_tf32 = True": lambda run: torch._C._get_cudnn_allow_tf32(),
    "torch.backends.cudnn.benchmark = True": lambda run: torch._C._get_cudnn_benchmark(),
    # The remedy tells the user to remove this call, so it only has to exist.
    "torch.cuda.empty_cache()": lambda run: run.result is None,
    "torch.cuda.make_graphed_callables(model, (batch,))": replays_a_graph,
    "torch.empty(batch.shape, pin_memory=True)": lambda run: (
        run.result.is_pinned() and run.result.shape == run.batch.shape
    ),
    "torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION)": allows_only_flash_attention,
    "torch.nn.functional.embedding(indices, table)": lambda run: torch.equal(run.result, run.table[run.indices]),
    "torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)": equals_causal_attention,
    **{
        f"torch.optim.{optimizer}({owner}.parameters(), fused=True)": takes_a_fused_step
        for optimizer in ("Adam", "AdamW", "SGD")
        for owner in ("model", "self")
    },
    'torch.set_float32_matmul_precision("high")': lambda run: torch.backends.cuda.matmul.allow_tf32,
    "model.zero_grad(set_to_none=False)": lambda run: not run.model.weight.grad.any(),
    "torch.stack(values).tolist()": lambda run: run.result == [3, -4],
    "torch.utils.deterministic.fill_uninitialized_memory = False": lambda run: (
        not torch._C._get_deterministic_fill_uninitialized_memory()
    ),
}
BARE_NAMES = [code for code in snippets() if re.fullmatch(r"[\w.]+", code)]


@pytest.fixture
def _slow_settings():
    """Starts from the global settings that the remedies change, so that a snippet with no effect fails."""
    cudnn = torch.backends.cudnn
    precision = torch.get_float32_matmul_precision()
    fills_memory = torch.utils.deterministic.fill_uninitialized_memory
    with cudnn.flags(enabled=True, benchmark=False, allow_tf32=False), torch.autograd.set_detect_anomaly(True, False):
        torch.set_float32_matmul_precision("highest")
        torch.utils.deterministic.fill_uninitialized_memory = True
        yield
        torch.backends.fp32_precision = "none"  # Trainer sets this, after which the older switches refuse to be read
    torch.set_float32_matmul_precision(precision)
    torch.backends.cuda.enable_cudnn_sdp(True)
    torch.utils.deterministic.fill_uninitialized_memory = fills_memory


def test_every_snippet_has_a_check():
    assert sorted([*EFFECTS, *BARE_NAMES]) == snippets()


@pytest.mark.usefixtures("_slow_settings")
@pytest.mark.parametrize("code", EFFECTS)
def test_a_snippet_does_what_its_remedy_claims(code):
    needs_gpu = re.search(r'to\("cuda"|make_graphed|empty\(.*pin_memory|TrainingArguments\((tf32|bf16|fp16)', code)
    if needs_gpu and DEVICE == "cpu":
        pytest.skip("it needs a GPU")
    scope = scope_for(code)
    with warnings.catch_warnings(action="ignore"):  # PyTorch warns on a machine with no GPU, or with few cores
        exec(code if " = " in code else f"result = {code}", scope)
        assert EFFECTS[code](SimpleNamespace(**scope))


@pytest.mark.parametrize("name", BARE_NAMES)
def test_what_a_remedy_names_exists(name):
    value = eval(name, {"torch": torch})
    is_setting = isinstance(value, bool | torch.memory_format)
    assert is_setting or callable(value.checkpoint if name == "torch.utils.checkpoint" else value)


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
