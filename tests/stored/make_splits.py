"""Makes the sample of release 0.1.0's splits, when run as a module with that release's source.

Its data have near-duplicates, which that release split apart, or enough labels for a validation set.
"""

import shutil
from contextlib import suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np
from PIL import Image

import fewsight
from tests.pictures import photograph, with_noise
from tests.stored.make import make

ARCHIVE = Path(__file__).resolve().parent / "splits" / "0.1.0.zip"
_NET = {"backbone.size": 16, "backbone.stages": [[4, 1], [8, 1]], "optim.batch_size": 6}
_NET |= {"optim.precision": "fp32", "optim.name": "adamw", "speed.checkpoint_seconds": 1e-9}
PRETRAIN = {"method": "supervised", "budget": "6steps", "device": "cpu"}
PRETRAIN["settings"] = _NET | {"probe.test_fraction": 0.4, "optim.schedule": "wsd"}
RUN = {"budget": "4steps", "from_scratch": True, "device": "cpu", "settings": _NET}
COMPARE = {"encoder": "pixels", "probe": "logistic", "permutations": 19, "settings": {"folds": 3}}
_STUDY = """
data = "photos"
method = "supervised"
budget = "2steps"
seeds = [0]
subset = 12
backbone = { size = 16, stages = [[4, 1], [8, 1]] }
optim = { batch_size = 6, precision = "fp32" }
axes.selection = ["stratified", "random"]
"""


def many_labels(count=520):
    """Return images that are too small to be near-duplicates, and labels that they show only faintly."""
    labels = np.arange(count) % 2
    pixels = np.random.default_rng(0).integers(0, 230, (count, 8, 8, 3)) + 10 * labels[:, None, None, None]
    return pixels.astype(np.uint8), ["ab"[label] for label in labels]


def _write_photos():
    """Half of the pictures are saved twice, with other noise. A file's name starts with its picture."""
    rng = np.random.default_rng(0)
    for picture in range(24):
        folder = Path("photos", "ab"[picture % 2])
        folder.mkdir(parents=True, exist_ok=True)
        pixels = photograph(rng, 32)
        for copy in range(2 if picture < 12 else 1):
            Image.fromarray(with_noise(rng, pixels, 1)).save(folder / f"{picture}-{copy}.png")


def _write_table_of_participants():
    """Release 0.1.0 did not know this column for a group. Only the first twelve pictures share any."""
    rows = ["file,label,participant_id"]
    for picture in range(24):
        label, participant = "ab"[picture % 2], picture % 2 if picture < 12 else picture
        rows.append(f"photos/{label}/{picture}-0.png,{label},P{participant}")
    Path("participants.csv").write_text("\n".join(rows))


def _stop_early(command, *arguments, **options):
    from fewsight.train.step import Trainer  # Where release 0.1.0 has it.

    backward = Trainer.backward

    def stopping(self, batch, clock):
        if clock.step == 2:
            raise KeyboardInterrupt
        return backward(self, batch, clock)

    with patch.object(Trainer, "backward", stopping), suppress(KeyboardInterrupt):
        command(*arguments, **options)


def _folders():
    _write_photos()
    _stop_early(fewsight.pretrain, "photos", "stopped", branch="4steps", **PRETRAIN)
    fewsight.pretrain("photos", "unbroken", branch="4steps", **PRETRAIN)
    _write_table_of_participants()
    _stop_early(fewsight.pretrain, "participants.csv", "stopped-table", **PRETRAIN)
    _stop_early(fewsight.run, many_labels(), "stopped-run", **RUN)
    run = fewsight.run(many_labels(), "unbroken-run", **RUN)
    compared = fewsight.compare(many_labels(40), out="compare", **COMPARE)
    fewsight.compare("photos", out="compare-photos", **COMPARE)
    Path("study.toml").write_text(_STUDY)
    fewsight.study("study.toml", "study", device="cpu")
    expected = {
        "tested": Path("unbroken/predictions.csv").read_text(),
        "run": [row.value for row in run.results],
        "validation": [candidate.value for candidate in run.candidates],
        "compare": [[row.value, row.p] for row in compared.results],
    }
    for folder in ("unbroken", "unbroken-run", "compare/pictures", "compare-photos/pictures"):
        shutil.rmtree(folder, ignore_errors=True)
    # A repeated comparison fits these again, and they would be most of the archive.
    for file in Path().glob("compare*/classifier.safetensors"):
        file.unlink()
    return expected


if __name__ == "__main__":
    make(ARCHIVE, [_folders])
