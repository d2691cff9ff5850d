"""Commands that measure: profile and calibrate."""

import glob
from pathlib import Path
from typing import Any

import click

from kperf.cli.common import db_option, note, open_store, output_option, traces_option, write
from kperf.cli.ingest import ingest_files, ingest_quietly, request_of, run_options
from kperf.cli.try_command import name_of, sandbox_option, timeout_option


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@click.option("--repeat", type=click.IntRange(1), default=1, help="Processes to capture: RUN-1, RUN-2, …")
@click.option("--torch", "is_torch", is_flag=True, help="Use the PyTorch profiler, from outside, for a few steps.")
@timeout_option
@sandbox_option
@click.option("--counters", is_flag=True, help="Also sample GPU metrics, and run ncu on the kernels with most to win.")
@click.option("--nsys", "nsys_path", metavar="PATH", help="The nsys program.  [default: from the PATH]")
@click.option("--api-range", is_flag=True, help="Capture only from cudaProfilerStart to cudaProfilerStop.")
@click.option("--nsys-flag", "flags", multiple=True, metavar="FLAG", help="One more flag for nsys; may be repeated.")
@traces_option
@run_options
def profile(
    command: tuple[str, ...],
    repeat: int,
    is_torch: bool,
    timeout_s: float,
    has_sandbox: bool,
    counters: bool,
    nsys_path: str | None,
    api_range: bool,
    flags: tuple[str, ...],
    parent: Path | None,
    **given: Any,
) -> None:
    """Capture COMMAND with nsys or the PyTorch profiler and ingest it, with the current commit.

    If the command fails, nothing is ingested. Example: kperf profile --repeat 5 --run base -- python model.py
    """
    from kperf import vcs
    from kperf.gpu import naming
    from kperf.runner.profile import ncu, nsys
    from kperf.runner.rounds import Arm
    from kperf.workflows import folders
    from kperf.workflows.ingest import prepare

    if is_torch and (counters or nsys_path or api_range or flags):
        raise click.UsageError("--torch does not use nsys, so leave out its options and --counters")
    if not is_torch and not has_sandbox:
        raise click.UsageError("--no-sandbox goes with --torch; under nsys the program runs once, with no sandbox")
    program, store = "" if is_torch else nsys.find(nsys_path), open_store()
    options = prepare(store, request_of(given))  # a slip in the options should not cost a capture
    name = given["run"] or name_of(command)
    given["commit"] = given["commit"] or vcs.head()
    names, job = [f"{name}-{number}" for number in range(1, repeat + 1)] if repeat > 1 else [name], given["as_job"]
    jobs = [f"{job}-{number}" for number in range(1, repeat + 1)] if job and repeat > 1 else [job] * repeat
    folder = folders.new_folder(store, name, parent)
    if is_torch:
        return _profile_torch(command, names, jobs, folder, timeout_s, has_sandbox, given)
    sampling = nsys.sampling_flags(program) if counters else []
    if counters and not sampling:
        note(f"warning: nsys cannot sample this GPU's metrics, so it only traces. {ncu.PERMISSION}")
    exports = nsys.Nsys(program, api_range, [*sampling, *flags]).repeat(Arm(name, command), repeat, folder, note)
    if counters and (page := ncu.capture(command, exports[0], options, store.profiles(), api_range, note)):
        given["counters_from"] = (*given["counters_from"], page)
    rank = naming.rank_of_this_process()
    requests = [request_of(given | naming.named(run, rank, each)) for run, each in zip(names, jobs, strict=True)]
    ingest_files([([export], request) for export, request in zip(exports, requests, strict=True)])
    return None


def _profile_torch(
    command: tuple[str, ...],
    names: list[str],
    jobs: list[str | None],
    folder: Path,
    timeout_s: float,
    has_sandbox: bool,
    given: dict[str, Any],
) -> None:
    from kperf.cli.advice import advise
    from kperf.gpu import naming
    from kperf.runner.sandbox import session
    from kperf.runner.try_ import trials

    with session.opened(has_sandbox) as sandbox:
        note(*sandbox.notice())
        program = trials.Program(command, sandbox, timeout_s)
        captures = [program.capture(folder / str(number), note) for number in range(1, len(names) + 1)]
    batches = []
    for name, job, traces in zip(names, jobs, captures, strict=True):
        for rank, path in enumerate(traces):
            batches.append((path, request_of(given | naming.named(name, rank if len(traces) > 1 else None, job))))
    outcomes = [each for path, request in batches for each in ingest_quietly(open_store(), [path], request)]
    runs = [each.summary.run for each in outcomes if each.summary]
    note(f"Stored {', '.join(runs)}.")
    last = outcomes[-1].job
    click.get_current_context().invoke(advise, run=glob.escape(last.name if last else runs[-1]))


@click.command()
@click.option("--name", help="The profile's name.  [default: GPU-calibrated]")
@click.option("--device", type=click.IntRange(0), default=0, show_default=True, help="Which GPU.")
@output_option
@db_option
def calibrate(name: str | None, device: int, output: Path | None) -> None:
    """Measure this GPU's ceilings, and write them as a hardware profile.

    It takes under a minute, and needs PyTorch, Triton and an otherwise idle GPU.
    """
    from kperf.gpu.calibrate import calibrate as measure

    write(measure(name, device, note), output)
    note(f"To judge this GPU's runs against it: kperf hardware add {output or 'FILE'}")


COMMANDS: list[click.Command] = [profile, calibrate]
