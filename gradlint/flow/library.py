"""Calls that leave the source: each fact's effect is applied here, and the rest is unknown."""

from __future__ import annotations

from dataclasses import replace

from gradlint.core import facts
from gradlint.core.facts import Fact
from gradlint.flow import (
    adapters,
    calls,
    conditions,
    containers,
    frameworks,
    losses,
    members,
    models,
    sharding,
    tensors,
)
from gradlint.flow.machine import Arguments, Machine
from gradlint.flow.values import (
    NONE,
    Cells,
    Class,
    Const,
    Graph,
    Manager,
    Map,
    Obj,
    Param,
    Seq,
    Source,
    Tensor,
    Value,
    data,
    options,
    unknown,
)

HOLDS = object()  # on an unknown result: it was made from a module, so as a context manager it may gather


def call(m: Machine, name: str, args: Arguments) -> Value:
    if fact := facts.for_call(name):
        made = Obj(Source.BUILT, type=name, site=args.site)
        if _initialise(m, fact, made, args):
            return made
        if result := _function(m, fact, name, args):
            return result
    if name.partition(".")[0] == "torch":
        return tensors.through_unknown(m, args.values)
    result = opaque(m, args)
    if isinstance(result, Obj) and result.graph is Graph.UNKNOWN:
        result.type = name.removesuffix(".from_pretrained")
    return result


def method(m: Machine, receiver: Obj, name: str, args: Arguments) -> Value:
    """A method that the source does not define."""
    if name == "__init__":
        if fact := facts.for_call(receiver.type):
            _initialise(m, fact, receiver, args)
        return NONE
    if name == "enter_context" and args.positional:
        return calls.enter(m, args.positional[0], args.site)
    if isinstance(held := models.contents(receiver), Seq | Map) and name in (
        "append",
        "extend",
        "values",
        "items",
    ):
        models.adopt(receiver, Seq.of(args.positional))
        return containers.method(m, held, name, args)
    if name in ("forward", "__call__") and receiver.is_module:
        return tensors.through_module(m, args.values, args.site)
    fact = facts.for_call(f"{frameworks.type_of(receiver)}.{name}") or facts.for_method(name)
    if fact and (result := _method(m, fact, receiver, name, args) or _function(m, fact, name, args)):
        return result
    if models.effect_of(receiver.type) == "trainer" and name in ("evaluate", "predict"):
        frameworks.start_engine(m, receiver, args.site)
    if receiver.is_module and not receiver.cls:
        return _unknown_member(m, receiver, name, args)
    if facts.of_operation(name) != "compute" and not (receiver.type or receiver.cls):
        return tensors.method(m, receiver, name, args)
    if receiver.graph is Graph.NONE and not tensors.carried(args.values):
        return conditions.about(object()) if name in ("startswith", "endswith") else data()
    if receiver.is_module:
        models.escape(m, [receiver], args.site)
    return opaque(m, args, receiver)


def class_method(m: Machine, cls: Class, name: str, args: Arguments) -> Value:
    """A class method that one of the source's classes inherits from a library."""
    fact = facts.for_call(f"{cls.type}.{name}")
    if not fact or fact.effect != "load-model":
        return opaque(m, args)
    with m.under(sharding.while_loading(m, args.site)):
        return calls.construct(m, cls, Arguments(args.site, [data()], spread=data()))


def opaque(m: Machine, args: Arguments, receiver: Obj | None = None) -> Value:
    """A call of which nothing is known but its arguments."""
    values = args.values
    is_forward = any(name in fact.keywords for fact in facts.with_effect("forward") for name in args.keywords)
    if is_forward and tensors.carried(values):
        return tensors.through_module(m, values, args.site)
    for value in values:
        if not isinstance(value, Param):  # a helper may gather its argument
            tensors.shown(m, value, args.site)
    result = tensors.through_unknown(m, [*values, *([receiver] if receiver else [])])
    if models.escape(m, values, args.site) and isinstance(result, Obj):
        result.attrs[HOLDS] = NONE
    return result


def _unknown_member(m: Machine, module: Obj, name: str, args: Arguments) -> Value:
    """A submodule, if it is given data; else a method that could do anything."""
    gets_data = any(not isinstance(option, Const) for value in args.values for option in options(value))
    if gets_data and not models.escape(m, args.values, args.site):
        return tensors.through_module(m, args.values, args.site)
    models.escape(m, [module], args.site)
    return module.part(f"(){name}")


def _initialise(m: Machine, fact: Fact, made: Obj, args: Arguments) -> bool:
    """Run a library class's `__init__`; False if the fact is not about such a class."""
    site = args.site
    match fact.effect:
        case "module" | "container" | "layer-stack":
            made.is_module = True
            models.add_library_children(m, made)
            if fact.effect == "container":
                models.fill_container(m, made, args)
            elif fact.effect == "layer-stack":
                models.stack_layers(fact, made, args)
            if not made.cls:  # a subclass's own parameters are whole until its `__init__` ends
                sharding.built(m, made)
        case "loss-module":
            if args.keywords.get("reduction") != Const("none"):
                made.attrs[models.REDUCES] = NONE
        case "stateless-module":
            pass
        case "adapter-config":
            made.attrs.update(args.keywords)
        case "trainer":
            frameworks.set_up_trainer(m, fact, made, args)
        case "training-arguments":
            made.graph = Graph.NONE
            setups = sharding.from_config(m, args.role(fact, "config") or NONE, site)
            ways = ("accelerate", "--deepspeed") if args.spread else ("accelerate",)
            sharding.turn_on(m, made, setups or sharding.from_launch(m, site, *ways))
        case "arm-zero-init":
            sharding.turn_on(m, made, sharding.from_config(m, args.role(fact, "config") or data(), site))
        case "deepspeed-plugin":
            for setup in sharding.plugin(m, fact, args):
                m.mark(made, setup)
        case "accelerator":
            plugins = [each for each in options(args.role(fact, "plugin") or NONE) if isinstance(each, Obj)]
            setups = [setup for plugin in plugins for setup in m.marks(plugin, sharding.Setup)]
            sharding.turn_on(m, made, setups or sharding.from_launch(m, site, "accelerate"))
        case _:
            return False
    return True


def _function(m: Machine, fact: Fact, name: str, args: Arguments) -> Value | None:
    site = args.site

    def role(which: str) -> Value:
        return args.role(fact, which) or unknown()

    match fact.effect:
        case "operation":
            return tensors.function(m, name.rpartition(".")[2], args)
        case "loss":
            return tensors.loss(m, fact, args, reduced=args.role(fact, "reduction") != Const("none"))
        case "grad-off":
            return Manager(grad=args.role(fact, "enabled") not in (None, Const(True)))
        case "grad-on":
            return Manager(grad=True)
        case "grad-set":  # a statement as well as a context manager; `with` restores what came before
            m.ambient = replace(m.ambient, grad=not args.is_off(fact, "enabled"))
            return Manager(grad=m.ambient.grad)
        case "backward" | "backward-and-step":
            return losses.backward(m, role("loss"), site, by_accelerate=fact.effect == "backward-and-step")
        case "pass-through":
            return role("value")
        case "to-text":
            return Tensor(
                Graph.NONE, tuple(cut for each in tensors.carried(args.values) for cut in each.cuts)
            )
        case "record":
            return Map(Cells(args.keywords.items()), is_record=True)
        case "data":
            return data()
        case "inert" | "save":
            return Obj(Source.BUILT, type=name)
        case "parameter":
            # It gets a module of its own, to be frozen by itself and partitioned only with its owner.
            holder = Obj(Source.BUILT, type="torch.nn.Parameter", site=site, is_module=True)
            weight = Param(holder, "weight", site, object())
            if args.is_off(fact, "trainable"):
                models.set_trainable(m, weight, Const(False), site)
            return weight
        case "wrap" if args.role(fact, "model"):
            for module in options(role("model")):
                if isinstance(module, Obj):
                    m.mark(module, models.Wrapped(site, m.path))
            return role("model")
        case "load-model":
            model = Obj(Source.LOADED, site=site, is_module=True)
            with m.under(sharding.while_loading(m, site)):
                sharding.built(m, model)
            return model
        case "inject":
            return adapters.inject(m, role("model"), args.role(fact, "config"), site)
        case "fit":
            return frameworks.fit(m, role("model"), site)
        case "parse-arguments":
            parsed = data()
            sharding.turn_on(m, parsed, sharding.from_launch(m, site, "accelerate", "--deepspeed"))
            return parsed
        case "initialize":
            setups = sharding.from_config(m, args.role(fact, "config") or data(), site)
            engine = role("model")
            sharding.wrap_in_engine(m, engine, setups, site)
            return Seq.of([engine, unknown(), data(), unknown()])
        case "zero-init":
            return sharding.zero_init(m, fact, args)
        case "gather":
            return sharding.gather(m, fact, args)
        case "asks-zero3":
            return conditions.about_zero3()
        case "full-gradient":
            return unknown()
    return None


def _method(m: Machine, fact: Fact, receiver: Obj, name: str, args: Arguments) -> Value | None:
    match fact.effect:
        case "register" if isinstance(key := args.role(fact, "name"), Const):
            members.write(m, receiver, str(key.value), args.role(fact, "value") or unknown(), args.site)
            return NONE
        case "same":
            return receiver
        case "parameters":
            return models.parameters(m, fact, receiver, name, args)
        case "submodules":
            return models.submodules(receiver, name)
        case "accessor":
            receiver.is_module = receiver.part(f"(){name}").is_module = True
            return receiver.part(f"(){name}")
        case "set-trainable" if receiver.graph is Graph.UNKNOWN:
            models.set_trainable(m, receiver, args.role(fact, "trainable") or Const(True), args.site)
            return receiver
        case "set-trainable":
            return tensors.method(m, receiver, name, args)
        case "generate":
            return losses.generate(m, fact, receiver, args)
        case "backward" if receiver.graph is Graph.LIVE or not args.role(fact, "loss"):
            return losses.backward(m, receiver, args.site)
        case "prepare":
            for value in args.positional:
                for module in options(value):
                    if isinstance(module, Obj) and module.is_module:
                        m.mark(module, models.Wrapped(args.site, m.path))
                        sharding.wrap_in_engine(m, module, m.marks(receiver, sharding.Setup), args.site)
            return (
                args.positional[0] if len(args.positional) == 1 else Seq.of(args.positional, not args.spread)
            )
        case "add-callback":
            return frameworks.add_callbacks(m, receiver, Seq.of(args.values))
        case "train":
            return frameworks.train(m, receiver, args.site)
        case "training-step":
            return frameworks.training_step(m, receiver, args)
        case "compute-loss":
            return frameworks.compute_loss(m, receiver, args)
    return None
