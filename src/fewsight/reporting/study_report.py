"""A study's summary, figures, tables and page, from its table alone."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fewsight.core.csv_text import write_csv
from fewsight.core.files import write_text
from fewsight.core.study_record import LAYOUT, RESULTS, CellReport, Row, StudyLayout, read_study_rows
from fewsight.reporting.page import figure_uri, save_figure, write_page
from fewsight.reporting.stored import read_record
from fewsight.reporting.study_figures import study_figure
from fewsight.reporting.study_summary import arm_name, summarise, summary_columns
from fewsight.reporting.study_views import View, default_figures
from fewsight.reporting.table_files import latex_table, markdown_table, markdown_text
from fewsight.reporting.tables import TextTable, percent


def views_of(folder: Path) -> tuple[StudyLayout, list[View]]:
    """Without the study's own layout, every experiment gets plain figures."""
    axes, rows = read_study_rows(folder / RESULTS)
    layout = StudyLayout(title=folder.resolve().name, about="", figures=[], notices=[])
    layout = read_record(folder / LAYOUT, StudyLayout) if (folder / LAYOUT).exists() else layout
    summary, published = summarise(axes, rows), [row for row in rows if row["source"] == "published"]
    return layout, [
        View.of(spec, axes, summary, published) for spec in layout.figures or default_figures(axes, summary)
    ]


def draw(folder: Path) -> Path:
    (layout, views), (axes, rows), sections = views_of(folder), read_study_rows(folder / RESULTS), []
    summary, columns = summarise(axes, rows), summary_columns(axes)
    write_csv(folder / "summary.csv", columns, ([row[name] for name in columns] for row in summary))
    for view in views:
        figure, name = study_figure(view), view.spec.name
        save_figure(figure, folder / "figures" / name)
        tables = [view.table(), *[view.published_table()] * bool(view.published)]
        heading = markdown_text(f"{view.spec.title or name}: {view.unit}. {view.caption}")
        write_text(
            folder / "tables" / f"{name}.md", "\n".join([f"{heading}\n", *map(markdown_table, tables)])
        )
        write_text(folder / "tables" / f"{name}.tex", "\n".join(map(latex_table, tables)))
        sections.append((view, figure_uri(figure), tables))
    cells = {
        (row["experiment"], row["cell"], *(row[axis] for axis in axes)): row
        for row in rows
        if row["source"] == "ours"
    }
    return write_page(
        folder / "report.html",
        "study.html",
        layout=layout,
        sections=sections,
        counts=Counter(row["status"] for row in cells.values()),
        tuning=_tuning_table(axes, rows),
        majorities=_majority_table(summary),
    )


def _tuning_table(axes: Sequence[str], rows: Sequence[Row]) -> TextTable:
    chosen = {row["cell"] for row in rows if row["part"] == "task"}
    firsts: dict[str, str] = {}
    lines = []
    for row in (row for row in rows if row["part"] == "tuning"):
        name = arm_name(axes, row | {"point": "end"})
        if firsts.setdefault(name, row["model_seed"]) == row["model_seed"]:
            lines.append([name, row["tuned"], percent(row["value"]), "chosen" * (row["cell"] in chosen)])
    return TextTable(["arm", "candidate", "validation accuracy", ""], lines)


def _majority_table(summary: Sequence[Row]) -> TextTable:
    rates = {
        row["dataset"]: row
        for row in summary
        if row["metric"] == "accuracy" and row["part"] != "leave-one-out"
    }
    return TextTable(
        ["data", "test images", "always naming the commonest class"],
        [[name, f"{row['n'] or 0:,.0f}", percent(row["baseline"])] for name, row in rates.items()],
    )


def duration(seconds: float) -> str:
    for unit, length in (("years", 365 * 86400), ("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{seconds:.0f} s"


def cell_table(cells: Sequence[CellReport]) -> TextTable:
    def line(cell: CellReport) -> list[str]:
        counts = [f"{count:,}" if count else "" for count in (cell.images, cell.steps)]
        cost = [f"{cell.flops:.2g}" if cell.flops else "", duration(cell.seconds) if cell.seconds else ""]
        return [cell.name, cell.method, *counts, *cost, cell.status + f": {cell.reason}" * bool(cell.reason)]

    return TextTable(["cell", "method", "images", "steps", "FLOPs", "time", "status"], list(map(line, cells)))
