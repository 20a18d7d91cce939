"""A part of the store that Keras hands to `load_own_variables`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class StoreView(Mapping[str, Any]):
    """Some entries of a file. Each is read when it is needed, to save memory."""

    store: Any
    shown: list[str]

    def __getitem__(self, key: str) -> Any:
        return self.store[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self.shown)

    def __len__(self) -> int:
        return len(self.shown)
