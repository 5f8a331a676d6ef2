"""``report``: draw an output folder's report again."""

from importlib import import_module
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.core.results import Result
from fewsight.core.run_folder import MANIFEST, RunFolder, writing_in
from fewsight.workflows.study.result import LAYOUT, RESULTS

_DRAWERS = {
    "run": "run.report",
    "pretrain": "pretrain.report",
    "compare": "compare.report",
    "sensitivity": "sensitivity.report",
    "scaling": "scaling.report",
    "study": "study.report.page",
}


class Redrawn(Result):
    report: Path


def report(folder: str | Path, *, images: bool = True) -> Redrawn:
    """Redraw ``report.html`` from the results stored in ``folder``. It needs neither the data nor a model.

    For a study, its ``results.csv`` alone is enough.

    Args:
        images: If false, write ``report-no-images.html``, a page to share. It has the scores and figures,
            and none of the images, file names, paths or groups.
    """
    path = Path(folder).expanduser()
    path = path.parent if path.name == RESULTS and path.is_file() else path
    is_bare_table = (path / RESULTS).exists() and not (path / MANIFEST).exists()
    stored = RunFolder(path, "study", {}) if is_bare_table else RunFolder.open(path)
    if stored.kind not in _DRAWERS:
        raise FewsightError(f"The output of {stored.kind} has no report. Name that of {', '.join(_DRAWERS)}.")
    drawer = import_module(f"fewsight.workflows.{_DRAWERS[stored.kind]}")
    with writing_in(stored, [RESULTS, LAYOUT] if is_bare_table else None):
        return Redrawn(report=drawer.draw(stored.path, shareable=not images))
