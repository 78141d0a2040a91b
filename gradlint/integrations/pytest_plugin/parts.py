"""The parameters that a test names: by module, by parameter, or by a pattern of names."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from torch.nn import Module, Parameter

from gradlint.core.text import suggestion
from gradlint.report.words import shown
from gradlint.trace.hooks import tree
from gradlint.trace.records.outline import holders

Part = Module | Parameter | str | re.Pattern[str]
MOST_NAMES = 40


def flattened(parts: object) -> list[Part]:
    """A list or a generator, such as `head.parameters()`, stands for its members."""
    __tracebackhide__ = True
    if isinstance(parts, Module | Parameter | str | re.Pattern):
        return [parts]
    if not isinstance(parts, Iterable) or hasattr(parts, "shape") or isinstance(parts, bytes):
        raise TypeError(
            f"a part is a module, a parameter or a pattern of names, not a `{type(parts).__name__}`"
        )
    return [each for part in parts for each in flattened(part)]


def chosen(model: Module, parts: list[Part]) -> set[int]:
    """The ids of their parameters. A tied weight goes by each of its names."""
    __tracebackhide__ = True
    named = dict(model.named_parameters(remove_duplicate=False))
    found: list[Parameter] = []
    for part in parts:
        if isinstance(part, Parameter):
            found.append(part)
        elif isinstance(part, Module):
            if not (own := tree.parameters(part)):
                raise ValueError(f"this `{type(part).__name__}` has no parameters")
            found += own
        elif matching := [each for name, each in named.items() if _matches(part, name)]:
            found += matching
        else:
            raise ValueError(_unmatched(part if isinstance(part, str) else part.pattern, list(named)))
    return set(map(id, found))


def _matches(pattern: str | re.Pattern[str], name: str) -> bool:
    if isinstance(pattern, str):
        return any(fnmatchcase(path, pattern) for path in holders(name)[1:])
    return bool(pattern.search(name))


def _unmatched(pattern: str, names: list[str]) -> str:
    paths = dict.fromkeys(path for name in folded(names) for path in holders(name)[1:])
    is_inner = any(_matches(f"*.{pattern}", name) for name in names)
    hint = f"; did you mean `*.{pattern}`?" if is_inner else suggestion(pattern, paths) or "."
    return f"no parameter or module matches `{shown(pattern)}`{shown(hint)} The model has:\n{listing(names)}"


def folded(names: list[str]) -> list[str]:
    """In a long list, names that differ only in their numbers become one pattern."""
    if len(names) <= MOST_NAMES // 2:
        return names
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"(?<![^.])\d+(?![^.])", "*", name), []).append(name)
    return [pattern if members[1:] else members[0] for pattern, members in groups.items()]


def listing(names: list[str]) -> str:
    short = folded(names)
    rest = [f"and {len(short) - MOST_NAMES} more"] if len(short) > MOST_NAMES else []
    return "\n".join(f"  {shown(name)}" for name in [*short[:MOST_NAMES], *rest])
