"""``study``: a grid of runs over seeds, with its tables and figures."""

import os
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch

from fewsight.core import team
from fewsight.core.config import Overrides
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError, unknown_name
from fewsight.core.messages import collect_notices, notify, say
from fewsight.core.plugins import plugin_files
from fewsight.core.run_folder import check_available, claim
from fewsight.core.study_record import (
    COSTS,
    LAYOUT,
    RESULTS,
    SCORED,
    CellReport,
    StudyLayout,
    StudyResult,
    read_study_rows,
    write_study_rows,
)
from fewsight.data.wording import counted, examples
from fewsight.reporting import study_report
from fewsight.reporting.stored import write_record
from fewsight.reporting.study_summary import as_result_rows, summarise
from fewsight.studies.cells import Job
from fewsight.studies.grid import arms_of
from fewsight.studies.local import run_in_workers
from fewsight.studies.slurm import check_slurm, run_on_slurm
from fewsight.studies.spec import Study, read_study
from fewsight.workflows.autopilot.machine import measured_flops
from fewsight.workflows.following import as_a_team
from fewsight.workflows.scaling import scaling
from fewsight.workflows.studying.cell_training import shared_features
from fewsight.workflows.studying.collating import Collator, published_rows
from fewsight.workflows.studying.planning import Planner
from fewsight.workflows.studying.roster import Cell, Roster
from fewsight.workflows.studying.sources import Sources
from fewsight.workflows.studying.worker import followed_training, run_cell, run_cell_elsewhere

_EXECUTORS = ("local", "slurm")
# A training step reaches about this share of an embedding's speed, and a small network much less.
_TRAINING_EFFICIENCY, _SECONDS_FOR_AN_IMAGE = 0.6, {"cpu": 4e-4, "mps": 1e-4, "cuda": 2e-5}
# Below this, starting a worker takes longer than the work.
_LEAST_FLOPS_FOR_WORKERS = 3e11
_MOST_WORKERS_UNASKED = 8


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
        torch.device("cuda" if spec.slurm.gpus_per_node else "cpu")
        if executor == "slurm"
        else resolve_device(device)
    )
    runner = _Runner(spec, folder, executor, workers, device, where)
    lead = partial(runner.run, dry_run, keep_stale)
    return as_a_team(where, lead, partial(followed_training, where))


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
        self.spec, self.folder, self.executor, self.workers, self.device, self.where = (
            spec,
            folder,
            executor,
            workers,
            device,
            where,
        )
        root = os.environ.get("FEWSIGHT_DATA")
        self.sources = Sources(spec.home, Path(root).expanduser().absolute() if root else None)

    def run(self, is_dry: bool, keeps_stale: bool) -> StudyResult:
        with collect_notices() as notices:
            arms = [arm for experiment in self.spec.experiments for arm in arms_of(experiment)]
            _check_figures(self.spec)
            roster = Roster.of(Planner(self.sources, self.where, arms), self.folder, keeps_stale)
            if is_dry:
                cells = self._reports(roster, with_times=True)
                return StudyResult(
                    summary=_dry_summary(cells, roster),
                    cells=cells,
                    missing=roster.missing(),
                    notices=notices,
                )
            if missing := roster.missing():
                raise FewsightError("\n  ".join(["Nothing was run, because data are missing:", *missing]))
            assert self.folder is not None
            with claim(self.folder, "study", {}):
                ran = self._run_cells(roster)
                roster.notify_of_choices()
                return self._collect(roster, ran, notices)

    def _run_cells(self, roster: Roster) -> int:
        tried: set[str] = set()
        if stale := [cell for cell in roster.cells() if roster.status(cell)[0] == "stale"]:
            fate = (
                "keep their earlier results"
                if roster.keeps_stale
                else "are run again; --keep-stale keeps the earlier results"
            )
            notify(
                f"{counted(len(stale), 'stale cell')} {fate}: "
                f"{examples([f'{cell.name} ({roster.status(cell)[1]})' for cell in stale], 2, '; ')}."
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
        assert self.folder is not None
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
                pool = self.sources.split(job.options.data, job.options.test).pool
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
        return [places[worker % len(places)] for worker in range(1 if team.size() > 1 else min(count, cells))]

    def _reports(self, roster: Roster, with_times: bool) -> list[CellReport]:
        speed = (
            measured_flops(resolve_device(self.device))[0]
            if with_times and self.executor == "local"
            else None
        )

        def report(cell: Cell) -> CellReport:
            (status, reason), plan, seconds = roster.status(cell), cell.plan, None
            if speed and plan.flops is not None and plan.steps is not None:
                exposures = plan.steps * cell.job.settings["optim.batch_size"]
                seconds = (
                    plan.flops / speed / _TRAINING_EFFICIENCY
                    + exposures * _SECONDS_FOR_AN_IMAGE[self.where.type]
                )
            return CellReport(
                name=cell.name,
                experiment=cell.arm.experiment.name,
                axes=cell.arm.axes,
                data_seed=cell.job.data_seed,
                model_seed=cell.job.model_seed,
                status=status,
                reason=reason,
                method=plan.method,
                images=plan.images,
                steps=plan.steps,
                flops=plan.flops,
                seconds=seconds,
                folder=None if status in ("new", "waiting", "missing data") else f"cells/{cell.job.key}",
            )

        return list(map(report, roster.cells()))

    def _collect(self, roster: Roster, ran: int, notices: list[str]) -> StudyResult:
        assert self.folder is not None
        spec, cells = self.spec, self._reports(roster, with_times=False)
        for cell in (cell for cell in cells if cell.status in ("failed", "waiting")):
            notify(
                f"{cell.name} failed: {cell.reason or 'none of the candidates for its settings finished.'}"
            )
        rows = [
            *Collator(roster, roster.cells()).rows(),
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
        report, counts = study_report.draw(self.folder), Counter(cell.status for cell in cells)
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
        try:
            return (
                scaling(self.folder / RESULTS, out=self.folder / "scaling").summary
                if self.spec.scaling
                else ""
            )
        except FewsightError as error:
            notify(f"No scaling law was fitted. {error}")
            return ""


class _Announcer:
    def __init__(self, roster: Roster, jobs: dict[str, Job], names: dict[str, str]) -> None:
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


def _check_figures(spec: Study) -> None:
    names = [experiment.name for experiment in spec.experiments]
    columns = [
        *dict.fromkeys(axis for each in spec.experiments for axis in each.axes),
        "experiment",
        *SCORED,
        *COSTS,
    ]
    for figure in spec.figures:
        for kind, given, known in (
            ("experiment", figure.experiments, names),
            ("column", (figure.x, *figure.series, *figure.panels, *figure.where), columns),
        ):
            for name in given:
                if name not in known:
                    raise unknown_name(f"{kind} in the figure {figure.name}:", name, known)


def _dry_summary(cells: Sequence[CellReport], roster: Roster) -> str:
    # A cell that several experiments share is trained once.
    distinct = {
        (cell.job.key, cell.name * bool(cell.plan.missing) and cell.job.options.data): report
        for cell, report in zip(roster.cells(), cells, strict=True)
    }
    left = [report for report in distinct.values() if report.status != "done"]
    flops, seconds = (sum(getattr(report, name) or 0 for report in left) for name in ("flops", "seconds"))
    sentences = [f"{counted(len(cells), 'cell')}, of which {len(left):,} distinct ones are still to run."]
    if flops:
        time = f", or very roughly {study_report.duration(seconds)} on this machine" * bool(seconds)
        sentences.append(f"Their training takes {flops:.2g} FLOPs{time}; scoring comes on top.")
    if unknown := sum(report.flops is None for report in left):
        sentences.append(f"The cost of {unknown:,} is not known.")
    return " ".join(sentences)
