"""All randomness derives from the seed and a purpose, so nothing depends on what ran before."""

import hashlib

import numpy as np


def derive_seed(seed: int, *purpose: str | int) -> int:
    """Return an independent 63-bit seed for a purpose, such as ``("views", step)``."""
    digest = hashlib.blake2b(repr((int(seed), *map(str, purpose))).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def numpy_generator(seed: int, *purpose: str | int) -> np.random.Generator:
    """Return an independent NumPy generator for a purpose."""
    return np.random.default_rng(derive_seed(seed, *purpose))
