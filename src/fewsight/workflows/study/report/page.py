"""A study's summary, figures, tables and page, from its table alone."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fewsight.core.csv_text import write_csv
from fewsight.core.outputs import write_text
from fewsight.core.records import read_record
from fewsight.reporting.page import figure_uri, save_figure, write_report
from fewsight.reporting.privacy import for_sharing, rows_for_sharing
from fewsight.reporting.table_files import latex_table, markdown_table, markdown_text
from fewsight.reporting.tables import TextTable
from fewsight.workflows.study.report.figures import study_figure
from fewsight.workflows.study.report.findings import findings
from fewsight.workflows.study.report.means import summarise, summary_columns
from fewsight.workflows.study.report.panels import View, default_figures
from fewsight.workflows.study.report.tables import published_table, score_tables, sets_table, tuning_table
from fewsight.workflows.study.result import LAYOUT, RESULTS, CellReport, Row, StudyLayout, read_study_rows


def _read(folder: Path, shareable: bool) -> tuple[StudyLayout, list[str], list[Row]]:
    axes, rows = read_study_rows(folder / RESULTS)
    if (folder / LAYOUT).exists():
        layout = read_record(folder / LAYOUT, StudyLayout)
    else:
        layout = StudyLayout(title="results" if shareable else folder.resolve().name, about="", figures=[])
    if not shareable:
        return layout, axes, rows
    # A figure picks its rows by their values, so its filter is renamed with them.
    renamed = rows_for_sharing([*rows, *(figure.where for figure in layout.figures)], ["encoder", *axes])
    filters = zip(layout.figures, renamed[len(rows) :], strict=True)
    figures = [figure.model_copy(update={"where": where}) for figure, where in filters]
    return for_sharing(layout).model_copy(update={"figures": figures}), axes, renamed[: len(rows)]


def views_of(folder: Path, shareable: bool = False) -> tuple[StudyLayout, list[View]]:
    """Without the study's own layout, every experiment gets plain figures."""
    layout, axes, rows = _read(folder, shareable)
    summary = summarise(axes, rows)
    published = [row for row in rows if row["source"] == "published"]
    specs = layout.figures or default_figures(axes, summary)
    return layout, [View.of(spec, axes, summary, published) for spec in specs]


def _write_files(folder: Path, view: View, tables: Sequence[TextTable]) -> None:
    name = view.spec.name
    heading = markdown_text(f"{view.title}: {view.unit}. {view.caption}")
    write_text(folder / "tables" / f"{name}.md", "\n".join([f"{heading}\n", *map(markdown_table, tables)]))
    write_text(folder / "tables" / f"{name}.tex", "\n".join(map(latex_table, tables)))
    save_figure(study_figure(view, view.every_panel), folder / "figures" / name)


def draw(folder: Path, shareable: bool = False) -> Path:
    """Write the summary, tables, figures and page; or, to share, only a page."""
    layout, views = views_of(folder, shareable)
    _, axes, rows = _read(folder, shareable)
    summary = summarise(axes, rows)
    if not shareable:
        columns = summary_columns(axes)
        write_csv(folder / "summary.csv", columns, ([row[name] for name in columns] for row in summary))
    sections = []
    for view in views:
        tables = score_tables(view)
        tables += [published_table(view.published, view.spec.x)] if view.published else []
        if not shareable:
            _write_files(folder, view, tables)
        # The page takes each panel alone, so that on a phone they stack and stay legible.
        sections.append((view, [figure_uri(study_figure(view, [each])) for each in view.every_panel], tables))
    cells = {
        (row["experiment"], row["cell"], *(row[axis] for axis in axes)): row
        for row in rows
        if row["source"] == "ours"
    }
    return write_report(
        folder,
        "workflows/study/report/template.html",
        shareable,
        layout=layout,
        findings=findings(axes, summary),
        sections=sections,
        counts=Counter(row["status"] for row in cells.values()),
        tuning=tuning_table(axes, rows),
        sets=sets_table(summary),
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
