"""A result as one line, and as HTML for a notebook. Neither grows with the number of images."""

from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from pydantic import BaseModel

from fewsight.core.messages import examples, printable

_MOST_ROWS = 30
_MOST_ITEMS = 6
_LONGEST_IN_A_LINE = 60
_LONGEST_IN_A_CELL = 400


def one_line(result: BaseModel) -> str:
    """Describe a result by its summary and then its other fields, each in brief."""
    fields = _filled_fields(result)
    parts = []
    if "summary" in fields:
        parts.append(f"summary={_shortened(fields.pop('summary'), _LONGEST_IN_A_CELL)!r}")
    parts += [f"{name}={_brief(value)}" for name, value in fields.items()]
    return f"{type(result).__name__}({', '.join(parts)})"


def as_html(result: BaseModel) -> str:
    """Draw the summary, a table for each list of records, the other fields and the notices."""
    import jinja2

    fields = _filled_fields(result)
    summary = fields.pop("summary", "")
    notices = fields.pop("notices", [])
    tables = []
    details = []
    for name, value in fields.items():
        if isinstance(value, list) and isinstance(value[0], BaseModel):
            tables.append(_table(name, value))
        else:
            details.append((name, value))

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["printable"] = printable
    environment.filters["cell"] = lambda value: _shortened(_as_text(value), _LONGEST_IN_A_CELL)
    source = (resources.files("fewsight.core") / "display.html").read_text("utf-8")
    return environment.from_string(source).render(
        title=type(result).__name__,
        summary=summary,
        tables=tables,
        details=details,
        notices=notices,
        most_rows=_MOST_ROWS,
    )


def _filled_fields(record: BaseModel) -> dict[str, Any]:
    """Return the fields that are neither ``None`` nor empty."""
    return {
        name: value
        for name, value in dict(record).items()
        if value is not None and not (isinstance(value, str | list | dict) and not value)
    }


def _table(name: str, records: Sequence[BaseModel]) -> dict[str, Any]:
    """Tabulate the first records, without the columns that are empty or at their default in all of them."""
    shown = records[:_MOST_ROWS]
    columns = []
    defaults = {name: field.default for name, field in type(records[0]).model_fields.items()}
    for column in dict(records[0]):
        values = [getattr(record, column) for record in shown]
        default = defaults.get(column)
        if any(_as_text(value) and (hasattr(value, "shape") or value != default) for value in values):
            columns.append(column)
    rows = [[getattr(record, column) for column in columns] for record in shown]
    return {"name": name, "columns": columns, "rows": rows, "length": len(records)}


def _brief(value: Any) -> str:
    if isinstance(value, list | dict):
        return f"<{len(value):,} {'item' if len(value) == 1 else 'items'}>"
    if isinstance(value, BaseModel):
        return f"<{type(value).__name__}>"
    if isinstance(value, int):
        return str(value)
    if isinstance(value, float) or hasattr(value, "shape"):
        return _as_text(value)
    return repr(_shortened(str(value), _LONGEST_IN_A_LINE))


def _shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else f"{text[: longest - 1]}…"


def _as_text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, int) and not isinstance(value, bool):
        return f"{value:,}"
    if hasattr(value, "shape"):
        return f"<{value.dtype} {list(value.shape)}>"
    if isinstance(value, BaseModel):
        return "; ".join(f"{name}: {_as_text(each)}" for name, each in _filled_fields(value).items())
    if isinstance(value, Mapping):
        return examples(list(value), _MOST_ITEMS, show=lambda key: f"{key}: {_as_text(value[key])}")
    if isinstance(value, list | tuple):
        return examples(value, _MOST_ITEMS, show=_as_text)
    return "" if value is None else str(value)
