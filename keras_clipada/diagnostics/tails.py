"""How heavy a sample's upper tail is: the paper's rho_mR and rho_eR."""

import html
import textwrap
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

_MILD, _EXTREME = 1.5, 3.0
FEWEST_VALUES = 4
_DRAWS = 20_000
_NORMAL = NormalDist()


def _normal_share(reach: float) -> float:
    quartile = _NORMAL.inv_cdf(0.75)
    return _NORMAL.cdf(-quartile * (1 + 2 * reach))


def _folded_normal_rho(reach: float) -> float:
    """Return rho for the norm of Gaussian noise that lies along one direction."""
    low, high = _NORMAL.inv_cdf(0.625), _NORMAL.inv_cdf(0.875)
    return 2 * _NORMAL.cdf(-high - reach * (high - low)) / _normal_share(reach)


@dataclass(frozen=True, repr=False)
class TailMetrics:
    """What `tail_metrics` returns. Printing it explains the numbers.

    Attributes:
        rho_mild: The share of values above Q3 + 1.5 (Q3 - Q1), as a multiple of a
            normal distribution's share.
        rho_extreme: The same above Q3 + 3 (Q3 - Q1).
        rho_mild_interval: A 95% confidence interval, as `(low, high)`.
        rho_extreme_interval: The same for `rho_extreme`.
        samples: The number of values.
    """

    rho_mild: float
    rho_extreme: float
    rho_mild_interval: tuple[float, float]
    rho_extreme_interval: tuple[float, float]
    samples: int

    def _rows(self) -> list[tuple[str, str, str]]:
        return [
            (name, f"{rho:,.1f}", f"{low:,.1f} to {high:,.1f}")
            for name, rho, (low, high) in (
                ("rho_mR (mild)", self.rho_mild, self.rho_mild_interval),
                ("rho_eR (extreme)", self.rho_extreme, self.rho_extreme_interval),
            )
        ]

    def _explanation(self) -> str:
        mild, extreme = _folded_normal_rho(_MILD), _folded_normal_rho(_EXTREME)
        if self.rho_mild_interval[0] > mild or self.rho_extreme_interval[0] > extreme:
            verdict = (
                "The tail is heavy: Gaussian noise gives fewer outliers than this."
            )
        elif self.rho_mild_interval[1] < mild:
            verdict = "There is no sign of a heavy tail, though a rarer spike can hide."
        else:
            verdict = "The sample is too small to tell whether the tail is heavy."
        one_outlier = 1 / (self.samples * _normal_share(_EXTREME))
        return (
            f"{verdict} Each number counts outliers, as a multiple of those of a "
            f"normal distribution. Norms of Gaussian noise can reach {mild:.1f} and "
            f"{extreme:.0f}. With {self.samples:,} samples, one outlier moves rho_eR "
            f"by {one_outlier:,.0f}."
        )

    def __repr__(self) -> str:
        rows = ["{:<17}{:>10}   95% interval {}".format(*row) for row in self._rows()]
        return "\n".join([*rows, textwrap.fill(self._explanation(), 80)])

    def _repr_html_(self) -> str:
        row = "<tr><th>{}</th><td>{}</td><td>{}</td></tr>"
        body = "".join(row.format(*cells) for cells in self._rows())
        return (
            f"<table><tr><th></th><th>value</th><th>95% interval</th></tr>{body}"
            f"</table><p>{html.escape(self._explanation())}</p>"
        )


def tail_metrics(values: Any) -> TailMetrics:
    """Measure the upper tail of a sample against that of a normal distribution.

    The intervals are Clopper-Pearson's, widened for the uncertainty of the quartiles.

    Args:
        values: At least four finite, independent numbers, such as noise norms.

    Examples:
        >>> import numpy as np
        >>> from keras_clipada import tail_metrics
        >>> round(tail_metrics([*np.linspace(0, 1, 999), 50.0]).rho_extreme)
        854
    """
    x = np.asarray(values, "float64")
    if x.ndim != 1 or len(x) < FEWEST_VALUES:
        raise ValueError(
            f"`values` must be a flat sequence of at least {FEWEST_VALUES} numbers. "
            f"Received: shape {x.shape}"
        )
    if not np.isfinite(x).all():
        first = int(np.argmin(np.isfinite(x)))
        raise ValueError(
            f"`values` must be finite. Received: values[{first}]={x[first]}"
        )
    x = np.sort(x)
    mild, mild_interval = _rho(x, _MILD)
    extreme, extreme_interval = _rho(x, _EXTREME)
    return TailMetrics(mild, extreme, mild_interval, extreme_interval, len(x))


def _rho(x: np.ndarray, reach: float) -> tuple[float, tuple[float, float]]:
    n, rng = len(x), np.random.default_rng(0)

    def outliers(low_rank: Any, high_rank: Any) -> Any:
        low, high = (
            np.interp(r, np.linspace(0, 1, n), x) for r in (low_rank, high_rank)
        )
        return n - np.searchsorted(x, high + reach * (high - low), side="right")

    # The ranks at which the true quartiles may lie in the sample.
    shares = rng.dirichlet([n / 4, n / 2, n / 4], _DRAWS)
    counts = outliers(shares[:, 0], 1 - shares[:, 2])
    lower = np.where(counts > 0, rng.beta(np.maximum(counts, 1), n - counts + 1), 0)
    upper = rng.beta(counts + 1, np.maximum(n - counts, 1))
    normal = _normal_share(reach)
    low, high = np.quantile(lower, 0.025) / normal, np.quantile(upper, 0.975) / normal
    return float(outliers(0.25, 0.75) / n / normal), (float(low), float(high))
