"""What the checker and the timer need of a workload, whichever kind of file it comes from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any

Implementations = dict[str, Callable[[], Any]]
Announce = Callable[[str], None]  # is told whose code is about to run, so that a crash or a hang is blamed on it
BUILD = ""  # stands for an implementation's name while the inputs are built
# Begins the name of a stage that the reference may not survive, such as a run on negative inputs. If it crashes, the
# workload is measured again without that stage, and nothing is reported.
OPTIONAL = "(optional) "


class Workload(ABC):
    name: str
    tolerance: float | None = None  # None means the default of the dtype
    absolute_tolerance: float = 0.0
    matched_share: float = 1.0  # of the elements, which must be within the tolerance
    check: Callable[[Any, Any], Any] | None = None  # judges a returned value against the reference's
    # In a problem, each solution is a model of its own. It must return the reference's dtypes, but need not keep the
    # reference's internal state, such as a batch norm's running mean.
    is_problem: bool = False

    @abstractmethod
    def parameter_texts(self) -> dict[str, str]:
        """Returns the parameters by which `-k` selects it."""

    @abstractmethod
    def described(self) -> dict[str, str]:
        """Returns the keys that identify it in a record: label, workload, shape, and dtype if it has one."""

    @abstractmethod
    def build(self, announce: Announce, skipped: Collection[str]) -> Implementations:
        """Draws new inputs from PyTorch's generators, and returns the implementations as calls on them.

        It is called for each timed round, and must give tensors of the same shapes in the same order each time. The
        checker finds them in the calls' closures. The implementations in `skipped` have failed, and may be left out.
        """

    @abstractmethod
    def reference_among(self, names: list[str]) -> str:
        """Returns the name of the implementation whose result is taken as correct."""
