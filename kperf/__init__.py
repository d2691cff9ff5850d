"""kperf: how close each GPU kernel is to what the hardware allows. docs/python.md describes this API."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kperf.api import Database, advise, assess, launches, limit
    from kperf.errors import KperfError
    from kperf.gpu.bench.declarations import benchmark
    from kperf.gpu.modules import annotate
    from kperf.gpu.ranges import op, regime
    from kperf.gpu.torch_capture import capture

__all__ = [
    "Database",
    "KperfError",
    "advise",
    "annotate",
    "assess",
    "benchmark",
    "capture",
    "launches",
    "limit",
    "op",
    "regime",
]

# Loaded on first use: a program that only annotates must not pay for pandas.
_HOMES = {
    "Database": "api",
    "advise": "api",
    "assess": "api",
    "launches": "api",
    "limit": "api",
    "KperfError": "errors",
    "annotate": "gpu.modules",
    "benchmark": "gpu.bench.declarations",
    "op": "gpu.ranges",
    "regime": "gpu.ranges",
    "capture": "gpu.torch_capture",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'kperf' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"kperf.{_HOMES[name]}"), name)
    return globals()[name]
