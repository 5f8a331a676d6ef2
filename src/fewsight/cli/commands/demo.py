from pathlib import Path
from typing import Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit, show_run


def command(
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
    emit(fewsight.demo(out, budget=budget, seed=seed, device=device, settings=settings), as_json, show_run)
