"""Small inputs whose results are easy to work out."""

import numpy as np


def line(*values):
    """One example of one channel."""
    return np.float32(values).reshape(1, -1, 1)
