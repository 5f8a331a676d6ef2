"""What every frozen encoder offers. Members have defaults, so that no caller asks for an encoder's kind."""

import copy
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Self, TypeAlias

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.feature_blocks import FeatureBlock
from fewsight.core.messages import notify, progress
from fewsight.core.outputs import write_json
from fewsight.core.run_folder import ENCODER_FILE
from fewsight.data.dataset import Dataset
from fewsight.data.feature_dataset import EncoderStamp, FeatureDataset
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.image_table import ImageTable
from fewsight.data.io.cache import cache_is_off
from fewsight.data.io.large_arrays import stacked
from fewsight.data.reading import reading_of
from fewsight.data.transforms.windows import window_counts
from fewsight.encoders.feature_cache import cached_features
from fewsight.encoders.preprocessing import Preprocessing, describe_view

if TYPE_CHECKING:
    import torch

    from fewsight.nn.backbone import Encoded

BASELINES = ("random", "pixels", "gaussian", "classical")
DEFAULT_MODELS = (
    "facebook/dinov2-small",
    "timm/resnet18.a1_in1k",
    "facebook/dinov2-base",
    "google/vit-base-patch16-224",
)
"""In order of what they usually give for their cost. None is gated."""
DEFAULT_BASELINES = ("random", "classical", "pixels")
"""Those that are scored beside the default models."""
EACH_CHANNEL = "@channels"
POOLED_PATCHES = "@patches"
DEFAULT_CHANNEL_FORMS = 2
"""How many of the default models are also tried on each channel. The others would take too long."""

Precision: TypeAlias = Literal["fp32", "bf16", "fp16", "int8"]
Pooling: TypeAlias = Literal["cls", "mean", "head"]
POOLINGS: dict[Pooling, str] = {
    "cls": "class token",
    "mean": "mean of the patch tokens",
    "head": "the model's own pooled output",
}

# One probe reads the token map once, and it is hundreds of times as large as the pooled features.
_UNCACHED_LAYERS = ("tokens",)


def sees_each_channel(spec: str) -> bool:
    """Tell whether a spec such as ``facebook/dinov2-small@channels`` asks for features of each channel."""
    return spec.endswith(EACH_CHANNEL) and not Path(spec).expanduser().exists()


def pools_patches(spec: str) -> bool:
    """Tell whether a spec such as ``facebook/dinov2-small@patches`` asks for the unusual patches."""
    return spec.endswith(POOLED_PATCHES) and not Path(spec).expanduser().exists()


def split_pooling(spec: str) -> tuple[str, Pooling | None]:
    """Split a spec such as ``facebook/vit-mae-base@mean`` into the model's name and the pooling, if any."""
    spec = spec.removesuffix(EACH_CHANNEL) if sees_each_channel(spec) else spec
    spec = spec.removesuffix(POOLED_PATCHES) if pools_patches(spec) else spec
    for pooling in POOLINGS:
        if spec.endswith(f"@{pooling}") and not Path(spec).expanduser().exists():
            return spec.removesuffix(f"@{pooling}"), pooling
    return spec, None


def absolute_spec(spec: str) -> str:
    """Return a spec that names the same encoder from any working directory."""
    name = split_pooling(spec)[0]
    folder = Path(name).expanduser()
    if spec in BASELINES or not folder.exists():
        return spec
    return f"{folder.resolve()}{spec.removeprefix(name)}"


class NotFiniteError(FewsightError):
    """An encoder gave features that are infinite or not a number."""


class Encoder:
    """Turns images into features, and never changes once it is made.

    A subclass gives ``kind``, ``name``, ``width``, :meth:`fingerprint` and :meth:`batches`. To be stored
    with a predictor, it also gives :meth:`save` and :meth:`load`, and has an entry in ``ENCODERS``.
    """

    kind: ClassVar[str]
    """Its key in ``ENCODERS``."""
    name: str
    """As shown in result rows."""
    width: int
    """Of the pooled features."""
    layers: tuple[str, ...] = ("pooled",)
    """What it can give, out of ``pooled`` [n, D], ``patches`` [n, h, w, D], ``last4`` (the pooled features
    of the last four blocks, side by side), ``tokens`` [n, N, D] (what an attentive probe reads) and
    ``multilayer`` (the pooled features, and after them the means of a few earlier layers)."""
    inner_widths: tuple[int, ...] = ()
    """Of the earlier layers in ``multilayer``."""
    channels: int = 1
    """How many channels it sees one by one, each with an equal share of every layer."""
    keeps_spots: bool = False
    """Whether its features are those of unusual places. Windows are then joined by their maximum."""
    blocks: tuple[FeatureBlock, ...] = ()
    """Where its pooled features are joined from several layers: what each contributes."""
    preprocessing: Preprocessing | None = None
    """``None`` if it reads no pixels, or reads them in several ways."""
    precision: Precision = "fp32"
    parameter_count: int = 0
    flops: float = 0.0
    """For the pooled features of one image."""
    pooling: Pooling | None = None
    """Of a pretrained model as it was published."""

    image_table: ImageTable = ImageTable.empty()
    """The images that it, its start or its teacher learned from, as far as fewsight trained them."""
    pretrained_sources: tuple[str, ...] = ()
    """The pretrained models that it is, started from or was taught by."""

    has_changed: bool = False
    """Whether its code no longer gives the features that it gave when it was stored."""

    is_baseline: bool = False
    is_cached: bool = True
    is_trainable: bool = False
    """Whether it is wholly in a form of ours, which can be trained, stored and exported."""
    can_be_quantised: bool = False
    """Whether it has an int8 form on its device, given ONNX Runtime."""
    reads_images: bool = True
    """False if it stands for features that were made elsewhere."""
    takes_views: bool = False
    """Whether it has :meth:`encode_views` and :meth:`features_of_views`."""
    needs_centring: bool = False
    """True if its values are all positive, so that cosines between them say little until they are centred."""
    needs_references: bool = False
    """True if its rows end in histograms, which a head turns into distances to each class's reference."""
    whitening_power: float = 0.0
    saliency_kind: str = ""
    """What :meth:`saliency` shows: ``attention`` or ``activation``."""

    @property
    def view(self) -> str:
        """What it sees of an image, in words, or nothing if it has no single way."""
        preprocessing = self.preprocessing
        return "" if preprocessing is None else describe_view(preprocessing.fit, preprocessing.size)

    @property
    def parts(self) -> "tuple[Encoder, ...]":
        """The encoders that it is made of. All but a fusion are their own only part."""
        return (self,)

    @property
    def single(self) -> "Encoder":
        """The part that stands for it wherever one network is needed."""
        return self

    def fingerprint(self) -> str:
        """Return a hash of the weights, settings and precision, which keys the cache of features."""
        raise NotImplementedError

    def batches(
        self, images: ImageDataset, layers: Sequence[str] = ("pooled",)
    ) -> Iterator[dict[str, np.ndarray]]:
        """Yield these layers by name, for one batch of ``images`` after another, in order."""
        raise NotImplementedError

    def features(self, dataset: Dataset, layer: str = "pooled") -> np.ndarray:
        """Return one layer for every row of ``dataset``, as finite float32.

        Only images that are new to the cache are embedded, and a large result stays on disk. A data set
        that already holds features is checked to come from this encoder.
        """
        if isinstance(dataset, FeatureDataset):
            return self._given_features(dataset, layer)
        assert isinstance(dataset, ImageDataset)
        if not len(dataset) or not self.is_cached or cache_is_off() or layer in _UNCACHED_LAYERS:
            return self.embed(dataset, layer)
        return cached_features(
            self.cache_entry(layer), self.as_read(dataset), lambda new: self._checked_batches(new, layer)
        )

    def cache_entry(self, layer: str) -> str:
        """Return the name under which the cache keeps this layer."""
        return f"{self.kind} {self.fingerprint()} {layer}"

    def as_read(self, images: ImageDataset) -> ImageDataset:
        """Return the images with the bands and on the scale that it reads."""
        return images if self.preprocessing is None else self.preprocessing.adapt(images)

    def embed(self, images: ImageDataset, layer: str = "pooled") -> np.ndarray:
        """Return what :meth:`features` does, without reading or filling the cache of features."""
        if not len(images):
            return np.zeros((0, self.width), dtype=np.float32)
        return stacked(self._checked_batches(images, layer), len(images))

    def _checked_batches(self, images: ImageDataset, layer: str) -> Iterator[np.ndarray]:
        if layer not in self.layers:
            raise FewsightError(
                f"The encoder '{self.name}' has no layer '{layer}', only {', '.join(self.layers)}. "
                "Name a network, such as facebook/dinov2-small."
            )
        done = 0
        with progress(f"Embedding with {self.name}", len(images)) as advance:
            batches = (np.asarray(each[layer], dtype=np.float32) for each in self.batches(images, (layer,)))
            for batch in self._by_image(batches, images):
                is_finite = np.isfinite(batch).reshape(len(batch), -1).all(axis=1)
                if not is_finite.all():
                    fix = "Its weights have diverged: train again with a lower optim.lr."
                    if self.precision != "fp32":
                        fix = f"They may not fit in {self.precision}: use --precision fp32."
                    raise NotFiniteError(
                        f"The encoder '{self.name}' gives non-finite features for images such as "
                        f"{images.paths[done + int(is_finite.argmin())]}. {fix}"
                    )
                yield batch
                done += len(batch)
                advance(len(batch))

    def _by_image(self, batches: Iterator[np.ndarray], images: ImageDataset) -> Iterator[np.ndarray]:
        """Join the rows of each image's windows, which no batch shares with another image."""
        if self.preprocessing is None or self.preprocessing.fit != "windows":
            yield from batches
            return
        for count in window_counts(images.sizes, self.preprocessing.size).tolist():
            parts = [next(batches)]
            while sum(map(len, parts)) < count:
                parts.append(next(batches))
            yield (np.max if self.keeps_spots else np.mean)(np.concatenate(parts), axis=0, keepdims=True)

    def _given_features(self, dataset: FeatureDataset, layer: str) -> np.ndarray:
        """Refuse features that another encoder made. On those a head is confident and wrong."""
        if layer != "pooled":
            raise FewsightError(
                f"{dataset.name} holds pooled features, and not the layer '{layer}'. Give the images."
            )
        expected = self.stamp()
        if dataset.encoder is None or expected is None:
            notify(
                f"It is not recorded whether {dataset.name} and the model come from the same encoder. If "
                "they do not, the results mean nothing.",
                kind="the encoder of the features could not be checked",
            )
        elif difference := dataset.encoder.difference_from(expected):
            fix = "Give the images themselves" if self.reads_images else "Embed the images with that encoder"
            raise FewsightError(
                f"The features in {dataset.name} come from {difference}, which is not what the model was "
                f"fitted on ('{expected.name}'). {fix}."
            )
        return dataset.features

    def stamp(self, images: ImageDataset | None = None) -> EncoderStamp | None:
        """Return the record by which a file of features is later checked to come from this encoder.

        It says how ``images`` were read or, without any, how the training images were.
        """
        fingerprint, *aliases = self._equivalent_fingerprints()
        preprocessing = self.preprocessing
        if preprocessing is None:
            return EncoderStamp(name=self.name, fingerprint=fingerprint, aliases=tuple(aliases))
        reading = preprocessing.scaling.reading if images is None else reading_of(preprocessing.adapt(images))
        return EncoderStamp(
            name=self.name,
            fingerprint=fingerprint,
            aliases=tuple(aliases),
            fit=preprocessing.fit,
            size=preprocessing.size,
            background=None if reading is None else reading.background,
            band_names=() if reading is None else reading.band_names,
        )

    def _equivalent_fingerprints(self) -> list[str]:
        """Return fingerprints for a stamp. Encoders that share one give interchangeable features."""
        return [self.fingerprint()]

    def renamed(self, name: str, is_cached: bool | None = None) -> Self:
        """Return a copy under another name. Turn ``is_cached`` off for one that is used only once."""
        other = copy.copy(self)
        vars(other).update(name=name, is_cached=self.is_cached if is_cached is None else is_cached)
        return other

    def with_precision(self, precision: Precision) -> Self:
        """Return a copy that computes in ``precision``, or this encoder if that would be no faster.

        ``fp32`` gives back the encoder that a copy was made from.
        """
        return self

    def runtime_graph(self) -> bytes | None:
        """Return the ONNX model from one image to ``multilayer``, or else ``pooled``, if quick to write."""
        return None

    def whitened(self, images: ImageDataset, power: float) -> Self:
        """Return a copy whose whitening is fitted on a sample of ``images``, or has none at ``power`` 0."""
        if power:
            raise FewsightError(f"The features of {self.name} cannot be whitened. Set whiten=0.")
        return self.unwhitened()

    def unwhitened(self) -> Self:
        """Return this encoder without any whitening."""
        return self

    def inverse_whitening(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the matrix and offset with which ``(features - offset) @ matrix.T`` undoes any whitening."""
        return None

    def untrained(self, images: ImageDataset, seed: int, name: str) -> "Encoder | None":
        """Return what it would be untrained, if fewsight trained it.

        Its batch-norm statistics are fitted on ``images``, and so is a whitening like this one's.
        """
        return None

    def fitted_statistics(self) -> list[float]:
        """Return what a baseline took from its images, which its name and seed cannot bring back."""
        return []

    def with_statistics(self, values: Sequence[float]) -> Self:
        """Return a copy that has what :meth:`fitted_statistics` gave."""
        return self

    def saliency(self, images: ImageDataset) -> np.ndarray | None:
        """Return [n, N]: how much each patch, in raster order, adds to the pooled features, if known."""
        return None

    def evidence(self, pixels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return [n, h, w]: what each place of these windows adds to their features times ``weights``.

        The weights are those of ``multilayer`` if there are enough of them, and else of ``pooled``.
        """
        raise NotImplementedError

    def encode_views(self, views: "torch.Tensor") -> "Encoded":
        """Return the pooled features and patch tokens of ``views`` [B, bands, H, W] in 0..1, of any size."""
        raise self._takes_no_views()

    def features_of_views(
        self,
        images: ImageDataset,
        layer: str,
        view: Callable[["torch.Tensor"], "torch.Tensor"],
        source_size: int,
    ) -> np.ndarray:
        """Return ``layer`` for a ``view`` of each image, which is cut from it at ``source_size``."""
        raise self._takes_no_views()

    def _takes_no_views(self) -> FewsightError:
        return FewsightError(f"{self.name} cannot embed augmented views. Name a network that takes images.")

    def module(self, layer: str = "pooled") -> "torch.nn.Module":
        """Return the network from preprocessed images [B, C, H, W] to ``pooled`` or ``multilayer``."""
        raise FewsightError(
            f"'{self.name}' is not a network that takes a stack of images. Use SklearnEncoder or embed for "
            "its features."
        )

    def write_onnx(self, path: Path) -> None:
        """Write the graph from ``pixel_values``, as its preprocessing gives them, to ``features``."""
        raise FewsightError(f"{self.name} has no ONNX graph. Export a model whose encoder is a network.")

    def settings(self) -> dict[str, Any]:
        """Return the JSON values that :meth:`save` writes beside the kind."""
        return {}

    def save(self, folder: Path) -> None:
        """Write all that :meth:`load` needs into ``folder``."""
        write_json(folder / ENCODER_FILE, {"kind": self.kind, **self.settings()})

    @classmethod
    def load(cls, folder: Path, device: "str | torch.device") -> Self:
        """Return the encoder that :meth:`save` wrote."""
        raise NotImplementedError


ENCODERS: dict[str, type[Encoder]] = {}
"""The classes of stored encoders, by kind. Each adds itself in its own module, which may import PyTorch."""
