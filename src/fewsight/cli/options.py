"""Arguments and options that mean the same in every command."""

from pathlib import Path
from typing import Annotated

import typer

Data = Annotated[
    str,
    typer.Argument(metavar="DATA", help="A folder, archive or label table of images.", show_default=False),
]
OutFolder = Annotated[Path, typer.Option("--out", metavar="DIR", help="Where to write.", show_default=False)]
Encoders = Annotated[
    list[str] | None,
    typer.Option(
        "--encoder",
        metavar="E",
        help="An output folder of fewsight, a Hugging Face or timm name, a model folder, or a baseline: "
        "random, pixels, gaussian, classical. Repeat for several.",
    ),
]
PoolEncoder = Annotated[
    str | None,
    typer.Option("--encoder", metavar="E", help="Whose features to go by.", show_default="DINOv2-small"),
]
Bands = Annotated[
    str | None,
    typer.Option("--bands", metavar="I,J,K", help="The bands (from 0) to use as red, green and blue."),
]
Group = Annotated[
    list[str] | None,
    typer.Option(
        "--group",
        metavar="NAME",
        help="A column that identifies a subject, which no split then divides. Repeat for several.",
    ),
]
Task = Annotated[
    str | None,
    typer.Option(
        "--task",
        metavar="T",
        help="classification, ordinal, regression, multilabel, segmentation or anomaly.",
        show_default="inferred",
    ),
]
Column = Annotated[
    list[str] | None,
    typer.Option(
        "--column", metavar="NAME", help="The column of the labels. Repeat for several 0/1 columns."
    ),
]
Order = Annotated[
    list[str] | None,
    typer.Option("--order", metavar="A,B,C", help="The grades from the lowest to the highest."),
]
Masks = Annotated[
    Path | None,
    typer.Option("--masks", metavar="FOLDER", help="The masks to read, where the layout does not show them."),
]
Void = Annotated[
    list[str] | None,
    typer.Option(
        "--void", metavar="VALUE", help="A value or colour of the masks that marks unpainted pixels."
    ),
]
Normal = Annotated[
    list[str] | None,
    typer.Option(
        "--normal", metavar="CLASS", help="For anomalies: the good class.", show_default="good, normal or ok"
    ),
]
GroupPattern = Annotated[
    str | None,
    typer.Option(
        "--group-pattern", metavar="REGEX", help="The part of a file's name that identifies its subject."
    ),
]
Batch = Annotated[
    str | None,
    typer.Option(
        "--batch",
        metavar="NAME",
        help="The column that names the plate, day or site; or none.",
        show_default="by its title",
    ),
]
ChannelPattern = Annotated[
    str | None,
    typer.Option(
        "--channel-pattern",
        metavar="REGEX",
        help="The part of a file's name that is its channel or band; or none.",
        show_default="as instruments name them",
    ),
]
Z = Annotated[
    str | None,
    typer.Option(
        "--z", metavar="HOW", help="How a z-stack becomes an image: max, mean or middle.", show_default="max"
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option(
        "--encoding",
        metavar="NAME",
        help="The text encoding of tables and of a zip's names, like cp1252 or cp932.",
        show_default="detected",
    ),
]
Fit = Annotated[
    str | None,
    typer.Option(
        "--fit",
        metavar="F",
        help="How an image meets the network: stretch, pad, windows at its own scale, or crop.",
        show_default="stretch; a stored folder keeps its own",
    ),
]
_PRECISION = typer.Option(
    "--precision",
    metavar="P",
    help="The encoder's arithmetic: fp32, bf16, fp16, int8, or auto for the quickest that agrees with fp32.",
)
Precision = Annotated[str, _PRECISION]
OptionalPrecision = Annotated[str | None, _PRECISION]
StoredPrecision = Annotated[
    str,
    typer.Option(
        "--precision", metavar="P", help="The encoder's arithmetic; auto is the one it was fitted in."
    ),
]
Seed = Annotated[int, typer.Option("--seed", help="Decides every random choice.")]
Device = Annotated[str, typer.Option("--device", help="auto, cpu, cuda, cuda:N or mps.")]
Settings = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. Repeat for several.")
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")]
Test = Annotated[
    str | None,
    typer.Option(
        "--test", metavar="DATA", help="Labelled images to score on. Without it, some are held out."
    ),
]
Labelled = Annotated[
    str | None, typer.Option("--labelled", metavar="DATA", help="Labelled images, beside an unlabelled DATA.")
]
Budget = Annotated[
    str | None,
    typer.Option(
        "--budget",
        help="A time for the whole command (90s, 10m, 2h), or 200epochs, 5000steps, 10Mimages.",
        show_default="the recipe's, or 10m",
    ),
]
Method = Annotated[
    str | None,
    typer.Option(
        "--method",
        help="dino, ibot, simclr, byol or barlow, each also with +sgc; mae, beit, aim, xtra, "
        "supervised, distil, semi-supervised or self-training.",
        show_default="the recipe's, or dino",
    ),
]
Recipe = Annotated[str | None, typer.Option("--recipe", help="A built-in recipe's name, or a TOML file.")]
BatchSize = Annotated[int | None, typer.Option("--batch-size", help="Images in each step.")]
Protocols = Annotated[
    list[str] | None,
    typer.Option(
        "--protocol",
        help="knn, linear, linear-sgd, linear-last4 or attentive. Repeat for several.",
        show_default="knn and linear",
    ),
]
RunFolder = Annotated[
    Path, typer.Argument(metavar="DIR", help="An output folder of fewsight.", show_default=False)
]
