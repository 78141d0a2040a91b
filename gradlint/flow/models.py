"""Modules: how they are built and called, and how they contain one another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from gradlint.core import events, facts
from gradlint.core.facts import Fact
from gradlint.flow import calls, containers, library, members, paths, sharding, tensors
from gradlint.flow.machine import MARKS, Arguments, Machine
from gradlint.flow.values import (
    Cells,
    Cond,
    Const,
    Graph,
    Map,
    Mark,
    Obj,
    Param,
    Seq,
    Source,
    Value,
    data,
    options,
)
from gradlint.syntax import tree

CONTENTS = object()  # the key of a container module's list or dict
REDUCES = object()


@dataclass(frozen=True, eq=False)
class Trainable(Mark):
    """`requires_grad` is set, on all of a module's parameters or on some."""

    value: bool | None  # None where it is not known which way
    whole: bool


@dataclass(frozen=True, eq=False)
class Escaped(Mark):
    """Code out of sight had the module, and may have done anything to it."""


@dataclass(frozen=True, eq=False)
class Wrapped(Mark):
    """The object now also stands for a wrapper around the module."""

    by_adapter: bool = False


def effect_of(type_name: str) -> str:
    fact = facts.for_call(type_name) if type_name else None
    return fact.effect if fact else ""


def is_module_type(type_name: str) -> bool:
    return effect_of(type_name) in ("module", "container", "layer-stack", "inject")


def is_pretrained(module: Obj) -> bool:
    root = _path(module)[0]
    return root.source is Source.LOADED or (root.is_module and root.type.startswith("transformers."))


def is_wrapped(m: Machine, module: Obj, attribute: str) -> bool:
    """Whether this attribute leads from a wrapper to the module itself."""
    by_adapter = any(attribute in fact.attributes for fact in facts.every() if fact.library == "peft")
    if by_adapter and not module.cls:
        return False  # a pretrained model has parts of the same names
    return any(mark.by_adapter == by_adapter for mark in m.marks(module, Wrapped))


# Building


def build(m: Machine, type_name: str, site: events.Site | None) -> Obj:
    module = Obj(Source.BUILT, type=type_name, site=site, is_module=True)
    add_library_children(m, module)
    sharding.built(m, module)
    return module


def add_library_children(m: Machine, module: Obj) -> None:
    fact = facts.for_call(module.type)
    for path, type_name in fact.children.items() if fact else ():
        _attach(module, path, build(m, type_name, module.site))


def fill_container(m: Machine, module: Obj, args: Arguments) -> None:
    first = args.positional[0] if args.positional else None
    held: Value
    if isinstance(first, Map) or module.type.endswith("Dict"):
        held = Map(containers.entries(m, first) if first else Cells())
    elif module.type.endswith("List"):
        held = containers.concatenate(m, args.positional[:1])
    else:
        held = containers.concatenate(m, [Seq.of(args.positional), *([args.spread] if args.spread else [])])
    module.attrs[CONTENTS] = held
    adopt(module, held)


def stack_layers(fact: Fact, module: Obj, args: Arguments) -> None:
    for layer in options(args.role(fact, "layer") or data()):
        if isinstance(layer, Obj):
            _attach(module, "layers.0", copy(layer))


def copy(module: Obj, depth: int = 8) -> Obj:
    """A deep copy's structure. What has happened to the original is not carried over."""
    made = Obj(module.source, type=module.type, cls=module.cls, site=module.site, is_module=module.is_module)
    for key, value in module.attrs.items():
        if isinstance(value, Obj) and value.is_module and depth:
            _attach(made, str(key), copy(value, depth - 1))
        elif key is CONTENTS and isinstance(value, Seq) and depth:
            inside = [copy(each, depth - 1) if isinstance(each, Obj) else each for each in value.items.values]
            made.attrs[key] = Seq.of(inside, value.items.exact)
            adopt(made, made.attrs[key])
        elif key is not MARKS and isinstance(value, Const):
            made.attrs[key] = value
    return made


def adopt(owner: Obj, value: Value) -> None:
    for child in _modules_in(value):
        if owner not in child.owners:
            child.owners.append(owner)


def _attach(owner: Obj, path: str, child: Obj) -> None:
    owner.attrs[path] = child
    adopt(owner, child)


# Structure


def contents(module: Obj) -> Value | None:
    return module.attrs.get(CONTENTS)


def some_part(holder: Obj) -> Obj:
    """An item or attribute that cannot be told from the others."""
    return holder.part(f"[?{len(holder.parts)}]")


def children(module: Obj) -> Iterator[tuple[str, Obj]]:
    """Submodules that the source builds, by name. An unknown position in a list counts as 0."""
    for key, value in module.attrs.items():
        if key is CONTENTS and isinstance(value, Seq):
            named = [(str(n if value.items.exact else 0), each) for n, each in enumerate(value.items.values)]
        elif key is CONTENTS and isinstance(value, Map):
            named = [(name if isinstance(name, str) else "0", each) for name, each in value.cells.items()]
        else:
            named = [(key, value)] if isinstance(key, str) and not isinstance(value, Seq | Map) else []
        yield from (
            (name, child) for name, each in named for child in _modules_in(each) if module in child.owners
        )


def below(module: Obj) -> list[Obj]:
    """The module and all that it is known to contain."""
    found = {module: None}
    pending = [module]
    while pending:
        current = pending.pop()
        for child in (*(child for _, child in children(current)), *current.parts.values()):
            if child not in found:
                found[child] = None
                pending.append(child)
    return list(found)


def above(module: Obj) -> list[Obj]:
    """The module and all that contain it."""
    found = [module]
    for current in found:
        found += [each for each in (current.parent, *current.owners) if each and each not in found]
    return found


def may_be_same(one: Obj, other: Obj) -> bool:
    """Whether two differently reached objects may be one module, or one contain the other."""
    (root, *mine), (other_root, *theirs) = _path(one), _path(other)
    if root is not other_root:
        return any(each.source in (Source.GIVEN, Source.COMPUTED) for each in (root, other_root))
    if root.source is Source.GIVEN and not root.is_module and mine[:1] != theirs[:1]:
        return True  # two attributes of an unknown holder
    # An accessor, an unknown index or a wrapper's attribute can lead anywhere in the model.
    return any(
        each.label[:2] in ("()", "[?") or facts.of_attribute(each.label) == "unwrap" for each in mine + theirs
    )


def _path(module: Obj) -> list[Obj]:
    return [*_path(module.parent), module] if module.parent else [module]


def _modules_in(value: Value, depth: int = 2) -> Iterator[Obj]:
    for option in options(value):
        if isinstance(option, Obj) and option.graph is not Graph.NONE:
            yield option
        elif isinstance(option, Param) and option.owner.type == "torch.nn.Parameter":
            yield option.owner
        elif isinstance(option, Seq | Map) and depth:
            for each in option.items.values if isinstance(option, Seq) else option.cells.values():
                yield from _modules_in(each, depth - 1)


# Using


def call(m: Machine, module: Obj, args: Arguments) -> Value:
    """`module(...)`, or the call of any other object of a library's class."""
    forward = members.own(m, module, "forward", args.site)
    held = contents(module)
    if not (forward or isinstance(held, Seq)):
        return library_forward(m, module, args)
    with m.under(replace(m.ambient, in_forward=True)):
        if forward:
            return calls.call(m, forward, args)
        assert isinstance(held, Seq)
        value = args.values[0] if args.values else data()
        for layer in containers.iterate(m, held).values:
            value = calls.call(m, layer, Arguments(args.site, [value]))
        return value


def library_forward(m: Machine, module: Obj, args: Arguments) -> Value:
    effect = effect_of(module.type)
    if effect == "loss-module" and (fact := facts.for_call(module.type)):
        return tensors.loss(m, fact, args, reduced=REDUCES in module.attrs)
    if effect == "stateless-module":
        return tensors.operate(m, "forward", args.values, args.site)
    if not module.is_module:
        return library.opaque(m, args)
    sharding.call(m, module, args.site)
    return tensors.through_module(m, args.values, args.site)


def parameters(m: Machine, fact: Fact, module: Obj, name: str, args: Arguments) -> Value:
    module.is_module = True
    member = Param(module, "", args.site, object(), m.path, picked=args.is_off(fact, "recurse"))
    return Seq.of([Seq.of([data(), member]) if name.startswith("named") else member], exact=False)


def submodules(module: Obj, name: str) -> Value:
    module.is_module = True
    child = some_part(module)
    child.is_module = True
    return Seq.of([Seq.of([data(), child]) if name.startswith("named") else child], exact=False)


def selection(m: Machine, parameter: Param) -> paths.Path:
    """The tests that a parameter has passed since its loop began."""
    return parameter.passed | (m.path - parameter.birth if not parameter.name else m.path)


def set_trainable(m: Machine, target: Obj | Param, wanted: Value, site: tree.Node) -> None:
    value = bool(wanted.value) if isinstance(wanted, Const) else None
    module, whole, path = target, True, m.path
    if isinstance(target, Param):
        module, whole = target.owner, target.owner.type == "torch.nn.Parameter"
        if not target.name:
            tests = [claim for claim, _ in selection(m, target) if not isinstance(claim, paths.Guard)]
            whole, path = not (tests or target.picked), target.birth & m.path
            if isinstance(wanted, Cond):  # as in `p.requires_grad = "lora" in name`
                value, whole = False, False
    assert isinstance(module, Obj)
    m.mark(module, Trainable(site, path, value, whole))
    if value is False:
        m.emit(events.Freeze(site))


def escape(m: Machine, values: Iterable[Value], site: tree.Node) -> bool:
    """Note that unknown code got these values, and say whether a module or parameter was among them."""
    reached = [
        option.owner if isinstance(option, Param) else option
        for value in values
        for each in (value.items.values if isinstance(value, Seq) else (value,))
        for option in options(each)
        if isinstance(option, Param)
        or (isinstance(option, Obj) and (option.is_module or m.marks(option, Trainable)))
    ]
    for module in reached:
        m.mark(module, Escaped(site, m.path))
    return bool(reached)
