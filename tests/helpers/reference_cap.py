"""`docs/rate-cap.md` in float64 NumPy, for one variable of at most 256 entries."""

import numpy as np
from scipy.stats import gmean

from helpers.reference import rms


class Cap:
    def __init__(self, fan_in=1, fan_out=1, constant=0.5):
        self.least = 1 / np.sqrt(max(fan_in, 32))
        self.factor = constant / np.sqrt(max(min(fan_in, fan_out), 32))
        self.t, self.boost, self.norms = 0, 1.0, []
        self.peak = self.last = self.size = self.mean_square = 0.0

    def share(self, rate, length, weights, gradient=None, norm=1.0):
        """Return the share of `rate` that this update gets."""
        self.t += 1
        is_near = rate <= 20 * self.last and self.last <= 20 * rate
        self.peak, self.last = max(self.peak, rate) if is_near else rate, rate
        pace = max(1 / self.t, 0.1)
        self.mean_square = (1 - pace) * self.mean_square + pace * length**2
        length = np.sqrt(self.mean_square) + 1e-20

        base = self.factor * max(self.size, self.least)
        limit = 2 ** (np.round(2 * np.log2(base * self.boost / length)) / 2)
        if self.t % 10 == 1:
            self.norms.append(norm)
        if self.t == 1:
            self.size, self.checked = rms(weights), weights
        elif self.t % 10 == 1:
            self._check(weights, gradient, self.peak * length / base)
        return min(self.t / 20, 1) * limit / self.peak if self.peak > limit else 1.0

    def _check(self, weights, gradient, needed):
        agreement = (self.checked - weights) * gradient
        z = np.sum(agreement) / (np.linalg.norm(agreement) or 1)
        if self.norms[-1] < min(1, gmean(self.norms) / np.e):
            z = min(z, 0)
        boost = self.boost * np.exp(0.3 * (np.clip(z, -3, 3) - 0.5))
        self.boost, self.checked = np.clip(boost, 1, max(needed, 1)), weights
        if self.boost > np.e:
            self.size = max(self.size, 0.3 * rms(weights))
