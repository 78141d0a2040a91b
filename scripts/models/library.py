"""What the generator must be told of a library."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from torch import nn


@dataclass(frozen=True)
class Recipe:
    name: str
    family: str  # the models of one source file, which share most of their parts
    maker: Any  # the class or function whose source names the parts
    build: Callable[[], nn.Module]


class Library(ABC):
    name: str
    shards: int  # enough files that one is read in a millisecond
    is_exact = True
    factories: tuple[str, ...] = ()  # the functions that take a model's name
    wrappers: tuple[str, ...] = ()  # the classes that hold another library's model

    @property
    def release(self) -> str:
        return str(import_module(self.name).__version__).partition("+")[0]

    @abstractmethod
    def recipes(self) -> Iterator[Recipe]: ...

    def holds_layers(self, module: str) -> bool:
        """Whether the source of this Python module is read for the names of parts."""
        return module.partition(".")[0] == self.name

    def swaps_in(self, module: str, mentioned: set[str]) -> bool:
        """Whether code that mentions these names builds an architecture that a config chooses."""
        return False

    def base(self, model: Any) -> str | None:
        return None

    def heads(self, model: Any) -> list[str]:
        return []

    def tie(self, model: Any) -> None:
        """Tie whatever a config could."""
        return None

    def index(self) -> dict[str, Any]:
        """More entries for index.json."""
        return {}

    def files(self) -> dict[str, dict[str, Any]]:
        """More files for the release's folder."""
        return {}


def has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None
