"""Computes how fast a model can be served, from its config alone. It does not import the database libraries."""

from collections.abc import Iterable, Sequence

from kperf.errors import KperfError
from kperf.models.decoder import Model
from kperf.models.serving import Limit, Requests, limit_of
from kperf.roofline.hardware import Catalog, Profile


def limits(
    model: Model, profiles: Sequence[Profile], hardware: Iterable[str], batch: Sequence[int], requests: Requests
) -> list[Limit]:
    """Returns the model's limit for each GPU and batch size."""
    requests.check()
    if min(batch, default=0) < 1:
        raise KperfError("--batch must be at least 1")
    catalog = Catalog(profiles)
    return [limit_of(model, catalog.require(name), size, requests) for name in hardware for size in batch]
