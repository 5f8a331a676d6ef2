"""Chooses a cell's images, and trains it: to its checkpoints, along its branches and to its end."""

import copy
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from filelock import FileLock

from fewsight.core.budget import Budget
from fewsight.core.config import build_config
from fewsight.core.errors import FewsightError
from fewsight.core.files import cache_root
from fewsight.core.messages import collect_notices
from fewsight.core.outputs import write_json
from fewsight.core.recipe_files import read_recipe
from fewsight.core.run_folder import TRAINED_LAYER_FILE, claim
from fewsight.curation.features import pool_features
from fewsight.curation.hierarchy import CurationConfig
from fewsight.curation.sampling import stratified_sample
from fewsight.curation.vendi import vendi
from fewsight.data import splits_0_1
from fewsight.data.bands import parse_bands
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import ImageTable
from fewsight.data.io.cache import writing_cache
from fewsight.data.io.large_arrays import nonzero_rows
from fewsight.data.splits import even_subset, label_subset, seeded_order
from fewsight.encoders.training_files import record_training_files
from fewsight.evaluation.splitting import Split
from fewsight.heads.registry import head_of_layer
from fewsight.nn.weights import write_tensors
from fewsight.targets.base import Target
from fewsight.targets.classes import Classes
from fewsight.training.branching import Branch, branches_of
from fewsight.training.checkpoint import CHECKPOINT, TrainingState
from fewsight.training.followers import announce_training
from fewsight.training.loop import Milestone
from fewsight.training.recipe import Recipe, UserSettings
from fewsight.training.setup import Training, set_up_training
from fewsight.training.step import Trainer
from fewsight.workflows.cost import proxy_cost
from fewsight.workflows.curate.curator import Curator
from fewsight.workflows.pretrain.result import Exposure
from fewsight.workflows.study.cells import END, CellFolder, Job
from fewsight.workflows.study.sources import SPLIT_SEED, StudyData
from fewsight.workflows.study.spec import CellOptions

FACTS = "facts.json"
"""The costs of an encoder. It is written last, so it also shows that the encoder's folder is whole."""


class CellTraining(NamedTuple):
    """A cell's training, with what its encoders are stored with."""

    training: Training
    split: Split[ImageDataset]
    held_out: ImageTable
    """The validation and test images of its split."""
    vendi: float | None
    """The Vendi score of its images, if that was asked for."""


def user_settings_of(settings: dict[str, Any]) -> UserSettings:
    """Return a cell's settings for training, which leave out those of curation."""
    return UserSettings.read(
        overrides={key: value for key, value in settings.items() if not key.startswith("curation.")}
    )


def curation_of(options: CellOptions, settings: dict[str, Any], sources: StudyData) -> CurationConfig:
    """Return a cell's settings for a balanced selection."""
    recipe = None
    if options.curation_recipe:
        recipe = read_recipe(sources.file_or_name(options.curation_recipe), "curation")
    own = {
        key.removeprefix("curation."): value for key, value in settings.items() if key.startswith("curation.")
    }
    return build_config(CurationConfig, recipe, own)


def usable_pool(split: Split[ImageDataset], settings: UserSettings, holds_out: bool) -> ImageDataset:
    """Return the images that a method can train on, less the validation images if it ``holds_out``."""
    if not settings.method_type.needs_labels:
        return split.pool
    if not split.target.can_be_learned:
        raise FewsightError(
            f"{settings.method} needs labels of two or more classes, and {split.pool.name} lacks them."
        )
    if not holds_out:
        return split.train
    validates = np.isin(split.train.content_hashes, split.validation_images(SPLIT_SEED).content_hashes)
    return split.train.subset(np.flatnonzero(~validates))


def sampled_rows(pool: ImageDataset, options: CellOptions, settings: UserSettings, seed: int) -> np.ndarray:
    """Return the rows of a stratified or random subset. A balanced one has as many, but needs features."""
    if options.subset > len(pool):
        raise FewsightError(
            f"subset is {options.subset:,}, and {pool.name} has only {len(pool):,} training images."
        )
    size = options.subset or len(pool)
    strata = pool.target.strata(pool.y())
    if options.selection != "stratified":
        rows = np.sort(seeded_order(pool.content_hashes, seed, "random sample")[:size])
    elif splits_0_1.in_force():
        rows = stratified_sample(strata, size, seed)
    else:
        rows = even_subset(strata, pool.content_hashes, size, seed)
    if settings.label_fraction == 1:
        return rows
    return rows[label_subset(strata[rows], pool.content_hashes[rows], settings.label_fraction, seed)]


def shared_features(
    pool: ImageDataset, encoder: str, options: CellOptions, sources: StudyData, device: torch.device
) -> np.ndarray:
    """Return the features of a whole pool. The first cell to need them computes them; the others wait."""
    bands = parse_bands(options.bands or None)
    fit = sources.fit_for(options.curation_fit, [encoder])
    with writing_cache(), FileLock(cache_root() / f".{pool.content_fingerprint()}.lock"):
        _, matrix, *_ = pool_features(pool, sources.file_or_name(encoder), bands, 0, str(device), fit)
    return matrix


def training_on(
    images: ImageDataset,
    split: Split[ImageDataset],
    options: CellOptions,
    settings: UserSettings,
    sources: StudyData,
    device: torch.device,
    data_seed: int = 0,
    model_seed: int = 0,
) -> Training:
    """Set up the training of these images of a split, with the cell's init and teacher."""
    return set_up_training(
        settings,
        images,
        split.target,
        seed=model_seed,
        data_seed=data_seed,
        device=device,
        init=sources.file_or_name(options.init) or None,
        teacher=sources.file_or_name(options.teacher) or None,
        bands=parse_bands(options.bands or None),
        fit=options.fit,
    )


def training_split(job: Job, sources: StudyData) -> Split[ImageDataset]:
    """Return the split that a job trains on."""
    return sources.training_split(job.options, [scoring.evaluation for scoring in job.scorings])


def training_for(job: Job, sources: StudyData, device: torch.device) -> CellTraining:
    """Choose a job's images, and set up its training."""
    options = job.options
    settings = user_settings_of(job.settings)
    split = training_split(job, sources)
    if split.pool.fingerprint() != job.identity["data"]["images"]:
        raise FewsightError(
            f"{options.data} has changed since this cell was planned. Repeat the study's command."
        )
    pool = usable_pool(split, settings, job.holds_out)
    rows = sampled_rows(pool, options, settings, job.data_seed)
    if options.selection == "balanced" and len(rows) < len(pool):
        features = shared_features(pool, options.curate_by, options, sources, device)
        curator = Curator.of(
            pool, features, curation_of(options, job.settings, sources), job.data_seed, device
        )
        rows = curator.balanced(len(rows))
    score = None
    if encoder := job.settings.get("probe.diversity"):
        features = shared_features(pool, encoder, options, sources, device)
        measurable = np.intersect1d(rows, nonzero_rows(features))
        score = vendi(features, measurable) if len(measurable) else None
    training = training_on(
        pool.subset(rows), split, options, settings, sources, device, job.data_seed, job.model_seed
    )
    validation = split.validation_images(SPLIT_SEED) if job.holds_out else split.validation
    held_out = ImageTable.of({"validation": validation, "test": split.test})
    return CellTraining(training, split, held_out, score)


def checkpoint_steps(options: CellOptions, recipe: Recipe, images: int) -> dict[str, int]:
    """Return the step of each checkpoint by its name, in order. One at the very end is left out."""
    total = recipe.timeline(images).steps
    steps = {}
    for text in options.checkpoints:
        if text.endswith("%"):
            name = text.replace("%", "percent")
            step = max(1, round(total * _share(text)))
        else:
            budget = Budget.parse(text)
            if budget.is_time:
                raise FewsightError(
                    f"The checkpoint {text} is a time. Write it like 100epochs, 500steps or 25%."
                )
            name = str(budget)
            step = budget.steps(images, recipe.optim.batch_size)
        if step > total:
            raise FewsightError(f"The checkpoint {text} is step {step:,}, and the run has only {total:,}.")
        steps[name] = step
    return {name: steps[name] for name in sorted(steps, key=steps.__getitem__) if steps[name] < total}


def _share(text: str) -> float:
    try:
        return float(text[:-1]) / 100
    except ValueError:
        raise FewsightError(f"The checkpoint {text} is not a share. Write it like 25%.") from None


def branch_point(branch: Branch) -> str:
    """Return the name of the point at the end of a branch."""
    return f"branch-{branch.budget}"


def train_cell(cell: CellFolder, job: Job, sources: StudyData, device: torch.device) -> None:
    """Train and store whichever of a job's encoders are missing, and then delete its checkpoints."""
    if not all(_is_stored(cell, point) for point in job.points):
        _train(cell, job, sources, device)
    for checkpoint in (cell.path / "training").rglob(CHECKPOINT):
        checkpoint.unlink()


def _is_stored(cell: CellFolder, point: str) -> bool:
    return (cell.point(point) / FACTS).exists()


def _train(cell: CellFolder, job: Job, sources: StudyData, device: torch.device) -> None:
    # The data are loaded first, so that their notices, which planning gave, are not kept as the cell's own.
    training_split(job, sources)
    with collect_notices() as notices:
        prepared = training_for(job, sources, device)
    announce_training(cell.path)
    training = prepared.training
    folder = cell.path / "training"
    store = partial(_store_encoder, prepared, notices)
    branches = branches_of(training.recipe, len(training.images), job.options.branches)
    branches = [branch for branch in branches if not _is_stored(cell, branch_point(branch))]
    steps = checkpoint_steps(job.options, training.recipe, len(training.images))

    if not all(_is_stored(cell, point) for point in (*steps, END)):
        if _is_stored(cell, END):
            # An encoder from along the way was lost, and resuming at the end would not pass it again.
            (folder / CHECKPOINT).unlink(missing_ok=True)
        milestones = [Milestone(step, partial(store, cell.point(name))) for name, step in steps.items()]
        finished = training.run(folder, milestones=milestones, branches=branches)
        store(cell.point(END), finished.trainer, finished.state)
    for branch in branches:
        finished = training.branch(branch, folder).run(branch.folder(folder))
        store(cell.point(branch_point(branch)), finished.trainer, finished.state)


def _store_encoder(
    prepared: CellTraining, notices: list[str], folder: Path, trainer: Trainer, state: TrainingState
) -> None:
    """Store the encoder as it is now, in an output folder that ``--encoder`` and ``--init`` take."""
    training = prepared.training
    method = trainer.method
    images = len(training.images)
    batch_size = training.recipe.optim.batch_size
    encoder = training.trained_encoder(copy.deepcopy(method.encoder()))
    encoder = replace(encoder, image_table=ImageTable.joined(encoder.image_table, prepared.held_out))
    epochs = state.done / (images // batch_size)
    exposures = state.done * batch_size
    warnings = [*notices, *state.collapses]
    if state.skipped:
        warnings.append(f"{len(state.skipped)} steps were not finite.")
    facts = Exposure.of(len(training.images.distinct_rows()), exposures, prepared.vendi).model_dump() | {
        "step": state.done,
        "epoch": epochs,
        "parameters": encoder.parameter_count,
        "flops": 2 * method.macs() * exposures,
        "proxy_cost": proxy_cost(training.recipe, method, images, epochs).cost,
        "seconds": state.seconds,
        "warnings": warnings,
    }
    with claim(folder, "encoder", {}):
        encoder.save(folder)
        record_training_files(folder, encoder, training.images)
        if (head := method.classifier()) is not None and not training.recipe.backbone.readout:
            _write_layer(folder, head, prepared.split.target)
        write_json(folder / FACTS, facts)


def _write_layer(folder: Path, layer: torch.nn.Linear, target: Target) -> None:
    """Store the layer that was trained on the labels, as a head of their target."""
    head = head_of_layer(layer.weight.detach().cpu().numpy(), layer.bias.detach().cpu().numpy(), target)
    tensors = {name: torch.tensor(array) for name, array in head.arrays().items()}
    described = (
        {"classes": list(target.names)} if target.kind == Classes.kind else {"target": target.to_json()}
    )
    write_tensors(folder / TRAINED_LAYER_FILE, tensors, described)
