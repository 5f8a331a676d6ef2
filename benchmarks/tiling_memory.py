"""The peak memory of ``tile`` on a compressed four-band 16-bit TIFF of 20,000 × 20,000 pixels."""

import tempfile
import zlib
from functools import partial
from pathlib import Path

import numpy as np
import tifffile

from benchmarks.harness import Ledger, measured_command, verdict

SIDE, BANDS = 20_000, 4


def pattern(rows: int, columns: int) -> np.ndarray:
    ramp = np.add.outer(np.arange(rows), np.arange(columns))[..., None] // 8 + 500 * np.arange(BANDS)
    return (ramp + np.random.default_rng(0).integers(4, size=ramp.shape)).astype("<u2")


def write_scene(path: Path, layout: str) -> None:
    """One segment is compressed once and repeated, which costs the reader the same."""
    if layout == "tiled":
        segments, options = [zlib.compress(pattern(512, 512), 1)] * 40**2, {"tile": (512, 512)}
    elif layout == "striped":
        segments, options = [zlib.compress(pattern(16, SIDE), 1)] * (SIDE // 16), {"rowsperstrip": 16}
    else:
        rows, stream, checksum = pattern(16, SIDE), zlib.compressobj(1, wbits=-15), 1
        piece = stream.compress(rows) + stream.flush(zlib.Z_FULL_FLUSH)
        for _ in range(SIDE // 16):
            checksum = zlib.adler32(rows, checksum)
        whole = b"x\x01" + piece * (SIDE // 16) + stream.flush() + checksum.to_bytes(4)
        segments, options = [whole], {"rowsperstrip": SIDE}
    shape = {
        "shape": (SIDE, SIDE, BANDS),
        "dtype": "<u2",
        "photometric": "minisblack",
        "planarconfig": "contig",
    }
    tifffile.imwrite(path, iter(segments), compression="zlib", bigtiff=True, **shape, **options)


def measure(layout: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        write_scene(scene := Path(scratch, "scene.tif"), layout)
        result, seconds, peak = measured_command(
            "tile", scene, "--size", 500, "--out", Path(scratch, "tiles")
        )
    return {"tiles": result["tiles"], "seconds": seconds, "gibibytes": peak / 2**30}


def main() -> None:
    ledger = Ledger("tiling_memory")
    for layout in ("tiled", "striped", "one strip"):
        found = ledger.measure(layout, partial(measure, layout))
        memory = f"{found['gibibytes']:.2f} GiB: {verdict(found['gibibytes'] <= 1)}"
        print(f"{layout}: {found['tiles']} tiles in {found['seconds']:.0f} s, {memory}", flush=True)


if __name__ == "__main__":
    main()
