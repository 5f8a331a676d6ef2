"""Handing the cells that are due to this process, to local workers or to Slurm."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from fewsight.core import distributed
from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify, say
from fewsight.core.plugins import plugin_files
from fewsight.core.run_folder import format_of
from fewsight.core.wording import counted
from fewsight.data import splits_0_1
from fewsight.workflows.study.cells import Job
from fewsight.workflows.study.execute.local import run_in_workers
from fewsight.workflows.study.execute.slurm import run_on_slurm
from fewsight.workflows.study.execute.worker import run_cell, run_cell_elsewhere
from fewsight.workflows.study.index import Cell, CellIndex
from fewsight.workflows.study.sources import Sources
from fewsight.workflows.study.spec import Study
from fewsight.workflows.study.training import shared_features, training_split

# Below this, starting a worker takes longer than the work.
_LEAST_FLOPS_FOR_WORKERS = 3e11
_MOST_WORKERS_UNASKED = 8


@dataclass(frozen=True)
class Dispatcher:
    spec: Study
    folder: Path
    executor: str
    workers: int | None
    device: str
    where: torch.device
    sources: Sources

    def run_cells(self, roster: CellIndex) -> int:
        """Run all that are due, in rounds, as tuning frees further ones. Returns how many were tried."""
        tried: set[str] = set()
        if stale := [cell for cell in roster.cells() if roster.status(cell)[0] == "stale"]:
            fate = (
                "keep their earlier results"
                if roster.keeps_stale
                else "are run again; --keep-stale keeps the earlier results"
            )
            notify(
                f"{counted(len(stale), 'stale cell')} {fate}",
                kind="stale cells",
                examples=[f"{cell.name} ({roster.status(cell)[1]})" for cell in stale],
            )
        while True:
            roster.remember()
            due = [
                cell for cell in roster.cells() if not cell.is_waiting and roster.finished_job(cell) is None
            ]
            if not (due := [cell for cell in due if cell.job.key not in tried]):
                return len(tried)
            # The longest first, to keep the workers level; but after all others, those that failed before.
            due.sort(key=lambda cell: (roster.status(cell)[0] == "failed", -(cell.plan.flops or 0)))
            jobs = _merged(due)
            tried |= jobs.keys()
            for job in jobs.values():
                roster.cell_folder(job).write_job(job)
            self._execute(
                jobs, due, _Announcer(roster, jobs, {cell.job.key: cell.name for cell in reversed(due)})
            )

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
        places = [self.device]
        if self.where.type == "cuda" and self.where.index is None:
            places = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        usual = (
            min(torch.get_num_threads(), _MOST_WORKERS_UNASKED) if self.where.type == "cpu" else len(places)
        )
        count = self.workers or (usual if flops >= _LEAST_FLOPS_FOR_WORKERS else 1)
        return [
            places[worker % len(places)]
            for worker in range(1 if distributed.size() > 1 else min(count, cells))
        ]


class _Announcer:
    def __init__(self, roster: CellIndex, jobs: dict[str, Job], names: dict[str, str]) -> None:
        self.roster, self.jobs, self.names, self.count = roster, jobs, names, 0

    def __call__(self, key: str, death: str) -> None:
        folder, self.count = self.roster.cell_folder(self.jobs[key]), self.count + 1
        if not (is_done := folder.is_done(self.jobs[key])) and not folder.failure():
            folder.record_failure(f"{death or 'it stopped'}. If memory ran out, use fewer --workers.")
        say(
            f"[{self.count}/{len(self.jobs)}] {self.names[key]}: "
            f"{'done' if is_done else f'failed. {folder.failure()}'}"
        )


def _merged(cells: Sequence[Cell]) -> dict[str, Job]:
    """Cells of several experiments that train the same encoder train it once."""
    jobs: dict[str, Job] = {}
    for cell in cells:
        earlier = jobs.get(cell.job.key, cell.job)
        scorings = {scoring.key: scoring for scoring in (*earlier.scorings, *cell.job.scorings)}
        jobs[cell.job.key] = earlier.model_copy(update={"scorings": list(scorings.values())})
    return jobs
