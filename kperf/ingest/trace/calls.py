"""Sites (a label and a shape), and which site and call each launch belongs to."""

from dataclasses import dataclass, field

import numpy as np

from kperf import shapes
from kperf.ingest.trace.model import NONE, Ints


@dataclass
class Site:
    label: str
    shape: str
    kind: str = "op"
    work: dict[str, str] = field(default_factory=dict)
    no_floor: str | None = None

    @classmethod
    def declared(cls, label: str, shape: str) -> "Site":
        keys = shapes.parse(shape)
        return cls(label, shape, work=keys if shapes.declares_work(keys) else {})


class Calls:
    """Filled in by each means of attribution in turn; a launch keeps the first site that it is given."""

    def __init__(self, launches: int) -> None:
        self.sites: list[Site] = []
        self.site: Ints = np.full(launches, NONE, np.int32)
        self.leader: Ints = np.arange(launches, dtype=np.int32)  # the first launch of its call
        self._known: dict[tuple[object, ...], int] = {}

    def add(self, site: Site, apart: object = None) -> int:
        """Sites that match are one, unless `apart` differs."""
        index = self._known.setdefault(
            (site.label, shapes.match_key(site.shape), site.no_floor, apart), len(self.sites)
        )
        if index == len(self.sites):
            self.sites.append(site)
        elif site.shape < self.sites[index].shape:  # the spelling shown must not depend on the order of rows
            self.sites[index] = site
        return index
