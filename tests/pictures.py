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
