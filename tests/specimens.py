"""Samples, groups and batches, laid out as instruments and people lay them out."""

from datetime import datetime, timedelta

import numpy as np
import tifffile
from PIL import ExifTags, Image

from tests.pictures import photograph, striped

CLASSES = ("ko", "wt")
DESIGNS = {
    "partly confounded": [0.25, 0.75] * 3,
    "balanced": [0.5] * 6,
    "one class on each plate": [0, 1] * 5,
    "one plate for each class": [0, 1],
    "three plates": [0, 1, 1],
    "nearly confounded": [1 / 12, 11 / 12] * 2,
}
"""Each plate's share of the first class."""


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix.lower() == ".tif" or path.suffix == ".tiff":
        tifffile.imwrite(path, pixels, **options)
    else:
        Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels).save(path, **options)


def write_photos(root, names, seed=0):
    rng = np.random.default_rng(seed)
    for name in names:
        save(root / name, photograph(rng, 24))
    return root


def field(rng, kind, channels=3, signal=1, side=24):
    """Return [channels, H, W] of 16 bits. One channel shows the class, and is forty times dimmer."""
    planes = [
        striped(rng, kind, side, 1) if channel == signal else 40.0 * photograph(rng, side, 1)
        for channel in range(channels)
    ]
    return np.stack(planes).reshape(channels, side, side).astype(np.uint16) + 100


def write_fields(root, name="{kind}/A{well:02}_s{site}_w{channel}.tif", wells=3, sites=2, seed=0, **options):
    """Write a file for each channel, counted from 1, and return the fields in the order of their names."""
    rng = np.random.default_rng(seed)
    fields = []
    for number, well, site in np.ndindex(len(CLASSES), wells, sites):
        fields.append(field(rng, number, **options))
        for channel, plane in enumerate(fields[-1], 1):
            parts = {"kind": CLASSES[number], "well": 1 + number * wells + well, "site": 1 + site}
            save(root / name.format(channel=channel, **parts), plane)
    return fields


def write_stack(path, planes, names=None, axes="CYX"):
    channels = {} if names is None else {"Channel": {"Name": list(names)}}
    save(path, planes, ome=True, photometric="minisblack", metadata={"axes": axes, **channels})


def write_table(path, header, rows):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]) + "\n")
    return path


def write_shot(path, pixels, seconds):
    exif = Image.Exif()
    taken = datetime(2024, 5, 1) + timedelta(seconds=seconds)
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = f"{taken:%Y:%m:%d %H:%M:%S}"
    save(path, pixels, exif=exif, quality=95)


def write_video(path, frames):
    import av

    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=10, options={"qscale": "1"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode(None))


def plates(rng, shares, per_plate=12, effect=0.0, width=12):
    """Return features whose plates differ by a shift. Each plate has its share of the first class."""
    plate = np.repeat(np.arange(len(shares)), per_plate)
    is_first = np.tile(np.arange(per_plate), len(shares)) < per_plate * np.repeat(shares, per_plate)
    features = rng.normal(size=(len(plate), width)) + rng.normal(size=(len(shares), width))[plate]
    features[:, 0] += effect * is_first
    return features, {"label": np.where(is_first, *CLASSES), "plate": [f"P{number}" for number in plate]}
