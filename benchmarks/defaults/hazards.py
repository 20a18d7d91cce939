"""Two ways in which the paper's Adam variants surprise.

    python -m benchmarks.defaults.hazards

Each figure is the length of one step of a single weight.
"""

import os

os.environ["KERAS_BACKEND"] = "jax"

import jax
import jax.numpy as jnp
import keras

from keras_clipada import ClipAdam, ClipRAdam, ClipRAdamD


def last_step(optimizer: keras.optimizers.Optimizer, gradients: list[float]) -> float:
    optimizer.build([keras.Variable([0.0])])

    def step(state: list, g: jax.Array) -> tuple[list, jax.Array]:
        (x,), state = optimizer.stateless_apply(state, [g[None]], [jnp.zeros(1)])
        return state, -x[0]

    start = [v.value for v in optimizer.variables]
    return float(jax.lax.scan(step, start, jnp.array(gradients))[1][-1])


def main() -> None:
    print("A gradient of 1 after n zeros, at the default rate of 0.001")
    for cls in (ClipAdam, ClipRAdamD):
        for zeros in (1000, 10_000, 20_000):
            step = last_step(cls(), [0.0] * zeros + [1.0])
            print(f"{cls.__name__}, n = {zeros}: {step:.3g}")
    print('\nThe tenth gradient of 1, with eta="lr_squared"')
    for rate in (1e-2, 1e-3, 1e-4):
        step = last_step(ClipRAdam(rate, eta="lr_squared"), [1.0] * 10)
        print(f"ClipRAdam, rate {rate}: {step:.3g}")


if __name__ == "__main__":
    main()
