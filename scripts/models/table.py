"""Turns specimens into the files of one release's folder."""

import json
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from importlib import import_module
from itertools import groupby
from pathlib import Path
from typing import Any

from gradlint.core import data
from gradlint.core.models import shard_of, spelled_out
from scripts.models import words
from scripts.models.building import Specimen, Tree, examine
from scripts.models.library import Library, Recipe

Json = dict[str, Any]


def write(library: Library, folder: Path) -> None:
    families: dict[str, Json] = {}
    unbuilt: list[str] = []
    for key, recipes in by_family(library).items():
        if (entry := family(library, recipes, unbuilt)) is not None:
            families[key] = entry
    files: dict[str, Json] = {
        "index.json": {
            "exact": library.is_exact,
            "shards": library.shards,
            "factories": list(library.factories),
            "models": dict(sorted((name, key) for key, each in families.items() for name in each["models"])),
            "unbuilt": sorted(unbuilt),
            **library.index(),
        },
        "words.json": {"words": sorted({word for each in families.values() for word in _all_words(each)})},
        **library.files(),
    }
    for key, entry in families.items():
        files.setdefault(shard_of(key, library.shards), {"families": {}})["families"][key] = entry
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("*.json"):
        old.unlink()
    header = {"format": data.FORMAT, "library": library.name, "release": library.release}
    for name, content in files.items():
        (folder / name).write_text(_text(header | content) + "\n", encoding="utf-8", newline="\n")


def by_family(library: Library) -> dict[str, list[Recipe]]:
    recipes = sorted(library.recipes(), key=lambda recipe: (recipe.family, recipe.name))
    return {key: list(group) for key, group in groupby(recipes, lambda recipe: recipe.family)}


def family(library: Library, recipes: Iterable[Recipe], unbuilt: list[str]) -> Json | None:
    """The entry of one family. The names of the models that cannot be built are added to `unbuilt`."""
    parts = Parts()
    models: dict[str, Json] = {}
    vocabularies: dict[str, set[str]] = {}
    in_tree: dict[str, set[str]] = {}
    for recipe in recipes:
        try:
            specimen = examine(library, recipe)
        except Exception as error:  # a default config may be wrong in any way
            print(f"{recipe.name} is left out: {error!r:.200}", file=sys.stderr)
            unbuilt.append(recipe.name)
            continue
        reading = words.read(library, [recipe.maker, *_classes(specimen)])
        in_tree[recipe.name] = set(_names(specimen.tree))
        vocabularies[recipe.name] = reading.words
        model = {
            "root": parts.label(specimen.tree),
            "base": specimen.base,
            "heads": specimen.heads,
            "tied": specimen.tied,
            "shared": specimen.shared,
            "open": _is_open(library, specimen, reading),
        }
        models[recipe.name] = {key: value for key, value in model.items() if value}
    if not models:
        return None
    common = set.intersection(*vocabularies.values()) - set.intersection(*in_tree.values())
    for name, model in models.items():
        if own := vocabularies[name] - common - in_tree[name]:
            model["words"] = " ".join(sorted(own))
    return {"words": " ".join(sorted(common)), "models": models, "parts": parts.lines}


class Parts:
    """The distinct subtrees of a family, each as one line under a label."""

    def __init__(self) -> None:
        self.lines: dict[str, str] = {}
        self._labels: dict[tuple[str, str], str] = {}
        self._seen: dict[int, tuple[Tree, str]] = {}  # holds each tree, so that its id stays its own
        self._variants: Counter[str] = Counter()

    def label(self, tree: Tree) -> str:
        if id(tree) not in self._seen:
            for name in (*tree.parameters, *dict(tree.children)):
                if re.search(r"[\s=]", name):
                    raise ValueError(f"the format cannot hold the name {name!r} in {tree.cls}")
            children = [(name, self.label(child)) for name, child in tree.children]
            line = " ".join([*tree.parameters, *_folded(children)])
            if (tree.cls, line) not in self._labels:
                self._variants[tree.cls] += 1
                count = self._variants[tree.cls]
                label = tree.cls if count == 1 else f"{tree.cls}~{count}"
                self._labels[tree.cls, line], self.lines[label] = label, line
            self._seen[id(tree)] = tree, self._labels[tree.cls, line]
        return self._seen[id(tree)][1]


def _folded(children: list[tuple[str, str]]) -> Iterator[str]:
    """Equal blocks with consecutive numbers become `0..11=Block`."""

    def run_of(item: tuple[int, tuple[str, str]]) -> tuple[int | str, str]:
        position, (name, label) = item
        return int(name) - position if re.fullmatch(r"0|[1-9]\d*", name) else name, label

    for (_, label), run in groupby(enumerate(children), run_of):
        first, *rest = (name for _, (name, _) in run)
        yield f"{first}..{rest[-1]}={label}" if rest else f"{first}={label}"


def _is_open(library: Library, specimen: Specimen, reading: words.Reading) -> bool:
    if reading.is_open or any(name in library.wrappers for _, name in specimen.classes):
        return True
    # A name that the source does not spell comes from the config, and another config may give another.
    names = {name for name in _names(specimen.tree) if not name.isdigit()}
    return not library.is_exact and not names <= {specimen.base, *spelled_out(reading.words)}


def _classes(specimen: Specimen) -> Iterator[Any]:
    return (getattr(import_module(module), name, None) for module, name in specimen.classes)


def _names(tree: Tree) -> Iterator[str]:
    yield from (*tree.parameters, *dict(tree.children))
    for child in {id(child): child for _, child in tree.children}.values():
        yield from _names(child)


def _all_words(entry: Json) -> Iterator[str]:
    texts = [
        entry["words"],
        *entry["parts"].values(),
        *(m.get("words", "") for m in entry["models"].values()),
    ]
    names = (each.partition("=")[0] for text in texts for each in text.split())
    return (name for name in names if not re.fullmatch(r"[\d.]+", name))


def _text(value: Any) -> str:
    """JSON with a line for each model, part and word, which keeps a diff small."""
    if isinstance(value, dict) and value and "root" not in value:
        return "{\n" + ",\n".join(f"{json.dumps(key)}: {_text(each)}" for key, each in value.items()) + "\n}"
    return json.dumps(value, indent=0 if isinstance(value, list) else None)
