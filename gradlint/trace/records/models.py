"""The program's models, found by their being called."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from types import FrameType
from typing import TypeVar

import torch
from torch import nn
from torch.nn import Module, Parameter

from gradlint.core import facts
from gradlint.core.finding import Span
from gradlint.trace.hooks import internals, tree
from gradlint.trace.lines.frames import Frames, is_library_class, outwards
from gradlint.trace.lines.written import FramePosition, callee
from gradlint.trace.records.ledger import Layer, LeafEntry, Ledger
from gradlint.trace.records.outline import ModelOutline
from gradlint.trace.records.weak import WeakTable

Named = list[tuple[str, Parameter]]
Kind = TypeVar("Kind")
MOST_SEARCHES = 4


@dataclass
class ModuleCalls:
    """Where one module was called."""

    latest: Span
    first: FramePosition | None  # if the user's code made it
    recorded: Span | None = None  # the latest with gradients on


class Models:
    def __init__(self, ledger: Ledger, frames: Frames) -> None:
        self.ledger, self.frames = ledger, frames
        self.kinds: set[type] = set()  # of the called modules
        self.calls: WeakTable[Module, ModuleCalls] = WeakTable()
        self.listed: list[LeafEntry] = []  # the parameters of the latest census
        self._recent: dict[int, None] = {}  # called since the last backward pass, the latest last
        self._holders: WeakTable[Module, None] = WeakTable()  # never called, but around those that are
        self._searched: list[set[int]] = []
        self._bypassed: dict[type, list[str]] = {}

    def note_call(self, module: Module, at: Span, caller: FrameType | None = None) -> None:
        if (calls := self.calls.get(module)) is None:
            first = FramePosition.of(caller) if caller and self.frames.is_user(caller) else None
            calls = self.calls[module] = ModuleCalls(at, first)
            self.kinds.add(type(module))
        calls.latest = at
        if torch.is_grad_enabled():
            calls.recorded = at
        self._recent.pop(key := id(module), None)
        self._recent[key] = None

    def end_pass(self) -> None:
        self._recent.clear()

    def was_called(self, module: Module) -> bool:
        return self.calls.get(module) is not None

    def recent(self) -> Iterator[Module]:
        """Those called since the last backward pass, the latest first."""
        modules = map(self.calls.key_with_id, reversed(self._recent))
        return (each for each in modules if each is not None)

    def roots(self, only_recent: bool = False, beside: Iterable[Module] = ()) -> list[Module]:
        """The outermost of the called modules, and of some others."""
        called = (each for each, _ in self.calls.items() if not only_recent or id(each) in self._recent)
        known = {id(module): module for module in (*called, *beside)}
        inner: set[int] = set()
        for key, module in known.items():
            if key not in inner:
                inner.update(id(each) for each in tree.modules(module) if each is not module)
        return [module for key, module in known.items() if key not in inner]

    def all(self) -> list[Module]:
        return self.roots(beside=every(Module))

    def in_use(self) -> list[Module]:
        """The models behind the present loss. One that holds a called module counts whole."""
        roots = self.roots(only_recent=True, beside=every(Module))
        return [root for root in roots if any(id(module) in self._recent for module in tree.modules(root))]

    def around(self, parameter: int) -> Named:
        """All the parameters of the model that holds the one with this id."""
        for others in (tuple, lambda: every(Module)):
            for root in self.roots(beside=others()):
                if parameter in map(id, tree.parameters(root)):
                    return named_parameters([root])
        return []

    def census(self) -> None:
        """Give each parameter's entry its name and its layer."""
        found: dict[LeafEntry, None] = {}
        outline, roots, pairs = ModelOutline(), self._whole_models(), self._globals()
        variables = {id(value): name for name, value in reversed(pairs)}
        names = [variables.get(id(root)) or self._called_as(root) for root in roots]
        if len(roots) == 1:
            outline.variables[""] = names[0]
        for label, root in _labelled(roots, names):
            for module, layer in self._layers(root, label):
                if layer.path.rpartition(".")[2].isdigit() and id(module) in variables:
                    outline.variables[layer.path] = variables[id(module)]
                for name, entry in self._own_parameters(module):
                    if entry not in found:
                        found[entry], entry.position = None, len(found)
                        entry.name, entry.layer = f"{layer.path}.{name}".lstrip("."), layer
                        entry.outline = outline
                        outline.parameters.append(entry.name)
        self.listed = list(found) or self.listed
        for name, value in pairs:
            if type(value) is Parameter:  # one that no model holds, such as a temperature
                entry = self.ledger.entry(value)
                entry.name = entry.name or name

    def _own_parameters(self, module: Module) -> Iterator[tuple[str, LeafEntry]]:
        flattened = self.ledger.flattened.get(module) or {}
        yield from flattened.items()
        for name, parameter in internals.own_parameters(module).items():
            if parameter is None or name in flattened or internals.is_flattened(parameter):
                continue
            entry = self.ledger.enlist(parameter)
            entry.trainable = parameter.requires_grad
            entry.is_sharded |= not entry.is_managed and internals.local_shard(parameter) is not None
            if type(parameter) is Parameter or not nn.parameter.is_lazy(parameter):
                entry.size = getattr(parameter, "ds_numel", None) or parameter.numel()
            yield name, entry

    def _globals(self) -> list[tuple[str, object]]:
        """Of the user's running code. To read its locals would keep them alive, and change `locals()`."""
        scopes = {id(f.f_globals): f.f_globals for f in outwards(sys._getframe()) if self.frames.is_user(f)}
        return [pair for scope in scopes.values() for pair in list(scope.items()) if pair[0][:1] != "_"]

    def _called_as(self, module: Module) -> str:
        calls = self.calls.get(module)
        return callee(calls.first) if calls and calls.first else ""

    def _whole_models(self) -> list[Module]:
        """A LightningModule is never called. Where there are signs of such a holder, it is sought."""
        entries = [
            (root, set(self._entries(root)))
            for root in self.roots(beside=(each for each, _ in self._holders.items()))
        ]
        roots = [root for root, held in entries if held]
        keys, inside = set(map(id, roots)), set().union(*(held for _, held in entries))
        held = (entry for _, record in self.ledger.optimizers.items() for entry in record.entries)
        is_whole = len(roots) == 1 and all(entry in inside or not entry.is_parameter for entry in held)
        if is_whole or keys in self._searched or len(self._searched) >= 2 * MOST_SEARCHES:
            return roots
        roots = [
            root
            for root in self.roots(beside=every(Module))
            if tree.parameters(root) and self._takes_part(root)
        ]
        for root in roots:
            self._holders[root] = None
        self._searched += [keys, set(map(id, roots))]
        return roots

    def _takes_part(self, root: Module) -> bool:
        is_called = any(map(self.was_called, tree.modules(root)))
        return is_called or any(each.reached or each.steps for each in self._entries(root))

    def _entries(self, root: Module) -> Iterator[LeafEntry]:
        return (entry for parameter in tree.parameters(root) for entry in self.ledger.parts(parameter))

    def _layers(self, root: Module, label: str) -> Iterator[tuple[Module, Layer]]:
        seen: set[int] = set()
        # Each comes with its parent's layer, and whether that parent has used it without a call.
        outermost = Layer(label, id(root), True, True, None, True, False, None)
        pending: list[tuple[Module, str, object, Layer, bool]] = [(root, label, None, outermost, False)]
        while pending:
            module, path, family, outer, is_bypassed = pending.pop()
            if id(module) in seen:
                continue
            seen.add(id(module))
            calls, kind = self.calls.get(module), _class_of(module)
            was_called = is_bypassed or calls is not None
            called_at = outer.called_at if is_bypassed else calls.recorded if calls else None
            is_torchs = kind.__module__.startswith(("torch.", "deepspeed.runtime."))  # or only a wrapper
            is_own = outer.is_own if is_torchs else not is_library_class(kind)
            is_loose = is_torchs and outer.is_loose
            layer = Layer(path, id(root), is_own, is_loose, family, module.training, was_called, called_at)
            yield module, layer
            if not (children := list(internals.children(module).items())):
                continue
            is_list = isinstance(module, (nn.ModuleList, nn.ModuleDict))
            for name, child in reversed(children):
                if child is not None:
                    kin = (id(module), _class_of(_unwrapped(child))) if is_list else family and (family, name)
                    is_used = was_called and name in self.bypassed_by(kind)
                    inner = path if name == internals.FSDP_WRAPPED else f"{path}.{name}".lstrip(".")
                    pending.append((child, inner, family if inner == path else kin, layer, is_used))

    def bypassed_by(self, kind: type) -> list[str]:
        """The children that such a module never calls. The class whose `forward` runs decides."""
        if kind not in self._bypassed:
            owner = next(each for each in kind.__mro__ if "forward" in vars(each))
            fact = facts.for_call(f"{owner.__module__}.{owner.__name__}")
            self._bypassed[kind] = fact.bypasses if fact else []
        return self._bypassed[kind]


def _class_of(module: Module) -> type:
    """FSDP 2 gives it a subclass of its own."""
    kind = type(module)
    is_made_up = kind.__module__.startswith("torch.distributed.") and kind.__name__.startswith("FSDP")
    return kind.__bases__[-1] if is_made_up else kind


def _unwrapped(module: Module) -> Module:
    inner = dict(internals.children(module).items()).get(internals.FSDP_WRAPPED)
    return module if inner is None else inner


def _labelled(roots: list[Module], names: list[str]) -> Iterator[tuple[str, Module]]:
    """With several models, each name starts with what the user calls its model, or else its class."""
    seen: Counter[str] = Counter()
    for root, given in zip_longest(roots, names):
        seen[name := given or _class_of(root).__name__] += 1
        yield ("" if len(roots) == 1 else name if seen[name] == 1 else f"{name}#{seen[name]}"), root


def named_parameters(roots: list[Module]) -> Named:
    found: dict[int, tuple[str, Parameter]] = {}
    for label, root in _labelled(roots, []):
        for name, parameter in tree.named_parameters(root, label):
            found.setdefault(id(parameter), (name, parameter))
    return list(found.values())


def every(kind: type[Kind]) -> list[Kind]:
    """All modules or optimizers. It is slow, but reading frames instead would keep their variables alive."""
    found = (each for each in gc.get_objects() if issubclass(type(each), kind))
    return [each for each in found if internals.CHILDREN in vars(each) or "param_groups" in vars(each)]
