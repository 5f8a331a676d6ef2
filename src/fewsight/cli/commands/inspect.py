from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fewsight.cli import options
from fewsight.cli.output import emit

if TYPE_CHECKING:
    from fewsight.workflows.inspect.api import InspectResult

_ROWS_SHOWN = 50


def command(
    data: options.Data,
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="PATH", help="Write a contact sheet: a .html or .png file, or a folder for both."
        ),
    ] = None,
    group: options.Group = None,
    bands: options.Bands = None,
    seed: options.Seed = 0,
    device: options.UnusedDevice = "auto",
    as_json: options.Json = False,
) -> None:
    """Show what is in DATA: counts, sizes, bands, classes, unreadable files, duplicates and leaks."""
    from fewsight.workflows.inspect.api import inspect

    emit(inspect(data, out=out, group=group, bands=bands, seed=seed), as_json, _show)


def _show(result: "InspectResult") -> None:
    from fewsight.reporting.terminal import show_text

    show_text(result.summary)
    for table in result.tables():
        _show_rows(table.header, table.rows)
    for path in result.contact_sheets:
        show_text(f"Contact sheet: {path}")


def _show_rows(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    from fewsight.reporting.terminal import show_table, show_text

    show_table(header, rows[:_ROWS_SHOWN])
    if len(rows) > _ROWS_SHOWN:
        show_text(f"And {len(rows) - _ROWS_SHOWN:,} more; --json lists them all.")
