"""A tiny instance of each command that writes, and what counts as its outcome."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tifffile

from fewsight.core.csv_text import write_csv
from tests.pictures import write_class_folders
from tests.studies import write_study
from tests.tiny import flags, settings_for

_SETTINGS = settings_for("simclr") | {"method": "simclr", "speed.checkpoint_seconds": 0}
_TRAINING = " ".join(["--budget 3steps", *(word.replace(" ", "") for word in flags(_SETTINGS))])
_LINES = {
    "run": f"run {{home}}/images --out {{out}} {_TRAINING}",
    "pretrain": f"pretrain {{home}}/images --out {{out}} {_TRAINING}",
    "embed": "embed {home}/images --encoder random --out {out}/features.npz",
    "evaluate": "evaluate {home}/images --encoder random --protocol knn",
    "compare": "compare {home}/images --encoder pixels --encoder random --probe logistic --permutations 9 "
    "--out {out}",
    "sensitivity": "sensitivity {home}/images --edited {home}/edited --encoder pixels --encoder random "
    "--out {out}",
    "tile": "tile {home}/scene.tif --size 16 --out {out}",
    "curate": "curate {home}/images --size 6 --encoder pixels --out {out}/subset.csv",
    "study": "study {home}/study.toml --out {out}",
    "predict": "predict {home}/whole/run/out {home}/images --out {out}/labels.csv",
    "export": "export {home}/whole/pretrain/out --format timm --out {out}",
    "scaling": "scaling {home}/runs.csv --law compute --set starts=2 --set bootstrap=20 --out {out}",
}
COMMANDS = list(_LINES)
WITH_OUTPUT = [name for name in COMMANDS if name != "evaluate"]
TRAINING = ["run", "pretrain", "study"]
_COMPARED = (".csv", ".npz", ".safetensors", ".tif")
_WITH_TIMES = ("checkpoint.safetensors", "candidates.csv")


def write_inputs(home):
    write_class_folders(home / "images", per_class=5, side=16)
    write_class_folders(home / "edited", per_class=2, side=16, seed=1)
    write_study(home, "seeds = [0]\nspeed.checkpoint_seconds = 0")
    tifffile.imwrite(home / "scene.tif", np.random.default_rng(0).integers(1, 4000, (48, 32), np.uint16))
    runs = [(1000, 1000 * 2**power, 10, 0.9 - 0.5 / 1.4**power) for power in range(8)]
    write_csv(home / "runs.csv", ("unique", "exposures", "vendi", "score"), runs)


@dataclass(frozen=True)
class Trial:
    """One command with an output and a cache of its own, both under ``place``."""

    name: str
    home: Path
    place: Path

    @property
    def out(self):
        return self.place / "out"

    @property
    def words(self):
        return [word.format(home=self.home, out=self.out) for word in _LINES[self.name].split()] + ["--json"]

    def outcome(self, printed):
        """The scores, every file's name, and the content of those that hold no time or place."""
        timed = (*_WITH_TIMES, "results.csv", "summary.csv") if self.name == "study" else _WITH_TIMES
        return printed.get("results"), {
            file.relative_to(self.out).as_posix(): (
                file.read_bytes() if file.suffix in _COMPARED and file.name not in timed else None
            )
            for file in self.out.rglob("*")
            if file.is_file() and file.name != ".lock"
        }
