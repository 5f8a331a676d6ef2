"""The table of the images that a model met, which lies beside it and is never exported.

With it, no command scores a model on what it learned from. It holds hashes only: no pixels, paths or labels.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from enum import IntEnum
from pathlib import Path
from typing import Literal, TypeAlias, get_args

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fewsight.core.errors import FewsightError
from fewsight.core.messages import notify
from fewsight.core.outputs import write_bytes
from fewsight.core.run_folder import IMAGE_TABLE_FILE
from fewsight.data.dataset import Dataset
from fewsight.data.decoding.facts import SIGNATURE_BYTES
from fewsight.data.io.keyed_store import key_of
from fewsight.data.label_use_0_1 import may_have_used_labels
from fewsight.data.names import group_key
from fewsight.data.near_duplicates.signatures import are_copies_of

Role: TypeAlias = Literal["unlabelled", "labelled", "validation", "test"]
Origin: TypeAlias = Literal["own", "start", "teacher", "head"]
"""What met an image: the folder's own encoder, the one that it started from, its teacher, or its head."""

# A stored table holds positions in these, so new names go at the end.
_ROLES: tuple[Role, ...] = get_args(Role)
_ORIGINS: tuple[Origin, ...] = get_args(Origin)


class Seen(IntEnum):
    """How a model was trained on an image, on a copy of it or on a group mate. Files store the values."""

    NOT = 0
    WITHOUT_LABEL = 1
    WITH_LABEL = 2


@dataclass(frozen=True, eq=False)
class ImageTable:
    """One row for each image in each role that it had."""

    content_hashes: np.ndarray
    """[n] uint64."""
    signatures: np.ndarray
    """[n, 32] uint8 perceptual hashes, in which near-duplicates differ by few bits. Zeros are unknown."""
    group_hashes: np.ndarray
    """[n] uint64 hashes of the groups' names, or 0 for an image of no group."""
    roles: np.ndarray
    """[n] uint8 positions in ``Role``."""
    origins: np.ndarray
    """[n] uint8 positions in ``Origin``."""

    @classmethod
    def of(cls, datasets: Mapping[Role, Dataset | None], origin: Origin = "own") -> "ImageTable":
        """Return the table of these data sets, each of which had one role."""
        tables = [
            cls(
                content_hashes=dataset.content_hashes,
                signatures=dataset.signatures(),
                group_hashes=hash_groups(dataset),
                roles=np.full(len(dataset), _ROLES.index(role), np.uint8),
                origins=np.full(len(dataset), _ORIGINS.index(origin), np.uint8),
            )
            for role, dataset in datasets.items()
            if dataset is not None
        ]
        return cls.joined(*tables)

    @classmethod
    def empty(cls) -> "ImageTable":
        """Return the table of a model that met no images, or none that are known."""
        return cls._of_hashes(np.zeros(0, np.uint64), "unlabelled")

    @classmethod
    def _of_hashes(cls, content_hashes: np.ndarray, role: Role) -> "ImageTable":
        count = len(content_hashes)
        return cls(
            content_hashes=content_hashes,
            signatures=np.zeros((count, SIGNATURE_BYTES), np.uint8),
            group_hashes=np.zeros(count, np.uint64),
            roles=np.full(count, _ROLES.index(role), np.uint8),
            origins=np.full(count, _ORIGINS.index("own"), np.uint8),
        )

    @classmethod
    def joined(cls, *tables: "ImageTable") -> "ImageTable":
        """Return the distinct rows of all these tables, in an order that does not depend on theirs."""
        parts = [table._columns() for table in (cls.empty(), *tables)]
        table = cls(**{name: np.concatenate([part[name] for part in parts]) for name in parts[0]})
        identities = np.stack([table.content_hashes, table.group_hashes, table.roles, table.origins])
        order = np.lexsort(identities[::-1])
        is_first = np.ones(len(order), bool)
        is_first[1:] = (identities[:, order[1:]] != identities[:, order[:-1]]).any(axis=0)
        return table._subset(order[is_first])

    def __len__(self) -> int:
        return len(self.content_hashes)

    def of_encoder(self) -> "ImageTable":
        """Return the rows that count where the folder is used as an encoder, and so without its head."""
        return self._subset(self.origins != _ORIGINS.index("head"))

    def inherited(self, origin: Origin) -> "ImageTable":
        """Return the encoder's rows, for the table of a model that has it as its start or teacher."""
        table = self.of_encoder()
        return replace(table, origins=np.full(len(table), _ORIGINS.index(origin), np.uint8))

    def hashes(self, *roles: Role) -> np.ndarray:
        """Return the sorted, distinct content hashes of the images that had any of these roles."""
        return np.unique(self.content_hashes[np.isin(self.roles, [_ROLES.index(role) for role in roles])])

    @property
    def learned_from(self) -> np.ndarray:
        """The sorted, distinct content hashes of the images that were trained on, with or without labels."""
        return self.hashes("unlabelled", "labelled")

    @property
    def used_labels(self) -> bool:
        """Whether the label of any image was trained on."""
        return bool((self.roles == _ROLES.index("labelled")).any())

    @property
    def has_groups(self) -> bool:
        """Whether the images were of several named groups."""
        return len(np.unique(self.group_hashes[self.group_hashes != 0])) > 1

    def are_copies(self, items: Dataset) -> np.ndarray:
        """Return [n] bool: whether each item looks like a copy of an image that was trained on."""
        trained_on = np.isin(self.content_hashes, self.learned_from)
        return are_copies_of(items.signatures(), self.signatures[trained_on])

    def how_seen(self, items: Dataset) -> np.ndarray:
        """Return [n] uint8 of ``Seen``, by the items' content hashes, groups and perceptual hashes."""
        levels = np.zeros(len(items), np.uint8)
        labelled = self._subset(self.roles == _ROLES.index("labelled"))
        unlabelled = self._subset(self.roles == _ROLES.index("unlabelled"))
        for level, table in ((Seen.WITHOUT_LABEL, unlabelled), (Seen.WITH_LABEL, labelled)):
            if len(table):
                levels[table._holds(items)] = level
        # The rows of a head that was fitted on a matrix of features have no signatures either.
        if not labelled.of_encoder().signatures.any(axis=1).all() and (levels < Seen.WITH_LABEL).any():
            notify(
                "An encoder learned from labels under fewsight 0.1.0, which recorded only the exact images. "
                "Resized or recompressed copies of them, and their group mates, are known only where the "
                "originals are given too. Otherwise they make its scores too high: train it again.",
                kind="copies of an old encoder's training images cannot be recognised",
            )
        return levels

    def were_tested(self, items: Dataset) -> np.ndarray:
        """Return [n] bool: whether each item was a test image, or is a copy or a group mate of one."""
        return self._subset(self.roles == _ROLES.index("test"))._holds(items)

    def _holds(self, items: Dataset) -> np.ndarray:
        """Return [n] bool: whether each item is an image of the table, or a copy or a group mate of one."""
        is_held = np.isin(items.content_hashes, self.content_hashes)
        groups = np.unique(self.group_hashes)
        # A single group for everything, such as one site, gives no label away.
        if len(groups) > 1:
            is_held |= np.isin(hash_groups(items), groups[groups != 0])
        is_held[~is_held] = are_copies_of(items.signatures()[~is_held], self.signatures)
        return is_held

    def save(self, folder: Path) -> None:
        """Write the table into an output folder."""
        columns = {name: np.ascontiguousarray(column) for name, column in self._columns().items()}
        legend = json.dumps({"roles": _ROLES, "origins": _ORIGINS})
        write_bytes(folder / IMAGE_TABLE_FILE, save(columns, {"fewsight": legend}))

    @classmethod
    def load(cls, folder: Path) -> "ImageTable":
        """Read the table of an output folder."""
        path = folder / IMAGE_TABLE_FILE
        try:
            with safe_open(path, "numpy") as file:
                if "digests" not in file.keys():  # noqa: SIM118  # It is not a mapping.
                    return cls(**{column.name: file.get_tensor(column.name) for column in fields(cls)})
                content_hashes = file.get_tensor("digests").view(np.uint64)
        except (OSError, SafetensorError, ValueError) as error:
            raise FewsightError(
                f"{path} is missing, cut off or damaged ({error}). Restore it, or train again."
            ) from error
        # Format 1 stored only the content hashes of the images that the encoder was trained on.
        return cls._of_hashes(content_hashes, "labelled" if may_have_used_labels(folder) else "unlabelled")

    def _columns(self) -> dict[str, np.ndarray]:
        return {column.name: getattr(self, column.name) for column in fields(self)}

    def _subset(self, rows: np.ndarray) -> "ImageTable":
        return ImageTable(**{name: column[rows] for name, column in self._columns().items()})


def hash_groups(dataset: Dataset) -> np.ndarray:
    """Return [n] uint64 hashes of the groups, which are the same for every spelling of a name; 0 for none."""
    hashes = {
        name: 0 if name is None else key_of(group_key(name).encode("utf-8", "backslashreplace"))
        for name in set(dataset.groups)
    }
    return np.array([hashes[name] for name in dataset.groups], np.uint64)
