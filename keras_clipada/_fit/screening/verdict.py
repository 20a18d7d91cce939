"""Which rows of a batch are left out, and what weight the others get."""

from typing import Any

import keras

from keras_clipada._backends import ops
from keras_clipada._backends.protocols.rows import Count
from keras_clipada._fit.screening import batches
from keras_clipada._fit.screening.events import History
from keras_clipada._fit.screening.faults import Faults, find_faults
from keras_clipada._fit.screening.probe import Probe, Response
from keras_clipada._fit.screening.suspects import suspects
from keras_clipada._fit.screening.wildness import Verdict, weigh
from keras_clipada._types import Tensor


def judge(
    probe: Probe,
    batch: Any,
    count: Count,
    factor: float | None,
    history: Tensor,
    failed_batches: Tensor,
) -> tuple[Verdict, Faults, Response]:
    """Judge a batch, given a packed `History`. With no `factor`, no row is wild."""
    x, y, _ = keras.utils.unpack_x_y_sample_weight(batch)
    has_nonfinite = batches.has_nonfinite(batch, count)
    features = suspects(x, count, factor) if factor else None
    is_suspect = features.rows if features else batches.in_any([], count)
    response = probe.respond(batch, count, is_suspect, has_nonfinite)
    is_uneven = batches.is_uneven(batch, count)
    faults = find_faults(response, has_nonfinite, is_suspect, is_uneven, failed_batches)

    wild = None
    if features and factor:
        targets = suspects(y, count, factor)
        if ops.peek(ops.any(features.rows | targets.rows)) is not False:
            past = History.of(history)
            wild = weigh(features, targets, response, faults.is_sound, factor, past)
    # Without a suspect, no row is wild.
    wild = wild or Verdict(ops.cast(~is_suspect, "float32"), is_suspect, 0 * history)
    weights = ops.where(faults.is_sound | faults.unjudged, wild.weights, 0.0)
    return wild._replace(weights=weights), faults, response
