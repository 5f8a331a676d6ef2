"""The edits by which copies of a picture come about, applied to Pillow images."""

import io
from collections.abc import Callable

import numpy as np
from PIL import Image, ImageEnhance, ImageOps

Edit = Callable[[Image.Image, np.random.Generator], Image.Image]
_FILLS = ("black", "white", "reflected")
_FEWEST_PIXELS = 24


def unchanged(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return image


def resized(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    scale = max(rng.uniform(0.5, 0.9), _FEWEST_PIXELS / min(image.size))
    return image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BILINEAR)


def recompressed(image: Image.Image, rng: np.random.Generator, lowest: int = 40) -> Image.Image:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=int(rng.integers(lowest, 91)))
    return Image.open(file).convert(image.mode)


def shifted(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Move the image by up to 6% of each side."""
    shift = rng.uniform(-0.06, 0.06, 2) * image.size
    return _moved(image, 0, (round(shift[0]), round(shift[1])), rng.choice(_FILLS))


def cropped(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Cut up to 8% from each edge."""
    left, top, right, bottom = rng.uniform(0, 0.08, 4) * np.tile(image.size, 2)
    return image.crop((round(left), round(top), image.width - round(right), image.height - round(bottom)))


def turned(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Turn the image by up to 10 degrees."""
    return _moved(image, rng.uniform(-10, 10), (0, 0), rng.choice(_FILLS))


def brightened(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return ImageEnhance.Brightness(image).enhance(rng.uniform(1.05, 1.3))


def mirrored(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    return ImageOps.mirror(image)


def combined(image: Image.Image, rng: np.random.Generator) -> Image.Image:
    """Shift, crop or turn the image; then brighten, resize and recompress it."""
    image = (shifted, cropped, turned)[rng.integers(3)](image, rng)
    return recompressed(resized(brightened(image, rng), rng), rng, lowest=70)


def _moved(image: Image.Image, degrees: float, shift: tuple[int, int], fill: str) -> Image.Image:
    pixels = np.asarray(image)
    margin = max(image.size) // 4
    widths = [(margin, margin), (margin, margin), (0, 0)][: pixels.ndim]
    if fill == "reflected":
        padded = np.pad(pixels, widths, "reflect")
    else:
        padded = np.pad(pixels, widths, constant_values=255 if fill == "white" else 0)
    moved = Image.fromarray(padded).rotate(degrees, Image.Resampling.BILINEAR, translate=shift)
    return moved.crop((margin, margin, margin + image.width, margin + image.height))


EDITS: dict[str, tuple[Edit, Edit]] = {
    "resized": (unchanged, resized),
    "recompressed": (unchanged, recompressed),
    "shifted": (unchanged, shifted),
    "cropped": (unchanged, cropped),
    "turned": (unchanged, turned),
    "both turned": (turned, turned),
    "brightened": (unchanged, brightened),
    "mirrored": (unchanged, mirrored),
    "combined": (unchanged, combined),
}
"""What is done to each of the two images of a planted pair."""
