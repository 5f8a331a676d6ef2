from typing import Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit, show_summary


def command(
    data: options.Data,
    encoder: options.PoolEncoder = None,
    order: Annotated[
        float, typer.Option(metavar="Q", help="From 0 to inf; higher heeds rare images less.")
    ] = 1.0,
    sample: Annotated[
        str | None,
        typer.Option(metavar="N", help="Average over random samples of this size.", show_default="all"),
    ] = None,
    repeats: Annotated[int, typer.Option(help="How many samples.")] = 10,
    bands: options.Bands = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """The Vendi score: how many effectively different images a set holds."""
    arguments = dict(locals())
    del arguments["as_json"]
    emit(fewsight.diversity(**arguments), as_json, show_summary)
