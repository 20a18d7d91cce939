"""Trains one task for every seed, rate and schedule at once, on JAX."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import keras
import numpy as np

from benchmarks.levels.rules import UNCLIPPED, Array, Rule
from benchmarks.networks.tasks import Task

# At a constant rate the last weights are noisy, so a loss is the mean of some checks.
_CHECKS, _GAP = 5, 20


class Contender(NamedTuple):
    """An optimizer, and a rule that clips before it. Its rates are `pace` x Adam's."""

    optimizer: Callable[[Any], keras.optimizers.Optimizer]
    rule: Rule = UNCLIPPED
    pace: float = 1.0


class Trainer:
    """The model's part of a step, which is compiled once for all contenders.

    A seed fixes the first weights and the batches, so contenders can be compared
    seed by seed. The rule behind "auto" was chosen with seeds below 100.
    """

    def __init__(self, task: Task, first_seed: int = 100) -> None:
        self.task, starts = task, []
        seeds = range(first_seed, first_seed + task.seeds)
        for seed in seeds:
            keras.utils.set_random_seed(seed)
            model = task.model()
            starts.append([v.value for v in model.trainable_variables])
        self._model, self._variables = model, model.trainable_variables
        self._updater = cache(self._make_updater)
        self._starts = jax.tree.map(lambda *each: jnp.stack(each), *starts)
        self._rows = np.stack([_draw(task, seed) for seed in seeds], axis=1)
        fixed = [v.value for v in model.non_trainable_variables]
        train, test = jax.tree.map(jnp.asarray, task.rows)

        def predict(weights: Any, x: Array) -> Array:
            return model.stateless_call(weights, fixed, x)[0]

        def loss(weights: Any, rows: Array) -> Array:
            return task.loss(train.y[rows], predict(weights, train.x[rows]))

        def score(weights: Any) -> Array:
            return (task.score or task.loss)(test.y, predict(weights, test.x))

        self._gradients = jax.jit(jax.vmap(jax.grad(loss)))
        self._losses = jax.jit(lambda runs: jax.lax.map(score, runs))

    def losses(
        self, contender: Contender, rates: Sequence[float], decays: Sequence[bool]
    ) -> np.ndarray:
        """Return the last held-out losses, by schedule, rate and seed."""
        axes = np.array(decays), np.array(rates), np.arange(self._rows.shape[1])
        grid = np.meshgrid(*axes, indexing="ij")
        decay, rate, seed = (axis.ravel() for axis in grid)
        weights = [start[seed] for start in self._starts]
        update, first = self._updater(contender)
        state = jax.tree.map(lambda x: np.repeat(x[None], len(seed), 0), first)
        checks, losses = self.task.steps - 1 - _GAP * np.arange(_CHECKS), []
        for t, rows in enumerate(self._rows):
            # A decaying rate has the same mean as a constant one.
            now = rate * np.where(decay, 2 - 2 * t / self.task.steps, 1)
            gradients = self._gradients(weights, rows[seed])
            weights, state = update(weights, state, gradients, now, t + 1.0)
            if t in checks:
                losses.append(self._losses(weights))
        return np.mean(losses, axis=0).reshape(grid[0].shape)

    def _make_updater(self, contender: Contender) -> tuple[Any, Any]:
        """Return the compiled update of all runs, and the first state of one."""
        rates, task, rule = [0.0], self.task, contender.rule
        optimizer = contender.optimizer(lambda: rates[0])
        self._model.compile(optimizer)
        optimizer.build(self._variables)

        def update(
            weights: Any, state: Any, gradients: Any, rate: Array, t: Array
        ) -> Any:
            rates[0], (slots, memory) = rate, state
            gradients = [
                g * (t > task.steps / 2) if i < task.frozen else g
                for i, g in enumerate(gradients)
            ]
            gradients, memory = rule.clip(memory, gradients, t)
            weights, slots = optimizer.stateless_apply(slots, gradients, weights)
            return weights, (slots, memory)

        first = [v.value for v in optimizer.variables], rule.start(len(self._variables))
        return (
            jax.jit(jax.vmap(update, (0, 0, 0, 0, None)), donate_argnums=(0, 1)),
            jax.tree.map(np.asarray, first),
        )


def _draw(task: Task, seed: int) -> np.ndarray:
    """Return the rows of each step."""
    rng, count = np.random.default_rng(seed), len(task.rows.train.y)
    if not (task.switches or task.bad_batches):
        return rng.integers(count, size=(task.steps, task.batch), dtype="int32")
    rows = rng.integers(count // 2, size=(task.steps, task.batch), dtype="int32")
    if task.switches:
        rows[task.steps // 2 :] += count // 2
    else:
        rows[rng.random(task.steps) < task.bad_batches] += count // 2
    return rows
