from pathlib import Path
from typing import Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit, show_run


def command(
    data: options.Data,
    out: options.OutFolder,
    labelled: options.Labelled = None,
    test: options.Test = None,
    budget: options.Budget = None,
    from_scratch: Annotated[bool, typer.Option("--from-scratch", help="Use no outside weights.")] = False,
    max_params: Annotated[
        str | None, typer.Option(metavar="N", help="The largest encoder to choose, like 1M.")
    ] = None,
    encoder: Annotated[
        list[str] | None, typer.Option(metavar="E", help="A released model to consider. Repeat for several.")
    ] = None,
    recipe: options.Recipe = None,
    replay: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Follow the plan of an earlier run.")
    ] = None,
    group: options.Group = None,
    bands: options.Bands = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """The main job: images in; the best encoder found, a classifier and a report out. Repeat to carry on."""
    arguments = dict(locals())
    del arguments["as_json"]
    emit(fewsight.run(**arguments), as_json, show_run)
