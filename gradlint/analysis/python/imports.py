"""Imports. Of a project's module, only the statements run that a name needs. Libraries are known by name.

A script also runs the set-up of the modules that it imports directly, such as a switch of grad mode.
"""

from __future__ import annotations

import builtins
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path as File

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.code import TopLevel
from gradlint.analysis.domain.history import History
from gradlint.analysis.domain.marks import HandedOver
from gradlint.analysis.domain.summary import SETS_UP
from gradlint.analysis.domain.values import Ambient, Const, Mark, Namespace, Ref, Value, unknown
from gradlint.analysis.python.machine import Frame, Machine
from gradlint.syntax import tree
from gradlint.syntax.outline import Imported

STEPS_PER_IMPORT = 2_000


def run(m: Machine, node: tree.Import) -> None:
    importer = m.frame.scope.module
    if node.name == "*":
        importer.starred.append(_module(m, node.module, node.level, importer))
    elif node.name:
        bound = node.alias or node.name
        can_wait = m.frame.scope is importer.scope and m.code.imported(importer.file, bound)
        if not can_wait:  # else `global_name` finds it when it is first read
            m.bind(bound, _imported(m, (node.module, node.level, node.name), importer, node))
    else:
        name = node.module if node.alias else node.module.partition(".")[0]
        m.bind(node.alias or name, _module(m, name, 0, importer))


def member(m: Machine, module: Namespace, name: str, site: tree.Node) -> Value:
    if (found := global_name(m, module, name, site, is_starred=False)) is not None:
        return found
    if module.file.name == "__init__.py" and (file := m.code.module(name, 1, module.file, m.script)):
        return load(m, file)
    return global_name(m, module, name, site) or unknown()


def global_name(
    m: Machine, module: Namespace, name: str, site: tree.Node, is_starred: bool = True
) -> Value | None:
    cells = module.scope.cells
    if name not in cells and name not in module.sought:
        module.sought.add(name)
        if imported := m.code.imported(module.file, name):
            cells[name] = _imported(m, imported, module, site)
        elif m.sets_up:
            define(m, module, name)
        else:
            with aside(m):
                define(m, module, name)
    return cells.get(name) or (_starred(m, module, name, site) if is_starred else None)


def load(m: Machine, path: File) -> Namespace:
    file = path if path.suffix in (".py", ".ipynb") or path == m.script else path / "__init__.py"
    if file not in m.modules:
        m.modules[file] = Namespace(file)
        m.modules[file].scope.cells["__name__"] = Const(file.stem)
    return m.modules[file]


def by_name(m: Machine, package: str) -> Value:
    """As `importlib` would find it for the script."""
    return _module(m, package, 0, m.frame.scope.module)


def define(m: Machine, module: Namespace, name: str) -> None:
    run_once(m, module, m.code.needed_for(module.file, name, module.is_script))


def run_once(m: Machine, module: Namespace, statements: Sequence[TopLevel]) -> None:
    due = [each for each in statements if each not in module.has_run]
    module.has_run.update(due)
    if due:
        with as_on_import(m, module):
            for each in due:
                m.run(each.block)


@contextmanager
def as_on_import(m: Machine, module: Namespace) -> Iterator[None]:
    """What runs inside is apart from what holds around it, and is never undone."""
    before = m.frames, m.steps, m.limit, m.repeats, m.last_return, m.path, m.ambient
    cares_about, m.cares_about = m.cares_about, SETS_UP
    with m.state.permanently():
        m.frames, m.steps, m.limit, m.repeats = [], 0, STEPS_PER_IMPORT, 1
        m.path, m.ambient = paths.ANYWHERE, Ambient()
        try:
            with m.entering(Frame(module.scope, m.state.checkpoint())):
                yield
        finally:
            m.frames, m.steps, m.limit, m.repeats, m.last_return, m.path, m.ambient = before
            m.cares_about = cares_about


@contextmanager
def aside(m: Machine) -> Iterator[None]:
    """A real run has done this long before, so it is no part of the present history."""
    history, m.history = m.history, History()
    try:
        yield
    finally:
        history, m.history = m.history, history
    for mark, target in history.targets(Mark):
        if target.is_module:
            m.record(HandedOver(mark.site, m.path), target)


def _imported(m: Machine, imported: Imported, importer: Namespace, site: tree.Node) -> Value:
    module, level, name = imported
    found = _module(m, module, level, importer)
    if name is None:
        return found
    return member(m, found, name, site) if isinstance(found, Namespace) else m.read(found, name, site)


def _starred(m: Machine, module: Namespace, name: str, site: tree.Node) -> Value | None:
    if hasattr(builtins, name) or name.startswith("__"):
        return None
    listed = (
        Ref(each) if isinstance(each, str) else load(m, each)
        for each in m.code.starred(module.file, name, m.script)
    )
    for source in (*reversed(module.starred), *listed):
        if isinstance(source, Namespace) and (found := global_name(m, source, name, site, is_starred=False)):
            return found
        if isinstance(source, Ref) and name[0].isupper() and m.libraries.describes(f"{source.name}.{name}"):
            return Ref(f"{source.name}.{name}")
    return None


def _module(m: Machine, name: str, level: int, importer: Namespace) -> Value:
    if not level and m.libraries.is_library(name):
        return Ref(name)
    if file := m.code.module(name, level, importer.file, m.script):
        return load(m, file)
    return unknown() if level else Ref(name)
