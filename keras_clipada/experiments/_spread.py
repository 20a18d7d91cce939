"""The test behind the paper's Figure 3: do one optimizer's losses spread less?"""

from typing import NamedTuple

import numpy as np

_PERMUTATIONS = 9999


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
    deviations = np.tile(np.concatenate(groups), (_PERMUTATIONS, 1))
    shuffled = np.random.default_rng(0).permuted(deviations, axis=1)
    # The total is fixed, so one group's mean orders the differences of the two.
    means = shuffled[:, : len(own)].mean(axis=1)
    as_small = np.sum(means <= groups[0].mean() * (1 + 1e-12))
    p = (as_small + 1) / (_PERMUTATIONS + 1)
    return Spreads(groups[0].mean(), groups[1].mean(), p)
