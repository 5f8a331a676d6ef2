"""The model that users take home: does its ONNX graph give predict's labels, and is a Predictor quick?

python -m benchmarks.exported_model [flowers] [eurosat-ms] [speed]

Each model is fitted on a quarter of the images, and compared on all. The graph runs in a process that can
import neither fewsight nor PyTorch. Speeds are medians of CPU time on one thread, taken in turns.
"""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from threadpoolctl import threadpool_limits

import fewsight
from benchmarks.harness import RESULTS, Ledger, data_root, verdict

TIMED_IMAGES = 60
ENCODERS = ("timm/resnet18.a1_in1k", "facebook/dinov2-small")
SETS = {"flowers": ("*/*.jpg", None), "eurosat-ms": ("*/*.tif", "3,2,1")}

RUNNER = """
import json, sys
sys.modules.update(dict.fromkeys(["fewsight", "torch"]))
import numpy as np, onnxruntime, tifffile
from PIL import Image

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
for file in sys.stdin.read().splitlines():
    image = tifffile.imread(file) if file.endswith(".tif") else np.asarray(Image.open(file).convert("RGB"))
    probabilities, label, unfamiliar = session.run(None, {"image": image[None]})
    print(json.dumps([classes[label[0]], float(probabilities.max()), bool(unfamiliar[0])]))
"""


def files_of(name: str) -> list[Path]:
    files = sorted((data_root() / name).glob(SETS[name][0]))
    return [files[row] for row in np.random.default_rng(0).permutation(len(files))]


def model_of(name: str, encoder: str) -> Path:
    out = RESULTS / "exported_model" / f"{name}-{Path(encoder).name}"
    if not (out / "report.html").exists():
        files = files_of(name)[::4]
        data = (files, [file.parent.name for file in files])
        fewsight.compare(data, encoder, probe="logistic", permutations=0, bands=SETS[name][1], out=out)
    return out


def agreement(name: str, encoder: str) -> dict[str, float]:
    model = model_of(name, encoder)
    files = files_of(name)
    ours = fewsight.predict(model, files).predictions
    with tempfile.TemporaryDirectory() as out:
        fewsight.export(model, out, with_head=True)
        command = [sys.executable, "-c", RUNNER, str(Path(out, "model.onnx"))]
        lines = subprocess.check_output(command, input="\n".join(map(str, files)), text=True).splitlines()
    labels, probabilities, flags = zip(*map(json.loads, lines), strict=True)
    differences = np.abs(np.subtract(probabilities, [row.probability for row in ours]))
    return {
        "images": len(files),
        "same_label": int(np.sum(np.array(labels) == [row.label for row in ours])),
        "same_flag": int(np.sum(np.array(flags) == [row.unfamiliar for row in ours])),
        "median_difference": float(np.median(differences)),
        "largest_difference": float(differences.max()),
    }


def speed(encoder: str) -> dict[str, float]:
    """Return the milliseconds of the bare network on a ready input, and of ``predict`` on each form."""
    torch.set_num_threads(1)
    model = model_of("flowers", encoder)
    predictor = fewsight.Predictor.load(model, "cpu")
    network = fewsight.TorchEncoder(model).requires_grad_(False)
    # An idle BLAS thread spins after a product, and its CPU time would count for whatever is timed next.
    threadpool_limits(1)
    seconds: dict[str, list[float]] = {}

    def timed(name: str, work: Callable[[Any], Any], image: Any) -> None:
        started = time.process_time()
        work(image)
        seconds.setdefault(name, []).append(time.process_time() - started)

    for file in files_of("flowers")[-TIMED_IMAGES:]:
        timed("network", torch.inference_mode()(network), network.preprocess([file]))
        timed("array", predictor.predict, np.asarray(Image.open(file).convert("RGB")))
        timed("bytes", predictor.predict, file.read_bytes())
        timed("path", predictor.predict, file)
    return {name: 1000 * float(np.median(times)) for name, times in seconds.items()}


def main() -> None:
    ledger = Ledger("exported_model")
    for part in sys.argv[1:] or [*SETS, "speed"]:
        for encoder in ENCODERS if part == "speed" else ENCODERS[:1]:
            key = f"{part}, {encoder}"
            if part == "speed":
                times = dict(ledger.measure(key, lambda encoder=encoder: speed(encoder)))
                own = times.pop("network")
                ratios = ", ".join(f"{name} {value / own:.2f}" for name, value in times.items())
                print(f"{key}: network {own:.1f} ms; {ratios} ({verdict(max(times.values()) <= 1.2 * own)})")
            else:
                found = ledger.measure(key, lambda part=part, encoder=encoder: agreement(part, encoder))
                print(f"{key}: {found} ({verdict(found['same_label'] >= 0.99 * found['images'])})")


if __name__ == "__main__":
    main()
