"""How often `kperf compare` raises a false alarm, and how often it finds a change, beside a plain t-test per row."""

import numpy as np
from scipy import stats

from kperf.stats.difference import Rules, judge

ROWS, TRIALS, TICK_US = 20, 1000, 0.032
TIMES_US = np.geomspace(1.3, 300, ROWS)
CHANGED = 5  # a row of 5.4 µs


def side(random, runs, noise_pct, change_pct=0.0):
    times = TIMES_US[:, None] * random.lognormal(0, noise_pct / 100, (ROWS, runs))
    times[CHANGED] *= 1 + change_pct / 100
    return np.round(times / TICK_US) * TICK_US


def false_alarms(random, runs, noise_pct):
    """The share of comparisons of equal code in which any row is called changed."""
    ours = plain = 0
    for _ in range(TRIALS):
        base, new = side(random, runs, noise_pct), side(random, runs, noise_pct)
        ours += any(judge(a, b, Rules(), ROWS).verdict in ("faster", "slower") for a, b in zip(base, new, strict=True))
        with np.errstate(all="ignore"):
            figures = (base.mean(1), base.std(1, ddof=1), runs, new.mean(1), new.std(1, ddof=1), runs)
            plain += (stats.ttest_ind_from_stats(*figures, equal_var=False).pvalue < 0.05).any()
    return ours / TRIALS, plain / TRIALS


def power(random, runs, noise_pct, change_pct):
    pairs = ((side(random, runs, noise_pct), side(random, runs, noise_pct, change_pct)) for _ in range(TRIALS))
    return sum(judge(a[CHANGED], b[CHANGED], Rules(), ROWS).verdict == "slower" for a, b in pairs) / TRIALS


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    print("| Runs a side | Noise | False alarms | The same, plain t-test | Finds 5 % | Finds 10 % | Finds 25 % |")
    print("|---:|---:|---:|---:|---:|---:|---:|")
    for noise in (0.5, 1, 3):
        for count in (3, 5, 8):
            rates = [*false_alarms(generator, count, noise), *(power(generator, count, noise, c) for c in (5, 10, 25))]
            print(f"| {count} | {noise} % | " + " | ".join(f"{100 * rate:.1f} %" for rate in rates) + " |")
