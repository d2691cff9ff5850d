"""The `limit` command, which needs only a model's config."""

from pathlib import Path

import click

from kperf.cli.common import emit_rows, row_options, stored_profiles

_SIZE = click.IntRange(1, 10**9)
_COUNT = click.IntRange(0, 10**9)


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
    "--context",
    type=_SIZE,
    default=1024,
    show_default=True,
    metavar="N",
    help="The length of each request, and of the prompt for the first token.",
)
@click.option("--prefix", type=_COUNT, default=0, metavar="N", help="Tokens of that prompt that are already cached.")
@click.option("--draft", type=_COUNT, default=0, metavar="N", help="Drafted tokens that a step verifies per request.")
@click.option("--kv-dtype", metavar="TYPE", help="The data type of the KV cache.  [default: from the config]")
@click.option("--tp", type=_SIZE, default=1, show_default=True, metavar="N", help="The tensor-parallel size.")
@click.option("--ep", type=_SIZE, default=1, show_default=True, metavar="N", help="The expert-parallel size.")
@click.option("--families", type=click.Path(path_type=Path), help="A file that describes further model families.")
@row_options
def limit(
    config: Path,
    hardware: list[str],
    batch: list[int],
    kv_dtype: str | None,
    tp: int,
    ep: int,
    families: Path | None,
    **lengths: int,
) -> None:
    """Compute a model's peak decode speed on each GPU.

    It also gives the least time to the first token, and says whether the model fits in memory. CONFIG is a Hugging Face
    config.json, a model's folder or a GGUF file. No trace is needed and nothing is stored; the database is used only
    for its hardware profiles.
    """
    from kperf.models import model_config
    from kperf.models.serving import Limit, Requests
    from kperf.present.limit import blocks
    from kperf.workflows import model_limits

    model = model_config.read(config, kv_dtype, tp, ep, families)
    requests = Requests(**lengths)
    limits = model_limits.limits(model, stored_profiles(), hardware, batch, requests)
    emit_rows(list(Limit._fields), limits, lambda: blocks(model, requests, limits))


COMMANDS: list[click.Command] = [limit]
