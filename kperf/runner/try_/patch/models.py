"""Writes the remedies that change a model, or how it is called.

The model object stays the same, so its state dict keeps its keys and `torch.save(model)` still works.
"""

from collections.abc import Callable, Sequence
from textwrap import indent

import libcst as cst
from msgspec.structs import replace

from kperf.advice import remedies
from kperf.gpu.inside.torch_facts import EACH_CHILD
from kperf.runner.try_.patch import arguments, placement, trainers
from kperf.runner.try_.patch.edits import Edits
from kperf.runner.try_.patch.places import Model, Project
from kperf.runner.try_.patch.source import Source, Unwritable, dotted

_GRAPH_MODE = '"reduce-overhead"'
_COMPILING_HELPER = '''\
@{functools}.lru_cache(maxsize={models})
def {name}(model):
    """Compiles the model once. Its state dict and its other callers do not change."""
    return {torch}.compile(model{options})
'''
_COMPILING_IN_PLACE = """\
# `compile()` skips PyTorch's own classes. This is what it does, from an outer frame.
{model}._compiled_call_impl = {torch}.compile(
    lambda *args, _call={model}._call_impl, **kwargs: _call(*args, **kwargs){options}
)
"""
_AUTOCAST = '{torch}.autocast("{device}", {torch}.bfloat16)'
_AUTOCAST_HELPER = '''\
def {name}(model):
    """Runs the model under autocast, and returns its outputs in fp32, which the code after it expects."""

    def to_fp32(value):
        return value.float() if {torch}.is_tensor(value) and value.dtype == {torch}.bfloat16 else value

    def call(*args, **kwargs):
        with {autocast}:
            return {torch}.utils._pytree.tree_map(to_fp32, model(*args, **kwargs))

    return call
'''
# These work the same under autocast, so a statement that calls nothing else can be wrapped whole.
_NEUTRAL_METHODS = ("to", "cuda", "detach", "view", "reshape", "squeeze", "unsqueeze", "flatten", "contiguous", "size")
_FAILS_IN_BF16 = r"\.numpy\(|np\.(as)?array\(|BCELoss|binary_cross_entropy\("
_EXPORTS = r"jit\.(trace|script)|onnx\.export|to_torchscript|to_onnx"  # which refuse a module that is compiled in place

_Site = tuple[Source, cst.Call]


def channels_last(project: Project, edits: Edits) -> None:
    for model in project.models_for("channels-last"):
        spot = placement.for_object(project, model.stack, "model")
        torch = edits.package(spot.source, "torch", spot.statement)
        spot.insert(edits, f"{spot.name}.to(memory_format={torch}.channels_last)")


def compile_model(project: Project, edits: Edits) -> None:
    if project.stack == "trainer":
        trainers.set_options(project, edits, {"torch_compile": "True"})
        return
    models = project.models_for("compile")
    if all(map(_is_called_directly, models)) and not _can_compile_in_place(project, models):
        _compile_at_calls(project, edits, models, "compiled", "")
        return
    for model in models:
        _compile_in_place(project, edits, model, "", model.is_pytorchs, "")


def cuda_graph(project: Project, edits: Edits) -> None:
    """Graphs only the calls that the trial saw, if it can. Evaluation may keep outputs that a replay overwrites."""
    submodule = project.figure("cuda-graph", "submodule") or ""
    if project.stack == "trainer" and not submodule:
        trainers.set_options(project, edits, {"torch_compile_mode": _GRAPH_MODE})
        return
    if project.figure("cuda-graph", "has_own_compile"):
        models = _add_graphs_to_own_compile(project, edits)
    else:
        models = project.models_for("cuda-graph")
        _compile_with_graphs(project, edits, models, submodule)
    if not all(map(_is_called_directly, models)):
        raise Unwritable("a library calls the model, so the start of a step cannot be marked")
    opening = [replace(model, calls=tuple(call for call in model.calls if call.opens_step)) for model in models]
    for source, call in _calls(project, opening):
        statement = source.statement_of(call)
        if _is_repeated_in_statement(source, call):
            raise Unwritable("one statement calls the model repeatedly, so the start of a step cannot be marked")
        edits.lead_into(
            source, statement, f"{edits.package(source, 'torch', call)}.compiler.cudagraph_mark_step_begin()"
        )


def _compile_with_graphs(project: Project, edits: Edits, models: Sequence[Model], submodule: str) -> None:
    options = f"mode={_GRAPH_MODE}"
    if not submodule:
        _compile_at_calls(project, edits, models, "graphed", options)
    elif len(models) == 1:
        _compile_in_place(project, edits, models[0], submodule, project.figure("cuda-graph", "is_pytorchs"), options)
    else:
        raise Unwritable(f"there are several models, and `{submodule}` may belong to any of them")


def _add_graphs_to_own_compile(project: Project, edits: Edits) -> list[Model]:
    """Returns the models whose steps must be marked. The trial also graphs those that the program leaves eager."""
    sites = project.sites.get("cuda-graph", ())
    eager_models = [model for model in project.places.models if model.site in sites]
    own_sites = [site for site in sites if all(model.site != site for model in eager_models)]
    if not own_sites:
        raise Unwritable("the program's call of `torch.compile` was not found")
    with_graphs = arguments.setter({"mode": _GRAPH_MODE})
    for source, line in map(project.locate, own_sites):
        decorators = [node for node in source.find(cst.Decorator) if source.line(node) == line]
        if calls := source.calls_on(line, "compile"):
            edits.rewrite(source, calls[-1], with_graphs)
        elif decorators and dotted(decorators[0].decorator).endswith("compile"):
            edits.rewrite(source, decorators[0].decorator, lambda decorator: with_graphs(cst.Call(decorator)))
        else:
            raise Unwritable("that line does not call `torch.compile` by name")
    if eager_models:
        _compile_with_graphs(project, edits, eager_models, "")
    return list(project.places.models)


def autocast(project: Project, edits: Edits) -> None:
    if project.stack == "trainer":
        options = {"bf16": trainers.ON_GPU} if project.has_gpu else {"bf16": "True", "use_cpu": "True"}
        trainers.set_options(project, edits, options)
        return
    # Lightning's option leaves the outputs in bf16, and puts the loss under autocast too.
    if project.stack == "lightning" and not project.mentions(_FAILS_IN_BF16):
        trainers.set_options(project, edits, {"precision": '"bf16-mixed"'})
        return
    models = project.models_for("autocast")
    if any(model.is_deepspeed for model in models):
        raise Unwritable("DeepSpeed turns an outer autocast off", remedies.edit("autocast", "deepspeed", {})[1])
    calls = [call for model in models for call in model.calls]
    if not all(call.is_direct or call.callee == "generate" for call in calls):
        raise Unwritable("a library calls the model, and may not expect bf16 outputs")
    sites = _calls(project, models)
    is_simple = all(call.returns_floats and call.is_direct for call in calls)
    wraps_statements = is_simple and all(_stands_alone(source, call) for source, call in sites)
    for source, call in sites:
        torch = edits.package(source, "torch", call if wraps_statements else None)
        context = _AUTOCAST.format(torch=torch, device=models[0].device)
        if wraps_statements:
            edits.wrap(source, source.statement_of(call), context)
            edits.rewrite(source, call, _in_fp32)
        else:
            name = source.unused_name("with_autocast")
            edits.add_helper(source, _AUTOCAST_HELPER.format(name=name, torch=torch, autocast=context), call)
            edits.rewrite(source, call, _through(name))


def static_cache(project: Project, edits: Edits) -> None:
    for site in project.sites.get("static-cache", ()):
        source, line = project.locate(site)
        calls = source.calls_on(line, "generate")
        if len(calls) != 1:
            raise Unwritable("that line does not call `generate` itself")
        if arguments.argument(calls[0], "past_key_values"):
            raise Unwritable("the call passes a cache of its own")
        edits.rewrite(source, calls[0], arguments.setter({"cache_implementation": '"static"'}))


def _is_called_directly(model: Model) -> bool:
    return all(call.is_direct for call in model.calls)


def _calls(project: Project, models: Sequence[Model]) -> list[_Site]:
    """Returns each call once, even if it has called several of the models."""
    sites = []
    for model in models:
        names = [name for frame in model.stack[-1:] for name in frame.names]
        sites += [project.call(call, names) for call in model.calls]
    return list(dict.fromkeys(sites))


def _can_compile_in_place(project: Project, models: Sequence[Model]) -> bool:
    if any(model.is_pytorchs for model in models) or project.mentions(_EXPORTS):
        return False
    try:
        for model in models:
            placement.for_object(project, model.stack, "model")
    except Unwritable:
        return False
    return True


def _compile_in_place(
    project: Project, edits: Edits, model: Model, submodule: str, is_pytorchs: bool, options: str
) -> None:
    spot = placement.for_object(project, model.stack, "model")
    target = spot.name
    if path := submodule.removesuffix(EACH_CHILD):
        is_attribute = all(part.isidentifier() for part in path.split("."))
        target += f".{path}" if is_attribute else f'.get_submodule("{path}")'
    loop = ""
    if submodule.endswith(EACH_CHILD):
        layer = spot.source.unused_name("layer")
        loop = f"for {layer} in {target}.children():\n"
        target = layer
    code = f"{target}.compile({options})"
    if is_pytorchs:
        torch = edits.package(spot.source, "torch", spot.statement)
        code = _COMPILING_IN_PLACE.format(model=target, torch=torch, options=options and f", {options}")
    spot.insert(edits, loop + indent(code, "    ") if loop else code)


def _compile_at_calls(project: Project, edits: Edits, models: Sequence[Model], helper: str, options: str) -> None:
    """The helper's cache is bounded, so that it does not keep the models of earlier folds or seeds alive."""
    for source, call in _calls(project, models):
        name = source.unused_name(helper)
        packages = {package: edits.package(source, package) for package in ("functools", "torch")}
        code = _COMPILING_HELPER.format(name=name, models=len(models), options=options and f", {options}", **packages)
        edits.add_helper(source, code, call)
        edits.rewrite(source, call, _through(name))


def _through(helper: str) -> Callable[[cst.Call], cst.Call]:
    """Returns the change from `model(x)` to `helper(model)(x)`."""
    return lambda call: call.with_changes(func=cst.Call(cst.Name(helper), [cst.Arg(call.func)]))


def _in_fp32(call: cst.Call) -> cst.Call:
    return cst.Call(cst.Attribute(call, cst.Name("float")))


def _stands_alone(source: Source, call: cst.Call) -> bool:
    """Returns whether autocast around the call's whole statement would affect nothing but the call."""
    statement = source.statement_of(call)
    if not isinstance(statement, cst.SimpleStatementLine) or _is_repeated_in_statement(source, call):
        return False
    others = [other for other in source.find(cst.Call, statement) if other is not call]
    has_other_work = any(source.find(kind, statement) for kind in (cst.MatrixMultiply, cst.Yield))
    return not has_other_work and all(source.called_name(other) in _NEUTRAL_METHODS for other in others)


def _is_repeated_in_statement(source: Source, call: cst.Call) -> bool:
    statement = source.statement_of(call)
    for ancestor in source.ancestors(call):
        if ancestor is statement:
            break
        if isinstance(ancestor, cst.Lambda | cst.BaseComp):
            return True
    return isinstance(statement, cst.While)
