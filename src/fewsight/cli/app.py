"""The ``fewsight`` command."""

import pkgutil
import sys
from importlib import import_module
from typing import Annotated

import typer

import fewsight
from fewsight.cli import commands
from fewsight.core.budget import command_clock
from fewsight.core.errors import FewsightError
from fewsight.core.messages import say, team_size

_FOR_SEVERAL_PROCESSES = ("pretrain", "embed", "study")

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"fewsight {fewsight.__version__}")
        raise typer.Exit


@app.callback()
def _root(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """The best image encoder your budget allows, and an honest answer to whether it is really better."""
    if team_size() > 1 and context.invoked_subcommand not in _FOR_SEVERAL_PROCESSES:
        raise FewsightError(
            f"{context.invoked_subcommand} runs in one process. Start it without torchrun, which is for "
            f"{', '.join(_FOR_SEVERAL_PROCESSES)}."
        )


for _module in pkgutil.iter_modules(commands.__path__):
    app.command(_module.name)(import_module(f"{commands.__name__}.{_module.name}").command)


def main(arguments: list[str] | None = None) -> None:
    try:
        # A time budget counts from here, so it covers importing PyTorch too.
        with command_clock():
            app(args=arguments, prog_name="fewsight")
    except FewsightError as error:
        say(f"Error: {error}")
        sys.exit(2)
