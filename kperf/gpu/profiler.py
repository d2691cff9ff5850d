"""Starts PyTorch's profiler, and imports PyTorch for the commands that need a GPU."""

import warnings
from typing import Any

from kperf.errors import KperfError


def profiler(torch: Any, **options: Any) -> Any:
    warnings.filterwarnings("ignore", ".*Profiler clears events")  # applies only to schedules of several cycles
    return torch.profiler.profile(**options)


def require_gpu() -> Any:
    try:
        import torch
    except ImportError as error:
        raise KperfError("this needs PyTorch: pip install torch, or install kperf with its extra [gpu]") from error
    if not torch.cuda.is_available():
        raise KperfError("this needs a GPU, and PyTorch sees none")
    return torch
