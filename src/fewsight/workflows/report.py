"""``report`` draws an output folder's report again."""

from importlib import import_module
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices
from fewsight.core.results import Result
from fewsight.core.run_folder import MANIFEST, RunFolder, writing_in
from fewsight.workflows.study.result import LAYOUT, RESULTS

_REPORT_MODULES = {
    "run": "fewsight.workflows.run.report",
    "pretrain": "fewsight.workflows.pretrain.report",
    "compare": "fewsight.workflows.compare.report",
    "sensitivity": "fewsight.workflows.sensitivity.report",
    "scaling": "fewsight.workflows.scaling.report",
    "study": "fewsight.workflows.study.report.page",
}
"""For each command that a folder's manifest may name, the module that draws its report.

Each has ``draw(folder: Path, shareable: bool) -> Path``. Only the one that is needed is imported, as some
of them load PyTorch.
"""


class Redrawn(Result):
    """The page that ``report`` wrote."""

    report: Path


def report(folder: str | Path, *, images: bool = True) -> Redrawn:
    """Redraw ``report.html`` from the results stored in ``folder``. It needs neither the data nor a model.

    For a study, its ``results.csv`` alone is enough.

    Args:
        images: If false, write ``report-no-images.html``, a page to share. It has the scores and figures,
            and none of the images, file names, paths or groups.
    """
    path = Path(folder).expanduser()
    if path.name == RESULTS and path.is_file():
        path = path.parent
    is_bare_table = (path / RESULTS).exists() and not (path / MANIFEST).exists()
    stored = RunFolder(path, "study", {}) if is_bare_table else RunFolder.open(path)
    if stored.kind not in _REPORT_MODULES:
        raise FewsightError(
            f"The output of {stored.kind} has no report. Name that of {', '.join(_REPORT_MODULES)}."
        )
    draw = import_module(_REPORT_MODULES[stored.kind]).draw
    with writing_in(stored, [RESULTS, LAYOUT] if is_bare_table else None), collect_notices() as notices:
        page = draw(stored.path, shareable=not images)
    return Redrawn(report=page, notices=notices)
