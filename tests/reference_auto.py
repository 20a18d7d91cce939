"""The rule of "auto" as `docs/levels.md` states it, in float64, one norm at a time.

It looks at every entry, so it holds for gradients that fit in the package's sample.
"""

import math
import statistics

import numpy as np


class Level:
    def __init__(self):
        self.norms = []
        self.median = self.fall = self.boost = self.drift = self.chance = 0.0

    def see(self, g):
        """Return the median, its recent fall and the boost that apply to `g`."""
        norm = np.linalg.norm(g)
        self.norms.append(norm)
        t = len(self.norms)
        if t <= 3:
            self.median = statistics.median(self.norms) if t == 3 else 0.0
            return self.median, 0.0, 1.0
        last = self.norms[-6:]
        if t >= 6 and min(last) > self.median:
            self.median = min(last)
        if max(last) < self.median:
            self.median = max(last)
        now = self.median, self.fall, math.exp(self.boost)

        cut = min(max(norm / (self.median * now[2]) - 1, 0), 2) * g / norm
        keep = min(t / (t + 2), 1 - 1 / 2000)
        self.drift = keep * self.drift + cut
        self.chance = keep**2 * self.chance + cut @ cut
        is_biased = self.drift @ self.drift > 1.5 * (self.chance + 2)
        self.boost += 0.004 if is_biased else -0.001
        self.boost = min(max(self.boost, 0), math.log(32))

        move = max(0.025, 0.5 / math.sqrt(t)) * (1 if norm > self.median else -1)
        self.median *= math.exp(move)
        self.fall += -move - self.fall / 300
        return now


def handed_on(gradients, mode, ceiling=None):
    """Yield what the update rule is given, for each item of `gradients`."""
    indices = range(len(gradients[0]))
    groups = [[i] for i in indices] if mode == "variable" else [list(indices)]
    levels = [Level() for _ in groups]
    for gradient in gradients:
        clipped, bases = [], []
        for group, level in zip(groups, levels, strict=True):
            g = np.concatenate([np.ravel(gradient[i]) for i in group]).astype("float64")
            base, fall, boost = level.see(g)
            if ceiling is not None and base > ceiling and fall > 0.7:
                base = max(base * math.exp(-6 * (fall - 0.7)), ceiling)
            factor = min(1, base * boost / np.linalg.norm(g))
            clipped += [factor * np.asarray(gradient[i], "float64") for i in group]
            bases.append(base)
        divisor = 1 if ceiling is None else max(max(bases) / ceiling, 1)
        yield [c / divisor for c in clipped]
