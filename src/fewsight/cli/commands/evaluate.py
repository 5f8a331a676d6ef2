from typing import Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit


def command(
    data: options.Data,
    encoder: options.Encoders = None,
    test: options.Test = None,
    suite: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="vtab-1k, recognition-15, remote-sensing or sgc, under DATA."),
    ] = None,
    download: Annotated[
        bool, typer.Option("--download", help="Fetch the suite's sets that torchvision can.")
    ] = False,
    protocol: options.Protocols = None,
    label_fraction: Annotated[
        list[float] | None,
        typer.Option(metavar="F", help="The share of training labels to use. Repeat for several."),
    ] = None,
    recipe: options.Recipe = None,
    group: options.Group = None,
    bands: options.Bands = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Score frozen encoders, or an .npz of features, on a test split or a suite."""
    arguments = dict(locals())
    del arguments["as_json"]
    from fewsight.reporting.terminal import show_scores

    emit(fewsight.evaluate(**arguments), as_json, show_scores)
