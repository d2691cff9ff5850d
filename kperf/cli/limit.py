"""The command that needs only a model's config: limit."""

from pathlib import Path

import click

from kperf.cli.common import emit_rows, row_options, stored_profiles

_SIZE = click.IntRange(1, 10**9)


def _names(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    if names := [part.strip() for value in values for part in value.split(",") if part.strip()]:
        return names
    raise click.BadParameter("give one or more, with commas between them")


def _sizes(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[int]:
    return [_SIZE(part, parameter, ctx) for part in _names(ctx, parameter, values)]


@click.command()
@click.argument("config", type=click.Path(path_type=Path))
@click.option(
    "--hardware", metavar="GPUS", multiple=True, required=True, callback=_names, help="Profiles, such as h200,b200."
)
@click.option(
    "--batch",
    metavar="SIZES",
    multiple=True,
    default=["1"],
    callback=_sizes,
    help="Requests in a step, such as 1,32.  [default: 1]",
)
@click.option("--context", type=_SIZE, default=1024, show_default=True, metavar="N", help="Tokens of each request.")
@click.option("--kv-dtype", metavar="TYPE", help="The KV cache's type.  [default: the config's]")
@click.option("--tp", type=_SIZE, default=1, show_default=True, metavar="N", help="GPUs that share each layer.")
@row_options
def limit(config: Path, hardware: list[str], batch: list[int], context: int, kv_dtype: str | None, tp: int) -> None:
    """Say how fast a model can decode on each GPU at best, and whether it fits.

    CONFIG is a Hugging Face config.json, a model's folder or a GGUF file. It needs no trace, and stores nothing.
    Of a database it uses only the hardware profiles.
    """
    from kperf.models.limit import Limit
    from kperf.present.limit import blocks
    from kperf.workflows.model_limits import decode_limits

    model, limits = decode_limits(config, stored_profiles(), hardware, batch, context, kv_dtype, tp)
    emit_rows(list(Limit._fields), limits, lambda: blocks(model, limits))


COMMANDS: list[click.Command] = [limit]
