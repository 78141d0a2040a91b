"""Builds a model without weights, and notes what it is made of."""

import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from scripts.models.library import Library, Recipe

FILLS = ("normal_", "uniform_", "erfinv_", "mul_", "div_", "add_", "clamp_", "fill_", "zero_")


class Tree(NamedTuple):
    cls: str
    parameters: tuple[str, ...]
    children: tuple[tuple[str, "Tree"], ...]


@dataclass(frozen=True)
class Specimen:
    tree: Tree
    classes: frozenset[tuple[str, str]]  # the Python module and the name of each class in the tree
    base: str | None
    heads: list[str]
    tied: dict[str, str]
    shared: dict[str, str]


def examine(library: Library, recipe: Recipe) -> Specimen:
    model = build(recipe)
    tree, base, heads = _tree(model, {}), library.base(model), library.heads(model)
    classes = frozenset((type(each).__module__, type(each).__name__) for each in model.modules())
    shared = _repeats(_modules(model))
    outermost = {name: kept for name, kept in shared.items() if name.rpartition(".")[0] not in shared}
    tied = _repeats(_parameters(model))
    library.tie(model)
    return Specimen(tree, classes, base, heads, tied | _repeats(_parameters(model)), outermost)


def build(recipe: Recipe) -> nn.Module:
    initialisers = [name for name in dir(nn.init) if name.endswith("_") and not name.startswith("_")]
    with warnings.catch_warnings(), _skipping(nn.init, initialisers):
        warnings.simplefilter("ignore")
        try:
            with torch.device("meta"), _skipping(torch.Tensor, FILLS):
                return recipe.build()
        except RuntimeError:  # it computes its sizes with tensors, which have no values on the meta device
            with register_module_parameter_registration_hook(_emptied):
                return recipe.build()


def _skipping(owner: Any, names: Iterable[str]) -> Any:
    """Initialising takes most of the time, even on the meta device."""
    idle: dict[str, Any] = dict.fromkeys(names, lambda tensor, *_, **__: tensor)
    return patch.multiple(owner, **idle)


def _emptied(module: nn.Module, name: str, parameter: nn.Parameter) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def class_name(module: nn.Module) -> str:
    for cls in type(module).__mro__:
        if cls is not nn.Module and getattr(nn, cls.__name__, None) is cls:
            return f"nn.{cls.__name__}"
    return "nn.Module" if type(module) is nn.Module else type(module).__name__


def _tree(module: nn.Module, known: dict[Tree, Tree]) -> Tree:
    parameters = tuple(name for name, _ in _own_parameters(module))
    children = tuple((name, _tree(child, known)) for name, child in module.named_children())
    tree = Tree(class_name(module), parameters, children)
    return known.setdefault(tree, tree)


def _own_parameters(module: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    return ((name, each) for name, each in module._parameters.items() if each is not None)


def _modules(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    yield prefix, module
    for name, child in module.named_children():
        yield from _modules(child, f"{prefix}.{name}".lstrip("."))


def _parameters(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for prefix, module in _modules(model):
        yield from ((f"{prefix}.{name}".lstrip("."), each) for name, each in _own_parameters(module))


def _repeats(named: Iterable[tuple[str, Any]]) -> dict[str, str]:
    """Each later name of an object, with its first."""
    first: dict[int, str] = {}
    return {name: kept for name, each in named if (kept := first.setdefault(id(each), name)) != name}
