"""Says how fast a model can be served on a GPU at best, and whether it fits."""

from math import ceil
from typing import NamedTuple

from kperf.errors import KperfError
from kperf.models import limit
from kperf.models.decoder import Load, Model
from kperf.roofline import identity
from kperf.roofline.hardware import Profile

USABLE_MEMORY = 0.95  # of what the driver reports; its reserve, the CUDA context and the activations take the rest


class Requests(NamedTuple):
    context: int  # the length of each: its prompt for the first token, and all its tokens in a decode step
    prefix: int = 0  # the prompt's tokens that are already cached
    draft: int = 0  # the drafted tokens that a step verifies for each

    def check(self) -> None:
        if self.context < 1 or min(self.prefix, self.draft) < 0:
            raise KperfError("--context must be at least 1, and --prefix and --draft cannot be negative")
        if self.prefix >= self.context:
            raise KperfError(f"--prefix {self.prefix} leaves no token to compute; raise --context, which includes it")


class Limit(NamedTuple):
    """The columns of `kperf limit`, which docs/models.md describes. Sizes are those on the busiest GPU."""

    hardware: str
    batch: int
    context: int
    step_bytes: int
    step_flops: int
    memory_floor_us: float
    compute_floor_us: float | None
    model_floor_us: float
    max_tokens_per_s: float
    roof: str | None  # None if the compute floor is unknown
    needed_bytes: int
    memory_bytes: int | None
    fits: bool | None
    left_out: str | None
    expected_step_bytes: int
    expected_step_us: float
    expected_tokens_per_s: float
    first_token_us: float
    expected_first_token_us: float
    cache_bytes: int
    parameters: int


def limit_of(model: Model, profile: Profile, batch: int, requests: Requests) -> Limit:
    # With more GPUs for the experts than for attention, each group of `tp` GPUs serves its share of the requests.
    own_batch = ceil(batch / max(model.ep // model.tp, 1))
    per_request = 1 + requests.draft
    own_tokens = own_batch * per_request
    context = own_batch * (requests.context + requests.draft)
    step = limit.work(model, Load(own_batch, own_tokens, context, outputs=own_tokens, routed=batch * per_request))
    memory_us, compute_us = limit.floors_us(step.bytes, step.flops, profile)
    floor_us, expected_us = _least_and_expected_us(step, profile)
    prefill = limit.work(model, Load(1, requests.context - requests.prefix, requests.context))
    first_token_us, expected_first_token_us = _least_and_expected_us(prefill, profile)
    cache_bytes = limit.cache_bytes(model, own_batch, requests.context + requests.draft)
    needed_bytes = model.stored_bytes + cache_bytes
    memory_bytes = identity.memory_bytes(profile)
    fits = None if memory_bytes is None else needed_bytes <= USABLE_MEMORY * memory_bytes
    roof = "memory" if floor_us == memory_us else "compute"
    return Limit(
        hardware=profile.name,
        batch=batch,
        context=requests.context,
        step_bytes=step.bytes,
        step_flops=sum(step.flops.values()),
        memory_floor_us=memory_us,
        compute_floor_us=compute_us,
        model_floor_us=floor_us,
        max_tokens_per_s=batch * per_request / floor_us * 1e6,
        roof=None if compute_us is None else roof,
        needed_bytes=needed_bytes,
        memory_bytes=memory_bytes,
        fits=None if fits and step.left_out else fits,
        left_out="; ".join(step.left_out) or None,
        expected_step_bytes=step.expected_bytes,
        expected_step_us=expected_us,
        expected_tokens_per_s=batch * per_request / expected_us * 1e6,
        first_token_us=first_token_us,
        expected_first_token_us=expected_first_token_us,
        cache_bytes=cache_bytes,
        parameters=model.parameters,
    )


def _least_and_expected_us(work: limit.StepWork, profile: Profile) -> tuple[float, float]:
    return limit.least_us(work.bytes, work.flops, profile), limit.least_us(work.expected_bytes, work.flops, profile)
