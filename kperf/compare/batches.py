"""A serving engine's step time with the traffic taken out: steps are compared only with steps of like batch."""

import numpy as np
import pandas as pd
from sqlalchemy import Connection

from kperf.queries.frames import id_list, query
from kperf.stats.difference import Sides

LIKE = "on steps of like batch"
NONE_ALIKE = "has no steps of like batch on both sides; send both the same requests"
UNEVEN = "the sides served different traffic, and it has no shape"
_SPREAD = 1.02  # steps whose numbers of tokens differ by less are alike
_SAME_MIX = 0.99  # of the steps


def on_like_batches(connection: Connection, lines: pd.DataFrame, sides: Sides) -> pd.DataFrame | None:
    """By run, `wall_us` and `busy_us` of a step of the batches that both sides have. None if their traffic is the same.

    `lines` are rows of `all_regimes`, of one regime.
    """
    lines = lines.sort_values("wall_us").drop_duplicates("run_id", keep="last")
    steps = query(
        connection,
        "SELECT run_id, line, requests, tokens, step_us + coalesce(between_us, 0) AS wall_us, busy_us "
        f"FROM timeline_step WHERE run_id IN ({id_list(lines['run_id'])})",
    ).merge(lines[["run_id", "line"]])
    size = np.round(np.log(steps["tokens"].fillna(1).clip(lower=1)) / np.log(_SPREAD))
    steps = steps.assign(batch=steps.groupby([steps["requests"].fillna(0), size]).ngroup())
    steps = steps.assign(is_new=steps["run_id"].isin(sides[1]))
    mix = pd.crosstab(steps["batch"], steps["is_new"], normalize="columns")
    if mix.min(axis=1).sum() >= _SAME_MIX:
        return None
    steps = steps[steps["batch"].map(mix.min(axis=1)) > 0]
    columns = ["wall_us", "busy_us"]
    # Each step is measured against what its batch usually takes, so it does not matter how often a run has that batch.
    usual = steps.groupby(["batch", "is_new"])[columns].mean().groupby("batch").mean().loc[steps["batch"]]
    expected = usual.set_axis(steps.index).groupby(steps["run_id"]).sum()
    return steps.groupby("run_id")[columns].sum() / expected * usual.mean()
