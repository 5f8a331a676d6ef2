"""The layouts in which benchmark sets are distributed, as listings with their splits."""

import json
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path

from fewsight.data.io.listing import Files, Listing
from fewsight.data.layouts.benchmarks import lines_of, reading_index
from fewsight.data.layouts.folder import list_folder
from fewsight.data.names import unique_names

Reader = Callable[[Path], Listing]
_Items = Iterable[tuple[str, str]]


def _indexed(root: Path, indexes: dict[str, str], items: Callable[[Path], _Items]) -> Listing:
    """List a set by its index files, each with its split. One sorted into class folders is read as that."""
    if not (root / next(iter(indexes))).is_file():
        return list_folder(root)
    rows = []
    for index, split in indexes.items():
        with reading_index(root / index):
            rows += [(path, label, split) for path, label in items(root / index)]
    names = [path for path, _, _ in rows]
    labels = [label for _, label, _ in rows]
    splits = [split for _, _, split in rows]
    return Listing(Files(root, names), unique_names(names), labels=labels, splits=splits)


def food101(root: Path) -> Listing:
    """List Food-101."""

    def items(index: Path) -> _Items:
        return ((f"images/{line}.jpg", line.partition("/")[0]) for line in lines_of(index))

    return _indexed(root, {"meta/train.txt": "train", "meta/test.txt": "test"}, items)


def dtd(root: Path) -> Listing:
    """List the first of the ten partitions of Describable Textures."""

    def items(index: Path) -> _Items:
        return ((f"images/{line}", line.partition("/")[0]) for line in lines_of(index))

    return _indexed(root, {f"labels/{split}1.txt": split for split in ("train", "val", "test")}, items)


def pets(root: Path) -> Listing:
    """List Oxford-IIIT Pets."""

    def items(index: Path) -> _Items:
        names = (line.split()[0] for line in lines_of(index))
        return ((f"images/{name}.jpg", name.rpartition("_")[0]) for name in names)

    return _indexed(root, {"annotations/trainval.txt": "train", "annotations/test.txt": "test"}, items)


def cars(root: Path) -> Listing:
    """List Stanford Cars."""
    from scipy.io import loadmat

    def items(index: Path) -> _Items:
        folder = "cars_test" if "test" in index.name else "cars_train"
        return (
            (f"{folder}/{row['fname']}", str(row["class"]))
            for row in loadmat(index, squeeze_me=True)["annotations"]
        )

    return _indexed(
        root, {"devkit/cars_train_annos.mat": "train", "cars_test_annos_withlabels.mat": "test"}, items
    )


def inaturalist(root: Path) -> Listing:
    """List iNaturalist 2018, whose validation set serves as the test set."""

    def items(index: Path) -> _Items:
        content = json.loads(index.read_bytes())
        species = {row["image_id"]: row["category_id"] for row in content["annotations"]}
        return ((image["file_name"], str(species[image["id"]])) for image in content["images"])

    return _indexed(root, {"train2018.json": "train", "val2018.json": "test"}, items)


def infograph(root: Path) -> Listing:
    """List the infograph domain of DomainNet."""

    def items(index: Path) -> _Items:
        paths = (line.rsplit(maxsplit=1)[0] for line in lines_of(index))
        return ((path, path.split("/")[1]) for path in paths)

    return _indexed(root, {"infograph_train.txt": "train", "infograph_test.txt": "test"}, items)


def scored_on_validation(root: Path) -> Listing:
    """List a set whose published figures are of its validation split. Any other split is set aside."""
    listing = list_folder(root)
    splits = listing.splits or []
    if "val" not in splits:
        return listing
    renamed = {None: None, "train": "train", "val": "test"}
    return replace(listing, splits=[renamed.get(split, "unused") for split in splits])
