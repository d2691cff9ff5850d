"""What `torch.compile(model)` reaches in a step, and what calling the compiled model costs the host."""

import re

from kperf.advice import constants
from kperf.advice.step import AnalysedStep, Call, launches_of
from kperf.records import families


def update_launches(step: AnalysedStep) -> set[int]:
    """Returns the launches between a backward pass and the next forward pass, which are outside the model.

    They clip the gradients, update the weights and log. A step that the profiler cut elsewhere has them in its middle.
    """
    outside: list[Call] = []
    follows_backward = False
    for call in step.calls:
        if call.is_backward:
            follows_backward = True
        elif call.family == families.OPTIMIZER:
            outside.append(call)
        elif call.family in families.MATRIX or "embedding" in call.row.label:
            follows_backward = False
        elif follows_backward:
            outside.append(call)
    return set(launches_of(outside))


def layer_stack(step: AnalysedStep) -> str | None:
    """Returns PyTorch's own stack of transformer layers, if the step runs one.

    It reads its mask's values, which breaks the graph, and the compiler does not resume inside `torch.nn`.
    """
    modules = (text.name for text in step.sample.texts if text.kind == "module")
    return next((match[1] for name in modules if (match := re.fullmatch(r"(Transformer(En|De)coder)_\d+", name))), None)


def _is_in_module(call: Call) -> bool:
    return any(text.kind == "module" for text in call.enclosing)


def launches_between_modules(step: AnalysedStep) -> set[int]:
    """Returns the launches of the forward pass that no module issues, such as a loss or a policy's sampling."""
    if not any(map(_is_in_module, step.calls)):  # the trace has no stacks
        return set()
    return set(launches_of(call for call in step.calls if not call.is_backward and not _is_in_module(call)))


def _model_calls(step: AnalysedStep) -> int:
    """Counts the calls of outermost modules that run a GEMM or a convolution. A GAN's step has four."""
    ranges = step.sample.ranges
    outermost = set()
    for launch in launches_of(step.of_family(*families.MATRIX)):
        index = step.sample.launches[launch].range
        module = None
        while index >= 0:
            module = index if step.sample.texts[ranges[index].text].kind == "module" else module
            index = ranges[index].parent
        outermost.add(module)
    return len(outermost - {None})


def entry_us(step: AnalysedStep, scenario: int) -> float:
    """Returns the host's time for the guards and the autograd wrappers of a compiled model that is trained."""
    if not step.is_training:
        return 0
    launch_us = host_us(step, {launch.host_call for launch in step.sample.launches}) / len(step.sample.launches)
    slowness = max(launch_us / constants.USUAL_LAUNCH_US, 1)
    return slowness * constants.COMPILED_PASS_US[scenario] * max(len(step.micro_batches), _model_calls(step), 1)


def host_us(step: AnalysedStep, host_calls: set[int]) -> float:
    """Returns the host's time for issuing these calls, with no profiler."""
    calls = zip(step.program.api_calls, step.program.host_work_us(1), strict=True)
    return sum(work_us + call.cost_us for call, work_us in calls if call.host_call in host_calls)
