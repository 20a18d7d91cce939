"""What `adapt` tells the user."""

from collections.abc import Callable

import numpy as np

_MOST_LISTED = 10


def findings(
    shares: np.ndarray, placeholders: np.ndarray, name_of: Callable[[int], str]
) -> list[str]:
    """Describe each column's share of missing values, and its likely placeholder."""
    lines = []
    if len(gappy := np.flatnonzero(shares)):
        worst = gappy[np.argsort(-shares[gappy], kind="stable")]
        parts = [f"{name_of(i)} ({_percent(shares[i])})" for i in worst[:_MOST_LISTED]]
        lines.append(
            f"missing values in {len(gappy):,} of {len(shares):,} columns: "
            f"{_listed(parts, len(gappy))}."
        )
    for value in np.unique(placeholders[~np.isnan(placeholders)])[:_MOST_LISTED]:
        columns = np.flatnonzero(placeholders == value)
        names = _listed(list(map(name_of, columns[:_MOST_LISTED])), len(columns))
        number = str(value).removesuffix(".0")
        lines.append(
            f"a likely placeholder, {number}, in column{'s' * (len(columns) > 1)} "
            f"{names}. If it is one, add it to `missing_values`."
        )
    return lines


def _listed(parts: list[str], count: int) -> str:
    return ", ".join(parts) + f" and {count - len(parts):,} more" * (count > len(parts))


def _percent(share: float) -> str:
    return "all" if share == 1 else f"{min(float(f'{100 * share:.2g}'), 99):g}%"
