"""``evaluate``: scores of frozen encoders on a split, or of stored models on new images."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from fewsight.core.config import Overrides
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import collect_notices, notify
from fewsight.core.results import ScoredResult, Skipped
from fewsight.data.bands import parse_bands
from fewsight.data.feature_dataset import FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import Data, load_together
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.structure import GroupColumns, Order, Structure, Titles, Values
from fewsight.data.suites import finding
from fewsight.data.suites.published import Suite
from fewsight.encoders.base import DEFAULT_BASELINES, DEFAULT_CHANNEL_FORMS, DEFAULT_MODELS, Encoder
from fewsight.encoders.given import GivenFeatures
from fewsight.encoders.loading import load_each, load_encoder, with_channel_forms
from fewsight.encoders.precision import at_precision, checked_precision
from fewsight.evaluation.confounds import check_confounds
from fewsight.evaluation.group_scores import group_scores
from fewsight.evaluation.new_batches import of_test_batches
from fewsight.evaluation.recall import class_recalls, weak_classes
from fewsight.evaluation.rows import Scored, like_for_like_differences, strongest
from fewsight.evaluation.scorer import Scorer, checked_fractions, checked_protocols, obstacle
from fewsight.evaluation.seen_images import SHARED_NAMES, how_seen, seen_by, seen_not_to_score, was_seen
from fewsight.evaluation.splitting import Split, split_data
from fewsight.evaluation.suites import mean_rows, suite_at, task_groups, task_split
from fewsight.predictor.storage import Opening
from fewsight.training.recipe import UserSettings
from fewsight.training.resolving import probe_settings, untrained_backbone
from fewsight.workflows.evaluate.models import refuse_options, score_stored
from fewsight.workflows.evaluate.verdict import headline_of, suite_verdict, verdict
from fewsight.workflows.patch_models.ranking import rank_encoders, task_of


def evaluate(
    data: Data,
    encoder: str | Path | Sequence[str | Path] | None = None,
    *,
    model: str | Path | Sequence[str | Path] | None = None,
    test: Data | None = None,
    suite: str | None = None,
    download: bool = False,
    protocol: str | Sequence[str] | None = None,
    label_fraction: float | Sequence[float] | None = None,
    recipe: str | Path | None = None,
    task: str | None = None,
    column: Titles = None,
    order: Order = None,
    masks: str | Path | None = None,
    void: Values = None,
    normal: Values = None,
    group: GroupColumns = None,
    group_pattern: str | None = None,
    batch: str | None = None,
    channel_pattern: str | None = None,
    z: str | None = None,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
    fit: str | None = None,
    precision: str | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> ScoredResult:
    """Score one or more encoders on labelled ``data``, beside baselines and with paired differences.

    Args:
        encoder: One or several. By default those of :func:`compare`.
        model: One or several output folders, whose predictors are scored as they are in place of any
            encoder, on the images that none of them learned from. The result is then ``ModelScores``.
        test: The test set. Without it, the data's own test or validation split is, or a held-out fifth.
        suite: ``vtab-1k``, ``recognition-15``, ``remote-sensing`` or ``sgc``, with its sets under ``data``.
            A folder in VTAB's layout needs no name.
        download: Let torchvision fetch those sets of the suite that it can.
        protocol: Any of ``knn``, ``linear``, ``linear-sgd``, ``linear-last4`` and ``attentive``.
        recipe: With ``settings``, gives the probes' settings and the backbone of ``random``.
        encoding: The text encoding of a table or of an archive's names, where the guess is wrong.
        fit: How an image meets a pretrained model: ``stretch`` (the default), ``pad``, ``windows`` or
            ``crop``. An output folder keeps its own.
        precision: The arithmetic, as in :func:`embed`. By default an encoder runs in fp32, and a model in
            that which it was fitted in.
    """
    structure = Structure.of(
        group, group_pattern, batch, channel_pattern, z, task, column, order, masks, void, normal
    )
    if model:
        for_encoders = {
            "--encoder": encoder,
            "--test": test is not None,
            "--suite": suite or download,
            "--protocol": protocol,
            "--label-fraction": label_fraction,
            "--recipe": recipe,
            "--bands": bands,
            "--fit": fit,
            "--set": settings,
        }
        refuse_options(for_encoders)
        return score_stored(
            data, model, structure, encoding, Opening(device, checked_precision(precision or "auto"))
        )
    specs = [encoder] if isinstance(encoder, str | Path) else encoder or []
    root = Path(data).expanduser() if isinstance(data, str | Path) else None
    with collect_notices() as notices:
        found = None if root is None else suite_at(root, suite)
        if ((suite or download) and not found) or (found and test is not None):
            raise FewsightError(
                "A suite takes a folder of data sets as DATA, and has its own test splits. --download "
                "needs --suite."
            )
        if found and structure.given():
            option = next(iter(structure.given())).replace("_", "-")
            raise FewsightError(
                f"A suite has its own images and splits, which --{option} cannot change. Leave it out."
            )
        user_settings = UserSettings.read(recipe=recipe, overrides=settings)
        if found:
            user_settings = user_settings.with_defaults(found.settings)
            protocol = protocol or found.protocol or None
        job = _EvaluateJob(
            specs=list(dict.fromkeys(map(str, specs))),
            protocol=protocol,
            fractions=checked_fractions(label_fraction),
            user_settings=user_settings,
            bands=parse_bands(bands),
            fit=fit,
            precision=checked_precision(precision or "fp32"),
            seed=seed,
            device=device,
        )
        if found and root:
            result = job.on_suite(found, root, download)
        else:
            result = job.on_data(data, test, structure, encoding)
    return result.model_copy(update={"notices": notices})


@dataclass(frozen=True)
class _EvaluateJob:
    specs: list[str]
    protocol: str | Sequence[str] | None
    fractions: list[float]
    user_settings: UserSettings
    bands: tuple[int, ...] | None
    fit: str | None
    precision: str
    seed: int
    device: str

    def on_data(
        self, data: Data, test: Data | None, structure: Structure, encoding: str | None
    ) -> ScoredResult:
        test_fraction = probe_settings(self.user_settings).test_fraction
        # A wrong device is named before the images are read.
        resolve_device(self.device)
        loaded, loaded_test = load_together(
            data, test, structure=structure, encoding=encoding, takes_patch_tasks=True
        )
        checked_protocols(self.protocol, loaded.target)
        if loaded_test is not None and type(loaded_test) is not type(loaded):
            raise FewsightError("DATA and --test must both be images, or both be features.")
        seen = seen_not_to_score(self.specs, loaded, loaded_test)
        split = split_data(loaded, None, loaded_test, test_fraction, self.seed, seen)
        if loaded.target.reads_patches:
            return self._on_patches(split)
        if len(split.test):
            return self._on_split(split)
        if split.withdrawn or was_seen(loaded, seen).any():
            raise self._nothing_unseen(split)
        if not loaded.target.labels_are_names:
            raise FewsightError(f"{loaded.name} has too few labels to score. Label more images or groups.")
        raise FewsightError(
            f"{loaded.name} has too few labels to score: that takes two classes, one of them with two "
            "images or groups. Put images in a folder per class, or give a table with a label column."
        )

    def _on_patches(self, split: Split[Any]) -> ScoredResult:
        if self.fractions != [1.0]:
            raise FewsightError(f"--label-fraction does not apply to {split.target.kind}. Leave it out.")
        if not len(split.train):
            raise FewsightError(
                f"The training masks of {split.pool.name} show fewer than two classes. Paint more."
            )
        task = task_of(split, self.seed)
        ranking = rank_encoders(
            task, self.specs, self.fit, self.bands, self.precision, resolve_device(self.device)
        )
        sentences = [ranking.sentence(each) for each in ranking.scored[: len(ranking.encoders)]]
        return ScoredResult(
            summary=" ".join(sentences),
            results=ranking.rows,
            differences=ranking.differences,
            skipped=split.skipped,
        )

    def on_suite(self, suite: Suite, root: Path, may_download: bool) -> ScoredResult:
        checked_protocols(self.protocol)
        by_task = {}
        skipped = []
        for task in suite.tasks:
            try:
                if may_download and finding.task_folder(task, root) is None:
                    finding.download(task, root)
                split = task_split(task, root)
                split = split.without_seen(seen_by(self.specs, split.given))
                if not len(split.test):
                    raise self._nothing_unseen(split)
            except MachineFault:
                raise
            except FewsightError as error:
                notify(f"Not scored: {error}", kind="a task of the suite was not scored")
                skipped.append(Skipped(path=task.name, reason=str(error)))
                continue
            by_task[task.name] = self._on_split(split)
        if not by_task:
            raise FewsightError(
                f"No task of {suite.name} is under {root}. The notes above say where each is to be had."
            )
        rows = [row for result in by_task.values() for row in result.results]
        differences = [row for result in by_task.values() for row in result.differences]
        skipped += [file for result in by_task.values() for file in result.skipped]
        categories = {task.name: task.category for task in suite.tasks}
        for group in task_groups(suite.name, categories, list(by_task)):
            if group.part != "leave-one-out":
                rows += mean_rows([by_task[task].results for task in group.tasks], group.name)
                differences += mean_rows([by_task[task].differences for task in group.tasks], group.name)
        means = mean_rows([result.results for result in by_task.values()], suite.name)
        return ScoredResult(
            summary=f"Scored {len(by_task)} of the {len(suite.tasks)} tasks of {suite.name}. Means are "
            f"unweighted, over tasks. {suite_verdict(means, self.specs or DEFAULT_MODELS)}",
            results=rows,
            differences=differences,
            skipped=skipped,
        )

    def _nothing_unseen(self, split: Split[Any]) -> FewsightError:
        trained = dict.fromkeys(
            name
            for each in split.given
            for name, levels in how_seen(self.specs, each).items()
            if levels.any()
        )
        advice = f" {SHARED_NAMES}" if any(split.pool.groups) else ""
        return FewsightError(
            f"{' and '.join(trained)} trained on every image of {split.pool.name} that could be scored, or "
            "on its copies or group mates, so any score would be a leak. Give new images with --test."
            + advice
        )

    def _on_split(self, split: Split[Any]) -> ScoredResult:
        config = probe_settings(self.user_settings)
        limited = split.with_bank_limit(config.bank_limit, self.seed)
        scorer = Scorer(limited, config, self.seed, resolve_device(self.device))
        protocols = checked_protocols(self.protocol, split.target)
        encoders, baselines = self._encoders_and_baselines(split.pool)
        _refuse_unsuited(encoders, protocols, scorer)

        by_encoder = [scorer.score(encoder, protocols, self.fractions) for encoder in encoders]
        own = [scored for results in by_encoder for scored in results]
        others: list[Scored] = []
        differences = []
        for index, encoder in enumerate(encoders):
            references = [scored for later in by_encoder[index + 1 :] for scored in later]
            untrained = encoder.untrained(split.pool, self.seed, f"{encoder.name} (untrained)")
            if untrained is not None:
                before_training = scorer.score(untrained, protocols, self.fractions)
                references += before_training
                others += before_training
            differences += like_for_like_differences(by_encoder[index], references)
        for baseline in baselines:
            references = scorer.score(
                baseline, _nearest_protocols(baseline, protocols, scorer), self.fractions
            )
            others += references
            differences += like_for_like_differences(own, references)
        headlines = [headline_of(results) for results in by_encoder]
        checked = check_confounds(scorer, *headlines)
        others += checked.scored
        named_baselines = [
            scored
            for encoder, results in zip(encoders, by_encoder, strict=True)
            for scored in results
            if encoder.is_baseline
        ]
        sentences = [
            checked.confound.warning,
            f"Scored on the {len(split.test)} images of {split.test.name}.",
            *verdict(headlines, named_baselines + others),
        ]
        best = strongest(headlines)
        on_groups = [group_scores(headline, named_baselines + others, split.test) for headline in headlines]
        sentences += [
            f"{headline.encoder}: {own.sentence}"
            for headline, own in zip(headlines, on_groups, strict=True)
            if own.rows
        ]
        if split.test.batch_title is not None:
            sentences.append(of_test_batches(split.test, split.train))
        sentences += weak_classes(class_recalls(best.held_out, split.test.labels), best.encoder)
        return ScoredResult(
            summary=" ".join(filter(None, sentences)),
            results=scorer.rows(own + others),
            differences=differences + checked.differences,
            group_scores=[row for own in on_groups for row in own.rows[:1]],
            skipped=split.skipped,
        )

    def _encoders_and_baselines(
        self, pool: ImageDataset | FeatureDataset
    ) -> tuple[list[Encoder], list[Encoder]]:
        """Return the encoders that load, and the baselines that are scored beside them."""
        if isinstance(pool, FeatureDataset):
            if self.specs:
                notify(
                    f"{pool.name} already holds features, so --encoder embeds nothing.",
                    kind="no encoder was used, as the data are features",
                )
            return [GivenFeatures.of(pool)], []
        baselines = [
            name for name in (["pixels"] if self.specs else DEFAULT_BASELINES) if name not in self.specs
        ]
        scaling = PixelScaling.fit(pool)
        backbone = None
        if "random" in (*self.specs, *baselines):
            backbone = untrained_backbone(self.user_settings, pool, scaling, resolve_device(self.device))
        load = partial(
            load_encoder,
            scaling=scaling,
            seed=self.seed,
            device=self.device,
            bands=self.bands,
            backbone=backbone,
            fit=self.fit,
            images=pool,
        )
        loaded, _ = load_each(
            self.specs or with_channel_forms(DEFAULT_MODELS, scaling, DEFAULT_CHANNEL_FORMS), load
        )
        stretched = [encoder.name for encoder in loaded.values() if _is_stretched(encoder)]
        if stretched and self.fit is None:
            notify(
                "Published scores use a model's own crop, which --fit crop gives. These see each image whole",
                kind="pretrained models saw each image whole",
                examples=stretched,
            )
        encoders = [
            each if each.is_baseline else at_precision(each, self.precision, pool) for each in loaded.values()
        ]
        return encoders, [load(name) for name in baselines]


def _is_stretched(encoder: Encoder) -> bool:
    """Tell whether this is a pretrained model as published, but for its preprocessing."""
    return bool(encoder.pooling and encoder.preprocessing and encoder.preprocessing.fit == "stretch")


def _refuse_unsuited(encoders: Sequence[Encoder], protocols: Sequence[str], scorer: Scorer) -> None:
    for encoder in encoders:
        for protocol in protocols:
            reason = obstacle(encoder, protocol, scorer.config.crops, scorer.target)
            if reason:
                name = encoder.name if encoder.reads_images else "stored features"
                defaults = [each for each in scorer.target.default_protocols if each != protocol]
                fix = f"Use {' or '.join(defaults)}" if defaults else "Name another encoder"
                raise FewsightError(f"The {protocol} protocol cannot score {name}: {reason}. {fix}.")


def _nearest_protocols(baseline: Encoder, protocols: Sequence[str], scorer: Scorer) -> list[str]:
    """Return the protocols, with the target's default head in place of any that cannot score a baseline."""

    def suits(protocol: str) -> bool:
        return obstacle(baseline, protocol, scorer.config.crops, scorer.target) is None

    nearest = dict.fromkeys(protocol if suits(protocol) else scorer.target.head for protocol in protocols)
    suited = list(filter(suits, nearest))
    if not suited:
        notify(
            f"The baseline {baseline.name} is not scored, as it has no layer '{scorer.target.layer}'.",
            kind="a baseline was not scored",
        )
    return suited
