"""Writing small WebDataset and Parquet shards."""

import io
import json
import tarfile

import numpy as np
import pyarrow as pa
from PIL import Image
from pyarrow import parquet

from tests.pictures import striped

CLASSES = ["ash", "beech", "cedar"]


def encoded(pixels, file_format="JPEG"):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, file_format)
    return file.getvalue()


def jpegs(count, side=24, seed=0):
    """Image ``row`` is of class ``row % 3``."""
    rng = np.random.default_rng(seed)
    return [encoded(striped(rng, row % 3, side)) for row in range(count)]


def write_tar(path, members, mode="w"):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode) as archive:
        for name, content in members.items() if isinstance(members, dict) else members:
            content = content if isinstance(content, bytes) else str(content).encode()
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return path


def write_tars(folder, images, shards=4, stem="shard", labelled=True):
    for number, rows in enumerate(np.array_split(np.arange(len(images)), shards)):
        members = {}
        for row in rows:
            members[f"{row:05}.jpg"] = images[row]
            members |= {f"{row:05}.cls": CLASSES[row % 3]} if labelled else {}
        write_tar(folder / f"{stem}-{number:06}.tar", members)
    return folder


def write_hub_parquet(path, images, labels=None, rows_in_a_group=5, **columns):
    """As Hugging Face stores an ``Image`` and a ``ClassLabel``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    labels = [row % 3 for row in range(len(images))] if labels is None else labels
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    cells = pa.array([{"bytes": content, "path": None} for content in images], kind)
    features = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": CLASSES}}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.table({"image": cells, "label": labels, **columns}, metadata=metadata)
    parquet.write_table(table, path, row_group_size=rows_in_a_group)
    return path


def write_files(folder, images):
    """The same images as files, with a table that keeps their order."""
    folder.mkdir(parents=True)
    for row, content in enumerate(images):
        (folder / f"{row:05}.jpg").write_bytes(content)
    rows = "".join(f"{row:05}.jpg,{CLASSES[row % 3]}\n" for row in range(len(images)))
    (folder / "labels.csv").write_text(f"path,label\n{rows}")
    return folder
