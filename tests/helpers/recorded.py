"""TensorFlow's results on the tables, as `witness.py` recorded them."""

from functools import cache
from pathlib import Path

import numpy as np

PATH = Path(__file__).with_name("recorded.npz")


@cache
def recorded():
    with np.load(PATH) as archive:
        return dict(archive)
