"""The Python batches of CIFAR-10 and CIFAR-100, read without running anything that they hold."""

import pickle
from pathlib import Path
from typing import Any

import numpy as np

from fewsight.core.errors import FewsightError
from fewsight.core.messages import examples, notify
from fewsight.data.io.listing import Listing, Stacks
from fewsight.data.layouts.list_files import reading_index
from fewsight.data.names import as_text

_VERSIONS = (
    ("batches.meta", [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"], "label"),
    ("meta", ["train", "test"], "fine_label"),
)


def list_cifar(root: Path) -> Listing | None:
    for meta, batches, key in _VERSIONS:
        present = [name for name in batches if (root / name).is_file()]
        if present and (key == "label" or (root / meta).is_file() or present == batches):
            if absent := [name for name in (*batches, meta) if not (root / name).is_file()]:
                notify(
                    f"This copy of CIFAR lacks {examples(absent, 6)}.",
                    kind="parts of a data set missing",
                    count=len(absent),
                )
            return _listing(root, root / meta, present, key)
    return None


def _listing(root: Path, meta: Path, batches: list[str], key: str) -> Listing:
    with reading_index(meta):
        classes = dict(enumerate(map(as_text, _unpickle(meta)[f"{key}_names"]))) if meta.is_file() else None
    arrays, paths, labels, splits = [], [], [], []
    for name in batches:
        with reading_index(root / name):
            batch = _unpickle(root / name)
            codes = [int(code) for code in batch[f"{key}s"]]
            if batch["data"].dtype != np.uint8:
                raise ValueError("its pixels are not 8-bit")
            arrays.append(batch["data"].reshape(len(codes), 3, 32, 32).transpose(0, 2, 3, 1))
            labels += [classes[code] if classes else str(code) for code in codes]
        paths += [f"{name}/{row}" for row in range(len(codes))]
        splits += ["test" if name.startswith("test") else "train"] * len(codes)
    return Listing(Stacks(root, batches, arrays), paths, labels, None, splits)


def _unpickle(path: Path) -> dict[str | None, Any]:
    with path.open("rb") as file:
        batch = _DataOnlyUnpickler(file, encoding="latin1").load()
    return {as_text(key): item.values if isinstance(item, _Array) else item for key, item in batch.items()}


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(code)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for NumPy's constructors, which can be made to treat bytes as pointers to objects."""

    def __init__(self, *_: object) -> None:
        self.values = np.zeros(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _, shape, dtype, fortran, content = state
        self.values = _from_buffer(content, dtype, shape, "F" if fortran else "C")


def _from_buffer(content: str | bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    content = _latin1(content) if isinstance(content, str) else content
    return np.frombuffer(content, dtype.dtype).reshape(shape, order=order)


def _latin1(text: str, *_: object) -> bytes:
    return text.encode("latin1")


class _DataOnlyUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        arrays = {"_reconstruct": _Array, "ndarray": _Array, "dtype": _Dtype, "_frombuffer": _from_buffer}
        if module.partition(".")[0] == "numpy" and name in arrays:
            return arrays[name]
        if (module, name) == ("_codecs", "encode"):
            return _latin1
        raise FewsightError(
            f"A CIFAR batch asks to run {module}.{name}, which real batches never do. "
            "Download the data set again from its authors."
        )
