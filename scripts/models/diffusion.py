"""diffusers."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import diffusers

from scripts.models import configs
from scripts.models.library import Library, Recipe


class Diffusers(Library):
    name = "diffusers"
    shards = 6
    is_exact = False

    def recipes(self) -> Iterator[Recipe]:
        for name in dir(diffusers.models):
            cls: Any = getattr(diffusers.models, name) if name[0].isupper() else None
            if diffusers.ModelMixin in getattr(cls, "__mro__", ())[1:]:
                build = partial(cls, **configs.keywords(name, self.name))
                yield Recipe(name, cls.__module__.rpartition(".")[2], cls, build)

    def holds_layers(self, module: str) -> bool:
        return module.startswith("diffusers.models.") and not module.endswith(".modeling_utils")

    def swaps_in(self, module: str, mentioned: set[str]) -> bool:
        return any(name.startswith("AutoModel") for name in mentioned)
