"""The report of ``sensitivity``."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from fewsight.core.records import read_picture, read_record
from fewsight.reporting.page import (
    ACCENT,
    MUTED,
    WIDEST,
    figure_uri,
    new_figure,
    picture_uri,
    plain,
    write_report,
)
from fewsight.reporting.privacy import for_sharing
from fewsight.workflows.sensitivity import result as record


def draw(folder: Path, shareable: bool = False) -> Path:
    """Write ``report.html`` from the results stored in ``folder``."""
    result = read_record(folder / record.RESULT_FILE, record.SensitivityResult)
    if shareable:
        result = for_sharing(result)
    figures = {}
    for edit in record.edits_of(result.results):
        pairs = [pair for pair in result.margins if pair.edit == edit]
        figures[edit] = figure_uri(_drops(pairs))

    def picture(edit: str, example: int, version: str) -> str:
        return picture_uri(read_picture(folder, record.picture_name(edit, example, version)))

    return write_report(
        folder,
        "workflows/sensitivity/template.html",
        shareable,
        result=result,
        figures=figures,
        tables=record,
        versions=record.VERSIONS,
        picture=picture,
    )


def _drops(pairs: Sequence[record.PairMargins]) -> Figure:
    """Draw a dot for each image's scaled margin drop, under the edit and under the sham."""
    encoders = list(dict.fromkeys(pair.encoder for pair in pairs))
    figure, axes = new_figure(WIDEST, 0.8 + 0.45 * len(encoders))
    for height, encoder in enumerate(encoders):
        own = [pair for pair in pairs if pair.encoder == encoder]
        original = np.array([pair.original for pair in own])
        edited = np.array([pair.edited for pair in own])
        sham = np.array([pair.sham for pair in own])
        for margins, shift, colour in ((edited, -0.15, ACCENT), (sham, 0.15, MUTED)):
            drops = (original - margins) / (original.std() or 1)
            axes.plot(drops, np.full(len(drops), height + shift), "o", color=colour, alpha=0.5, markersize=4)
    axes.axvline(0, color=MUTED, linestyle=":")
    axes.set_yticks(range(len(encoders)), [plain(encoder, 36) for encoder in encoders])
    axes.set(xlabel="scaled margin drop", ylim=(len(encoders) - 0.5, -0.5))
    return figure
