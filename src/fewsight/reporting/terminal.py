"""Result rows as terminal tables."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from fewsight.core.messages import printable
from fewsight.core.results import ScoredResult
from fewsight.reporting.tables import difference_table, score_table


def _console() -> Console:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    return console


def show_text(text: str) -> None:
    _console().print(printable(text), soft_wrap=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in header:
        table.add_column(Text(printable(title)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    _console().print(table)


def show_scores(result: ScoredResult) -> None:
    if result.results:
        show_table(*score_table(result.results))
    if result.differences:
        show_table(*difference_table(result.differences))
    if result.summary:
        show_text(result.summary)
