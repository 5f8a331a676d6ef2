"""The ``fewsight`` command."""

import io
import sys
from contextlib import nullcontext, suppress
from typing import Annotated, NoReturn

import typer

import fewsight
from fewsight.cli.commands import datasets, models, research, scoring
from fewsight.core.budget import command_clock
from fewsight.core.errors import FewsightError
from fewsight.core.files import disk_faults_explained
from fewsight.core.memory import memory_faults_explained
from fewsight.core.messages import heartbeat, launch_size, say
from fewsight.core.slurm import join_slurm_step

_COMMANDS = (
    models.run,
    models.demo,
    datasets.inspect,
    datasets.label,
    scoring.compare,
    scoring.sensitivity,
    models.predict,
    datasets.similar,
    models.pretrain,
    models.embed,
    scoring.evaluate,
    models.export,
    datasets.tile,
    datasets.curate,
    datasets.diversity,
    research.study,
    research.scaling,
    research.cost,
    models.report,
    datasets.cache,
)
"""In the order of ``--help``. Each is named after its function."""
_FOR_SEVERAL_PROCESSES = ("pretrain", "embed", "predict", "curate", "study")
_INTERRUPTED = 130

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
    """The best image model that your budget allows, and an honest answer to how good it is."""
    if context.invoked_subcommand in _FOR_SEVERAL_PROCESSES:
        join_slurm_step()
    elif launch_size() > 1:
        raise FewsightError(
            f"{context.invoked_subcommand} runs in one process. Start it without torchrun, which is for "
            f"{', '.join(_FOR_SEVERAL_PROCESSES)}."
        )


for _command in _COMMANDS:
    app.command()(_command)


def main(arguments: list[str] | None = None) -> None:
    """Run the command line. An error that the user can fix is one message, and the exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe on Windows has a legacy encoding, which cannot hold every class or file name.
        sys.stdout.reconfigure(errors="backslashreplace")
    # A program that passes arguments of its own has its own terminal to look after.
    signs_of_life = heartbeat() if arguments is None else nullcontext()
    try:
        # A time budget counts from here, so it covers importing PyTorch too.
        with command_clock(), signs_of_life, disk_faults_explained("the output"), memory_faults_explained():
            app(args=arguments, prog_name="fewsight")
    except FewsightError as error:
        _exit_with(2, f"Error: {error}")
    except SystemExit as stop:
        # Typer turns Ctrl-C into this status, without a word.
        if stop.code == _INTERRUPTED:
            _exit_with(_INTERRUPTED, "Stopped. Repeat the command to resume.")
        raise


def _exit_with(status: int, message: str) -> NoReturn:
    # The log may be on the very disk that is full.
    with suppress(OSError):
        say(message)
    sys.exit(status)
