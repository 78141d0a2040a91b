"""The answers to what Python's semantics ask. `Libraries` in python/machine.py describes each question."""

from __future__ import annotations

from collections.abc import Hashable
from importlib import import_module

from gradlint.analysis.domain import configured, names, structure
from gradlint.analysis.domain.marks import (
    Appended,
    Assessed,
    Constructed,
    Entered,
    Futile,
    SumReturned,
    Wrapped,
)
from gradlint.analysis.domain.structure import carried
from gradlint.analysis.domain.values import (
    Class,
    Cond,
    Const,
    Cut,
    Either,
    Func,
    Grad,
    Graph,
    Manager,
    Map,
    Obj,
    Param,
    Ref,
    Seq,
    Source,
    Tensor,
    Value,
    unknown,
)
from gradlint.analysis.libraries import (
    attributes,
    building,
    builtins_on_tensors,
    dispatch,
    distributed,
    exposure,
    generation,
    gradients,
    in_place,
    kept_leaves,
    kinds,
    modules,
    optimizers,
    partitions,
    rebinding,
    sections,
    sharding,
    spare_sums,
    tensor_api,
    tensors,
    unknown_calls,
    zero_stage,
)
from gradlint.analysis.python import name_tests
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.syntax import outline, tree

# Each of these registers the effects of its subject.
for subject in (
    "adapters",
    "checkpointing",
    "engines",
    "layers",
    "lightning",
    "shortcuts",
    "trainers",
):
    import_module(f"{__package__}.{subject}")
for subject in ("dataclass_parsers", "hydra", "lightning_cli"):
    import_module(f"{__package__}.{subject}")


class LibrarySemantics:
    is_library = staticmethod(facts.is_library)
    unimported = staticmethod(facts.unimported)
    attribute = staticmethod(attributes.read)
    set_attribute = staticmethod(attributes.write)
    rebinding = staticmethod(rebinding.note)
    operate = staticmethod(tensors.operate)
    summarised = staticmethod(unknown_calls.summarised)
    assumed_in = staticmethod(partitions.deepspeed_arm)
    shown = staticmethod(tensors.shown)

    def describes(self, qualified: str) -> bool:
        return facts.for_call(qualified) is not None

    def is_module(self, type_name: str) -> bool:
        return kinds.is_module_type(type_name)

    def is_tensor(self, type_name: str) -> bool:
        return type_name == tensors.LEAF or kinds.effect_of(type_name) == "parameter"

    def is_manager(self, qualified: str) -> bool:
        is_switch = kinds.effect_of(qualified) in ("grad-off", "grad-on")
        return is_switch and not facts.has_trait(qualified, "immediate")

    def passes_items_on(self, qualified: str) -> bool:
        return builtins_on_tensors.helper(qualified) == "progress-bar"

    def call(self, m: Machine, callee: Value, args: Arguments) -> Value:
        if isinstance(callee, Obj):
            kinds.learn_from_call(m, callee)
        match callee:
            case Ref(name):
                return builtins_on_tensors.call(m, name, args) or dispatch.call(m, name, args)
            case Obj(wraps=Obj() as module):
                return modules.call_wrapper(m, module, args)
            case Obj(parent=Obj() as holder, is_module=False):
                return dispatch.method(m, holder, callee.label, args)
            case Obj() if callee.is_module or callee.type:
                return modules.call(m, callee, args)
            case Obj() if structure.HOLDS in callee.attrs and not args.values:  # else it is a model's wrapper
                exposure.expose(m, [callee], args.site)
        return unknown_calls.opaque(m, args, callee=callee if isinstance(callee, Obj) else unknown())

    def method(self, m: Machine, receiver: Value, name: str, args: Arguments) -> Value | None:
        match receiver:
            case Tensor() | Param() | Grad():
                return tensor_api.method(m, receiver, name, args)
            case Seq() if name == "append" and m.is_training and not m.ambient.off:
                is_whole = all(map(_is_an_untouched_result, args.values))
                for node in tensors.nodes_in(m, args.values, args.site):
                    # The node of an unknown call does not tell its results apart.
                    is_a_term = node.is_term or (node.effect == "convert" and node.inputs[0].is_term)
                    if (is_a_term and node.effect != "unknown") or (is_whole and node.effect != "given"):
                        m.record(Appended(args.site, m.path, node, receiver.cells.born))
            case Either() if name in dispatch.RESPELLINGS and not args.values and _is_open(receiver):
                return receiver  # so that tests of it can be compared
            case Either() if name == "backward" and not args.positional:
                return tensor_api.method(m, tensors.of(m, receiver, args.site), name, args)
            case Obj(wraps=Obj() as module) if facts.of_attribute(name) == "unwrap" and kinds.is_wrapped(
                m, module, name
            ):
                return m.call(m.read(receiver, name, args.site), args)
            case Obj(wraps=Obj() as module):
                result = m.call(receiver, args) if name == "forward" else m.method(module, name, args)
                if name == "named_parameters":
                    for each in filter(None, map(names.name_in, structure.flattened([result]))):
                        each.members.prefix = distributed.prefix_of(m, receiver)
                return receiver if result is module else result
            case Obj() if text := names.name_in(receiver):
                return name_tests.method(text, name, args)
            case Obj() if configured.SECTION in receiver.attrs or configured.SETTING in receiver.attrs:
                return sections.method(m, receiver, name, args)
            case Obj(cls=Class() as cls) if (
                cls.defines(name) and kinds.is_optimizer(receiver) and name != "backward"
            ):
                dispatch.method(m, receiver, name, args)  # an override is still a step
        return None

    def inherited(self, m: Machine, receiver: Obj | Class, name: str, args: Arguments) -> Value:
        if isinstance(receiver, Class):
            return dispatch.class_method(m, receiver, name, args)
        return dispatch.method(m, receiver, name, args)

    def entering(self, m: Machine, function: Func, site: tree.Node) -> None:
        receiver = function.receiver
        if isinstance(receiver, Obj) and receiver is not m.frame.receiver and m.marks(receiver, Wrapped):
            m.record(Entered(site, m.path), receiver)

    def constructed(self, m: Machine, made: Obj, site: tree.Node) -> None:
        if made.is_module:
            partitions.built(m, made)
            m.record(Constructed(site, m.path), made)
            kept_leaves.try_out(m, made, site)

    def items_in(self, m: Machine, holder: Obj) -> list[Value]:
        return optimizers.listed_in(m, holder)

    def item(self, m: Machine, holder: Value, key: Hashable, site: tree.Node) -> Value | None:
        match holder:
            case Obj() if isinstance(key, str) and configured.SECTION in holder.attrs:
                return m.read(holder, key, site)
            case Tensor() | Obj() if isinstance(key, str) and facts.of_attribute(key) == "model-output":
                return m.read(holder, key, site)
            case Tensor() | Param() | Grad():
                return tensors.operate(m, "index", [holder], site)
            case Obj() if text := names.name_in(holder):
                return name_tests.item(text, key)
        return None

    def may_step(self, branch: tree.If) -> bool:
        return any(each.method in facts.words("step") for each in tree.calls(branch))

    def set_item(self, m: Machine, holder: Value, key: Hashable, value: Value, site: tree.Node) -> Value:
        match holder:
            case Map() if key == optimizers.PARAMS:
                optimizers.note_group(m, holder, site)
            case Obj() if configured.SECTION in holder.attrs:
                sections.store(m, holder, key, value)
            case Param() | Grad():
                tensors.of(m, holder, site)
                in_place.write(m, "setitem", holder, value, site)
            case Obj() if structure.contents(holder):
                building.adopt(m, holder, value, site)
                sharding.note_entry(m, holder)
            case Obj() if isinstance(key, str):
                optimizers.add_by_hand(m, holder, value, site)
            case Obj(source=Source.LOADED) if isinstance(value, Obj) and value.is_module:
                m.state.set(holder.attrs, f"[{key}]" if isinstance(key, int) else "[?]", value)
                building.adopt(m, holder, value, site)
            case Tensor() if isinstance(key, str):  # so it is a mapping, and no tensor is overwritten
                return tensors.combine(m, "compute", [holder, tensors.of(m, value, site)], site)
            case Tensor() | Obj() if structure.is_changeable(holder):
                return tensors.with_item(m, holder, value, site)
        return holder

    def compare(self, m: Machine, operator: str, left: Value, right: Value, site: tree.Node) -> Value | None:
        if kinds.asks_deepspeed(left) or kinds.asks_deepspeed(right):
            return kinds.about_deepspeed()
        if test := name_tests.compare(operator, left, right, site):
            return test
        gradients.compared(left, right)
        sides = [left, right]
        is_with_constant = Const in map(type, sides) and Tensor not in map(type, sides)
        if operator in ("is", "in") or (operator == "==" and is_with_constant):
            return None
        if any(isinstance(side, (Param, Grad)) for side in sides) or carried(sides):
            if operator == "==" and m.ambient.off and m.is_training:
                m.record(Assessed(site, m.path, tensors.nodes_in(m, sides, site)))
            return tensors.compared(m, sides, site)
        return None

    def truth(self, value: Obj) -> Cond | None:
        return kinds.about_deepspeed() if kinds.asks_deepspeed(value) else None

    def discarded(self, m: Machine, value: Value, call: tree.Call | tree.Compare) -> None:
        if isinstance(call, tree.Compare):
            if call.operator == "==" and getattr(call.left, "name", "") == "requires_grad":
                m.record(Futile(call, m.path, "compared"))
            return
        zero_stage.discarded(m, value, call)
        if isinstance(value, Manager) and isinstance(value.grad, Cut) and not m.ambient.off:
            m.record(Futile(call, m.path, "manager", call.called))
        elif isinstance(value, Tensor) and call.called == "detach":
            m.record(Futile(call, m.path, "detach"))

    def returned(self, m: Machine, value: Value, site: tree.Node, function: tree.FunctionDef) -> Value:
        spare_sums.note(m, value, site, [m.frame])
        if outline.RETURNS_A_SUM in function.words and not m.ambient.off:
            for each in carried([value]):
                if each.node and each.scalar and each.graph is not Graph.NONE:
                    m.record(SumReturned(site, m.path, each.node, function.name))
        return generation.returned(value, site, function.name)


def _is_an_untouched_result(value: Value) -> bool:
    """Of an unknown call. It still has whatever loss is read from it."""
    return isinstance(value, Obj) and not (value.parent or value.attrs or value.is_module)


def _is_open(text: Either) -> bool:
    """Whether it may be any text, and is nothing but text."""
    unknowns = [each for each in text.options if not isinstance(each, Const)]
    return bool(unknowns) and all(isinstance(each, Obj) and not each.cls for each in unknowns)
