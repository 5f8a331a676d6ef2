"""A result as one line, and as HTML for a notebook. Neither grows with the number of images."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from html import escape
from typing import Any

from pydantic import BaseModel

from fewsight.core.messages import printable

_MOST_ROWS, _MOST_ITEMS, _LONGEST_IN_A_LINE, _LONGEST_IN_A_CELL = 30, 6, 60, 400
_SAID_APART = ("summary", "notices")
_LEFT = ' style="text-align:left"'


def one_line(result: BaseModel) -> str:
    fields = sorted(_filled(result), key=lambda field: field[0] != "summary")
    parts = (f"{name}={_brief(value, name == 'summary')}" for name, value in fields)
    return f"{type(result).__name__}({', '.join(parts)})"


def _filled(record: BaseModel) -> Iterator[tuple[str, Any]]:
    for name, value in record:
        if value is not None and not (isinstance(value, str | list | dict) and not value):
            yield name, value


def _brief(value: Any, is_whole: bool) -> str:
    if isinstance(value, list | dict):
        return f"<{len(value):,} {'item' if len(value) == 1 else 'items'}>"
    if isinstance(value, BaseModel):
        return f"<{type(value).__name__}>"
    if isinstance(value, int | float) or hasattr(value, "shape"):
        return _text(value).replace(",", "") if isinstance(value, int) else _text(value)
    return repr(_cut(str(value), _LONGEST_IN_A_CELL if is_whole else _LONGEST_IN_A_LINE))


def _cut(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    if hasattr(value, "shape"):
        return f"<{value.dtype} {list(value.shape)}>"
    if isinstance(value, BaseModel):
        return "; ".join(f"{name}: {_text(each)}" for name, each in _filled(value))
    if isinstance(value, Mapping):
        return _some([f"{key}: {_text(value[key])}" for key in list(value)[:_MOST_ITEMS]], len(value))
    if isinstance(value, list | tuple):
        return _some([_text(each) for each in value[:_MOST_ITEMS]], len(value))
    return "" if value is None else str(value)


def _some(shown: list[str], count: int) -> str:
    more = f" and {count - len(shown):,} more" if count > len(shown) else ""
    return ", ".join(shown) + more


def as_html(result: BaseModel) -> str:
    """The summary, a table for each list of records, the notices, and then the other fields, folded."""
    fields = dict(_filled(result))
    summary, notices = (fields.pop(name, "") for name in _SAID_APART)
    lists = {
        name: value
        for name, value in fields.items()
        if isinstance(value, list) and isinstance(value[0], BaseModel)
    }
    tables = [_folded(name, _records(rows), not place) for place, (name, rows) in enumerate(lists.items())]
    others = _table([], ([name, value] for name, value in fields.items() if name not in lists))
    return "".join(
        [
            f"<div><p><b>{type(result).__name__}</b> {_escaped(summary)}</p>",
            *tables,
            _folded("details", others, not tables),
            *(f"<p><small>Note: {_escaped(notice)}</small></p>" for notice in notices[:_MOST_ROWS]),
            _more(len(notices)),
            "</div>",
        ]
    )


def _records(rows: Sequence[BaseModel]) -> str:
    """Without the columns that say nothing: those that are empty, or at their default, in every row."""
    shown = rows[:_MOST_ROWS]
    columns = [
        name
        for name, field in type(rows[0]).model_fields.items()
        if any(_text(getattr(row, name)) and getattr(row, name) != field.default for row in shown)
    ]
    return _table(columns, ([getattr(row, name) for name in columns] for row in shown)) + _more(len(rows))


def _more(count: int) -> str:
    return f"<p>and {count - _MOST_ROWS:,} more</p>" if count > _MOST_ROWS else ""


def _table(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    def cell(value: Any) -> str:
        side = "" if isinstance(value, int | float) else _LEFT
        return f"<td{side}>{_escaped(_cut(_text(value), _LONGEST_IN_A_CELL))}</td>"

    head = "".join(f"<th>{name}</th>" for name in header)
    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    return f"<table>{head and f'<thead><tr>{head}</tr></thead>'}<tbody>{body}</tbody></table>"


def _folded(title: str, content: str, is_open: bool) -> str:
    return f"<details{' open' if is_open else ''}><summary>{title}</summary>{content}</details>"


def _escaped(text: str) -> str:
    # A notebook would typeset whatever lies between two dollar signs.
    return escape(printable(text)).replace("$", "<span>$</span>")
