"""The record of how a set is read, and the steps from a decoded image to that form."""

import hashlib
from dataclasses import dataclass

from fewsight.core.config import Config
from fewsight.data.value_ranges import ValueRange


class Reading(Config):
    """What has to be known of a set to read other images like it."""

    background: int | None = None
    """The grey level under transparent pixels, or ``None`` if no image had any."""
    band_names: tuple[str, ...] = ()
    ranges: tuple[ValueRange, ...] = ()
    """One for each way in which its images are stored, the commonest first."""


@dataclass(frozen=True)
class Conversion:
    """How the images of one source are read."""

    applies_metadata: bool = True
    """Whether colour profiles, masks, scale and offset are applied. Models of version 0.1.0 have them off."""
    background: int | None = None
    band_names: tuple[str, ...] = ()
    """The bands to take, in this order. With none, each file's bands are taken as they lie."""
    gains: tuple[float, ...] = ()
    """A factor on nominal values, for each of the source's ranges."""

    @property
    def key(self) -> str:
        """A short name for the cache, which is empty if the images stay as they were decoded."""
        is_plain = self.applies_metadata and self.background in (None, 255) and not self.band_names
        if is_plain and set(self.gains) <= {1}:
            return ""
        return hashlib.sha256(ascii(self).encode()).hexdigest()[:16]
