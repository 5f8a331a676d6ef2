"""Hands the cells that are due to this process, to local workers or to Slurm."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from fewsight.core import distributed
from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify, say
from fewsight.core.plugins import plugin_files
from fewsight.core.run_folder import format_of
from fewsight.data import splits_0_1
from fewsight.workflows.study.cells import Job
from fewsight.workflows.study.execute.local import run_in_workers
from fewsight.workflows.study.execute.slurm import run_on_slurm
from fewsight.workflows.study.execute.worker import run_cell, run_cell_elsewhere
from fewsight.workflows.study.index import Cell, CellIndex
from fewsight.workflows.study.sources import StudyData
from fewsight.workflows.study.spec import Study
from fewsight.workflows.study.training import shared_features, training_split

# Below this, starting a worker takes longer than the work.
_LEAST_FLOPS_FOR_WORKERS = 3e11
_MOST_WORKERS_UNASKED = 8


@dataclass(frozen=True)
class Dispatcher:
    """Runs the unfinished cells of a study by the chosen executor."""

    spec: Study
    folder: Path
    executor: str
    workers: int | None
    device: str
    where: torch.device
    sources: StudyData

    def run_cells(self, index: CellIndex) -> int:
        """Run all cells that are due, and return how many were tried.

        It takes several rounds where later seeds wait for the first to choose their settings.
        """
        _notify_of_stale_cells(index)
        tried: set[str] = set()
        while True:
            index.remember()
            due = [
                cell
                for cell in index.cells()
                if not cell.is_waiting and cell.job.key not in tried and index.finished_job(cell) is None
            ]
            if not due:
                return len(tried)
            # The longest go first, to keep the workers level. Those that failed before go last.
            due.sort(key=lambda cell: (index.status(cell)[0] == "failed", -(cell.plan.flops or 0)))
            jobs = _merged(due)
            tried |= jobs.keys()
            for job in jobs.values():
                index.cell_folder(job).write_job(job)
            names = {cell.job.key: cell.name for cell in reversed(due)}
            self._execute(jobs, due, _Announcer(index, jobs, names))

    def _execute(self, jobs: dict[str, Job], due: Sequence[Cell], ended: Callable[[str, str], None]) -> None:
        files = plugin_files()
        plugins = [*dict.fromkeys(str(file) for file in files.values() if file)]
        only_here = [
            name for job in jobs.values() for name in job.identity.get("plugins", ()) if not files[name]
        ]
        if only_here and (self.executor == "slurm" or (self.workers or 1) > 1):
            raise FewsightError(
                f"The {only_here[0]} is defined in this session, where other processes cannot find it. "
                'Move it to a file, and name that in the study: plugins = ["FILE.py"].'
            )
        if self.executor == "slurm":
            run_on_slurm(
                list(jobs),
                partial(run_cell_elsewhere, self.folder, self.device, plugins),
                self.spec.slurm,
                self.folder / "slurm",
                ended,
            )
            return
        devices = self._worker_devices(
            1 if only_here else len(jobs), sum(cell.plan.flops or 0 for cell in due)
        )
        say(
            f"Running {counted(len(jobs), 'cell')}, {len(devices)} at a time. Each has its log under "
            f"{self.folder / 'cells'}."
        )
        if len(devices) == 1:
            for key in jobs:
                run_cell(self.folder, self.device, key, self.sources)
                ended(key, "")
            return
        for job in jobs.values():
            # With every core, rather than in one worker while the others wait.
            if job.options.selection == "balanced" and job.options.subset:
                with splits_0_1.applied(format_of(self.folder) == 1):
                    pool = training_split(job, self.sources).pool
                    shared_features(pool, job.options.curate_by, job.options, self.sources, self.where)
        threads = str(max(1, torch.get_num_threads() // len(devices)))
        environment = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), threads)
        command = [sys.executable, "-m", run_cell.__module__, str(self.folder)]
        run_in_workers(list(jobs), [[*command, device, *plugins] for device in devices], environment, ended)

    def _worker_devices(self, cells: int, flops: float) -> list[str]:
        """Return the device of each local worker. A single one stands for this process."""
        places = [self.device]
        if self.where.type == "cuda" and self.where.index is None:
            places = [f"cuda:{number}" for number in range(torch.cuda.device_count())]
        if distributed.size() > 1:
            count = 1
        elif self.workers:
            count = self.workers
        elif flops < _LEAST_FLOPS_FOR_WORKERS:
            count = 1
        elif self.where.type == "cpu":
            count = min(torch.get_num_threads(), _MOST_WORKERS_UNASKED)
        else:
            count = len(places)
        return [places[worker % len(places)] for worker in range(min(count, cells))]


def _notify_of_stale_cells(index: CellIndex) -> None:
    stale = [cell for cell in index.cells() if index.status(cell)[0] == "stale"]
    if not stale:
        return
    fate = "are run again; --keep-stale keeps the earlier results"
    if index.keeps_stale:
        fate = "keep their earlier results"
    notify(
        f"{counted(len(stale), 'stale cell')} {fate}",
        kind="stale cells",
        examples=[f"{cell.name} ({index.status(cell)[1]})" for cell in stale],
    )


@dataclass
class _Announcer:
    """Says how each cell ended, and records the failure of one whose process died."""

    index: CellIndex
    jobs: dict[str, Job]
    names: dict[str, str]
    count: int = 0

    def __call__(self, key: str, death: str) -> None:
        self.count += 1
        folder = self.index.cell_folder(self.jobs[key])
        is_done = folder.is_done(self.jobs[key])
        if not is_done and not folder.failure():
            folder.record_failure(f"{death or 'it stopped'}. If memory ran out, use fewer --workers.")
        outcome = "done" if is_done else f"failed. {folder.failure()}"
        say(f"[{self.count}/{len(self.jobs)}] {self.names[key]}: {outcome}")


def _merged(cells: Sequence[Cell]) -> dict[str, Job]:
    """Return the jobs by key, so that cells of several experiments that train one encoder train it once."""
    jobs: dict[str, Job] = {}
    for cell in cells:
        earlier = jobs.get(cell.job.key, cell.job)
        scorings = {scoring.key: scoring for scoring in (*earlier.scorings, *cell.job.scorings)}
        jobs[cell.job.key] = earlier.model_copy(update={"scorings": list(scorings.values())})
    return jobs
