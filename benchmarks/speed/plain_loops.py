"""The peers for embedding and probing, as a careful user would write them."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import faiss
import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from PIL import Image
from torch.nn import functional
from transformers import AutoImageProcessor, AutoModel


def embed(name: str, folder: Path, out: Path, batch_size: int, attention: str, workers: int) -> None:
    processor = AutoImageProcessor.from_pretrained(name)
    model = AutoModel.from_pretrained(name, attn_implementation=attention).eval()

    def prepared(files: list[Path]) -> torch.Tensor:
        return processor([Image.open(file).convert("RGB") for file in files], return_tensors="pt")[
            "pixel_values"
        ]

    loader = torch.utils.data.DataLoader(
        sorted(folder.iterdir()), batch_size, collate_fn=prepared, num_workers=workers
    )
    with torch.inference_mode():
        features = [model(pixel_values=batch).pooler_output for batch in loader]
    np.savez(out, features=torch.cat(features).numpy())


def quantised_model(name: str, folder: Path) -> Path:
    """Export the model, and quantise its linear layers by channel with reduced range, once."""
    if not (path := folder / "int8.onnx").exists():
        model = AutoModel.from_pretrained(name).eval()
        exact = folder / "fp32.onnx"
        shapes = {"input_names": ["pixel_values"], "dynamic_axes": {"pixel_values": {0: "images"}}}
        torch.onnx.export(model, (torch.zeros(1, 3, 224, 224),), exact, dynamo=False, **shapes)
        quantize_dynamic(exact, path, ["MatMul"], per_channel=True, reduce_range=True)
    return path


def embed_in_runtime(name: str, model: Path, folder: Path, out: Path, batch_size: int) -> None:
    processor = AutoImageProcessor.from_pretrained(name)
    session = onnxruntime.InferenceSession(model)
    files = sorted(folder.iterdir())
    features = []
    for start in range(0, len(files), batch_size):
        images = [Image.open(file).convert("RGB") for file in files[start : start + batch_size]]
        inputs = processor(images, return_tensors="pt")["pixel_values"].numpy()
        features.append(session.run(None, {"pixel_values": inputs})[1])
    np.savez(out, features=np.concatenate(features))


def draft_each(folder: Path) -> list[Image.Image]:
    def draft(file: Path) -> Image.Image:
        image = Image.open(file)
        image.draft("RGB", (224, 224))
        return image.convert("RGB")

    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return list(pool.map(draft, sorted(folder.iterdir())))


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
