"""The report of ``compare``."""

from pathlib import Path

from fewsight.reporting import compare_figures, compare_tables
from fewsight.reporting.compare_record import DETAIL_FILE, RESULT_FILE, CompareDetail, CompareResult
from fewsight.reporting.page import figure_uri, picture_uri, write_report
from fewsight.reporting.privacy import for_sharing
from fewsight.reporting.stored import read_picture, read_record


def draw(folder: Path, shareable: bool = False) -> Path:
    """Write ``report.html`` from the results stored in ``folder``."""
    result = read_record(folder / RESULT_FILE, CompareResult)
    detail = read_record(folder / DETAIL_FILE, CompareDetail)
    if shareable:
        detail = for_sharing(detail, models_of=result)
        result = for_sharing(result)
    figures, roc = {}, []
    if chosen := result.chosen:
        aucs = [row for row in result.results if (row.protocol, row.metric) == (chosen.probe, "auc")]
        chance = next(row.baseline for row in chosen.results if row.metric == "balanced_accuracy")
        figures["ranking"] = compare_figures.ranking(aucs, chosen.encoder)
        roc = compare_figures.roc_curves(detail.roc, chosen.encoder)
        figures["learning"] = compare_figures.learning_curve(detail.learning, chance or 0)
    nulls: dict[str, list[str]] = {}
    for null in detail.nulls:
        nulls.setdefault(null.probe, []).append(figure_uri(compare_figures.null_distribution(null)))
    return write_report(
        folder,
        "compare.html",
        shareable,
        result=result,
        detail=detail,
        figures={name: figure_uri(figure) for name, figure in figures.items()},
        nulls=nulls,
        roc=list(map(figure_uri, roc)),
        tables=compare_tables,
        most_classes=compare_figures.MOST_CLASSES_DRAWN,
        picture=lambda name: picture_uri(read_picture(folder, name)),
    )
