"""Computes a model's peak decode speed from its config alone. It does not import the database libraries."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from kperf.models import model_config
from kperf.models.decoder import Model
from kperf.models.limit import Limit, of_decode
from kperf.roofline.hardware import Catalog, Profile


def decode_limits(
    config: Path,
    profiles: Sequence[Profile],
    hardware: Iterable[str],
    batch: Sequence[int],
    context: int,
    kv_dtype: str | None,
    tp: int,
) -> tuple[Model, list[Limit]]:
    """Returns the model, and its limit for each GPU and batch size."""
    model = model_config.read(config, kv_dtype, tp)
    catalog = Catalog(profiles)
    return model, [of_decode(model, catalog.require(name), size, context) for name in hardware for size in batch]
