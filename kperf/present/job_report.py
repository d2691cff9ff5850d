"""A job in words and tables: who is late, and how fast its collectives run."""

from statistics import median

from kperf.jobs.ceilings import UNKNOWN_LINK
from kperf.present.document import Block, Heading, Table
from kperf.queries.frames import Record, records
from kperf.queries.jobs import JobTables, Verdict
from kperf.wording import count, duration, listed_ranks, percent, place

RANK_COLUMNS = [
    *("rank", "run", "host", "step_us", "compute_us", "exposed_comm_us", "wait_us", "host_wait_us", "other_idle_us"),
    "last_arrivals",
]
COLLECTIVE_COLUMNS = [
    *("kind", "bytes", "group_size", "calls", "time_us", "wait_us", "algbw_gbs", "busbw_gbs", "floor_us", "sol_pct"),
    "ceiling",
]
RANKS_SHOWN, COLLECTIVES_SHOWN = 16, 30
_REGIMES_SHOWN = 3
_NOTABLE = 0.02  # of the step


def verdict(found: Verdict) -> list[str]:
    ranks, late = found.ranks, found.stragglers
    waits = [row["wait_us"] for row in ranks if row["wait_us"] is not None and not row["is_straggler"]]
    if not waits:
        return ["No collective is matched between ranks, so kperf cannot say who waits."] if len(ranks) > 1 else []
    share = median(waits) / median(row["step_us"] for row in ranks)
    usual = f"{duration(median(waits))}{' a step' if ranks[0]['steps'] else ''}, or {percent(100 * share)} of it"
    if not found.lateness:
        if share < _NOTABLE:
            return [f"No one rank is at fault, and the ranks hardly wait for each other: the usual one waits {usual}."]
        return [f"No one rank is at fault: lateness wanders between them. The usual rank waits {usual}."]
    them = listed_ranks(row["rank"] for row in late).capitalize()
    last = [f"{row['last_arrivals']:,} of {row['matched']:,}" for row in late]
    opening = f"{them} is the straggler: it is last in {last[0]} collectives."
    if len(late) > 1:
        opening = f"{them} share the blame as stragglers: rank {late[0]['rank']} is last in {last[0]} collectives, "
        opening += f"and rank {late[1]['rank']} in {last[1]}."
    return [f"{opening} The others wait {usual}.", found.lateness.account]


def headline(found: Verdict) -> str:
    steps, times = max(row["steps"] or 0 for row in found.ranks), [row["step_us"] for row in found.ranks]
    what = f"{count(steps, 'step')} of" if steps else "no marked or repeating step, and from first launch to last"
    return f"{count(len(times), 'rank')}, {what} {duration(median(times))}."


def _shown(ranks: list[Record], limit: int) -> list[Record]:
    """Those that wait least, and then the usual one and the one that waits most."""
    if len(ranks) <= limit:
        return ranks
    ordered = sorted(ranks, key=lambda row: (not row["is_straggler"], row["wait_us"] or 0))
    extremes = [ordered[max(len(ordered) // 2, limit - 2)], ordered[-1]] if limit > 2 else []
    return ordered[: limit - len(extremes)] + extremes


def _titled(table: Table) -> Table:
    """Elsewhere a rank is a place in a ranking, and a wait is for the host."""
    return table._replace(titles=[{"#": "rank", "wait µs": "waiting µs"}.get(title, title) for title in table.titles])


def rank_blocks(job: JobTables, verdicts: list[Verdict], limit: int) -> list[Block]:
    page: list[Block] = []
    for found in verdicts[:_REGIMES_SHOWN]:
        names = [
            name for name in RANK_COLUMNS if name not in ("run", "host") or len({row[name] for row in found.ranks}) > 1
        ]
        page += [Heading(place(f"Job {job.name}", found.ranks[0]["regime"])), headline(found), *verdict(found)]
        page.append(_titled(Table.of(_shown(found.ranks, limit), names)))
        if len(found.ranks) > limit:
            page.append(f"Of {len(found.ranks):,} ranks, these wait least, usually and most; --limit shows more.")
    if others := [found.ranks[0]["regime"] for found in verdicts[_REGIMES_SHOWN:]]:
        page.append(f"Choose its other regimes with --regime: {', '.join(others[:12])}.")
    return page


def collective_notes(job: JobTables) -> list[str]:
    rows = records(job.collectives)
    found = ["A time is the shortest among the ranks; the rest is waiting. Bandwidths are as in nccl-tests."]
    if all(row["wait_us"] is None for row in rows):
        found = []
    elif any(row["includes_waiting"] for row in rows):
        found.append("Where some of a group's ranks are missing, the time may include waiting for them.")
    if any((row["sol_pct"] or 0) > 105 and row["ceiling"].startswith("nccl-tests") for row in rows):
        found.append("A kernel can beat nccl-tests, whose time for a small message includes launching it.")
    if any(row["bytes"] is None for row in rows):
        found.append("For sizes, capture with `record_shapes=True`, or export from nsys with `--include-blobs=true`.")
    if any(row["ceiling"] == UNKNOWN_LINK for row in rows):
        found.append("For a ceiling between machines, ingest the output of nccl-tests on the same ranks.")
    elif any(row["ceiling"].startswith("data sheet") for row in rows):
        found.append("A data sheet knows no latency. Ingest the output of nccl-tests to judge small messages fairly.")
    return found


def collective_blocks(job: JobTables, limit: int) -> list[Block]:
    rows = records(job.collectives)
    if not rows:
        return [f"Job {job.name} has no collectives."]
    waiting = ["includes_waiting"] if any(row["includes_waiting"] for row in rows) else []
    page: list[Block] = [Heading(f"Job {job.name}"), _titled(Table.of(rows[:limit], COLLECTIVE_COLUMNS + waiting))]
    if len(rows) > limit:
        page.append(f"… and {count(len(rows) - limit, 'smaller row')}; show them with --limit.")
    return page + list(collective_notes(job))
