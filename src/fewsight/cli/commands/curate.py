from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit

if TYPE_CHECKING:
    from fewsight.reporting.curation_record import CurateResult


def command(
    data: options.Data,
    size: Annotated[
        list[str], typer.Option(metavar="N", help="How many images, like 5000 or 750k. Repeat for several.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="The table; a report goes beside it.")],
    encoder: options.PoolEncoder = None,
    method: Annotated[str, typer.Option(help="balanced, random or stratified.")] = "balanced",
    to_label: Annotated[
        bool, typer.Option("--to-label", help="Choose the images most worth labelling next.")
    ] = False,
    recipe: options.Recipe = None,
    bands: options.Bands = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Choose a balanced subset of a redundant pool, as a table that any command takes as DATA."""
    arguments = dict(locals())
    del arguments["as_json"]
    emit(fewsight.curate(**arguments), as_json, _show)


def _show(result: "CurateResult") -> None:
    from fewsight.reporting.curation_report import subset_table
    from fewsight.reporting.terminal import show_table, show_text

    show_table(*subset_table(result))
    show_text(result.summary)
    show_text(f"Table: {', '.join(str(subset.out) for subset in result.subsets)}\nReport: {result.report}")
