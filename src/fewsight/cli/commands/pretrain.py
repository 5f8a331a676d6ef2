from typing import Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit, show_training


def command(
    data: options.Data,
    out: options.OutFolder,
    method: options.Method = None,
    recipe: options.Recipe = None,
    budget: options.Budget = None,
    batch_size: options.BatchSize = None,
    backbone: Annotated[
        str | None, typer.Option(metavar="NAME", help="A timm architecture to train.")
    ] = None,
    init: Annotated[
        str | None,
        typer.Option(metavar="E", help="Weights to start from: an output folder or a released model."),
    ] = None,
    teacher: Annotated[str | None, typer.Option(metavar="E", help="The frozen encoder to distil.")] = None,
    labelled: options.Labelled = None,
    test: options.Test = None,
    protocol: options.Protocols = None,
    branch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="B", help="With optim.schedule=wsd: also decay to an end at this shorter budget."
        ),
    ] = None,
    group: options.Group = None,
    bands: options.Bands = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """One training run, scored beside its start and raw pixels. Repeat it to carry on."""
    arguments = dict(locals())
    del arguments["as_json"]
    emit(fewsight.pretrain(**arguments), as_json, show_training)
