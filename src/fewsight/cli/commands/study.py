from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit

if TYPE_CHECKING:
    from fewsight.workflows.study.result import StudyResult


def command(
    study: Annotated[str, typer.Argument(metavar="STUDY", help="A TOML file, or a built-in study's name.")],
    out: Annotated[Path | None, typer.Option(metavar="DIR", help="Where to write.")] = None,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Check the data, and list the cells with their cost.")
    ] = False,
    executor: Annotated[str, typer.Option(help="local or slurm.")] = "local",
    workers: Annotated[
        int | None, typer.Option(metavar="N", help="Local processes.", show_default="one a core or GPU")
    ] = None,
    keep_stale: Annotated[
        bool, typer.Option("--keep-stale", help="Report stale cells in place of running them again.")
    ] = False,
    seed: Annotated[int | None, typer.Option(help="Run this one seed in place of the study's.")] = None,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """A grid of runs over paired seeds, with tables and figures. Repeat it to carry on, or to add cells."""
    settings = [*(settings or []), *[f"seeds=[{seed}]"] * (seed is not None)]
    arguments = {name: value for name, value in locals().items() if name not in ("seed", "as_json")}
    emit(fewsight.study(**arguments), as_json, _show)


def _show(result: "StudyResult") -> None:
    from fewsight.reporting.terminal import show_table, show_text
    from fewsight.workflows.study.report.page import cell_table, views_of
    from fewsight.workflows.study.report.tables import score_tables

    if result.out is None:
        show_table(*cell_table(result.cells))
        show_text("\n".join([*(f"Missing: {line}" for line in result.missing), result.summary]))
        return
    for view in views_of(result.out)[1]:
        show_text(f"{view.title}: {view.unit}. {view.caption}")
        for table in score_tables(view):
            show_table(*table)
    show_text(f"{result.summary}\nReport: {result.report}")
