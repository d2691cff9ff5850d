"""Reads out of a sample step what a replay needs: what the host did, and what each launch waited for."""

from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kperf.records.sample import HostCall, SampleStep
from kperf.replay import constants, overhead, threads
from kperf.replay.threads import MAIN

_SLACK_NS = 3000  # between the clocks of the host and the GPU
_STALL_NS = 200_000
_HELD_BACK_NS = 500_000  # a launch that starts so long after its call was behind a long queue
_HANDOVER_NS = 300_000  # a thread that goes on so soon after another was waiting for it


class Issue(NamedTuple):
    """One API call. Times are microseconds."""

    call: int  # its index in the sample
    think_us: float  # the host's time since its actor's call before, or since what it follows
    overhead_us: float  # the profiler's part of that
    cost_us: float  # of the call itself, after any waiting
    launches: list[int]
    waits_for: list[int]  # launches
    waits_for_earlier: list[int]  # streams, for what the steps before have left on them
    actor: int = MAIN
    follows: int | None = None  # another actor: the start of the main one's last call, or the end of any other's

    @property
    def blocks(self) -> bool:
        return bool(self.waits_for or self.waits_for_earlier)


class Task(NamedTuple):
    """One launch."""

    stream: int
    duration_us: float
    latency_us: float  # from the start of its API call, if nothing holds it up
    gap_us: float  # after the launch that it follows
    after: int  # a launch of another stream that it waits for, or -1
    after_earlier: int | None  # another stream, for what the steps before have left on it
    stall_us: float  # for which it could have run and did not. No change that kperf knows wins this


@dataclass(frozen=True)
class Program:
    issues: list[Issue]  # the last one stands for the end of the step, and launches nothing
    tasks: list[Task]
    pace: float = 1.0  # corrects the host's times, where the step was also timed with no profiler
    _thinking: dict[float, list[float]] = field(default_factory=dict, init=False)

    def thinking_us(self, profiler: float) -> list[float]:
        """The host's time before each call, with so many times the profiler's cost taken out.

        That cost is known on average only, so what one stretch cannot give is taken from the next few.
        """
        if profiler not in self._thinking:
            result, owed = self._thinking.setdefault(profiler, []), 0.0
            for issue in self.issues:
                owed += profiler * issue.overhead_us
                taken = min(owed, (1 - constants.LEAST_HOST_SHARE) * issue.think_us) if issue.actor == MAIN else 0
                result.append(min(self.pace * (issue.think_us - taken), issue.think_us))
                owed = 0.9 * (owed - taken)
        return self._thinking[profiler]

    def without_tail(self, step: SampleStep) -> "Program":
        """Drops the host's time between its last call and the last launch's end.

        A host that ran ahead of the GPU, or whose trace ends there, only seems to work through that time.
        """
        *issues, last = self.issues
        after_us = (step.end - max(launch.start + launch.duration for launch in step.launches)) / 1e3
        return replace(self, issues=[*issues, last._replace(think_us=min(last.think_us, max(after_us, 0)))])

    def without_stall(self) -> "Program":
        """Drops the longest stall."""
        longest = max(self.tasks, key=lambda task: task.stall_us)
        return replace(self, tasks=[task._replace(stall_us=0) if task is longest else task for task in self.tasks])


def program(step: SampleStep) -> Program:
    issues = _Host(step).issues()
    tasks = _tasks(step, issues)
    for place, issue in enumerate(issues[1:], 1):
        if issue.launches and step.launches[issue.launches[0]].in_graph and not issue.blocks:
            # A profiler prepares each node of a graph inside the call that launches it.
            first = tasks[issue.launches[0]]
            extra_us = max(min(issue.cost_us, first.latency_us) - constants.GRAPH_LAUNCH_US, 0)
            tasks[issue.launches[0]] = first._replace(latency_us=first.latency_us - extra_us)
            think_us, overhead_us = issue.think_us + extra_us, issue.overhead_us + extra_us
            issues[place] = issue._replace(think_us=think_us, overhead_us=overhead_us, cost_us=issue.cost_us - extra_us)
    return Program(issues, tasks)


def _end(step: SampleStep, launch: int) -> int:
    return step.launches[launch].start + step.launches[launch].duration


def _earlier(step: SampleStep) -> dict[int, int]:
    """When each stream had finished the steps before. Where the trace lacks those, when this step began."""
    return {launch.stream: step.begin for launch in step.launches} | step.earlier


class _Host:
    def __init__(self, step: SampleStep) -> None:
        self.step, self.actors, self.earlier = step, threads.actors(step), _earlier(step)
        self.launched: dict[int, list[int]] = defaultdict(list)
        self.streams: dict[int, set[int]] = defaultdict(set)  # by actor
        for index, launch in enumerate(step.launches):
            self.launched[launch.host_call].append(index)
            actor = self.actors[step.host_calls[launch.host_call].thread] if launch.host_call >= 0 else MAIN
            self.streams[actor].add(launch.stream)
        self.issued: dict[int, list[int]] = defaultdict(list)  # by stream
        self.now: dict[int, int] = {MAIN: 0}  # when each actor's last call ended
        self.main_began = 0

    def issues(self) -> list[Issue]:
        step = self.step
        calls = [index for index, call in enumerate(step.host_calls) if call.thread in self.actors]
        main = [index for index in calls if self.actors[step.host_calls[index].thread] == MAIN]
        others = {thread for thread, actor in self.actors.items() if actor != MAIN}
        *profilers, last_profiler = overhead.before_each(step, main, others)
        profiler_us = dict(zip(main, profilers, strict=True))
        # Behind a full queue most calls are slow, so the usual one is among the quickest quarter.
        lengths = sorted(step.host_calls[call].duration for call in self.launched if call >= 0) or [0]
        usual_ns = lengths[len(lengths) // 4]

        issues = [Issue(-1, 0, 0, 0, self.launched[-1], [], [])]
        for index in calls:
            call, own = step.host_calls[index], self.launched.get(index, [])
            actor = self.actors[call.thread]
            for each in own:
                self.issued[step.launches[each].stream].append(each)
            waits_for, streams, cost = self._blocked(call, own) if call.blocking else ([], [], call.duration)
            if not call.blocking and len(own) == 1 and step.launches[own[0]].start - call.start > cost + _HELD_BACK_NS:
                cost = min(cost, round(3 * usual_ns))  # the queue was full, which the replay finds out for itself
            since, follows = self._since(actor, call.start)
            times = max(call.start - since, 0) / 1e3, profiler_us.get(index, 0), cost / 1e3
            issues.append(Issue(index, *times, own, waits_for, streams, actor, follows))
            self.now[actor] = max(self.now.get(actor, 0), call.start + call.duration)
            self.main_began = call.start if actor == MAIN else self.main_began
        tail_us = max(step.host_end - self.now[MAIN], 0) / 1e3 if calls else 0
        return [*issues, Issue(len(step.host_calls), tail_us, last_profiler, 0, [], [], [])]

    def _since(self, actor: int, time: int) -> tuple[int, int | None]:
        """When the work before an actor's call began, and the actor that it had waited for until then."""
        own = self.now.get(actor)
        if actor != MAIN:  # after a pause, it was the main actor that gave it more to do
            return (own, None) if own is not None and time - own < _HANDOVER_NS else (self.main_began, MAIN)
        for other, ended in self.now.items():
            if time - _HANDOVER_NS < ended <= time and ended > self.now[MAIN] + _HANDOVER_NS:
                return ended, other
        return self.now[MAIN], None

    def _blocked(self, call: HostCall, own: list[int]) -> tuple[list[int], list[int], int]:
        """What a blocking call waits for, which is what had finished when it returned, and its time after that."""
        step, returned = self.step, call.start + call.duration
        waits_for, earlier, ready = list(own), [], [call.start, *(_end(step, each) for each in own)]
        is_for_all = "Device" in call.name or "Ctx" in call.name
        streams = self.streams[self.actors[call.thread]]
        for stream in set().union(*self.streams.values()) if is_for_all else streams:
            if done := bisect_right(self.issued[stream], returned + _SLACK_NS, key=lambda each: _end(step, each)):
                waits_for.append(self.issued[stream][done - 1])
                ready.append(_end(step, waits_for[-1]))
            elif returned + _SLACK_NS >= self.earlier[stream]:
                earlier.append(stream)
                ready.append(self.earlier[stream])
        if not waits_for and not earlier:  # it waited for a step further back
            return [], [], min(call.duration, round(1e3 * constants.LATENCY_US))
        return waits_for, earlier, returned - max(ready)


def _tasks(step: SampleStep, issues: list[Issue]) -> list[Task]:
    tasks: dict[int, Task] = {}
    queues: dict[int, list[int]] = defaultdict(list)
    told_to_wait: set[int] = set()  # the streams that have had no launch since a call of StreamWaitEvent
    earlier, streams = _earlier(step), {launch.stream for launch in step.launches}
    reach: dict[int, int] = {}  # by stream, the last end so far
    for issue in issues[:-1]:
        call = step.host_calls[issue.call] if issue.call >= 0 else None
        if call and "StreamWaitEvent" in call.name:
            told_to_wait = set(streams)
        for number, index in enumerate(issue.launches):
            launch = step.launches[index]
            queue = queues[launch.stream]
            free = reach[launch.stream] if queue else min(earlier[launch.stream], launch.start)
            # A graph's later nodes, and launches with no call, are as if they had been queued long before.
            began, cost = (call.start, 0 if call.blocking else call.duration) if call and not number else (-(2**62), 0)
            latency = min(launch.start - began, cost + 1e3 * constants.LATENCY_US)
            is_late = launch.start - max(free, began + latency) > 2e3 * constants.LATENCY_US
            after, after_earlier = -1, None
            if is_late or launch.stream in told_to_wait or (launch.in_graph and len(streams) > 1):
                ended, after, after_earlier = _last_finished_elsewhere(step, queues, earlier, index)
                free = max(free, ended)
            stall = launch.start - max(free, began + latency)
            stall = stall if stall > _STALL_NS else 0
            start = launch.start - stall
            gap: float = start - free
            if free < began + cost or not (queue or is_late):  # it waited for the host, so its own gap did not show
                is_late = start - max(free, began + latency) > 2e3 * constants.LATENCY_US
                gap = 1e3 * constants.QUEUE_GAP_US
                latency = start - began if is_late and call else latency
            times = launch.duration / 1e3, latency / 1e3 if call and not number else 0, gap / 1e3
            tasks[index] = Task(launch.stream, *times, after, after_earlier, stall / 1e3)
            queue.append(index)
            reach[launch.stream] = max(reach.get(launch.stream, -(2**62)), _end(step, index))
            told_to_wait.discard(launch.stream)
    return [tasks[index] for index in range(len(tasks))]


def _last_finished_elsewhere(
    step: SampleStep, queues: dict[int, list[int]], earlier: dict[int, int], launch: int
) -> tuple[int, int, int | None]:
    """What another stream finished last before the launch began: when, and which launch or which stream's old work."""
    stream, time = step.launches[launch].stream, step.launches[launch].start
    found: list[tuple[int, int, int | None]] = []
    for other in earlier.keys() - {stream}:
        if done := bisect_right(queues[other], time, key=lambda each: _end(step, each)):
            found.append((_end(step, queues[other][done - 1]), queues[other][done - 1], None))
        elif earlier[other] <= time:
            found.append((earlier[other], -1, other))
    return max(found, key=lambda each: each[0], default=(-(2**62), -1, None))
