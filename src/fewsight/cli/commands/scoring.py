"""The commands that score frozen encoders."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit, show_model_scores, show_report_or_hint
from fewsight.reporting.terminal import show_scores, show_table, show_text

if TYPE_CHECKING:
    from fewsight.evaluation.stored_models import ModelScores


def compare(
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
    task: options.Task = None,
    column: options.Column = None,
    masks: options.Masks = None,
    void: options.Void = None,
    normal: options.Normal = None,
    group: options.Group = None,
    group_pattern: options.GroupPattern = None,
    batch: options.Batch = None,
    channel_pattern: options.ChannelPattern = None,
    z: options.Z = None,
    bands: options.Bands = None,
    fit: options.Fit = None,
    encoding: options.Encoding = None,
    precision: options.Precision = "fp32",
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Rank encoders on a small labelled set by cross-validation, and test whether the result is real.

    With no --encoder: the four pretrained models of `run` (an 840 MB download), and the baselines.
    """
    result = fewsight.compare(
        data,
        encoder,
        probe=probe,
        permutations=permutations,
        order=order,
        out=out,
        task=task,
        column=column,
        masks=masks,
        void=void,
        normal=normal,
        group=group,
        group_pattern=group_pattern,
        batch=batch,
        channel_pattern=channel_pattern,
        z=z,
        bands=bands,
        fit=fit,
        encoding=encoding,
        precision=precision,
        seed=seed,
        device=device,
        settings=settings,
    )
    emit(result, as_json, _show_comparison)


def _show_comparison(result: "fewsight.CompareResult") -> None:
    from fewsight.workflows.compare.result import gaps_table, probe_caption, probe_table

    _show_fits(result)
    if not result.permutations:
        # Masks and anomalies have one head, and no report.
        show_scores(result)
        return
    for probe in result.permutations:
        show_text(f"{probe_caption(result, probe)}; 95% intervals in brackets")
        show_table(*probe_table(result, probe))
    if result.chosen and result.differences:
        show_text(f"Paired differences under the {result.chosen.probe} probe")
        show_table(*gaps_table(result, result.chosen.probe, only=result.chosen.encoder))
    show_text(result.summary)
    show_report_or_hint(result.report, "Add --out DIR for a report and a classifier.")


def _show_fits(result: "fewsight.CompareResult | fewsight.SensitivityResult") -> None:
    """Say what each model saw of an image, which ``--fit`` decides."""
    from fewsight.encoders.base import BASELINES

    for encoder in result.encoders:
        if encoder.view and encoder.name not in BASELINES:
            show_text(f"{encoder.name} sees {encoder.view}.")


def evaluate(
    data: options.Data,
    encoder: options.Encoders = None,
    model: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="A stored model, to score as it is. Repeat to compare several."),
    ] = None,
    test: options.Test = None,
    suite: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="vtab-1k, recognition-15, remote-sensing or sgc, under DATA."),
    ] = None,
    download: Annotated[
        bool, typer.Option("--download", help="Fetch the suite's sets that torchvision can.")
    ] = False,
    protocol: options.Protocols = None,
    label_fraction: Annotated[
        list[float] | None,
        typer.Option(metavar="F", help="The share of training labels to use. Repeat for several."),
    ] = None,
    recipe: options.Recipe = None,
    task: options.Task = None,
    column: options.Column = None,
    order: options.Order = None,
    masks: options.Masks = None,
    void: options.Void = None,
    normal: options.Normal = None,
    group: options.Group = None,
    group_pattern: options.GroupPattern = None,
    batch: options.Batch = None,
    channel_pattern: options.ChannelPattern = None,
    z: options.Z = None,
    bands: options.Bands = None,
    fit: options.Fit = None,
    encoding: options.Encoding = None,
    precision: options.OptionalPrecision = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Score stored models on new images; or frozen encoders, or features, on a test split or a suite.

    With neither --model nor --encoder: the same models and baselines as `compare`.
    """
    result = fewsight.evaluate(
        data,
        encoder,
        model=model,
        test=test,
        suite=suite,
        download=download,
        protocol=protocol,
        label_fraction=label_fraction,
        recipe=recipe,
        task=task,
        column=column,
        order=order,
        masks=masks,
        void=void,
        normal=normal,
        group=group,
        group_pattern=group_pattern,
        batch=batch,
        channel_pattern=channel_pattern,
        z=z,
        bands=bands,
        fit=fit,
        encoding=encoding,
        precision=precision,
        seed=seed,
        device=device,
        settings=settings,
    )
    emit(cast("ModelScores", result), as_json, show_model_scores if model else show_scores)


def sensitivity(
    data: options.Data,
    edited: Annotated[
        str | None,
        typer.Option(metavar="DATA", help="Edited copies of some images, under the same file names."),
    ] = None,
    encoder: options.Encoders = None,
    edit: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A built-in edit: spots or background. Without --edited, both by default."
        ),
    ] = None,
    label: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="Edit only this class. Repeat for several.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write a report that shows the edits.")
    ] = None,
    group: options.Group = None,
    group_pattern: options.GroupPattern = None,
    batch: options.Batch = None,
    channel_pattern: options.ChannelPattern = None,
    z: options.Z = None,
    bands: options.Bands = None,
    fit: options.Fit = None,
    encoding: options.Encoding = None,
    precision: options.Precision = "fp32",
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Measure how far an edit moves images towards another class, beside a sham edit."""
    result = fewsight.sensitivity(
        data,
        edited,
        encoder,
        edit=edit,
        label=label,
        out=out,
        group=group,
        group_pattern=group_pattern,
        batch=batch,
        channel_pattern=channel_pattern,
        z=z,
        bands=bands,
        fit=fit,
        encoding=encoding,
        precision=precision,
        seed=seed,
        device=device,
        settings=settings,
    )
    emit(result, as_json, _show_sensitivity)


def _show_sensitivity(result: "fewsight.SensitivityResult") -> None:
    from fewsight.workflows.sensitivity.result import SHAMS, TITLES, edit_table, edits_of

    _show_fits(result)
    for edit in edits_of(result.results):
        show_text(f"{TITLES[edit]}; the sham is {SHAMS[edit]}; 95% intervals in brackets")
        show_table(*edit_table(result, edit))
    show_text(result.summary)
    show_report_or_hint(result.report, "Add --out DIR to see the edits in a report.")
