"""The data of the examples with tables: images of digits, read as bags of small patches.

It is scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

VOCABULARY = 36 * 2**9


def patches(images, size):
    """Every square of `size` by `size` pixels, shaped (image, position, pixel)."""
    return sliding_window_view(images, (size, size), (1, 2)).reshape(len(images), -1, size**2)


def tokens(images):
    """36 ids for each image. An id stands for one black-and-white 3x3 pattern at one position."""
    return np.arange(36) * 2**9 + patches(images > 7, 3) @ 2 ** np.arange(9)


def load(encode=tokens):
    """Returns `train_ids, test_ids, train_labels, test_labels`."""
    digits = load_digits()
    ids = encode(digits.images.astype(int))
    return train_test_split(ids, digits.target, stratify=digits.target, random_state=0)


def batches(ids, labels, epochs=5, size=32):
    """Yields shuffled `(ids, labels)`, in the same order on every call."""
    rng = np.random.default_rng(0)
    for _ in range(epochs):
        for batch in rng.choice(len(ids), (len(ids) // size, size), replace=False):
            yield ids[batch], labels[batch]
