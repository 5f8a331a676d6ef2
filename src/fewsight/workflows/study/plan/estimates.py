"""Where each cell stands and what it will cost, as told to the user."""

from collections.abc import Sequence

import torch

from fewsight.core.wording import counted
from fewsight.workflows.study.plan.index import Cell, CellIndex
from fewsight.workflows.study.report import page
from fewsight.workflows.study.result import (
    CellReport,
)

# A training step reaches about this share of an embedding's speed, and a small network much less.
_TRAINING_EFFICIENCY, _SECONDS_FOR_AN_IMAGE = 0.6, {"cpu": 4e-4, "mps": 1e-4, "cuda": 2e-5}


def cell_reports(roster: CellIndex, where: torch.device, speed: float | None = None) -> list[CellReport]:
    """With ``speed``, the FLOPs that this machine does in a second, each cell gets a time too."""

    def report(cell: Cell) -> CellReport:
        (status, reason), plan, seconds = roster.status(cell), cell.plan, None
        if speed and plan.flops is not None and plan.steps is not None:
            exposures = plan.steps * cell.job.settings["optim.batch_size"]
            seconds = (
                plan.flops / speed / _TRAINING_EFFICIENCY + exposures * _SECONDS_FOR_AN_IMAGE[where.type]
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


def dry_summary(cells: Sequence[CellReport], roster: CellIndex) -> str:
    # A cell that several experiments share is trained once.
    distinct = {
        (cell.job.key, cell.job.options.data if cell.plan.missing else ""): report
        for cell, report in zip(roster.cells(), cells, strict=True)
    }
    left = [report for report in distinct.values() if report.status != "done"]
    flops, seconds = (sum(getattr(report, name) or 0 for report in left) for name in ("flops", "seconds"))
    sentences = [f"{counted(len(cells), 'cell')}, of which {len(left):,} distinct ones are still to run."]
    if flops:
        time = f", or very roughly {page.duration(seconds)} on this machine" if seconds else ""
        sentences.append(f"Their training takes {flops:.2g} FLOPs{time}; scoring comes on top.")
    if unknown := sum(report.flops is None for report in left):
        sentences.append(f"The cost of {unknown:,} is not known.")
    return " ".join(sentences)
