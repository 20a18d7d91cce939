"""The rule of "auto" as `docs/levels.md` states it, in float64, one norm at a time.

It looks at every entry, so it holds for gradients that fit in the package's sample.
"""

import math
import statistics

import numpy as np


class Level:
    def __init__(self):
        self.norms, self.boost = [], 1.0
        self.median = self.drift = self.chance = self.lean = 0.0
        self.steps = self.reversals = self.above = self.far = 0.0

    def see(self, g):
        """Return the median and the level that apply to `g`."""
        norm = np.linalg.norm(g)
        self.norms.append(norm)
        t, last = len(self.norms), self.norms[-6:]
        if t == 3:
            self.median = statistics.median(self.norms)
        if t >= 6 and min(last) > self.median:
            self.median = min(last)
        self.median = min(self.median, max(last))
        median, level = self.median, max(1, self.median / 3) * self.boost

        self.boost *= math.exp(0.004 if self.is_biased(g, level, t) else -0.001)
        self.boost = min(max(self.boost, 1), 128)
        if t > 3:
            pace = max(0.025, 0.5 / math.sqrt(t))
            self.median *= math.exp(pace if norm > self.median else -pace)
        return median, level

    def is_biased(self, g, level, t):
        norm, usual = self.norms[-1], max(level, self.median)
        keep = min(t / (t + 2), 1 - 1 / 2000)
        lean = np.sum(g * self.drift)
        self.steps = keep * self.steps + 1
        self.reversals = keep * self.reversals + (lean * self.lean < 0)
        self.lean = lean
        self.above = keep * self.above + (norm > usual)
        self.far = keep * self.far + (norm > 4 * usual)
        cut = min(max(norm / level - 1, 0), 2) * g / norm
        self.drift = keep * self.drift + cut
        self.chance = keep**2 * self.chance + cut @ cut
        return (
            self.drift @ self.drift > 1.5 * (self.chance + 2)
            and self.far < self.above / 4
            and self.reversals < 0.55 * self.steps
        )


def handed_on(gradients, mode, ceiling=None):
    """Return what the update rule is given at each step, and the factors on epsilon."""
    indices = range(len(gradients[0]))
    groups = [[i] for i in indices] if mode == "variable" else [list(indices)]
    levels, given, factors = [Level() for _ in groups], [], []
    for gradient in gradients:
        clipped, gains = [], []
        for group, follower in zip(groups, levels, strict=True):
            g = np.concatenate([np.ravel(gradient[i]) for i in group]).astype("float64")
            median, level = follower.see(g)
            gains.append(ceiling / max(min(median, level), ceiling) if ceiling else 1)
            factor = gains[-1] * min(1, level / np.linalg.norm(g))
            clipped += [factor * np.asarray(gradient[i], "float64") for i in group]
        given.append(clipped)
        factors.append(max(gains))
    return given, factors
