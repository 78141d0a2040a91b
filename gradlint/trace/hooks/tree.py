"""Lists a module's submodules and parameters from its own dictionaries.

A model's own `modules` and `parameters` may have side effects: peft's attention makes new parameters there.
"""

from __future__ import annotations

from torch.nn import Module, Parameter

from gradlint.trace.hooks import internals


def named_modules(root: Module, prefix: str = "") -> list[tuple[str, Module]]:
    """In torch's order, and each once."""
    found: dict[int, tuple[str, Module]] = {}
    pending = [(prefix, root)]
    while pending:
        path, module = pair = pending.pop()
        if id(module) not in found:
            found[id(module)] = pair
            if internals.children(module):
                dot, children = path and path + ".", internals.children(module).items()
                pending += [(dot + name, child) for name, child in children if child is not None][::-1]
    return list(found.values())


def modules(root: Module) -> list[Module]:
    found: dict[int, Module] = {}
    pending = [root]
    while pending:
        if id(module := pending.pop()) not in found:
            found[id(module)] = module
            if internals.children(module):
                pending += [child for _, child in internals.children(module).items() if child is not None][
                    ::-1
                ]
    return list(found.values())


def named_parameters(root: Module, prefix: str = "") -> list[tuple[str, Parameter]]:
    found: dict[int, tuple[str, Parameter]] = {}
    for path, module in named_modules(root, prefix):
        for name, parameter in internals.own_parameters(module).items():
            if parameter is not None and id(parameter) not in found:
                found[id(parameter)] = f"{path}.{name}" if path else name, parameter
    return list(found.values())


def parameters(root: Module) -> list[Parameter]:
    held = (each for module in modules(root) for _, each in internals.own_parameters(module).items())
    return list({id(each): each for each in held if each is not None}.values())
