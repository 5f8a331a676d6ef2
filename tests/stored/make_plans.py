"""Makes the sample of release 0.1.0's plans, when run as a module with that release's source.

It holds a timed run that was stopped after two trials, the same run once finished, and a replay of that.
"""

import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

import numpy as np

import fewsight
from tests.pictures import striped
from tests.stored.make import make

ARCHIVE = Path(__file__).resolve().parent / "plans" / "0.1.0.zip"
_SETTINGS = {
    "backbone.size": 16,
    "backbone.stages": [[4, 1], [8, 1]],
    "simclr.hidden": [8],
    "simclr.outputs": 8,
    "optim.batch_size": 6,
    "optim.precision": "fp32",
    "optim.name": "adamw",
    "speed.checkpoint_seconds": 1e-9,
}


def run(out, **options):
    """Run on a pool that is just large enough for a student and an adapted model to race."""
    rng = np.random.default_rng(0)
    pixels = np.stack([striped(rng, row % 3, 8) for row in range(1030)])
    labels = ["abc"[row % 3] for row in range(1030)]
    pool = pixels[:1000], labels[:30] + [None] * 970
    test = pixels[1000:], labels[1000:]
    return fewsight.run(
        pool, out, test=test, encoder="vit", budget="1m", device="cpu", settings=_SETTINGS, **options
    )


def _folders():
    import transformers
    from fewsight.train.step import Trainer  # Where release 0.1.0 has it.
    from fewsight.workflows.autopilot import policy

    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.Dinov2Config(**shape, image_size=32, patch_size=8)
    transformers.Dinov2Model(config).save_pretrained("vit")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
    step = Trainer.step
    steps = []

    def stopping(self, clock):
        steps.append(clock.step)
        if steps.count(0) == 3 and clock.step == 2:
            raise KeyboardInterrupt
        return step(self, clock)

    with ExitStack() as hurried:
        hurried.enter_context(
            patch.multiple(policy, _SHORTEST_TRAINING=0, _FEWEST_EXPOSURES=0, TRIAL_SHARE=0.001)
        )
        hurried.enter_context(patch("fewsight.workflows.training.seconds_per_step", lambda *_: 8.0))
        hurried.enter_context(patch("fewsight.train.pacing.Pacer.review", lambda _, timeline, *__: timeline))
        with patch.object(Trainer, "step", stopping), suppress(KeyboardInterrupt):
            run("stopped")
        shutil.copytree("stopped", "finished")
        finished = run("finished")
        run("replayed", replay="finished")
    for file in Path().glob("*/exhibits.npz"):
        # The report's pictures are enlarged for showing, and would be most of the archive.
        arrays = dict(np.load(file))
        np.savez_compressed(file, **{k: a[:, ::32, ::32] if a.ndim == 4 else a for k, a in arrays.items()})
    return {
        "candidates": [candidate.model_dump() for candidate in finished.candidates],
        "scores": [row.value for row in finished.results],
    }


if __name__ == "__main__":
    make(ARCHIVE, [_folders])
