"""Commands that maintain the database: runs, refresh, rm, verify, export, copy and hardware."""

from pathlib import Path

import click

from kperf.cli.common import FILE, db_option, emit, note, open_store, output_option, row_options, write
from kperf.wording import count


@click.command()
@click.option("--warnings", is_flag=True, help="List the warnings from reading each run's file.")
@row_options
def runs(warnings: bool) -> None:
    """List the runs, including earlier versions."""
    from kperf.queries import inventory
    from kperf.queries.selection import current_runs, outdated

    with open_store().reading() as connection:
        rows = inventory.run_warnings(connection) if warnings else inventory.runs(connection)
        notes = outdated(current_runs(connection))
    emit(rows, columns=[name for name in rows.columns if name not in ("run_id", "read_by")])
    note(*notes)


@click.command()
@click.argument("runs", nargs=-1)
@db_option
def refresh(runs: tuple[str, ...]) -> None:
    """Re-read the runs that an older kperf ingested.

    Each run is read from its original file, with its original options. If the file is missing or has changed, the run
    is reported and left unchanged. That is an error only if the run is listed in RUNS.
    """
    from kperf.workflows.refresh import refresh as read_again

    outcomes = []
    for run, outcome, detail in read_again(open_store(), runs, note):
        outcomes.append(outcome)
        if outcome == "failed":
            note(f"warning: cannot refresh {run}: {detail}. If it has moved, `kperf ingest` it from there.")
    refreshed = outcomes.count("refreshed")
    current = outcomes.count("current")
    failed = outcomes.count("failed")
    write(f"Runs read again: {refreshed}. Already up to date: {current}. Could not be read: {failed}.\n")
    click.get_current_context().exit(2 if failed and runs else 0)


@click.command()
@click.argument("runs", nargs=-1, required=True)
@db_option
def rm(runs: tuple[str, ...]) -> None:
    """Remove runs or jobs, by name or glob.

    All their versions are removed from the database. Their source files are not deleted.
    """
    from kperf.workflows.upkeep import remove_runs

    removed = remove_runs(open_store(), runs)
    write(f"Removed {', '.join(map(repr, removed))}.\n")


@click.command()
@click.argument("runs", nargs=-1)
@row_options
def verify(runs: tuple[str, ...]) -> None:
    """Check the stored data for corruption or edits.

    Stored values and text are checked against their hashes, and against the source files that still exist.
    """
    from kperf.workflows.verify import verify as check

    checks = check(open_store(), runs)
    emit(checks)
    click.get_current_context().exit(1 if checks["ok"].eq(False).any() else 0)


@click.command()
@click.argument("run")
@output_option
@db_option
def export(run: str, output: Path | None) -> None:
    """Export a run as TOML, or an experiment as JSON.

    A run is written in the measurements.toml format. Ingesting the output gives the same values.
    """
    from kperf.workflows.export import export as export_text

    write(export_text(open_store(), run), output)


@click.command()
@click.argument("databases", nargs=-1, required=True, metavar="[SOURCE] TARGET")
@db_option
def copy(databases: tuple[str, ...]) -> None:
    """Copy a whole database into a new one.

    Use it for a backup, or to move between SQLite and PostgreSQL. SOURCE defaults to --db.
    """
    from kperf.db.store import Store
    from kperf.workflows import upkeep

    if len(databases) > 2:
        raise click.UsageError("expected TARGET, or SOURCE and TARGET")
    source = Store(databases[0], note) if len(databases) == 2 else open_store()
    target = Store(databases[-1], note)
    write(f"Copied {count(upkeep.copy(source, target), 'run')} from {source.name} to {target.name}.\n")


@click.group(invoke_without_command=True)
@row_options
@click.pass_context
def hardware(ctx: click.Context) -> None:
    """List, add and remove hardware profiles."""
    if ctx.invoked_subcommand is None:
        ctx.invoke(list_hardware)


@hardware.command("list")
@row_options
def list_hardware() -> None:
    """List the stored and the bundled hardware profiles."""
    from kperf.queries import inventory

    emit(inventory.hardware(inventory.catalog(open_store()).profiles.values()))


@hardware.command("show")
@click.argument("name")
@row_options
def show_hardware(name: str) -> None:
    """Show a profile's ceilings, and where each comes from."""
    from kperf.queries import inventory

    emit(inventory.ceilings([inventory.catalog(open_store()).require(name)]))


@hardware.command("add")
@click.argument("file", type=FILE)
@db_option
def add_hardware(file: Path) -> None:
    """Add or override profiles from a TOML file, and recompute the affected floors."""
    from kperf.workflows.upkeep import add_profiles

    added, changed = add_profiles(open_store(), file)
    write(f"Stored {', '.join(repr(profile.name) for profile in added)}; {changed:,} floors were recomputed.\n")


@hardware.command("rm")
@click.argument("name")
@db_option
def remove_hardware(name: str) -> None:
    """Remove an added profile. If it overrode a bundled profile, that one applies again."""
    from kperf.workflows.upkeep import remove_profile

    write(f"Removed {name!r}; {remove_profile(open_store(), name):,} floors were recomputed.\n")


COMMANDS: list[click.Command] = [runs, refresh, rm, verify, export, copy, hardware]
