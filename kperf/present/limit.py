"""Builds the page of `kperf limit`."""

from collections import Counter
from collections.abc import Callable, Sequence

from kperf.models.decoder import Model
from kperf.models.limit import NOTABLE_RATIO, unknown_layers
from kperf.models.serving import Limit, Requests
from kperf.present.columns import UNKNOWN
from kperf.present.document import Block, Table
from kperf.wording import count, duration, micros

_TEXT_COLUMNS = ("hardware", "roof", "fits")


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


def blocks(model: Model, requests: Requests, limits: Sequence[Limit]) -> list[Block]:
    page: list[Block] = [model_line(model), " ".join(_setting(model, requests))]
    if unknown := unknown_layers(model):
        page.append(
            f"kperf cannot describe {' or '.join(unknown)}, and leaves that out. "
            "The true step is longer and needs more memory, so the model may not fit."
        )
    has_expected_step = any(limit.expected_step_us > NOTABLE_RATIO * limit.model_floor_us for limit in limits)
    columns = _columns(has_expected_step)
    rows = [[cell(limit) for cell in columns.values()] for limit in limits]
    page.append(Table(list(columns), [title not in _TEXT_COLUMNS for title in columns], rows, {}))
    page.append(_first_token(requests, limits))
    if has_expected_step or any(map(_has_expected_first_token, limits)):
        page.append(_what_is_expected(model))
    if names := dict.fromkeys(limit.hardware for limit in limits if limit.roof is None):
        page.append(f"A compute peak of {', '.join(names)} is unknown, so only the memory floor is used.")
    if names := dict.fromkeys(limit.hardware for limit in limits if limit.memory_bytes is None):
        page.append(f"The memory size of {', '.join(names)} is unknown.")
    return page


def _setting(model: Model, requests: Requests) -> list[str]:
    sentences = [f"A decode step at a context of {count(requests.context, 'token')}."]
    if requests.draft:
        sentences.append(
            f"It verifies {count(requests.draft, 'drafted token')} per request. "
            "The rates assume that all are accepted, and that drafting is free."
        )
    if (gpus := max(model.tp, model.ep)) > 1:
        sentences.append(f"Bytes and memory are per GPU, with {gpus} GPUs.")
    if model.ep > model.tp:
        sentences.append(f"The batch is divided among {model.ep // model.tp} copies of the attention.")
    if model.is_uneven:
        sentences.append("The model does not divide evenly, so the busiest GPU is shown. Not every engine allows that.")
    return sentences


def _columns(has_expected: bool) -> dict[str, Callable[[Limit], str]]:
    expected: dict[str, Callable[[Limit], str]] = {
        "expected MB": lambda limit: _megabytes(limit.expected_step_bytes),
        "expected µs": lambda limit: micros(limit.expected_step_us),
        "expected tokens/s": lambda limit: _rate(limit.expected_tokens_per_s),
    }
    return {
        "hardware": lambda limit: limit.hardware,
        "batch": lambda limit: f"{limit.batch:,}",
        "MB/step": lambda limit: _megabytes(limit.step_bytes),
        "least step µs": lambda limit: micros(limit.model_floor_us),
        "most tokens/s": lambda limit: _rate(limit.max_tokens_per_s),
        "roof": lambda limit: limit.roof or UNKNOWN,
        **(expected if has_expected else {}),
        "needs GiB": lambda limit: f"{limit.needed_bytes / 2**30:,.1f}",
        "has GiB": lambda limit: UNKNOWN if limit.memory_bytes is None else f"{limit.memory_bytes / 2**30:,.1f}",
        "fits": lambda limit: {None: UNKNOWN, True: "yes", False: "no"}[limit.fits],
    }


def _megabytes(size_bytes: int) -> str:
    return f"{size_bytes / 1e6:,.0f}" if size_bytes >= 1e7 else f"{size_bytes / 1e6:,.2f}"


def _rate(tokens_per_s: float) -> str:
    return f"{tokens_per_s:,.0f}" if tokens_per_s >= 100 else f"{tokens_per_s:,.1f}"


def _has_expected_first_token(limit: Limit) -> bool:
    return limit.expected_first_token_us > NOTABLE_RATIO * limit.first_token_us


def _first_token(requests: Requests, limits: Sequence[Limit]) -> str:
    times = []
    for hardware, limit in {limit.hardware: limit for limit in limits}.items():
        expected = f" (expected {duration(limit.expected_first_token_us)})" if _has_expected_first_token(limit) else ""
        times.append(f"{duration(limit.first_token_us)} on {hardware}{expected}")
    cached = f", of which {requests.prefix:,} are cached," if requests.prefix else ""
    return (
        f"The first token for a prompt of {count(requests.context, 'token')}{cached} takes at least {', '.join(times)}."
    )


def _what_is_expected(model: Model) -> str:
    sentences = []
    if any(weight.experts for layer in model.layers for weight in layer.weights):
        sentences.append("A least time sends all tokens to the same experts. An expected time routes them uniformly.")
    if any(block.state for block in model.blocks):
        sentences.append("An expected time includes writing the recurrent state back in every step.")
    return " ".join([*sentences, "Both are at the hardware's peaks."])
