"""``report.html`` of ``run`` and ``pretrain``, from stored results alone."""

import json
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.core.run_result import RunResult, load_result
from fewsight.reporting import training_figures as figures
from fewsight.reporting.exhibits import Exhibits
from fewsight.reporting.page import figure_uri, picture_uri, write_page


def draw(folder: Path) -> Path:
    result, exhibits = load_result(folder), Exhibits.load(folder)
    metrics, recipe = [], ""
    try:
        if result.steps:
            metrics = [
                json.loads(line) for line in (folder / "metrics.jsonl").read_text("utf-8").splitlines()
            ]
            recipe = (folder / "recipe.toml").read_text("utf-8")
    except (OSError, ValueError) as error:
        raise FewsightError(
            f"A file of the run in {folder} is missing or damaged ({error}). Restore it."
        ) from error
    arrays = exhibits.arrays
    layouts = {name: arrays[f"map/{name}"] for name in result.effective_rank}
    drawn = {
        "scores": figures.scores_figure(result.results) if result.results else None,
        "curves": figures.curves_figure(metrics) if metrics else None,
        "confusion": figures.confusion_figure(arrays["confusion"], result.classes)
        if "confusion" in arrays
        else None,
        "map": figures.map_figure(layouts, arrays["map/codes"], result.classes),
    }
    sources = {name: figure and figure_uri(figure) for name, figure in drawn.items()}
    context = {"result": result, "strips": exhibits.strips, "recipe": recipe, "figures": sources}
    template = "run.html" if isinstance(result, RunResult) else "training.html"
    return write_page(folder / "report.html", template, picture_uri=picture_uri, **context)
