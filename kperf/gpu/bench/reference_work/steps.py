"""What is kept of a call: its ops, and where their tensors lie. No tensor is kept, so memory is freed as usual."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from kperf.gpu.bench.reference_work import masks
from kperf.gpu.bench.reference_work.byte_sets import ByteSet, Layout
from kperf.gpu.bench.reference_work.masks import Mask, Shape


@dataclass(eq=False)
class Storage:
    nbytes: int
    is_input: bool  # it existed before the call
    is_on_host: bool
    writes: int = 0  # by ops of the call


@dataclass(frozen=True)
class View:
    """A tensor without its values."""

    storage: Storage
    layout: Layout
    dtype: str  # kperf's name for it, or else PyTorch's

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape[:-1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def whole(self) -> Mask:
        return masks.everything(self.ndim)

    def corner(self, shape: Shape) -> "View":
        """Returns the view of its first elements along each axis."""
        sizes = (*map(min, shape, self.shape), *self.layout.shape[min(len(shape), self.ndim) :])
        return View(self.storage, self.layout._replace(shape=sizes), self.dtype)

    def bytes(self, selected: Mask | None = None) -> ByteSet:
        return ByteSet.of(self.storage.nbytes, self.layout, self.whole if selected is None else selected)


def views_in(value: Any) -> Iterator[View]:
    if isinstance(value, View):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from views_in(item)


@dataclass(eq=False)
class Step:
    """One call of an op."""

    op: str  # such as `aten::add_`
    name: str  # `add` for that op; an op outside ATen keeps its namespace
    tags: frozenset[str]
    arguments: dict[str, Any]  # in the order of the op's schema, with a `View` for each tensor
    unread: frozenset[str]  # the arguments that it only overwrites, or takes the shape of
    results: list[View | None] = field(default_factory=list)  # what it returns, then the other arguments it writes
    values: dict[View, NDArray[Any]] = field(default_factory=dict)  # of its indices and masks; see `probing`
    # By argument: the elements that do not affect the result, or that are zero in a matmul.
    skipped: dict[str, Mask] = field(default_factory=dict)
    precision: str | None = None  # the lowest in which its matmuls may run
    computation: int = 0  # shared by the steps that compute the same values
    assumptions: list[str] = field(default_factory=list)

    def __getitem__(self, argument: str) -> Any:
        return self.arguments.get(argument)

    @property
    def result(self) -> View:
        return next(views_in(self.results))

    def operands(self) -> list[tuple[str, View]]:
        """Returns the tensors that it may read, each with the name of its argument."""
        return [
            (name, view)
            for name, value in self.arguments.items()
            if name not in self.unread
            for view in views_in(value)
        ]


@dataclass
class Recording:
    steps: list[Step] = field(default_factory=list)
    returned: list[View] = field(default_factory=list)
    gradients: list[View] = field(default_factory=list)
    is_constant: bool = False  # all elements of what it returns are equal
    problem: str | None = None  # why the steps are not all of its work


@dataclass
class Demand:
    """What a step takes to compute the needed part of its results."""

    reads: list[tuple[View, Mask]]
    flops: int = 0
    is_matrix: bool = False  # the FLOPs can run on tensor cores
    assumption: str | None = None
    written: ByteSet | None = None  # the part of its result that it writes, if that is not all
    unplaced_bytes: int = 0  # traffic that a formula gives, without saying in which tensors


PARTLY_USED = "{op} is computed in full, although only a part of its result is used"
