"""``report.html`` of ``run`` and ``pretrain``, from stored results alone."""

import json
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json
from fewsight.core.run_folder import RESULT
from fewsight.core.run_result import RunResult, load_result
from fewsight.reporting import training_figures as figures
from fewsight.reporting.exhibits import Exhibits
from fewsight.reporting.page import figure_uri, write_report
from fewsight.reporting.privacy import for_sharing


def draw(folder: Path, shareable: bool = False) -> Path:
    result = load_result(folder)
    exhibits = Exhibits.load(folder)
    if shareable:
        result = for_sharing(result)
        exhibits = Exhibits(strips=[], arrays=exhibits.arrays)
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
    drawn = {
        "scores": [figures.scores_figure(result.results)] if result.results else [],
        "curves": figures.curve_figures(metrics) if metrics else [],
        "confusion": [figures.confusion_figure(arrays["confusion"], result.classes)]
        if "confusion" in arrays
        else [],
        "maps": [
            figures.map_figure(name, arrays[f"map/{name}"], arrays["map/codes"], result.classes)
            for name in result.effective_rank
        ],
    }
    sources = {name: list(map(figure_uri, panels)) for name, panels in drawn.items()}
    context = {"result": result, "strips": exhibits.strips, "recipe": recipe, "figures": sources}
    template = "run.html" if isinstance(result, RunResult) else "training.html"
    made_in = Path(read_json(folder / RESULT)["out"])
    return write_report(folder, template, shareable, made_in, **context)
