from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fewsight.cli import options
from fewsight.cli.output import emit

if TYPE_CHECKING:
    from fewsight.workflows.sensitivity.result import SensitivityResult


def command(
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
    bands: options.Bands = None,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """Measure how far an edit moves images towards another class, beside a sham edit."""
    from fewsight.workflows.sensitivity.api import sensitivity

    shared: dict[str, Any] = {"bands": bands, "seed": seed, "device": device, "settings": settings}
    emit(
        sensitivity(data, edited, encoder, edit=edit, label=label, out=out, group=group, **shared),
        as_json,
        _show,
    )


def _show(result: "SensitivityResult") -> None:
    from fewsight.reporting.terminal import show_table, show_text
    from fewsight.workflows.sensitivity.result import SHAMS, TITLES, edit_table, edits_of

    for edit in edits_of(result.results):
        show_text(f"{TITLES[edit]}; the sham is {SHAMS[edit]}; 95% intervals in brackets")
        show_table(*edit_table(result, edit))
    show_text(result.summary)
    show_text(f"Report: {result.report}" if result.report else "Add --out DIR to see the edits in a report.")
