"""The peers for embedding and probing, as a careful user would write them."""

from pathlib import Path

import faiss
import numpy as np
import torch
from PIL import Image
from torch.nn import functional
from transformers import AutoImageProcessor, AutoModel


def embed(
    name: str, folder: Path, out: Path, precision: str, batch_size: int, attention: str, workers: int
) -> None:
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    processor = AutoImageProcessor.from_pretrained(name)
    model = AutoModel.from_pretrained(name, attn_implementation=attention, dtype=dtype).eval()

    def prepared(files: list[Path]) -> torch.Tensor:
        return processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")[
            "pixel_values"
        ]

    loader = torch.utils.data.DataLoader(
        sorted(folder.iterdir()), batch_size, collate_fn=prepared, num_workers=workers
    )
    with torch.inference_mode():
        features = [model(pixel_values=batch.to(dtype)).pooler_output.float() for batch in loader]
    np.savez(out, features=torch.cat(features).numpy())


def linear_probe(
    features: np.ndarray, labels: np.ndarray, queries: np.ndarray, epochs: int, threads: int
) -> torch.Tensor:
    torch.set_num_threads(threads)
    inputs, targets, layer = (
        torch.from_numpy(features),
        torch.from_numpy(labels),
        torch.nn.Linear(features.shape[1], 10),
    )
    optimiser = torch.optim.SGD(layer.parameters(), 0.1, momentum=0.9, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, epochs)
    for _ in range(epochs):
        for rows in torch.randperm(len(inputs)).split(256):
            optimiser.zero_grad()
            functional.cross_entropy(layer(inputs[rows]), targets[rows]).backward()
            optimiser.step()
        schedule.step()
    return layer(torch.from_numpy(queries)).detach()


def faiss_neighbours(bank: np.ndarray, queries: np.ndarray, k: int) -> np.ndarray:
    faiss.normalize_L2(bank)
    faiss.normalize_L2(queries)
    return faiss.knn(queries, bank, k, faiss.METRIC_INNER_PRODUCT)[1]
