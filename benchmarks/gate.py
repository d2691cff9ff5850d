"""Simulates the gate on a nightly benchmark, and prints its false alarms and its power for docs/ci.md.

Usage: python benchmarks/gate.py [NIGHTS]
"""

import sys

import numpy as np

from kperf.stats import from_history
from kperf.stats.difference import Rules

ROWS = 3400
HISTORY = 10  # nights
SLOWED_ROWS = 30  # for each size of regression
REGRESSIONS = (1.05, 1.1, 1.2)
SCENARIOS = ("normal", "heavy tails", "slow drift", "a cold night")


def times_us(rng, scenario, rows=ROWS):
    """Returns a row per measurement and a column per night. Each row has its own noise, from 0.2 to 2 %."""
    size = rows, HISTORY + 1
    noise = rng.standard_t(4, size) / np.sqrt(2) if scenario == "heavy tails" else rng.normal(size=size)
    factors = 1 + 0.002 * 10 ** rng.random((rows, 1)) * noise + rng.normal(0, 0.003, HISTORY + 1)
    if scenario == "slow drift":  # the machine slows by 0.1 % a night, and each row wanders by as much
        factors += np.cumsum(rng.normal(0.001, 0.001, size), axis=1)
    if scenario == "a cold night":
        factors[:, rng.integers(HISTORY)] *= rng.uniform(1.1, 1.6, rows)
    return 10 ** rng.uniform(0.3, 4, (rows, 1)) * factors


def is_slower(times):
    judged = from_history.judge(times[:, :-1], times[:, -1:], Rules())
    return np.array([row.difference.verdict == "slower" for row in judged])


def simulate(scenario, nights, seed=0):
    """Returns the share of quiet nights that fail, and the share of each size of regression that is caught."""
    rng = np.random.default_rng(seed)
    failed = 0
    caught = np.zeros(len(REGRESSIONS))
    factors = np.repeat(REGRESSIONS, SLOWED_ROWS)
    for _ in range(nights):
        # A row's new time does not affect the verdicts of the others, so one night serves both purposes.
        times = times_us(rng, scenario, ROWS + len(factors))
        times[ROWS:, -1] *= factors
        slower = is_slower(times)
        failed += slower[:ROWS].any()
        caught += slower[ROWS:].reshape(len(REGRESSIONS), -1).mean(axis=1)
    return failed / nights, caught / nights


if __name__ == "__main__":
    print("| Noise | Quiet nights that fail | Catches 5 % | Catches 10 % | Catches 20 % |\n|---|--:|--:|--:|--:|")
    for name in SCENARIOS:
        false_alarms, power = simulate(name, int(sys.argv[1]) if len(sys.argv) > 1 else 300)
        print(f"| {name.capitalize()} | {' | '.join(f'{100 * share:.1f} %' for share in (false_alarms, *power))} |")
