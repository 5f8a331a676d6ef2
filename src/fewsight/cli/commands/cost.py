from typing import TYPE_CHECKING, Annotated

import typer

import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit

if TYPE_CHECKING:
    from fewsight.workflows.cost import Cost

_ProxyInput = Annotated[
    str | None, typer.Option(metavar="N", help="An input of the proxy, like 196, 1.2M or 2B.")
]


def command(
    data: Annotated[str | None, typer.Argument(metavar="[DATA]", help="The images to be trained on.")] = None,
    method: options.Method = None,
    recipe: options.Recipe = None,
    budget: options.Budget = None,
    batch_size: options.BatchSize = None,
    parameters: _ProxyInput = None,
    samples: _ProxyInput = None,
    epochs: _ProxyInput = None,
    views: _ProxyInput = None,
    tokens: _ProxyInput = None,
    measure: Annotated[bool, typer.Option(help="Time a few real steps on this machine.")] = True,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    settings: options.Settings = None,
    as_json: options.Json = False,
) -> None:
    """What a recipe costs: a published proxy, real FLOPs, and time and memory on this machine."""
    arguments = dict(locals())
    del arguments["as_json"]
    emit(fewsight.cost(**arguments), as_json, _show)


def _show(result: "Cost") -> None:
    from fewsight.reporting.terminal import show_table, show_text

    columns = ("parameters", "samples", "epochs", "views", "tokens", "cost")
    named = [
        (result.proxy.name, result.proxy),
        *((f"{row.name} (published inputs)", row) for row in result.published),
    ]
    show_text("The proxy, parameters · samples · epochs · views² · tokens², is not a FLOP count:")
    show_table(["", *columns], [[name, *(f"{getattr(row, c):.4g}" for c in columns)] for name, row in named])
    if result.flops is not None:
        show_text(
            f"{result.chosen}\nFLOPs: {result.flops:.3g} in all, {result.flops_per_image:.3g} an image."
        )
    if (measured := result.measured) and result.seconds is not None:
        time = (
            f"{result.seconds / 3600:,.1f} h" if result.seconds > 5400 else f"{result.seconds / 60:.1f} min"
        )
        show_text(
            f"PyTorch counts {measured.counted_flops_per_image:.3g} an image. On this machine: "
            f"{measured.images_per_second:,.1f} images a second, so {time} of training, with a peak of "
            f"{measured.peak_memory_bytes / 2**30:.1f} GiB at batch {measured.batch_size}."
        )
