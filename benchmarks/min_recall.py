"""Whether ``--min-recall malignant=0.9`` finds that share of new images of ``busi``, and its export agrees.

``python -m benchmarks.min_recall``. Each split gives ``run`` half of the images, or a sixth, and keeps
near-duplicates on one side. The others are new.
"""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from PIL import Image

import fewsight
from benchmarks.harness import Ledger, data_root, verdict
from benchmarks.label_draws import Item, mean_with_interval, write_table
from fewsight.data.loading import load_images
from fewsight.evaluation.splitting import split_data

CLASS, WANTED, TOLERANCE = "malignant", 0.9, 0.03
SPLITS = range(8)
NEW_SHARES = (1 / 2, 5 / 6)


def exported_labels(model: Path, out: Path, files: list[str]) -> list[int]:
    fewsight.export(model, out, with_head=True)
    session = onnxruntime.InferenceSession(str(out / "model.onnx"))
    bands = session.get_inputs()[0].shape[3]
    pictures = (np.atleast_3d(Image.open(file).convert("RGB" if bands == 3 else "L")) for file in files)
    return [int(session.run(["label"], {"image": picture[None]})[0][0]) for picture in pictures]


def measure(new_share: float, seed: int) -> dict[str, Any]:
    split = split_data(load_images(data_root().resolve() / "busi"), None, None, new_share, seed)
    labels, new = (
        [Item(str(part.file(row)), part.labels[row]) for row in range(len(part))]
        for part in (split.train, split.test)
    )
    files = [item.path for item in new]
    with tempfile.TemporaryDirectory() as scratch:
        table = write_table(Path(scratch, "labels.csv"), labels, [])
        out = Path(scratch, "out")
        result = fewsight.run(
            table, out, budget="1m", min_recall={CLASS: WANTED}, precision="int8", fit="stretch"
        )
        rows = fewsight.predict(out, files, probabilities=True).predictions
        is_first = (new_share, seed) == (NEW_SHARES[0], SPLITS[0])
        exported = exported_labels(out, Path(scratch, "onnx"), files) if is_first else []
    truth = np.array([item.label for item in new])
    decided = np.array([row.label for row in rows])
    probabilities = np.array([[getattr(row, f"p_{name}") for name in result.classes] for row in rows])
    likeliest = np.array(result.classes)[probabilities.argmax(axis=1)]
    return {
        "labels": len(labels),
        "recall": np.mean(decided[truth == CLASS] == CLASS),
        "reported recall": next(row.recall for row in result.recalls if row.label == CLASS),
        "recall without": np.mean(likeliest[truth == CLASS] == CLASS),
        "accuracy": np.mean(decided == truth),
        "reported accuracy": result.results[0].value,
        "accuracy without": np.mean(likeliest == truth),
        "top probability": probabilities.max(axis=1).mean(),
        "export agrees": [
            result.classes[index] == label for index, label in zip(exported, decided.tolist(), strict=False)
        ],
    }


def main() -> None:
    for share in NEW_SHARES:
        found = [
            Ledger("min_recall").measure(f"{share:.2f} {seed}", partial(measure, share, seed))
            for seed in SPLITS
        ]
        print(f"About {found[0]['labels']} labels, {len(found)} splits")
        for key in [key for key in found[0] if key not in ("labels", "export agrees")]:
            print(f"  {key}: {mean_with_interval([each[key] for each in found], '')}")
        print(f"  {verdict(abs(np.mean([each['recall'] for each in found]) - WANTED) <= TOLERANCE)}")
        if agrees := found[0]["export agrees"]:
            print(f"  The export gives the label of predict to {sum(agrees)} of {len(agrees)}", flush=True)


if __name__ == "__main__":
    main()
