"""Applies remedies from outside the program. Each remedy reports whether it has anything to change, chosen or not."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from . import imports
from .report import Report

Call = Callable[..., Any]
# The environment variables that each remedy unsets.
_VARIABLES = {
    "debugging-off": ("CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_KERNEL"),
    "keep-allocator-cache": ("PYTORCH_NO_CUDA_MEMORY_CACHING",),
}
_CHECKPOINT_OPTIONS = ("use_reentrant", "context_fn", "determinism_check", "debug", "preserve_rng_state", "early_stop")
_FUSABLE_OPTIMIZERS = ("Adam", "AdamW", "SGD")
_MIN_WORKERS = 8
_DYNAMO_BUILDER = "torch._dynamo.variables.builder"
# Models and the lines that use them are looked for in this many steps. After that, looking would slow the timed steps.
DISCOVERY_STEPS = 2


class Patcher:
    def __init__(self, chosen: Collection[str], report: Report) -> None:
        self.chosen = chosen
        self.report = report
        self.prefetched_batches = 0  # a loader seems faster than it is until these are used up
        # For the id of each dataset: the loader arguments that each remedy would set, and the user's line.
        self.loaders: dict[int, tuple[dict[str, Any], str]] = {}
        self.compiled_graphs: Counter[str] = Counter()  # by remedy
        for name, value in list(os.environ.items()):
            if self._should_unset(name, value):
                del os.environ[name]
        imports.wrap(os, "putenv", self._putenv)
        imports.after("torch", self._patch_torch)
        imports.after("torch.utils.checkpoint", lambda module: imports.wrap(module, "checkpoint", self._checkpoint))
        if (
            "store-activations" in chosen
        ):  # otherwise the compiler would recognize the checkpoint by name, and restore it
            imports.after(
                _DYNAMO_BUILDER, lambda module: imports.wrap(module, "is_utils_checkpoint", lambda *arguments: False)
            )

    def _should_apply(self, remedy: str, **figures: Any) -> bool:
        """Reports that the remedy has something to change here, and returns whether it was chosen."""
        if remedy not in self.report.facts["possible"] or self.report.facts["steps"] < DISCOVERY_STEPS:
            self.report.add_site(remedy)
            self.report.mark_possible(remedy, **figures)
        return remedy in self.chosen

    def _should_unset(self, name: str, value: str) -> bool:
        return any(
            name in names and value not in ("", "0") and self._should_apply(remedy, variable=name)
            for remedy, names in _VARIABLES.items()
        )

    def _putenv(self, original: Call, name: Any, value: Any) -> None:
        if not self._should_unset(os.fsdecode(name), os.fsdecode(value)):
            original(name, value)

    def _patch_torch(self, torch: Any) -> None:
        self.torch = torch
        # The compiler calls this once, and does not trace it.
        self.should_store_activations = torch.compiler.assume_constant_result(
            lambda: self._should_apply("store-activations")
        )

        def empty_cache(original: Call) -> None:
            is_in_the_loop = self.report.facts["steps"] > 0
            if not (is_in_the_loop and self._should_apply("keep-allocator-cache", variable=None)):
                original()

        def set_anomaly(original: Call, is_on: bool, *rest: Any) -> None:
            is_from_compiler = rest == (False,)  # the compiler traces with anomaly mode on, but with check_nan=False
            if is_on and not is_from_compiler and self._should_apply("debugging-off", variable=None):
                is_on = False
            original(is_on, *rest)

        for owner in (torch.cuda, torch.cuda.memory, getattr(torch, "accelerator", None)):
            imports.wrap(owner, "empty_cache", empty_cache)
        imports.wrap(torch, "set_anomaly_enabled", set_anomaly)
        imports.wrap(torch.utils.data.DataLoader, "__init__", self._create_loader)
        imports.wrap(torch.utils.data.DataLoader, "__iter__", self._iterate_loader)

    def _checkpoint(self, original: Call, function: Call, *arguments: Any, **options: Any) -> Any:
        if not self.should_store_activations():
            return original(function, *arguments, **options)
        return function(*arguments, **{key: value for key, value in options.items() if key not in _CHECKPOINT_OPTIONS})

    def _create_loader(self, original: Call, *arguments: Any, **options: Any) -> None:
        bound = inspect.signature(original).bind(*arguments, **options)
        dataset = bound.arguments["dataset"]
        workers = bound.arguments.get("num_workers", 0)
        more_workers = min(max(_MIN_WORKERS, 2 * workers), len(os.sched_getaffinity(0)))
        is_patched = id(dataset) in self.loaders and workers >= _MIN_WORKERS  # a framework rebuilds the user's loader
        is_iterable = isinstance(dataset, self.torch.utils.data.IterableDataset)  # each worker would yield all of it
        possible = {}
        if more_workers > workers and not is_patched and not is_iterable:
            possible["loader-workers"] = {"num_workers": more_workers, "persistent_workers": True}
        if self.torch.cuda.is_available() and not bound.arguments.get("pin_memory"):
            possible["pin-memory"] = {"pin_memory": True}
        for remedy, new_arguments in possible.items():
            if remedy in self.chosen:
                bound.arguments.update(new_arguments)
        original(*bound.args, **bound.kwargs)
        self.loaders.setdefault(id(dataset), (possible, imports.user_line()))

    def _iterate_loader(self, original: Call, loader: Any) -> Any:
        """Reports the loader's remedies only now, because a loader that is never used does not matter."""
        possible, line = self.loaders.get(id(loader.dataset), ({}, ""))
        for remedy, figures in possible.items():
            self.report.add_site(remedy, line)
            self.report.mark_possible(remedy, **figures)
        if loader.prefetch_factor:
            self.prefetched_batches = max(self.prefetched_batches, loader.num_workers * loader.prefetch_factor)
        return original(loader)

    def patch_model(self, module: Any, call: Call) -> Call:
        """Applies the remedies to a module that the program calls directly, and returns the function to
        call instead.
        """
        torch = self.torch
        weights = list(module.parameters())
        device = next(weight for weight in weights if not weight.is_meta).device.type
        has_autocast = torch.is_autocast_enabled(device) or hasattr(module, "_original_forward")  # Accelerate sets this
        runs_in_fp32 = any(weight.dtype == torch.float32 for weight in weights) and not has_autocast
        self._patch_checkpointing(module)
        if device == "cuda" and runs_in_fp32 and not self._is_tf32_allowed() and self._should_apply("allow-tf32"):
            torch.set_float32_matmul_precision("high")
        is_compiled = any(hasattr(layer, "_orig_mod") or layer._compiled_call_impl for layer in module.modules())
        if not is_compiled and self._should_apply("compile", is_pytorchs=False):
            call = self._compiled_model(module, call)
        filters = [weight for weight in weights if weight.dim() == 4]
        is_channels_last = all(weight.is_contiguous(memory_format=torch.channels_last) for weight in filters)
        if not is_channels_last and self._should_apply("channels-last"):
            module.to(memory_format=torch.channels_last)
        can_autocast = runs_in_fp32 and (device != "cuda" or torch.cuda.is_bf16_supported(False))
        if can_autocast and self._should_apply("autocast"):
            call = self._with_fp32_outputs(torch.autocast(device, torch.bfloat16)(call))
        return call

    def _patch_checkpointing(self, module: Any) -> None:
        """Clears the `gradient_checkpointing` flags of a Hugging Face model."""
        layers = [layer for layer in module.modules() if hasattr(layer, "gradient_checkpointing")]
        if any(layer.gradient_checkpointing is True for layer in layers) and self._should_apply("store-activations"):
            for layer in layers:
                layer.gradient_checkpointing = False

    def _is_tf32_allowed(self) -> bool:
        # Once a program has set the newer `fp32_precision`, reading the older `allow_tf32` is an error.
        matmul = self.torch.backends.cuda.matmul
        return bool(matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32)

    def _compiled_model(self, module: Any, call: Call) -> Call:
        if not str(getattr(module.forward, "__module__", "")).startswith("torch.nn."):
            return self._compiled("compile", call)
        # The compiler never starts tracing in PyTorch's own classes, such as Sequential, so they need an outer frame.
        self.report.facts["possible"]["compile"]["is_pytorchs"] = True
        return self._compiled("compile", lambda *arguments, **options: call(*arguments, **options))

    def _compiled(self, remedy: str, call: Call) -> Call:
        """Compiles the call and counts its graphs, apart from those of the other remedy and of the program itself."""
        compiled = self.torch.compile(call)
        stats = self.torch._dynamo.utils.counters["stats"]

        @self.torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
        def counting(*arguments: Any, **options: Any) -> Any:
            unclaimed = stats["unique_graphs"] - self.compiled_graphs.total()
            result = compiled(*arguments, **options)
            self.compiled_graphs[remedy] += stats["unique_graphs"] - self.compiled_graphs.total() - unclaimed
            return result

        return counting  # type: ignore[no-any-return]

    def verify_compilation(self) -> None:
        """Withdraws a compile remedy that produced no graph.

        The compiler may be disabled, or may fall back silently.
        """
        for remedy in {"compile", "compile-optimizer"}.intersection(self.chosen):
            if not self.compiled_graphs[remedy]:
                self.report.facts["possible"].pop(remedy, None)

    def _with_fp32_outputs(self, call: Call) -> Call:
        """Casts bf16 outputs back to fp32, which the rest of the program expects."""
        torch = self.torch

        def to_fp32(value: Any) -> Any:
            return value.float() if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16 else value

        return lambda *arguments, **options: torch.utils._pytree.tree_map(to_fp32, call(*arguments, **options))

    def patch_optimizer(self, optimizer: Any, step: Call) -> Call:
        """Applies the remedies to an optimizer just before its first step, and returns the step function to use."""
        name = type(optimizer).__name__
        groups = optimizer.param_groups
        if any(group.get("fused") for group in groups):
            return step
        if (
            name in _FUSABLE_OPTIMIZERS
            and "fused" in groups[0]
            and self._should_apply("fuse-optimizer", optimizer=name)
        ):
            for group in groups:
                group.update(fused=True, foreach=None)
            for weight, state in optimizer.state.items():
                if "step" in state:  # a fused optimizer keeps its step counts on the weights' device
                    state["step"] = state["step"].to(weight.device)
        elif self._should_apply("compile-optimizer"):
            return self._compiled("compile-optimizer", step)
        return step
