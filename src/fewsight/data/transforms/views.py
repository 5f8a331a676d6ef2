"""Random views of a batch, made on its device with separate draws for every image, and users' own changes."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Annotated, Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field, PositiveFloat, model_validator
from torch.nn import functional

from fewsight.core.config import Config, ExtensibleConfig
from fewsight.core.errors import FewsightError
from fewsight.core.plugins import Registry
from fewsight.data.transforms import colour, geometry
from fewsight.data.transforms.geometry import on_some, to_device

Probability = Annotated[float, Field(ge=0, le=1)]
_Share = Annotated[float, Field(gt=0, le=1)]
_CROP_ATTEMPTS = 10
_MOST_VALUES_AT_ONCE = 2**19
_UNCHANGED = [[1.0], [0.0], [0.0]]


class ViewsConfig(ExtensibleConfig):
    """The table ``views`` of a recipe. The defaults are DINO's."""

    global_area: tuple[_Share, _Share] = (0.4, 1.0)
    local_area: tuple[_Share, _Share] = (0.05, 0.4)
    aspect: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    global_size: int = Field(0, ge=0)
    """For a convolutional backbone: train on crops of this side, smaller than the whole images that it
    will embed but at a like magnification. 0 is the backbone's size."""
    source_size: int = Field(0, ge=0)
    """The side that images are stored at for cropping; 0 takes their own, up to twice a global view's."""
    pad: float = Field(0.0, ge=0, le=1)
    """A black border added before cropping, as a share of the side."""
    local_crops: int = Field(0, ge=0)
    local_size: int = Field(32, ge=4)
    upsample_local: bool = False
    """Enlarge local crops to the backbone's size, in place of running it on fewer patches."""
    flip: Probability = 0.5
    quarter_turns: bool = False
    jitter: Probability = 0.8
    brightness: float = Field(0.4, ge=0)
    contrast: float = Field(0.4, ge=0)
    saturation: float = Field(0.2, ge=0)
    hue: float = Field(0.1, ge=0, le=0.5)
    grey: Probability = 0.2
    blur: tuple[Probability, Probability, Probability] = (1.0, 0.1, 0.5)
    """For the first global view, the second, and local views; so is ``solarise``."""
    blur_sigma: tuple[PositiveFloat, PositiveFloat] = (0.1, 2.0)
    solarise: tuple[Probability, Probability, Probability] = (0.0, 0.2, 0.0)

    @classmethod
    def table_types(cls) -> Mapping[str, type[Config]]:
        """Return the registered changes, each of which has a table of its own."""
        return VIEW_CHANGES

    @model_validator(mode="before")
    @classmethod
    def _plugins(cls, given: Any) -> Any:
        return cls.with_checked_tables(given)

    @model_validator(mode="after")
    def _ranges_rise(self) -> Self:
        for name in ("global_area", "local_area", "aspect", "blur_sigma"):
            low, high = getattr(self, name)
            if low > high:
                raise ValueError(f"{name} must be [lowest, highest]")
        return self

    def global_views(self, size: int, count: int) -> list["View"]:
        """Return ``count`` large crops for a backbone of this size."""
        size = self.global_size or size
        return [
            View(self, size, size, self.global_area, self.blur[i], self.solarise[i]) for i in range(count)
        ]

    def local_views(self, size: int) -> list["View"]:
        """Return the small crops for a backbone of this size."""
        view = View(self, self.local_size, self.local_size, self.local_area, self.blur[2], self.solarise[2])
        if self.upsample_local:
            view = replace(view, output_size=self.global_size or size)
        return [view] * self.local_crops


@dataclass(frozen=True)
class View:
    """Crop, flip, turn, jitter, greyscale, blur, solarise and any plugins' changes, in that order."""

    version: ClassVar[int] = 1
    """Raise it whenever the same settings and draws come to give other views."""

    config: ViewsConfig
    crop_size: int
    output_size: int
    area: tuple[float, float]
    blur: float
    solarise: float

    def __call__(
        self, images: torch.Tensor, rng: np.random.Generator, count: int = 0, rows: slice = slice(None)
    ) -> torch.Tensor:
        """Turn ``images`` [B, C, S, S] into views [B, C, output_size, output_size], both in 0..1.

        If they are ``rows`` of a batch of ``count``, they get the draws that they would get within it.
        """
        return make_views([self], images, [rng], count, rows)[0]

    def draw(self, rng: np.random.Generator, count: int, side: int, is_colour: bool) -> "Draws":
        """Draw every built-in choice for ``count`` images of this ``side``, which includes any border."""
        config = self.config

        def chosen(probability: float) -> np.ndarray:
            return rng.random(count) < probability

        boxes = draw_boxes(rng, count, side, self.area, config.aspect)
        flips = chosen(config.flip)
        turns = rng.integers(4, size=count) if config.quarter_turns else np.zeros(count, int)
        blends, hues, hue_turns = draw_jitter(rng, chosen(config.jitter), config, is_colour)
        if config.grey and is_colour:
            greyscale = np.where(chosen(config.grey), [[0.0], [1.0], [0.0]], _UNCHANGED)
            blends = np.concatenate([blends, greyscale[None]])
        sigmas = rng.uniform(*config.blur_sigma, count) * chosen(self.blur)
        return Draws(
            boxes, flips, turns, np.moveaxis(blends, 2, 0), hues, hue_turns, sigmas, chosen(self.solarise)
        )


class Draws(NamedTuple):
    """The random choices of a view. The first axis of each is the image."""

    boxes: np.ndarray
    flips: np.ndarray
    turns: np.ndarray
    blends: np.ndarray
    hues: np.ndarray
    hue_turns: np.ndarray
    sigmas: np.ndarray
    solarised: np.ndarray


def make_views(
    views: Sequence[View],
    images: torch.Tensor,
    rngs: Sequence[np.random.Generator],
    count: int = 0,
    rows: slice = slice(None),
) -> list[torch.Tensor]:
    """Return what each view gives with its own generator.

    Small views of one size are changed in one pass, as starting an operation then takes longer than doing it.
    """
    made: list[torch.Tensor] = []
    for (_, size), run in groupby(
        zip(views, rngs, strict=True), lambda pair: (pair[0].config, pair[0].crop_size)
    ):
        pairs = list(run)
        at_once = max(1, _MOST_VALUES_AT_ONCE // (len(images) * images.shape[1] * size**2))
        for start in range(0, len(pairs), at_once):
            made += _in_one_pass(pairs[start : start + at_once], images, count or len(images), rows)
    return made


def _in_one_pass(
    pairs: Sequence[tuple[View, np.random.Generator]], images: torch.Tensor, count: int, rows: slice
) -> Iterator[torch.Tensor]:
    config, size = pairs[0][0].config, pairs[0][0].crop_size
    border = round(config.pad * images.shape[-1])
    if border:
        images = functional.pad(images, (border,) * 4)
    each = [view.draw(rng, count, images.shape[-1], images.shape[1] == 3) for view, rng in pairs]
    crops = [geometry.resized_crop(images, own.boxes[rows], size, own.flips[rows]) for own in each]
    drawn = Draws(*(np.concatenate([part[rows] for part in parts]) for parts in zip(*each, strict=True)))

    views = geometry.quarter_turn(torch.cat(crops) if len(crops) > 1 else crops[0], drawn.turns)
    views = _recoloured(views, np.moveaxis(drawn.blends, 0, 2), drawn.hues, drawn.hue_turns)
    radius = math.ceil(3 * config.blur_sigma[1])
    views = on_some(views, drawn.sigmas > 0, lambda some, at: geometry.blur(some, drawn.sigmas[at], radius))
    views = on_some(views, drawn.solarised, lambda some, _: colour.solarise(some))
    for (view, rng), own in zip(pairs, views.split(len(images)), strict=True):
        # Last, so that switching a plugin on leaves every other draw as it was.
        for change in config.tables.values():
            own = changed(change, own, rng, count, rows)
        yield geometry.resize(own, view.output_size)


def draw_jitter(
    rng: np.random.Generator, is_chosen: np.ndarray, config: ViewsConfig, is_colour: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Draw brightness, contrast, saturation and hue, in a random order for each chosen image.

    Returns:
        The weights of each blend [turns, 3, B]; the hue shifts [B]; and how many blends precede each shift.
    """
    count = len(is_chosen)
    # Saturation and hue mean nothing unless the bands are red, green and blue.
    changes = [
        (config.brightness, (0, 0)),
        (config.contrast, (0, 1)),
        (config.saturation if is_colour else 0.0, (1, 0)),
    ]
    changes = [change for change in changes if change[0] and config.jitter]
    blends = np.empty((len(changes), 3, count))
    for weights, (strength, towards) in zip(blends, changes, strict=True):
        weights[0] = np.where(is_chosen, rng.uniform(max(0.0, 1 - strength), 1 + strength, count), 1)
        weights[1:] = np.outer(towards, 1 - weights[0])
    order = rng.random((len(changes), 1, count)).argsort(axis=0)
    hues = rng.uniform(-config.hue, config.hue, count) * is_chosen * is_colour
    return np.take_along_axis(blends, order, axis=0), hues, rng.integers(len(changes) + 1, size=count)


def _recoloured(
    views: torch.Tensor, blends: np.ndarray, hues: np.ndarray, hue_turns: np.ndarray
) -> torch.Tensor:
    def shifted(some: torch.Tensor, at: np.ndarray | slice) -> torch.Tensor:
        return colour.hue(some, geometry.like(some, hues[at, None, None, None]))

    weights = geometry.like(views, blends[..., None, None, None])
    for turn in range(len(blends) + 1):
        views = geometry.on_some(views, (hue_turns == turn) & (hues != 0), shifted)
        if turn < len(blends):
            views = colour.blend(views, *weights[turn])
    return views


def draw_boxes(
    rng: np.random.Generator, count: int, side: int, area: tuple[float, float], aspect: tuple[float, float]
) -> np.ndarray:
    """Draw [count, 4] top, left, height and width: the first of ten tries that fits, or the whole image."""
    areas = side**2 * rng.uniform(*area, (count, _CROP_ATTEMPTS))
    ratios = np.exp(rng.uniform(math.log(aspect[0]), math.log(aspect[1]), (count, _CROP_ATTEMPTS)))
    shapes = np.sqrt(np.stack([areas / ratios, areas * ratios], axis=-1)).round().astype(np.int64)
    fits = (shapes.min(axis=-1) >= 1) & (shapes.max(axis=-1) <= side)
    shapes = np.where(fits.any(axis=1)[:, None], shapes[np.arange(count), fits.argmax(axis=1)], side)
    return np.hstack([rng.integers(side - shapes + 1), shapes])


class ViewChange(Config):
    """A random change to every view, after the built-in ones. Its fields are the table ``views.NAME``."""

    name: ClassVar[str]
    probability: float = Field(1.0, ge=0, le=1)
    """The share of images that it is applied to."""

    def draw(self, count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
        """Draw every random choice for ``count`` images. The first axis of each is the image."""
        return {}

    def apply(self, images: torch.Tensor, drawn: dict[str, torch.Tensor]) -> torch.Tensor:
        """Change float32 ``images`` [B, C, S, S] in 0..1 as ``drawn`` says, without drawing anything."""
        raise NotImplementedError


VIEW_CHANGES: Registry[type[ViewChange]] = Registry("view")


def changed(
    change: ViewChange, views: torch.Tensor, rng: np.random.Generator, count: int, rows: slice
) -> torch.Tensor:
    """Apply a change to ``rows`` of a batch of ``count``, with the draws that they would get within it."""
    is_chosen = rng.random(count) < change.probability
    drawn = change.draw(count, rng)
    for name, values in drawn.items():
        if np.shape(values)[:1] != (count,):
            raise FewsightError(
                f"The view {change.name} drew '{name}' with shape {list(np.shape(values))} for {count} "
                "images. Make the image its first axis."
            )

    def apply(some: torch.Tensor, at: np.ndarray | slice) -> torch.Tensor:
        own = {name: to_device(_as_float32(values[rows][at]), some.device) for name, values in drawn.items()}
        result = change.apply(some.float(), own)
        if getattr(result, "shape", None) != some.shape:
            raise FewsightError(
                f"The view {change.name} must return a tensor of the shape that it was given, "
                f"{list(some.shape)}. Fix its apply."
            )
        return result.to(some.dtype)

    return on_some(views, is_chosen[rows], apply)


def _as_float32(values: Any) -> np.ndarray:
    return values.astype(np.float32) if values.dtype == np.float64 else values
