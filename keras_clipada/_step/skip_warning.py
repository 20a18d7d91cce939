"""The warning about skipped updates at the end of `fit`."""

import warnings
from dataclasses import dataclass

_UNGUARDED = (
    "A skip protects only the trainable weights. A NaN in the inputs also stays in the "
    "moving statistics of `BatchNormalization`, and then every prediction is NaN. "
    "Under `mixed_float16`, it lowers the loss scale. To prevent both, pass "
    "`NonFiniteGuard()` in the callbacks of `fit`."
)
_FIND_ROWS = "`gradient_outliers` finds the rows that cause it."


@dataclass
class SkipWarning:
    """`is_guarded` says that this `fit` has a `NonFiniteGuard`, so none is advised."""

    reported: int = 0
    is_guarded: bool = False

    def end_fit(self, owner: str, skipped: int, skips_spikes: bool) -> None:
        """Warn if the count has risen since the last call."""
        is_news, self.reported = skipped > self.reported, skipped
        was_guarded, self.is_guarded = self.is_guarded, False
        if is_news:
            spike = "norm over `skip_above` levels, a " * skips_spikes
            warnings.warn(
                f"{owner} has skipped {skipped} update(s) so far, for a {spike}NaN, an "
                "infinity or an overflow in the gradient. See "
                "`optimizer.skipped_steps`, or follow it with `ClipMonitor`. "
                + (_FIND_ROWS if was_guarded else f"{_UNGUARDED} {_FIND_ROWS}"),
                RuntimeWarning,
                stacklevel=3,
            )
