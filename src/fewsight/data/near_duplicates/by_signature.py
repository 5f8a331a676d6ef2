"""Finding pairs that may be copies among too many images to index by keypoints.

Two images are a pair if their perceptual hashes agree in one whole band of bits, which sorting finds. That
takes in resized, recompressed and brightened copies, but not those that were moved, cropped or turned.
"""

import numpy as np

from fewsight.data.io.keyed_store import combined_keys
from fewsight.data.near_duplicates.candidates import Candidates

_SIDE = 16
_MOST_DIFFERING_BITS = 48
_PAIRS_AT_ONCE = 2**20


def _bands() -> np.ndarray:
    """Return [bands, 4] uint64 masks of 32 bits each, over the 16 x 16 frequencies of a hash."""
    rng = np.random.default_rng(0)
    # Low frequencies survive an edit best, so they are drawn more often.
    weights = 1 / (2 + np.add.outer(np.arange(_SIDE), np.arange(_SIDE))).ravel()
    bits = np.zeros((24, _SIDE**2), bool)
    for band in bits:
        band[rng.choice(_SIDE**2, 32, replace=False, p=weights / weights.sum())] = True
    return np.packbits(bits, axis=1).view(np.uint64)


def candidates_by_signature(signatures: np.ndarray) -> Candidates:
    """Return the pairs of close ``signatures`` [n, 32]. An image has at most two for each band."""
    words = np.ascontiguousarray(signatures).view(np.uint64)
    found = []
    for band in _bands():
        keys = combined_keys(*(words[:, word] & band[word] for word in range(len(band))))
        order = np.argsort(keys, kind="stable")
        places = np.flatnonzero(keys[order[1:]] == keys[order[:-1]])
        for some in np.array_split(places, len(places) // _PAIRS_AT_ONCE + 1):
            pairs = np.stack([order[some], order[some + 1]], axis=1)
            differing = np.bitwise_count(words[pairs[:, 0]] ^ words[pairs[:, 1]]).sum(axis=1)
            found.append(pairs[differing <= _MOST_DIFFERING_BITS])
    pairs = np.unique(np.concatenate(found), axis=0)
    return Candidates(pairs, np.tile(np.eye(3, dtype=np.float32), (len(pairs), 1, 1)))
