"""Writes a study's summary, figures, tables and page from its table alone, with its findings in words."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from matplotlib.figure import Figure

from fewsight.core.csv_text import write_csv
from fewsight.core.messages import counted, examples
from fewsight.core.outputs import write_text
from fewsight.core.records import read_record
from fewsight.reporting.page import figure_uri, save_figure, write_report
from fewsight.reporting.privacy import for_sharing, rows_for_sharing
from fewsight.reporting.table_files import latex_table, markdown_table, markdown_text
from fewsight.reporting.tables import TextTable, metric_name, p_value
from fewsight.workflows.study.report.claims import CAPTION, claims_table, measured
from fewsight.workflows.study.report.figures import claims_figure, study_figure
from fewsight.workflows.study.report.means import summarise, summary_columns
from fewsight.workflows.study.report.panels import (
    GUESS,
    SHAM,
    FigureData,
    default_figures,
    reference_name,
    score_point,
)
from fewsight.workflows.study.report.tables import (
    published_table,
    score_tables,
    sets_table,
    tuning_table,
    with_interval,
)
from fewsight.workflows.study.report.wording import (
    EDIT_METRICS,
    decimals,
    duration,
    improvement,
    is_percent,
    label,
    scoring,
)
from fewsight.workflows.study.result import (
    CLAIMS,
    LAYOUT,
    RESULTS,
    CellReport,
    Claim,
    Row,
    StudyLayout,
    read_study_rows,
)

_MOST_NAMED = 3


@dataclass(frozen=True)
class StoredStudy:
    """A study's layout and table, and the means over seeds."""

    layout: StudyLayout
    axes: list[str]
    rows: list[Row]
    claims: list[Claim]

    @classmethod
    def read(cls, folder: Path, shareable: bool = False) -> "StoredStudy":
        """Read ``results.csv``, and the layout if there is one. What is ``shareable`` names no local path."""
        axes, rows = read_study_rows(folder / RESULTS)
        if (folder / LAYOUT).exists():
            layout = read_record(folder / LAYOUT, StudyLayout)
        else:
            layout = StudyLayout(
                title="results" if shareable else folder.resolve().name, about="", figures=[]
            )
        claims = [measured(spec, axes, rows) for spec in layout.claims]
        if not shareable:
            return cls(layout, axes, rows, claims)
        # A figure picks its rows by their values, so its filter is renamed with them.
        renamed = rows_for_sharing([*rows, *(figure.where for figure in layout.figures)], ["encoder", *axes])
        filters = zip(layout.figures, renamed[len(rows) :], strict=True)
        figures = [figure.model_copy(update={"where": where}) for figure, where in filters]
        layout = for_sharing(layout).model_copy(update={"figures": figures, "claims": ()})
        return cls(layout, axes, renamed[: len(rows)], [for_sharing(claim) for claim in claims])

    @cached_property
    def summary(self) -> list[Row]:
        """A row for each score of an arm."""
        return summarise(self.axes, self.rows)

    def figures(self) -> list[FigureData]:
        """Return the numbers of each figure. If the study names none, every experiment gets plain ones."""
        published = [row for row in self.rows if row["source"] == "published"]
        specs = self.layout.figures or default_figures(self.axes, self.summary)
        return [FigureData.of(spec, self.axes, self.summary, published) for spec in specs]


def figure_tables(folder: Path) -> list[tuple[str, list[TextTable]]]:
    """Return the heading and the tables of each figure of a stored study, and last of its claims."""
    study = StoredStudy.read(folder)
    tables = [(view.heading, score_tables(view)) for view in study.figures()]
    return [*tables, (CAPTION, [claims_table(study.claims)])] if study.claims else tables


def _write_files(folder: Path, name: str, heading: str, tables: Sequence[TextTable], figure: Figure) -> None:
    lines = [f"{markdown_text(heading)}\n", *map(markdown_table, tables)]
    write_text(folder / "tables" / f"{name}.md", "\n".join(lines))
    write_text(folder / "tables" / f"{name}.tex", "\n".join(map(latex_table, tables)))
    save_figure(figure, folder / "figures" / name)


def _claims_section(folder: Path, claims: Sequence[Claim], shareable: bool) -> dict[str, object] | None:
    """Write the files of the claims, and return what the page shows of them."""
    if not claims:
        return None
    table = claims_table(claims)
    figure = claims_figure(claims)
    if not shareable:
        _write_files(folder, CLAIMS, CAPTION, [table], figure)
    return {"table": table, "figure": figure_uri(figure), "caption": CAPTION}


def draw(folder: Path, shareable: bool = False) -> Path:
    """Draw a stored study again, and return the path of its page."""
    return write_outputs(folder, StoredStudy.read(folder, shareable), shareable)


def write_outputs(folder: Path, study: StoredStudy, shareable: bool = False) -> Path:
    """Write the summary, tables, figures and page; or, to share, only a page."""
    axes = study.axes
    rows = study.rows
    summary = study.summary
    if not shareable:
        columns = summary_columns(axes)
        write_csv(folder / "summary.csv", columns, ([row[name] for name in columns] for row in summary))
    sections = []
    for view in study.figures():
        tables = score_tables(view)
        if view.published:
            tables.append(published_table(view.published, view.spec.x))
        if not shareable:
            _write_files(folder, view.spec.name, view.heading, tables, study_figure(view, view.every_panel))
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
        is_scored_again=_has_present_baselines(study),
        layout=study.layout,
        claims=_claims_section(folder, study.claims, shareable),
        findings=findings(axes, summary),
        sections=sections,
        counts=Counter(row["status"] for row in cells.values()),
        tuning=tuning_table(axes, rows),
        sets=sets_table(summary),
    )


def _has_present_baselines(study: StoredStudy) -> bool:
    """Return whether a later release than 0.1.0, which stored no fits, made the table and its baselines."""
    is_stale = (row["status"] == "stale" for row in study.rows if row["encoder"] == "untrained")
    return bool(study.layout.fits) and not any(is_stale)


def cell_table(cells: Sequence[CellReport]) -> TextTable:
    """Tabulate each cell's cost and status, for a dry run."""
    rows = [
        [
            cell.name,
            cell.method,
            f"{cell.images:,}" if cell.images else "",
            f"{cell.steps:,}" if cell.steps else "",
            f"{cell.flops:.2g}" if cell.flops else "",
            duration(cell.seconds) if cell.seconds else "",
            f"{cell.status}: {cell.reason}" if cell.reason else cell.status,
        ]
        for cell in cells
    ]
    return TextTable(["cell", "method", "images", "steps", "FLOPs", "time", "status"], rows)


def findings(axes: Sequence[str], summary: Sequence[Row]) -> dict[str, str]:
    """Say in plain words what each experiment found on its main score."""
    ends: dict[str, list[Row]] = {}
    for row in summary:
        if row["point"] == "end":
            ends.setdefault(row["experiment"], []).append(row)
    return {name: _finding(axes, _main_rows(rows)) for name, rows in ends.items()}


def _main_rows(rows: list[Row]) -> list[Row]:
    """Return the rows of the experiment's first score, or of its suite's mean, with the most labels."""
    first = next((row for row in rows if row["encoder"] == "trained"), rows[0])
    if first["category"] or any(row["part"] == "suite" and row["headline"] == "True" for row in rows):
        first = next((row for row in rows if row["part"] == "suite"), first)
    # Unscaled margins of different encoders are not comparable.
    first = next((row for row in rows if row["metric"] == "beyond_sham"), first)
    alike = [row for row in rows if all(row[key] == first[key] for key in ("dataset", "protocol", "metric"))]
    most = max(row["label_fraction"] or 0 for row in alike)
    return [row for row in alike if (row["label_fraction"] or 0) == most]


def _finding(axes: Sequence[str], rows: list[Row]) -> str:
    arms = [row for row in rows if row["encoder"] == "trained"] or rows
    columns = [name for name in ("encoder", *axes) if len({row[name] for row in arms}) > 1]
    best = max(arms, key=lambda row: improvement(row, row["value"]))
    what = f"{metric_name(best['metric'])} {scoring(best)}"
    if columns:
        extreme = "highest" if best["higher_is_better"] else "lowest"
        sentences = [f"The {extreme} {what} is {_score(best)}, for “{label(best, columns)}”."]
    else:
        sentences = [f"The {what} is {_score(best)}."]
    if best["p_adjusted"] is not None:
        sentences.append(f"Its adjusted p is {p_value(best['p_adjusted'])}.")
    baselines = [f"{row['encoder']} {_score(row)}" for row in rows if row not in arms]
    chance = score_point(best, "value").chance
    if chance is not None:
        name = SHAM if best["metric"] in EDIT_METRICS else GUESS
        baselines.append(f"{name} {chance:.{decimals([best])}f}{'%' if is_percent(best) else ''}")
    if baselines:
        sentences.append(f"{'Baselines' if len(baselines) > 1 else 'Baseline'}: {', '.join(baselines)}.")
    if paired := [row for row in arms if row["gain_low"] is not None]:
        sentences.append(_paired(paired, columns))
    if lone := sum(row["seeds"] == 1 for row in arms):
        subject = "There is" if lone == len(arms) else "Some arms have"
        sentences.append(f"{subject} only one seed, whose luck the intervals leave out.")
    if any(row["note"] == "leak" for row in arms):
        sentences.append("Some encoders saw test images in training, so their scores are too good.")
    if any(row["status"] == "stale" for row in arms):
        sentences.append("Some scores are stale: their settings, data or code have changed since.")
    return " ".join(sentences)


def _score(row: Row) -> str:
    return with_interval(score_point(row, "value"), decimals([row]), unit="%" if is_percent(row) else "")


def _gain(row: Row) -> str:
    unit = " points" if is_percent(row) else ""
    return with_interval(score_point(row, "gain"), decimals([row]), is_gain=True, unit=unit)


def _paired(rows: list[Row], columns: Sequence[str]) -> str:
    """Say which arms are clearly better or worse than the one that they are paired with."""
    sides: dict[str, list[str]] = {"Ahead": [], "Behind": []}
    for row in sorted(rows, key=lambda row: -abs(row["gain"])):
        if not row["gain_low"] <= 0 <= row["gain_high"]:
            side = "Ahead" if improvement(row, row["gain_low"]) > 0 else "Behind"
            sides[side].append(f"“{label(row, columns)}” by {_gain(row)}")
    opening = f"Against “{reference_name(rows[0])}”, all else equal"
    count = sum(map(len, sides.values()))
    if not count:
        return f"{opening}, no arm is clearly ahead or behind."
    sentences = [
        f"{opening}, {count} of {counted(len(rows), 'arm')} {'differs' if count == 1 else 'differ'}."
    ]
    sentences += [f"{side}: {examples(arms, _MOST_NAMED, '; ')}." for side, arms in sides.items() if arms]
    return " ".join(sentences)
