"""The 2-D check of "Automatic Data Curation for Self-Supervised Learning": how evenly 300 centres spread."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy import special

from benchmarks.harness import verdict
from fewsight.curation.hierarchy import CurationConfig, build_hierarchy
from fewsight.curation.points import Points

ARMS = {
    "300": ((300,), (1,)),
    "1500, 300": ((1500, 300), (1, 1)),
    "3000, 1000, 300": ((3000, 1000, 300), (1, 1, 1)),
    "3000, 1000, 300, resampled": ((3000, 1000, 300), (2, 2, 2)),
}
PUBLISHED = (0.340, 0.132, 0.081, 0.042)


def mixture(seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    modes = [
        rng.normal(centre, 0.5, (n, 2)) for centre, n in (((-1, -1), 7000), ((1, -1), 1000), ((0, 1), 500))
    ]
    return np.concatenate([*modes, rng.uniform(-3, 3, (500, 2))]).astype(np.float32)


def divergence_from_uniform(points: np.ndarray) -> float:
    """Of a Gaussian kernel density of bandwidth 0.5, on a grid over the square."""
    across, down = (np.exp(-2 * (np.arange(-3, 3, 0.02)[:, None] - column) ** 2) for column in points.T)
    density = across @ down.T
    return float(special.rel_entr(density / density.sum(), 1 / density.size).sum())


def flatness(levels: Sequence[int], resample: Sequence[int], seed: int) -> float:
    config = CurationConfig(levels=levels, resample=resample, fit_per_cluster=0)
    points = Points.centred(mixture(seed), torch.device("cpu"))
    return divergence_from_uniform(build_hierarchy(points, config, seed).top_centres)


def main() -> None:
    print(f"The data: {divergence_from_uniform(mixture(0)):.3f}")
    found = np.array([[flatness(*arm, seed) for seed in range(5)] for arm in ARMS.values()])
    for name, values, published in zip(ARMS, found, PUBLISHED, strict=True):
        print(
            f"{name}: {values.mean():.3f} ({values.min():.3f} to {values.max():.3f}); published {published}"
        )
    print(verdict(bool((np.diff(found, axis=0) < 0).all() and found[-1].max() <= 0.06)))


if __name__ == "__main__":
    main()
