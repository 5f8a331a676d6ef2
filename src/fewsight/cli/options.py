"""Arguments and options that mean the same in every command."""

from pathlib import Path
from typing import Annotated

import typer

Data = Annotated[
    str, typer.Argument(metavar="DATA", help="A folder, archive or label table of images.", show_default=False)
]
OutFolder = Annotated[Path, typer.Option("--out", metavar="DIR", help="Where to write.", show_default=False)]
Encoders = Annotated[
    list[str] | None,
    typer.Option(
        "--encoder",
        metavar="E",
        help="An output folder of fewsight, a Hugging Face or timm name, a model folder, or a control: "
        "random, pixels, gaussian, classical. Repeat for several.",
    ),
]
Bands = Annotated[
    str | None,
    typer.Option("--bands", metavar="I,J,K", help="The bands (from 0) to use as red, green and blue."),
]
Seed = Annotated[int, typer.Option("--seed", help="Decides every random choice.")]
Device = Annotated[str, typer.Option("--device", help="auto, cpu, cuda, cuda:N or mps.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeat for several.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")]
