"""The warning about skipped updates at the end of `fit`."""

import warnings
from dataclasses import dataclass

# From this share of the updates on, it pays to lose rows and not batches.
_LARGE_SHARE = 0.05


@dataclass
class SkipWarning:
    reported: int = 0
    are_rows_screened: bool = False

    def end_fit(self, owner: str, skipped: int, steps: int, skips_spikes: bool) -> None:
        """Warn if the count has risen since the last call."""
        is_news, self.reported = skipped > self.reported, skipped
        if is_news:
            spike = "norm over `skip_above` levels, a " * skips_spikes
            advice = (
                " To lose only those rows, and not their batches, give `fit` the "
                "callback `ClipRows()`."
            ) * (skipped >= _LARGE_SHARE * steps and not self.are_rows_screened)
            warnings.warn(
                f"{owner} has skipped {skipped} update(s) so far, for a {spike}NaN, an "
                "infinity or an overflow in the gradient. See "
                "`optimizer.skipped_steps`, or follow it with `ClipMonitor`. "
                f"`gradient_outliers` names the cause and its rows.{advice}",
                RuntimeWarning,
                stacklevel=3,
            )
