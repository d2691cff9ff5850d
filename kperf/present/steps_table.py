"""What `kperf steps` shows people."""

import pandas as pd

from kperf.present.document import Block, Heading, Table
from kperf.present.kernels import known, varying
from kperf.queries.frames import records


def overview(table: pd.DataFrame, batches: pd.DataFrame) -> list[Block]:
    place = ["run", *varying(table, "process", "device"), "regime"]
    split = [name for name in ("plan_us", "outside_us", "comm_us", "other_us") if table[name].any()]
    split = [name for name in split if name != "outside_us" or "plan_us" in split]
    figures = ["steps", "step_us", *known(table, "p50_us", "p99_us"), "busy_us", *split, "idle_us", "idle_pct"]
    has_outliers = (table["step_with_outliers_us"] > 1.001 * table["step_us"]).any()
    figures += ["steady_steps", "step_with_outliers_us"] if has_outliers else []
    figures += ["between_us"] if (table["between_us"] >= table["step_us"] / 100).any() else []
    figures += known(table, "host_wait_us", "requests", "tokens_per_s", "model_floor_us", "model_tokens_per_s")
    rows = [
        row | {"regime": (row["regime"] or "(none)") + (" (inferred)" if row["inferred"] else "")}
        for row in records(table)
    ]
    result: list[Block] = [Table.of(rows, place + figures)]
    if has_outliers:
        result.append("The step and its parts are means of the steady steps. p50 and p99 include outliers and stalls.")
    if len(batches):
        columns = [name for name in batches.columns if name in place or name not in ("process", "device")]
        result += [Heading("Step time by batch size", 3), Table.of(records(batches), columns)]
    return result
