"""Sample steps: all that the trace holds about the steps that stand for a regime, packed for the database.

Times are nanoseconds from the moment at which the host began the step. An index of -1 means none.
"""

import zlib

import msgspec


class Kernel(msgspec.Struct, frozen=True, array_like=True):
    """What was launched."""

    kind: str
    name: str
    grid: str
    bytes: int | None
    pageable: bool


class Launch(msgspec.Struct, frozen=True, array_like=True):
    start: int
    duration: int
    own: int
    stream: int
    kernel: int
    host_call: int
    in_graph: bool
    measurement: int  # its position in the run
    call: int  # shared by the launches of one call of an op
    range: int  # the innermost range around its API call


class HostCall(msgspec.Struct, frozen=True, array_like=True):
    start: int
    duration: int
    thread: int
    name: str
    blocking: bool
    range: int
    frames: int  # Python calls that the profiler recorded since the host call before it


class Text(msgspec.Struct, frozen=True, array_like=True):
    kind: str  # range, op, frame, module or loader
    name: str
    # An op's recorded arguments, as JSON.
    dims: str = ""
    types: str = ""
    values: str = ""
    strides: str = ""


class Range(msgspec.Struct, frozen=True, array_like=True):
    start: int
    duration: int
    thread: int
    text: int
    parent: int


class Gap(msgspec.Struct, frozen=True, array_like=True):
    """A time in which the GPU did not work on the step. The short ones between queued launches are not listed."""

    start: int
    duration: int
    cause: str  # host, other or unexplained


class Series(msgspec.Struct, frozen=True, array_like=True):
    """A figure over time. Each value holds from its edge to the next."""

    unit: str
    edges: list[int]
    values: list[int]
    most: float | None  # that the hardware allows
    is_reduced: bool  # each value is the highest of several


class SampleStep(msgspec.Struct, frozen=True):
    number: int
    begin: int  # on the GPU
    end: int
    host_end: int
    thread: int  # the step's own
    kernels: list[Kernel]
    launches: list[Launch]  # by start
    host_calls: list[HostCall]  # by start
    texts: list[Text]
    ranges: list[Range]  # by start; of Python's frames, only the user's and the modules'
    gaps: list[Gap]
    weight: float = 1.0  # how often its like occurs in the mean step
    earlier: dict[int, int] = {}  # by stream: when it had finished what was issued before
    is_part: bool = False  # of a step that is too large to keep whole
    collectives_before: int = 0  # in the earlier parts of its step
    is_last: bool = False  # the capture ends with it
    bandwidth: Series | None = None  # of DRAM, by sampled metrics
    memory: Series | None = None  # of PyTorch's tensors, on the host's clock
    timed_us: float | None = None  # the regime's mean step, as its process timed it before the profiler started


def pack(steps: list[SampleStep]) -> bytes:
    return zlib.compress(msgspec.msgpack.encode(steps))


def unpack(data: bytes) -> list[SampleStep]:
    """The one with the most weight comes first. A database of schema kperf_0002 holds a single step."""
    found: list[SampleStep] | SampleStep = msgspec.msgpack.decode(
        zlib.decompress(data), type=list[SampleStep] | SampleStep
    )
    return found if isinstance(found, list) else [found]
