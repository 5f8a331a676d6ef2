"""The index of a study's cells: where each stands, and what it will cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import mean
from typing import Any

import torch

from fewsight.core.errors import FewsightError
from fewsight.core.files import read_json
from fewsight.core.messages import counted, examples, notify
from fewsight.core.outputs import write_json
from fewsight.core.records import read_record
from fewsight.core.results import ResultRow
from fewsight.core.run_folder import format_of
from fewsight.data import splits_0_1
from fewsight.data.transforms.resizing import Fit
from fewsight.training.cost_model import Throughput
from fewsight.workflows.study.cells import END, CellFolder, Job, Scores
from fewsight.workflows.study.grid import Arm, axis_value
from fewsight.workflows.study.identity import what_changed
from fewsight.workflows.study.needs import needs_in_words, needs_of
from fewsight.workflows.study.planning import ArmPlan, Planner
from fewsight.workflows.study.report.wording import duration
from fewsight.workflows.study.result import CellReport, Needs, Status
from fewsight.workflows.study.sources import StudyData

INDEX = "cells.json"


def earlier_jobs(folder: Path | None) -> dict[str, Any]:
    """Return the job that each cell's name last stood for in a study's folder."""
    return read_json(folder / INDEX) if folder and (folder / INDEX).exists() else {}


@dataclass(frozen=True)
class Cell:
    """One arm with one pair of seeds and one choice of its tuned settings."""

    arm: Arm
    plan: ArmPlan
    job: Job
    tuned: dict[str, Any]
    is_candidate: bool = False
    """It competed on validation data, and has not won."""
    is_waiting: bool = False
    """Its settings are still to be chosen."""

    @property
    def seeds(self) -> tuple[int, int]:
        """The seed of its data, and that of its model."""
        return self.job.data_seed, self.job.model_seed

    @property
    def name(self) -> str:
        """Its name in messages, and its key in the stored index."""
        seeds = dict.fromkeys(self.seeds)
        name = f"{self.arm.experiment.name}: {self.arm.name}, seed {'/'.join(map(str, seeds))}"
        if self.is_waiting:
            return f"{name}, to be tuned"
        return f"{name}, {self.tuned_text}" if self.tuned else name

    @property
    def tuned_text(self) -> str:
        """Its tuned settings, such as ``optim.lr=0.003``."""
        return " ".join(f"{key}={axis_value(value)}" for key, value in self.tuned.items())


@dataclass
class CellIndex:
    """All cells of a study, and what its folder holds of each."""

    plans: list[tuple[Arm, list[tuple[dict[str, Any], ArmPlan]]]]
    folder: Path | None
    keeps_stale: bool
    finished: dict[str, Any] = field(default_factory=dict)
    """The job that each cell's name last finished as."""

    @classmethod
    def of(cls, planner: Planner, arms: Sequence[Arm], folder: Path | None, keeps_stale: bool) -> "CellIndex":
        """Plan these arms, and raise one error for all those that cannot be run."""
        plans = []
        problems: dict[str, list[str]] = {}
        # New cells of an old study take its split too, or they could not be paired with its cells.
        is_old = folder is not None and format_of(folder) == 1
        for arm in arms:
            try:
                with splits_0_1.applied(is_old):
                    plans.append((arm, [(tuned, planner.plan(arm, tuned)) for tuned in arm.candidates()]))
            except FewsightError as error:
                problems.setdefault(str(error), []).append(f"{arm.experiment.name}: {arm.name}")
        if problems:
            lines = [f"  {problem} ({examples(names, 2, '; ')})" for problem, names in problems.items()]
            count = sum(map(len, problems.values()))
            raise FewsightError(
                "\n".join([f"Nothing was run, because {counted(count, 'arm')} cannot be:", *lines])
            )
        return cls(plans, folder, keeps_stale, dict(planner.earlier))

    def missing(self) -> list[str]:
        """Return a sentence for each data set that is missing."""
        return list(
            dict.fromkeys(line for _, plans in self.plans for _, plan in plans for line in plan.missing)
        )

    def cells(self) -> list[Cell]:
        """Return the cells as they stand now. Tuning changes them as its candidates finish."""
        return [cell for arm, plans in self.plans for cell in self._cells_of(arm, plans)]

    def _cells_of(self, arm: Arm, plans: list[tuple[dict[str, Any], ArmPlan]]) -> Iterator[Cell]:
        """Yield an arm's cells. The first seed tries every candidate, and the others take the best."""
        first = [Cell(arm, plan, plan.seeded(*arm.seeds[0]), tuned) for tuned, plan in plans]
        winner = 0 if len(first) == 1 else self._winner(first)
        for place, cell in enumerate(first):
            yield Cell(arm, cell.plan, cell.job, cell.tuned, is_candidate=place != winner)
        tuned, plan = plans[winner or 0]
        for seeds in arm.seeds[1:]:
            yield Cell(arm, plan, plan.seeded(*seeds), tuned, is_waiting=winner is None)

    def _winner(self, candidates: list[Cell]) -> int | None:
        """Return the place of the best candidate on validation data, once none is still to run."""
        merits = {}
        is_decided = True
        for place, cell in enumerate(candidates):
            job = self.finished_job(cell)
            if job is not None:
                row, value = self.validation(job)
                merits[place] = row.gain(value)
            elif self.status(cell)[0] != "failed":
                is_decided = False
        return max(merits, key=merits.__getitem__) if is_decided and merits else None

    def validation(self, job: Job) -> tuple[ResultRow, float]:
        """Return a row that names the metric by which a finished job is tuned, and its validation score.

        The score is the mean over the first evaluation's data sets, each at its best k.
        """
        scores = read_record(self.cell_folder(job).scores(END, job.scorings[0]), Scores).scores
        first = scores[0].row
        by_dataset: dict[str, list[float]] = {}
        for score in scores:
            if (score.row.protocol, score.row.metric) != (first.protocol, first.metric):
                continue
            if score.validation is None:
                raise FewsightError(
                    f"{score.row.dataset} has too few labels to hold any out, so nothing can be tuned on "
                    "it. Remove [tune], or put a larger set first in [[evaluate]]."
                )
            by_dataset.setdefault(score.row.dataset, []).append(score.validation)
        return first, mean(max(values, key=first.gain) for values in by_dataset.values())

    def cell_folder(self, job: Job) -> CellFolder:
        """Return the folder of a job."""
        assert self.folder is not None
        return CellFolder.of(self.folder, job.key)

    def _earlier(self, cell: Cell) -> Job | None:
        """Return the job that this cell's name stood for before, if that finished."""
        job = Job.model_validate(self.finished[cell.name]) if cell.name in self.finished else None
        return job if job and self.cell_folder(job).is_done(job) else None

    def finished_job(self, cell: Cell) -> Job | None:
        """Return the job whose results stand for this cell, if there is one."""
        status = self.status(cell)[0]
        if status == "done":
            return cell.job
        return self._earlier(cell) if status == "stale" and self.keeps_stale else None

    def status(self, cell: Cell) -> tuple[Status, str]:
        """Return where a cell stands, and why it failed or is stale."""
        if cell.plan.missing:
            return "missing data", ""
        if cell.is_waiting:
            return "waiting", ""
        if self.folder is None:
            return "new", ""
        folder = self.cell_folder(cell.job)
        if folder.is_done(cell.job):
            return "done", ""
        if failure := folder.failure():
            return "failed", failure
        earlier = self._earlier(cell)
        if earlier and earlier.key != cell.job.key:
            return "stale", what_changed(earlier.identity, cell.job.identity)
        return ("started" if folder.log.exists() else "new"), ""

    def remember(self) -> None:
        """Note what each name now stands for, so that a later change shows as stale."""
        assert self.folder is not None
        self.finished |= {
            cell.name: cell.job.model_dump(mode="json")
            for cell in self.cells()
            if not cell.is_waiting and self.status(cell)[0] != "stale"
        }
        write_json(self.folder / INDEX, self.finished)

    def arms_by_fit(self, sources: StudyData) -> dict[Fit, list[Arm]]:
        """Return the arms that have results, under the fit by which those results came about."""
        arms: dict[Fit, list[Arm]] = {}
        for cell in self.cells():
            job = self.finished_job(cell)
            if job is not None:
                stored = read_record(self.cell_folder(job).scores(END, job.scorings[0]), Scores)
                fit = stored.fit or sources.fit_of_0_1(job.options.frozen_encoders)
                arms.setdefault(fit, []).append(cell.arm)
        return arms

    def notify_of_choices(self) -> None:
        """Say where the best setting was the first or last of those tried."""
        for cell in self.cells():
            tune = cell.arm.experiment.tune
            edges = [
                key
                for key, value in cell.tuned.items()
                if len(tune[key]) > 1 and value in (tune[key][0], tune[key][-1])
            ]
            if edges and not (cell.is_candidate or cell.is_waiting):
                notify(
                    f"For {cell.arm.name}, {cell.tuned_text} did best, which is at the edge of those tried.",
                    kind="the best setting is at the edge of those tried",
                )


def cell_reports(index: CellIndex, timed_on: torch.device | None = None) -> list[CellReport]:
    """Describe every cell. With a device of this machine, each also gets an estimate of its time there."""
    speed = Throughput.measure(timed_on) if timed_on else None
    reports = []
    for cell in index.cells():
        plan = cell.plan
        status, reason = index.status(cell)
        seconds = None
        if timed_on and speed and plan.flops is not None and plan.steps is not None:
            exposures = plan.steps * cell.job.settings["optim.batch_size"]
            seconds = speed.training_seconds(plan.flops, exposures, timed_on)
        reports.append(
            CellReport(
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
        )
    return reports


def dry_summary(cells: Sequence[CellReport], index: CellIndex) -> tuple[str, Needs | None]:
    """Say how many cells are still to run and what they need, and also return that."""
    # A cell that several experiments share is trained once.
    distinct = {
        (cell.job.key, cell.job.options.data if cell.plan.missing else ""): (cell.plan, report)
        for cell, report in zip(index.cells(), cells, strict=True)
    }
    left = [(plan, report) for plan, report in distinct.values() if report.status != "done"]
    flops = sum(report.flops or 0 for _, report in left)
    seconds = sum(report.seconds or 0 for _, report in left)
    sentences = [f"{counted(len(cells), 'cell')}, of which {len(left):,} distinct ones are still to run."]
    if flops:
        time = f", or very roughly {duration(seconds)} on this machine" if seconds else ""
        sentences.append(f"Their training takes {flops:.2g} FLOPs{time}; scoring comes on top.")
    footprints = [plan.footprint() for plan, _ in left if plan.footprint]
    if unknown := len(left) - len(footprints):
        sentences.append(f"The cost of {unknown:,} is not known. The key images says how many to expect.")
    if not footprints:
        return " ".join(sentences), None
    needs = needs_of(footprints)
    return f"{' '.join(sentences)}\n{needs_in_words(needs)}", needs
