"""Recognising copies of images whose pixels are not at hand, by their perceptual hashes.

This finds resized, recompressed, brightened and mirrored copies, and quarter turns. Shifts, crops and other
turns change too many bits: they take the search on pixels.
"""

import numpy as np

_SIDE = 16
_BITS_IN_A_WORD = 64
_UNRELATED = 96
"""How many bits differ between a picture and the nearest of a few hundred unrelated ones."""
_IMAGES_TO_CALIBRATE_ON = 200
_LARGEST_FAMILY = 10
_CLOSEST_SHARE = 0.05
_SAFETY_FACTOR = 0.7
_LOWEST_BAR = 4
_SHARE_OF_A_COPIED_SET = 0.85


def are_copies_of(signatures: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return [n] bool: whether each of ``signatures`` [n, 32] is that of a copy of any of ``known`` [m, 32].

    A copy must be clearly closer to a known image than different known images are to each other. So
    look-alikes, such as the frames of one camera, are not taken for copies. Zeros match nothing.

    Where nearly all are copies, the whole set was saved again, and the rest count too: recompression can
    change the hash of a plain image beyond recognition.
    """
    is_copy = np.zeros(len(signatures), bool)
    known = np.unique(known[known.any(axis=1)], axis=0)
    rows = np.flatnonzero(signatures.any(axis=1))
    if not len(known) or not len(rows):
        return is_copy
    known_words = np.ascontiguousarray(_as_words(known)[:, 0].T)
    bar = _bar(known, known_words)
    if bar >= _LOWEST_BAR:
        is_copy[rows] = [_has_match(words, known_words, bar) for words in _as_words(signatures[rows])]
    if is_copy.mean() >= _SHARE_OF_A_COPIED_SET:
        is_copy[rows] = True
    return is_copy


def _has_match(words: np.ndarray, known_words: np.ndarray, bar: float) -> bool:
    # The last word, which no mirror changes, has about a quarter of the differing bits. It rules most out.
    differing = np.bitwise_count(words[:, -1, None] ^ known_words[-1]).min(axis=0)
    return bool((_distances(words, known_words[:, differing <= int(bar / 3) + 2]) < bar).any())


def _bar(known: np.ndarray, known_words: np.ndarray) -> float:
    """Return the number of differing bits under which two images of this kind are one picture."""
    nearest_others = []
    for words in _as_words(known[:: 1 + len(known) // _IMAGES_TO_CALIBRATE_ON]):
        neighbours = np.sort(np.append(_distances(words, known_words), _UNRELATED))[: _LARGEST_FAMILY + 1]
        # The image itself and its own copies stand out from the farthest of its neighbours.
        nearest_others.append(neighbours[3 * neighbours >= neighbours[-1]][0])
    return _SAFETY_FACTOR * float(np.quantile(nearest_others, _CLOSEST_SHARE))


def _as_words(signatures: np.ndarray) -> np.ndarray:
    """Return [n, 2, 4] uint64: each hash as it is and transposed, divided by the parity of its frequencies.

    Mirroring an image changes the sign of its odd frequencies, and so inverts whole words.
    """
    bits = np.unpackbits(signatures, axis=1).reshape(-1, _SIDE, _SIDE)
    both = np.stack([bits, bits.mT], axis=1)
    words = np.stack([both[..., down::2, across::2] for down in (0, 1) for across in (0, 1)], axis=2)
    return np.packbits(words.reshape(-1, 2, 4, _BITS_IN_A_WORD), axis=-1).view(np.uint64)[..., 0]


def _distances(words: np.ndarray, known_words: np.ndarray) -> np.ndarray:
    """Return [m]: the fewest bits in which an image differs from each known one, turned or mirrored."""
    differing = np.bitwise_count(words[:, :, None] ^ known_words).astype(np.int16)
    agreements = _BITS_IN_A_WORD // 2 - differing
    both_odd, odd_down, odd_across, both_even = agreements.swapaxes(0, 1)
    as_it_is_or_mirrored = odd_down + np.abs(both_odd + odd_across)
    upside_down = np.abs(both_odd - odd_across) - odd_down
    best = (both_even + np.maximum(as_it_is_or_mirrored, upside_down)).max(axis=0)
    return 2 * _BITS_IN_A_WORD - best
