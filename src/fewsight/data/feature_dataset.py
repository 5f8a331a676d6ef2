"""Features in place of images, and what made them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import counted, examples
from fewsight.core.results import Record
from fewsight.data.band_names import positions
from fewsight.data.dataset import Dataset
from fewsight.data.io.large_arrays import row_pieces, rows_of, stacked


class EncoderStamp(Record):
    """What made a set of features."""

    name: str
    fingerprint: str
    aliases: tuple[str, ...] = ()
    """Other fingerprints of the same features, such as that of a pretrained model's copy in a folder."""
    fit: str | None = None
    size: tuple[int, int] | None = None
    background: int | None = None
    """What transparent images were laid on, if there were any."""
    band_names: tuple[str, ...] = ()

    def difference_from(self, other: "EncoderStamp") -> str | None:
        """Say why these features cannot stand in for those of ``other``, if they cannot."""
        if {self.fingerprint, *self.aliases}.isdisjoint({other.fingerprint, *other.aliases}):
            if self.fit and other.fit and self.fit != other.fit:
                return f"'{self.name}' with --fit {self.fit}, and not --fit {other.fit}"
            if self.size and other.size and self.size != other.size:
                return f"'{self.name}' at {max(self.size)} px, and not {max(other.size)} px"
            if self.name == other.name:
                return f"'{self.name}' with other weights, settings or pixel statistics"
            return f"the encoder '{self.name}'"
        if None not in (self.background, other.background) and self.background != other.background:
            return "transparent images on another background"
        in_order = list(range(len(self.band_names)))
        if self.band_names and other.band_names and positions(other.band_names, self.band_names) != in_order:
            return f"images with the bands {', '.join(self.band_names)}"
        return None


@dataclass(frozen=True, eq=False)
class FeatureDataset(Dataset):
    """A data set whose rows are feature vectors."""

    features: np.ndarray
    """[n, D] float32, all finite. A large matrix is mapped from its file."""
    root: str | None = None
    """The folder that the paths start from, if it is known."""
    encoder: EncoderStamp | None = None
    """``None`` for a file that does not record it, such as a user's own."""
    stored_hashes: np.ndarray | None = None
    """The content hashes of the images that these rows stand for, if they were recorded."""
    stored_copy_keys: np.ndarray | None = None
    """What ``copy_keys`` gave for those images, if that was recorded."""
    stored_properties: np.ndarray | None = None
    """What ``file_properties`` gave for them, if that was recorded."""
    stored_signatures: np.ndarray | None = None
    """The same for ``signatures``."""
    seen: np.ndarray | None = None
    """[n] of ``Seen``: how the encoder was trained on them, if that was recorded."""

    def subset(self, indices: Sequence[int] | np.ndarray) -> Self:
        rows = np.asarray(indices, dtype=np.int64)
        return replace(
            super().subset(rows),
            features=rows_of(self.features, rows),
            stored_hashes=self.content_hashes[rows],
            stored_copy_keys=None if self.stored_copy_keys is None else self.stored_copy_keys[rows],
            stored_properties=None if self.stored_properties is None else self.stored_properties[rows],
            stored_signatures=None if self.stored_signatures is None else self.stored_signatures[rows],
            seen=None if self.seen is None else self.seen[rows],
        )

    @cached_property
    def content_hashes(self) -> np.ndarray:
        return _row_hashes(self.features) if self.stored_hashes is None else self.stored_hashes

    def copy_keys(self) -> np.ndarray:
        return self.content_hashes if self.stored_copy_keys is None else self.stored_copy_keys

    def signatures(self) -> np.ndarray:
        return super().signatures() if self.stored_signatures is None else self.stored_signatures

    def file_properties(self) -> np.ndarray:
        return super().file_properties() if self.stored_properties is None else self.stored_properties

    def content_fingerprint(self) -> str:
        # The content hashes may be those of the images, which every encoder's features share.
        content = hashlib.blake2b(super().content_fingerprint().encode(), digest_size=12)
        for piece in row_pieces(self.features):
            content.update(np.ascontiguousarray(piece).data)
        return content.hexdigest()


def features_in_memory(features: np.ndarray, names: Sequence[str] | None = None) -> FeatureDataset:
    """Return a matrix [n, D] from Python as a data set without labels."""
    nothing = [None] * len(features)
    return FeatureDataset(
        name="matrix",
        paths=names or [str(row) for row in range(len(features))],
        labels=nothing,
        groups=nothing,
        splits=nothing,
        skipped=[],
        features=checked_features("DATA", features),
    )


def checked_features(path: Path | str, features: np.ndarray) -> np.ndarray:
    if features.ndim != 2 or not features.size or features.dtype.kind not in "buif":
        raise FewsightError(
            f"In {path}, 'features' is {features.dtype} of shape {list(features.shape)}. "
            "It must be numbers of shape [images, dimensions]."
        )
    if features.dtype != np.float32 or not features.flags.c_contiguous:
        with np.errstate(over="ignore"):
            features = stacked(
                (np.ascontiguousarray(each, np.float32) for each in row_pieces(features)), len(features)
            )
    is_finite = np.concatenate([np.isfinite(piece).all(axis=1) for piece in row_pieces(features)])
    bad = np.flatnonzero(~is_finite).tolist()
    if bad:
        raise FewsightError(
            f"In {path}, 'features' has NaN or infinite values in {counted(len(bad), 'row')} "
            f"({examples(bad)}, counted from 0). Fix or remove them."
        )
    return features


def _row_hashes(features: np.ndarray) -> np.ndarray:
    # Adding zero turns -0.0 into 0.0, so that equal rows are equal bytes.
    pieces = (piece + np.float32(0) for piece in row_pieces(features))
    hashes = (b"".join(hashlib.sha256(row).digest()[:8] for row in piece) for piece in pieces)
    return np.frombuffer(b"".join(hashes), "<u8").astype(np.uint64)
