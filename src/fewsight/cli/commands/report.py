from typing import Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit
from fewsight.core.messages import printable


def command(
    folder: options.RunFolder,
    no_images: Annotated[
        bool,
        typer.Option(
            "--no-images", help="Write report-no-images.html, to share: no image, file name, path or group."
        ),
    ] = False,
    seed: options.UnusedSeed = 0,
    device: options.UnusedDevice = "auto",
    as_json: options.Json = False,
) -> None:
    """Redraw report.html from stored results alone."""
    redrawn = fewsight.report(folder, images=not no_images)
    emit(redrawn, as_json, lambda result: print(printable(f"Report: {result.report}")))
