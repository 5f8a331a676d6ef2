"""How a model's training images were stored, and where a few of them lie. An export needs both."""

from pathlib import Path
from typing import Self

import numpy as np

from fewsight.core.records import read_record, write_record
from fewsight.core.results import Record
from fewsight.data.band_names import positions
from fewsight.data.dataset import Dataset
from fewsight.data.decoding.facts import Trait, having
from fewsight.data.decoding.picture import LARGEST_MEASUREMENT, Depth, Layers
from fewsight.data.decoding.projection import Projection
from fewsight.data.decoding.stacks import Channel
from fewsight.data.decoding.video import file_of
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.io.assembly import assemble
from fewsight.data.io.listing import Files, Listing
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.encoders.base import Encoder

_FILE = "training_files.json"
_EXAMPLES = 12


class RawForm(Record):
    """How the numbers in a file become the nominal values that an encoder reads."""

    type: str
    """NumPy's name for the type of the numbers."""
    bands: int
    scale: tuple[float, ...]
    offset: tuple[float, ...] = (0.0,)
    """A nominal value is the number times ``scale``, plus this. Each is for one band, or for all."""
    no_data: tuple[float | None, ...] = (None,)
    """What the files declare to mark no data, besides the usual markers."""
    band_order: tuple[int, ...] | None = None
    """The bands that the encoder reads, if not all as they lie."""
    is_eight_bit: bool = False
    """Whether the values are whole 255ths, and are rounded as such when they are resized."""
    z: Projection | None = None
    """How a z-stack becomes an image, if not by its maximum."""

    @classmethod
    def of(cls, images: ImageDataset) -> Self:
        """Return the form of ``images``, which are all stored alike and are read as an encoder reads them."""
        number, row = images.sample(1).places[0].tolist()
        part = images.parts[number]
        facts = part.decoded.facts[row]
        is_plain = facts["stored_depth"] == Depth.EIGHT and not part.decoded.is_cached
        # A user's data set is not asked again for what is known already.
        layers = None if is_plain else part.listed.listing.source.decode(row).layers
        layers = layers or Layers(part.decoded.pixels(row))
        type_name = "uint8" if facts["stored_depth"] == Depth.EIGHT else layers.colour.dtype.name

        conversion = part.conversion
        gain = conversion.gains[part.listed.usable.kinds[row]]
        calibration = layers.calibration if conversion.applies_metadata else None
        scale, offset = calibration or ((1 / Depth(facts["stored_depth"]).unit,), (0.0,))
        markers = layers.no_data if conversion.applies_metadata or type_name != "uint8" else ()
        source = part.listed.listing.source
        own_names = part.decoded.band_names[part.decoded.namings[row]]
        return cls(
            type=type_name,
            bands=int(part.decoded.facts["bands"][images.places[:, 1]].max()),
            scale=tuple(gain * value for value in scale),
            offset=tuple(gain * value for value in offset),
            no_data=tuple(map(_usable_marker, markers)) or (None,),
            band_order=positions(conversion.band_names, own_names) or None,
            is_eight_bit=(type_name == "uint8" and not calibration) if gain == 1 else part.dtype == np.uint8,
            z=source.z if isinstance(source, Files) else None,
        )

    @classmethod
    def assumed(cls, scaling: PixelScaling) -> Self:
        """Return the likeliest form of the images that ``scaling`` was fitted on."""
        values = scaling.reading.ranges[0] if scaling.reading else scaling.assumed_range()
        names = {Depth.EIGHT: "uint8", Depth.SIXTEEN: "int16" if values.least < 0 else "uint16"}
        return cls(
            type=names.get(values.depth, "float32"),
            bands=scaling.bands,
            scale=(1 / values.depth.unit,),
            is_eight_bit=values.depth == Depth.EIGHT,
        )


def _usable_marker(marker: float | None) -> float | None:
    """Drop NaN and the extremes of floats, which JSON cannot hold and which mean no data anyway."""
    return marker if marker is not None and abs(marker) < LARGEST_MEASUREMENT else None


class TrainingFiles(Record):
    """What an output folder records of the files that its model learned from."""

    form: RawForm
    """That of most of them."""
    others: int = 0
    """How many have another depth, scale or order of bands."""
    examples: tuple[str, ...] = ()
    """The whole paths of a few that have the usual form."""
    channels: tuple[tuple[Channel, ...], ...] = ()
    """For each of those, its files, if it has several."""

    @classmethod
    def of(cls, images: ImageDataset, scaling: PixelScaling) -> tuple[Self, ImageDataset]:
        """Return the record for a model with this ``scaling``, and the images that are its examples."""
        usual = _stored_alike(scaling.adapt(images))
        in_one_part = usual.subset(np.flatnonzero(usual.places[:, 0] == usual.places[0, 0]))
        examples = _varied(usual)
        files = [
            source.anchored(row) for source, row in filter(None, map(examples.files, range(len(examples))))
        ]
        record = cls(
            form=RawForm.of(in_one_part),
            others=len(images) - len(usual),
            examples=tuple(name for name, _ in files),
            channels=tuple(channels for _, channels in files),
        )
        return record, examples

    def present_examples(self) -> ImageDataset | None:
        """Return those of the examples that are still there."""
        pairs = zip(self.examples, self.channels or [()] * len(self.examples), strict=True)
        present = [(name, own) for name, own in pairs if Path(file_of(name)).is_file()]
        names = [name for name, _ in present]
        channels = {row: own for row, (_, own) in enumerate(present) if own}
        return (
            assemble("images", Listing(Files(Path(), names, channels, self.form.z), names)) if names else None
        )

    @classmethod
    def load(cls, folder: Path) -> Self | None:
        """Return the record in an output folder. One of release 0.1.0 has none."""
        return read_record(folder / _FILE, cls) if (folder / _FILE).exists() else None


def record_training_files(folder: Path, encoder: Encoder, images: Dataset) -> None:
    """Write the record of the ``images`` that a model with this encoder learned from."""
    preprocessing = encoder.parts[0].preprocessing
    if isinstance(images, ImageDataset) and len(images) and preprocessing is not None:
        record, _ = TrainingFiles.of(images, preprocessing.scaling)
        write_record(folder / _FILE, record)


def _stored_alike(images: ImageDataset) -> ImageDataset:
    """Return the largest set of images that share a depth, a scale and the names of their bands."""
    forms = np.empty(len(images), object)
    for number, part in enumerate(images.parts):
        is_here = images.places[:, 0] == number
        rows = images.places[is_here, 1]
        depths = part.decoded.facts["stored_depth"][rows]
        gains = np.array(part.conversion.gains)[part.listed.usable.kinds[rows]]
        # Names that the set does not go by, such as dates, make no difference.
        orders = [positions(part.conversion.band_names, names) or None for names in part.decoded.band_names]
        forms[is_here] = [
            f"{depth} {gain} {orders[naming]}"
            for depth, gain, naming in zip(depths, gains, part.decoded.namings[rows], strict=True)
        ]
    distinct, counts = np.unique(forms, return_counts=True)
    return images.subset(np.flatnonzero(forms == distinct[counts.argmax()]))


def _varied(images: ImageDataset) -> ImageDataset:
    """Return a few images, among them the extremes of size and shape, and any that take care to read."""
    images = images.sample(len(images))
    heights, widths = images.sizes.T
    facts = images.facts()
    extremes = [
        heights * widths,
        -heights * widths,
        heights / widths,
        widths / heights,
        facts["orientation"],
        -facts["bands"],
        *(having(facts, trait) for trait in (Trait.HAS_GAPS, Trait.CORRECTED, Trait.TRANSPARENT)),
    ]
    rows = [*(int(values.argmax()) for values in extremes), *range(min(len(images), _EXAMPLES))]
    return images.subset(list(dict.fromkeys(rows))[:_EXAMPLES])
