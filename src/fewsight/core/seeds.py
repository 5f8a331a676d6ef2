"""All randomness derives from the seed and a purpose, so nothing depends on what ran before."""

import hashlib

import numpy as np


def derive_seed(seed: int, *purpose: str | int) -> int:
    """An independent 63-bit seed for, say, ``("views", step)``."""
    digest = hashlib.blake2b(repr((int(seed), *map(str, purpose))).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def numpy_generator(seed: int, *purpose: str | int) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, *purpose))
