from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit

if TYPE_CHECKING:
    from fewsight.workflows.embed import Embedding


def command(
    data: options.Data,
    encoder: Annotated[
        str,
        typer.Option(metavar="E", help="An output folder of fewsight, a model name or folder, or a control."),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.npz", help="Where to write.")],
    precision: Annotated[str, typer.Option(help="fp32, or bf16: quicker, and a few percent off.")] = "fp32",
    recipe: options.Recipe = None,
    group: options.Group = None,
    bands: options.Bands = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Write the features of every image, with its path, label and group."""
    arguments = dict(locals())
    del arguments["as_json"]
    emit(fewsight.embed(**arguments), as_json, _show)


def _show(result: "Embedding") -> None:
    from fewsight.reporting.terminal import show_text

    show_text(f"Wrote {result.images} × {result.width} features to {result.out}.")
