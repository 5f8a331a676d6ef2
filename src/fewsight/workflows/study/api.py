"""``study`` runs the cells that its folder lacks, and then aggregates and draws them all."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import torch

from fewsight.core.config import Overrides, parse_overrides
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError, check_known, unknown_name
from fewsight.core.messages import collect_notices, counted, notify
from fewsight.core.outputs import write_bytes
from fewsight.core.recipe_files import built_in_file, built_in_recipes
from fewsight.core.records import write_record
from fewsight.core.run_folder import check_available, claim
from fewsight.data.structure import Order, Titles
from fewsight.data.transforms.resizing import Fit
from fewsight.training.followers import run_distributed
from fewsight.workflows.scaling.api import scaling
from fewsight.workflows.study.aggregation import Aggregator, published_rows
from fewsight.workflows.study.execute.dispatching import Dispatcher
from fewsight.workflows.study.execute.slurm import check_slurm
from fewsight.workflows.study.execute.worker import followed_training
from fewsight.workflows.study.grid import Arm, arms_of
from fewsight.workflows.study.index import CellIndex, cell_reports, dry_summary, earlier_jobs
from fewsight.workflows.study.own_data import on_own_data
from fewsight.workflows.study.planning import Planner
from fewsight.workflows.study.report import page
from fewsight.workflows.study.report.means import as_result_rows
from fewsight.workflows.study.report_checks import check_claims, check_figures
from fewsight.workflows.study.result import (
    LAYOUT,
    RESULTS,
    StudyLayout,
    StudyResult,
    write_study_rows,
)
from fewsight.workflows.study.sources import StudyData
from fewsight.workflows.study.spec import Study, read_study

_EXECUTORS = ("local", "slurm")


def study(
    study: str | Path,
    out: str | Path | None = None,
    *,
    data: str | Path | None = None,
    test: str | Path | None = None,
    experiment: str | Sequence[str] = (),
    copy_to: str | Path | None = None,
    download: bool = False,
    dry_run: bool = False,
    executor: str = "local",
    workers: int | None = None,
    keep_stale: bool = False,
    fit: str | None = None,
    encoding: str | None = None,
    task: str | None = None,
    column: Titles = None,
    order: Order = None,
    device: str = "auto",
    settings: Overrides = None,
) -> StudyResult:
    """Run the cells of ``study``, a TOML file or a built-in name, that ``out`` does not hold yet.

    Args:
        data: Images to train and score on, in place of all that the study names. ``test`` goes with them.
        experiment: The name or names of those to run; by default all.
        copy_to: Only write the file of a built-in study there, to edit.
        download: Fetch the missing data that torchvision can.
        dry_run: Only check the data, list the cells, and estimate their disk, memory and GPU time.
        executor: ``local`` or ``slurm``.
        workers: Local processes. By default one for each core or GPU; several can share a GPU.
        keep_stale: Report stale cells as they are, in place of running them again.
        fit: With ``encoding``, replaces the study's key of that name.
        task: With ``column`` and ``order``, replaces the key of that name in its ``[target]``.
        settings: Keys of the study to change, such as ``seeds``, ``budget`` or ``slurm.partition``.
    """
    if copy_to is not None:
        if any(
            [out, data, test, experiment, download, dry_run, fit, encoding, task, column, order, settings]
        ):
            raise FewsightError("--copy-to writes the file as it is. Give it alone, and then edit the copy.")
        return _copy(str(study), Path(copy_to).expanduser())
    if test is not None and data is None:
        raise FewsightError("--test goes with --data. Give both, or neither.")
    if executor not in _EXECUTORS:
        raise unknown_name("executor", executor, _EXECUTORS)
    if (out is None and not dry_run) or (workers is not None and workers < 1):
        raise FewsightError("Give --out a folder for the study, and --workers 1 or more.")
    keys = {
        "fit": fit,
        "encoding": encoding,
        "target.task": task,
        "target.column": column,
        "target.order": order,
    }
    overrides = parse_overrides(settings)
    chosen = [experiment] if isinstance(experiment, str) else list(experiment)
    as_written = read_study(study, overrides | {key: value for key, value in keys.items() if value}, chosen)
    folder = None if out is None else Path(out).expanduser().absolute()
    if folder is not None:
        check_available(folder, "study")
    if executor == "slurm":
        if not dry_run:
            check_slurm()
        # A login node may lack the GPU that the jobs will have.
        where = torch.device("cuda" if as_written.slurm.asks_for_gpus else "cpu")
    else:
        where = resolve_device(device)
    root = os.environ.get("FEWSIGHT_DATA")
    sources = StudyData(
        as_written.home,
        Path(root).expanduser().absolute() if root else None,
        as_written.encoding,
        download,
        as_written.target,
    )

    def lead() -> StudyResult:
        with collect_notices() as notices:
            spec = as_written
            check_figures(spec)
            check_claims(spec)
            if data is not None:
                spec = on_own_data(spec, str(data), str(test or ""), overrides, sources)
            arms = [arm for experiment in spec.experiments for arm in arms_of(experiment)]
            # The planner knows every arm, so that a cell is the same whichever others are run with it.
            planner = Planner(sources, where, arms, earlier_jobs(folder))
            if chosen:
                arms = [arm for arm in arms if arm.experiment.name in chosen]
                spec = _with_report_of(spec, chosen)
                _notify_of_unshown(planner.earlier, spec, chosen)
            index = CellIndex.of(planner, arms, folder, keep_stale)
            if dry_run:
                cells = cell_reports(index, where if executor == "local" else None)
                summary, needs = dry_summary(cells, index)
                return StudyResult(
                    summary=summary, cells=cells, missing=index.missing(), needs=needs, notices=notices
                )
            if missing := index.missing():
                raise FewsightError("\n  ".join(["Nothing was run, because data are missing:", *missing]))
            assert folder is not None
            with claim(folder, "study", {}):
                ran = Dispatcher(spec, folder, executor, workers, device, where, sources).run_cells(index)
                index.notify_of_choices()
                return _collect(spec, folder, index, sources, ran, notices)

    return run_distributed(where, lead, partial(followed_training, where))


def _copy(name: str, path: Path) -> StudyResult:
    check_known("built-in study", [name], built_in_recipes("studies"))
    write_bytes(path, built_in_file(name, "studies"))
    return StudyResult(
        summary=f"Wrote {path}. Edit it, and give it in place of {name}.", cells=[], missing=[]
    )


def _with_report_of(spec: Study, chosen: Sequence[str]) -> Study:
    """Return the study with the chosen experiments' claims and figures. A figure goes by its first."""
    figures = [each for each in spec.figures if not each.experiments or each.experiments[0] in chosen]
    claims = [each for each in spec.claims if each.experiment in chosen]
    return spec.model_copy(update={"figures": tuple(figures), "claims": tuple(claims)})


def _notify_of_unshown(earlier: Iterable[str], spec: Study, chosen: Sequence[str]) -> None:
    others = [each.name for each in spec.experiments if each.name not in chosen]
    if stored := [name for name in others if any(cell.startswith(f"{name}: ") for cell in earlier)]:
        notify(
            "The folder keeps the cells of other experiments, but the report shows them only if they are "
            "named too",
            kind="stored experiments are not in the report",
            examples=stored,
        )


def _collect(
    spec: Study, folder: Path, index: CellIndex, sources: StudyData, ran: int, notices: list[str]
) -> StudyResult:
    """Write the study's table from its cells, and draw everything else from that table."""
    cells = cell_reports(index)
    for cell in cells:
        if cell.status in ("failed", "waiting"):
            reason = cell.reason or "none of the candidates for its settings finished."
            notify(f"{cell.name} failed: {reason}", kind="cell failed")
    arms_by_fit = index.arms_by_fit(sources)
    _notify_of_fits(arms_by_fit)
    rows = Aggregator(index, index.cells()).rows()
    rows += [row for figure in spec.figures for row in published_rows(figure, rows)]
    write_study_rows(folder / RESULTS, spec.axes, rows)
    layout = StudyLayout(
        title=spec.title,
        about=spec.about,
        figures=[figure.model_copy(update={"published": {}}) for figure in spec.figures],
        claims=spec.claims,
        scaling=_fit_scaling_laws(folder) if spec.scaling else "",
        fits=sorted(arms_by_fit),
        notices=notices,
    )
    write_record(folder / LAYOUT, layout)
    stored = page.StoredStudy.read(folder)
    report = page.write_outputs(folder, stored)

    counts = Counter(cell.status for cell in cells)
    if not counts["done"] + counts["stale"]:
        raise FewsightError(f"Every cell failed. The first said: {cells[0].reason}")
    statuses = ", ".join(f"{count} {status}" for status, count in counts.items())
    results, differences = as_result_rows(stored.axes, stored.summary)
    return StudyResult(
        summary=f"{spec.title}: {statuses} of {counted(len(cells), 'cell')}.",
        results=results,
        differences=differences,
        cells=cells,
        missing=[],
        claims=stored.claims,
        ran=ran,
        out=folder,
        report=report,
        notices=notices,
    )


def _notify_of_fits(arms_by_fit: Mapping[Fit, list[Arm]]) -> None:
    """Name the arms that saw a crop, where the study mixes fits or crops without having asked for it."""
    cropped = arms_by_fit.get("crop", [])
    whole = arms_by_fit.get("stretch", [])
    is_as_asked = all(arm.settings.get("fit") == "crop" for arm in cropped) and all(
        arm.settings.get("fit") == "stretch" for arm in whole
    )
    if not cropped or is_as_asked:
        return
    others = ", and the others saw all of it" if whole else ""
    notify(
        f"Some arms saw only the centre of each image{others}. The study's key fit chooses between crop and "
        "stretch. The arms that saw a crop",
        kind="some arms saw only the centre of each image",
        examples=dict.fromkeys(f"{arm.experiment.name}: {arm.name}" for arm in cropped),
    )


def _fit_scaling_laws(folder: Path) -> str:
    """Fit scaling laws to the study's table, and return their summary or an empty text."""
    try:
        return scaling(folder / RESULTS, out=folder / "scaling").summary
    except FewsightError as error:
        notify(f"No scaling law was fitted. {error}", kind="no scaling law fitted")
        return ""
