import fewsight
from fewsight.cli import options
from fewsight.cli.output import emit
from fewsight.core.messages import printable


def command(
    folder: options.RunFolder,
    seed: options.UnusedSeed = 0,
    device: options.UnusedDevice = "auto",
    as_json: options.Json = False,
) -> None:
    """Redraw report.html from stored results alone."""
    emit(fewsight.report(folder), as_json, lambda result: print(printable(f"Report: {result.report}")))
