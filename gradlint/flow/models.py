"""Modules: how they are built and called, and how they contain one another."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from gradlint.core import events, facts
from gradlint.flow import (
    calls,
    cuts,
    hooks,
    in_place,
    library,
    members,
    optimizers,
    paths,
    releases,
    sharding,
    tensors,
)
from gradlint.flow.effects import CALLS, Call
from gradlint.flow.joins import sequence
from gradlint.flow.machine import MARKS, Arguments, Machine
from gradlint.flow.marks import Adopted, By, Copied, Escaped, Mode, Trainable, Wrapped, WrapperCalled
from gradlint.flow.values import Cond, Const, Graph, Map, Obj, Param, Seq, Source, Value, data, options
from gradlint.syntax import tree

PARAMETER = "torch.nn.Parameter"  # the type of the module that stands for a lone parameter
# Keys among an object's attributes:
CONTENTS = object()  # a container module's list or dict
REDUCES = object()
IN_PLACE = object()
NEW_HEAD = object()  # a pretrained model is loaded with a head for new labels
WEIGHTLESS = object()  # a norm is made without its scale and shift
TRIMMED = object()  # a model is made without its optional part


def effect_of(type_name: str) -> str:
    fact = facts.for_call(type_name) if type_name else None
    return fact.effect if fact else ""


def is_module_type(type_name: str) -> bool:
    return effect_of(type_name) in ("module", "container", "layer-stack", "inject", "pretrained")


def is_pretrained(module: Obj) -> bool:
    root = lineage(module)[0]
    return root.is_module and root.type.startswith("transformers.")


def is_known_module(value: Obj) -> bool:
    """A part of a library's model could be a parameter, unless the library gives a module that name."""
    root, *parts = lineage(value)
    names = [each.label for each in parts if not each.label.startswith("[")]
    is_librarys = root.is_module and root.source is Source.LOADED
    return value.is_module or (is_librarys and bool(names) and names[-1] in facts.words("part"))


def is_wrapped(m: Machine, module: Obj, attribute: str) -> bool:
    """Whether this attribute leads from a wrapper to the module itself."""
    by_adapter = any(attribute in fact.attributes for fact in facts.every() if fact.library == "peft")
    if by_adapter and not module.cls:
        return False  # a pretrained model has parts of the same names
    return any((mark.kind == "adapter") == by_adapter for mark in m.marks(module, Wrapped))


# Building


def add_library_children(m: Machine, module: Obj, site: tree.Node) -> None:
    fact = facts.for_call(module.type)
    for path, type_name in fact.children.items() if fact else ():
        child = Obj(Source.BUILT, type=type_name, site=module.site, is_module=True)
        add_library_children(m, child, site)
        sharding.built(m, child)
        attach(m, module, path, child, site)


def copy(m: Machine, module: Obj, site: tree.Node, depth: int = 8) -> Obj:
    """A deep copy's structure. What has happened to the original is not carried over."""
    made = Obj(module.source, type=module.type, cls=module.cls, site=module.site, is_module=module.is_module)
    m.record(Copied(site, m.path, module), made)
    for key, value in module.attrs.items():
        if isinstance(value, Obj) and value.is_module and depth:
            attach(m, made, str(key), copy(m, value, site, depth - 1), site)
        elif key is CONTENTS and isinstance(value, Seq) and depth:
            inside = [copy(m, o, site, depth - 1) if isinstance(o, Obj) else o for o in value.items.values]
            made.attrs[key] = sequence(inside, value.items.exact)
            adopt(m, made, made.attrs[key], site)
        elif key is not MARKS and isinstance(value, Const):
            made.attrs[key] = value
    return made


def adopt(m: Machine, owner: Obj, value: Value, site: tree.Node) -> None:
    for child in modules_in(value):
        if owner not in child.owners:
            child.owners[owner] = Adopted(site, m.path, child)
            if child.is_module:
                m.record(child.owners[owner], owner)


def attach(m: Machine, owner: Obj, path: str, child: Obj, site: tree.Node) -> None:
    owner.attrs[path] = child
    adopt(m, owner, child, site)


# Structure


def contents(module: Obj) -> Value | None:
    return module.attrs.get(CONTENTS)


def some_part(holder: Obj) -> Obj:
    """An item or attribute that cannot be told from the others."""
    return holder.part(f"[?{len(holder.parts)}]")


def some_submodule(module: Obj) -> Obj:
    child = some_part(module)
    module.is_module = child.is_module = True
    return child


def candidates(part: Obj, attribute: str) -> list[Obj]:
    """The project's own modules with this attribute, for which an item of `modules()` may stand."""
    if not (part.parent and part.is_module and part.label.startswith("[?")):
        return []
    inside = below(part.parent)
    return [each for each in inside if each.cls and (attribute in each.attrs or each.cls.defines(attribute))]


def children(module: Obj) -> Iterator[tuple[str, Obj]]:
    """Submodules that the source builds, by name. An unknown position in a list counts as 0."""
    for key, value in module.attrs.items():
        if key is CONTENTS and isinstance(value, Seq):
            named = [(str(n if value.items.exact else 0), each) for n, each in enumerate(value.items.values)]
        elif key is CONTENTS and isinstance(value, Map):
            named = [(name if isinstance(name, str) else "0", each) for name, each in value.cells.items()]
        else:
            named = [(key, value)] if isinstance(key, str) and not isinstance(value, (Seq, Map)) else []
        yield from (
            (name, child) for name, each in named for child in modules_in(each) if module in child.owners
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
    (root, *mine), (other_root, *theirs) = lineage(one), lineage(other)
    if root is not other_root:
        return any(each.source in (Source.GIVEN, Source.COMPUTED) for each in (root, other_root))
    if root.source is Source.GIVEN and not root.is_module and mine[:1] != theirs[:1]:
        return True  # two attributes of an unknown holder
    # An accessor, an unknown index or a wrapper's attribute can lead anywhere in the model.
    return any(
        each.label[:2] in ("()", "[?") or facts.of_attribute(each.label) == "unwrap" for each in mine + theirs
    )


def lineage(module: Obj) -> list[Obj]:
    return [*lineage(module.parent), module] if module.parent else [module]


def modules_in(value: Value, depth: int = 2) -> Iterator[Obj]:
    for option in options(value):
        if isinstance(option, Obj) and option.graph is Graph.UNKNOWN:
            yield option.wraps or option
        elif isinstance(option, Param) and option.owner.type == PARAMETER:
            yield option.owner
        elif isinstance(option, (Seq, Map)) and depth:
            for each in option.items.values if isinstance(option, Seq) else option.cells.values():
                yield from modules_in(each, depth - 1)


# Using


def call(m: Machine, module: Obj, args: Arguments) -> Value:
    """`module(...)`, or the call of any other object of a library's class."""
    output = _forward(m, module, args)
    hooks.run_forward(m, module, args, output)
    return output


def _forward(m: Machine, module: Obj, args: Arguments) -> Value:
    if forward := members.own(m, module, "forward", args.site):
        with m.under(replace(m.ambient, in_forward=True)):
            return calls.call(m, forward, args)
    fact = facts.for_call(module.type) if module.type else None
    match fact.effect if fact else "":
        case "loss-module" if fact:
            return tensors.loss(m, fact, args, reduced=REDUCES in module.attrs)
        case "stateless-module":
            output = tensors.operate(m, module.type, args.values, args.site)
            if IN_PLACE in module.attrs and args.values:
                in_place.write(m, module.type, args.values[0], output, args.site)
            return output
        case "metric-class" if fact:
            return cuts.metric(m, Call(fact, module.type, args, module))
    if (fact := releases.fact_for(m, f"{module.type}.__call__")) and fact.effect in CALLS:
        result = CALLS[fact.effect](m, Call(fact, "__call__", args, module))
        return result or library.opaque(m, args)
    if not module.is_module:
        return library.opaque(m, args, callee=module)
    if not isinstance(contents(module), Seq):
        sharding.call(m, module, args.site)
    return call_layers(m, module, args)


def call_layers(m: Machine, module: Obj, args: Arguments) -> Value:
    """A library's own `forward`."""
    if not isinstance(held := contents(module), Seq):
        return tensors.through_module(m, module, args.values, args.site)
    value: Value = args.values[0] if args.values else data()
    with m.under(replace(m.ambient, in_forward=True)):
        for layer in held.items.values if held.items.values else [some_submodule(module)]:
            if set(options(layer)).isdisjoint(above(module)):  # one that holds itself would never end
                value = calls.call(m, layer, Arguments(args.site, [value]))
    return value


def call_wrapper(m: Machine, module: Obj, args: Arguments) -> Value:
    if not m.ambient.off:
        m.record(WrapperCalled(args.site, m.path), module)
    return calls.call(m, module, args)


def is_evaluating(m: Machine, module: Obj) -> bool:
    """Whether a frozen module is surely in evaluation mode. Any other may be switched back out of sight."""
    holders = above(module)
    if not any(mark.value is False and mark.whole for each in holders for mark in m.marks(each, Trainable)):
        return False
    changes = [
        mark for each in below(holders[-1]) for kind in (Mode, Escaped) for mark in m.marks(each, kind)
    ]
    last = max(changes, key=lambda mark: mark.time, default=None)
    is_own = any(last in m.marks(each, Mode) for each in holders)
    return isinstance(last, Mode) and last.evaluates and is_own and last.path <= m.path


def selection(m: Machine, parameter: Param) -> paths.Path:
    """The tests that a parameter has passed since its loop began."""
    passed = parameter.passed | (m.path - parameter.birth if not parameter.name else m.path)
    return frozenset(
        (claim, truth) for claim, truth in passed if not (truth and isinstance(claim, paths.Both))
    )


def set_trainable(m: Machine, target: Obj | Param, wanted: Value, site: tree.Node, by: By = By.USER) -> None:
    value = bool(wanted.value) if isinstance(wanted, Const) else None
    module, whole, path = target, True, m.path
    named: tuple[str, ...] = ()
    if isinstance(target, Param):
        module, whole = target.owner, target.owner.type == PARAMETER
        if not target.name:
            tests = [claim for claim, _ in selection(m, target) if not isinstance(claim, paths.Guard)]
            whole, path = not (tests or target.picked), target.birth & m.path
            passed = (claim for claim, truth in selection(m, target) if truth)
            named = tuple(claim.word for claim in passed if isinstance(claim, paths.Contains))
            if isinstance(wanted, Cond):  # as in `p.requires_grad = "lora" in name`
                value, whole = False, False
                m.record(Trainable(site, path, None, whole), module)
    assert isinstance(module, Obj)
    m.mark(module, Trainable(site, path, value, whole, by, named=named))
    if value is False:
        m.emit(events.Freeze(site))


def escape(m: Machine, values: Iterable[Value], site: tree.Node) -> bool:
    """Note that unknown code got these values, and say whether a module or parameter was among them."""
    reached = []
    for value in tensors.flattened(values):
        if isinstance(value, Param):
            reached.append(value.owner)
        elif isinstance(value, Obj) and (value.is_module or m.marks(value, Trainable)):
            reached.append(value.wraps or value)
        elif isinstance(value, Obj):
            held = [each for inner in value.attrs.values() for each in options(inner)] if value.attrs else ()
            for each in (value, *held):
                if isinstance(each, Obj) and (
                    each.is_module
                    or (each.type and optimizers.is_optimizer(each))
                    or "step" in each.parts
                    or (each is value and each.source is Source.GIVEN and each.graph is Graph.UNKNOWN)
                ):
                    m.record(Escaped(site, m.path), each.wraps or each)
    for module in dict.fromkeys(reached):
        m.mark(module, Escaped(site, m.path))
    return bool(reached)
