"""Small ICC profiles, written from the standard, and their conversions in plain arithmetic."""

import itertools
import struct

import numpy as np

D50 = (0.9642, 1.0, 0.8249)
# The columns are red, green and blue as XYZ under D50.
SRGB = np.array([[0.43607, 0.38515, 0.14307], [0.22249, 0.71687, 0.06061], [0.01392, 0.09708, 0.71410]])
ADOBE = np.array([[0.60974, 0.20528, 0.14919], [0.31111, 0.62567, 0.06322], [0.01947, 0.06087, 0.74457]])
ADOBE_GAMMA = 563 / 256


def _fixed(*numbers):
    return b"".join(struct.pack(">i", round(number * 65536)) for number in numbers)


def _gamma(exponent):
    return b"curv" + struct.pack(">IIHH", 0, 1, round(exponent * 256), 0)


def _profile(kind, space, connection, tags):
    tags = {b"wtpt": b"XYZ \0\0\0\0" + _fixed(*D50), **tags}
    start = 132 + 12 * len(tags)
    table, body = b"", b""
    for name, content in tags.items():
        table += name + struct.pack(">II", start + len(body), len(content))
        body += content + bytes(-len(content) % 4)
    header = struct.pack(">III", start + len(body), 0, 0x02100000) + kind + space + connection
    header += bytes(12) + b"acsp" + bytes(28) + _fixed(*D50)
    return header.ljust(128, b"\0") + struct.pack(">I", len(tags)) + table + body


def adobe_profile():
    tags = {}
    for letter, column in zip((b"r", b"g", b"b"), ADOBE.T, strict=True):
        tags[letter + b"XYZ"] = b"XYZ \0\0\0\0" + _fixed(*column)
        tags[letter + b"TRC"] = _gamma(ADOBE_GAMMA)
    return _profile(b"mntr", b"RGB ", b"XYZ ", tags)


def linear_grey_profile():
    return _profile(b"mntr", b"GRAY", b"XYZ ", {b"kTRC": _gamma(1)})


def black_ink_profile():
    """A press on which only the black ink shows."""
    ramp = bytes(range(256))
    corners = b"".join(
        bytes([255 * (1 - black), 128, 128]) for *_, black in itertools.product((0, 1), repeat=4)
    )
    table = b"mft1\0\0\0\0" + bytes([4, 3, 2, 0]) + _fixed(*np.eye(3).ravel()) + ramp * 4 + corners + ramp * 3
    return _profile(b"prtr", b"CMYK", b"Lab ", {b"A2B0": table})


def linear(srgb):
    """Light from sRGB values, both in 0-1."""
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def as_adobe(srgb):
    return (linear(srgb) @ (np.linalg.inv(ADOBE) @ SRGB).T).clip(0, 1) ** (1 / ADOBE_GAMMA)
