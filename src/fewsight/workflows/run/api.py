"""``run``: search for the best encoder, give it a head, and score the two once on the test set."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fewsight.core.budget import command_clock, notify_of_overrun
from fewsight.core.command_line import another_folder, command_line
from fewsight.core.config import Overrides
from fewsight.core.messages import collect_notices, say
from fewsight.core.run_folder import check_available, claim
from fewsight.data import splits_0_1
from fewsight.data.bands import parse_bands
from fewsight.data.loading import Data, GroupColumns
from fewsight.encoders.loading import check_apart
from fewsight.encoders.training_files import record_training_files
from fewsight.targets.min_recall import MinRecall, parse_min_recall
from fewsight.workflows.compare.encoders import encoder_specs
from fewsight.workflows.run import report
from fewsight.workflows.run.candidates.base import FitContext
from fewsight.workflows.run.candidates.registry import check_candidates
from fewsight.workflows.run.explain import explained_result
from fewsight.workflows.run.finalise import drop_checkpoints, fit_winner
from fewsight.workflows.run.inputs import RunSettings, read_split
from fewsight.workflows.run.plan import Plan, StoredPlan, folder_with_split_0_1
from fewsight.workflows.run.result import RunResult
from fewsight.workflows.run.scoring import score_winner
from fewsight.workflows.run.search import run_search
from fewsight.workflows.run.training_data import training_data


def run(
    data: Data,
    out: str | Path,
    *,
    labelled: Data | None = None,
    test: Data | None = None,
    budget: str | None = None,
    from_scratch: bool = False,
    max_params: float | str | None = None,
    min_recall: MinRecall = None,
    encoder: str | Path | Sequence[str | Path] | None = None,
    recipe: str | Path | None = None,
    replay: str | Path | None = None,
    group: GroupColumns = None,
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
        budget: A time for the whole call (ten minutes by default), or a count such as ``200epochs``.
        from_scratch: Use no pretrained weights, neither to start from nor as a teacher.
        max_params: The largest encoder to choose, such as ``1M``. A teacher may be larger.
        min_recall: The share of a class that must be found, as ``{"cracked": 0.9}`` or ``"cracked=0.9"``.
        encoder: The pretrained models or output folders to consider, in place of the usual four models.
        recipe: Train by this recipe, from scratch.
        replay: An earlier output folder, whose speeds, times and step counts are used in place of new ones.
        group: Columns that identify a subject, besides those whose titles say so.
        bands: Which bands are red, green and blue.
        fit: How an image meets the network: ``stretch``, the default, or ``crop``.
        encoding: The text encoding of a table or of an archive's names, where the guess is wrong.
        precision: The arithmetic that the model is fitted, tested and used in, as in :func:`embed`.
    """
    options = {
        "labelled": labelled,
        "test": test,
        "budget": budget,
        "from_scratch": from_scratch,
        "max_params": max_params,
        "min_recall": min_recall,
        "recipe": recipe,
        "seed": seed,
        "encoder": encoder,
        "bands": bands,
        "fit": fit,
        "group": group,
        "encoding": encoding,
        "precision": None if precision == "auto" else precision,
        "device": device,
    }
    # A folder of release 0.1.0 that is resumed or replayed keeps the split that it has trained on.
    folder_0_1 = folder_with_split_0_1(out, replay)
    with command_clock() as elapsed, collect_notices() as notices, splits_0_1.applied(folder_0_1 is not None):
        # Whatever cannot work is refused before the folder is made.
        asked = RunSettings.read(
            budget=budget,
            from_scratch=from_scratch,
            max_params=max_params,
            encoder=encoder,
            recipe=recipe,
            bands=bands,
            fit=fit,
            precision=precision,
            seed=seed,
            device=device,
            overrides=settings,
            min_recall=min_recall,
        )
        check_apart(asked.named_models, out)
        check_available(out, "run")
        given = {"data": data, "labelled": labelled, "test": test}
        split, fingerprints = read_split(given, asked, group, encoding, folder_0_1)
        context = FitContext.of(training_data(split, asked), asked)
        check_candidates(context)
        identity = asked.identity()
        replayed = None if replay is None else StoredPlan.to_replay(replay, identity)
        identity |= fingerprints | {"replay": replayed and replayed.digest}

        with claim(out, "run", identity) as folder:
            if folder.is_finished():
                say(f"The run in {folder.path} has already finished.")
            else:
                plan = Plan(folder.path, elapsed, replayed)
                search = run_search(context, plan)  # It is never given the test set.
                model = fit_winner(search)
                model.save(folder.path, tested_on=split.test)  # Only their hashes are stored.
                if model.predictor is None:
                    record_training_files(folder.path, model.fitted.encoder, split.pool)
                scores = score_winner(model, search, split, folder.path)
                commands = _commands(data, options, settings, folder.path)
                result = explained_result(search, model, scores, split.skipped, *commands)
                notify_of_overrun(asked.budget, plan.spent(), result.seconds)
                result.model_copy(update={"notices": notices}).save(folder.path)
            drop_checkpoints(folder.path)
            report.draw(folder.path)
            return RunResult.load(folder.path)


def _commands(data: Data, options: dict[str, Any], settings: Overrides, folder: Path) -> tuple[str, str]:
    """Return the shell command that repeats a run in another folder, and the one that replays its plan."""
    bands = parse_bands(options["bands"])
    group = options["group"]
    flags = {
        "out": another_folder(folder),
        **options,
        "encoder": encoder_specs(options["encoder"]),
        "min_recall": [
            f"{name}={recall}" for name, recall in parse_min_recall(options["min_recall"]).items()
        ],
        "bands": bands and ",".join(map(str, bands)),
        "group": group if isinstance(group, str | None) else list(group),
        "device": None if options["device"] == "auto" else options["device"],
    }
    return (
        command_line("run", data, flags, settings),
        command_line("run", data, flags | {"replay": folder}, settings),
    )
