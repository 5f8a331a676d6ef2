"""The untrained ViT-Tiny/8 on the CIFAR-10 linear probe, where the multi-crop paper has 41.09%."""

from typing import Any

import fewsight
from benchmarks.harness import Ledger, data_root

TARGET, TOLERANCE = 0.41, 0.02


def measure() -> dict[str, Any]:
    cifar = data_root() / "cifar10"
    options = {"test": cifar / "test", "recipe": "dino-tiny-imagenet", "protocol": "linear-sgd"}
    return fewsight.evaluate(cifar / "train", "random", **options).results[0].model_dump()


def main() -> None:
    row = Ledger("untrained_probe").measure("random", measure)
    verdict = "met" if abs(row["value"] - TARGET) <= TOLERANCE else "MISSED"
    print(f"{row['value']:.2%} ({row['low']:.2%} to {row['high']:.2%}), {row['note']}: {verdict}")


if __name__ == "__main__":
    main()
