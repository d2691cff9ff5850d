"""How a trial times its steps, on a made-up clock."""

from itertools import cycle
from types import SimpleNamespace

import pytest

from kperf.gpu.inside import timing


@pytest.mark.parametrize("period", [5, 16, 24])
def test_a_long_step_that_recurs_counts_in_its_true_share(monkeypatch, period):
    clock = SimpleNamespace(now_s=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now_s))
    timer = timing.BlockTimer(lambda: None, lambda: 0, workers=0)
    steps_s = [0.3] + [0.005] * (period - 1)  # a policy's rollout, and then its updates
    for step_s in cycle(steps_s):
        clock.now_s += step_s
        if timer.count_step():
            break
    assert timer.median_block().step_us == pytest.approx(1e6 * sum(steps_s) / period)
