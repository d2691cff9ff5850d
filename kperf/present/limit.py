"""Builds the page of `kperf limit`."""

from collections import Counter
from collections.abc import Sequence

from kperf.models.decoder import Model
from kperf.models.limit import Limit, unknown_layers
from kperf.present.columns import UNKNOWN
from kperf.present.document import Block, Table
from kperf.wording import count, micros

# The title of each column, and whether it is numeric.
_COLUMNS = {
    "hardware": False,
    "batch": True,
    "MB/step": True,
    "least step µs": True,
    "most tokens/s": True,
    "roof": False,
    "needs GiB": True,
    "has GiB": True,
    "fits": False,
}


def model_line(model: Model) -> str:
    """Returns a sentence that describes the model, with the most common weight dtype first."""
    parameters_by_dtype: Counter[str] = Counter()
    for weight in (model.head, *(weight for layer in model.layers for weight in layer.weights)):
        copies = weight.experts or 1  # a dense weight has no experts
        parameters_by_dtype[weight.dtype] += weight.n * weight.k * copies
    *others, last = (name for name, _ in parameters_by_dtype.most_common())
    dtypes = f"{', '.join(others)} and {last}" if others else last
    scale, unit = (1e9, "billion") if model.parameters >= 1e9 else (1e6, "million")
    return (
        f"{model.name}: {model.parameters / scale:,.2f} {unit} parameters in {count(len(model.layers), 'layer')}; "
        f"weights in {dtypes}, activations in {model.dtype}, KV cache in {model.kv_dtype}."
    )


def blocks(model: Model, limits: Sequence[Limit]) -> list[Block]:
    per_gpu = f" Bytes and memory are per GPU, with {model.tp} GPUs." if model.tp > 1 else ""
    page: list[Block] = [
        model_line(model),
        f"A decode step at a context of {count(limits[0].context, 'token')}.{per_gpu}",
    ]
    if unknown := unknown_layers(model):
        page.append(
            f"kperf cannot describe {' or '.join(unknown)}, and leaves that out. "
            "The true step is longer and needs more memory, so the model may not fit."
        )
    page.append(Table(list(_COLUMNS), list(_COLUMNS.values()), [_cells(limit) for limit in limits], {}))
    if names := dict.fromkeys(limit.hardware for limit in limits if limit.roof is None):
        page.append(f"A compute peak of {', '.join(names)} is unknown, so only the memory floor is used.")
    if names := dict.fromkeys(limit.hardware for limit in limits if limit.memory_bytes is None):
        page.append(f"The memory size of {', '.join(names)} is unknown.")
    return page


def _cells(limit: Limit) -> list[str]:
    step_mb = limit.step_bytes / 1e6
    tokens_per_s = limit.max_tokens_per_s
    return [
        limit.hardware,
        f"{limit.batch:,}",
        f"{step_mb:,.0f}" if step_mb >= 10 else f"{step_mb:,.2f}",
        micros(limit.model_floor_us),
        f"{tokens_per_s:,.0f}" if tokens_per_s >= 100 else f"{tokens_per_s:,.1f}",
        limit.roof or UNKNOWN,
        f"{limit.needed_bytes / 2**30:,.1f}",
        UNKNOWN if limit.memory_bytes is None else f"{limit.memory_bytes / 2**30:,.0f}",
        {None: UNKNOWN, True: "yes", False: "no"}[limit.fits],
    ]
