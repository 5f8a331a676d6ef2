from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit
from fewsight.core.messages import say

if TYPE_CHECKING:
    from fewsight.workflows.export.api import Exported


def command(
    folder: options.RunFolder,
    out: Annotated[Path, typer.Option(metavar="PATH", help="A new folder for the model.")],
    format: Annotated[str, typer.Option(help="timm, transformers or onnx.")] = "timm",
    seed: options.UnusedSeed = 0,
    device: options.UnusedDevice = "auto",
    as_json: options.Json = False,
) -> None:
    """Write a trained encoder for other tools, and print the code that loads it."""
    emit(fewsight.export(folder, out, format=format), as_json, _show)


def _show(result: "Exported") -> None:
    say(
        f"Wrote {result.out}. This code, which is also there as load.py, "
        f"gives our features within {result.largest_difference:.0e}:"
    )
    print(result.snippet)
