"""The Ranks page: each rank's step time in a job, which rank arrives last, and its collectives against
their ceiling.
"""

from typing import Any

from kperf.dashboard import ui
from kperf.dashboard.figures import ranks as figures
from kperf.dashboard.grid import grid
from kperf.dashboard.scope import NO_REGIME
from kperf.db.store import Connection
from kperf.name_matching import choose
from kperf.present import job_report as present
from kperf.queries import jobs
from kperf.queries.frames import Record, records

_TITLES = {"rank": "rank", "wait_us": "waiting µs"}


def _scope(row: Record) -> ui.Params:
    return {"run": row["run"], "rank": str(row["rank"]), "regime": row["regime"] or NO_REGIME}


def _overview_url(row: Record) -> str:
    return ui.url("/overview", **_scope(row))


def layout(connection: Connection, params: ui.Params) -> ui.Page:
    job_names = list(jobs.listing(connection)["job"])
    if not job_names:
        hint = "Ingest the traces of all ranks in one command, or with `kperf ingest --as-job NAME`."
        return ui.Page(ui.empty("No jobs yet", hint))
    job = jobs.job(connection, params.get("job") or None)
    verdicts = {verdict.ranks[0]["regime"] or NO_REGIME: verdict for verdict in jobs.verdicts(connection, job)}
    regime = choose("regime", params["regime"], verdicts)[0] if params.get("regime") else next(iter(verdicts))
    verdict = verdicts[regime]
    ranks, columns = present.step_parts(verdict.ranks)
    pickers = ui.row(
        ui.picker("job", "Job", job.name, job_names, "regime", 260), ui.picker("regime", "Regime", regime, verdicts)
    )
    summary = " ".join(present.verdict(verdict))
    pace_rank = next((row for row in ranks if row["sets_pace"]), ranks[0])
    advice = ui.link(f"What to change on rank {pace_rank['rank']}", "/overview", **_scope(pace_rank))
    plots = [_last_arrivals(ranks), _bandwidth(connection, job)]
    plots = [card for card in plots if card is not None]
    columns = [name for name in columns if name != "host" or len({row["host"] for row in ranks}) > 1]
    collectives = grid("collectives", records(job.collectives), present.COLLECTIVE_COLUMNS, params, None, _TITLES)
    page = [
        pickers,
        ui.card(
            "Where each rank's step goes",
            *([ui.notice(summary, "warn" if verdict.stragglers else "info", advice)] if summary else []),
            *map(ui.notice, job.notes),
            ui.plot("split", figures.split(ranks, columns, _overview_url)),
            aside=present.headline(verdict),
        ),
        ui.row(*plots, kind="pair even" if len(plots) > 1 else ""),
        ui.card("Collectives", collectives, note=" ".join(present.collective_notes(job))),
        ui.card("Ranks", grid("ranks", ranks, columns, params, ("run", _overview_url), _TITLES)),
    ]
    return ui.Page(page, {"job": job.name, "regime": regime}, _scope(pace_rank))


def _last_arrivals(ranks: list[Record]) -> Any:
    if not any(row["matched"] for row in ranks):
        return None
    note = "A rank may arrive last in one process group only because it waited in another."
    return ui.card("Who arrives last", ui.plot("last", figures.last_arrivals(ranks, _overview_url)), note=note)


def _bandwidth(connection: Connection, job: jobs.JobTables) -> Any:
    if not (rows := [row for row in records(job.collectives) if row["busbw_gbs"]]):
        return None
    curves = jobs.ceiling_curves(connection, job)
    note = "Dotted lines are the ceilings." if curves else f"There is no ceiling: {rows[0]['ceiling']}."
    return ui.card("Bus bandwidth by size", ui.plot("bandwidth", figures.bandwidth(rows, curves)), note=note)
