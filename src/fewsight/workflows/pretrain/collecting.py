"""Maps and graphs drawn over a picture [H, W, 3] uint8.

What can be said of features without labels.

Collecting the pictures for a training report.
"""

import math

import numpy as np
import torch
from matplotlib import colormaps
from PIL import Image, ImageDraw
from sklearn.manifold import TSNE

from fewsight.core.seeds import numpy_generator
from fewsight.core.threads import limited_threads
from fewsight.data.bands import preview
from fewsight.data.image_dataset import ImageDataset
from fewsight.data.pixel_scaling import PixelScaling
from fewsight.data.transforms.tensors import unstandardise
from fewsight.encoders.base import Encoder
from fewsight.encoders.network import NetworkEncoder
from fewsight.heads.knn import nearest
from fewsight.nn.backbone import BackboneConfig
from fewsight.reporting.assets import ImageRow, ReportAssets
from fewsight.training.step import Trainer

_GRAPH_SIDE = 192


def enlarged(picture: np.ndarray, side: int) -> np.ndarray:
    return np.asarray(Image.fromarray(picture).resize((side, side), Image.Resampling.BICUBIC))


def with_heat(picture: np.ndarray, values: np.ndarray) -> np.ndarray:
    """``values`` [N] lie on a square grid, in raster order."""
    grid = values.reshape(math.isqrt(len(values)), -1).astype(np.float32)
    grid = (grid - grid.min()) / (np.ptp(grid) or 1)
    smooth = np.asarray(Image.fromarray(grid).resize(picture.shape[1::-1], Image.Resampling.BILINEAR))
    heat = colormaps["inferno"](smooth)[..., :3] * 255
    return (0.35 * picture.mean(axis=2, keepdims=True) + 0.65 * heat).astype(np.uint8)


def with_graph(picture: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """``neighbours`` [N, k] lists, for each patch of a square grid, the patches that it is joined to."""
    image, grid = Image.fromarray(enlarged(picture, _GRAPH_SIDE)), math.isqrt(len(neighbours))
    centres = [
        ((node % grid + 0.5) * _GRAPH_SIDE / grid, (node // grid + 0.5) * _GRAPH_SIDE / grid)
        for node in range(grid**2)
    ]
    pen = ImageDraw.Draw(image)
    for centre, others in zip(centres, neighbours, strict=True):
        for other in others:
            pen.line([centre, centres[other]], fill="#ffd400")
    for centre in centres:
        pen.circle(centre, 2.5, fill="white", outline="black")
    return np.asarray(image)


_MOST_ROWS = 25_600


def effective_rank(features: np.ndarray) -> float:
    """RankMe: the exponential of the entropy of the singular values of ``features`` [n, D], uncentred."""
    rows = features[:: -(-len(features) // _MOST_ROWS)].astype(np.float64)
    gram = rows.T @ rows if len(rows) > rows.shape[1] else rows @ rows.T
    singular = np.sqrt(np.linalg.eigvalsh(gram).clip(min=0))
    if not singular.any():
        return 0.0
    shares = singular / singular.sum() + 1e-7
    return float(np.exp(-(shares * np.log(shares)).sum()))


_SIDE = 96
_GALLERY, _MAPPED, _QUERIES, _NEIGHBOURS, _SAMPLES, _EDGES_DRAWN = 2000, 400, 4, 4, 6, 2


class AssetCollector:
    """Shows the same randomly chosen images for every encoder, so that nothing is picked for its looks."""

    def __init__(
        self,
        training: ImageDataset,
        test: ImageDataset,
        classes: list[str],
        scaling: PixelScaling,
        bands: tuple[int, ...] | None,
        seed: int,
    ) -> None:
        rng = numpy_generator(seed, "exhibits")
        self.gallery = training.subset(rng.permutation(len(training))[:_GALLERY])
        self.shown = test.subset(rng.permutation(len(test))[:_MAPPED]) if len(test) else None
        self.classes, self.scaling, self.bands = classes, scaling, bands
        self.assets = ReportAssets()
        self.effective_ranks: dict[str, float] = {}

    def add_encoder(self, encoder: Encoder) -> None:
        gallery = encoder.embed(self.gallery)
        self.effective_ranks[encoder.name] = effective_rank(gallery)
        shown = self.shown or self.gallery.subset(np.arange(min(_MAPPED, len(self.gallery))))
        features = gallery[: len(shown)] if self.shown is None else encoder.embed(shown)
        # Without a test set the queries are in the gallery, and would find themselves.
        for query, rows in enumerate(nearest(gallery, features[:_QUERIES], _NEIGHBOURS + 1)[1]):
            found = self.gallery.subset([row for row in rows if self.shown or row != query][:_NEIGHBOURS])
            pictures = np.concatenate([self._pictures(shown.subset([query])), self._pictures(found)])
            captions = [label or "" for label in (shown.labels[query], *found.labels)]
            self.assets.strips.append(ImageRow("neighbours", encoder.name, pictures, captions))
        self.assets.arrays |= {
            f"map/{encoder.name}": _layout(features),
            "map/codes": shown.codes(self.classes),
        }

    def add_saliency(self, encoder: NetworkEncoder) -> None:
        images = self.shown or self.gallery
        images = images.subset(np.arange(min(_SAMPLES, len(images))))
        pictures = self._pictures(images)
        maps = encoder.read_out(images, lambda net, batch: net.saliency(batch))
        heated = np.stack(
            [with_heat(picture, values) for picture, values in zip(pictures, maps, strict=True)]
        )
        self.assets.strips += [ImageRow("saliency", "", pictures), ImageRow("saliency", "", heated)]

    @torch.no_grad()
    def add_task(self, trainer: Trainer) -> None:
        """The views of a real batch, and what the method makes of them."""
        method, scaling = trainer.method.eval(), trainer.feed.scaling
        batch = trainer.feed.batch(method, 0).part(slice(_SAMPLES))
        sources = self._drawn(trainer.feed.store.take(trainer.feed.rows(0)[:_SAMPLES]), scaling)
        # The views are already in 0..1.
        plain = scaling.model_copy(update={"low": (0.0,) * scaling.bands, "high": (1.0,) * scaling.bands})

        def pictures(views: torch.Tensor) -> np.ndarray:
            return self._drawn(unstandardise(views, scaling).permute(0, 2, 3, 1).cpu().numpy(), plain)

        strips = [ImageRow("views", "Training images", sources)]
        for index, view in enumerate(batch.views[:3]):
            strips.append(
                ImageRow("views", f"View {index + 1}" if index < 2 else "A local view", pictures(view))
            )
        strips += [ImageRow("task", title, pictures(row)) for title, row in method.illustrate(batch).items()]
        edges = method.patch_graph(batch.views[0], _EDGES_DRAWN)
        if edges is not None:
            drawn = [
                with_graph(*pair) for pair in zip(pictures(batch.views[0]), edges.cpu().numpy(), strict=True)
            ]
            strips.append(
                ImageRow("graph", f"Each patch joined to its {edges.shape[-1]} nearest", np.stack(drawn))
            )
        self.assets.strips += strips

    def add_confusion(self, truth: np.ndarray, predicted: np.ndarray) -> None:
        counts = np.zeros((len(self.classes),) * 2, dtype=np.int64)
        np.add.at(counts, (truth[truth >= 0], predicted[truth >= 0]), 1)
        self.assets.arrays["confusion"] = counts

    def _pictures(self, images: ImageDataset) -> np.ndarray:
        store = self.scaling.adapt(images).with_bands(self.scaling.bands).store(_SIDE)
        return self._drawn(store.take(np.arange(len(images))), self.scaling)

    def _drawn(self, pixels: np.ndarray, scaling: PixelScaling) -> np.ndarray:
        return np.stack([enlarged(picture, _SIDE) for picture in preview(pixels, scaling, self.bands)])


def saliency_kind(config: BackboneConfig) -> str:
    return "attention" if (config.kind, config.pool) == ("vit", "cls") else "activation"


def _layout(features: np.ndarray) -> np.ndarray:
    """[n, 2] by t-SNE on cosine distances."""
    if len(features) < 5 or not np.ptp(features, axis=0).any():
        return np.zeros((len(features), 2), dtype=np.float32)
    perplexity = min(30.0, (len(features) - 1) / 3)
    # So small a problem gains nothing from threads, and loses much when they have to wait for a core.
    with limited_threads(1):
        tsne = TSNE(
            perplexity=perplexity, max_iter=400, metric="cosine", init="random", angle=0.8, random_state=0
        )
        return tsne.fit_transform(features)
