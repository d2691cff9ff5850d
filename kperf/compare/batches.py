"""Removes the effect of traffic from a serving engine's step time, by comparing only steps with the same batch."""

import numpy as np
import pandas as pd
from sqlalchemy import Connection

from kperf.queries.frames import id_list, query
from kperf.stats.difference import Sides

MATCHED_NOTE = "on steps with matching batch sizes"
NO_MATCH_NOTE = "has no steps with matching batch sizes on the two sides; send both the same requests"
DIFFERENT_TRAFFIC_NOTE = "the sides served different traffic, and this row has no shape to match on"
_TOKEN_BUCKET_RATIO = 1.02  # steps whose token counts differ by less have matching batches
_MIN_COMMON_MIX = 0.99  # if the sides' distributions of batches overlap this much, their traffic is the same


def matched_step_times(connection: Connection, timelines: pd.DataFrame, sides: Sides) -> pd.DataFrame | None:
    """Returns each run's `wall_us` and `busy_us` on the batches that both sides have, or None if the traffic is equal.

    `timelines` are rows of `all_regimes`, all of one regime.
    """
    slowest_ranks = timelines.sort_values("wall_us").drop_duplicates("run_id", keep="last")
    steps = query(
        connection,
        "SELECT run_id, line, requests, tokens, step_us + coalesce(between_us, 0) AS wall_us, busy_us "
        f"FROM timeline_step WHERE run_id IN ({id_list(slowest_ranks['run_id'])})",
    ).merge(slowest_ranks[["run_id", "line"]])
    token_bucket = np.round(np.log(steps["tokens"].fillna(1).clip(lower=1)) / np.log(_TOKEN_BUCKET_RATIO))
    _, new_ids = sides
    steps = steps.assign(
        batch=steps.groupby([steps["requests"].fillna(0), token_bucket]).ngroup(), is_new=steps["run_id"].isin(new_ids)
    )
    common_mix = pd.crosstab(steps["batch"], steps["is_new"], normalize="columns").min(axis=1)
    if common_mix.sum() >= _MIN_COMMON_MIX:
        return None
    steps = steps[steps["batch"].map(common_mix) > 0]
    columns = ["wall_us", "busy_us"]
    # Each step is measured against its batch's typical time, so it does not matter how often a run has that batch.
    typical_by_batch = steps.groupby(["batch", "is_new"])[columns].mean().groupby("batch").mean()
    typical_by_step = typical_by_batch.loc[steps["batch"]].set_axis(steps.index)
    expected_by_run = typical_by_step.groupby(steps["run_id"]).sum()
    return steps.groupby("run_id")[columns].sum() / expected_by_run * typical_by_step.mean()
