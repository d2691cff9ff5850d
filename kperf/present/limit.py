"""What `kperf limit` shows people."""

from collections import Counter
from collections.abc import Sequence

from kperf.models.decoder import Model
from kperf.models.limit import Limit, unknown_layers
from kperf.present.columns import UNKNOWN
from kperf.present.document import Block, Table
from kperf.wording import count, micros

_COLUMNS = {
    **{"hardware": False, "batch": True, "MB/step": True, "least step µs": True, "most tokens/s": True},
    **{"roof": False, "needs GiB": True, "has GiB": True, "fits": False},
}


def model_line(model: Model) -> str:
    """The weights' types are listed with the most used one first."""
    values: Counter[str] = Counter()
    for weight in (model.head, *(weight for layer in model.layers for weight in layer.weights)):
        values[weight.dtype] += weight.n * weight.k * (weight.experts or 1)
    *others, last = (name for name, _ in values.most_common())
    types = f"{', '.join(others)} and {last}" if others else last
    scale, unit = (1e9, "billion") if model.parameters >= 1e9 else (1e6, "million")
    return (
        f"{model.name}: {model.parameters / scale:,.2f} {unit} parameters in {count(len(model.layers), 'layer')}; "
        f"weights in {types}, activations in {model.dtype}, KV cache in {model.kv_dtype}."
    )


def blocks(model: Model, limits: Sequence[Limit]) -> list[Block]:
    shared = f" Bytes and memory are those of each of {model.tp} GPUs." if model.tp > 1 else ""
    page: list[Block] = [
        model_line(model),
        f"A decode step at a context of {count(limits[0].context, 'token')}.{shared}",
    ]
    if unknown := unknown_layers(model):
        page.append(
            f"kperf cannot describe {' or '.join(unknown)}, and leaves that out. "
            "The true step is longer and needs more memory, so the model may not fit."
        )
    page.append(Table(list(_COLUMNS), list(_COLUMNS.values()), [_cells(limit) for limit in limits], {}))
    if names := dict.fromkeys(limit.hardware for limit in limits if limit.roof is None):
        page.append(f"A peak of {', '.join(names)} is unknown, so the memory floor stands alone.")
    if names := dict.fromkeys(limit.hardware for limit in limits if limit.memory_bytes is None):
        page.append(f"The memory size of {', '.join(names)} is unknown.")
    return page


def _cells(limit: Limit) -> list[str]:
    return [
        limit.hardware,
        f"{limit.batch:,}",
        f"{limit.step_bytes / 1e6:,.{0 if limit.step_bytes >= 1e7 else 2}f}",
        micros(limit.model_floor_us),
        f"{limit.max_tokens_per_s:,.{0 if limit.max_tokens_per_s >= 100 else 1}f}",
        limit.roof or UNKNOWN,
        f"{limit.needed_bytes / 2**30:,.1f}",
        UNKNOWN if limit.memory_bytes is None else f"{limit.memory_bytes / 2**30:,.0f}",
        UNKNOWN if limit.fits is None else "yes" if limit.fits else "no",
    ]
