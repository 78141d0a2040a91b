"""Names a set of parameters by the parts of the model that hold exactly that set."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate

from gradlint.core.text import MOST_NAMES


class ModelOutline:
    """The models' parts, by their dotted paths. A lone model's own path is empty."""

    def __init__(self) -> None:
        self.variables: dict[str, str] = {}  # the user's names for those that have only a number, or no path
        self.parameters: list[str] = []

    @cached_property
    def _sizes(self) -> Counter[str]:
        """How many parameters each part holds."""
        return Counter(path for parameter in self.parameters for path in holders(parameter))

    def subject(self, parameters: Iterable[str], loose: Sequence[str] = ()) -> str:
        """Such as "`encoder`" or "each `v_proj` in `layers`". It takes a singular verb.

        `loose` names further parameters, which no model holds.
        """
        ways = [holders(name) for name in dict.fromkeys(parameters)]
        chosen = Counter(path for way in ways for path in way)
        whole = (next(path for path in way if chosen[path] >= self._sizes[path]) for way in ways)
        parts = list(dict.fromkeys(whole))
        names = list(dict.fromkeys(map(_last, parts)))
        if len(names) < len(parts) and not (loose or any(map(str.isdigit, names))):
            holder = [path for path in ways[0] if chosen[path] == len(ways)][-1]
            alike = {path for path in self._sizes if _last(path) in names and holder in holders(path)[:-1]}
            if alike == set(parts):
                return f"each {_joined([f'`{name}`' for name in names])} in {self._title(holder)}"
        titles = [*map(self._title, parts), *(f"`{name}`" for name in loose)]
        return f"each of {_joined(titles)}" if titles[1:] else titles[0]

    def _title(self, path: str) -> str:
        model, variable = self.variables.get(""), self.variables.get(path)
        if not path:
            return f"`{model}`" if model else "the model"
        title = f"`{path}`" if not path[0].isdigit() else f"`{model}.{path}`" if model else f"layer `{path}`"
        return f"`{variable}` ({title})" if variable else title


def holders(path: str) -> list[str]:
    """From the outermost to itself."""
    return ["", *accumulate(path.split("."), "{}.{}".format)]


def _last(path: str) -> str:
    return path.rpartition(".")[2]


def _joined(names: Sequence[str]) -> str:
    *others, last = names if len(names) <= MOST_NAMES else [*names[:2], f"{len(names) - 2} more"]
    return f"{', '.join(others)} and {last}" if others else last
