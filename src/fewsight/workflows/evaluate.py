"""``evaluate``: scores of frozen encoders on a split."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fewsight.core.config import Overrides
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError, MachineFault
from fewsight.core.messages import collect_notices, notify
from fewsight.core.results import ScoredResult, Skipped
from fewsight.data.bands import parse_bands
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.loading import Data, GroupColumns, load_together
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.suites import finding
from fewsight.data.suites.published import Suite
from fewsight.encoders.base import Encoder
from fewsight.encoders.baselines import PixelEncoder
from fewsight.encoders.loading import load_encoder
from fewsight.encoders.network import NetworkEncoder, untrained_encoder
from fewsight.evaluation.readouts import obstacle
from fewsight.evaluation.scoring import Scorer, checked_fractions, checked_protocols
from fewsight.evaluation.seen_images import seen_by, seen_not_to_score, was_seen
from fewsight.evaluation.splitting import Split, split_data
from fewsight.evaluation.suites import RowT, mean_row, suite_at, task_groups, task_split
from fewsight.training.recipe import UserSettings
from fewsight.training.resolving import probe_settings, untrained_backbone


def evaluate(
    data: Data,
    encoder: str | Path | Sequence[str | Path] | None = None,
    *,
    test: Data | None = None,
    suite: str | None = None,
    download: bool = False,
    protocol: str | Sequence[str] | None = None,
    label_fraction: float | Sequence[float] | None = None,
    recipe: str | Path | None = None,
    group: GroupColumns = None,
    bands: str | Sequence[int] | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> ScoredResult:
    """Score one or more encoders on labelled ``data``, beside raw pixels and with paired differences.

    The test set is ``test``, else the data's own test or validation split, else a held-out fifth.
    ``protocol`` is any of ``knn``, ``linear``, ``linear-sgd``, ``linear-last4`` and ``attentive``.
    ``recipe`` and ``settings`` give the probes' settings and the backbone of ``random``.
    ``suite`` is ``vtab-1k``, ``recognition-15``, ``remote-sensing`` or ``sgc``, with its sets under ``data``;
    with ``download``, torchvision fetches those that it can. A folder in VTAB's layout needs no name.
    """
    specs = [str(spec) for spec in ([encoder] if isinstance(encoder, str | Path) else encoder or [])]
    root = Path(data).expanduser() if isinstance(data, str | Path) else None
    with collect_notices() as notices:
        found = None if root is None else suite_at(root, suite)
        if ((suite or download) and not found) or (found and test is not None):
            raise FewsightError(
                "A suite takes a folder of data sets as DATA, and has its own test splits. --download "
                "needs --suite."
            )
        if found and group:
            raise FewsightError("A suite has its own splits, which --group cannot change. Leave it out.")
        request = UserSettings.read(recipe=recipe, overrides=settings)
        if found:
            request = replace(request, settings={**found.settings, **request.settings})
        protocols = checked_protocols(protocol or (found and found.protocol) or None)
        job = _Evaluation(
            specs, protocols, checked_fractions(label_fraction), request, parse_bands(bands), seed, device
        )
        result = job.on_suite(found, root, download) if found and root else job.on_data(data, test, group)
    return result.model_copy(update={"notices": notices})


@dataclass(frozen=True)
class _Evaluation:
    specs: list[str]
    protocols: list[str]
    fractions: list[float]
    request: UserSettings
    bands: tuple[int, ...] | None
    seed: int
    device: str

    def on_data(self, data: Data, test: Data | None, group: GroupColumns) -> ScoredResult:
        fraction = probe_settings(self.request).test_fraction
        resolve_device(self.device)
        loaded, loaded_test = load_together(data, test, group=group)
        if loaded_test is not None and type(loaded_test) is not type(loaded):
            raise FewsightError("DATA and --test must both be images, or both be features.")
        seen = seen_not_to_score(self.specs if isinstance(loaded, ImageDataset) else [], loaded, loaded_test)
        split = split_data(loaded, None, loaded_test, fraction, self.seed, seen)
        if not len(split.test) and (split.withdrawn or was_seen(loaded, seen).any()):
            raise self._nothing_unseen(split)
        if not len(split.test):
            raise FewsightError(
                f"{loaded.name} has too few labels to score: that takes two classes, one of them with two "
                "images or groups. Put images in a folder per class, or give a table with a label column."
            )
        return self._on_split(split)

    def on_suite(self, suite: Suite, root: Path, may_download: bool) -> ScoredResult:
        scored, skipped = {}, []
        seen = seen_by(self.specs)
        for task in suite.tasks:
            try:
                if may_download and finding.task_folder(task, root) is None:
                    finding.download(task, root)
                split = task_split(task, root).without_seen(seen)
                if not len(split.test):
                    raise self._nothing_unseen(split)
            except MachineFault:
                raise
            except FewsightError as error:
                notify(f"Not scored: {error}", kind="a task of the suite was not scored")
                skipped.append(Skipped(path=task.name, reason=str(error)))
                continue
            scored[task.name] = self._on_split(split)
        if not scored:
            raise FewsightError(
                f"No task of {suite.name} is under {root}. The notes above say where each is to be had."
            )
        groups = task_groups(suite.name, {task.name: task.category for task in suite.tasks}, list(scored))
        rows = [row for each in scored.values() for row in each.results]
        differences = [row for each in scored.values() for row in each.differences]
        for group in (group for group in groups if group.part != "leave-one-out"):
            rows += _means([scored[task].results for task in group.tasks], group.name)
            differences += _means([scored[task].differences for task in group.tasks], group.name)
        return ScoredResult(
            summary=f"Scored {len(scored)} of the {len(suite.tasks)} tasks of {suite.name}. Means are "
            "unweighted, over tasks. The baseline is always naming a task's commonest class.",
            results=rows,
            differences=differences,
            skipped=[*skipped, *(skip for each in scored.values() for skip in each.skipped)],
        )

    def _nothing_unseen(self, split: Split[Any]) -> FewsightError:
        trained = [
            spec for spec in self.specs if any(was_seen(each, seen_by([spec])).any() for each in split.given)
        ]
        return FewsightError(
            f"{' and '.join(trained)} trained on every image of {split.pool.name} that could be scored, or "
            "on its copies or group mates, so any score would be a leak. Give new images with --test."
        )

    def _on_split(self, split: Split[Any]) -> ScoredResult:
        config, where = probe_settings(self.request), resolve_device(self.device)
        protocols, fractions = self.protocols, self.fractions
        scorer = Scorer(split.with_bank_limit(config.bank_limit, self.seed), config, self.seed, where)
        encoders: list[Encoder | None] = [None]
        controls: list[Encoder] = []
        if isinstance(split.pool, ImageDataset):
            scaling = PixelScaling.fit(split.pool)
            backbone = (
                untrained_backbone(self.request, split.pool, scaling, where)
                if "random" in self.specs
                else None
            )
            options = {"scaling": scaling, "seed": self.seed, "device": self.device, "bands": self.bands}
            encoders = [*_load_all(self.specs, options | {"backbone": backbone})]
            controls = [] if "pixels" in self.specs else [PixelEncoder(scaling)]
        elif self.specs:
            notify(
                f"{split.pool.name} already holds features, so --encoder is not used.",
                kind="no encoder was used, as the data are features",
            )
        _refuse_unfit(encoders, protocols, config.crops)

        scored = [scorer.score(each, protocols, fractions) for each in encoders]
        trials, differences = [trial for group in scored for trial in group], []
        for index, (each, group) in enumerate(zip(encoders, scored, strict=True)):
            references = [trial for later in scored[index + 1 :] for trial in later]
            if isinstance(each, NetworkEncoder) and len(each.seen) and isinstance(split.pool, ImageDataset):
                twin = untrained_encoder(
                    f"{each.name} (untrained)", each.backbone.config, each.scaling, self.seed, where
                ).whitened(split.pool, each.whitening_power)
                trials += (twin_trials := scorer.score(twin, protocols, fractions))
                references += twin_trials
            differences += scorer.differences(group, references)
        for control in controls:
            fitting = dict.fromkeys("linear" if obstacle(control, p, config.crops) else p for p in protocols)
            trials += (control_trials := scorer.score(control, list(fitting), fractions))
            differences += scorer.differences([trial for group in scored for trial in group], control_trials)
        return ScoredResult(
            summary=f"Scored on the {len(split.test)} images of {split.test.name}. "
            "The baseline is always naming its commonest class.",
            results=[scorer.row(trial) for trial in trials],
            differences=differences,
            skipped=split.skipped,
        )


def _means(by_task: Sequence[Sequence[RowT]], name: str) -> list[RowT]:
    """Of the scores that every one of these tasks has."""
    alike: dict[tuple[object, ...], list[RowT]] = {}
    for row in (row for rows in by_task for row in rows):
        key = (row.encoder, row.protocol, row.label_fraction, getattr(row, "reference", ""))
        alike.setdefault(key, []).append(row)
    return [mean_row(rows, name) for rows in alike.values() if len(rows) == len(by_task)]


def _load_all(specs: list[str], options: dict[str, Any]) -> list[Encoder]:
    """Those that load. One that does not is a notice, unless none does."""
    if not specs:
        raise FewsightError("Name what to score with --encoder: an output folder, a model name, or pixels.")
    encoders, failures = [], []
    for spec in dict.fromkeys(specs):
        try:
            encoders.append(load_encoder(spec, **options))
        except MachineFault:
            raise
        except FewsightError as error:
            failures.append((spec, error))
    if not encoders:
        raise FewsightError("\n".join(str(error) for _, error in failures))
    for spec, failure in failures:
        notify(f"{spec} is left out. {failure}", kind="an encoder was left out")
    return encoders


def _refuse_unfit(encoders: list[Encoder | None], protocols: list[str], crops: bool) -> None:
    for encoder in encoders:
        for protocol in protocols:
            if reason := obstacle(encoder, protocol, crops):
                name = "stored features" if encoder is None else encoder.name
                raise FewsightError(
                    f"The {protocol} protocol cannot score {name}: {reason}. Use knn or linear."
                )
