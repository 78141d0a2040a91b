"""Calls: into the project's functions, or over to what is known of a library."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from gradlint.analysis.domain import ambients, structure
from gradlint.analysis.domain.history import Visits
from gradlint.analysis.domain.joins import join_all, sequence
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import (
    NEVER,
    NONE,
    REST,
    Ambient,
    Cells,
    Class,
    Const,
    Either,
    Func,
    Graph,
    Manager,
    Map,
    Obj,
    Partial,
    Pending,
    Probe,
    Reader,
    Ref,
    Scope,
    Seq,
    Source,
    Super,
    Tensor,
    Value,
    data,
    unknown,
)
from gradlint.analysis.python import (
    aliases,
    containers,
    following,
    generators,
    managers,
    members,
    stdlib,
    texts,
    unwinding,
)
from gradlint.analysis.python.machine import RESULT, Arguments, Frame, Machine
from gradlint.syntax import tree

LISTS = (Ref("builtins.list"), Ref("typing.List"))


def call(m: Machine, callee: Value, args: Arguments) -> Value:
    match callee:
        case Func() if Pending in map(type, callee.managers):
            return _decorated(m, callee, args)
        case Func(kind="cached"):
            return _cached(m, callee, args)
        case Func():
            return _function(m, callee, args)
        case Class():
            return construct(m, callee, args)
        case Partial():
            positional = [*callee.positional, *args.positional]
            keywords = dict(callee.keywords) | args.keywords
            return call(m, callee.function, Arguments(args.site, positional, keywords, args.spread))
        case Ref() if result := stdlib.call(m, callee.name, args):
            return result
        case Either():
            return m.each_option(callee, lambda each: call(m, each, args))
        case Probe():
            callee.calls.append((args.values, m.ambient))
            return callee.result
        case Obj(wraps=None) if own := members.own(m, callee, "__call__", args.site):
            return call(m, own, args)
    _note_callbacks(m, args)
    return m.libraries.call(m, callee, args)


def method(m: Machine, receiver: Value, name: str, args: Arguments) -> Value:
    if result := m.libraries.method(m, receiver, name, args):
        return result
    match receiver:
        case Either():
            return m.each_option(receiver, lambda each: method(m, each, name, args))
        case Seq() if name in ("send", "__next__"):
            return call(m, Ref("builtins.next"), Arguments(args.site, [receiver]))
        case Seq() | Map(is_record=True) if name in receiver.cells:  # a field
            return call(m, receiver.cells[name], args)
        case Seq() | Map():
            return containers.method(m, receiver, name, args)
        case Const(str() as text) if name in ("startswith", "endswith") and args.values:
            affix = getattr(args.values[0], "value", None)
            return Const(getattr(text, name)(affix)) if isinstance(affix, str) else data()
        case Const(str() as text):
            return texts.method(text, name, args) or data()
        case Const():
            return data()
        case Manager() if name == "__enter__":
            return managers.enter(m, receiver, args.site)
        case Manager() if name == "__exit__":
            managers.leave_by_hand(m, receiver, args.site)
            return NONE
        case Obj() | Super() | Class():
            if own := members.own(m, receiver, name, args.site):
                return call(m, own, args)
            inherits = receiver.receiver if isinstance(receiver, Super) else receiver
            if isinstance(inherits, Obj) and (stacked := managers.stack_method(m, inherits, name, args)):
                return stacked
            if isinstance(inherits, (Obj, Class)):
                _note_callbacks(m, args)
                return m.libraries.inherited(m, inherits, name, args)
    return call(m, m.read(receiver, name, args.site), args)


def _note_callbacks(m: Machine, args: Arguments) -> None:
    for value in (*args.positional, *args.keywords.values()):
        if type(value) is Func:
            m.history.passed_on.add(value)


def construct(m: Machine, cls: Class, args: Arguments) -> Obj:
    made = instance(m, cls, Source.BUILT)
    made.site = args.site
    if initialiser := members.own(m, made, "__init__", args.site):
        call(m, initialiser, args)
    else:
        _fill_fields(m, made, cls, args)
        m.libraries.inherited(m, made, "__init__", args)
        if finish := members.own(m, made, "__post_init__", args.site):
            call(m, finish, Arguments(args.site))
    m.libraries.constructed(m, made, args.site)
    return made


def instance(m: Machine, cls: Class, source: Source) -> Obj:
    has_forward = cls.is_foreign and cls.defines("forward")
    return Obj(source, type=cls.type, cls=cls, is_module=has_forward or m.libraries.is_module(cls.type))


def _function(m: Machine, function: Func, args: Arguments) -> Value:
    if m.is_training and following.is_abstract(m, function):
        return m.libraries.summarised(m, function, args, Does.BACKWARD)
    limit = following.limit_for(m, function, args)
    if limit is None:
        is_recursive = any(frame.function and frame.function.node is function.node for frame in m.frames)
        does = Does.NOTHING if is_recursive else following.summary(m, function)
        return m.libraries.summarised(m, function, args, does)
    visits = m.history.visits.setdefault(function.node, Visits(function.scope.module.file))
    outer, m.limit, before = m.limit, limit, m.steps
    result = _follow(m, function, args)
    m.limit, visits.steps = outer, visits.steps + m.steps - before
    return result


def _cached(m: Machine, function: Func, args: Arguments) -> Value:
    """Arguments that are not known are taken to be the same as before."""
    known = tuple(each for each in args.values if isinstance(each, Const))
    cells, key = function.scope.cells, (function.node, function.receiver, known)
    if key not in cells:
        m.state.set(cells, key, _function(m, function, args))
    return cells[key]


def _follow(m: Machine, function: Func, args: Arguments) -> Value:
    node = function.node
    m.libraries.entering(m, function, args.site)
    positional = [function.receiver, *args.positional] if function.receiver else args.positional
    scope = Scope(function.scope, function.scope.module, function=node)
    frame = Frame(scope, m.state.checkpoint(), function, positional[0] if positional else None, args.site)
    before, length = m.ambient, len(m.history)
    if args.reader and node.is_generator:
        frame.reader = partial(_outside, m, before, args.reader) if function.managers else args.reader
    with m.entering(frame):
        _bind(m, function, positional, args)
        for manager in reversed(function.managers):
            assert isinstance(manager, Manager)
            m.ambient = ambients.applied(m.ambient, manager)
        if m.run(node.body):
            note_return(m, NONE)
    results = [changes.pop((scope.cells, RESULT)) for changes in frame.returns]
    _leave(m, frame, args.site)
    if function.managers:
        m.ambient = before
    if node.is_generator:
        return unknown() if frame.reader else generators.ran_whole(m, frame, length, before)
    # Elsewhere the run goes on, since a function that only raises may be one that is overridden.
    return NEVER if not results and unwinding.is_last_in_try(m, args.site) else join_all(results)


def note_return(m: Machine, value: Value) -> None:
    m.frame.returns.append(m.state.changes(m.frame.start) | {(m.frame.scope.cells, RESULT): value})


def _outside(m: Machine, ambient: Ambient, reader: Reader, item: Value) -> bool:
    """torch's decorators hold for a generator's own code, not for its reader's."""
    with m.under(ambient):
        return reader(item)


def _decorated(m: Machine, function: Func, args: Arguments) -> Value:
    """Call it inside its outermost manager, which is made anew for each call."""
    results = []

    def body(_: Value) -> bool:
        results.append(call(m, replace(function, managers=function.managers[:-1]), args))
        return True

    managers.within(m, function.managers[-1], body, args.site, m.ambient)
    return join_all(results)


def _leave(m: Machine, frame: Frame, site: tree.Node) -> None:
    """Merge the states at each `return`. As a rule the function's variables are of no more use."""
    own = frame.scope.cells
    if frame.scope.is_captured or frame.changed:
        m.state.merge(frame.start, frame.returns)
        m.state.keep(own, frame.start)
        aliases.pass_back(m, frame, site)
    else:
        outer = [{at: value for at, value in each.items() if at[0] is not own} for each in frame.returns]
        m.state.merge(frame.start, outer)


def _bind(m: Machine, function: Func, positional: list[Value], args: Arguments) -> None:
    cells, remaining, keywords = m.frame.scope.cells, list(positional), dict(args.keywords)
    for parameter in function.node.parameters:
        name = parameter.name
        if parameter.kind == "*":
            spread = containers.iterate(m, args.spread).values if args.spread else ()
            if isinstance(args.spread, Obj):
                spread = _given_modules(m, parameter.annotation) or spread
            cells[name], remaining = sequence([*remaining, *spread], exact=not spread), []
        elif parameter.kind == "**":
            cells[name] = Map(Cells([*keywords.items(), *([(REST, args.spread)] if args.spread else [])]))
        elif remaining and not parameter.kind:
            cells[name] = remaining.pop(0)
        elif name in keywords:
            cells[name] = keywords.pop(name)
        else:
            cells[name] = given = _missing(m, parameter, dict(function.defaults).get(name), args.spread)
            if isinstance(given, Obj) and not given.variable:
                given.variable = len(m.frames), name


def _missing(m: Machine, parameter: tree.Parameter, default: Value | None, spread: Value | None) -> Value:
    """A parameter's default or, where a spread argument could fill it, what that could hold."""
    if isinstance(parameter.default, tree.Literal):
        default = m.evaluate(parameter.default)
    if spread is None and default:
        return default
    if default and _makes_a_module(m, default):  # a caller could only give another of its kind
        return default
    if isinstance(default, Obj) and default.source is Source.BUILT:
        return join_all([default, _annotated(m, parameter.annotation)])
    is_batch = isinstance(spread, Obj) and spread.graph is Graph.NONE
    if isinstance(default, Const) and default != NONE:
        return default if is_batch else data()
    if is_batch:
        return data()
    if isinstance(spread, (Tensor, Seq, Either)):
        return join_all(containers.iterate(m, spread).values)
    return _annotated(m, parameter.annotation)


def _makes_a_module(m: Machine, value: Value) -> bool:
    maker = value.function if isinstance(value, Partial) else value
    return m.libraries.is_module(maker.type if isinstance(maker, Class) else getattr(maker, "name", ""))


def _annotated(m: Machine, annotation: tree.Node | None) -> Value:
    match annotation:
        case tree.Subscript(generic, inner) if m.evaluate(generic) == Ref("typing.Optional"):
            annotation = inner
        case tree.Operation("BitOr", [inner, tree.Literal(None)]):
            annotation = inner
    if isinstance(annotation, tree.Subscript) and m.evaluate(annotation.value) in LISTS:
        modules = _given_modules(m, annotation.index)
        # Callers pass a `ModuleList` for it too.
        return join_all([sequence(modules, exact=False), Obj(is_module=True)]) if modules else Obj()
    kind = m.evaluate(annotation) if isinstance(annotation, (tree.Name, tree.Attribute)) else None
    if isinstance(kind, Class):
        return instance(m, kind, Source.COMPUTED)
    if isinstance(kind, Ref):
        if kind.name in stdlib.SCALAR_TYPES:
            return data()
        return Obj(type=kind.name, is_module=m.libraries.is_module(kind.name))
    return Obj()


def _given_modules(m: Machine, annotation: tree.Node | None) -> tuple[Obj, ...]:
    """The items of an argument, if each is declared to be a module that may have weights."""
    kind = m.evaluate(annotation) if isinstance(annotation, (tree.Name, tree.Attribute)) else None
    if not (kind and _makes_a_module(m, kind)):
        return ()
    if isinstance(kind, Class):
        makers = (m.code.summary(each.file, f"{each.node.name}.__init__") for each in (kind, *kind.ancestors))
        if not any(Does.BUILD in does for does in makers):
            return ()  # such as the base class of a project's losses
    item = Obj(is_module=True)
    item.attrs[structure.MAY_BE_A_MODULE] = NONE
    return (item,)


def _fill_fields(m: Machine, made: Obj, cls: Class, args: Arguments) -> None:
    """Give a dataclass or named tuple its fields."""
    names = [
        target.id
        for each in reversed([cls, *cls.ancestors])
        for statement in each.node.body
        if isinstance(statement, (tree.Assign, tree.Declare))
        and isinstance(target := statement.targets[0], tree.Name)
    ]
    given = dict(zip(dict.fromkeys(names), args.positional, strict=False)) | args.keywords
    for name in names:
        if name in given or args.spread:
            members.write(m, made, name, given.get(name) or Obj(), args.site)
