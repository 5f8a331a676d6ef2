"""The groups that ``predict --per-group`` answers for."""

import os
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, notify
from fewsight.data.bursts import BURSTS
from fewsight.data.dataset import Dataset, SetT
from fewsight.data.name_groups import groups_by_pattern
from fewsight.data.names import unique_names, words_of
from fewsight.data.tables.columns import VIEW_WORDS


def with_groups_to_answer(images: SetT, naming_rule: str | None) -> SetT:
    """Group new images as the training images were, unless they say themselves which belong together."""
    if naming_rule is not None and (not any(images.groups) or images.levels.group == BURSTS.in_words):
        found = groups_by_pattern(images.paths, naming_rule)
        if any(found):
            _refuse_keys_of_two_folders(images.paths, found)
            # The folders of specimens pass for classes where nothing else is known.
            labels = [None] * len(images) if list(images.labels) == found else images.labels
            images = replace(images, groups=found, labels=labels)
            notify(
                "The images are grouped by their folders or names, as the training images were. "
                "--group-pattern gives another rule. For example",
                kind="new images grouped by the rule of the training images",
                examples=[
                    f"{path} in {group}" for path, group in zip(images.paths, found, strict=True) if group
                ][:2],
            )
    if not any(images.groups):
        raise FewsightError(
            f"--per-group needs groups, and nothing says which images of {images.name} belong together. Add "
            "a table with the columns path and group, or give --group-pattern with the part of a name that "
            "is the specimen, as in '^([^_]+)_'."
        )
    if alone := [path for path, group in zip(images.paths, images.groups, strict=True) if not group]:
        notify(
            f"In no group, and so given a row under its own path: {counted(len(alone), 'image')}",
            kind="images without a group answered alone",
            examples=alone,
        )
    return images


def _refuse_keys_of_two_folders(paths: Sequence[str], keys: Sequence[str | None]) -> None:
    """Stop where a key recurs in folders that are no views, as when each tray is numbered from 1."""
    firsts: dict[str, str] = {}
    for path, key in zip(paths, keys, strict=True):
        folders = {each.rpartition("/")[0] for each in (path, firsts.setdefault(key, path))} if key else ()
        if len(folders) > 1 and not all(set(words_of(folder)) & set(VIEW_WORDS) for folder in folders):
            raise FewsightError(
                f"{firsts[str(key)]} and {path} are both named after {key}, and may be two specimens. If "
                "they are, predict each folder by itself. If they are one, give --group-pattern with the "
                "part of a name that is the specimen, as in '^([^_]+)_'."
            )


def group_names(images: Dataset, firsts: np.ndarray) -> Sequence[str]:
    """Name the groups that begin at these rows, without the folders that all their names start with."""
    folders = [group.split("/")[:-1] for group in set(images.groups) if group]
    shared = len(os.path.commonprefix(folders))  # noqa: RUF071  # Of lists, so it compares whole names.
    return unique_names(
        [
            group.split("/", shared)[-1] if (group := images.groups[row]) else images.paths[row]
            for row in firsts
        ]
    )
