"""The commands that make a model, and those that use one."""

import os
from pathlib import Path
from typing import Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit, show_model_scores
from fewsight.core.messages import counted, printable, say
from fewsight.reporting.terminal import show_scores, show_table, show_text


def run(
    data: options.Data,
    out: options.OutFolder,
    labelled: options.Labelled = None,
    test: options.Test = None,
    update: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Make the next model from this one. DATA has the old images too."),
    ] = None,
    budget: options.Budget = None,
    from_scratch: Annotated[bool, typer.Option("--from-scratch", help="Use no pretrained weights.")] = False,
    max_params: Annotated[
        str | None, typer.Option(metavar="N", help="The largest encoder to choose, like 1M.")
    ] = None,
    min_recall: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CLASS=R", help="Find this share of a class, like cracked=0.9. Repeat for several."
        ),
    ] = None,
    encoder: Annotated[
        list[str] | None,
        typer.Option(
            metavar="E", help="A pretrained model or an output folder to consider. Repeat for several."
        ),
    ] = None,
    recipe: options.Recipe = None,
    replay: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Follow the plan of an earlier run.")
    ] = None,
    task: options.Task = None,
    column: options.Column = None,
    order: options.Order = None,
    masks: options.Masks = None,
    void: options.Void = None,
    normal: options.Normal = None,
    false_alarms: Annotated[
        str | None,
        typer.Option(
            metavar="R", help="For anomalies: the share of good images to flag at most.", show_default="0.05"
        ),
    ] = None,
    group: options.Group = None,
    group_pattern: options.GroupPattern = None,
    batch: options.Batch = None,
    channel_pattern: options.ChannelPattern = None,
    z: options.Z = None,
    bands: options.Bands = None,
    fit: options.Fit = None,
    encoding: options.Encoding = None,
    precision: options.Precision = "auto",
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """The main job: images in; the best model found and its report out. Repeat it to resume."""
    result = fewsight.run(
        data,
        out,
        labelled=labelled,
        test=test,
        update=update,
        budget=budget,
        from_scratch=from_scratch,
        max_params=max_params,
        min_recall=min_recall,
        encoder=encoder,
        recipe=recipe,
        replay=replay,
        task=task,
        column=column,
        order=order,
        masks=masks,
        void=void,
        normal=normal,
        false_alarms=false_alarms,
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
    emit(result, as_json, _show_run)


def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("fewsight-demo"),
    budget: Annotated[
        str, typer.Option(help="A time for the whole command, or a count like 500steps.")
    ] = "60s",
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Try the main job, offline, on tiles of built-in photographs."""
    result = fewsight.demo(out, budget=budget, seed=seed, device=device, settings=settings)
    emit(result, as_json, _show_run)


def _show_run(result: "fewsight.RunResult") -> None:
    from fewsight.evaluation.label_scores import label_table
    from fewsight.evaluation.patch_scores import overlap_table
    from fewsight.evaluation.recall import class_table
    from fewsight.targets.registry import TARGETS
    from fewsight.workflows.run.result import candidate_table

    if not TARGETS[result.task].reads_patches:
        show_table(*candidate_table(result.candidates))
    if result.class_ious:
        show_table(*overlap_table(result.class_ious))
    lines = [result.reason, result.cross_validation_summary, *result.outlook]
    show_text("\n".join(line for line in lines if line))
    if result.recalls:
        show_table(*class_table(result.recalls, result.precisions, result.scored_on))
    if result.label_scores:
        show_table(*label_table(result.label_scores))
    if result.doubtful_labels:
        show_text(f"{counted(len(result.doubtful_labels), 'label')} may be wrong: see the report.")
    if result.update is not None and result.update.changes is not None:
        show_text(f"Since {result.update.parent}: {result.update.changes.in_words()}.")
    _show_training(result)


def pretrain(
    data: options.Data,
    out: options.OutFolder,
    method: options.Method = None,
    recipe: options.Recipe = None,
    budget: options.Budget = None,
    batch_size: options.BatchSize = None,
    backbone: Annotated[
        str | None, typer.Option(metavar="NAME", help="A timm architecture to train.")
    ] = None,
    init: Annotated[
        str | None,
        typer.Option(metavar="E", help="Weights to start from: an output folder or a pretrained model."),
    ] = None,
    teacher: Annotated[str | None, typer.Option(metavar="E", help="The frozen encoder that teaches.")] = None,
    labelled: options.Labelled = None,
    test: options.Test = None,
    protocol: options.Protocols = None,
    branch: Annotated[
        list[str] | None,
        typer.Option(
            metavar="B", help="With optim.schedule=wsd: also decay to an end at this shorter budget."
        ),
    ] = None,
    knn_every: Annotated[
        str | None, typer.Option(metavar="B", help="Score kNN on validation images so often, like 20epochs.")
    ] = None,
    task: options.Task = None,
    column: options.Column = None,
    order: options.Order = None,
    group: options.Group = None,
    group_pattern: options.GroupPattern = None,
    batch: options.Batch = None,
    channel_pattern: options.ChannelPattern = None,
    z: options.Z = None,
    bands: options.Bands = None,
    fit: options.Fit = None,
    encoding: options.Encoding = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Train one encoder, and score it beside its start and raw pixels. Repeat it to resume."""
    result = fewsight.pretrain(
        data,
        out,
        method=method,
        recipe=recipe,
        budget=budget,
        batch_size=batch_size,
        backbone=backbone,
        init=init,
        teacher=teacher,
        labelled=labelled,
        test=test,
        protocol=protocol,
        branch=branch,
        knn_every=knn_every,
        task=task,
        column=column,
        order=order,
        group=group,
        group_pattern=group_pattern,
        batch=batch,
        channel_pattern=channel_pattern,
        z=z,
        bands=bands,
        fit=fit,
        encoding=encoding,
        seed=seed,
        device=device,
        settings=settings,
    )
    emit(result, as_json, _show_training)


def _show_training(result: "fewsight.TrainingResult") -> None:
    if result.view:
        show_text(f"The encoder sees {result.view}.")
    show_scores(result)
    for branch in result.branches:
        show_text(f"Branch at {branch.budget}, in {branch.out}: {branch.summary}")
    show_text(f"Report: {result.report}")


def predict(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="What `run` or `compare` wrote.", show_default=False)
    ],
    data: options.Data,
    out: Annotated[
        Path | None,
        typer.Option(metavar="FILE.csv", help="Write the labels here, as CSV, .xlsx or .parquet."),
    ] = None,
    write_masks: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write each image's mask here.")
    ] = None,
    heatmaps: Annotated[
        Path | None, typer.Option(metavar="FOLDER", help="Write here where the evidence lies in each image.")
    ] = None,
    map: Annotated[
        Path | None,
        typer.Option(metavar="FILE.tif", help="For scenes, or their tiles: a GeoTIFF of classes for each."),
    ] = None,
    reference: Annotated[
        Path | None,
        typer.Option(
            metavar="POINTS", help="Random points with their true classes, to correct the map's areas."
        ),
    ] = None,
    points_to_label: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Draw such points from the map, to fill in.")
    ] = None,
    masks: options.Masks = None,
    normal: options.Normal = None,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add a column p_NAME for each class.")
    ] = False,
    per_group: Annotated[
        bool, typer.Option("--per-group", help="One row for each group, from all of its images.")
    ] = False,
    group: options.Group = None,
    group_pattern: options.GroupPattern = None,
    channel_pattern: options.ChannelPattern = None,
    encoding: options.Encoding = None,
    precision: options.StoredPrecision = "auto",
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Label new images, with a calibrated probability and a flag for those unlike anything seen."""
    result = fewsight.predict(
        folder,
        data,
        out=out,
        write_masks=write_masks,
        heatmaps=heatmaps,
        map=map,
        reference=reference,
        points_to_label=points_to_label,
        masks=masks,
        normal=normal,
        probabilities=probabilities,
        per_group=per_group,
        group=group,
        group_pattern=group_pattern,
        channel_pattern=channel_pattern,
        encoding=encoding,
        precision=precision,
        device=device,
    )
    emit(result, as_json, _show_predictions)


def _show_predictions(result: "fewsight.PredictResult") -> None:
    from fewsight.workflows.predict.api import prediction_table

    if result.predictions:
        show_table(*prediction_table(result))
    show_model_scores(result)
    if result.out is not None:
        show_text(f"Labels: {result.out}")
    for title, files in {"Masks": result.masks, "Heat maps": result.heatmaps}.items():
        if files and not result.maps:
            show_text(f"{title}: {os.path.commonpath([file.parent for file in files])}")
    if result.maps:
        from fewsight.workflows.predict.areas import area_table

        show_table(*area_table(result.areas))
        legend = ", ".join(f"{code} {name}" for code, name in result.legend.items())
        no_tile = "0 no tile, " * ("(unfamiliar)" in result.legend.values())
        show_text(f"Map: {', '.join(str(path) for path in result.maps)} ({no_tile}{legend})")


def embed(
    data: options.Data,
    encoder: Annotated[
        str,
        typer.Option(
            metavar="E", help="An output folder of fewsight, a model name or folder, or a baseline."
        ),
    ],
    out: Annotated[Path, typer.Option(metavar="FILE", help="The .npz or .parquet file to write.")],
    precision: options.Precision = "fp32",
    recipe: options.Recipe = None,
    task: options.Task = None,
    column: options.Column = None,
    order: options.Order = None,
    group: options.Group = None,
    group_pattern: options.GroupPattern = None,
    batch: options.Batch = None,
    channel_pattern: options.ChannelPattern = None,
    z: options.Z = None,
    bands: options.Bands = None,
    fit: options.Fit = None,
    encoding: options.Encoding = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Write the features of every image, with its path, label and group."""
    result = fewsight.embed(
        data,
        encoder,
        out=out,
        precision=precision,
        recipe=recipe,
        task=task,
        column=column,
        order=order,
        group=group,
        group_pattern=group_pattern,
        batch=batch,
        channel_pattern=channel_pattern,
        z=z,
        bands=bands,
        fit=fit,
        encoding=encoding,
        seed=seed,
        device=device,
        settings=settings,
    )
    emit(result, as_json, _show_embedding)


def _show_embedding(result: "fewsight.Embedding") -> None:
    how = f", with --fit {result.fit}" if result.fit else ""
    show_text(f"Wrote {result.images} × {result.width} features to {result.out}{how}, in {result.precision}.")


def export(
    folder: options.RunFolder,
    out: Annotated[Path, typer.Option(metavar="PATH", help="A new folder for the model.")],
    with_head: Annotated[
        bool, typer.Option("--with-head", help="The whole predictor as ONNX, from raw pixels to labels.")
    ] = False,
    format: Annotated[
        str | None,
        typer.Option(
            help="For the encoder alone: timm, transformers, torch or onnx. By default, timm if it can."
        ),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(
            "--data", metavar="DATA", help="Images to check it on, in place of the training images."
        ),
    ] = None,
    precision: options.StoredPrecision = "auto",
    as_json: options.Json = False,
) -> None:
    """Write a model or its encoder for other tools, and print the code that loads it."""
    result = fewsight.export(folder, out, format=format, with_head=with_head, precision=precision, data=data)
    emit(result, as_json, _show_whole_export if with_head else _show_export)


def _show_export(result: "fewsight.Exported") -> None:
    say(f"{_agreement(result)} This is its code, with the folder's path filled in:")
    print(result.snippet)


def _show_whole_export(result: "fewsight.Exported") -> None:
    say(f"{_agreement(result)} README.md there shows how to run model.onnx.")


def _agreement(result: "fewsight.Exported") -> str:
    images = f"{result.checked_images} of your images" if result.checked_images else "made-up images"
    return (
        f"Wrote {result.out}. On {images}, its load.py gave fewsight's results within "
        f"{result.largest_difference:.0e}."
    )


def report(
    folder: options.RunFolder,
    no_images: Annotated[
        bool,
        typer.Option(
            "--no-images", help="Write report-no-images.html, to share: no image, file name, path or group."
        ),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Redraw report.html from stored results alone."""
    result = fewsight.report(folder, images=not no_images)
    emit(result, as_json, _show_report)


def _show_report(result: "fewsight.Redrawn") -> None:
    print(printable(f"Report: {result.report}"))
