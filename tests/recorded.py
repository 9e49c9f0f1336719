"""TensorFlow's results on the tables, as `witness.py` recorded them."""

from pathlib import Path

import numpy as np

PATH = Path(__file__).with_name("recorded.npz")


def recorded(key):
    with np.load(PATH) as archive:
        return archive[key]
