from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit

if TYPE_CHECKING:
    from fewsight.workflows.scaling.result import ScalingResult


def command(
    runs: Annotated[
        Path, typer.Argument(metavar="RUNS.csv", help="A row for each run, or a study's results.")
    ],
    law: Annotated[
        list[str] | None,
        typer.Option(
            metavar="L",
            help="additive, effective, effective-original, compute, chinchilla or data-constrained. "
            "Repeat for several.",
        ),
    ] = None,
    predict: Annotated[
        list[str] | None,
        typer.Option(metavar="RUN", help="A planned run, like unique=1M,exposures=50M,vendi=60."),
    ] = None,
    where: Annotated[
        list[str] | None, typer.Option(metavar="COLUMN=VALUE", help="Use only these rows.")
    ] = None,
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Write a report and figures.")] = None,
    seed: options.Seed = 0,
    device: options.UnusedDevice = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Fit scaling laws to a table of runs, test how they extrapolate, and say what the runs cannot tell."""
    result = fewsight.scaling(runs, law, predict=predict, where=where, out=out, seed=seed, settings=settings)
    emit(result, as_json, _show)


def _show(result: "ScalingResult") -> None:
    from fewsight.reporting.terminal import show_table, show_text
    from fewsight.workflows.scaling.report import agreement_table, forecast_table, parameter_table

    for series, part in result.by_series().items():
        if series:
            show_text(f"Runs with {series}:")
        for table in (parameter_table(part), agreement_table(part), forecast_table(part)):
            if table.rows:
                show_table(*table)
        show_text(part.summary if part.split in part.summary else f"{part.split} {part.summary}")
    show_text(f"Report: {result.report}" if result.report else "Add --out DIR for a report and figures.")
