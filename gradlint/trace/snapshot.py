"""A kernel's training state, taken before a replay and put back after it.

Objects are restored in place, so that every reference to them stays good. What training changes is copied
at once; frozen weights and data are copied only if the replay is about to write to them.
"""

from __future__ import annotations

import gc
import os
import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, MutableMapping
from functools import cache, partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch.nn import Module, Parameter
from torch.optim import Optimizer

from gradlint.core import facts
from gradlint.trace.frames import is_library_file
from gradlint.trace.intercept import Observer, is_inplace, name_of, tensors_in
from gradlint.trace.releases import set_version
from gradlint.trace.startup import Stop
from gradlint.trace.vault import Vault

LONGEST_WALK = 100_000  # items; a longer container is restored, but not what is inside its items
SMALL = 64  # bytes; a scaler's counters are cheaper to copy than to watch
LARGEST_ARRAY = 64 << 20  # bytes
HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
SHARD_MARKS = ("ds_id", "_hp_mapping", "_fsdp_flattened", "_local_tensor", "_local_shard")
HANDS_OUT_MEMORY = ("numpy", "__array__", "__dlpack__")


class CannotReplay(Exception):
    """The message says why."""


class Snapshot(Observer):
    def __init__(self, namespace: dict[str, Any], hidden: Iterable[str] = ()) -> None:
        super().__init__()
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {id(namespace): namespace}
        self._needed: dict[int, torch.UntypedStorage] = {}
        self._deferred: dict[int, torch.UntypedStorage] = {}
        self._versions: list[tuple[torch.Tensor, int]] = []
        self._undo.append(partial(_restore_variables, namespace, dict(namespace)))
        self._save_globals()
        gc.collect()
        # These are sought everywhere, since a closure or a library may hold the only reference.
        self._walk(
            [each for each in gc.get_objects() if issubclass(type(each), Module | Optimizer)], owned=True
        )
        self._walk([value for name, value in namespace.items() if name not in hidden], owned=False)
        self._vault = Vault()
        size = sum(storage.nbytes() for storage in self._needed.values())
        if not self._vault.has_room(size):
            self._vault.close()
            raise CannotReplay(f"a snapshot of {size / 1e9:.1f} GB fits neither in memory nor on disk")
        for address, storage in self._needed.items():
            self._deferred.pop(address, None)
            self._vault.keep(storage)

    def restore(self) -> list[str]:
        """Put everything back, and say what could not be."""
        self.take_off()
        lost = []
        if any(t._version != before and _address(t) in self._deferred for t, before in self._versions):
            lost.append("a tensor was changed by a write that gradlint did not see coming")
        for undo in (self._vault.restore, *self._undo, self._restore_versions):
            try:
                undo()
            except Exception as error:  # the rest must still be put back
                lost.append(f"part of the state could not be put back ({error})")
        self._vault.close()
        self._undo, self._seen, self._needed, self._deferred, self._versions = [], {}, {}, {}, []
        return list(dict.fromkeys(lost))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.active and not torch.compiler.is_compiling():
            for tensor in _written(name_of(func), args, kwargs):
                if (storage := self._deferred.pop(_address(tensor), None)) is not None:
                    if not self._vault.has_room(storage.nbytes()):
                        raise Stop("before a write that the snapshot has no room to undo")
                    self._vault.keep(storage)
        return func(*args, **kwargs)

    def _restore_versions(self) -> None:
        """Their values are back, so a graph that saved them before the replay is good again."""
        for tensor, before in self._versions:
            if _address(tensor) not in self._deferred:
                set_version(tensor, before)

    def _save_globals(self) -> None:
        self._undo += [
            partial(random.setstate, random.getstate()),
            partial(torch.set_rng_state, torch.get_rng_state()),
            partial(torch.set_grad_enabled, torch.is_grad_enabled()),
            partial(torch.set_default_dtype, torch.get_default_dtype()),
            partial(os.chdir, os.getcwd()),
            partial(_restore_variables, os.environ, dict(os.environ)),
        ]
        if torch.cuda.is_initialized():
            self._undo.append(partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
        if numpy := sys.modules.get("numpy"):
            self._undo.append(partial(numpy.random.set_state, numpy.random.get_state()))

    def _walk(self, pending: list[Any], owned: bool) -> None:
        """Save these objects and what they hold. `owned` means that a model or an optimizer holds them."""
        while pending:
            value = pending.pop()
            if type(value) in (int, float, str, bool, type(None)) or id(value) in self._seen:
                continue
            self._seen[id(value)] = value
            inside = self._save_tensor(value, owned) if isinstance(value, torch.Tensor) else self._save(value)
            pending += inside if len(inside) <= LONGEST_WALK else ()

    def _save(self, value: Any) -> list[Any]:
        kind: Any = type(value)
        inside = []
        if issubclass(kind, dict):
            base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
            self._undo.append(partial(_restore_mapping, base, value, list(base.items(value))))
            inside = list(base.values(value))
        elif issubclass(kind, list | set | deque):
            inside = list(value)
            self._undo.append(partial(_restore_collection, value, list(inside)))
        elif issubclass(kind, tuple):
            inside = list(value)
        elif issubclass(kind, ModuleType):
            if _is_users(value):
                self._undo.append(partial(_restore_variables, vars(value), dict(vars(value))))
                return [each for name, each in vars(value).items() if not name.startswith("__")]
            return []
        elif undo := _generator_or_array(value):
            self._undo.append(undo)
        if _has_state(kind):
            if kind.__name__ == "DeepSpeedEngine":
                raise CannotReplay("the model is in a DeepSpeed engine")
            self._undo.append(partial(_restore_class, value, kind))
            inside.append(object.__getattribute__(value, "__dict__"))
        return inside

    def _save_tensor(self, tensor: torch.Tensor, owned: bool) -> list[Any]:
        if any(hasattr(tensor, mark) for mark in SHARD_MARKS):
            raise CannotReplay("the model is sharded")
        if torch.nn.parameter.is_lazy(tensor):
            raise CannotReplay("a lazy module has not made its parameters yet")
        is_dense = bool(_address(tensor))
        if is_dense:
            # Kernels change buffers and optimizer state in ways that no call's name gives away.
            is_state = owned and not isinstance(tensor, Parameter)
            is_small = tensor.untyped_storage().nbytes() <= SMALL
            changes = is_state or is_small or (tensor.requires_grad and _is_leaf(tensor))
            (self._needed if changes else self._deferred)[_address(tensor)] = tensor.untyped_storage()
            if not tensor.is_inference():
                self._versions.append((tensor, tensor._version))
        elif tensor.is_sparse and _is_leaf(tensor):
            self._undo.append(partial(_restore_sparse, tensor, tensor.detach().to("cpu", copy=True)))
        if not _is_leaf(tensor):
            return []
        self._walk([tensor.grad], owned=True)  # first, since a parameter takes back only a fitting gradient
        tables = [getattr(tensor, name) for name in HOOK_TABLES]
        view = tensor.detach() if is_dense else None
        self._undo.append(partial(_restore_tensor, tensor, view, tensor.requires_grad, tensor.grad, tables))
        return [*tables, vars(tensor)] if isinstance(tensor, Parameter) else tables


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The tensors that a call may write to, or make trainable."""
    given = [*args, *kwargs.values()]
    if name in ("requires_grad_", "requires_grad="):
        return tensors_in(given) if all(given[1:]) else []
    if name.startswith(("_foreach", "_fused")) or kwargs.get("max_norm") is not None:
        return tensors_in(given)
    writes = is_inplace(name, kwargs)
    first = given[:1] if writes or name in HANDS_OUT_MEMORY else []
    return tensors_in([*first, kwargs.get("out"), kwargs.get("tensor") if writes else None])


def _address(tensor: torch.Tensor) -> int:
    """0 for a tensor with no plain memory of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except (NotImplementedError, RuntimeError):
        return 0


def _is_leaf(tensor: torch.Tensor) -> bool:
    try:
        return tensor.is_leaf
    except RuntimeError:  # a view made under `no_grad`, whose base has changed since
        return False


def _is_users(module: ModuleType | None) -> bool:
    name, file = (vars(module).get(key) for key in ("__name__", "__file__")) if module else (None, None)
    return name == "__main__" or (isinstance(file, str) and not is_library_file(file))


@cache
def _has_state(kind: type) -> bool:
    """Whether instances are the user's or a training library's, whose attributes are restored."""
    if not kind.__dictoffset__ or issubclass(kind, type) or hasattr(kind, "__next__"):
        return False
    packages = {str(each.__module__).partition(".")[0] for each in kind.__mro__}
    is_record = issubclass(kind, SimpleNamespace) or "argparse" in packages
    return is_record or bool(packages & facts.packages()) or _is_users(sys.modules.get(kind.__module__))


def _generator_or_array(value: Any) -> Callable[[], object] | None:
    kind, numpy = type(value), sys.modules.get("numpy")
    if issubclass(kind, torch.Generator) or (numpy and issubclass(kind, numpy.random.RandomState)):
        return partial(value.set_state, value.get_state())
    if kind is random.Random:
        return partial(value.setstate, value.getstate())
    if numpy and issubclass(kind, numpy.random.Generator):
        return partial(setattr, value.bit_generator, "state", value.bit_generator.state)
    if numpy and kind is numpy.ndarray and value.flags.writeable and value.nbytes <= LARGEST_ARRAY:
        return partial(numpy.copyto, value, value.copy())
    return None


def _is_same(now: Iterable[Any], before: list[Any]) -> bool:
    now = list(now)
    return len(now) == len(before) and all(a is b for a, b in zip(now, before, strict=True))


def _restore_variables(namespace: MutableMapping[str, Any], before: dict[str, Any]) -> None:
    for name in namespace.keys() - before.keys():
        is_submodule = "__path__" in namespace and isinstance(namespace[name], ModuleType)
        if not is_submodule:  # Python would not set it again on the next import
            del namespace[name]
    namespace.update(before)


def _restore_mapping(base: Any, mapping: Any, before: list[tuple[Any, Any]]) -> None:
    flat = [each for pair in before for each in pair]
    if not _is_same((each for pair in base.items(mapping) for each in pair), flat):
        base.clear(mapping)
        for key, value in before:
            base.__setitem__(mapping, key, value)


def _restore_collection(collection: Any, before: list[Any]) -> None:
    if not _is_same(collection, before):
        collection.clear()
        (collection.update if isinstance(collection, set) else collection.extend)(before)


def _restore_class(value: object, kind: type) -> None:
    if type(value) is not kind:  # parametrizations swap a module's class
        object.__setattr__(value, "__class__", kind)


def _restore_sparse(tensor: torch.Tensor, copy: torch.Tensor) -> None:
    tensor.data = copy.to(tensor.device)


def _restore_tensor(
    tensor: torch.Tensor,
    view: torch.Tensor | None,
    trainable: bool,
    grad: torch.Tensor | None,
    tables: list[Any],
) -> None:
    def layout(each: torch.Tensor) -> tuple[object, ...]:
        return each.data_ptr(), each.shape, each.stride(), each.dtype, each.device

    if not _is_leaf(tensor):  # `total += loss` has drawn it into a graph
        tensor.detach_()
    if view is not None and layout(tensor) != layout(view):
        tensor.grad = None
        tensor.data = view
    if tensor.requires_grad != trainable:
        tensor.requires_grad_(trainable)
    if tensor.grad is not grad:
        tensor.grad = grad
    for name, before in zip(HOOK_TABLES, tables, strict=True):
        if before is None and getattr(tensor, name):
            getattr(tensor, name).clear()
