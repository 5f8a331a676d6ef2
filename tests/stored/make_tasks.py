"""Makes a model of each task, saved labels and Parquet files: `python -m tests.stored.make_tasks`.

As with ``tests.stored.make``, run it once, with the source of the release's own commit.
"""

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from pyarrow import compute, parquet

import fewsight
from tests.labelling import labelling, saved_rows, write_pool
from tests.painted import write_painted, write_parts
from tests.shards import encoded, write_tars
from tests.stored.make import make, shrink_exhibits

FOLDER = Path(__file__).resolve().with_name("tasks")
_GRADES = ["none", "mild", "severe"]
_FROZEN = {"encoder": "model", "budget": "2steps", "precision": "fp32", "device": "cpu"}
MODELS = {
    "fused": {"data": "tinted", "column": "wear", "task": "classification", "encoder": ["model", "other"]},
    "ordinal": {"data": "tinted", "column": "wear", "order": _GRADES},
    "regression": {"data": "tinted", "column": "mass"},
    "multilabel": {"data": "tinted", "column": ["red", "green"]},
    "anomaly": {"data": "parts", "task": "anomaly"},
    "segmentation": {"data": "leaves"},
}
_NEW = {"anomaly": "new-parts", "segmentation": "new-leaves"}


def _write_model(folder, seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1}
    config = transformers.Dinov2Config(**sizes, image_size=16, patch_size=4, initializer_range=0.2)
    transformers.Dinov2Model(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(folder)


def _write_tinted(folder, count, seed):
    """Write images whose red shows their mass and wear, and return them."""
    rng = np.random.default_rng(seed)
    folder.mkdir()
    rows, images = ["file,mass,wear,red,green"], []
    for row, (red, green) in enumerate(rng.random((count, 2))):
        images.append((rng.uniform(0, 80, (8, 8, 3)) + 170 * np.array([red, green, 0])).astype(np.uint8))
        Image.fromarray(images[-1]).save(folder / f"{row}.png")
        rows.append(f"{row}.png,{7 + 40 * red:.2f},{_GRADES[int(3 * red)]},{red > 0.5:d},{green > 0.5:d}")
    (folder / "parts.csv").write_text("\n".join(rows))
    return images


def run(folder):
    return fewsight.run(out=folder, **_FROZEN | MODELS[folder])


def predictions_of(folder):
    return [dict(row) for row in fewsight.predict(folder, _NEW.get(folder, "new")).predictions]


def _models():
    for seed, folder in enumerate(["model", "other"]):
        _write_model(folder, seed)
    _write_tinted(Path("tinted"), 30, seed=0)
    _write_tinted(Path("new"), 4, seed=1)
    write_parts(Path("parts/good"), range(8))
    write_parts(Path("new-parts"), range(200, 202), has_spots=True)
    write_painted(Path("leaves"), range(4))
    write_painted(Path("new-leaves"), range(10, 12), mask=None)
    summaries = {folder: run(folder).summary for folder in MODELS}
    shrink_exhibits()
    return {"summaries": summaries, "predictions": {folder: predictions_of(folder) for folder in MODELS}}


def _make_paths_relative(file):
    """Take this machine's folder out of a Parquet file, in which it cannot be replaced as text."""
    home = f"{Path.cwd()}/"
    table = parquet.read_table(file)
    paths = compute.replace_substring(table["path"], home, "")
    metadata = {
        key: value.replace(home.encode(), b"") for key, value in (table.schema.metadata or {}).items()
    }
    table = table.set_column(table.column_names.index("path"), "path", paths)
    parquet.write_table(table.replace_schema_metadata(metadata), file)


def _labels_and_parquet():
    _write_model("model", 0)
    with labelling(write_pool(Path("pool"), 45)) as user:
        user.answer()
        user.answer()
    write_tars(Path("shards"), [*map(encoded, _write_tinted(Path("tinted"), 24, seed=0))])
    shutil.rmtree("tinted")
    embedded = fewsight.embed("shards", "model", "features.parquet")
    chosen = fewsight.curate("features.parquet", 9, "subset.parquet")
    for file in ("features.parquet", "subset.parquet"):
        _make_paths_relative(file)
    return {
        "labels": saved_rows(Path("pool")),
        "features": dict(zip(embedded.paths, embedded.features.tolist(), strict=True)),
        "subset": chosen.paths,
        "classes": fewsight.inspect("shards").classes,
    }


if __name__ == "__main__":
    for name, part in {"models": _models, "tables": _labels_and_parquet}.items():
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
        make(FOLDER / name / f"{fewsight.__version__}.zip", [part])
