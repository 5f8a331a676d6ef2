"""The commands that examine and prepare images."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit, show_report_or_hint, show_summary
from fewsight.reporting.terminal import show_table, show_text

_ROWS_SHOWN = 50


def inspect(
    data: options.Data,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Write a contact sheet: a .html or .png file, or a folder for both."
        ),
    ] = None,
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
    encoding: options.Encoding = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Show what is in DATA: counts, sizes, bands, classes, unreadable files, duplicates and leaks."""
    result = fewsight.inspect(
        data,
        out=out,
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
        encoding=encoding,
        seed=seed,
    )
    emit(result, as_json, _show_inspection)


def _show_inspection(result: "fewsight.InspectResult") -> None:
    show_text(result.summary)
    for table in result.tables():
        show_table(table.header, table.rows[:_ROWS_SHOWN])
        if len(table.rows) > _ROWS_SHOWN:
            show_text(f"And {len(table.rows) - _ROWS_SHOWN:,} more; --json lists them all.")
    for path in result.contact_sheets:
        show_text(f"Contact sheet: {path}")
    show_text(result.next_step)


def label(
    data: options.Data,
    port: Annotated[
        int, typer.Option(metavar="N", help="The port to listen on.", show_default="any free one")
    ] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page in a browser.")] = True,
    encoder: Annotated[
        str | None,
        typer.Option(
            metavar="E", help="The model that sees the images.", show_default="DINOv2-small with ResNet-18"
        ),
    ] = None,
    task: Annotated[
        str | None,
        typer.Option(metavar="T", help="classification, ordinal or multilabel.", show_default="inferred"),
    ] = None,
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
    precision: options.OptionalPrecision = None,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Label or correct images in the browser, with a model choosing what to ask and when to stop."""
    result = fewsight.label(
        data,
        port=port,
        browser=browser,
        encoder=encoder,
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
        precision=precision,
        device=device,
    )
    emit(result, as_json, show_summary)


def tile(
    rasters: Annotated[
        list[Path], typer.Argument(metavar="RASTER...", help="Files, folders of them, or a table.")
    ],
    size: Annotated[int, typer.Option(metavar="N", help="The side of a tile, in pixels.")],
    out: options.OutFolder,
    overlap: Annotated[int, typer.Option(metavar="N", help="Pixels that neighbouring tiles share.")] = 0,
    edges: Annotated[
        str, typer.Option(help="cover moves a last tile inwards; drop leaves the rest.")
    ] = "cover",
    max_no_data: Annotated[
        float, typer.Option(metavar="F", help="Drop tiles with more no-data than this.")
    ] = 0.5,
    keep_blank: Annotated[
        bool, typer.Option("--keep-blank", help="Keep flat tiles and empty glass.")
    ] = False,
    block: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Squares of N tiles a side stay on one side of every split; 0 is a whole scene.",
            show_default="about 50 squares; from ten places, whole scenes",
        ),
    ] = None,
    masks: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH",
            help="Labels: a file of polygons or points, a mask raster, a folder of them, or none.",
            show_default="those beside the scenes",
        ),
    ] = None,
    column: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="The attribute that holds the class; none for one class, or file for one in each file.",
        ),
    ] = None,
    outside: Annotated[
        str | None,
        typer.Option(
            help="What no label covers: background or unlabelled.",
            show_default="background among polygons of one class",
        ),
    ] = None,
    group: options.Group = None,
    channel_pattern: options.ChannelPattern = None,
    encoding: options.Encoding = None,
    as_json: options.Json = False,
) -> None:
    """Cut rasters of any size into tiles, in bounded memory. Repeat it to resume."""
    result = fewsight.tile(
        rasters,
        size=size,
        out=out,
        overlap=overlap,
        edges=edges,
        max_no_data=max_no_data,
        keep_blank=keep_blank,
        block=block,
        masks=masks,
        column=column,
        outside=outside,
        group=group,
        channel_pattern=channel_pattern,
        encoding=encoding,
    )
    emit(result, as_json, show_summary)


def curate(
    data: options.Data,
    size: Annotated[
        list[str], typer.Option(metavar="N", help="How many images, like 5000 or 750k. Repeat for several.")
    ],
    out: Annotated[Path, typer.Option(metavar="FILE.csv", help="CSV or .parquet; a report goes beside it.")],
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
    group_pattern: options.GroupPattern = None,
    channel_pattern: options.ChannelPattern = None,
    z: options.Z = None,
    bands: options.Bands = None,
    encoding: options.Encoding = None,
    fit: options.Fit = None,
    precision: options.OptionalPrecision = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Choose a balanced subset of a pool, or the images to label next, as a table that can be DATA."""
    result = fewsight.curate(
        data,
        size=size,
        out=out,
        encoder=encoder,
        method=method,
        to_label=to_label,
        recipe=recipe,
        group=group,
        group_pattern=group_pattern,
        channel_pattern=channel_pattern,
        z=z,
        bands=bands,
        encoding=encoding,
        fit=fit,
        precision=precision,
        seed=seed,
        device=device,
        settings=settings,
    )
    emit(result, as_json, partial(_show_images_to_label, data) if to_label else _show_subsets)


def _show_images_to_label(data: str, result: "fewsight.CurateResult") -> None:
    table = result.subsets[-1].out
    assert table is not None
    show_text(f"Chose {len(result.paths):,} of {result.pool:,} images to label next.")
    if table.suffix.lower() != ".csv":
        return
    folder = Path(data).expanduser()
    if table.resolve().parent == folder.resolve():
        next_step = f"Then {data} has those labels in every command, and curate will not ask for them again."
    else:
        next_step = f"Then give it to `fewsight run` as --labelled, beside {data}."
        if folder.is_dir():
            next_step += f" Or move it into {data}, where every command reads it, with any later rounds."
    show_text(f"Fill in the label column of {table}. {next_step}")
    show_text("Or let `fewsight label` show you the same images, and say how good the labels are.")


def _show_subsets(result: "fewsight.CurateResult") -> None:
    from fewsight.workflows.curate.report import class_cautions, subset_table

    show_table(*subset_table(result))
    show_text(" ".join([result.summary, *class_cautions(result)]))
    show_text(f"Table: {', '.join(str(subset.out) for subset in result.subsets)}\nReport: {result.report}")


def similar(
    query: Annotated[
        str,
        typer.Argument(metavar="QUERY", help="An image, or a folder or table of them.", show_default=False),
    ],
    gallery: Annotated[
        str, typer.Argument(metavar="GALLERY", help="The images to search, as any DATA.", show_default=False)
    ],
    encoder: options.PoolEncoder = None,
    top: Annotated[int, typer.Option(metavar="N", help="How many matches to give for each query.")] = 5,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE.csv", help="Write the matches here, and a page beside it.")
    ] = None,
    bands: options.Bands = None,
    fit: options.Fit = None,
    encoding: options.Encoding = None,
    precision: options.OptionalPrecision = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Find the images of a gallery that look most like some others."""
    result = fewsight.similar(
        query,
        gallery,
        encoder,
        top=top,
        out=out,
        bands=bands,
        fit=fit,
        encoding=encoding,
        precision=precision,
        seed=seed,
        device=device,
    )
    emit(result, as_json, _show_matches)


def _show_matches(result: "fewsight.SimilarResult") -> None:
    from fewsight.workflows.similar.result import match_table

    if result.out is None:
        show_table(*match_table(result))
    show_text(result.summary)
    if result.out is not None:
        show_text(f"Table: {result.out}")
    show_report_or_hint(result.report, "Add --out similar.csv for a table, and a page with the pictures.")


def diversity(
    data: options.Data,
    encoder: options.PoolEncoder = None,
    order: Annotated[
        float, typer.Option(metavar="Q", help="From 0 to inf; a higher order gives rare images less weight.")
    ] = 1.0,
    sample: Annotated[
        str | None,
        typer.Option(metavar="N", help="Average over random samples of this size.", show_default="all"),
    ] = None,
    repeats: Annotated[int, typer.Option(help="How many samples.")] = 10,
    bands: options.Bands = None,
    encoding: options.Encoding = None,
    fit: options.Fit = None,
    precision: options.OptionalPrecision = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    as_json: options.Json = False,
) -> None:
    """Give the Vendi score: how many effectively different images a set holds."""
    result = fewsight.diversity(
        data,
        encoder=encoder,
        order=order,
        sample=sample,
        repeats=repeats,
        bands=bands,
        encoding=encoding,
        fit=fit,
        precision=precision,
        seed=seed,
        device=device,
    )
    emit(result, as_json, show_summary)


def cache(
    clear: Annotated[
        bool, typer.Option("--clear", help="Empty it. Everything in it can be made again.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show where decoded images and features are kept between commands, and how much space they take."""
    result = fewsight.cache(clear=clear)
    emit(result, as_json, _show_cache)


def _show_cache(result: "fewsight.CacheResult") -> None:
    freed = f" ({result.freed / 1e6:,.1f} MB freed)" if result.freed else ""
    show_text(f"Cache: {result.path}{freed}")
    show_table(["holds", "MB"], [[section, f"{size / 1e6:,.1f}"] for section, size in result.used.items()])
    show_text(f"It may hold {result.limit / 1e6:,.0f} MB. FEWSIGHT_CACHE_LIMIT sets that, as in 200GB.")
