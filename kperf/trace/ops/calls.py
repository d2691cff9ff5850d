"""Records which site (a label and a shape) and which call each launch belongs to."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from kperf.records import shapes
from kperf.trace.arrays import group
from kperf.trace.tables import NONE, Bools, Ints


@dataclass(frozen=True)
class Site:
    label: str
    shape: str
    kind: str = "op"
    work: Mapping[str, str] = field(default_factory=dict)
    no_floor: str | None = None
    assumption: str | None = None  # set if its work is inferred, as a clause such as "every expert gets a token"
    distinct_by: object = None  # sites that look the same are merged, unless this differs

    @classmethod
    def declared(cls, label: str, shape: str) -> "Site":
        keys = shapes.parse(shape)
        return cls(label, shape, work=keys if shapes.declares_work(keys) else {})

    @property
    def shapeless(self) -> bool:
        """Returns whether this is an op with no known size. A list of tensors may be recorded as empty."""
        return self.kind == "op" and not self.work and (not self.shape or self.shape.startswith("inputs=[[]"))

    @cached_property
    def identity(self) -> tuple[object, ...]:
        return self.label, shapes.match_key(self.shape), self.no_floor, self.assumption, self.distinct_by


@dataclass(frozen=True)
class Calls:
    """The site and the call of each launch. A call is the group of launches that one execution of an op issues."""

    sites: tuple[Site, ...]
    site: Ints  # index into `sites`, or NONE until a pass claims the launch
    leader: Ints  # the first launch of the launch's call

    @classmethod
    def unclaimed(cls, launches: int) -> "Calls":
        return cls((), np.full(launches, NONE, np.int32), np.arange(launches, dtype=np.int32))

    @property
    def free(self) -> Bools:
        is_free: Bools = self.site == NONE
        return is_free

    def claim(self, rows: Ints, sites: Iterable[Site], which: Ints, leader: Ints) -> "Calls":
        """Returns a new table in which launch `rows[i]` has site `sites[which[i]]` and leader `leader[i]`."""
        merged = list(self.sites)
        known = {site.identity: index for index, site in enumerate(merged)}
        indices = []
        for site in sites:
            index = known.setdefault(site.identity, len(merged))
            if index == len(merged):
                merged.append(site)
            elif site.shape < merged[index].shape:  # the spelling shown must not depend on the order of rows
                merged[index] = site
            indices.append(index)
        new_site = self.site.copy()
        new_leader = self.leader.copy()
        new_site[rows] = np.array(indices, np.int32)[which]
        new_leader[rows] = leader
        return Calls(tuple(merged), new_site, new_leader)


def leaders(rows: Ints, *keys: Ints) -> Ints:
    """Groups the launches `rows` into calls by their keys, and returns the first launch of each one's call."""
    call, first = group(*keys)
    return rows[first][call]
