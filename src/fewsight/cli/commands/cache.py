from typing import TYPE_CHECKING, Annotated

import typer

from fewsight.cli import options
from fewsight.cli.output import emit

if TYPE_CHECKING:
    from fewsight.workflows.cache import CacheResult


def command(
    clear: Annotated[
        bool, typer.Option("--clear", help="Empty it. Everything in it can be made again.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Show where decoded images and features are kept between commands, and how much space they take."""
    from fewsight.workflows.cache import cache

    emit(cache(clear=clear), as_json, _show)


def _show(result: "CacheResult") -> None:
    from fewsight.reporting.terminal import show_table, show_text

    show_text(f"Cache: {result.path}" + (f" ({result.freed / 1e6:,.1f} MB freed)" if result.freed else ""))
    show_table(["holds", "MB"], [[section, f"{size / 1e6:,.1f}"] for section, size in result.used.items()])
