from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit

if TYPE_CHECKING:
    from fewsight.workflows.curate.result import CurateResult


def command(
    data: options.Data,
    size: Annotated[
        list[str], typer.Option(metavar="N", help="How many images, like 5000 or 750k. Repeat for several.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="The table; a report goes beside it.")],
    encoder: options.PoolEncoder = None,
    method: Annotated[str, typer.Option(help="balanced, random or stratified.")] = "balanced",
    to_label: Annotated[
        bool,
        typer.Option(
            "--to-label",
            help="Choose the images most worth labelling next. Put --out inside DATA, and DATA has "
            "the labels that you fill in.",
        ),
    ] = False,
    recipe: options.Recipe = None,
    group: options.Group = None,
    bands: options.Bands = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Choose a balanced subset of a pool, or the images to label next, as a table that can be DATA."""
    arguments = dict(locals())
    del arguments["as_json"]
    emit(fewsight.curate(**arguments), as_json, partial(_show_to_label, data) if to_label else _show)


def _show_to_label(data: str, result: "CurateResult") -> None:
    from fewsight.reporting.terminal import show_text

    table = result.subsets[-1].out
    assert table is not None
    show_text(f"Chose {len(result.paths):,} of {result.pool:,} images to label next. See {result.report}.")
    if table.suffix.lower() != ".csv":
        return
    folder = Path(data).expanduser()
    if table.resolve().parent == folder.resolve():
        then = f"Then {data} has those labels in every command, and curate will not ask for them again."
    else:
        then = f"Then give it to `fewsight run` as --labelled, beside {data}."
        if folder.is_dir():
            then += f" Or move it into {data}, where every command reads it, with any later rounds."
    show_text(f"Fill in the label column of {table}. {then}")


def _show(result: "CurateResult") -> None:
    from fewsight.reporting.terminal import show_table, show_text
    from fewsight.workflows.curate.report import class_cautions, subset_table

    show_table(*subset_table(result))
    show_text(" ".join([result.summary, *class_cautions(result)]))
    show_text(f"Table: {', '.join(str(subset.out) for subset in result.subsets)}\nReport: {result.report}")
