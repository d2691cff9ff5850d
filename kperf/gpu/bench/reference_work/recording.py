"""Runs a call under a dispatch mode and lists its ops. It also notices work that the dispatcher does not see."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode

from kperf.gpu.bench.dispatch import OpMode
from kperf.gpu.bench.reference_work import kinds, probing
from kperf.gpu.bench.reference_work.byte_sets import Layout
from kperf.gpu.bench.reference_work.steps import Recording, Step, Storage, View, views_in
from kperf.records import dtypes

OUTSIDE = "the reference works outside PyTorch's ops ({how}); declare its op"
_MAX_STEPS = 500_000  # about a minute of analysis
_POINTER_METHODS = ("data_ptr", "__dlpack__", "__cuda_array_interface__")
_VALUE_METHODS = ("numpy", "__array__", "tolist")
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def describe_failure(error: Exception) -> str:
    return f"kperf could not follow the reference ({type(error).__name__}: {error!s:.120}); declare its op"


def record(call: Callable[[], Any], has_formula: Callable[[str], bool]) -> Recording:
    recorder = _Recorder(has_formula)
    with recorder.active(), _EscapeWatcher(recorder.recording):
        returned = call()
    with recorder.guarded():
        recorder.finish(returned)
    return recorder.recording


class _EscapeWatcher(TorchFunctionMode):  # type: ignore[misc]
    """Notices a tensor that is handed to Triton, CuPy or NumPy."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        # Integers that go to the host are lengths and offsets, which only steer the ops.
        takes_data = name in _VALUE_METHODS and args[0].is_floating_point() and args[0].numel() > 1
        if takes_data or name in _POINTER_METHODS:
            self.recording.problem = self.recording.problem or OUTSIDE.format(how=f"it calls Tensor.{name}")
        return function(*args, **(kwargs or {}))


class _Schema(NamedTuple):
    op: str
    name: str
    tags: frozenset[str]
    defaults: dict[str, Any]  # of every argument, in order
    written: tuple[str, ...]
    unread: frozenset[str]
    is_composite: bool


@cache
def _schema(function: Any) -> _Schema:
    op = function._schema.name
    arguments = function._schema.arguments
    is_in_place = op.endswith("_") and not op.endswith("__")
    name = op.removeprefix("aten::").removesuffix("_" if is_in_place else "")
    tags = frozenset(tag.name for tag in function.tags)
    written = [argument for argument in arguments if argument.alias_info and argument.alias_info.is_write]
    if name in kinds.METADATA or "inplace_view" in tags:
        written = []
    unread = {argument.name for argument in written if argument.kwarg_only or argument.name in ("out", "result")}
    if kinds.takes_shape_of_self(name) or (is_in_place and name in kinds.OVERWRITE_SELF_IN_PLACE):
        unread.add("self")
    unread.add("dropout_state")  # cuDNN's random number generators
    defaults = {argument.name: argument.default_value for argument in arguments}
    written_names = tuple(argument.name for argument in written)
    return _Schema(op, name, tags, defaults, written_names, frozenset(unread), _is_composite(function.name()))


def _is_composite(overload: str) -> bool:
    """Returns whether C++ implements the op only by calling others. A decomposition in Python does not count."""
    if not torch._C._dispatch_has_kernel(overload):
        return False
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(overload, "CompositeImplicitAutograd") and not has_kernel(overload, "CUDA")


class _Recorder(OpMode):
    def __init__(self, has_formula: Callable[[str], bool]) -> None:
        super().__init__()
        self.recording = Recording()
        self._has_formula = has_formula
        self._prober = probing.Prober()
        # A weak reference frees the data, but keeps another storage from getting the same identity.
        self._storages: dict[StorageWeakRef, Storage] = {}
        self._leaves: dict[int, Any] = {}  # the tensors that may get a gradient
        self._zeroed: set[Storage] = set()  # filled with zeros, and not used since

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Turns a failure of the bookkeeping into a missing floor, so that the reference runs on."""
        try:
            with torch._C.DisableTorchFunction():
                yield
        except Exception as error:
            self.recording.problem = self.recording.problem or describe_failure(error)

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.recording.problem or function.namespace in ("prim", "profiler"):
            return function(*args, **kwargs)
        schema = _schema(function)
        if schema.op == "aten::set_":  # it only points a tensor at a storage, as cuDNN's RNNs do with their weights
            return function(*args, **kwargs)
        if schema.is_composite and not self._has_formula(schema.op):
            with self:  # in inference mode, ops such as `linear` arrive whole
                return function._op_dk(_COMPOSITE, *args, **kwargs)
        arguments = schema.defaults | dict(zip(schema.defaults, args, strict=False)) | kwargs
        with self.guarded():
            step = self._before(schema, arguments)
        returned = function(*args, **kwargs)
        if not self.recording.problem:
            with self.guarded():
                self._after(step, returned, [arguments[name] for name in schema.written])
        return returned

    def _before(self, schema: _Schema, arguments: dict[str, Any]) -> Step:
        step = Step(schema.op, schema.name, schema.tags, {}, schema.unread)
        is_new = schema.name == "lift_fresh"  # `torch.tensor` has just made its argument
        operands = []

        def described(argument: str, value: Any) -> Any:
            if isinstance(value, list | tuple):
                return [described(argument, item) for item in value]
            if not isinstance(value, torch.Tensor):
                return value
            view = self._view(value, is_input=not is_new)
            if value.requires_grad and value.is_leaf and view.storage.is_input:
                self._leaves[id(value)] = value
            if argument not in schema.unread:
                operands.append((argument, view, value))
            return view

        step.arguments = {name: described(name, value) for name, value in arguments.items()}
        for argument, view, tensor in operands:
            self._check_zeros(view, tensor)
            self._prober.probe(step, argument, view, tensor)
        return step

    def _after(self, step: Step, returned: Any, written: list[Any]) -> None:
        operands = {view.storage for view in views_in(list(step.arguments.values()))}
        updated = [self._view(tensor, is_input=False) for tensor in _tensors(written)]
        for item in returned if isinstance(returned, list | tuple) else [returned]:
            view = self._view(item, is_input=False) if isinstance(item, torch.Tensor) else None
            is_alias = view is not None and view.storage in operands and view not in updated
            step.results.append(None if is_alias else view)
        step.results += [view for view in updated if view not in step.results]
        if not any(step.results) and step.name not in kinds.HOST_READS:
            return
        for view in views_in(step.results):
            view.storage.writes += step.name not in kinds.UNINITIALIZED
            self._zeroed.discard(view.storage)
            if step.name in kinds.ZEROS and view.storage.writes == 1 and not view.storage.is_input:
                self._zeroed.add(view.storage)
        self.recording.steps.append(step)
        if len(self.recording.steps) > _MAX_STEPS:
            self.recording.problem = f"the reference runs more than {_MAX_STEPS:,} ops; declare its op"

    def _view(self, tensor: Any, is_input: bool) -> View:
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError("it uses a sparse or nested tensor")
        untyped = tensor.untyped_storage()
        key = StorageWeakRef(untyped)
        if key not in self._storages:
            self._storages[key] = Storage(0, is_input, tensor.device.type == "cpu")
        storage = self._storages[key]
        storage.nbytes = max(storage.nbytes, untyped.nbytes())
        width = tensor.element_size()
        strides = (*(stride * width for stride in tensor.stride()), 1)
        layout = Layout(tensor.storage_offset() * width, (*tensor.shape, width), strides)
        return View(storage, layout, dtypes.find(str(tensor.dtype)) or str(tensor.dtype))

    def _check_zeros(self, view: View, tensor: Any) -> None:
        """Notices a C++ extension that has accumulated into a tensor of zeros."""
        if view.storage in self._zeroed and view.numel * tensor.element_size() == view.storage.nbytes:
            self._zeroed.remove(view.storage)
            if probing.has_values(tensor) and tensor.element_size() > 1 and tensor.any():
                self.recording.problem = OUTSIDE.format(how="a tensor of zeros changes without an op")

    def finish(self, returned: Any) -> None:
        tensors = list(_tensors(returned))
        for tensor in tensors:
            view = self._view(tensor, is_input=True)
            self._check_zeros(view, tensor)
            self.recording.returned.append(view)
        gradients = [leaf.grad for leaf in self._leaves.values() if leaf.grad is not None]
        self.recording.gradients = [self._view(gradient, is_input=True) for gradient in gradients]
        self.recording.is_constant = bool(tensors) and all(probing.is_constant(tensor.detach()) for tensor in tensors)


def _tensors(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping):
        yield from _tensors(list(value.values()))
    elif isinstance(value, list | tuple | set):
        for item in value:
            yield from _tensors(item)
    elif dataclasses.is_dataclass(value):
        yield from _tensors([getattr(value, field.name) for field in dataclasses.fields(value)])
    elif hasattr(value, "__dict__"):
        yield from (item for item in vars(value).values() if isinstance(item, torch.Tensor))
