"""Commands for jobs of several ranks: ranks, collectives and jobs."""

import click

from kperf.cli.common import emit, for_people, note, open_store, row_options

_job_option = click.option("--job", "name", metavar="NAME", help="The job.  [default: the newest]")
_limit_option = click.option("--limit", "-n", type=click.IntRange(1), help="Rows to show.  [default: a screenful]")


@click.command()
@_job_option
@click.option("--regime", help="Only this regime.")
@_limit_option
@row_options
def ranks(name: str | None, regime: str | None, limit: int | None) -> None:
    """Each rank's step, split into compute, transfer and waiting; and who is late, and why."""
    from kperf.present import job_report as present
    from kperf.queries import jobs

    with open_store().reading() as connection:
        job = jobs.job(connection, name, regime)
        verdicts = jobs.verdicts(connection, job)
    emit(
        job.ranks.iloc[:limit], lambda: [*present.rank_blocks(job, verdicts, limit or present.RANKS_SHOWN), *job.notes]
    )
    if not for_people():
        note(*(line for found in verdicts[:1] for line in present.verdict(found)), *job.notes)


@click.command()
@_job_option
@_limit_option
@row_options
def collectives(name: str | None, limit: int | None) -> None:
    """A job's collectives by kind and size: time, waiting, bandwidth, and how near the links' limit they run."""
    from kperf.present import job_report as present
    from kperf.queries import jobs

    with open_store().reading() as connection:
        job = jobs.job(connection, name)
    rows = job.collectives.iloc[:limit]
    emit(rows, lambda: [*present.collective_blocks(job, limit or present.COLLECTIVES_SHOWN), *job.notes])
    if not for_people():
        note(*job.notes)


@click.command("jobs")
@row_options
def list_jobs() -> None:
    """List the jobs, the newest first."""
    from kperf.queries import jobs

    with open_store().reading() as connection:
        emit(jobs.listing(connection), columns=["job", "ranks", "world_size", "runs"])


COMMANDS: list[click.Command] = [ranks, collectives, list_jobs]
