"""Comparing the paths of variables whose layers Keras has named."""

import re


def unnumbered(path: str) -> str:
    """Drop the numbers that change when a model is made twice, as in `dense_3/bias`."""
    return re.sub(r"_\d+(?=/|$)", "", path)
