"""``run``: search for the best encoder, give it a head, and score the two once on the test set."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fewsight.core.budget import command_clock, notify_of_overrun
from fewsight.core.command_line import another_folder, command_line, next_folder
from fewsight.core.config import Overrides
from fewsight.core.messages import collect_notices, say
from fewsight.core.run_folder import check_available
from fewsight.data import splits_0_1
from fewsight.data.bands import parse_bands
from fewsight.data.batches import batch_fingerprint
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.inventory import claim_for_data
from fewsight.data.loading import Data
from fewsight.data.structure import GroupColumns, Order, Titles, Values
from fewsight.encoders.loading import check_apart
from fewsight.encoders.training_files import record_training_files
from fewsight.evaluation.splitting import Split
from fewsight.targets.min_recall import MinRecall, parse_min_recall
from fewsight.workflows.compare.encoders import encoder_specs
from fewsight.workflows.run import report
from fewsight.workflows.run.candidates.base import FitContext
from fewsight.workflows.run.candidates.registry import check_candidates
from fewsight.workflows.run.explain import explained_result
from fewsight.workflows.run.finalise import drop_checkpoints, fit_winner
from fewsight.workflows.run.findings import ScoredImages
from fewsight.workflows.run.inputs import RunOptions, RunSettings, read_split
from fewsight.workflows.run.patches.api import PatchRun
from fewsight.workflows.run.plan import Plan, StoredPlan, folder_with_split_0_1
from fewsight.workflows.run.result import RunResult, SearchSize
from fewsight.workflows.run.scoring import FinalScores, score_winner
from fewsight.workflows.run.search import run_search
from fewsight.workflows.run.stored_features import save_features
from fewsight.workflows.run.training_data import training_data
from fewsight.workflows.run.update.options import with_inherited
from fewsight.workflows.run.update.parent import Parent, size_of
from fewsight.workflows.run.update.verdict import update_of


def run(
    data: Data,
    out: str | Path,
    *,
    labelled: Data | None = None,
    test: Data | None = None,
    update: str | Path | None = None,
    budget: str | None = None,
    from_scratch: bool = False,
    max_params: float | str | None = None,
    min_recall: MinRecall = None,
    encoder: str | Path | Sequence[str | Path] | None = None,
    recipe: str | Path | None = None,
    replay: str | Path | None = None,
    task: str | None = None,
    column: Titles = None,
    order: Order = None,
    masks: str | Path | None = None,
    void: Values = None,
    normal: Values = None,
    false_alarms: float | str | None = None,
    group: GroupColumns = None,
    group_pattern: str | None = None,
    batch: str | None = None,
    channel_pattern: str | None = None,
    z: str | None = None,
    bands: str | Sequence[int] | None = None,
    fit: str | None = None,
    encoding: str | None = None,
    precision: str = "auto",
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> RunResult:
    """Find the best encoder for ``data``, and write it to ``out`` with a classifier and ``report.html``.

    Without labels there is no classifier. Calling again with the same arguments resumes a stopped run.

    Args:
        labelled: Labelled images, beside an unlabelled ``data``.
        test: Labelled images to score on, once, after every choice. Without it, some are held out,
            or a few labels are all cross-validated.
        update: An earlier output folder, to make the next model from. ``data`` then holds the old images and
            the new. Its options are kept wherever these are at their defaults.
        budget: A time for the whole call (ten minutes by default), or a count such as ``200epochs``.
        from_scratch: Use no pretrained weights, neither to start from nor as a teacher.
        max_params: The largest encoder to choose, such as ``1M``. A teacher may be larger.
        min_recall: The share of a class that must be found, as ``{"cracked": 0.9}`` or ``"cracked=0.9"``.
        encoder: The pretrained models or output folders to consider, in place of the usual four models.
        recipe: Train by this recipe, from scratch.
        replay: An earlier output folder, whose speeds, times and step counts are used in place of new ones.
        task: ``classification``, ``ordinal``, ``regression``, ``multilabel``, ``segmentation`` or
            ``anomaly``. By default it is inferred.
        column: The table's column that holds the labels, or its 0/1 columns.
        order: The grades from the lowest to the highest, which implies ``ordinal``.
        masks: The folder of the masks, where the layout does not show it. It implies ``segmentation``.
        void: The values, colours or names that mark pixels of the masks as not painted.
        normal: For ``anomaly``: the good class, where it is not called good, normal or ok.
        false_alarms: For ``anomaly``: the share of good images that may be flagged; 0.05 by default.
        group: Columns that identify a subject, besides those whose titles say so.
        group_pattern: A regular expression for the part of a file's name that identifies its subject.
        batch: The column that names the plate, day or site, where its title does not show it; or ``none``.
        channel_pattern: A regular expression for the part of a file's name that is its channel; or ``none``.
        z: How a z-stack becomes an image: ``max``, the default, ``mean`` or ``middle``.
        bands: Which bands are red, green and blue.
        fit: How an image meets the network: ``stretch``, ``pad``, ``windows`` or ``crop``. By default
            it is stretched, and larger sizes are tried too.
        encoding: The text encoding of a table or of an archive's names, where the guess is wrong.
        precision: The arithmetic that the model is fitted, tested and used in, as in :func:`embed`.
    """
    given = {"data": data, "labelled": labelled, "test": test}
    options = RunOptions(
        budget=budget,
        from_scratch=from_scratch,
        max_params=max_params,
        min_recall=min_recall,
        encoder=encoder,
        recipe=recipe,
        task=task,
        column=column,
        order=order,
        masks=masks,
        void=void,
        normal=normal,
        false_alarms=false_alarms,
        group=group,
        group_pattern=group_pattern,
        batch=batch,
        channel_pattern=channel_pattern,
        z=z,
        bands=bands,
        fit=fit,
        encoding=encoding,
        precision=precision,
        seed=seed,
        device=device,
        settings=settings,
    )
    # A folder of release 0.1.0 that is resumed or replayed keeps the split that it has trained on.
    folder_0_1 = folder_with_split_0_1(out, replay)
    with command_clock() as elapsed, collect_notices() as notices, splits_0_1.applied(folder_0_1 is not None):
        # Whatever cannot work is refused before the folder is made.
        parent = None if update is None else Parent.open(update, out, device)
        asked = RunSettings.read(options if parent is None else with_inherited(options, parent.folder))
        if parent is not None:
            asked = parent.with_its_encoder(asked)
        check_apart(asked.named_models, out)
        check_available(out, "run")
        split, sets = read_split(given, asked, folder_0_1, None if parent is None else parent.sides)
        job: FitContext | PatchRun
        if split.target.reads_patches:
            job = PatchRun.of(split, asked)
        else:
            job = FitContext.of(training_data(split, asked), asked)
            job = job if parent is None else parent.handed_down(job)
            check_candidates(job)
        identity = asked.identity() | ({} if parent is None else {"update": parent.fingerprint})
        replayed = None if replay is None else StoredPlan.to_replay(replay, identity)
        identity |= {role: images.fingerprint() for role, images in sets.items()}
        identity |= batch_fingerprint(list(sets.values()))
        identity["replay"] = replayed and replayed.digest

        training = [split.pool, split.train, split.validation]
        with claim_for_data(out, "run", identity, sets, training, _how_to_update(given, out)) as folder:
            if folder.is_finished():
                say(f"The run in {folder.path} has already finished.")
            else:
                plan = Plan(folder.path, elapsed, replayed)
                commands = _commands(given, options, update, folder.path)
                if isinstance(job, PatchRun):
                    result = _fit_and_score(job, plan, split, sets, parent, commands)
                else:
                    result = _search_and_score(job, plan, split, sets, parent, commands)
                notify_of_overrun(asked.budget, plan.spent(), result.seconds)
                result.model_copy(update={"notices": notices}).save(folder.path)
            drop_checkpoints(folder.path)
            report.draw(folder.path)
            return RunResult.load(folder.path)


def _search_and_score(
    context: FitContext,
    plan: Plan,
    split: Split[ImageDataset],
    sets: Mapping[str, ImageDataset],
    parent: Parent | None,
    commands: tuple[str, str],
) -> RunResult:
    """Find the model, write it into the plan's folder, and return its result."""
    search = run_search(context, plan)  # It is never given the test set.
    model = fit_winner(search)
    model.save(plan.folder, tested_on=split.test)  # Only their hashes are stored.
    scores = score_winner(model, search, split, plan.folder)
    if model.predictor is None:
        record_training_files(plan.folder, model.fitted.encoder, split.pool)
    elif split.target.layer == "pooled":
        pool = [] if model.fitted.unlabelled is None else [model.fitted.unlabelled]
        save_features(plan.folder, search.winner.fitted.encoder, [model.labelled, split.test, *pool])
    update = None
    if parent is not None:
        searched_with = size_of(context.data) if context.given is None else parent.searched_with()
        update = update_of(parent, sets, context.data.target, scores, searched_with)
    return explained_result(search, model, scores, split.skipped, *commands, update)


def _fit_and_score(
    job: PatchRun,
    plan: Plan,
    split: Split[ImageDataset],
    sets: Mapping[str, ImageDataset],
    parent: Parent | None,
    commands: tuple[str, str],
) -> RunResult:
    """Do as :func:`_search_and_score`, for masks or anomalies."""
    found = job.fit(plan)
    update = None
    if parent is not None:
        task, scored = found.task, found.fitted.scored
        images = ScoredImages(task.scored, scored, found.standing, found.scored_on) if scored else None
        size = SearchSize(labels=len(task.train), images=len(task.train))
        update = update_of(parent, sets, task.target, FinalScores(found.rows, [], {}, scored=images), size)
    return found.result(plan.folder, split.skipped, commands, update)


def _how_to_update(given: Mapping[str, Data | None], out: str | Path) -> str:
    flags = {
        "labelled": given["labelled"],
        "test": given["test"],
        "update": out,
        "out": next_folder(Path(out)),
    }
    return f"To make the next model, and keep this one: {command_line('run', given['data'], flags)}"


def _commands(
    given: Mapping[str, Data | None], options: RunOptions, update: str | Path | None, folder: Path
) -> tuple[str, str]:
    """Return the shell command that repeats a run in another folder, and the one that replays its plan."""
    bands = parse_bands(options.bands)
    flags: dict[str, Any] = {
        "out": another_folder(folder),
        "labelled": given["labelled"],
        "test": given["test"],
        "update": update,
        "budget": options.budget,
        "from_scratch": options.from_scratch,
        "max_params": options.max_params,
        "min_recall": [f"{name}={recall}" for name, recall in parse_min_recall(options.min_recall).items()],
        "false_alarms": options.false_alarms,
        "recipe": options.recipe,
        "seed": options.seed,
        "encoder": encoder_specs(options.encoder),
        "bands": bands and ",".join(map(str, bands)),
        "fit": options.fit,
        **options.structure.as_flags(),
        "encoding": options.encoding,
        "precision": None if options.precision == "auto" else options.precision,
        "device": None if options.device == "auto" else options.device,
    }
    return (
        command_line("run", given["data"], flags, options.settings),
        command_line("run", given["data"], flags | {"replay": folder}, options.settings),
    )
