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
    """Returns the launches that no module issues, such as a policy's sampling, or a loss and its gradient."""
    if not any(map(_is_in_module, step.calls)):  # the trace has no stacks
        return set()
    outside = []
    follows_loss = False  # until the backward pass reaches the model's last GEMM
    for call in step.calls:
        if not call.is_backward:
            follows_loss = not _is_in_module(call)
        elif call.family in families.MATRIX:
            follows_loss = False
        if follows_loss:
            outside.append(call)
    return set(launches_of(outside))


def obstacle(step: AnalysedStep) -> str | None:
    """Returns what the compiler cannot handle: a `double backward`, on which it raises, or an `rnn`, which it skips."""
    ops = {text.name for text in step.sample.texts if text.kind == "op"}
    if any(re.search(r"BackwardBackward\d", op) for op in ops):
        return "double backward"
    return "rnn" if ops & {"aten::lstm", "aten::gru", "aten::rnn_tanh", "aten::rnn_relu"} else None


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


def entry_us(step: AnalysedStep, scenario: int, has_graphs: bool = False) -> float:
    """Returns the host's time for the guards and the autograd wrappers of a model that is newly compiled."""
    if step.is_compiled:
        return 0
    calls = max(len(step.micro_batches), _model_calls(step), 1)
    trained = _trained_calls(step, calls)
    time_us = trained * constants.COMPILED_PASS_US[scenario] + (calls - trained) * constants.COMPILED_CALL_US[scenario]
    if has_graphs:
        time_us += constants.GRAPHED_PARAMETER_US[scenario] * _accumulated_gradients(step)
    launch_us = host_us(step, {launch.host_call for launch in step.sample.launches}) / len(step.sample.launches)
    return time_us * max(launch_us / constants.USUAL_LAUNCH_US, 1)


def _trained_calls(step: AnalysedStep, model_calls: int) -> int:
    """Returns how many of the model's calls have a backward pass, which has two GEMMs for each of the forward pass."""
    matmuls = step.of_family(*families.MATRIX)
    backward = sum(call.is_backward for call in matmuls)
    if not backward or backward == len(matmuls):  # the trace may not show which pass a call is in
        return model_calls if step.is_training else 0
    return min(max(round(model_calls * backward / (2 * (len(matmuls) - backward))), 1), model_calls)


def _accumulated_gradients(step: AnalysedStep) -> int:
    names = (step.sample.texts[span.text].name for span in step.sample.ranges)
    return sum(name.endswith("evaluate_function: torch::autograd::AccumulateGrad") for name in names)


def host_us(step: AnalysedStep, host_calls: set[int]) -> float:
    """Returns the host's time for issuing these calls, with no profiler."""
    calls = zip(step.program.api_calls, step.program.host_work_us(1), strict=True)
    return sum(work_us + call.cost_us for call, work_us in calls if call.host_call in host_calls)
