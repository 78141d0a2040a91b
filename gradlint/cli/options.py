"""The flags that stand for settings."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from gradlint.sources.configuration import Configuration

LISTS = {  # each may be repeated, or hold several items with commas between
    "select": ("RULE", "Report only these codes, prefixes or names."),
    "extend-select": ("RULE", "Report these too."),
    "ignore": ("RULE", "Do not report these."),
    "per-file-ignores": ("PATTERN:RULE", "Do not report a rule in these files."),
    "exclude": ("PATTERN", "Skip these files and folders, and not the usual ones."),
    "extend-exclude": ("PATTERN", "Skip these too."),
    "library-versions": ("NAME==RELEASE", "Assume this release, whatever is pinned."),
    "facts": ("FILE", "Read your own library facts."),
    "cell-magics": ("NAME", "Read the body of this cell magic as Python."),
}
VALUES = {
    "min-severity": ("[error|warning|possible|note]", "Hide findings that are milder than this."),
    "zero-stage": ("[0|1|2|3|none]", "Assume this ZeRO stage, whatever the launch files say."),
    "baseline": ("FILE", "Hide the findings in this file, and not those in gradlint-baseline.json."),
    "cache-dir": ("FOLDER", "Keep the cache here, and not in .gradlint_cache."),
}
SWITCHES = {
    "respect-gitignore": "Skip what git ignores, as is usual.",
    "force-exclude": "Skip excluded files even if they are named.",
    "ignore-noqa": "Disregard suppression comments.",
    "unsafe-fixes": "Also make the fixes that change gradients.",
    "cache": "Use and keep what earlier runs have worked out, as is usual.",
}
VARIABLES = {"cache": "GRADLINT_CACHE", "cache-dir": "GRADLINT_CACHE_DIR"}


def settings_options(command: Callable[..., None]) -> Callable[..., None]:
    @click.option("--config", type=click.Path(path_type=Path), help="Read the settings from this file.")
    @click.option("--isolated", is_flag=True, help="Read no settings file.")
    @click.option("--no-baseline", is_flag=True, help="Show the findings in the baseline too.")
    @functools.wraps(command)
    def with_settings(config: Path | None, isolated: bool, no_baseline: bool, **others: Any) -> None:
        if config and isolated:
            raise click.UsageError("--config and --isolated exclude each other")
        given = {key: others.pop(key.replace("-", "_")) for key in (*LISTS, *VALUES, *SWITCHES)}
        flags = {key: _as_in_a_file(key, value) for key, value in given.items() if value not in (None, ())}
        flags |= {"baseline": False} if no_baseline else {}
        command(configuration=Configuration(flags, config and config.absolute(), isolated), **others)

    for key, text in reversed(SWITCHES.items()):
        click.option(f"--{key}/--no-{key}", default=None, envvar=VARIABLES.get(key), help=text)(with_settings)
    for key, (metavar, text) in reversed((LISTS | VALUES).items()):
        click.option(
            f"--{key}", metavar=metavar, multiple=key in LISTS, envvar=VARIABLES.get(key), help=text
        )(with_settings)
    return with_settings


def _as_in_a_file(key: str, value: Any) -> object:
    if key not in LISTS:
        return value
    items = [item.strip() for listed in value for item in listed.split(",") if item.strip()]
    if key == "library-versions":
        return dict(_pair(key, item.replace("==", "="), "=") for item in items)
    if key == "per-file-ignores":
        pairs = [_pair(key, item, ":") for item in items]
        return {pattern: [code for same, code in pairs if same == pattern] for pattern, _ in pairs}
    return items


def _pair(key: str, item: str, separator: str) -> tuple[str, str]:
    left, _, right = item.rpartition(separator)
    if not left:
        raise click.UsageError(f"--{key} takes {LISTS[key][0]}, not {item!r}")
    return left, right
