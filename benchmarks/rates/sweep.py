"""The losses of one task over a grid of rates, measured when they are first needed."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from benchmarks.networks.runs import Contender

# The logarithm of each seed's loss, by the place of the rate from the best one.
Curve: TypeAlias = dict[int, np.ndarray]
# A run that diverges counts as this loss.
LOST = 1e30
# The grid has two places for each factor of 10. A best rate is within so many of 0.
_FURTHEST = 12


class Sweep:
    """Place 0 of the grid is the task's `rate` times the contender's `pace`."""

    def __init__(
        self,
        make_trainer: Callable[[], Any],
        contenders: Mapping[str, Contender],
        decays: bool,
        folder: Path,
    ) -> None:
        self._make_trainer, self._contenders = make_trainer, contenders
        self._decays, self._folder = decays, folder
        folder.mkdir(parents=True, exist_ok=True)

    @cached_property
    def _trainer(self) -> Any:
        return self._make_trainer()

    def logs(self, name: str, place: int) -> np.ndarray:
        """Return the logarithm of each seed's loss."""
        path = self._folder / f"{name} {place}.npy"
        if not path.exists():
            contender, trainer = self._contenders[name], self._trainer
            rate = trainer.task.rate * contender.pace * 10 ** (place / 2)
            np.save(path, trainer.losses(contender, [rate], [self._decays]).ravel())
        return np.log(np.fmin(np.load(path).astype("float64"), LOST))

    def curve(self, name: str, origin: int, places: Iterable[int]) -> Curve:
        return {place: self.logs(name, origin + place) for place in places}

    def best(self, name: str) -> int:
        """Walk from place 0 to one whose loss is below those of its two neighbours."""
        place = 0
        while abs(place) < _FURTHEST:
            # Where all three are lost, the walk goes down.
            around = place - 1, place, place + 1
            lowest = min(around, key=lambda each: self.logs(name, each).mean())
            if lowest == place:
                break
            place = lowest
        return place
