"""The base of the modes that watch or change the ATen ops of a call."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Self

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class OpMode(TorchDispatchMode):  # type: ignore[misc]
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """PyTorch would otherwise import its compiler for the first op, which takes seconds."""
        return False

    @contextmanager
    def active(self) -> Iterator[Self]:
        """Turns the mode on. Compiled functions run eagerly meanwhile, so that it sees their ops."""
        with ExitStack() as stack:
            if "torch._dynamo" in sys.modules and hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield stack.enter_context(self)
