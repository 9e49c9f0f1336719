"""Corrects the closed form of Adam's idle steps for its epsilon.

An idle row's root decays and epsilon does not. Dividing the whole tail by `root + epsilon`, for a
suitable epsilon, is exact while either outweighs the other. Between those ends it is too long, by a
cubic in epsilon's `part` of that sum. The `bend` is the cubic's two free coefficients.

For each idle step, `shares` has its share of the tail, and `fading` has the factor by which the
ratio of the root to epsilon has shrunk by then. They may be NumPy or JAX arrays.
"""

from typing import Any

import numpy as np


def correction(bend: Any, part: Any) -> Any:
    """What to multiply the closed form by."""
    return 1 - part * (1 - part) * (bend[0] + bend[1] * part)


def _exact(shares: Any, fading: Any, part: Any) -> Any:
    """What `correction` approximates."""
    mean = (shares * fading).sum()
    return (shares * fading / ((1 - part) * fading + part * mean)).sum(-1)


def fit(shares: Any, fading: Any) -> tuple[Any, Any]:
    """The bend that is exact at two parts, chosen to keep the error small at all the others."""
    low, high = 0.2, 0.7
    first, second = ((1 - _exact(shares, fading, x)) / (x * (1 - x)) for x in (low, high))
    slope = (second - first) / (high - low)
    return first - slope * low, slope


def largest_error(ratio: float, root: float, epsilon: float, length: int) -> float:
    """The error that is left at a steady rate, if the terms and the root decay by these factors."""
    steps = np.arange(1, length + 1)
    terms, fading = ratio**steps, root**steps
    shares = terms / terms.sum()
    roots = np.geomspace(1e-10, 1e3, 40)  # Real gradients are seldom outside this range.
    parts = epsilon / (epsilon + roots * (shares * fading).sum())
    exact = _exact(shares, np.maximum(fading, 1e-300), parts[:, None])
    return np.abs(correction(fit(shares, fading), parts) / exact - 1).max()
