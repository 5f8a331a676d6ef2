"""Makes a tiny sample of every stored format: `python -m tests.stored.make`.

Run it once, with the source of the release's own commit. It never replaces an archive, as every one of them
has to go on opening.
"""

import hashlib
import json
import os
import shutil
import tempfile
import zipfile
from contextlib import chdir, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image, ImageCms

import fewsight
from fewsight.training.step import Trainer
from tests.pictures import striped, write_class_folders

HOME = "@HOME@"
"""Stands for the folder that a sample lies in."""
TEXT = (".json", ".jsonl", ".csv", ".toml", ".txt")
_NET = {"backbone.size": 16, "backbone.stages": [[4, 1], [8, 1]], "optim.batch_size": 6}
_NET |= {"optim.precision": "fp32", "optim.name": "adamw"}
_DINO = _NET | {"dino.prototypes": 8, "dino.hidden": [8], "dino.bottleneck": 4}
_PRETRAIN = {"method": "dino", "budget": "4steps", "device": "cpu"}
_PRETRAIN["settings"] = _DINO | {"speed.checkpoint_seconds": 1e-9}
_RUN = {"budget": "4steps", "from_scratch": True, "device": "cpu"}
_RUN["settings"] = _NET | {"simclr.hidden": [8], "simclr.outputs": 8, "speed.checkpoint_seconds": 1e-9}
_RUN["settings"] |= {"probe.test_fraction": 0.25}
_STUDY = """
data = "images"
method = "simclr"
budget = "2steps"
seeds = [0]
backbone = { size = 16, stages = [[4, 1], [8, 1]] }
simclr = { hidden = [8], outputs = 8 }
optim = { batch_size = 6, precision = "fp32" }
axes."simclr.temperature" = [0.1, 0.5]
"""
_DRAWN_AGAIN = ("*.html", "*.svg", "*.pdf", "figures/*", "tables/*", ".lock", "log.txt", "*.previous")


def _stop_halfway(command, out, options):
    backward = Trainer.backward

    def stopping(self, batch, clock):
        if clock.step == 2:
            raise KeyboardInterrupt
        return backward(self, batch, clock)

    with patch.object(Trainer, "backward", stopping), suppress(KeyboardInterrupt):
        command("images", out, **options)


def _write_images():
    """Images whose colour says nothing of their class, so that a network wins, and not raw pixels."""
    files = sorted(write_class_folders(Path("images"), per_class=8, side=16).rglob("*.png"))
    for number, file in enumerate(files):
        Image.fromarray(np.roll(Image.open(file), number, axis=2)).save(file)


def _write_profiled_images():
    """Images whose colour profile swaps red and green, so that converting it changes every pixel."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"####").replace(b"gXYZ", b"rXYZ").replace(b"####", b"gXYZ")
    for file in write_class_folders(Path("profiled"), per_class=4, side=16, seed=1).rglob("*.png"):
        Image.open(file).copy().save(file, icc_profile=profile)


def shrink_exhibits():
    """Cut down the reports' pictures, which would be most of an archive."""
    for file in Path.cwd().glob("*/exhibits.npz"):
        arrays = {name: each[:, :2, :2] if each.ndim == 4 else each for name, each in np.load(file).items()}
        np.savez_compressed(file, **arrays)
        _record_again(file)


def _predicted(folder, data):
    return [[each.label, each.probability] for each in fewsight.predict(folder, data).predictions]


def _encoders_and_classifiers():
    _write_images()
    _write_profiled_images()
    _stop_halfway(fewsight.pretrain, "stopped", _PRETRAIN)
    _stop_halfway(fewsight.run, "stopped-run", _RUN)
    fewsight.pretrain("images", "pretrain", **_PRETRAIN)
    fewsight.run("images", "run", **_RUN)
    fewsight.run("profiled", "profiled-run", **_RUN)
    shrink_exhibits()
    fewsight.compare("images", ["pretrain", "gaussian"], probe="logistic", permutations=19, out="compare")
    fewsight.sensitivity("images", encoder="pretrain", edit="spots", label="ash", out="sensitivity")
    fewsight.embed("images", "pretrain", "features.npz")
    np.savez("features.npz", **dict(np.load("features.npz")) | {"root": np.array("images/")})
    fewsight.predict("run", "images", out="predictions.csv")
    fewsight.export("run", "export")
    return {
        "pretrain": _PRETRAIN,
        "run": _RUN,
        "predictions": {folder: _predicted(folder, "images") for folder in ("run", "compare")},
        "predictions of profiled": {
            folder: _predicted(folder, "profiled") for folder in ("run", "compare", "profiled-run")
        },
    }


def _subsets_and_studies():
    fewsight.curate("images", 9, "subset.csv", encoder="pretrain")
    Image.fromarray(striped(np.random.default_rng(0), 0, 32)).save("scene.png")
    fewsight.tile("scene.png", 16, "tiles")
    runs = [(unique, exposures) for unique in (1e2, 1e3, 1e4, 1e5) for exposures in (1e5, 1e6, 1e7)]
    rows = "".join(f"{u:.0f},{c:.0f},{0.95 - u**-0.3 - 3 * c**-0.3:.5f}\n" for u, c in runs)
    Path("runs.csv").write_text(f"unique,exposures,score\n{rows}")
    fewsight.scaling("runs.csv", "effective-original", out="scaling")
    Path("study.toml").write_text(_STUDY)
    return {"study": [row.value for row in fewsight.study("study.toml", "study", device="cpu").results]}


def make(archive, parts=(_encoders_and_classifiers, _subsets_and_studies)):
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        home, expected = Path.cwd(), {}
        os.environ["FEWSIGHT_CACHE"] = str(home / "cache")
        os.environ.pop("FEWSIGHT_DATA", None)
        for part in parts:
            expected |= part()
        Path("expected.json").write_text(json.dumps(expected))
        shutil.rmtree("cache")
        with zipfile.ZipFile(archive, "x") as stored:
            for file in sorted(filter(Path.is_file, Path().rglob("*"))):
                if not any(map(file.match, _DRAWN_AGAIN)):
                    content = file.read_bytes()
                    if file.suffix in TEXT:
                        content = content.replace(bytes(home), HOME.encode())
                    stored.writestr(zipfile.ZipInfo(file.as_posix()), content, zipfile.ZIP_DEFLATED, 9)


def _record_again(file):
    """Give a file the hash that it would have had if it had been written in this place."""
    for hashes in filter(Path.exists, (folder / "fewsight.hashes" for folder in file.parents)):
        lines = [json.loads(line) for line in hashes.read_text().splitlines() if line]
        for line in lines:
            if hashes.parent / line["path"] == file:
                line["sha256"] = hashlib.sha256(file.read_bytes()).hexdigest()
        hashes.write_text("".join(f"\n{json.dumps(line)}" for line in lines))


def unpack(archive):
    """Unpack a sample into the working folder, and return what its release gave."""
    home = Path.cwd()
    with zipfile.ZipFile(archive) as stored:
        stored.extractall(home)
    for file in (file for file in home.rglob("*") if file.suffix in TEXT):
        if HOME.encode() in (content := file.read_bytes()):
            file.write_bytes(content.replace(HOME.encode(), home.as_posix().encode()))
            _record_again(file)
    return json.loads(Path("expected.json").read_text())


if __name__ == "__main__":
    make(Path(__file__).resolve().with_name(f"{fewsight.__version__}.zip"))
