"""Linear layers with 8-bit activations and weights, as ONNX Runtime computes them.

Stored heads were fitted on features that were rounded in just this way, and the cache holds such features.
So another rounding needs a precision of another name.
"""

import numpy as np

from fewsight.encoders.runtime.symbols import Symbol

RUNTIME_DOMAIN = "com.microsoft"
"""That of ONNX Runtime's own operators."""

_LARGEST_LEVEL = 127
_SMALLEST_RANGE = 1e-4
_FAR_LARGER = 2.0
_INPUTS_FOR_AN_OUTLIER = 100


def quantised(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whole numbers [outputs, inputs] and scales [outputs] whose product is near ``weight``.

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, and saturates. Activations go
    up to 255, so the sum is exact if two neighbouring weights of one sign come to no more than 128. That
    leaves finer steps than seven bits for every weight would.
    """
    pair_sums = weight[:, 0:-1:2] + weight[:, 1::2]
    largest = np.maximum(np.abs(weight).max(axis=1), np.abs(pair_sums).max(axis=1, initial=0))
    scales = np.where(largest > 0, largest / _LARGEST_LEVEL, 1).astype(np.float32)
    return np.rint(weight / scales[:, None]).astype(np.int8), scales


def smoothing_factors(largest_inputs: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return [inputs]: what to divide each input by, and multiply its weights by, to even out their ranges.

    This is "SmoothQuant" with α = ½. The factors are rounded, so that a processor's last digits have no say.
    """
    ratios = largest_inputs.clip(_SMALLEST_RANGE) / np.abs(weight).max(axis=0).clip(_SMALLEST_RANGE)
    return np.exp2(np.rint(np.log2(ratios)) / 2).astype(np.float32)


def outliers(largest_inputs: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Return [inputs] bool: the few whose values, or whose weights, are far larger than all the others'."""

    def stands_out(sizes: np.ndarray) -> np.ndarray:
        return sizes > _FAR_LARGER * np.sort(sizes)[-1 - len(sizes) // _INPUTS_FOR_AN_OUTLIER]

    return stands_out(largest_inputs) | stands_out(np.linalg.norm(weight, axis=0))


def int8_linear(x: Symbol, weight: np.ndarray, bias: np.ndarray) -> Symbol:
    """Return ``x @ weight.T + bias``. All of ``x`` shares one scale, so it must hold a single image."""
    levels, scales = quantised(weight)
    constant = x.recording.constant
    zeros = constant(np.zeros(len(scales)), np.int8)
    return x.apply(
        "DynamicQuantizeMatMul", constant(levels.T, np.int8), scales, zeros, bias, domain=RUNTIME_DOMAIN
    )


def exact_linear(x: Symbol, weight: np.ndarray, bias: np.ndarray) -> Symbol:
    """Return ``x @ weight.T + bias`` in float32."""
    return x @ weight.T + bias
