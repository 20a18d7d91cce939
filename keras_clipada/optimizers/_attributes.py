"""An optimizer's arguments as its attributes."""

from typing import Any


class Argument:
    """A constructor argument. It is read-only: a compiled step would not follow it."""

    _advice = "make a new optimizer"

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimizer: Any, owner: type) -> Any:
        if optimizer is None:
            return self
        if self._name not in optimizer._arguments:
            raise AttributeError(f"{owner.__name__} has no `{self._name}`.")
        return self._read(optimizer)

    def __set__(self, optimizer: Any, value: Any) -> None:
        raise AttributeError(
            f"`{self._name}` is fixed at construction: {self._advice}. "
            f"Received: {self._name}={value!r}"
        )

    def _read(self, optimizer: Any) -> Any:
        return optimizer._arguments[self._name]


class ClipArgument(Argument):
    """`clip_level` or `clip_mode`, which Keras' clipping attributes can replace."""

    _advice = (
        "make a new optimizer. For a level that changes, give it a schedule or a "
        "`keras.Variable`"
    )

    def _read(self, optimizer: Any) -> Any:
        return getattr(optimizer._clip_config, self._name.removeprefix("clip_"))


class KerasClipping(Argument):
    """`clipnorm`, `global_clipnorm` or `clipvalue`, as a view of the `ClipConfig`."""

    def __get__(self, optimizer: Any, owner: type) -> Any:
        return self if optimizer is None else optimizer._clip_config.read(self._name)

    def __set__(self, optimizer: Any, value: Any) -> None:
        # Keras' constructor writes None before there is a `ClipConfig`.
        if hasattr(optimizer, "_clip_config"):
            optimizer._clip_config.assign(self._name, value)
