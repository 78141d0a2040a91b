"""The content of a DeepSpeed JSON or accelerate YAML file."""

from __future__ import annotations

from typing import Any

from gradlint.sources.reading import Unreadable

MOST_DEPTH = 100
MOST_KEYS = 10_000


def parse(text: str, is_json: bool) -> Any:
    """Raises `Unreadable`."""
    if not text.strip():
        raise Unreadable("it is empty")
    try:
        return _json(text) if is_json else _yaml(text)
    except RecursionError as error:
        raise Unreadable("it is nested too deeply") from error
    except Exception as error:  # both parsers raise whatever they trip over
        cause = (
            "it has an unresolved merge conflict" if "\n<<<<<<< " in text else " ".join(str(error).split())
        )
        raise Unreadable(f"it is not valid {'JSON' if is_json else 'YAML'} ({cause[:300]})") from error


def _json(text: str) -> Any:
    import hjson  # as DeepSpeed does, which allows comments and trailing commas

    return hjson.loads(text)


def _yaml(text: str) -> Any:
    import yaml

    class BoundedLoader(yaml.SafeLoader):
        """A YAML loader that limits nesting and the number of keys.

        Deep nesting takes quadratic time, and `<<` can double a mapping with each line.
        """

        depth = keys = 0

        def compose_node(self, parent: Any, index: Any) -> Any:
            self.depth += 1
            if self.depth > MOST_DEPTH:
                raise RecursionError
            node = super().compose_node(parent, index)
            self.depth -= 1
            return node

        def flatten_mapping(self, node: Any) -> None:
            super().flatten_mapping(node)
            self.keys += len(node.value)
            if self.keys > MOST_KEYS:
                raise ValueError(f"it expands to more than {MOST_KEYS:,} keys")

    return yaml.load(text, BoundedLoader)
