"""Commands for multi-rank jobs: ranks, collectives and jobs."""

import click

from kperf.cli.common import emit, is_human_readable, note, open_store, row_options

_job_option = click.option("--job", "name", metavar="NAME", help="The job.  [default: the newest]")
_limit_option = click.option(
    "--limit", "-n", type=click.IntRange(1), help="Number of rows to show.  [default: one screen]"
)


@click.command()
@_job_option
@click.option("--regime", help="Only this regime.")
@_limit_option
@row_options
def ranks(name: str | None, regime: str | None, limit: int | None) -> None:
    """Break down each rank's step and find stragglers.

    The step is split into compute, transfer and waiting. A straggler is reported with the reason that it is late.
    """
    from kperf.present import job_report as present
    from kperf.queries import jobs

    with open_store().reading() as connection:
        job = jobs.job(connection, name, regime)
        verdicts = jobs.verdicts(connection, job)
    ranks_shown = limit or present.RANKS_SHOWN
    emit(job.ranks.iloc[:limit], lambda: [*present.rank_blocks(job, verdicts, ranks_shown), *job.notes])
    if not is_human_readable():
        if verdicts:
            note(*present.verdict(verdicts[0]))
        note(*job.notes)


@click.command()
@_job_option
@_limit_option
@row_options
def collectives(name: str | None, limit: int | None) -> None:
    """List a job's collectives by kind and size.

    Each row has the time, the waiting, the bandwidth, and how close that is to the interconnect's limit.
    """
    from kperf.present import job_report as present
    from kperf.queries import jobs

    with open_store().reading() as connection:
        job = jobs.job(connection, name)
    rows = job.collectives.iloc[:limit]
    emit(rows, lambda: [*present.collective_blocks(job, limit or present.COLLECTIVES_SHOWN), *job.notes])
    if not is_human_readable():
        note(*job.notes)


@click.command("jobs")
@row_options
def list_jobs() -> None:
    """List the jobs, newest first."""
    from kperf.queries import jobs

    with open_store().reading() as connection:
        emit(jobs.listing(connection), columns=["job", "ranks", "world_size", "runs"])


COMMANDS: list[click.Command] = [ranks, collectives, list_jobs]
