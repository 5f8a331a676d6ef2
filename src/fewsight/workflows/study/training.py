"""A cell's images, and its training: to checkpoints, along branches and to its end."""

import copy
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from fewsight.core import distributed
from fewsight.core.budget import Budget
from fewsight.core.config import build_config
from fewsight.core.errors import FewsightError
from fewsight.core.files import cache_root
from fewsight.core.messages import collect_notices
from fewsight.core.outputs import write_json
from fewsight.core.recipe_files import read_recipe
from fewsight.core.run_folder import claim
from fewsight.curation.features import pool_features
from fewsight.curation.hierarchy import CurationConfig
from fewsight.curation.sampling import stratified_sample
from fewsight.curation.vendi import nonzero_rows, vendi
from fewsight.data import splits_0_1
from fewsight.data.bands import parse_bands
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.cache import writing_cache
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.splits import even_subset, group_keys, hold_out, label_subset, seeded_order
from fewsight.evaluation.splitting import Split
from fewsight.methods.registry import parse_method
from fewsight.nn.weights import write_tensors
from fewsight.training.branching import BRANCHES, branches_of, start_from_fork
from fewsight.training.checkpoint import CHECKPOINT, TrainingState
from fewsight.training.finetuning import load_init
from fewsight.training.loop import Milestone
from fewsight.training.recipe import Recipe, UserSettings
from fewsight.training.setup import Training
from fewsight.training.step import Trainer
from fewsight.training.teacher import with_teacher
from fewsight.workflows.cost import proxy_cost
from fewsight.workflows.curate.curator import Curator
from fewsight.workflows.pretrain.result import Exposure
from fewsight.workflows.study.cells import END, CellFolder, Job
from fewsight.workflows.study.sources import StudyData
from fewsight.workflows.study.spec import CellOptions

FACTS, HEAD = "facts.json", "head.safetensors"


def request_of(settings: dict[str, Any]) -> UserSettings:
    return UserSettings.read(
        overrides={key: value for key, value in settings.items() if not key.startswith("curation.")}
    )


def curation_of(options: CellOptions, settings: dict[str, Any], sources: StudyData) -> CurationConfig:
    recipe = (
        read_recipe(sources.file_or_name(options.curation_recipe), "curation")
        if options.curation_recipe
        else None
    )
    own = {
        key.removeprefix("curation."): value for key, value in settings.items() if key.startswith("curation.")
    }
    return build_config(CurationConfig, recipe, own)


def usable_pool(split: Split[ImageDataset], request: UserSettings, holds_out: bool) -> ImageDataset:
    """For a method that learns from labels: the labelled images, less any that a choice is to be made on."""
    if not parse_method(request.method)[0].needs_labels:
        return split.pool
    bank = split.train
    if len(split.classes) < 2:
        raise FewsightError(
            f"{request.method} needs labels of two or more classes, and {split.pool.name} lacks them."
        )
    return (
        bank.subset(np.flatnonzero(~np.isin(bank.content_hashes, validation_images(split).content_hashes)))
        if holds_out
        else bank
    )


def validation_images(split: Split[ImageDataset]) -> ImageDataset:
    """Those that a study's probes are validated on."""
    if len(split.validation):
        return split.validation
    bank = split.train
    held = split.tuning_rows()
    if not held.any():
        held = hold_out(bank.codes(split.classes), group_keys(bank), 0.2, 0)
    return bank.subset(np.flatnonzero(held))


def baseline_rows(pool: ImageDataset, options: CellOptions, request: UserSettings, seed: int) -> np.ndarray:
    """The subset, by any selection that needs no features."""
    if options.subset > len(pool):
        raise FewsightError(
            f"subset is {options.subset:,}, and {pool.name} has only {len(pool):,} training images."
        )
    size, codes = options.subset or len(pool), pool.codes(pool.classes)
    if options.selection != "stratified":
        rows = np.sort(seeded_order(pool.content_hashes, seed, "random sample")[:size])
    elif splits_0_1.in_force():
        rows = stratified_sample(codes, size, seed)
    else:
        rows = even_subset(codes, pool.content_hashes, size, seed)
    fraction = getattr(request.method_config(), "label_fraction", 1)
    return (
        rows if fraction == 1 else rows[label_subset(codes[rows], pool.content_hashes[rows], fraction, seed)]
    )


def shared_features(
    pool: ImageDataset, encoder: str, options: CellOptions, sources: StudyData, device: torch.device
) -> np.ndarray:
    """Of the whole pool. The first cell to need them computes them, and the others wait."""
    with writing_cache(), FileLock(cache_root() / f".{pool.content_fingerprint()}.lock"):
        name, matrix, _ = pool_features(
            pool, sources.file_or_name(encoder), parse_bands(options.bands or None), 0, str(device)
        )
    if encoder == "default" and name == "random":
        raise FewsightError(
            "The default encoder for curation and diversity cannot be downloaded here, and another would not "
            "match the other cells. Download it first, or name one in curate_by and probe.diversity."
        )
    return matrix


def training_on(
    images: ImageDataset,
    classes: list[str],
    options: CellOptions,
    request: UserSettings,
    seed: int,
    sources: StudyData,
    device: torch.device,
) -> Training:
    bands, init, teacher = parse_bands(options.bands or None), None, None
    if options.init:
        init = load_init(sources.file_or_name(options.init), request, images, 0, bands, device)
    if options.teacher:
        spec, scaling = sources.file_or_name(options.teacher), PixelScaling.fit(images)
        request, teacher = with_teacher(request, spec, images, scaling, bands, device)
    return Training.of(request, images, classes, seed, device, init, teacher)


def training_split(job: Job, sources: StudyData) -> Split[ImageDataset]:
    return sources.training_split(job.options, [scoring.evaluation for scoring in job.scorings])


def training_for(job: Job, sources: StudyData, device: torch.device) -> tuple[Training, float | None]:
    """Also the Vendi score of its images, if that was asked for."""
    options, request, score = job.options, request_of(job.settings), None
    split = training_split(job, sources)
    if split.pool.fingerprint() != job.identity["data"]["images"]:
        raise FewsightError(
            f"{options.data} has changed since this cell was planned. Repeat the study's command."
        )
    pool = usable_pool(split, request, job.holds_out)
    rows = baseline_rows(pool, options, request, job.data_seed)
    if options.selection == "balanced" and len(rows) < len(pool):
        matrix = shared_features(pool, options.curate_by, options, sources, device)
        rows = Curator.of(
            pool, matrix, curation_of(options, job.settings, sources), job.data_seed, device
        ).balanced(len(rows))
    if encoder := job.settings.get("probe.diversity"):
        matrix = shared_features(pool, encoder, options, sources, device)
        score = vendi(matrix, counted) if len(counted := np.intersect1d(rows, nonzero_rows(matrix))) else None
    training = training_on(
        pool.subset(rows), split.classes, options, request, job.model_seed, sources, device
    )
    return replace(training, data_seed=job.data_seed), score


def checkpoint_steps(options: CellOptions, recipe: Recipe, images: int) -> dict[str, int]:
    """By name, in order. One at the very end is that end."""
    total, steps = recipe.timeline(images).steps, {}
    for text in options.checkpoints:
        if text.endswith("%"):
            steps[text.replace("%", "percent")] = step = max(1, round(total * _share(text)))
        elif (budget := Budget.parse(text)).is_time:
            raise FewsightError(f"The checkpoint {text} is a time. Write it like 100epochs, 500steps or 25%.")
        else:
            steps[str(budget)] = step = budget.steps(images, recipe.optim.batch_size)
        if step > total:
            raise FewsightError(f"The checkpoint {text} is step {step:,}, and the run has only {total:,}.")
    return {name: step for name, step in sorted(steps.items(), key=lambda pair: pair[1]) if step < total}


def _share(text: str) -> float:
    try:
        return float(text[:-1]) / 100
    except ValueError:
        raise FewsightError(f"The checkpoint {text} is not a share. Write it like 25%.") from None


def branch_point(budget: str) -> str:
    return f"branch-{budget}"


def train_cell(cell: CellFolder, job: Job, sources: StudyData, device: torch.device) -> None:
    if not all((cell.point(point) / FACTS).exists() for point in job.points):
        _train(cell, job, sources, device)
    for checkpoint in (cell.path / "training").rglob(CHECKPOINT):
        checkpoint.unlink()


def _train(cell: CellFolder, job: Job, sources: StudyData, device: torch.device) -> None:
    # What there is to say of the data was said once, when the study was planned.
    training_split(job, sources)
    with collect_notices() as doubts:
        training, score = training_for(job, sources, device)
    distributed.broadcast_message("training", cell.path)
    recipe, folder = training.recipe(), cell.path / "training"
    keep = partial(_keep, training, recipe, score, doubts)
    branches = branches_of(recipe, len(training.images), job.options.branches)
    steps = checkpoint_steps(job.options, recipe, len(training.images))
    milestones = [Milestone(step, partial(keep, cell.point(name))) for name, step in steps.items()]
    milestones += [Milestone(branch.fork_step, partial(branch.save_fork, folder)) for branch in branches]
    if not all((cell.point(point) / FACTS).exists() for point in (END, *steps)):
        if (folder / CHECKPOINT).exists() and (cell.point(END) / FACTS).exists():
            (folder / CHECKPOINT).unlink()
        trainer, _, state = training.run(folder, lambda: 0, milestones)
        keep(cell.point(END), trainer, state)
    for branch in branches:
        if not ((point := cell.point(branch_point(branch.budget))) / FACTS).exists():
            start_from_fork(branch.fork_folder(folder), own := folder / BRANCHES / branch.budget)
            request = UserSettings.read(overrides=branch.recipe.model_dump(exclude_none=True))
            trainer, _, state = replace(training, request=request).run(own, lambda: 0)
            keep(point, trainer, state)
        shutil.rmtree(branch.fork_folder(folder), ignore_errors=True)


def _keep(
    training: Training,
    recipe: Recipe,
    vendi_score: float | None,
    doubts: list[str],
    folder: Path,
    trainer: Trainer,
    state: TrainingState,
) -> None:
    """Each is an output folder of its own, which ``--encoder`` and ``--init`` take."""
    method, batch = trainer.method, recipe.optim.batch_size
    encoder = training.encoder("trained", copy.deepcopy(method.encoder()), recipe)
    epochs, exposures = state.done / (len(training.images) // batch), state.done * batch
    warnings = [*doubts, *state.collapses]
    if state.skipped:
        warnings.append(f"{len(state.skipped)} steps were not finite.")
    facts = Exposure.of(len(training.images.distinct_rows()), exposures, vendi_score).model_dump() | {
        "step": state.done,
        "epoch": epochs,
        "parameters": encoder.parameter_count,
        "flops": 2 * method.macs() * exposures,
        "proxy_cost": proxy_cost(recipe, method, len(training.images), epochs).cost,
        "seconds": state.seconds,
        "warnings": warnings,
    }
    with claim(folder, "encoder", {}):
        encoder.save(folder)
        if (head := method.classifier()) is not None:
            write_tensors(folder / HEAD, head.state_dict(), {"classes": training.classes})
        write_json(folder / FACTS, facts)
