"""What jsonargparse, the parser of `LightningCLI`, makes of a command line and the files that it names."""

from __future__ import annotations

from collections.abc import Callable, Collection
from typing import Any

from gradlint.sources import flags, omega, plain
from gradlint.sources.flags import Words
from gradlint.sources.plain import OPEN
from gradlint.sources.shell import ANY_WORDS, UNKNOWN

SUBCOMMAND = "subcommand"
CONFIG_FLAGS = ("--config", "-c")


def parsed(arguments: Words, read: Callable[[str], Any], subcommands: Collection[str]) -> Any:
    """Later words and files override earlier ones."""
    chosen = next((word for word in arguments if word in subcommands), None)
    tree: Any = {SUBCOMMAND: chosen} if chosen else {}
    is_sure = ANY_WORDS not in arguments
    for flag, words, _ in flags.runs([each for each in arguments if each not in (chosen, ANY_WORDS)]):
        is_sure &= UNKNOWN not in (flag, *words[bool(flag) :])
        if flag in CONFIG_FLAGS:
            content = read(words[0]) if words else OPEN
            content = content.get(chosen, content) if isinstance(content, dict) else content
            tree = _merged(tree, content if isinstance(content, dict) else {OPEN: OPEN})
        elif flag:
            keys = flag.lstrip("-").rstrip("+").split(".")
            value = omega.value_of(words[0]) if len(words) == 1 and flag[-1] != "+" else OPEN
            if len(keys) == 1 and isinstance(value, str):  # a class, or the file of one section
                value = read(value) if value.endswith((".yaml", ".yml")) else {"class_path": value}
            tree = _merged(tree, plain.nested(_spelt_out(keys, tree), value))
    tree = omega.resolved(tree | ({SUBCOMMAND: chosen} if chosen else {}))
    return tree if is_sure else plain.likely(tree)


def _merged(tree: Any, later: dict[Any, Any]) -> Any:
    """The arguments of one class may not suit the class that takes its place."""
    for key, each in later.items():
        if plain.at(each, ["class_path"]) not in (OPEN, plain.at(tree, [key, "class_path"])):
            tree = {name: kept for name, kept in tree.items() if name != key}
    return plain.merged(tree, later)


def _spelt_out(keys: list[str], tree: Any) -> list[str]:
    """`--model.depth` is short for `--model.init_args.depth`."""
    found: list[str] = []
    for key in keys:
        if key not in ("class_path", "init_args") and plain.at(tree, [*found, "class_path"]) is not OPEN:
            found.append("init_args")
        found.append(key)
    return found
