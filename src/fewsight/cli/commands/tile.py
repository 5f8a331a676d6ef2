from pathlib import Path
from typing import Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit, show_summary


def command(
    rasters: Annotated[list[Path], typer.Argument(metavar="RASTER...", help="Files, or folders of them.")],
    size: Annotated[int, typer.Option(metavar="N", help="The side of a tile, in pixels.")],
    out: options.OutFolder,
    overlap: Annotated[int, typer.Option(metavar="N", help="Pixels that neighbouring tiles share.")] = 0,
    edges: Annotated[
        str, typer.Option(help="cover moves a last tile inwards; drop leaves the rest.")
    ] = "cover",
    max_no_data: Annotated[
        float, typer.Option(metavar="F", help="Drop tiles with more no-data than this.")
    ] = 0.5,
    keep_blank: Annotated[bool, typer.Option("--keep-blank", help="Keep tiles of one flat colour.")] = False,
    block: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Squares of N tiles a side stay on one side of every split; 0 is a whole scene.",
            show_default="about 50 squares; from ten places, whole scenes",
        ),
    ] = None,
    seed: options.UnusedSeed = 0,
    device: options.UnusedDevice = "auto",
    as_json: options.Json = False,
) -> None:
    """Cut rasters of any size into tiles, in bounded memory. Repeat it to carry on."""
    arguments = {name: value for name, value in locals().items() if name not in ("seed", "device", "as_json")}
    emit(fewsight.tile(**arguments), as_json, show_summary)
