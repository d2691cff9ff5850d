"""Groups the host's threads into actors.

An actor is a sequence of API calls that never overlap. Threads that run alternately, such as the Python thread and
autograd's thread, form one actor. A thread that runs concurrently with them is an actor of its own.
"""

from collections import Counter, defaultdict

from kperf.records.sample import SampleStep

MAIN = -1  # the actor that issues most of the step; any other actor is identified by its thread


def actors(step: SampleStep) -> dict[int, int]:
    """Returns the actor of each thread. A thread that launches nothing, such as a watchdog, has none."""
    streams: dict[int, set[int]] = defaultdict(set)
    launch_counts: Counter[int] = Counter()
    for launch in step.launches:
        if launch.host_call >= 0:
            thread = step.host_calls[launch.host_call].thread
            streams[thread].add(launch.stream)
            launch_counts[thread] += 1
    busiest = max(launch_counts, key=launch_counts.__getitem__, default=step.thread)
    autograd_threads = {
        span.thread for span in step.ranges if step.texts[span.text].name.startswith("autograd::engine")
    }

    def is_main(thread: int) -> bool:
        if thread == busiest or thread in autograd_threads:
            return True
        shares_a_stream = not streams[thread].isdisjoint(streams[busiest])
        return shares_a_stream and not _run_concurrently(step, thread, busiest)

    return {step.thread: MAIN} | {thread: MAIN if is_main(thread) else thread for thread in launch_counts}


def _run_concurrently(step: SampleStep, one: int, other: int) -> bool:
    """Returns whether either thread begins an API call while the other is in one."""
    call_ends = {one: 0, other: 0}
    for call in step.host_calls:
        if call.thread in call_ends:
            if call.start < call_ends[other if call.thread == one else one]:
                return True
            call_ends[call.thread] = call.start + call.duration
    return False
