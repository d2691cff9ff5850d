"""The `kperf` command. Each command imports what it needs when it runs, so that `--help` answers at once."""

import atexit
import gc
import io
import os
import sys
import traceback
from itertools import takewhile
from typing import Any

import click

from kperf.cli import (
    advice,
    analysis,
    changes,
    experiments,
    gpu,
    ingest,
    job_commands,
    limit,
    measuring,
    try_command,
    upkeep,
    web,
)
from kperf.cli.common import DB_HELP, note
from kperf.errors import KperfError
from kperf.redaction import redact

SECTIONS = {
    "Make a program faster": "try advise what-if profile steps timeline",
    "Set kernels against their floors": "ingest table top explain plan sites limit",
    "Measure a kernel or a change": "bench impls ab compare history check experiment",
    "Look into a job of many ranks": "ranks collectives jobs",
    "Look and share": "demo view serve publish report sql export",
    "Keep the database and its GPUs": "runs refresh verify rm copy hardware calibrate",
}


class _Main(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, names in SECTIONS.items():
            with formatter.section(title):
                width = formatter.width - 20
                formatter.write_dl(
                    [(f"{name:11}", self.commands[name].get_short_help_str(width)) for name in names.split()]
                )

    def invoke(self, ctx: click.Context) -> Any:
        arguments = list(ctx.args)
        try:
            return super().invoke(ctx)
        except click.UsageError as error:
            _summarize_error(ctx, arguments, error.format_message())
            raise click.UsageError(redact(error.format_message()), error.ctx) from None
        except (click.ClickException, click.exceptions.Exit):
            raise
        # Left to Python or click, each of the following would exit with 1, which stands for a regression.
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the last flush would fail again
            ctx.exit(141)
        except (KeyboardInterrupt, click.Abort):
            ctx.exit(130)
        except (KperfError, OSError) as error:
            message = str(error)
        except MemoryError:
            message = "there is not enough memory for this; choose fewer runs or rows"
        except Exception as error:
            if os.environ.get("KPERF_DEBUG"):
                note(*traceback.format_exc().splitlines())
            message = f"kperf has a fault of its own ({error!r:.300}); KPERF_DEBUG=1 shows where"
        note(*(f"error: {line}" for line in message.split("\n")))
        _summarize_error(ctx, arguments, message)
        raise click.exceptions.Exit(2)


def _summarize_error(ctx: click.Context, arguments: list[str], message: str) -> None:
    """A usage error can come before --format is parsed, so this looks at the words themselves."""
    own_words = " ".join(takewhile(lambda word: word != "--", arguments)).lower().replace("=", " ")
    if "--format summary" in own_words and not ctx.meta.get("has_summary"):
        from kperf.present import summary

        click.echo(summary.as_json(ctx.invoked_subcommand or "", summary.of_error(message)), nl=False)


@click.group(cls=_Main, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="kperf-db")
@click.option("--db", metavar="PATH_OR_URL", help=DB_HELP)
@click.pass_context
def main(ctx: click.Context, db: str | None) -> None:
    """Which change makes a GPU program's step faster, by how much, and did it help?

    Start with `kperf try -- python train.py`, `kperf advise TRACE`, `kperf bench FILE.py` or `kperf demo`.

    Exit codes: 0 done, 1 regression or failed verification, 2 bad input or any other error, 3 too little evidence.
    """
    ctx.meta["db"] = db
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="replace")  # names, units and exports, whatever the locale
    # Imports and ingest make many objects and almost no cycles. docs/benchmarks.md has what these two lines save.
    gc.set_threshold(1_000_000, 100)
    atexit.register(gc.freeze)


for _module in (
    ingest,
    advice,
    limit,
    analysis,
    job_commands,
    changes,
    experiments,
    upkeep,
    web,
    gpu,
    measuring,
    try_command,
):
    for _command in _module.COMMANDS:
        main.add_command(_command)
