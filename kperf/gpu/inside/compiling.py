"""Applies the remedies that use torch.compile, with or without CUDA graphs."""

import sys
import traceback
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import imports, torch_facts
from .report import Report

Call = Callable[..., Any]
REMEDIES = ("compile", "compile-optimizer", "cuda-graph")
_GRAPH_MODE = "reduce-overhead"


class Compiler:
    def __init__(self, torch: Any, should_apply: Callable[..., bool], report: Report, known: dict[str, Any]) -> None:
        """`known` holds the figures of each remedy, as the unmodified program reported them."""
        self.torch = torch
        self.should_apply = should_apply
        self.report = report
        self.graph_figures: dict[str, Any] = known.get("cuda-graph", {})
        self.graphs: Counter[str] = Counter()  # by remedy
        self.has_own_graphs = False  # the program's own call of torch.compile was given CUDA graphs
        self.is_calling = False
        imports.wrap(torch, "compile", self._programs_compile)

    def _programs_compile(self, original: Call, *arguments: Any, **options: Any) -> Any:
        is_default = options.get("mode") in (None, "default") and not options.get("options")
        uses_inductor = options.get("backend", "inductor") == "inductor" and not options.get("disable")
        is_users = not self.is_calling and (_is_called_by_user() or self.report.facts["stack"] == "trainer")
        can_use_graphs = is_users and is_default and uses_inductor and self.torch.cuda.is_available()
        if can_use_graphs and self.should_apply("cuda-graph", has_own_compile=True, is_pytorchs=False, submodule=""):
            options["mode"] = _GRAPH_MODE
            self.has_own_graphs = True
        return original(*arguments, **options)

    def patch_model(self, module: Any, call: Call, is_on_gpu: bool) -> Call:
        """Returns the function to call in place of the module's."""
        if any(hasattr(layer, "_orig_mod") or layer._compiled_call_impl for layer in module.modules()):
            return self._with_step_marks(module, call) if self.has_own_graphs else call
        is_pytorchs = torch_facts.is_pytorchs(module)
        should_compile = self.should_apply("compile", is_pytorchs=is_pytorchs)
        figures = {"is_pytorchs": is_pytorchs, "submodule": "", **self.graph_figures, "has_own_compile": False}
        if is_on_gpu and self.should_apply("cuda-graph", **figures):
            if not figures["submodule"]:
                graphed = self._compiled_module("cuda-graph", module, call, mode=_GRAPH_MODE)
                return self._with_step_marks(module, graphed)
            for part in _parts(module, figures["submodule"]):
                part._compiled_call_impl = self._compiled_module("cuda-graph", part, part._call_impl, mode=_GRAPH_MODE)
            return self._with_step_marks(module, call)
        if should_compile:
            return self._compiled_module("compile", module, call)
        return self._watching_state(module, call) if is_on_gpu else call

    def _with_step_marks(self, module: Any, call: Call) -> Call:
        """Tells the CUDA graphs that the outputs of the previous step are no longer needed."""

        def marked(*arguments: Any, **options: Any) -> Any:
            if self.report.places.opens_step(module):
                self.torch.compiler.cudagraph_mark_step_begin()
            return call(*arguments, **options)

        return marked

    def _watching_state(self, module: Any, call: Call) -> Call:
        """Finds out whether the first call leaves a tensor in the model, which the next replay would overwrite."""
        is_first = True

        def watched(*arguments: Any, **options: Any) -> Any:
            nonlocal is_first
            if not is_first:
                return call(*arguments, **options)
            is_first = False
            before = self._kept_tensors(module)
            result = call(*arguments, **options)
            stateful = {layer for (layer, _, _) in self._kept_tensors(module).keys() - before.keys()}
            if stateful and "cuda-graph" in self.report.facts["possible"]:
                self._graph_a_stateless_part(module, stateful)
            return result

        return watched

    def _kept_tensors(self, module: Any) -> dict[tuple[Any, str, int], Any]:
        """The values keep the tensors alive, so that no id is used twice."""
        return {
            (layer, name, id(value)): value
            for layer in module.modules()
            for name, value in (*vars(layer).items(), *layer._buffers.items())
            if isinstance(value, self.torch.Tensor)
        }

    def _graph_a_stateless_part(self, module: Any, stateful: set[Any]) -> None:
        containers = self.torch.nn.ModuleList | self.torch.nn.ModuleDict
        parts = {
            name: layer
            for name, layer in module.named_modules()
            if not isinstance(layer, containers) and stateful.isdisjoint(layer.modules())
        }
        possible = self.report.facts["possible"]
        if not parts:
            del possible["cuda-graph"]
            return
        largest = max(parts, key=lambda name: len(list(parts[name].modules())))
        # These check their mask's values, which the compiler cannot trace. Their layers it can.
        if isinstance(parts[largest], self.torch.nn.TransformerEncoder | self.torch.nn.TransformerDecoder):
            largest += f".layers{torch_facts.EACH_CHILD}"
        is_pytorchs = all(map(torch_facts.is_pytorchs, _parts(module, largest)))
        possible["cuda-graph"].update(submodule=largest, is_pytorchs=is_pytorchs)

    def _compiled_module(self, remedy: str, module: Any, call: Call, **mode: str) -> Call:
        if not torch_facts.is_pytorchs(module):
            return self.compiled(remedy, call, **mode)
        # The compiler never starts tracing in PyTorch's own classes, such as Sequential, so they need an outer frame.
        return self.compiled(remedy, lambda *arguments, **options: call(*arguments, **options), **mode)

    def compiled(self, remedy: str, call: Call, **mode: str) -> Call:
        """Compiles the call and counts its graphs, apart from those of other remedies and of the program itself."""
        self.is_calling = True
        try:
            compiled = self.torch.compile(call, **mode)
        finally:
            self.is_calling = False
        stats = self.torch._dynamo.utils.counters["stats"]

        @self.torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
        def counting(*arguments: Any, **options: Any) -> Any:
            unclaimed = stats["unique_graphs"] - self.graphs.total()
            result = compiled(*arguments, **options)
            self.graphs[remedy] += stats["unique_graphs"] - self.graphs.total() - unclaimed
            return result

        return counting  # type: ignore[no-any-return]

    def had_effect(self, remedy: str) -> bool:
        """The compiler may be disabled, or may fall back silently."""
        return bool(self.graphs[remedy]) or (remedy == "cuda-graph" and self.has_own_graphs)


def _parts(module: Any, path: str) -> list[Any]:
    """Returns the submodules that a path names, or none if it is another model's."""
    found = dict(module.named_modules()).get(path.removesuffix(torch_facts.EACH_CHILD))
    if found is None:
        return []
    return list(found.children()) if path.endswith(torch_facts.EACH_CHILD) else [found]


def _is_called_by_user() -> bool:
    """Returns whether the program itself called torch.compile or Module.compile. Libraries compile their own ops."""
    callers = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._getframe()))
    forwarding = (str(Path(__file__).parent), str(Path("torch/nn/modules")))
    return imports.is_users(next(path for path in callers if not any(part in path for part in forwarding)))
