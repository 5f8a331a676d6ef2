"""``study``: a grid of runs over seeds, with its tables and figures."""

import os
from collections import Counter
from functools import partial
from pathlib import Path

import torch

from fewsight.core.config import Overrides
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError, check_known, unknown_name
from fewsight.core.messages import collect_notices, notify
from fewsight.core.records import write_record
from fewsight.core.run_folder import check_available, claim
from fewsight.core.wording import counted
from fewsight.training.cost_model import measured_flops
from fewsight.training.followers import run_distributed
from fewsight.workflows.scaling.api import scaling
from fewsight.workflows.study.aggregation import Aggregator, published_rows
from fewsight.workflows.study.execute.dispatching import Dispatcher
from fewsight.workflows.study.execute.slurm import check_slurm
from fewsight.workflows.study.execute.worker import followed_training
from fewsight.workflows.study.grid import arms_of
from fewsight.workflows.study.index import CellIndex, cell_reports, dry_summary
from fewsight.workflows.study.planning import Planner
from fewsight.workflows.study.report import page
from fewsight.workflows.study.report.means import as_result_rows, summarise
from fewsight.workflows.study.result import (
    COSTS,
    LAYOUT,
    RESULTS,
    SCORED,
    StudyLayout,
    StudyResult,
    read_study_rows,
    write_study_rows,
)
from fewsight.workflows.study.sources import Sources
from fewsight.workflows.study.spec import Study, read_study

_EXECUTORS = ("local", "slurm")


def study(
    study: str | Path,
    out: str | Path | None = None,
    *,
    dry_run: bool = False,
    executor: str = "local",
    workers: int | None = None,
    keep_stale: bool = False,
    device: str = "auto",
    settings: Overrides = None,
) -> StudyResult:
    """Run the cells of ``study``, a TOML file or a built-in name, that ``out`` does not hold yet.

    Args:
        dry_run: Only check the data, and list the cells with their estimated cost.
        executor: ``local`` or ``slurm``.
        workers: Local processes. By default one for each core or GPU; several can share a GPU.
        keep_stale: Report stale cells as they are, in place of running them again.
        settings: Keys of the study to change, such as ``seeds``, ``budget`` or ``slurm.partition``.
    """
    if executor not in _EXECUTORS:
        raise unknown_name("executor", executor, _EXECUTORS)
    if (out is None and not dry_run) or (workers is not None and workers < 1):
        raise FewsightError("Give --out a folder for the study, and --workers 1 or more.")
    spec, folder = read_study(study, settings), None if out is None else Path(out).expanduser().absolute()
    if folder is not None:
        check_available(folder, "study")
    if executor == "slurm" and not dry_run:
        check_slurm()
    # A login node may lack the GPU that the jobs will have.
    where = (
        torch.device("cuda" if spec.slurm.asks_for_gpus else "cpu")
        if executor == "slurm"
        else resolve_device(device)
    )
    runner = _Runner(spec, folder, executor, workers, device, where)
    lead = partial(runner.run, dry_run, keep_stale)
    return run_distributed(where, lead, partial(followed_training, where))


class _Runner:
    def __init__(
        self,
        spec: Study,
        folder: Path | None,
        executor: str,
        workers: int | None,
        device: str,
        where: torch.device,
    ) -> None:
        self.spec, self.folder, self.executor = spec, folder, executor
        self.workers, self.device, self.where = workers, device, where
        root = os.environ.get("FEWSIGHT_DATA")
        self.sources = Sources(spec.home, Path(root).expanduser().absolute() if root else None)

    def run(self, is_dry: bool, keeps_stale: bool) -> StudyResult:
        with collect_notices() as notices:
            arms = [arm for experiment in self.spec.experiments for arm in arms_of(experiment)]
            _check_figures(self.spec)
            roster = CellIndex.of(Planner(self.sources, self.where, arms), self.folder, keeps_stale)
            if is_dry:
                speed = measured_flops(resolve_device(self.device))[0] if self.executor == "local" else None
                cells = cell_reports(roster, self.where, speed)
                return StudyResult(
                    summary=dry_summary(cells, roster),
                    cells=cells,
                    missing=roster.missing(),
                    notices=notices,
                )
            if missing := roster.missing():
                raise FewsightError("\n  ".join(["Nothing was run, because data are missing:", *missing]))
            assert self.folder is not None
            with claim(self.folder, "study", {}):
                ran = Dispatcher(
                    self.spec, self.folder, self.executor, self.workers, self.device, self.where, self.sources
                ).run_cells(roster)
                roster.notify_of_choices()
                return self._collect(roster, ran, notices)

    def _collect(self, roster: CellIndex, ran: int, notices: list[str]) -> StudyResult:
        assert self.folder is not None
        spec, cells = self.spec, cell_reports(roster, self.where)
        for cell in (cell for cell in cells if cell.status in ("failed", "waiting")):
            notify(
                f"{cell.name} failed: {cell.reason or 'none of the candidates for its settings finished.'}",
                kind="cell failed",
            )
        rows = [
            *Aggregator(roster, roster.cells()).rows(),
            *(row for figure in spec.figures for row in published_rows(figure)),
        ]
        axes = list(dict.fromkeys(axis for experiment in spec.experiments for axis in experiment.axes))
        write_study_rows(self.folder / RESULTS, axes, rows)
        layout = StudyLayout(
            title=spec.title,
            about=spec.about,
            figures=[figure.model_copy(update={"published": {}}) for figure in spec.figures],
            scaling=self._laws(),
            notices=notices,
        )
        write_record(self.folder / LAYOUT, layout)
        report, counts = page.draw(self.folder), Counter(cell.status for cell in cells)
        if not counts["done"] + counts["stale"]:
            raise FewsightError(f"Every cell failed. The first said: {cells[0].reason}")
        axes, stored = read_study_rows(self.folder / RESULTS)
        results, differences = as_result_rows(axes, summarise(axes, stored))
        return StudyResult(
            summary=f"{spec.title}: {', '.join(f'{count} {status}' for status, count in counts.items())} of "
            f"{counted(len(cells), 'cell')}.",
            results=results,
            differences=differences,
            cells=cells,
            missing=[],
            ran=ran,
            out=self.folder,
            report=report,
            notices=notices,
        )

    def _laws(self) -> str:
        assert self.folder is not None
        if not self.spec.scaling:
            return ""
        try:
            return scaling(self.folder / RESULTS, out=self.folder / "scaling").summary
        except FewsightError as error:
            notify(f"No scaling law was fitted. {error}", kind="no scaling law fitted")
            return ""


def _check_figures(spec: Study) -> None:
    names = [experiment.name for experiment in spec.experiments]
    columns = [
        *dict.fromkeys(axis for each in spec.experiments for axis in each.axes),
        "experiment",
        *SCORED,
        *COSTS,
    ]
    for figure in spec.figures:
        named_columns = (figure.x, *figure.series, *figure.panels, *figure.where)
        check_known(f"experiment in the figure {figure.name}:", figure.experiments, names)
        check_known(f"column in the figure {figure.name}:", named_columns, columns)
