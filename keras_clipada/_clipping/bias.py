"""Whether a higher level would do good: the test that lets `"auto"` rise.

What clipping cuts from symmetric noise cancels over time, so a low level is free. What
it cuts from skewed noise adds up, and shifts the answer. Corrupt batches and steps that
overshoot also give cuts that add up, but there clipping helps, so both are ruled out.
"""

from typing import NamedTuple

from keras_clipada._backends import ops
from keras_clipada._types import Tensor

# The sums look back over about half the run, and this many steps at most. So they
# forget the first descent, in which all gradients point one way, and later find a bias
# that is too faint for a short memory.
_LONGEST_MEMORY = 2000
_THRESHOLD = 1.5
# One cut counts for at most this many levels, and is no evidence by itself.
_LARGEST_CUT = 2.0
_PRIOR_CUTS = 2.0
# A power law has no mean if, of the norms above some size, 1 / k are k times as large.
# So a heavier tail than that is not skewed noise, but batches that lie beyond a gap.
_FAR = 4.0
# Independent noise changes its sign in half of the steps at most.
_MOST_REVERSALS = 0.55


class Evidence(NamedTuple):
    """Decaying sums, taken on a sample of the gradient's entries.

    Attributes:
        drift: The sum of the cut-off parts.
        chance: What |drift|^2 would be if those parts were independent and unbiased.
        mass: The mean share of |g|^2 that is in the sample.
        far: The count of norms far above the rest, less the count that is allowed.
        lean: The last gradient's component along `drift`.
        reversals: The count of changes in its sign, less the count that is allowed.
    """

    drift: Tensor
    chance: Tensor
    mass: Tensor
    far: Tensor
    lean: Tensor
    reversals: Tensor


def weigh(
    old: Evidence, levels: Tensor, size: Tensor, direction: Tensor, t: Tensor
) -> tuple[Evidence, Tensor]:
    """Add the t-th gradient, and say whether clipping is biased.

    `levels` is its norm over the level, and `size` its norm over the level or the
    median, whichever is larger. `direction` is the sample of g / |g|.
    """
    keep = ops.minimum(t / (t + 2), 1 - 1 / _LONGEST_MEMORY)
    cut = ops.clip(levels - 1, 0.0, _LARGEST_CUT)
    share = ops.row_sums(direction * direction)
    lean = ops.row_sums(direction * old.drift)
    far, reversals = keep * old.far, keep * old.reversals - _MOST_REVERSALS
    far = ops.where(size > 1, far - 1 / _FAR, far)
    new = Evidence(
        drift=keep[..., None] * old.drift + cut[..., None] * direction,
        chance=keep * keep * old.chance + cut * cut * share,
        mass=old.mass + (share - old.mass) / ops.minimum(t, _LONGEST_MEMORY),
        far=ops.where(size > _FAR, far + 1, far),
        lean=lean,
        reversals=ops.where(lean * old.lean < 0, reversals + 1, reversals),
    )
    bar = _THRESHOLD * (new.chance + _PRIOR_CUTS * new.mass)
    adds_up = ops.row_sums(new.drift * new.drift) > bar
    return new, adds_up & (ops.maximum(new.far, new.reversals) < 0)
