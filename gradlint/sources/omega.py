"""OmegaConf's reading of values: numbers, `${...}` and `key=value`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from gradlint.sources import configs, plain
from gradlint.sources.plain import OPEN
from gradlint.sources.reading import Unreadable
from gradlint.sources.shell import UNKNOWN

EXPONENT = re.compile(r"[-+]?\d+(?:\.\d*)?[eE][-+]?\d+")  # a number that YAML 1.1 takes for text
REFERENCE = re.compile(r"\$\{(\.*)([\w.\[\]-]+)\}")
MISSING = "???"
MOST_HOPS, LONGEST_TEXT = 20, 1_000


def resolved(tree: Any) -> Any:
    """A resolver such as `${oc.env:NAME}`, and a value that is missing, are left open."""
    if isinstance(tree, plain.Likely):
        return plain.likely(resolved(tree.value))
    return _resolved(tree, tree, [], MOST_HOPS, plain.allowance())


def _resolved(value: Any, root: Any, place: list[str], hops: int, left: Iterator[int]) -> Any:
    if not (next(left, 0) and hops):
        return OPEN
    if isinstance(value, dict):
        return {key: _resolved(each, root, [*place, key], hops, left) for key, each in value.items()}
    if isinstance(value, list):
        return [_resolved(each, root, [*place, str(n)], hops, left) for n, each in enumerate(value)]
    if not isinstance(value, str):
        return value
    if "${" not in value:
        return OPEN if value == MISSING else float(value) if EXPONENT.fullmatch(value) else value

    def target(reference: re.Match[str]) -> Any:
        keys = [*(place[: -len(reference[1])] if reference[1] else ()), *re.findall(r"[\w-]+", reference[2])]
        return _resolved(plain.at(root, keys), root, keys, hops - 1, left)

    def text(reference: re.Match[str]) -> str:
        found = target(reference)
        return UNKNOWN if found is OPEN or isinstance(found, (dict, list)) else str(found)

    if whole := REFERENCE.fullmatch(value):
        return target(whole)
    filled = REFERENCE.sub(text, value)
    return OPEN if UNKNOWN in filled or "${" in filled or "\\$" in value or filled[LONGEST_TEXT:] else filled


def value_of(word: str) -> Any:
    """What follows the `=` on a command line. A sweep, as in `a,b` or `range(3)`, has no one value."""
    is_container = word[:1] in ("[", "{")
    if UNKNOWN in word or "(" in word or ("," in word and not is_container and word[:1] not in "'\""):
        return OPEN
    if not word or word.lower() in ("yes", "no", "on", "off"):
        return word
    try:
        spaced = re.sub(r"([{,]\s*\w+):", r"\1: ", word) if is_container else word
        return plain.of(configs.parse(spaced, is_json=False), plain.allowance())
    except Unreadable:
        return OPEN


def assigned(tree: Any, key: str, value: Any) -> Any:
    """The tree after `a.b=value`. A list of which one item is changed is left open."""
    keys = key.split(".")
    for length in range(1, len(keys)):
        if isinstance(plain.at(tree, keys[:length]), list):
            return plain.merged(tree, plain.nested(keys[:length], OPEN))
    return plain.merged(tree, plain.nested(keys, value))


def of_words(words: tuple[str, ...]) -> Any:
    """As `from_cli` reads them."""
    tree: Any = {}
    for key, _, value in (word.partition("=") for word in words):
        tree = assigned(tree, key, value_of(value))
    return (
        tree
        if all("=" in word and UNKNOWN not in word.partition("=")[0] for word in words)
        else plain.likely(tree)
    )


def merged(earlier: Any, later: Any) -> Any:
    """Of two whole configurations."""
    tree = plain.merged(plain.bare(earlier), plain.bare(later))
    return plain.likely(tree) if plain.Likely in (type(earlier), type(later)) else tree
