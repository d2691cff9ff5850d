"""What the workloads of one problem share: its reference and its solutions, each loaded once."""

import gc
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch

from kperf.errors import KperfError
from kperf.gpu.bench import failures
from kperf.gpu.bench.problems import backend_flags, importing, solutions
from kperf.gpu.bench.problems.catalog import REFERENCE, Problem
from kperf.gpu.bench.workloads import BUILD, Announce, Implementations, Workload
from kperf.records import shapes

_WEIGHTS_SEED = 42  # KernelBench's
_INITIAL_FLAGS = backend_flags.read()


def device() -> Any:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def seeded_for_weights() -> Iterator[None]:
    """Gives the reference and each solution the same random numbers, and leaves those of the inputs as they were."""
    gpus = [torch.cuda.current_device()] if torch.cuda.is_available() else []
    with torch.random.fork_rng(gpus), torch.no_grad():
        torch.default_generator.manual_seed(_WEIGHTS_SEED)
        torch.cuda.manual_seed(_WEIGHTS_SEED)
        yield


def shape_text(keys: Mapping[str, Any]) -> str:
    """A key that ends in `op`, or is `bytes`, would read as a declaration of the work."""
    return shapes.render(
        {f"{key}_" if key.lower().endswith(("op", "bytes")) else key: value for key, value in keys.items()}
    )


class LoadedProblem(ABC):
    _current: ClassVar["LoadedProblem | None"] = None

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.loaded: dict[str, Any] = {}  # by implementation
        self.errors: dict[str, str] = {}  # so that a failed build is not tried again for each workload
        self.flags: dict[str, backend_flags.OwnFlags] = {}
        self.shared_flags = _INITIAL_FLAGS

    @abstractmethod
    def load_reference(self) -> Any: ...

    @abstractmethod
    def load_solution(self, source: solutions.Source) -> Any: ...

    def implementations(self, announce: Announce, skipped: Collection[str]) -> dict[str, Any]:
        """Returns what the two methods above have loaded, by name, with the reference last."""
        if LoadedProblem._current is not self:
            self._begin()
        backend_flags.apply(self.shared_flags)
        if REFERENCE not in self.loaded:
            with seeded_for_weights():
                self.loaded[REFERENCE] = self.load_reference()
            self.shared_flags = backend_flags.read()
        names = [name for name in self.problem.solutions if name not in skipped]
        for name in names:
            if name not in self.loaded:
                announce(name)
                self._load_solution(name)
                announce(BUILD)
        return {name: self.loaded[name] for name in (*names, REFERENCE)}

    def _load_solution(self, name: str) -> None:
        if name not in self.errors:
            self.flags[name] = backend_flags.OwnFlags(self.shared_flags)
            try:
                with self.flags[name].applied(), seeded_for_weights():
                    self.loaded[name] = self.load_solution(solutions.read(Path(self.problem.solutions[name])))
                return
            except (Exception, SystemExit) as error:
                self.errors[name] = f"{failures.NOT_BUILT}: {failures.log_and_describe(error)}"
        raise KperfError(self.errors[name])

    def _begin(self) -> None:
        previous, LoadedProblem._current = LoadedProblem._current, self
        if previous:
            previous.release()
            importing.release()
            gc.collect()
            torch.cuda.empty_cache()

    def release(self) -> None:
        self.loaded.clear()

    def with_own_flags(self, name: str, call: Callable[[], Any]) -> Callable[[], Any]:
        return call if name == REFERENCE else partial(self.flags[name].call, call)


class ProblemWorkload(Workload):
    is_problem = True

    def reference_among(self, names: list[str]) -> str:
        return REFERENCE


class UnreadableProblem(ProblemWorkload):
    """Stands for a problem of a suite whose files cannot be read, so that it is reported and counted."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.name = ""

    def parameter_texts(self) -> dict[str, str]:
        return {}

    def described(self) -> dict[str, str]:
        return {"label": self.problem.name, "workload": "", "shape": "readable=0"}

    def build(self, announce: Announce, skipped: Collection[str]) -> Implementations:
        raise KperfError(self.problem.error)
