"""Which images a stored encoder was trained on, so that it is never scored on them."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fewsight.core.recipe_files import read_recipe
from fewsight.core.run_folder import MANIFEST, RunFolder
from fewsight.data.catalogue import Catalogue

NOTHING_SEEN = np.zeros(0, dtype=np.uint64)


def seen_by(specs: Iterable[str | Path | None]) -> np.ndarray:
    """Return the digests of the images that any of these encoders was trained on.

    Only our own output folders record them. What a pretrained model saw is not known.
    """
    digests = [_seen_in(Path(spec).expanduser()) for spec in specs if spec]
    return np.unique(np.concatenate([NOTHING_SEEN, *digests]))


def was_seen(items: Catalogue, seen: np.ndarray) -> np.ndarray:
    """Return [n] bool: whether each item is among the ``seen`` digests."""
    return np.isin(items.digests, seen)


def learned_from_labels(spec: str) -> bool:
    """Return whether the encoder in this output folder was trained with its images' labels."""
    # These load PyTorch, which a comparison of stored features never needs.
    from fewsight.methods.registry import METHODS
    from fewsight.workflows.studying.cell_training import HEAD
    from fewsight.workflows.training import RECIPE

    folder = Path(spec).expanduser()
    if not (folder / RECIPE).is_file():
        return (folder / HEAD).is_file()
    settings = read_recipe(folder / RECIPE)
    method = str(settings.get("method")).partition("+")[0]
    needs_labels = method in METHODS and METHODS[method].needs_labels
    return needs_labels or bool(settings.get("distil.label_weight"))


def _seen_in(folder: Path) -> np.ndarray:
    if not (folder / MANIFEST).is_file():
        return NOTHING_SEEN
    from fewsight.encoders.network import SEEN
    from fewsight.nn.weights import read_tensors

    # A folder without the file holds no encoder either, and loading it says so.
    if not (folder / SEEN).is_file():
        return NOTHING_SEEN
    tensors, _ = read_tensors(RunFolder.open(folder).path / SEEN, "Restore it, or train again.")
    return tensors["digests"].numpy().view(np.uint64)
