"""One VTAB-1k task: list files in which a line is a path and a class number."""

from collections.abc import Sequence
from pathlib import Path

from fewsight.core.errors import FewsightError
from fewsight.core.messages import examples, notify
from fewsight.data.io.listing import Files, Listing
from fewsight.data.layouts.list_files import lines_of, reading_index
from fewsight.data.names import unique_names


def is_task(folder: Path) -> bool:
    return any(folder.glob("train800*.txt"))


def list_vtab(root: Path) -> Listing | None:
    if not is_task(root):
        return None
    # train800val200 holds the same images as the two others together.
    if (root / "train800.txt").exists() and (root / "val200.txt").exists():
        lists = {"train800.txt": "train", "val200.txt": "val"}
    else:
        lists = {"train800val200.txt" if (root / "train800val200.txt").exists() else "train800.txt": "train"}
    if (root / "test.txt").exists():
        lists["test.txt"] = "test"
    else:
        notify(f"The VTAB task {root.name} has no test.txt.", kind="parts of a data set missing")
    names, labels, splits = [], [], []
    for file, split in lists.items():
        with reading_index(root / file):
            for line in lines_of(root / file):
                *path, code = line.rsplit(maxsplit=1)
                if not path or not code.isdecimal():
                    raise ValueError(f"the line '{line[:80]}' is not a path and a class number")
                names.append(path[0].replace("\\", "/"))
                labels.append(str(int(code)))
                splits.append(split)
    return Listing(Files(root, names), unique_names(names), labels, None, splits)


def refuse_vtab_suite(root: Path, folders: Sequence[str]) -> None:
    """Read as one folder, the suite would have its tasks for classes."""
    if tasks := [name for name in folders if is_task(root / name)]:
        raise FewsightError(
            f"{root} holds VTAB tasks ({examples(tasks)}). Only evaluate takes them all. Name one: "
            f"{root / tasks[0]}"
        )
