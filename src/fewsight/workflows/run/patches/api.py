"""Makes, scores and stores a model of masks or anomalies."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from fewsight.core.csv_text import write_csv
from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify, say
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import ImageTable
from fewsight.data.name_groups import naming_rule
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.splits import label_subset
from fewsight.encoders.baselines import PixelEncoder
from fewsight.evaluation.rows import Scored
from fewsight.evaluation.splitting import Split
from fewsight.predictor.decision import DecisionRule, OutOfDistribution
from fewsight.predictor.drift import Reference, ReferenceImages
from fewsight.predictor.predictor import Predictor
from fewsight.targets.anomalies import Anomalies
from fewsight.targets.masks import Masks
from fewsight.training.cost_model import Throughput, core_slowness
from fewsight.workflows.patch_models.encoders import (
    USUAL_ENLARGEMENT,
    PatchSource,
    checked_patch_fit,
    quickest_precision,
)
from fewsight.workflows.patch_models.fitting import PatchTask
from fewsight.workflows.patch_models.ranking import task_of
from fewsight.workflows.run import policy
from fewsight.workflows.run.candidates.fused import is_for_texture
from fewsight.workflows.run.inputs import RunSettings
from fewsight.workflows.run.models import ModelLoader, failure_of
from fewsight.workflows.run.patches.effort import Effort, EffortPlanner
from fewsight.workflows.run.patches.explain import PatchFindings
from fewsight.workflows.run.patches.pictures import MapThumbnails
from fewsight.workflows.run.plan import Plan

_SHARE_TO_PLAN = 0.85
_REPORT_SECONDS = 5.0
_BASELINE_STEPS = 200
_WIDER_FOR_ANOMALIES = np.array([2.0, 4.0])
"""On the limits of the familiar. A defect is meant to be new, so only another kind of picture is flagged."""


@dataclass(frozen=True)
class PatchRun:
    """A run on masks or anomalies."""

    task: PatchTask
    settings: RunSettings

    @classmethod
    def of(cls, split: Split[ImageDataset], settings: RunSettings) -> "PatchRun":
        """Refuse what cannot work, before any folder is made."""
        task = task_of(split, settings.seed)
        kind = task.target.kind
        checked_patch_fit(settings.fit)
        for option, value in {
            "--recipe or --set method": settings.has_recipe,
            "--min-recall": settings.min_recall,
        }.items():
            if value:
                raise FewsightError(f"{option} does not apply to --task {kind}. Leave it out.")
        if isinstance(task.target, Anomalies):
            task = replace(task, target=Anomalies(settings.false_alarms))
        run = cls(task, settings)
        for spec in settings.named_models:
            run._loader.describe(spec)
        return run

    @cached_property
    def _loader(self) -> ModelLoader:
        return ModelLoader(self.settings, PixelScaling.fit(self.task.train), self.task.train)

    def fit(self, plan: Plan) -> PatchFindings:
        """Write the model and its pictures into the plan's folder, and return what was found of it."""
        settings = self.settings
        source = self._source(plan)
        usual = source.encoder(source.size_at(1.0))
        precision = plan.recall(
            "precision/patches", lambda: quickest_precision(usual, settings.precision, self.task.train)
        )
        stored = plan.recall("effort", lambda: self._effort(source, precision, plan)._asdict())
        effort = Effort(**stored)._replace(size=tuple(stored["size"]))
        task = self._within(effort)
        encoder = source.encoder(effort.size).with_precision(precision)
        say(f"{encoder.name} sees {encoder.view}.")

        started = plan.spent()
        thumbnails, unscored = (
            MapThumbnails(images, task.target, encoder.preprocessing.scaling, settings.bands)
            for images in (task.scored, task.train)
        )
        fitted = task.fit(encoder, "chosen", effort.views, effort.steps, thumbnails.add, unscored.add)
        task.target.notify_of_limits(fitted.calibration)
        seconds = plan.recall("seconds/patches", lambda: plan.spent() - started)
        baselines = self._baselines(task, source, effort) if fitted.scored else []
        assets = thumbnails.assets(fitted.scored, fitted.calibration)
        if fitted.training_scores is not None:
            assets.strips.extend(unscored.most_doubted(fitted.training_scores, fitted.calibration))
        assets.save(plan.folder)
        if fitted.scored is not None:
            _write_predictions(plan, task, [fitted.scored, *baselines])
        largest = source.size_at(USUAL_ENLARGEMENT)
        is_shrunk = bool(np.prod(effort.size) < np.prod(largest))
        findings = PatchFindings(task, fitted, baselines, effort, seconds, is_shrunk)
        self._save(findings, plan)
        return findings

    def _source(self, plan: Plan) -> PatchSource:
        """Load the first model that can be had and, for masks, a convolutional one for the edges."""
        settings = self.settings
        task = self.task
        load = partial(
            PatchSource.load,
            images=task.train,
            fit=checked_patch_fit(settings.fit),
            bands=settings.bands,
            device=settings.device,
            seed=settings.seed,
        )
        loader = self._loader

        def choose() -> list[str]:
            chosen: list[str] = []
            room = settings.max_parameters
            for spec in settings.models:
                if len(chosen) == 1 + isinstance(task.target, Masks):
                    break
                if failure := failure_of(loader.describe, spec):
                    notify(f"{spec} is left out. {failure}", kind="a pretrained model was left out")
                    continue
                facts = loader.describe(spec)
                if facts.parameter_count <= room and (
                    not chosen or is_for_texture(facts, loader.describe(chosen[0]))
                ):
                    chosen.append(spec)
                    room -= facts.parameter_count
            return chosen

        specs = plan.recall("models/patches", choose)
        if unused := [spec for spec in settings.named_models if spec not in specs]:
            notify(
                "Nothing is chosen among encoders for this task, as fewsight compare does. These are not "
                "used",
                kind="encoders not used",
                examples=unused,
            )
        if not specs:
            notify(
                "Without a pretrained model, the head reads colours and raw patches alone, and is much "
                "weaker.",
                kind="no pretrained model could be used",
            )
        if trained := [key for key in settings.training.settings if not key.startswith("probe.")]:
            notify(
                "No network is trained for this task, so these settings do nothing",
                kind="settings not used",
                examples=trained,
            )
        return load(specs)

    def _effort(self, source: PatchSource, precision: str, plan: Plan) -> Effort:
        budget = self.settings.budget
        device = self.settings.device
        if not budget.is_time:
            exposures, seconds = policy.count_as_time(budget, len(self.task.train))
            steps = max(1, exposures // policy.USUAL_BATCH)
            return EffortPlanner(source, self.task, Throughput.nominal(device, budget).fp32).effort(
                seconds, steps
            )
        throughput = Throughput.measure(device)
        speed = 1e12 / throughput.embedding_seconds(1e12, 1, in_fp32=precision == "fp32")
        left = budget.amount - plan.spent() - _REPORT_SECONDS * core_slowness(throughput, device)
        return EffortPlanner(source, self.task, speed).effort(_SHARE_TO_PLAN * left)

    def _within(self, effort: Effort) -> PatchTask:
        """Return the task with as many images as there is time for, drawn at random."""
        task = self.task
        parts = {"train": task.train, "test": task.test}
        for name, images in parts.items():
            count = getattr(effort, name)
            if count < len(images):
                strata = task.target.strata(images.y(task.target))
                parts[name] = images.subset(
                    label_subset(strata, images.content_hashes, count / len(images), task.seed)
                )
                what = "learns from" if name == "train" else "is scored on"
                rest = (
                    "A larger --budget takes more."
                    if name == "train"
                    else "fewsight predict scores them all."
                )
                notify(
                    f"For lack of time, the model {what} {len(parts[name]):,} of the "
                    f"{counted(len(images), 'image')}. {rest}",
                    kind="images not used for lack of time",
                    count=len(images) - len(parts[name]),
                )
        return replace(task, train=parts["train"], test=parts["test"])

    def _baselines(self, task: PatchTask, source: PatchSource, effort: Effort) -> list[Scored]:
        """Score the same head on raw pixels and, for anomalies, the files' properties."""
        scored = [task.by_file_properties()]
        if source.networks and task.target.metrics[0].images_in(task.scored.y(task.target)):
            pixels = PatchSource.load([], task.train, source.fit, self.settings.bands, source.device)
            encoder = pixels.encoder(pixels.size_at(USUAL_ENLARGEMENT))
            scored.insert(
                0, task.fit(encoder, PixelEncoder.name, 1, min(effort.steps, _BASELINE_STEPS)).scored
            )
        return list(filter(None, scored))

    def _save(self, findings: PatchFindings, plan: Plan) -> None:
        task, fitted, encoder = findings.task, findings.fitted, findings.fitted.mapper.encoder
        train = task.train
        familiar = reference = None
        if len(train.distinct_rows()) > 1:
            familiar = OutOfDistribution.fit(fitted.features, task.groups, task.seed)
            if isinstance(task.target, Anomalies):
                familiar = replace(familiar, limits=familiar.limits * _WIDER_FOR_ANOMALIES)
            images = ReferenceImages(train, fitted.features, task.groups, np.zeros((len(train), 1)))
            reference = Reference.fit(encoder, task.target, images)
        predictor = Predictor(
            encoder,
            fitted.mapper.head,
            DecisionRule(fitted.calibration, familiar),
            task.target,
            caution=findings.lasting_caution,
            reference=reference,
            structure=self.settings.structure.as_settled(task.target.kind, train.origin.column, ""),
            naming_rule=naming_rule(train),
        )
        predictor.save(plan.folder, train)
        met_by_head = ImageTable.of({"labelled": train, "test": self.task.test}, origin="head")
        others = [network.image_table.inherited("head") for network in encoder.networks[1:]]
        ImageTable.joined(encoder.single.image_table, *others, met_by_head).save(plan.folder)


def _write_predictions(plan: Plan, task: PatchTask, results: list[Scored]) -> None:
    """Write each scored image's label and answer. For masks, the answer is the image's own mean IoU."""
    images = task.scored
    rows = []
    for each in results:
        held_out = each.held_out
        values = 1 - held_out.losses if isinstance(task.target, Masks) else held_out.scores[:, 0]
        answers = task.target.predicted_labels(held_out.scores)
        cells = zip(images.paths, map(str, images.labels), answers, values.tolist(), strict=True)
        rows += [(each.encoder, each.protocol, *own) for own in cells]
    write_csv(
        plan.folder / "predictions.csv", ("encoder", "protocol", "path", "label", "predicted", "score"), rows
    )
