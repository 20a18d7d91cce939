"""The test behind the paper's Figure 3: do one optimizer's losses spread less?"""

from typing import NamedTuple

import numpy as np

from keras_clipada._extras import require


class Spreads(NamedTuple):
    """Two mean absolute deviations, and the p-value for `own` being the smaller."""

    own: float
    other: float
    p: float


def compare(own: np.ndarray, other: np.ndarray) -> Spreads:
    """Permute the absolute deviations of two groups of losses from their medians.

    A loss that is not finite counts as the largest finite one of either group.
    """
    both = np.concatenate([own, other])
    both = np.fmin(both, np.max(both, where=np.isfinite(both), initial=0))
    groups = [abs(x - np.median(x)) for x in np.split(both, [len(own)])]
    test = require("scipy.stats").permutation_test(
        groups, _difference_of_means, alternative="less", rng=0
    )
    return Spreads(groups[0].mean(), groups[1].mean(), test.pvalue)


def _difference_of_means(own: np.ndarray, other: np.ndarray, axis: int) -> np.ndarray:
    return own.mean(axis) - other.mean(axis)
