from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fewsight.cli import options
from fewsight.cli.output import emit

if TYPE_CHECKING:
    from fewsight.workflows.predict.api import PredictResult


def command(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="What `run` or `compare` wrote.", show_default=False)
    ],
    data: options.Data,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write the labels here, as CSV or .xlsx.")
    ] = None,
    map: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.tif", help="For the output of `tile`: a GeoTIFF of classes for each scene."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Has no effect: predicting draws nothing at random.")] = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Label new images, with a calibrated probability and a flag for those unlike anything seen."""
    from fewsight.workflows.predict.api import predict

    emit(predict(folder, data, out=out, map=map, device=device), as_json, _show)


def _show(result: "PredictResult") -> None:
    from fewsight.reporting.tables import percent
    from fewsight.reporting.terminal import show_table, show_text

    if result.out is None and not result.maps:
        lines = (
            [
                each.path,
                each.label,
                percent(each.probability),
                "unlike anything seen" if each.unfamiliar else "",
            ]
            for each in result.predictions
        )
        show_table(["path", "label", "probability", "flag"], lines)
    else:
        counts = Counter(each.label for each in result.predictions)
        show_table(["label", "images"], ([label, f"{count:,}"] for label, count in counts.most_common()))
    if result.out is not None:
        show_text(f"Labels: {result.out}")
    if result.maps:
        legend = ", ".join(f"{code} {name}" for code, name in enumerate(result.classes, start=1))
        show_text(f"Map: {', '.join(str(path) for path in result.maps)} (0 no tile, {legend})")
