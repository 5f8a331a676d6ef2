"""What ``run`` and ``pretrain`` share: split, score the start, train, score again, and report."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.budget import command_clock
from fewsight.core.command_line import command_line
from fewsight.core.config import Overrides, build_config
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices, notify, say
from fewsight.core.run_folder import MANIFEST, check_available, claim
from fewsight.core.training_result import RESULT, TrainingResult
from fewsight.data.bands import parse_bands
from fewsight.data.image_set import ImageSet
from fewsight.data.loading import Data, load_images
from fewsight.encoders.cache import features
from fewsight.encoders.network import NetworkEncoder
from fewsight.encoders.pixels import PixelEncoder
from fewsight.methods.registry import parse_method
from fewsight.methods.supervised import Supervised
from fewsight.probes.classifier import Classifier
from fewsight.probes.splits import label_subset
from fewsight.reporting import training_report
from fewsight.reporting.verdict import label_free_verdict, training_verdict
from fewsight.train.step import Trainer
from fewsight.workflows.exhibits import ExhibitCollector
from fewsight.workflows.readouts import obstacle
from fewsight.workflows.recipe import Request, recipe_type
from fewsight.workflows.resolving import probe_settings
from fewsight.workflows.scoring import Scorer, Trial, checked_protocols
from fewsight.workflows.splitting import Split, split_data
from fewsight.workflows.training import RECIPE, Training, describe

_SECONDS_TO_DRAW = 3.0
_OVERRUN_TO_MENTION = 1.15


@dataclass(frozen=True)
class TrainingJob:
    """The arguments of the command, as given."""

    command: str
    data: Data
    out: str | Path
    labelled: Data | None = None
    test: Data | None = None
    method: str | None = None
    recipe: str | Path | None = None
    budget: str | None = None
    batch_size: int | None = None
    init: str | Path | None = None
    protocol: str | Sequence[str] | None = None
    bands: str | Sequence[int] | None = None
    seed: int = 0
    device: str = "auto"
    settings: Overrides = None

    def execute(self) -> TrainingResult:
        with command_clock() as elapsed, collect_notices() as notices:
            request = Request.read(self.method, self.recipe, self.budget, self.batch_size, self.settings)
            protocols = checked_protocols(self.protocol)
            protocols = list(dict.fromkeys([parse_method(request.method)[0].judged_by, *protocols]))
            parse_bands(self.bands)
            check_available(self.out, self.command)
            training, split, fingerprints = self._load(request)
            # Resolving refuses what cannot work, before the folder is made.
            limit = training.recipe().probe.bank_limit
            identity = {**request.identity(), **fingerprints, "seed": self.seed, "protocols": protocols}
            with claim(self.out, self.command, identity) as folder:
                if (folder.path / RESULT).exists():
                    say(f"The run in {folder.path} has already finished.")
                else:
                    split = split.with_bank_limit(limit, self.seed)
                    result = self._train_and_score(training, split, protocols, folder.path, elapsed)
                    result.model_copy(update={"notices": notices}).save(folder.path)
                training_report.draw(folder.path)
                return TrainingResult.load(folder.path)

    def _load(self, request: Request) -> tuple[Training, Split[ImageSet], dict[str, str | None]]:
        device, fraction = resolve_device(self.device), probe_settings(request).test_fraction
        if self.init is not None and not (Path(self.init).expanduser() / MANIFEST).exists():
            raise FewsightError(
                f"--init takes an output folder of run or pretrain, and {self.init} is not one."
            )
        init = None if self.init is None else NetworkEncoder.load(self.init, device)
        data = load_images(self.data)
        labelled, test = (
            None if given is None else load_images(given) for given in (self.labelled, self.test)
        )
        split = split_data(data, labelled, test, fraction, self.seed)
        if parse_method(request.method)[0].needs_labels:
            split = _labelled_only(split, request, self.seed)
        training = Training.of(request, split.pool, split.classes, self.seed, device, init)
        for images in (split.bank, split.test):
            images.with_bands(training.images.bands)
        given = {"data": data, "labelled": labelled, "test": test, "init": init}
        return (
            training,
            split,
            {name: None if part is None else part.fingerprint() for name, part in given.items()},
        )

    def _train_and_score(
        self,
        training: Training,
        split: Split[ImageSet],
        protocols: list[str],
        folder: Path,
        elapsed: Callable[[], float],
    ) -> TrainingResult:
        recipe, budget, is_scored = training.recipe(), training.request.budget, bool(len(split.test))
        scorer, protocols = Scorer(split, recipe.probe, self.seed, training.device), protocols * is_scored
        gallery, bands = split.bank if is_scored else training.images, parse_bands(self.bands)
        collector = ExhibitCollector(gallery, split.test, split.classes, training.scaling, bands, self.seed)

        def assess(encoder: NetworkEncoder) -> list[Trial]:
            collector.add_encoder(encoder)
            return scorer.score(encoder, protocols)

        # The baselines go first: their time tells how much to keep back for the trained encoder.
        pixels = PixelEncoder(training.scaling)
        baselines = scorer.score(
            pixels, [name for name in protocols if not obstacle(pixels, name, recipe.probe.crops)]
        )
        start, began = (
            training.encoder("start", training.starting_backbone(recipe), is_trained=False),
            time.monotonic(),
        )
        baselines = assess(start) + baselines
        kept_back = (time.monotonic() - began) * (1.3 if self.command == "run" else 1) + _SECONDS_TO_DRAW

        trainer, recipe, state = training.run(folder, lambda: budget.amount - elapsed() - kept_back)
        trained = training.encoder("trained", trainer.method.encoder(), is_trained=True)
        trials = assess(trained)
        trained.save(folder)
        collector.add_saliency(trained)
        collector.add_task(trainer)
        differences = scorer.differences(trials, baselines)
        if is_scored:
            trials = self._classifier_trials(trainer, trained, scorer, folder) + trials
            collector.add_confusion(scorer.truth, trials[0].predicted[0])
            scorer.write_predictions(folder / "predictions.csv", trials + baselines)
        collector.exhibits.save(folder)
        if budget.is_time and elapsed() + _SECONDS_TO_DRAW > _OVERRUN_TO_MENTION * budget.amount:
            notify(
                f"The budget of {budget} was overrun: "
                f"starting, reading and scoring alone took {elapsed() - state.seconds:.0f} s."
            )

        rows, ranks, backbone = (
            [scorer.row(trial) for trial in trials + baselines],
            collector.effective_ranks,
            trained.backbone,
        )
        command, exact_command = self._commands(folder)
        return TrainingResult(
            summary=training_verdict(rows, differences, protocols[0])
            if rows
            else label_free_verdict(ranks, backbone.width),
            results=rows,
            differences=differences,
            skipped=split.skipped,
            out=str(folder),
            method=recipe.method,
            chosen=describe(recipe, len(training.images), training.device),
            parameters=trained.parameter_count,
            steps=state.steps,
            images=len(training.images),
            seconds=state.seconds,
            classes=split.classes,
            effective_rank=ranks,
            width=backbone.width,
            saliency="attention"
            if (backbone.config.kind, backbone.config.pool) == ("vit", "cls")
            else "activation",
            confusion_of=f"{trials[0].encoder}, {trials[0].protocol}" if trials else "",
            command=command,
            exact_command=exact_command,
        )

    def _classifier_trials(
        self, trainer: Trainer, trained: NetworkEncoder, scorer: Scorer, folder: Path
    ) -> list[Trial]:
        """The classifier that ``run`` stores, and the head of a supervised method."""
        split, predicted = scorer.split, {}
        test = features(trained, split.test)
        if self.command == "run":
            bank = features(trained, split.bank)
            classifier = Classifier.fit(bank, scorer.labels, split.classes, scorer.units, self.seed)
            classifier.save(folder)
            predicted["chosen", "classifier"] = classifier.probabilities(test)
        if isinstance(trainer.method, Supervised):
            predicted["trained", "head"] = trainer.method.logits(test)
        return [Trial(*key, np.argmax(scores, axis=1)[None]) for key, scores in predicted.items()]

    def _commands(self, folder: Path) -> tuple[str, str]:
        bands = parse_bands(self.bands)
        shared: dict[str, Any] = {
            "labelled": self.labelled,
            "test": self.test,
            "init": self.init,
            "protocol": self.protocol and checked_protocols(self.protocol),
            "bands": bands and ",".join(map(str, bands)),
            "seed": self.seed,
            "device": None if self.device == "auto" else self.device,
        }
        asked = {
            "method": self.method,
            "recipe": self.recipe,
            "budget": self.budget,
            "batch_size": self.batch_size,
        }
        again = {"out": f"{folder.resolve()}-again" if folder.name in ("", "..") else f"{folder}-again"}
        return (
            command_line(self.command, self.data, again | asked | shared, self.settings),
            command_line(self.command, self.data, again | {"recipe": folder / RECIPE} | shared),
        )


def _labelled_only(split: Split[ImageSet], request: Request, seed: int) -> Split[ImageSet]:
    """For supervised training: both the pool and the probes' bank are the labels that it may use."""
    if len(split.classes) < 2:
        raise FewsightError(
            f"{request.method} needs labelled images of two or more classes. Use class folders, a label "
            "table or --labelled, or choose a method that needs none, such as dino."
        )
    own = {key: value for key, value in request.settings.items() if key.startswith("supervised.")}
    fraction = build_config(
        recipe_type(request.method), {"method": request.method}, own
    ).method_config.label_fraction
    bank = split.bank.subset(label_subset(split.bank.codes(split.classes), fraction, seed))
    if len(bank) < len(split.pool):
        notify(f"Training and the probes use {len(bank)} labelled images of {len(split.pool)}.")
    validation = split.validation if fraction == 1 else split.validation.subset([])
    return replace(split, pool=bank, bank=bank, validation=validation)
