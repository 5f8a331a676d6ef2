"""Telling segmentation masks from images. A name raises the suspicion, and the pixels must bear it out."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from fewsight.data.decoding.files import has_image_suffix
from fewsight.data.layouts.folder_names import CONTAINERS
from fewsight.data.names import split_in, words_of

Read: TypeAlias = Callable[[str], np.ndarray | None]
"""Gives a file's values as [H, W, bands], or ``None`` if it cannot be read."""

_MASK_WORD = re.compile(
    r"(train|val|valid|test)?"
    r"(mask|msk|label|lbl|labelid|seg|segm|segmentation|segmap|gt|gtfine|truth|groundtruth|ann|anno|annot|"
    r"annotation|trimap|manual|contour|instance)s?"
)
_MAY_HOLD_A_MASK_WORD = re.compile(r"mask|msk|label|lbl|seg|gt|truth|ann|trimap|manual|contour|instance")
_IMAGE_WORDS = ("image", "img", "sat", "rgb", "raw", "input", "orig", "original")
_NEGATIONS = ("no", "non", "not", "without", "un")
_LOSSLESS = ("png", "tif", "tiff", "bmp", "gif", "pgm", "pbm", "ppm")

_SAMPLED = 9
_SIDE_EXAMINED = 512
_FEW_VALUES = 32
_FLAT_SHARE = 0.9
_FLAT_SHARE_IN_A_JPEG = 0.6
_TWO_TONE_SHARE = 0.97
_RINGING = 0.05
"""How far JPEG moves the values of a black and white mask, as a share of their range."""


class _Suspects(NamedTuple):
    """Files that are suspected for the same reason, and so are masks either all or none."""

    sign: str
    """``name``, ``folder``, ``beside images`` or ``twin``."""
    word: str
    suffix: str


def masks_among(files: Sequence[str], read: Read) -> set[str]:
    """Find the masks among image files, whose names are relative and have forward slashes."""
    families = _suspects(files)
    suspects = {file for members in families.values() for file in members}
    others = [file for file in files if file not in suspects]
    if not families or not others:
        return set()
    by_key = {key: file for file in others for key in image_keys(file)}
    by_place = {file.rpartition(".")[0]: file for file in others}
    masks: set[str] = set()
    for family, members in families.items():
        partners = {file: by_place.get(file.rpartition(".")[0]) or _partner(file, by_key) for file in members}
        if _are_masks(family, partners, others, read):
            masks.update(members)
    return masks


def looks_like_mask(values: np.ndarray) -> bool:
    """Tell whether an array [H, W, bands] is made of flat regions, as no photograph is."""
    rows = values[:: len(values) // _SIDE_EXAMINED + 1]
    if _has_few_values(rows) or (rows.shape[1] > 1 and _flat_share(rows) >= _FLAT_SHARE):
        return True
    low = float(rows.min())
    high = float(rows.max())
    margin = _RINGING * (high - low)
    return bool(((rows <= low + margin) | (rows >= high - margin)).mean() >= _TWO_TONE_SHARE)


def _flat_share(values: np.ndarray) -> float:
    return float((values[:, 1:] == values[:, :-1]).all(axis=2).mean())


def _has_few_values(values: np.ndarray) -> bool:
    distinct = max(len(np.unique(values[..., band])) for band in range(values.shape[2]))
    return distinct <= min(_FEW_VALUES, values.shape[0] * values.shape[1] // 4)


def _suspects(files: Sequence[str]) -> dict[_Suspects, list[str]]:
    """Group the files whose names or folders suggest masks, by what suggests it."""
    folders = {file.rpartition("/")[0] for file in files}
    folder_signs = _folder_signs(folders)
    suffixes: dict[str, set[str]] = defaultdict(set)
    for file in files:
        place, _, suffix = file.rpartition(".")
        suffixes[place].add(suffix.lower())

    families: dict[_Suspects, list[str]] = defaultdict(list)
    for file in files:
        place, _, suffix = file.rpartition(".")
        suffix = suffix.lower()
        folder = file.rpartition("/")[0]
        word = _mask_word(stem_of(file))
        # In the class folder mask/, mask_1.jpg only repeats its class.
        if word and not (word in words_of(folder) and folder not in folder_signs):
            families[_Suspects("name", word, suffix)].append(file)
        elif folder in folder_signs:
            families[_Suspects(*folder_signs[folder], suffix)].append(file)
        elif suffix in _LOSSLESS and _is_second_format(suffix, suffixes[place]):
            families[_Suspects("twin", "", suffix)].append(file)
    return families


def _is_second_format(suffix: str, suffixes: set[str]) -> bool:
    """Tell whether this one of two files with one stem may be the mask, as ``a.png`` beside ``a.jpg``."""
    return len(suffixes) > 1 and (suffix == "png" or not suffixes <= {*_LOSSLESS})


def _folder_signs(folders: set[str]) -> dict[str, tuple[str, str]]:
    """Give the folders that may hold masks, each with the sign and the word that suggest it."""
    siblings: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for folder in folders:
        parts = tuple(folder.split("/"))
        for depth, part in enumerate(parts):
            siblings[parts[:depth]].add(part)
    has_images = {above for above, names in siblings.items() if any(map(_is_container, names))}
    has_opposite = {above for above, names in siblings.items() if any(map(_denies_a_mask, names))}

    signs = {}
    for folder in filter(None, folders):
        parts = tuple(folder.split("/"))
        for depth, part in enumerate(parts):
            above = parts[:depth]
            if len(siblings[above]) == 1 and "/".join(above) not in folders:
                continue  # It holds everything, and so sets nothing apart.
            if _mask_word(part) and above not in has_opposite:
                signs[folder] = ("folder", part.casefold())
            elif above in has_images and not _is_container(part):
                signs.setdefault(folder, ("beside images", part.casefold()))
    return signs


def _is_container(name: str) -> bool:
    return name.lower() in CONTAINERS


def _denies_a_mask(name: str) -> bool:
    """Tell whether a folder is named like ``no_mask``. Beside such a one, the folder ``mask`` is a class."""
    return bool(re.match(rf"({'|'.join(_NEGATIONS)})(mask|label)", "".join(words_of(name))))


def _mask_word(name: str) -> str | None:
    """Return the word in a name that suggests a mask, if there is one."""
    if name.endswith("_L"):
        return "l"  # As CamVid names its labels.
    if not _MAY_HOLD_A_MASK_WORD.search(name.lower()):
        return None
    return next(filter(_MASK_WORD.fullmatch, words_of(name)), None)


def stem_of(file: str) -> str:
    """Return a file's name without its folders and its extension."""
    name = file.rpartition("/")[2]
    return name.rpartition(".")[0] or name


def _key(words: Sequence[str]) -> str:
    return " ".join(word for word in words if word not in _IMAGE_WORDS)


def image_keys(file: str) -> list[str]:
    """Return the keys under which a mask may look for an image."""
    stem = stem_of(file)
    words = words_of(stem)
    # DRIVE pairs 21_training with 21_manual1.
    unsplit = [word for word in words if not split_in(word)]
    return list(dict.fromkeys([f"={stem}", _key(words), _key(unsplit)]))


def mask_keys(file: str) -> list[str]:
    """Return the keys of a mask's image, the best first: ``a`` for ``a``, ``mask_a`` and ``a_mask_2``."""
    stem = stem_of(file)
    words = words_of(stem)
    word = _mask_word(stem)
    keys = [f"={stem}", _key(words)]
    if has_image_suffix(stem):
        keys.append(f"={stem_of(stem)}")
    if word in words:
        at = words.index(word)
        keys += [_key(words[:at] + words[at + 1 :]), _key(words[:at])]
    return keys


def words_of_folders(file: str) -> frozenset[str]:
    """Return the names of a file's folders and the words in them, of which ``trainannot`` has ``train``."""
    folders = file.split("/")[:-1]
    words = {word for folder in folders for word in words_of(folder)}
    splits = {found[1] for word in words if (found := _MASK_WORD.fullmatch(word)) and found[1]}
    return frozenset({*(f"{folder.casefold()}/" for folder in folders), *words, *splits})


def _partner(file: str, by_key: dict[str, str]) -> str | None:
    return next((by_key[key] for key in mask_keys(file) if key in by_key), None)


def _are_masks(family: _Suspects, partners: dict[str, str | None], others: Sequence[str], read: Read) -> bool:
    """Decide from a sample of their pixels whether suspected files are masks."""
    paired = {file: partner for file, partner in partners.items() if partner}
    is_paired = 2 * len(paired) > len(partners)
    if not is_paired and family.sign not in ("name", "folder"):
        return False
    sample = _sample(sorted(paired if is_paired else partners))
    images = [paired[file] for file in sample] if is_paired else _sample(others)
    in_image_folders = all(map(_is_in_image_folder, images))
    is_named = family.sign == "name" and family.word != "l"
    names_tell = is_paired and (is_named or (family.sign == "folder" and in_image_folders))
    if names_tell and _most(sample, read, lambda values: _flat_share(values) >= _FLAT_SHARE_IN_A_JPEG):
        return True
    if not _most(sample, read, looks_like_mask if is_paired else _has_few_values):
        return False
    # Where the images are flat too, as drawings and circuit boards are, only the names can tell.
    return names_tell or not _most(images, read, looks_like_mask)


def _is_in_image_folder(file: str) -> bool:
    """Tell whether a file lies straight in a folder such as ``images`` or ``train``, and so in no class's."""
    folder = file.rpartition("/")[0].rpartition("/")[2]
    return not folder or _is_container(folder) or split_in(folder) is not None


def _sample(files: Sequence[str]) -> Sequence[str]:
    return files[:: math.ceil(len(files) / _SAMPLED)]


def _most(files: Sequence[str], read: Read, test: Callable[[np.ndarray], bool]) -> bool:
    """Tell whether at least two thirds of the files that can be read pass a test."""
    votes = [test(values) for values in map(read, files) if values is not None]
    return 3 * sum(votes) >= 2 * len(votes) > 0
