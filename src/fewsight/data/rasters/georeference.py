"""A raster's place on Earth, as GeoTIFF tags. The coordinate system is carried along unread."""

from typing import Any

import numpy as np

from fewsight.core.results import Record

_SCALE, _TIEPOINTS, _MATRIX, _KEYS, _DOUBLES, _TEXT = 33550, 33922, 34264, 34735, 34736, 34737
_RASTER_TYPE, _PIXEL_IS_POINT = 1025, 2


class Georeference(Record):
    transform: tuple[float, float, float, float, float, float] | None = None
    """x = a·column + b·row + c, and y = d·column + e·row + f."""
    tiepoints: tuple[float, ...] = ()
    """Control points of six numbers each, for a raster that has no transform."""
    keys: tuple[int, ...] = ()
    doubles: tuple[float, ...] = ()
    text: str = ""

    @classmethod
    def of_tags(cls, tags: Any) -> "Georeference | None":
        def numbers(code: int) -> tuple[Any, ...]:
            return tuple(np.ravel(tags.valueof(code, ())).tolist())

        matrix, scale, ties, transform = numbers(_MATRIX), numbers(_SCALE), numbers(_TIEPOINTS), None
        if len(matrix) == 16:
            transform = (matrix[0], matrix[1], matrix[3], matrix[4], matrix[5], matrix[7])
        elif len(scale) >= 2 and len(ties) >= 6:
            transform = (
                scale[0],
                0,
                ties[3] - ties[0] * scale[0],
                0,
                -scale[1],
                ties[4] + ties[1] * scale[1],
            )
        elif not ties:
            return None
        described = {"keys": numbers(_KEYS), "doubles": numbers(_DOUBLES), "text": tags.valueof(_TEXT, "")}
        return cls(transform=transform, tiepoints=() if transform else ties, **described)

    def window(self, top: int, left: int, step: int = 1) -> "Georeference":
        """Of a raster that starts at this pixel, and whose pixels are each ``step`` of these a side."""
        # Where coordinates name a pixel's centre, a coarser pixel's centre lies further in.
        entries = np.reshape(self.keys[: len(self.keys) // 4 * 4], (-1, 4))[1:].tolist()
        inset = (step - 1) / 2 if [_RASTER_TYPE, 0, 1, _PIXEL_IS_POINT] in entries else 0.0
        column, row = left + inset, top + inset
        if self.transform is None:
            ties = np.reshape(self.tiepoints, (-1, 6))
            ties[:, :2] = (ties[:, :2] - (column, row)) / step
            return self.model_copy(update={"tiepoints": tuple(ties.ravel().tolist())})
        a, b, _, d, e, _ = self.transform
        x, y = self.position(row, column)
        return self.model_copy(update={"transform": (a * step, b * step, x, d * step, e * step, y)})

    def position(self, row: float, column: float) -> tuple[float, float]:
        assert self.transform is not None
        a, b, c, d, e, f = self.transform
        return a * column + b * row + c, d * column + e * row + f

    def tags(self) -> list[tuple[int, str, int, Any, bool]]:
        """As tifffile takes them."""
        values: dict[int, Any] = {_TIEPOINTS: self.tiepoints, _KEYS: self.keys, _DOUBLES: self.doubles}
        if self.transform is not None:
            a, b, c, d, e, f = self.transform
            if b == d == 0 and a > 0 > e:
                values |= {_SCALE: (a, -e, 0), _TIEPOINTS: (0, 0, 0, c, f, 0)}
            else:
                values[_MATRIX] = (a, b, 0, c, d, e, 0, f, *(0,) * 7, 1)
        tags = [
            (code, "H" if code == _KEYS else "d", len(own), own, True) for code, own in values.items() if own
        ]
        if self.text:
            tags.append((_TEXT, "s", 0, self.text.encode(), True))
        return tags
