"""Builds the pages for a multi-GPU job: which ranks are stragglers, and how fast its collectives run."""

from statistics import median

from kperf.jobs.ceilings import UNKNOWN_LINK, UNKNOWN_MACHINES
from kperf.present.document import Block, Heading, Table
from kperf.queries.frames import Record, records
from kperf.queries.jobs import JobTables, Verdict
from kperf.wording import count, duration, listed_ranks, percent, place

_RANK_COLUMNS = [
    "rank",
    "run",
    "host",
    "step_us",
    "compute_us",
    "exposed_comm_us",
    "wait_us",
    "host_wait_us",
    "other_idle_us",
    "last_arrivals",
]
COLLECTIVE_COLUMNS = [
    "kind",
    "bytes",
    "group_size",
    "calls",
    "time_us",
    "wait_us",
    "algbw_gbs",
    "busbw_gbs",
    "floor_us",
    "sol_pct",
    "ceiling",
]
RANKS_SHOWN = 16
COLLECTIVES_SHOWN = 30
_REGIMES_SHOWN = 3
_MAX_NAMED_REGIMES = 12
_NOTABLE_OUTLIERS = 1.01  # the mean of all steps over the steady step
_NOTABLE_WAIT_SHARE = 0.02  # of the step
_SHOWN_UNMATCHED_SHARE = 0.001  # of the step
_ABOVE_CEILING_PCT = 105  # a smaller excess is measurement noise
# In other tables, `rank` is a position in a ranking, and a wait is for the host.
_JOB_TITLES = {"#": "rank", "wait µs": "waiting µs"}


def verdict(regime: Verdict) -> list[str]:
    """Returns sentences that say whether the job has a straggler, and how long the other ranks wait."""
    ranks = regime.ranks
    waits_us = [row["wait_us"] for row in ranks if row["wait_us"] is not None and not row["is_straggler"]]
    if not waits_us:
        return [_without_waits(ranks)] if len(ranks) > 1 else []
    share = median(waits_us) / median(row["step_us"] for row in ranks)
    per_step = " per step" if ranks[0]["steps"] else ""
    typical_wait = f"{duration(median(waits_us))}{per_step}, or {percent(100 * share)} of the time"
    if not regime.lateness:
        if _has_notable_unmatched(ranks):
            unmatched = duration(max(row["unmatched_us"] for row in ranks))
            return [
                f"kperf cannot say whether there is a straggler: up to {unmatched}{per_step} may be transfer or "
                f"waiting. In the other collectives, a typical rank waits {typical_wait}."
            ]
        if share < _NOTABLE_WAIT_SHARE:
            return [
                f"There is no straggler, and the ranks hardly wait for each other: a typical rank waits {typical_wait}."
            ]
        return [
            "There is no single straggler: different ranks are late at different times. "
            f"A typical rank waits {typical_wait}."
        ]
    return [f"{_stragglers_sentence(regime.stragglers)} The others wait {typical_wait}.", regime.lateness.account]


def _without_waits(ranks: list[Record]) -> str:
    latest = max(ranks, key=lambda row: row["last_arrivals"])
    if not latest["last_arrivals"]:
        return "No collective is matched between ranks, so kperf cannot say who waits."
    return (
        f"Ranks are missing, so kperf cannot say who waits. Of those that are here, rank {latest['rank']} arrives "
        f"last in {latest['last_arrivals']:,} of {latest['matched']:,} collectives."
    )


def _has_notable_unmatched(ranks: list[Record]) -> bool:
    return any(row["unmatched_us"] >= _NOTABLE_WAIT_SHARE * row["step_us"] for row in ranks)


def step_parts(ranks: list[Record]) -> tuple[list[Record], list[str]]:
    """Returns the ranks and the columns to show, such that time which may be waiting is not shown as transfer."""
    if not any(row["unmatched_us"] >= _SHOWN_UNMATCHED_SHARE * row["step_us"] for row in ranks):
        return ranks, _RANK_COLUMNS
    columns = list(_RANK_COLUMNS)
    columns.insert(columns.index("wait_us") + 1, "unmatched_us")
    transfers_us = (max(row["exposed_comm_us"] - row["unmatched_us"], 0) for row in ranks)
    rows = [
        {**row, "exposed_comm_us": None if row["wait_us"] is None else transfer_us}
        for row, transfer_us in zip(ranks, transfers_us, strict=True)
    ]
    return rows, columns


def _stragglers_sentence(stragglers: list[Record]) -> str:
    names = listed_ranks(row["rank"] for row in stragglers).capitalize()
    arrivals = [f"{row['last_arrivals']:,} of {row['matched']:,}" for row in stragglers]
    if len(stragglers) == 1:
        return f"{names} is the straggler: it arrives last in {arrivals[0]} collectives."
    return (
        f"{names} are the stragglers: rank {stragglers[0]['rank']} arrives last in {arrivals[0]} collectives, "
        f"and rank {stragglers[1]['rank']} in {arrivals[1]}."
    )


def headline(regime: Verdict) -> str:
    ranks = count(len(regime.ranks), "rank")
    time = duration(median(row["step_us"] for row in regime.ranks))
    if step_counts := [row["steps"] for row in regime.ranks if row["steps"]]:
        text = f"{ranks}, {count(max(step_counts), 'step')} of {time}"
        if any(row["step_us"] > _NOTABLE_OUTLIERS * row["steady_step_us"] for row in regime.ranks):
            steady = duration(median(row["steady_step_us"] for row in regime.ranks))
            return f"{text}, outliers included. The steady step takes {steady}."
        return f"{text}."
    return f"{ranks}, no marked or repeating step, and {time} from the first launch to the last."


def _shown_ranks(ranks: list[Record], limit: int) -> list[Record]:
    """Returns the ranks that wait least, followed by the median rank and the one that waits most."""
    if len(ranks) <= limit:
        return ranks
    ordered = sorted(ranks, key=lambda row: (not row["is_straggler"], row["wait_us"] or 0))
    if limit <= 2:
        return ordered[:limit]
    median_index = max(len(ordered) // 2, limit - 2)
    return [*ordered[: limit - 2], ordered[median_index], ordered[-1]]


def _job_table(rows: list[Record], names: list[str]) -> Table:
    table = Table.of(rows, names)
    return table._replace(titles=[_JOB_TITLES.get(title, title) for title in table.titles])


def rank_blocks(job: JobTables, verdicts: list[Verdict], limit: int) -> list[Block]:
    page: list[Block] = []
    for regime in verdicts[:_REGIMES_SHOWN]:
        ranks, columns = step_parts(regime.ranks)
        constant = [name for name in ("run", "host") if len({row[name] for row in ranks}) == 1]
        page += [Heading(place(f"Job {job.name}", ranks[0]["regime"])), headline(regime), *verdict(regime)]
        page.append(_job_table(_shown_ranks(ranks, limit), [name for name in columns if name not in constant]))
        if len(ranks) > limit:
            page.append(
                f"Of {len(ranks):,} ranks, these are the ones that wait least, the median, "
                "and the one that waits most. --limit shows more."
            )
    if other_regimes := [regime.ranks[0]["regime"] for regime in verdicts[_REGIMES_SHOWN:]]:
        page.append(f"Choose its other regimes with --regime: {', '.join(other_regimes[:_MAX_NAMED_REGIMES])}.")
    return page


def collective_notes(job: JobTables) -> list[str]:
    rows = records(job.collectives)
    notes = []
    if any(row["wait_us"] is not None for row in rows):
        notes.append(
            "A collective's time is the shortest among its ranks, and the rest is waiting. "
            "Bandwidths are defined as in nccl-tests."
        )
    if any(row["includes_waiting"] for row in rows):
        notes.append("Where a group's ranks are missing, the time includes waiting for them, and gives no bandwidth.")
    if any(row["ceiling"] == UNKNOWN_MACHINES for row in rows):
        notes.append(
            'To name the machines, call `profiler.add_metadata("host_name", socket.gethostname())` on each rank.'
        )
    above_ceiling = [row for row in rows if row["sol_pct"] and row["sol_pct"] > _ABOVE_CEILING_PCT]
    if any(row["ceiling"].startswith("nccl-tests") for row in above_ceiling):
        notes.append("A kernel can beat nccl-tests, whose time for a small message includes the launch overhead.")
    if any(row["bytes"] is None for row in rows):
        notes.append("For sizes, capture with `record_shapes=True`, or export from nsys with `--include-blobs=true`.")
    if any(row["ceiling"] == UNKNOWN_LINK for row in rows):
        notes.append("For a ceiling between machines, ingest the output of nccl-tests on the same ranks.")
    elif any(row["ceiling"].startswith("data sheet") for row in rows):
        notes.append("A data sheet gives no latency. Ingest the output of nccl-tests to judge small messages fairly.")
    return notes


def collective_blocks(job: JobTables, limit: int) -> list[Block]:
    rows = records(job.collectives)
    if not rows:
        return [f"Job {job.name} has no collectives."]
    waiting = ["includes_waiting"] if any(row["includes_waiting"] for row in rows) else []
    page: list[Block] = [Heading(f"Job {job.name}"), _job_table(rows[:limit], COLLECTIVE_COLUMNS + waiting)]
    if len(rows) > limit:
        page.append(f"… and {count(len(rows) - limit, 'smaller row')}; show them with --limit.")
    return page + list(collective_notes(job))
