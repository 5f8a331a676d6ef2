"""Small made-up image sets."""

import numpy as np
from PIL import Image, ImageDraw

TINTS = {"miner": (60, 0, 0), "rust": (0, 60, 0), "phoma": (0, 0, 60), "blight": (-50, -50, -50)}


def striped(rng, kind, side=24, bands=3):
    """Noisy stripes whose spacing and strongest band depend on ``kind``; [side, side, bands] uint8."""
    wave = np.sin(np.arange(side) * (kind + 1) * 0.5 + rng.uniform(0, 6))[:, None, None]
    pixels = 100 + 40 * wave + rng.normal(0, 15, (side, side, bands))
    pixels[..., kind % bands] += 50
    return pixels.clip(0, 255).astype(np.uint8)


def write_class_folders(root, classes=("ash", "beech", "cedar"), per_class=12, side=24, seed=0):
    rng = np.random.default_rng(seed)
    for kind, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for index in range(per_class):
            Image.fromarray(striped(rng, kind, side)).save(root / name / f"{index:03}.png")
    return root


def write_vtab_task(folder, category=None):
    """Three classes, of which the training list lacks one."""
    rng = np.random.default_rng(list(folder.name.encode()))
    (folder / "images").mkdir(parents=True)
    for part, kinds in (("train800", [0, 1] * 6), ("val200", [0, 1, 2, 2, 2, 2]), ("test", [0, 1, 2] * 3)):
        for number, kind in enumerate(kinds):
            Image.fromarray(striped(rng, kind, 16)).save(folder / f"images/{part}-{number}.png")
        (folder / f"{part}.txt").write_text(
            "".join(f"images/{part}-{n}.png {kind}\n" for n, kind in enumerate(kinds))
        )
    if category:
        (folder / "category.txt").write_text(category)


def photograph(rng, side=64, bands=3):
    """Clouds with detail at every scale, as photographs have; [side, side, bands] uint8."""
    frequency = np.hypot(*np.meshgrid(np.fft.fftfreq(side), np.fft.fftfreq(side))) + 2 / side
    noise = rng.normal(size=(1, side, side)) + 0.3 * rng.normal(size=(bands, side, side))
    clouds = np.fft.ifft2(np.fft.fft2(noise) / frequency**1.3).real.transpose(1, 2, 0)
    return (120 + 40 * (clouds - clouds.mean()) / clouds.std()).clip(0, 255).astype(np.uint8)


def with_noise(rng, pixels, sigma):
    return (pixels + rng.normal(0, sigma, pixels.shape)).round().clip(0, 255).astype(np.uint8)


def write_leaves(folder, counts, seed):
    """Class folders of photographs that differ in tint, which even a tiny model tells apart."""
    rng = np.random.default_rng(seed)
    for name, count in counts.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(count):
            pixels = with_noise(rng, 50 + photograph(rng, 32) / 2 + TINTS[name], 2)
            Image.fromarray(pixels).save(folder / name / f"{seed}-{number}.png")
    return folder


def with_object(rng, background, size=5, noise=3):
    """A frame of a fixed camera: ``background``, with a small square of some colour somewhere on it."""
    frame = background.copy()
    top, left = rng.integers(len(frame) - size, size=2)
    frame[top : top + size, left : left + size] = rng.integers(2, size=frame.shape[2]) * 200 + 20
    return with_noise(rng, frame, noise)


def shape(rng, kind, side=48, noise=8):
    """A disc, a square or a triangle of about one size near the centre of a plain, noisy ground."""
    image = Image.new("RGB", (side, side), (60, 60, 60))
    x, y = rng.uniform(0.4, 0.6, 2) * side
    corners = (40, 4, 3)[kind % 3]
    ImageDraw.Draw(image).regular_polygon((x, y, rng.uniform(0.2, 0.3) * side), corners, fill=(210, 190, 90))
    return with_noise(rng, np.asarray(image), noise)
