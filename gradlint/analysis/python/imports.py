"""Imports: the project's own modules are run, and everything else is known by name."""

from __future__ import annotations

from pathlib import Path as File

from gradlint.analysis.domain import paths
from gradlint.analysis.domain.values import Ambient, Const, Namespace, Ref, Value, unknown
from gradlint.analysis.python.machine import Frame, Machine
from gradlint.syntax import tree


def run(m: Machine, node: tree.Import) -> None:
    if node.name is None:
        name = node.module if node.alias else node.module.partition(".")[0]
        m.bind(node.alias or name, _module(m, name, 0))
    elif node.name == "*":
        m.frame.scope.module.starred.append(_module(m, node.module, node.level))
    else:
        value = m.read(_module(m, node.module, node.level), node.name, node)
        m.bind(node.alias or node.name, value)


def member(m: Machine, module: Namespace, name: str) -> Value:
    if (found := module.scope.cells.get(name)) is not None:
        return found
    is_package = module.file.name == "__init__.py"
    if is_package and (file := m.program.launches.project.find_module(name, 1, module.file, m.script)):
        return load(m, file)
    return starred(m, module, name) or unknown()


def starred(m: Machine, module: Namespace, name: str, seen: tuple[Namespace, ...] = ()) -> Value | None:
    for source in reversed(module.starred):
        if isinstance(source, Namespace) and source not in seen:
            if found := source.scope.cells.get(name) or starred(m, source, name, (*seen, module)):
                return found
        elif isinstance(source, Ref) and name[0].isupper() and m.libraries.describes(f"{source.name}.{name}"):
            return Ref(f"{source.name}.{name}")
    return None


def load(m: Machine, path: File) -> Namespace:
    """Run a module's top level, once, as nothing around the import could affect it."""
    file = path if path.suffix == ".py" else path / "__init__.py"
    if file in m.modules:
        return m.modules[file]
    source = m.program.load(file) if file == path else tree.File()
    module = m.modules[file] = Namespace(file, source.body, source.words)
    module.scope.cells["__name__"] = Const(file.stem)
    before = m.frames, m.steps, m.repeats, m.importing, m.path, m.ambient
    with m.state.permanently():
        m.frames, m.steps, m.repeats, m.importing, m.path, m.ambient = (
            [],
            0,
            1,
            True,
            paths.ANYWHERE,
            Ambient(),
        )
        try:
            with m.entering(Frame(module.scope, m.state.checkpoint())):
                m.run(module.body)
        finally:
            m.frames, m.steps, m.repeats, m.importing, m.path, m.ambient = before
    return module


def _module(m: Machine, name: str, level: int) -> Value:
    importer = m.frame.scope.module.file
    if not level and m.libraries.is_library(name):
        return Ref(name)
    file = m.program.launches.project.find_module(name, level, importer, m.script)
    if file:
        return load(m, file)
    return unknown() if level else Ref(name)
