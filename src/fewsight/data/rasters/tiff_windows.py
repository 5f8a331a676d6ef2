"""Windows of one TIFF page, from only the strips or tiles that they touch."""

import math
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from itertools import product
from typing import IO, Any

import numpy as np
import tifffile
from tifffile import COMPRESSION

from fewsight.data.decoding.picture import Unreadable
from fewsight.data.io.cache import scratch_file, writing_cache

_LARGEST_SEGMENT = 2**26
_BYTES_AT_ONCE = 2**22


def series_windows(series: Any, cleanup: ExitStack) -> Callable[[int, int, int, int], np.ndarray]:
    """Read windows of an image whose channels may each be a page."""
    key = series.keyframe
    count = math.prod(series.shape) // key.size
    if len(series.pages) == count:
        pages = [PageWindows(page, cleanup) for page in series.pages]
    elif key.is_contiguous and key.dataoffsets[0] + count * key.nbytes <= key.parent.filehandle.size:
        # Beyond 4 GB, ImageJ describes only the first page, and the pixels of the others follow its own.
        pages = [PageWindows(key, cleanup, shift=number * key.nbytes) for number in range(count)]
    else:
        raise Unreadable("damaged or cut off (some of its channels are missing)")

    def read(*box: int) -> np.ndarray:
        parts = [page.read(*box) for page in pages]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=2)

    return read


class PageWindows:
    """Reads windows of one TIFF page."""

    def __init__(self, page: Any, cleanup: ExitStack, shift: int = 0) -> None:
        """Read the pixels that lie ``shift`` bytes after the page's own."""
        key = page.keyframe
        self.page = page
        self.key = key
        self.cleanup = cleanup
        self.shift = shift
        self.planes, _, self.height, self.width, self.samples = key.shaped
        self.rows = key.tilelength if key.is_tiled else min(key.rowsperstrip or self.height, self.height)
        self.columns = key.tilewidth if key.is_tiled else self.width
        self._line_bytes = self.columns * self.samples * key.dtype.itemsize
        # Some programs write a whole scene as one strip, which must not be decoded into memory.
        self._is_giant = self.rows * self._line_bytes > _LARGEST_SEGMENT and (
            key.bitspersample == 8 * key.dtype.itemsize
            and key.compression not in tifffile.TIFF.IMAGE_COMPRESSIONS
        )
        self._unpacked: dict[int, IO[bytes]] = {}

    def read(self, top: int, left: int, height: int, width: int) -> np.ndarray:
        """Return a window as [height, width, bands]."""
        window = np.empty((height, width, self.planes, self.samples), self.key.dtype)
        down = math.ceil(self.height / self.rows)
        across = math.ceil(self.width / self.columns)
        for plane, row, column in product(
            range(self.planes),
            range(top // self.rows, (top + height - 1) // self.rows + 1),
            range(left // self.columns, (left + width - 1) // self.columns + 1),
        ):
            y, x = row * self.rows, column * self.columns
            first, last = max(top, y), min(top + height, y + self.rows)
            start, stop = max(left, x), min(left + width, x + self.columns)
            index = (plane * down + row) * across + column
            at = first - top
            for lines in self._lines(index, first - y, last - y):
                inside = lines[:, start - x : stop - x]
                window[at : at + len(lines), start - left : stop - left, plane] = inside
                at += len(lines)
        return window.reshape(height, width, -1)

    def _lines(self, index: int, first: int, last: int) -> Iterator[np.ndarray]:
        """Yield rows ``first`` to ``last`` of a strip or tile, in pieces of [rows, columns, samples]."""
        key = self.key
        handle = self.page.parent.filehandle
        offset = self.page.dataoffsets[index] + self.shift
        length = self.page.databytecounts[index]
        if not length:
            yield np.full((last - first, self.columns, self.samples), key.nodata, key.dtype)
        elif not self._is_giant:
            handle.seek(offset)
            content = handle.read(length)
            tables = {"jpegtables": key.jpegtables, "jpegheader": key.jpegheader}
            yield key.decode(content, index, **tables)[0][0, first:last]
        else:
            source = handle
            if key.compression != COMPRESSION.NONE:
                source = self._unpack(index)
                offset = 0
            stored = key.dtype.newbyteorder(self.page.parent.byteorder)
            step = max(1, _BYTES_AT_ONCE // self._line_bytes)
            for row in range(first, last, step):
                source.seek(offset + row * self._line_bytes)
                count = min(step, last - row)
                content = bytearray(source.read(count * self._line_bytes))
                lines = np.frombuffer(content, stored).reshape(count, self.columns, self.samples)
                yield lines if key.predictor == 1 else _without_predictor(lines, key.predictor)

    @writing_cache()
    def _unpack(self, index: int) -> IO[bytes]:
        """Return a scratch file that holds a strip or tile, decompressed."""
        if index not in self._unpacked:
            file = self.cleanup.enter_context(scratch_file())
            self._unpacked[index] = file
            handle = self.page.parent.filehandle
            left = self.page.databytecounts[index]
            handle.seek(self.page.dataoffsets[index])
            if self.key.compression in (COMPRESSION.ADOBE_DEFLATE, COMPRESSION.DEFLATE):
                stream = zlib.decompressobj()
                while left and not stream.eof:
                    packed = stream.unconsumed_tail or handle.read(min(left, _BYTES_AT_ONCE))
                    file.write(stream.decompress(packed, _BYTES_AT_ONCE))
                    left -= len(packed) - len(stream.unconsumed_tail)
                file.write(stream.flush())
                file.flush()
            else:
                # The other codecs cannot stream. Mapped pages at least give way when memory is short.
                packed = np.memmap(handle.path, np.uint8, "r", handle.tell(), left)
                # The space is taken first: a full disk under a map kills the process without a word.
                size = self.rows * self._line_bytes
                for start in range(0, size, _BYTES_AT_ONCE):
                    file.write(bytes(min(_BYTES_AT_ONCE, size - start)))
                file.flush()
                target = np.memmap(file, np.uint8, "r+", shape=size)
                tifffile.TIFF.DECOMPRESSORS[self.key.compression](packed, out=target)
                target.flush()
        return self._unpacked[index]


def _without_predictor(lines: np.ndarray, predictor: int) -> np.ndarray:
    native = lines.dtype.newbyteorder("=")
    # The floating-point predictor has a byte order of its own.
    lines = lines.astype(native) if predictor == 2 else lines.view(native)
    return tifffile.TIFF.UNPREDICTORS[predictor](lines, axis=-2, out=lines)
