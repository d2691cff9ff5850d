"""The remedies that can be applied from outside. Each reports whether it has anything to change, chosen or not."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from . import imports
from .report import Report

Call = Callable[..., Any]
_SWITCHES = {
    "debugging-off": ("CUDA_LAUNCH_BLOCKING", "HIP_LAUNCH_BLOCKING", "AMD_SERIALIZE_KERNEL"),
    "keep-allocator-cache": ("PYTORCH_NO_CUDA_MEMORY_CACHING",),
}
_OF_CHECKPOINT = ("use_reentrant", "context_fn", "determinism_check", "debug", "preserve_rng_state", "early_stop")
_HAS_FUSED = ("Adam", "AdamW", "SGD")
_WORKERS = 8
_BUILDER = "torch._dynamo.variables.builder"


class Changes:
    def __init__(self, chosen: Collection[str], report: Report) -> None:
        self.chosen, self.report = chosen, report
        self.prefetched = 0  # batches that a loader holds ready, which hide its true pace at first
        self.loaders: dict[int, tuple[dict[str, Any], str]] = {}  # by data set: what can change, and the user's line
        self.graphs: Counter[str] = Counter()  # that the compiler made, by remedy
        for name, value in list(os.environ.items()):
            if self._is_switched_off(name, value):
                del os.environ[name]
        imports.wrap(
            os,
            "putenv",
            lambda put, name, value: self._is_switched_off(*map(os.fsdecode, (name, value))) or put(name, value),
        )
        imports.after("torch", self._in_torch)
        imports.after("torch.utils.checkpoint", lambda module: imports.wrap(module, "checkpoint", self._checkpoint))
        if "store-activations" in chosen:  # or the compiler would know the checkpoint by its name, and put it back
            imports.after(_BUILDER, lambda module: imports.wrap(module, "is_utils_checkpoint", lambda *given: False))

    def _does(self, remedy: str, **figures: Any) -> bool:
        if remedy not in self.report.facts["possible"] or self.report.facts["steps"] < 2:
            self.report.site(remedy)
            self.report.possible(remedy, **figures)
        return remedy in self.chosen

    def _is_switched_off(self, name: str, value: str) -> bool:
        return any(
            name in names and value not in ("", "0") and self._does(remedy, variable=name)
            for remedy, names in _SWITCHES.items()
        )

    def _in_torch(self, torch: Any) -> None:
        self.torch = torch
        # The compiler calls this once, and does not trace it.
        self.stores = torch.compiler.assume_constant_result(lambda: self._does("store-activations"))

        def empty_cache(original: Call) -> None:
            is_in_the_loop = self.report.facts["steps"] > 0
            if not (is_in_the_loop and self._does("keep-allocator-cache", variable=None)):
                original()

        def set_anomaly(original: Call, is_on: bool, *rest: Any) -> None:
            is_the_compilers = rest == (False,)  # which traces with it on, but tests for no NaN
            original(is_on and (is_the_compilers or not self._does("debugging-off", variable=None)), *rest)

        for owner in (torch.cuda, torch.cuda.memory, getattr(torch, "accelerator", None)):
            imports.wrap(owner, "empty_cache", empty_cache)
        imports.wrap(torch, "set_anomaly_enabled", set_anomaly)
        imports.wrap(torch.utils.data.DataLoader, "__init__", self._loader)
        imports.wrap(torch.utils.data.DataLoader, "__iter__", self._loading)

    def _checkpoint(self, original: Call, function: Call, *arguments: Any, **options: Any) -> Any:
        if not self.stores():
            return original(function, *arguments, **options)
        return function(*arguments, **{key: value for key, value in options.items() if key not in _OF_CHECKPOINT})

    def _loader(self, original: Call, *arguments: Any, **options: Any) -> None:
        bound = inspect.signature(original).bind(*arguments, **options)
        given, possible = bound.arguments, {}
        workers = min(max(_WORKERS, 2 * given.get("num_workers", 0)), len(os.sched_getaffinity(0)))
        # Each worker would yield all of an iterable data set. A framework builds the user's loader again.
        is_ours = id(given["dataset"]) in self.loaders and given.get("num_workers", 0) >= _WORKERS
        if (
            workers > given.get("num_workers", 0)
            and not is_ours
            and not isinstance(given["dataset"], self.torch.utils.data.IterableDataset)
        ):
            possible["loader-workers"] = {"num_workers": workers, "persistent_workers": True}
        if self.torch.cuda.is_available() and not given.get("pin_memory"):
            possible["pin-memory"] = {"pin_memory": True}
        for remedy in (each for each in possible if each in self.chosen):
            given.update(possible[remedy])
        original(*bound.args, **bound.kwargs)
        self.loaders[id(given["dataset"])] = self.loaders.get(id(given["dataset"])) or (possible, imports.users_line())

    def _loading(self, original: Call, loader: Any) -> Any:
        """Only a loader that is used counts."""
        possible, line = self.loaders.get(id(loader.dataset), ({}, ""))
        for remedy, figures in possible.items():
            self.report.site(remedy, line)
            self.report.possible(remedy, **figures)
        self.prefetched = max(self.prefetched, loader.num_workers * (loader.prefetch_factor or 0))
        return original(loader)

    def model(self, module: Any, call: Call) -> Call:
        """Changes a module that the program calls itself, and returns how to call it."""
        torch, weights = self.torch, list(module.parameters())
        device = next(each for each in weights if not each.is_meta).device.type
        is_wide = any(each.dtype == torch.float32 for each in weights)
        is_cast = torch.is_autocast_enabled(device) or hasattr(module, "_original_forward")  # which Accelerate sets
        if any(getattr(each, "gradient_checkpointing", False) is True for each in module.modules()) and self._does(
            "store-activations"
        ):
            for each in (each for each in module.modules() if hasattr(each, "gradient_checkpointing")):
                each.gradient_checkpointing = False
        # Once a program has used the newer switch, asking the older one is an error.
        matmul = torch.backends.cuda.matmul
        has_tf32 = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
        if device == "cuda" and is_wide and not has_tf32 and not is_cast and self._does("allow-tf32"):
            torch.set_float32_matmul_precision("high")
        is_compiled = any(hasattr(each, "_orig_mod") or each._compiled_call_impl for each in module.modules())
        if not is_compiled and self._does("compile", is_pytorchs=False):
            call = self._compiled_model(module, call)
        filters = [each for each in weights if each.dim() == 4]
        if not all(each.is_contiguous(memory_format=torch.channels_last) for each in filters) and self._does(
            "channels-last"
        ):
            module.to(memory_format=torch.channels_last)
        if (
            is_wide
            and not is_cast
            and (device != "cuda" or torch.cuda.is_bf16_supported(False))
            and self._does("autocast")
        ):
            call = self._widened(torch.autocast(device, torch.bfloat16)(call))
        return call

    def _compiled_model(self, module: Any, call: Call) -> Call:
        """The compiler never starts in PyTorch's own classes, such as Sequential, so those need a frame around them."""
        if not str(getattr(module.forward, "__module__", "")).startswith("torch.nn."):
            return self._compiled("compile", call)
        self.report.facts["possible"]["compile"]["is_pytorchs"] = True
        return self._compiled("compile", lambda *arguments, **options: call(*arguments, **options))

    def _compiled(self, remedy: str, call: Call) -> Call:
        """Counts the graphs made in its calls, so that neither the other remedy's nor the program's vouch for it."""
        compiled, stats = self.torch.compile(call), self.torch._dynamo.utils.counters["stats"]

        @self.torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
        def counting(*arguments: Any, **options: Any) -> Any:
            unclaimed = stats["unique_graphs"] - self.graphs.total()
            result = compiled(*arguments, **options)
            self.graphs[remedy] += stats["unique_graphs"] - self.graphs.total() - unclaimed
            return result

        return counting  # type: ignore[no-any-return]

    def verify(self) -> None:
        """The compiler may be turned off, or give up in silence."""
        for remedy in {"compile", "compile-optimizer"}.intersection(self.chosen):
            if not self.graphs[remedy]:
                self.report.facts["possible"].pop(remedy, None)

    def _widened(self, call: Call) -> Call:
        """The program goes on with the results as it did, in 32 bits."""
        torch = self.torch

        def widen(value: Any) -> Any:
            return value.float() if isinstance(value, torch.Tensor) and value.dtype == torch.bfloat16 else value

        return lambda *arguments, **options: torch.utils._pytree.tree_map(widen, call(*arguments, **options))

    def optimizer(self, optimizer: Any, step: Call) -> Call:
        """Changes an optimizer just before its first step, and returns how to take a step."""
        name, groups = type(optimizer).__name__, optimizer.param_groups
        is_fused = any(group.get("fused") for group in groups)
        if (
            name in _HAS_FUSED
            and "fused" in groups[0]
            and not is_fused
            and self._does("fuse-optimizer", optimizer=name)
        ):
            for group in groups:
                group.update(fused=True, foreach=None)
            for weight, state in ((weight, state) for weight, state in optimizer.state.items() if "step" in state):
                state["step"] = state["step"].to(weight.device)
        elif not is_fused and self._does("compile-optimizer"):
            return self._compiled("compile-optimizer", step)
        return step
