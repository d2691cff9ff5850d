"""Where each regime's step goes: plan, outside, exposed communication, other work and idle."""

from typing import Any

import pandas as pd
from sqlalchemy import Connection

from kperf.queries.frames import Record, frame, id_list, query, records

COLUMNS = [
    *("run", "process", "device", "regime", "steps", "step_us", "busy_us", "idle_pct"),
    *("plan_us", "outside_us", "comm_us", "other_us", "idle_us", "ranks", "fastest_step_us", "is_slowest"),
]


def place(row: Record) -> tuple[Any, ...]:
    return row["run"], row["process"], row["device"], row["regime"]


def split(connection: Connection, rows: pd.DataFrame) -> pd.DataFrame:
    """A row per rank and regime of `rows`. Times are means per step, or totals where there are no steps.

    The five parts add up to `step_us`. Without a plan, all of the kernels' time is `outside_us`.
    """
    in_plan: dict[tuple[Any, ...], float] = {}
    comm: dict[tuple[Any, ...], float] = {}
    for row in records(rows[["run", "process", "device", "regime", "section", "total_own_us", "comm_us"]]):
        own = (row["total_own_us"] or 0) - (row["comm_us"] or 0)
        in_plan[place(row)] = in_plan.get(place(row), 0) + (own if row["section"] == "plan" else 0)
        comm[place(row)] = comm.get(place(row), 0) + (row["comm_us"] or 0)
    lines = query(
        connection,
        "SELECT r.name AS run, t.* FROM timeline t JOIN run r ON r.id = t.run_id "
        f"WHERE t.run_id IN ({id_list(rows['run_id'].unique())}) AND t.span_us > 0 ORDER BY t.run_id, t.position",
    )
    result = []
    for line in (line for line in records(lines) if place(line) in in_plan):
        span, busy, other = line["span_us"], line["busy_us"], line["other_us"] or 0
        parts = {
            "step_us": span,
            "busy_us": busy,
            "plan_us": in_plan[place(line)],
            "outside_us": max(round(busy - in_plan[place(line)] - comm[place(line)], 6), 0),
            "comm_us": comm[place(line)],
            "other_us": other,
            "idle_us": max(span - busy - other, 0),
        }
        result.append(line | {name: total / (line["steps"] or 1) for name, total in parts.items()})
        result[-1]["idle_pct"] = 100 * (1 - busy / span)
    table = frame(result, COLUMNS)
    ranks = table.groupby(["run", "regime"])["step_us"]
    return table.assign(
        ranks=ranks.transform("size"),
        fastest_step_us=ranks.transform("min"),
        is_slowest=ranks.rank(method="first", ascending=False) == 1,
    )


def longest_waits(rows: pd.DataFrame) -> "pd.Series[float]":
    """The three labels with the most idle time before them, per step."""
    return gaps(rows).groupby("label", sort=False)["idle_step_us"].sum().nlargest(3)


def gaps(rows: pd.DataFrame) -> pd.DataFrame:
    """The rows that idle gaps come before, the longest waits first."""
    waits = rows.assign(idle_step_us=rows["idle_before_us"] / rows["steps"].fillna(1))
    waits = waits[waits["idle_step_us"] > 0].sort_values("idle_step_us", ascending=False, kind="stable")
    return waits[["id", "run", "process", "device", "regime", "phase", "label", "shape", "calls", "idle_step_us"]]
