"""Simulates a repeating cycle of edited steps, and returns its steady-state period.

Each actor issues its API calls in order, and blocks where it blocked in the trace. Each stream runs its launches in the
order in which they arrive.
"""

import math
from collections import defaultdict, deque
from collections.abc import Container, Generator, Sequence
from statistics import median
from typing import NamedTuple

from kperf.replay import constants
from kperf.replay.edits import Edit
from kperf.replay.program import ApiCall, Program
from kperf.replay.threads import MAIN

_CYCLES = 2  # the period is steady from the second cycle on
_SIDE_STREAM = -(2**62)  # the stream for an edit's moved launches; no real stream has this id


class EditedStep(NamedTuple):
    """One step of the cycle."""

    program: Program
    edit: Edit
    collectives: Container[int] = ()  # the launches that wait for other ranks


class Played(NamedTuple):
    period_us: float  # of the whole cycle
    ends_us: list[float]  # of each launch in the cycle's last step, from the start of the cycle
    durations_us: list[float]


class Arrival(NamedTuple):
    """A rank is ready to start a collective."""

    step_number: int  # counted over all cycles
    launch: int
    time_us: float


# A call, the share of it that the edit leaves, the host's work since the previous scheduled call, and the call's own
# cost without any wait. A named tuple would make scheduling markedly slower.
_ScheduledCall = tuple[ApiCall, float, float, float]


def _schedule(step: EditedStep, overhead_factor: float) -> list[_ScheduledCall]:
    """Returns the edited calls that launch or wait. Most calls do neither, and only add to the time before the next."""
    calls = step.program.api_calls
    edit = step.edit
    host_work_us = step.program.host_work_us(overhead_factor)
    has_one_actor = all(call.actor == MAIN for call in calls)
    launch_us = 0.0  # the host's time to issue a launch that the edit adds
    if edit.added:
        pairs = zip(calls, host_work_us, strict=True)
        launch_us = median([work_us + call.cost_us for call, work_us in pairs if call.launches] or [0])
    schedule = []
    skipped_us = 0.0
    for call, work_us in zip(calls, host_work_us, strict=True):
        share_left = edit.host.get(call.host_call, 1.0)
        work_us *= edit.pauses.get(call.host_call, 1.0)
        cost_us = max(min(call.cost_us, edit.costs.get(call.host_call, math.inf)), 0)
        if share_left != 1:
            work_us -= (1 - share_left) * min(work_us, constants.MAX_LAUNCH_WORK_US)
            cost_us -= (1 - share_left) * min(cost_us, constants.MAX_LAUNCH_WORK_US)
        if launch_us:
            work_us += share_left * launch_us * sum(index in edit.added for index in call.launches)
        if call.launches or call.blocks or call is calls[-1] or not has_one_actor:
            schedule.append((call, share_left, skipped_us + work_us, cost_us))
            skipped_us = 0.0
        else:
            skipped_us += work_us + cost_us
    return schedule


def simulate(cycle: Sequence[EditedStep], overhead_factor: float) -> Generator[Arrival, float, Played]:
    """Simulates one rank. It yields at each collective, and resumes when it is sent the collective's start time.

    `overhead_factor` is 0 to replay the steps as they were traced, and 1 to subtract the profiler's estimated overhead.
    """
    distinct_steps = {id(step): step for step in cycle}
    prepared = {key: _PreparedStep(step, overhead_factor) for key, step in distinct_steps.items()}
    state = _State()
    cycle_ends_us = [(0.0, 0.0)]  # on the host and on the GPU
    for number in range(_CYCLES * len(cycle)):
        step = prepared[id(cycle[number % len(cycle)])]
        ends_us = yield from state.play(step, number)
        if (number + 1) % len(cycle) == 0:
            cycle_ends_us.append((max(state.actor_clocks.values()), max(state.stream_clocks.values(), default=0)))
    (host_start_us, gpu_start_us), (host_end_us, gpu_end_us) = cycle_ends_us[-2:]
    period_us = max(host_end_us - host_start_us, gpu_end_us - gpu_start_us)
    origin_us = max(host_end_us, gpu_end_us) - period_us
    return Played(period_us, [end_us - origin_us for end_us in ends_us], step.durations_us)


class _PreparedStep:
    """An edited step with all its times worked out, so that it can be played repeatedly."""

    def __init__(self, step: EditedStep, overhead_factor: float) -> None:
        self.source = step
        self.schedule = _schedule(step, overhead_factor)
        tasks = step.program.tasks
        self.durations_us = [step.edit.durations.get(index, task.duration_us) for index, task in enumerate(tasks)]
        self.gaps_us = [step.edit.gaps.get(index, task.gap_us) for index, task in enumerate(tasks)]
        for index, time_us in step.edit.added.items():
            self.gaps_us[index] += time_us + constants.QUEUE_GAP_US


class _State:
    """The state that carries over from one step to the next. Times are in microseconds."""

    def __init__(self) -> None:
        self.actor_clocks: dict[int, float] = defaultdict(float)  # when each actor's last call returned
        self.stream_clocks: dict[int, float] = defaultdict(float)  # when each stream's last launch ends
        self.launch_queue: deque[float] = deque(maxlen=constants.QUEUE_DEPTH)  # the ends of the latest launches
        self.main_call_start = 0.0

    def play(self, step: _PreparedStep, step_number: int) -> Generator[Arrival, float, list[float]]:
        """Plays one step, and returns the end time of each launch."""
        program, edit, collectives = step.source
        # This is the replay's inner loop, so it works on local names.
        durations = step.durations_us
        gaps = step.gaps_us
        actor_clocks = self.actor_clocks
        stream_clocks = self.stream_clocks
        launch_queue = self.launch_queue
        earlier_steps_end = stream_clocks.copy()
        ends = [0.0] * len(durations)
        for call, share_left, host_work_us, cost_us in step.schedule:
            call_start = actor_clocks[call.actor] + host_work_us
            if call.follows is not None:
                handover = self.main_call_start if call.follows == MAIN else actor_clocks[call.follows]
                call_start = max(actor_clocks[call.actor], handover + host_work_us)
            if call.launches and share_left and len(launch_queue) == launch_queue.maxlen:
                call_start = max(call_start, launch_queue[0])
            if call.actor == MAIN:
                self.main_call_start = call_start
            for index in call.launches:
                stream, _, latency_us, _, after_launch, after_stream, stall_us = program.tasks[index]
                ready = stream_clocks[stream]
                if after_launch >= 0:
                    ready = max(ready, ends[after_launch])
                if after_stream is not None:
                    ready = max(ready, earlier_steps_end[after_stream])
                if durations[index] and index not in edit.moved:
                    start = max(call_start + latency_us, ready + gaps[index]) + stall_us
                    if index in collectives:
                        start = yield Arrival(step_number, index, start)
                    ends[index] = start + durations[index]
                    stream_clocks[stream] = max(stream_clocks[stream], ends[index])
                    continue
                if stall_us:  # the launch did not cause the stall, so the stall stays when the launch leaves
                    ready = stream_clocks[stream] = max(call_start + latency_us, ready) + stall_us
                if index in edit.moved:
                    stream_clocks[_SIDE_STREAM] = max(stream_clocks[_SIDE_STREAM], call_start) + durations[index]
                else:
                    stream_clocks[stream] = ready  # the stream still waits for what the removed launch waited for
                ends[index] = stream_clocks[stream]
            if call.launches and durations[call.launches[0]]:
                launch_queue.append(ends[call.launches[-1]])
            if call.blocks and call.host_call not in edit.unblocked:
                awaited = [ends[index] for index in call.awaited_launches]
                awaited += [earlier_steps_end[stream] for stream in call.awaited_streams]
                actor_clocks[call.actor] = max(call_start, *awaited) + call.cost_us
            else:
                actor_clocks[call.actor] = call_start + cost_us
        return ends
