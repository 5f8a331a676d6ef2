"""Small made-up image sets."""

import numpy as np
from PIL import Image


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
