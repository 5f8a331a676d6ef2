from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fewsight.cli import options
from fewsight.cli.output import emit

if TYPE_CHECKING:
    from fewsight.workflows.compare.result import CompareResult


def command(
    data: options.Data,
    encoder: options.Encoders = None,
    probe: Annotated[
        list[str] | None,
        typer.Option(
            metavar="P",
            help="logistic, svm, forest or xgboost. Repeat for several; the first two by default.",
        ),
    ] = None,
    permutations: Annotated[
        int | None,
        typer.Option(
            metavar="N", help="Label shuffles for each test: by default 1000 on a small set, 99 for trees."
        ),
    ] = None,
    order: Annotated[
        list[str] | None,
        typer.Option(
            metavar="A,B,C", help="The classes from the lowest grade to the highest, for a weighted kappa."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write the report, and the classifier for `predict`.")
    ] = None,
    group: options.Group = None,
    bands: options.Bands = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Rank encoders on a small labelled set by cross-validation, and test whether the result is real.

    With no --encoder: a supervised ViT, SigLIP2, MAE and DINO (a 2.5 GB download), and two controls.
    """
    from fewsight.workflows.compare.api import compare

    result = compare(
        data,
        encoder,
        probe=probe,
        permutations=permutations,
        order=order,
        out=out,
        group=group,
        bands=bands,
        seed=seed,
        device=device,
        settings=settings,
    )
    emit(result, as_json, _show)


def _show(result: "CompareResult") -> None:
    from fewsight.reporting.terminal import show_table, show_text
    from fewsight.workflows.compare.summary import gaps_table, probe_caption, probe_table

    for probe in result.permutations:
        show_text(f"{probe_caption(result, probe)}; 95% intervals in brackets")
        show_table(*probe_table(result, probe, ["auc", "accuracy", "balanced_accuracy", "f1", "kappa"]))
    if result.chosen and result.differences:
        show_text(f"Paired differences under the {result.chosen.probe} probe")
        show_table(*gaps_table(result, result.chosen.probe, only=result.chosen.encoder))
    show_text(result.summary)
    show_text(f"Report: {result.report}" if result.report else "Add --out DIR for a report and a classifier.")
