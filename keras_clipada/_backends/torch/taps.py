"""Between two steps on PyTorch."""

from typing import Any

import torch

from keras_clipada._backends.protocols.fit import Tap
from keras_clipada._backends.torch.ops import assign
from keras_clipada._types import Tensor


class TorchTap(Tap):
    @torch.no_grad()
    def take(self, outputs: Any = None) -> tuple[Tensor, Any]:
        variables = self.variables()
        result, written = self.reading([v.value for v in variables])
        for variable, value in zip(variables, written, strict=False):
            assign(variable, value)
        return result, outputs
