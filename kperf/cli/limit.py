"""The `limit` command, which needs only a model's config."""

from pathlib import Path

import click

from kperf.cli.common import emit_rows, row_options, stored_profiles

_SIZE = click.IntRange(1, 10**9)


def _split_commas(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[str]:
    if names := [part.strip() for value in values for part in value.split(",") if part.strip()]:
        return names
    raise click.BadParameter("expected one or more values, separated by commas")


def _split_sizes(ctx: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> list[int]:
    return [_SIZE(part, parameter, ctx) for part in _split_commas(ctx, parameter, values)]


@click.command()
@click.argument("config", type=click.Path(path_type=Path))
@click.option(
    "--hardware",
    metavar="GPUS",
    multiple=True,
    required=True,
    callback=_split_commas,
    help="Hardware profiles, such as h200,b200.",
)
@click.option(
    "--batch",
    metavar="SIZES",
    multiple=True,
    default=["1"],
    callback=_split_sizes,
    help="Batch sizes, such as 1,32.  [default: 1]",
)
@click.option(
    "--context", type=_SIZE, default=1024, show_default=True, metavar="N", help="The context length, in tokens."
)
@click.option("--kv-dtype", metavar="TYPE", help="The data type of the KV cache.  [default: from the config]")
@click.option("--tp", type=_SIZE, default=1, show_default=True, metavar="N", help="The tensor-parallel size.")
@row_options
def limit(config: Path, hardware: list[str], batch: list[int], context: int, kv_dtype: str | None, tp: int) -> None:
    """Compute a model's peak decode speed on each GPU.

    It also reports whether the model fits in memory. CONFIG is a Hugging Face config.json, a model's folder or a GGUF
    file. No trace is needed and nothing is stored; the database is used only for its hardware profiles.
    """
    from kperf.models.limit import Limit
    from kperf.present.limit import blocks
    from kperf.workflows.model_limits import decode_limits

    model, limits = decode_limits(config, stored_profiles(), hardware, batch, context, kv_dtype, tp)
    emit_rows(list(Limit._fields), limits, lambda: blocks(model, limits))


COMMANDS: list[click.Command] = [limit]
