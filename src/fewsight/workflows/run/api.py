"""``run``: the main job."""

import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.budget import command_clock
from fewsight.core.command_line import command_line
from fewsight.core.config import Overrides, parse_overrides
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError
from fewsight.core.memory import keep_freed_memory
from fewsight.core.messages import collect_notices, counted, examples, notify, say
from fewsight.core.numbers import parse_count
from fewsight.core.run_folder import check_available, claim, format_of
from fewsight.data import splits_0_1
from fewsight.data.bands import check_bands, parse_bands
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import Data, GroupColumns, concatenate, load_images_together
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.splits import group_keys, hold_out
from fewsight.evaluation.leaks import apart_from
from fewsight.evaluation.splitting import Split, split_data
from fewsight.methods.registry import parse_method
from fewsight.training.cost_model import measured_flops
from fewsight.training.defaults import NOMINAL_SECONDS, bank_limit, nominal_flops
from fewsight.training.resolving import probe_settings
from fewsight.workflows.compare.encoders import encoder_specs
from fewsight.workflows.pretrain.api import another_folder, notify_of_overrun
from fewsight.workflows.run import policy, report
from fewsight.workflows.run.deduplication import thinned
from fewsight.workflows.run.finalise import Closing, drop_checkpoints
from fewsight.workflows.run.plan import OLD_SPLIT, Journal, has_old_split, recorded_entries
from fewsight.workflows.run.pretrained import Shelf
from fewsight.workflows.run.result import RunResult
from fewsight.workflows.run.search import Search
from fewsight.workflows.run.trainings import Stable, names_a_method, read_wishes
from fewsight.workflows.run.validator import Validator

_FEWEST_TO_VALIDATE_ON = 100
# A count is planned as the time that the smallest released model would take to train for it.
_USUAL_BATCH, _NOMINAL_IMAGES_A_SECOND, _SHORTEST_NOMINAL_SECONDS = 64, 100, 120


def run(
    data: Data,
    out: str | Path,
    *,
    labelled: Data | None = None,
    test: Data | None = None,
    budget: str | None = None,
    from_scratch: bool = False,
    max_params: float | str | None = None,
    encoder: str | Path | Sequence[str | Path] | None = None,
    recipe: str | Path | None = None,
    replay: str | Path | None = None,
    group: GroupColumns = None,
    bands: str | Sequence[int] | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> RunResult:
    """Images in; the best encoder found, a classifier (given labels) and ``report.html`` in ``out``.

    Calling again with the same arguments carries on from where it stopped.

    Args:
        labelled: Labelled images, beside an unlabelled ``data``.
        test: Labelled images to score on, once, after every choice. Without it, some are held out.
        budget: A time for the whole call (ten minutes by default), or a count such as ``200epochs``.
        from_scratch: Use no outside weights, neither to start from nor as a teacher.
        max_params: The largest encoder to choose, such as ``1M``. A teacher may be larger.
        encoder: The released models to consider, in place of the usual four.
        recipe: Train by this recipe, from scratch.
        group: Columns that identify a subject, besides those whose titles say so.
        replay: An earlier output folder, whose speeds, times and step counts are used in place of new ones.
    """
    return _Run(**locals()).execute()


@dataclass(frozen=True)
class _Run:
    data: Data
    out: str | Path
    labelled: Data | None
    test: Data | None
    budget: str | None
    from_scratch: bool
    max_params: float | str | None
    encoder: str | Path | Sequence[str | Path] | None
    recipe: str | Path | None
    replay: str | Path | None
    group: GroupColumns
    bands: str | Sequence[int] | None
    seed: int
    device: str
    settings: Overrides

    def execute(self) -> RunResult:
        is_replay_of_old = self.replay is not None and has_old_split(self.replay)
        with splits_0_1.applied(format_of(self.out) == 1 or is_replay_of_old):
            return self._execute()

    def _execute(self) -> RunResult:
        with command_clock() as elapsed, collect_notices() as notices:
            wishes = read_wishes(self.recipe, self.budget, parse_overrides(self.settings))
            limit = math.inf if self.max_params is None else parse_count("max-params", self.max_params)
            names = self._released(wishes.method)
            bands, device = parse_bands(self.bands), resolve_device(self.device)
            check_available(self.out, "run")
            given = {name: getattr(self, name) for name in ("data", "labelled", "test")}
            # A folder of 0.1.0 resumes as it began, with or without labels.
            loaded = load_images_together(
                *given.values(), group=self.group, must_use_labels=not splits_0_1.in_force()
            )
            sets = {name: images for name, images in zip(given, loaded, strict=True) if images is not None}
            probes = probe_settings(wishes)
            split, sets = self._split(sets, probes.test_fraction)
            _refuse_unusable_labels(split, has_labelled=self.labelled is not None)
            judge, pool = _judge_and_pool(split, self.seed)
            shelf = Shelf(PixelScaling.fit(pool), bands, device)
            # Release 0.1.0 found fewer copies, so its runs may have trained on those that would go now.
            pool, near_duplicates, left_out = (pool, 0, 0) if splits_0_1.in_force() else thinned(pool)
            stable = Stable(
                wishes, pool, judge.labelled, split.classes, bool(len(judge.validation)),
                shelf.scaling, limit, self.seed, device, shelf.load,
            )  # fmt: skip
            # What cannot work is refused before the folder is made.
            for images in (split.train, split.test):
                images.with_bands(pool.bands)
            check_bands(bands, pool.bands)
            stable.training(policy.Challenger("self-supervised"), wishes.budget)
            for name in names if self.encoder else ():
                shelf.open(name)
            identity = wishes.identity() | {"seed": self.seed, "released": names, "bands": bands}
            identity["max_params"] = str(limit)
            replayed = {} if self.replay is None else recorded_entries(self.replay, identity)
            identity |= {name: images.fingerprint() for name, images in sets.items()}
            identity["replay"] = replayed and hashlib.sha256(json.dumps(replayed).encode()).hexdigest()[:16]
            with claim(self.out, "run", identity) as folder:
                if folder.is_finished():
                    say(f"The run in {folder.path} has already finished.")
                else:
                    keep_freed_memory()
                    journal = Journal(folder.path, elapsed, replayed)
                    if splits_0_1.in_force():
                        journal.recall(OLD_SPLIT, lambda: True)
                    # A plan that was begun counted on the test images that have since been withdrawn.
                    resources = _situation(stable, judge, len(split.test) + split.withdrawn, journal)
                    resources = replace(resources, has_recipe=self._has_recipe)
                    offers = shelf.offers(names, journal)
                    search = Search(resources, wishes.budget, offers, judge, stable, journal, folder.path)
                    if "probe.bank_limit" not in wishes.settings:
                        probes = probes.model_copy(update={"bank_limit": bank_limit(wishes.budget)})
                    result = Closing(search, search.fly(), split, probes, bands).result(
                        near_duplicates=near_duplicates, thinned=left_out, **self._commands(folder.path)
                    )
                    notify_of_overrun(wishes.budget, journal.spent(), result.seconds)
                    result.model_copy(update={"notices": notices}).save(folder.path)
                drop_checkpoints(folder.path)
                report.draw(folder.path)
                return RunResult.load(folder.path)

    def _split(
        self, sets: dict[str, ImageDataset], fraction: float
    ) -> tuple[Split[ImageDataset], dict[str, ImageDataset]]:
        """Return the split, and the sets as the folder is to know them."""
        as_read_today = list(sets.values())
        if splits_0_1.in_force():
            old = self.out if self.replay is None or format_of(self.out) == 1 else self.replay
            sets = {role: splits_0_1.as_first_read(images, old, role) for role, images in sets.items()}
        data, labelled, test = sets["data"], sets.get("labelled"), sets.get("test")
        return split_data(data, labelled, test, fraction, self.seed, as_read_today=as_read_today), sets

    @property
    def _has_recipe(self) -> bool:
        return names_a_method(self.recipe, parse_overrides(self.settings))

    def _released(self, method: str) -> list[str]:
        """The names of the released models to consider."""
        is_fixed = self._has_recipe
        if is_fixed and (parse_method(method)[0].needs_labels or method == "distil"):
            raise FewsightError(
                f"run decides for itself when to use {method}. To insist, use fewsight pretrain."
            )
        if self.encoder and (self.from_scratch or is_fixed):
            raise FewsightError(
                "--encoder names outside weights, which a run from scratch cannot use. Drop one."
            )
        if is_fixed and not self.from_scratch:
            notify(
                "A recipe or method was given, so the run is from scratch.",
                kind="a recipe was given, so the run is from scratch",
            )
        return [] if self.from_scratch or is_fixed else encoder_specs(self.encoder) or list(policy.RELEASED)

    def _commands(self, folder: Path) -> dict[str, str]:
        options: dict[str, Any] = {"out": another_folder(folder)}
        for name in ("labelled", "test", "budget", "from_scratch", "max_params", "recipe", "seed"):
            options[name] = getattr(self, name)
        bands = parse_bands(self.bands)
        options |= {"encoder": encoder_specs(self.encoder), "bands": bands and ",".join(map(str, bands))}
        options["group"] = self.group if isinstance(self.group, str | None) else list(self.group)
        options["device"] = None if self.device == "auto" else self.device
        return {
            "command": command_line("run", self.data, options, self.settings),
            "exact_command": command_line("run", self.data, options | {"replay": folder}, self.settings),
        }


def _refuse_unusable_labels(split: Split[ImageDataset], has_labelled: bool) -> None:
    """Stop a run that was given classes and would end without a classifier."""
    given = sorted({name for images in split.given for name in images.classes})
    if split.classes or splits_0_1.in_force() or (len(given) < 2 and not has_labelled):
        return
    raise FewsightError(
        f"No classifier can be fitted: the data have {counted(len(given), 'class', 'classes')} "
        f"({examples(given)}), but fewer than two have labelled training images. Put labelled images of "
        "two or more classes in the training split, or give them with --labelled. To train an encoder "
        "alone, use fewsight pretrain."
    )


def _judge_and_pool(split: Split[ImageDataset], seed: int) -> tuple[Validator, ImageDataset]:
    """Labels are set aside for validation only if there are enough; the pool then loses those images."""
    bank, validation, pool = split.train, split.validation, split.pool
    if 0 < len(validation) < _FEWEST_TO_VALIDATE_ON:
        bank, validation = concatenate([bank, validation]), validation.subset([])
    if not len(validation) and (size := policy.validation_size(len(bank))):
        held = hold_out(bank.codes(split.classes), group_keys(bank), size / len(bank), seed)
        bank, validation = bank.subset(np.flatnonzero(~held)), bank.subset(np.flatnonzero(held))
        (pool,) = apart_from([pool], validation)
    return Validator(bank, validation, split.classes, seed), _with_labels_of(bank, pool)


def _with_labels_of(bank: ImageDataset, pool: ImageDataset) -> ImageDataset:
    """The pool, joined by any labelled images that it lacks, and carrying no labels but the bank's."""
    known = dict(zip(bank.content_hashes.tolist(), bank.labels, strict=True))
    pool = replace(pool, labels=[known.get(digest) for digest in pool.content_hashes.tolist()])
    lacking = bank.subset(np.flatnonzero(~np.isin(bank.content_hashes, pool.content_hashes)))
    return concatenate([pool, lacking.with_bands(pool.bands)]) if len(lacking) else pool


def _situation(stable: Stable, judge: Validator, test: int, journal: Journal) -> policy.Resources:
    budget, device, exposures = stable.wishes.budget, stable.device, None
    if budget.is_time:
        seconds, (quick, exact) = budget.amount, journal.recall("flops", lambda: measured_flops(device))
    else:
        exposures = budget.steps(len(stable.pool), _USUAL_BATCH) * _USUAL_BATCH
        seconds = max(_SHORTEST_NOMINAL_SECONDS, exposures / _NOMINAL_IMAGES_A_SECOND)
        quick = exact = nominal_flops(device, budget) / NOMINAL_SECONDS
    counts = (len(stable.pool), len(judge.labelled), len(judge.validation), test, len(judge.classes))
    return policy.Resources(
        seconds, *counts, stable.pool.bands, quick, exact, stable.max_parameters, exposures
    )
