"""How well each class trains around its defaults.

    python -m benchmarks.defaults.rates

A dense net and a conv net learn scikit-learn's 8x8 digits, and a small transformer
learns to shift a sequence. The score is the mean loss over the last tenth of 1,000
steps, as a share of the first loss, and the median of three seeds.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import keras
import numpy as np
from keras import layers
from sklearn.datasets import load_digits

import keras_clipada

STEPS, BATCH, SEEDS = 1000, 16, 3
CLASSES = [
    name
    for name in keras_clipada.__all__
    if hasattr(getattr(keras_clipada, name), "update_step") and name != "Clipped"
]


def dense() -> keras.Model:
    hidden = [layers.Dense(64, "relu") for _ in range(3)]
    return keras.Sequential(
        [keras.Input((8, 8, 1)), layers.Flatten(), *hidden, layers.Dense(10)]
    )


def conv() -> keras.Model:
    hidden = [layers.Conv2D(n, 3, activation="relu") for n in (8, 16)]
    return keras.Sequential(
        [keras.Input((8, 8, 1)), *hidden, layers.Flatten(), layers.Dense(10)]
    )


def transformer() -> keras.Model:
    tokens = keras.Input((8,), dtype="int32")
    places = 0 * tokens + keras.ops.arange(8)
    x = layers.Embedding(16, 32)(tokens) + layers.Embedding(8, 32)(places)
    x = layers.LayerNormalization()(x)
    x = layers.LayerNormalization()(x + layers.MultiHeadAttention(2, 16)(x, x))
    x = layers.LayerNormalization()(x + layers.Dense(32)(layers.Dense(64, "relu")(x)))
    return keras.Model(tokens, layers.Dense(16)(x))


def batches(build: Callable[[], keras.Model]) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    if build is transformer:
        tokens = rng.integers(16, size=(STEPS, BATCH, 8))
        return tokens, np.roll(tokens, 1, axis=-1)
    digits = load_digits()
    rows = rng.integers(len(digits.target), size=(STEPS, BATCH))
    return digits.images[rows][..., None] / 16, digits.target[rows]


def scorer(
    build: Callable[[], keras.Model], optimizer: Any
) -> Callable[[float], float]:
    """Return learning rate -> score."""
    starts = []
    for seed in range(SEEDS):
        keras.utils.set_random_seed(seed)
        model = build()
        starts.append([v.value for v in model.trainable_variables])
    optimizer.build(model.trainable_variables)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    fixed, data = [v.value for v in model.non_trainable_variables], batches(build)

    def step(carry: Any, batch: Any) -> Any:
        (weights, state), (x, y) = carry, batch
        value, gradients = jax.value_and_grad(
            lambda w: loss(y, model.stateless_call(w, fixed, x)[0])
        )(weights)
        return optimizer.stateless_apply(state, gradients, weights), value

    run = jax.jit(lambda *carry: jax.lax.scan(step, carry, data)[1])

    def score(rate: float) -> float:
        optimizer.learning_rate = rate
        state = [v.value for v in optimizer.variables]
        losses = jnp.stack([run(start, state) for start in starts])
        return float(jnp.median(losses[:, -STEPS // 10 :].mean(axis=1) / losses[:, 0]))

    return score


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("classes", nargs="*", default=["Adam", *CLASSES])
    parser.add_argument("--b0", type=float, help="instead of the default")
    parser.add_argument(
        "--times",
        type=float,
        nargs="+",
        default=[1 / 3, 1, 3],
        help="multiples of the default rate",
    )
    args = parser.parse_args()
    print("| Class | Rate | `b0` | Dense | Conv | Transformer |\n" + "|---" * 6 + "|")
    for name in args.classes:
        cls = keras.optimizers.Adam if name == "Adam" else getattr(keras_clipada, name)
        options = {} if args.b0 is None else {"b0": args.b0}
        rate, b0 = float(cls().learning_rate.numpy()), getattr(cls(**options), "b0", "")
        cells = [
            ", ".join(f"{score(rate * times):.3f}" for times in args.times)
            for score in (
                scorer(net, cls(**options)) for net in (dense, conv, transformer)
            )
        ]
        print(f"| `{name}` | {rate:.3g} | {b0} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
