"""The documented recipes of fastai and AutoGluon. This runs in their own environment, without fewsight.

``python peer_recipes.py RECIPE TRAIN.csv TEST.csv OUT.json``. Importing and downloading are not timed.
"""

import json
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

SECONDS = 120
MODEL = "resnet18.a1_in1k"
_MOST_EPOCHS = 30
_BATCH = 16


def fastai_fine_tune(train: pd.DataFrame, test: pd.DataFrame, size: int = 224) -> tuple[list[str], float]:
    """``fine_tune`` on every label, for as many epochs as fit. Timing a few steps for that is free."""
    from fastai.vision import all as fastai

    fastai.set_seed(0)
    loaders = fastai.DataBlock(
        blocks=(fastai.ImageBlock, fastai.CategoryBlock),
        get_x=fastai.ColReader("path"),
        get_y=fastai.ColReader("label"),
        # Nothing is chosen on validation images, so none are taken from it.
        splitter=lambda rows: (list(range(len(rows))), [0]),
        item_tfms=fastai.Resize(size),
        batch_tfms=fastai.aug_transforms(),
    ).dataloaders(train, bs=min(_BATCH, len(train)), num_workers=0)

    trial = fastai.vision_learner(loaders, MODEL)
    trial.unfreeze()
    for _ in range(3):
        started = time.perf_counter()
        images, labels = loaders.train.one_batch()
        trial.loss_func(trial.model(images), labels).backward()
        trial.opt.step()
    epochs = min(_MOST_EPOCHS, int(SECONDS / (time.perf_counter() - started) / len(loaders.train)))

    started = time.perf_counter()
    learner = fastai.vision_learner(loaders, MODEL)
    frozen = max(1, epochs // 5)
    with learner.no_bar(), learner.no_logging():
        learner.fine_tune(epochs - frozen, freeze_epochs=frozen)
        seconds = time.perf_counter() - started
        probabilities, _ = learner.get_preds(dl=loaders.test_dl(test))
    return [loaders.vocab[index] for index in probabilities.argmax(dim=1)], seconds


def autogluon(
    train: pd.DataFrame, test: pd.DataFrame, problem_type: str | None = None
) -> tuple[list[str], float]:
    """Fine-tuning under its preset for quick training, or else its SVM on frozen features."""
    from autogluon.multimodal import MultiModalPredictor

    settings = {
        "model.names": ["timm_image"],
        "model.timm_image.checkpoint_name": MODEL,
        # Its default of 128 would leave these few labels a handful of steps.
        "env.batch_size": _BATCH,
        "env.num_workers": 0,
        "env.num_workers_inference": 0,
    }
    with tempfile.TemporaryDirectory() as scratch:
        started = time.perf_counter()
        predictor = MultiModalPredictor(
            label="label", problem_type=problem_type, path=f"{scratch}/model", verbosity=0
        )
        presets = None if problem_type else "medium_quality"
        predictor.fit(train, presets=presets, hyperparameters=settings, time_limit=SECONDS, seed=0)
        seconds = time.perf_counter() - started
        return list(predictor.predict(test)), seconds


RECIPES = {
    "fastai": fastai_fine_tune,
    "fastai-128": lambda train, test: fastai_fine_tune(train, test, 128),
    "autogluon": autogluon,
    "autogluon-few-shot": lambda train, test: autogluon(train, test, "few_shot_classification"),
}

if __name__ == "__main__":
    recipe, train_table, test_table, out = sys.argv[1:]
    predicted, taken = RECIPES[recipe](pd.read_csv(train_table, dtype=str), pd.read_csv(test_table))
    Path(out).write_text(json.dumps({"labels": predicted, "seconds": taken}), "utf-8")
