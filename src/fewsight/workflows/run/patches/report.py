"""Draws the report of a run on masks or anomalies, from its stored results alone."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fewsight.core.files import read_json
from fewsight.core.run_folder import RESULT
from fewsight.evaluation.patch_scores import overlap_table
from fewsight.evaluation.recall import class_table
from fewsight.reporting.assets import ReportAssets
from fewsight.reporting.page import ACCENT, MUTED, WIDEST, figure_uri, new_figure, write_report
from fewsight.reporting.privacy import for_sharing
from fewsight.workflows.run.first_screen import first_screen
from fewsight.workflows.run.result import RunResult

_DEFECT_COLOUR = "#e8710a"
_BINS = 30


def draw(folder: Path, result: RunResult, name: str, is_named_as_typed: bool, shareable: bool) -> Path:
    """Draw the page, whose commands call the folder ``name``."""
    assets = ReportAssets.load(folder)
    result = for_sharing(result) if shareable else result
    colours = [f"#{bytes(each).hex()}" for each in assets.arrays.get("colours", np.empty((0, 3))).tolist()]
    return write_report(
        folder,
        "workflows/run/patches/template.html",
        shareable,
        Path(read_json(folder / RESULT)["out"]),
        result=result,
        screen=first_screen(result, None, name),
        is_named_as_typed=is_named_as_typed,
        strips=[] if shareable else assets.strips,
        legend=list(zip(result.classes, colours, strict=False)),
        overlaps=overlap_table(result.class_ious),
        defects=class_table(result.recalls, [], result.scored_on),
        histogram=figure_uri(score_figure(assets.arrays["scores"])) if "scores" in assets.arrays else None,
    )


def score_figure(scores_and_y: np.ndarray) -> Figure:
    """Plot how the scores of good and of defective images lie about the threshold."""
    scores, y = scores_and_y.T
    figure, axes = new_figure(WIDEST, 2.6)
    edges = np.histogram_bin_edges(np.append(scores, 1.0), _BINS)
    # No bar then straddles the threshold.
    width = edges[1] - edges[0]
    edges = 1 + width * np.arange(np.floor((edges[0] - 1) / width) - 1, np.ceil((edges[-1] - 1) / width) + 1)
    for side, (label, colour) in enumerate([("good", ACCENT), ("defective", _DEFECT_COLOUR)]):
        if (y == side).any():
            axes.hist(scores[y == side], edges, color=colour, alpha=0.65, label=label)
    axes.axvline(1, color=MUTED, linestyle=":", label="threshold")
    axes.set(xlabel="score", ylabel="images")
    axes.yaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    axes.legend(frameon=False, fontsize=8)
    return figure
