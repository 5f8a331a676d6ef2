"""``pretrain``: split the images, score the start, train, score again, and report."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from fewsight.core.budget import Budget, command_clock
from fewsight.core.command_line import another_folder, command_line
from fewsight.core.config import Overrides, parse_overrides
from fewsight.core.devices import resolve_device
from fewsight.core.errors import FewsightError
from fewsight.core.messages import collect_notices, notify, say
from fewsight.core.plugins import KEY, plugin_files
from fewsight.core.run_folder import MANIFEST, check_available, format_of
from fewsight.data import splits_0_1
from fewsight.data.bands import parse_bands
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.inventory import claim_for_data
from fewsight.data.loading import Data, load_images_together
from fewsight.data.splits import label_subset
from fewsight.data.structure import GroupColumns, Order, Structure, Titles
from fewsight.encoders.preprocessing import checked_fit
from fewsight.evaluation.scorer import checked_protocols
from fewsight.evaluation.seen_images import seen_not_to_score
from fewsight.evaluation.splitting import Split, split_data
from fewsight.methods.registry import DEFAULT_METHOD_WITH_A_TEACHER
from fewsight.targets.base import Target
from fewsight.training.branching import Branch, branches_of
from fewsight.training.followers import announce_reading, announce_training, run_distributed
from fewsight.training.recipe import UserSettings
from fewsight.training.resolving import probe_settings
from fewsight.training.setup import RECIPE, set_up_training
from fewsight.training.view_checks import destructive_views, without_views
from fewsight.workflows.pretrain import report
from fewsight.workflows.pretrain.knn_curve import steps_between
from fewsight.workflows.pretrain.result import BranchResult, TrainingResult
from fewsight.workflows.pretrain.scored_training import Prepared, ScoringOptions, train_and_score


def pretrain(
    data: Data,
    out: str | Path,
    *,
    method: str | None = None,
    recipe: str | Path | None = None,
    budget: str | None = None,
    batch_size: int | None = None,
    backbone: str | None = None,
    init: str | Path | None = None,
    teacher: str | Path | None = None,
    labelled: Data | None = None,
    test: Data | None = None,
    protocol: str | Sequence[str] | None = None,
    branch: str | Sequence[str] | None = None,
    knn_every: str | None = None,
    task: str | None = None,
    column: Titles = None,
    order: Order = None,
    group: GroupColumns = None,
    group_pattern: str | None = None,
    batch: str | None = None,
    channel_pattern: str | None = None,
    z: str | None = None,
    encoding: str | None = None,
    bands: str | Sequence[int] | None = None,
    fit: str | None = None,
    seed: int = 0,
    device: str = "auto",
    settings: Overrides = None,
) -> TrainingResult:
    """Train an encoder on ``data``, and score it beside its start and raw pixels.

    ``method`` defaults to the recipe's, or ``dino``; ``budget`` to the recipe's, or ten minutes.
    ``backbone`` is a timm architecture. ``init`` is an output folder or a pretrained model to start from, and
    ``teacher`` any encoder to distil. ``branch`` names shorter budgets that share this run's stable phase and
    then decay by themselves. ``knn_every``, such as ``20epochs``, adds a curve of kNN on validation images.
    Calling again with the same arguments resumes from the last checkpoint in ``out``.
    """
    command = _Command(
        data=data,
        out=out,
        labelled=labelled,
        test=test,
        init=init,
        teacher=teacher,
        protocol=protocol,
        knn_every=knn_every,
        structure=Structure.of(group, group_pattern, batch, channel_pattern, z, task, column, order),
        encoding=encoding,
        bands=parse_bands(bands),
        fit=fit,
        seed=seed,
        device=device,
        how=_HowToTrain(
            method=method,
            recipe=recipe,
            budget=budget,
            batch_size=batch_size,
            backbone=backbone,
            branch=[branch] if isinstance(branch, str) else list(branch or []),
        ),
        settings=settings,
    )
    with command_clock(), splits_0_1.applied(format_of(out) == 1):
        return run_distributed(
            resolve_device(device), command.lead, lambda: command.set_up().training, command.read
        )


class _HowToTrain(NamedTuple):
    """The options that a stored recipe takes the place of."""

    method: str | None = None
    recipe: str | Path | None = None
    budget: str | None = None
    batch_size: int | None = None
    backbone: str | None = None
    branch: Sequence[str] = ()


@dataclass(frozen=True)
class _Command:
    """One call of :func:`pretrain`."""

    data: Data
    out: str | Path
    labelled: Data | None
    test: Data | None
    init: str | Path | None
    teacher: str | Path | None
    protocol: str | Sequence[str] | None
    knn_every: str | None
    structure: Structure
    encoding: str | None
    bands: tuple[int, ...] | None
    fit: str | None
    seed: int
    device: str
    how: _HowToTrain
    settings: Overrides

    def user_settings(self) -> UserSettings:
        how = self.how
        overrides = parse_overrides(self.settings)
        if how.backbone is not None:
            overrides |= {"backbone.name": how.backbone}
        method = how.method
        if self.teacher is not None and not (method or how.recipe or "method" in overrides):
            method = DEFAULT_METHOD_WITH_A_TEACHER
        return UserSettings.read(method, how.recipe, how.budget, how.batch_size, overrides)

    def lead(self) -> TrainingResult:
        """Do the whole command. Under ``torchrun`` only the first process comes here."""
        with collect_notices() as notices:
            self.user_settings().check_teacher(self.teacher is not None)
            checked_fit(self.fit)
            check_available(self.out, "pretrain")
            announce_reading()
            prepared = self.set_up()
            announce_training()
            training = prepared.training
            # Resolving the recipe refuses what cannot work, before the folder is made.
            branches = branches_of(training.recipe, len(training.images), self.how.branch)
            if self.knn_every:
                steps_between(self.knn_every, training, prepared.split)
            if training.user_settings.plugins() and not (Path(self.out).expanduser() / MANIFEST).exists():
                training.rehearse()
            return self._complete(prepared, branches, list(notices))

    def read(self) -> list[Any]:
        """Read DATA, and any labelled images and test set."""
        return load_images_together(
            self.data, self.labelled, self.test, structure=self.structure, encoding=self.encoding
        )

    def set_up(self) -> Prepared:
        """Read and split the images, and load any start and teacher."""
        user_settings = self.user_settings()
        test_fraction = probe_settings(user_settings).test_fraction
        loaded = self.read()
        roles = ("data", "labelled", "test")
        sets = {role: images for role, images in zip(roles, loaded, strict=True) if images is not None}
        as_read_today = list(sets.values())
        if splits_0_1.in_force():
            sets = {role: splits_0_1.as_first_read(images, self.out, role) for role, images in sets.items()}
        with_labels = sets.get("labelled", sets["data"])
        protocols = _protocols(user_settings, self.protocol, with_labels.target)

        test = sets.get("test")
        seen = seen_not_to_score([self.init, self.teacher], with_labels, test)
        split = split_data(
            sets["data"], sets.get("labelled"), test, test_fraction, self.seed, seen, as_read_today
        )
        if user_settings.method_type.needs_labels:
            split = _labelled_only(split, user_settings, self.seed)
        training = set_up_training(
            user_settings,
            split.pool,
            split.target,
            seed=self.seed,
            device=resolve_device(self.device),
            init=self.init,
            teacher=self.teacher,
            bands=self.bands,
            fit=self.fit,
            test_images=len(split.test) + split.withdrawn,
        )
        if user_settings.uses_labels:
            training = without_views(training, destructive_views(training, training.images.labelled()))
        # This refuses labelled images with other bands now, and not after the training.
        for images in (split.train, split.test):
            images.with_bands(training.images.bands)
        given = {role: sets.get(role) for role in roles} | {
            "init": training.init,
            "teacher": training.teacher,
        }
        fingerprints = {name: None if part is None else part.fingerprint() for name, part in given.items()}
        return Prepared(training, split, protocols, fingerprints, sets)

    def _complete(
        self, prepared: Prepared, branches: Sequence[Branch], earlier_notices: list[str]
    ) -> TrainingResult:
        """Finish the training in ``out`` and its branches, unless they are finished, and draw the report."""
        identity = self.user_settings().identity() | prepared.fingerprints
        identity |= {"seed": self.seed, "protocols": prepared.protocols}
        if branches:
            identity["branches"] = [branch.budget for branch in branches]
        if self.knn_every:
            identity["knn_every"] = str(Budget.parse(self.knn_every))
        if prepared.training.fit != "stretch":
            identity["fit"] = prepared.training.fit
        with (
            collect_notices() as notices,
            claim_for_data(self.out, "pretrain", identity, prepared.sets) as folder,
        ):
            if folder.is_finished():
                say(f"The run in {folder.path} has already finished.")
            else:
                commands = self._command_lines(folder.path)
                options = ScoringOptions(self.seed, self.device, self.bands, self.knn_every, *commands)
                with command_clock() as elapsed:
                    result = train_and_score(prepared, options, folder.path, elapsed, branches)
                finished = [
                    self._complete_branch(prepared, each, folder.path, earlier_notices) for each in branches
                ]
                all_notices = list(dict.fromkeys([*earlier_notices, *notices]))
                result.model_copy(update={"notices": all_notices, "branches": finished}).save(folder.path)
            report.draw(folder.path)
            return TrainingResult.load(folder.path)

    def _complete_branch(
        self, prepared: Prepared, branch: Branch, trunk: Path, earlier_notices: list[str]
    ) -> BranchResult:
        say(f"Next: the branch at {branch.budget}.")
        settings = branch.recipe.model_dump(exclude_none=True)
        command = replace(
            self, out=branch.folder(trunk), how=_HowToTrain(), knn_every=None, settings=settings
        )
        training = prepared.training.branch(branch, trunk)
        result = command._complete(prepared._replace(training=training), [], earlier_notices)
        shutil.rmtree(branch.fork_folder(trunk), ignore_errors=True)
        return BranchResult(budget=branch.budget, **result.model_dump(include=set(BranchResult.model_fields)))

    def _command_lines(self, folder: Path) -> tuple[str, str]:
        """Return the shell command that was asked for, and the one that repeats it by its stored recipe."""
        shared: dict[str, Any] = {
            "labelled": self.labelled,
            "test": self.test,
            **self.structure.as_flags(),
            "encoding": self.encoding,
            "init": self.init,
            "teacher": self.teacher,
            "protocol": self.protocol if isinstance(self.protocol, str | None) else list(self.protocol),
            "bands": self.bands and ",".join(map(str, self.bands)),
            "fit": self.fit,
            "seed": self.seed,
            "device": None if self.device == "auto" else self.device,
        }
        again = {"out": another_folder(folder)}
        asked = self.how._asdict() | {"branch": list(self.how.branch), "knn_every": self.knn_every}
        # A stored recipe names no code, so that nothing in a folder can make it run.
        files = [plugin_files()[plugin] for plugin in self.user_settings().plugins()]
        plugins = {KEY: [*dict.fromkeys(str(file) for file in files if file)] or None}
        return (
            command_line("pretrain", self.data, again | asked | shared, self.settings),
            command_line("pretrain", self.data, again | {"recipe": folder / RECIPE} | shared, plugins),
        )


def _protocols(user_settings: UserSettings, asked: str | Sequence[str] | None, target: Target) -> list[str]:
    """Return the protocols to score by, led by the method's own if the target has it."""
    own = user_settings.method_type.judged_by
    first = own if own in target.protocols else target.head
    return list(dict.fromkeys([first, *checked_protocols(asked, target)]))


def _labelled_only(split: Split[ImageDataset], user_settings: UserSettings, seed: int) -> Split[ImageDataset]:
    """Return the split of a supervised method, which trains and is probed on the labels that it may use."""
    target = split.target
    if not len(split.train):
        raise FewsightError(
            f"{user_settings.method} needs labelled images of two or more classes. Use class folders, a "
            "label table or --labelled, or choose a method that needs none, such as dino."
        )
    fraction = user_settings.label_fraction
    rows = label_subset(target.strata(split.train.y()), split.train.content_hashes, fraction, seed)
    train = split.train.subset(rows)
    if len(train) < len(split.pool):
        notify(
            f"Training and the probes use {len(train)} labelled images of {len(split.pool)}.",
            kind="images not used by supervised training",
            count=len(split.pool) - len(train),
        )
    validation = split.validation if fraction == 1 else split.validation.subset([])
    return replace(split, pool=train, train=train, validation=validation)
