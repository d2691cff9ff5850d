"""Commands that need a GPU: profile and calibrate."""

import glob
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from kperf.cli.common import db_option, note, open_store, output_option, repeat_names, traces_option, write
from kperf.cli.ingest import ingest_files, ingest_quietly, request_of, run_options
from kperf.cli.try_command import name_of, sandbox_option, timeout_option


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@click.option("--repeat", type=click.IntRange(1), default=1, help="Number of captures, stored as RUN-1, RUN-2, …")
@click.option(
    "--torch",
    "is_torch",
    is_flag=True,
    help="Capture a few steps with the PyTorch profiler, without editing the program.",
)
@timeout_option
@sandbox_option
@click.option(
    "--counters",
    is_flag=True,
    help="Also sample GPU metrics, and run ncu on the kernels with the most recoverable time.",
)
@click.option("--nsys", "nsys_path", metavar="PATH", help="The nsys executable.  [default: found on the PATH]")
@click.option("--api-range", is_flag=True, help="Capture only from cudaProfilerStart to cudaProfilerStop.")
@click.option("--nsys-flag", "flags", multiple=True, metavar="FLAG", help="An extra flag for nsys; may be repeated.")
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
    traces_dir: Path | None,
    **arguments: Any,
) -> None:
    """Profile COMMAND and ingest the trace.

    The trace is captured with nsys, or with the PyTorch profiler if --torch is set, and is stored with the current
    commit. If the command fails, nothing is ingested.

    Example: kperf profile --repeat 5 --run base -- python model.py
    """
    from kperf import vcs
    from kperf.gpu import naming
    from kperf.runner.profile import ncu, nsys
    from kperf.runner.rounds import Arm
    from kperf.workflows import folders
    from kperf.workflows.ingest import prepare

    if is_torch and (counters or nsys_path or api_range or flags):
        raise click.UsageError("--torch does not use nsys, so it cannot be combined with --counters or nsys options")
    if not is_torch and not has_sandbox:
        raise click.UsageError("--no-sandbox requires --torch; under nsys the program runs once, with no sandbox")
    nsys_program = "" if is_torch else nsys.find(nsys_path)
    store = open_store()
    options = prepare(store, request_of(arguments))  # reject bad options before the slow capture
    name = arguments["run"] or name_of(command)
    arguments["commit"] = arguments["commit"] or vcs.head()
    names = repeat_names(name, repeat)
    jobs = repeat_names(arguments["as_job"], repeat) if arguments["as_job"] else [arguments["as_job"]] * repeat
    folder = folders.new_folder(store, name, traces_dir)
    if is_torch:
        _profile_torch(command, names, jobs, folder, timeout_s, has_sandbox, arguments)
        return

    sampling_flags = nsys.sampling_flags(nsys_program) if counters else []
    if counters and not sampling_flags:
        note(f"warning: nsys cannot sample this GPU's metrics, so it only traces. {ncu.PERMISSION}")
    profiler = nsys.Nsys(nsys_program, api_range, [*sampling_flags, *flags])
    exports = profiler.repeat(Arm(name, command), repeat, folder, note)
    if counters and (ncu_export := ncu.capture(command, exports[0], options, store.profiles(), api_range, note)):
        arguments["counters_from"] = (*arguments["counters_from"], ncu_export)
    rank = naming.rank_of_this_process()
    requests = [request_of(arguments | naming.named(run, rank, job)) for run, job in zip(names, jobs, strict=True)]
    ingest_files([([export], request) for export, request in zip(exports, requests, strict=True)])


def _profile_torch(
    command: tuple[str, ...],
    names: list[str],
    jobs: Sequence[str | None],
    folder: Path,
    timeout_s: float,
    has_sandbox: bool,
    arguments: dict[str, Any],
) -> None:
    """Captures with the PyTorch profiler, ingests each rank's trace, and prints the advice for the last capture."""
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
            run_naming = naming.named(name, rank if len(traces) > 1 else None, job)
            batches.append((path, request_of(arguments | run_naming)))
    outcomes = [outcome for path, request in batches for outcome in ingest_quietly(open_store(), [path], request)]
    runs = [outcome.summary.run for outcome in outcomes if outcome.summary]
    note(f"Stored {', '.join(runs)}.")
    last_job = outcomes[-1].job
    click.get_current_context().invoke(advise, run=glob.escape(last_job.name if last_job else runs[-1]))


@click.command()
@click.option("--name", help="The profile's name.  [default: GPU-calibrated]")
@click.option("--device", type=click.IntRange(0), default=0, show_default=True, help="The index of the GPU.")
@output_option
@db_option
def calibrate(name: str | None, device: int, output: Path | None) -> None:
    """Measure this GPU's peak throughput and bandwidth.

    The ceilings are written as a hardware profile. This takes under a minute, and needs PyTorch, Triton and an
    otherwise idle GPU.
    """
    from kperf.gpu.calibrate import calibrate as measure

    write(measure(name, device, note), output)
    note(f"To use this profile for this GPU's runs: kperf hardware add {output or 'FILE'}")


COMMANDS: list[click.Command] = [profile, calibrate]
