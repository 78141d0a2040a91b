"""Lists, tuples, sets and dicts, and the same operations on whatever else supports them."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from operator import is_not

from gradlint.analysis.domain import paths, structure
from gradlint.analysis.domain.joins import items, join, join_all, sequence, unwrapped
from gradlint.analysis.domain.marks import Spent
from gradlint.analysis.domain.paths import ANYWHERE, Path
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.values import (
    NONE,
    PLAIN,
    REST,
    Cells,
    Class,
    Const,
    Either,
    Func,
    Grad,
    Graph,
    Items,
    Map,
    Mark,
    Marks,
    Namespace,
    Obj,
    Param,
    Ref,
    Seq,
    Source,
    Tensor,
    Value,
    data,
    options,
    unknown,
)
from gradlint.analysis.python import members, registries
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.sources.shell import UNKNOWN
from gradlint.syntax import tree

READS = object()  # the key, in a lazy sequence, of the places that have read it


def key_of(index: Value) -> Hashable:
    return index.value if isinstance(index, Const) else index if isinstance(index, Param) else REST


def _keys(mapping: Map) -> list[Value]:
    return [key if isinstance(key, Param) else data() if key is REST else Const(key) for key in mapping.cells]


def in_unknown_folder(name: Const) -> Const:
    return Const(f"{UNKNOWN}/{name.value}", name.site)


def iterate(m: Machine, iterable: Value) -> Items:
    match iterable := unwrapped(iterable):
        case Seq() if iterable.items.values:  # one that looks empty may have been filled out of sight
            return iterable.items
        case Map():
            return items(_keys(iterable), exact=False)
        case Tensor():
            return Items((iterable,), exact=False)
        case Obj() if contents := structure.contents(iterable):
            return iterate(m, contents)
        case Obj() if held := m.libraries.items_in(m, iterable):
            return items(held, exact=False)
        case Obj():
            return Items((structure.some_part(iterable),), exact=False)
        case Either():
            return items(
                (each for o in iterable.options if o != NONE for each in iterate(m, o).values), False
            )
    return Items((unknown(),), exact=False)


def consume(m: Machine, iterable: Value, site: tree.Node) -> None:
    """An iterable is read to its end. A generator of parameters is empty from then on."""
    for each in _parameter_iterators(iterable):
        earlier = each.cells.setdefault(READS, Marks())
        assert isinstance(earlier, Marks)
        note_if_spent(m, each, site)
        path = m.path if each is iterable else m.path | {(paths.Equals(iterable, each), True)}
        m.state.set(each.cells, READS, Marks((*earlier.marks, Mark(site, path))))


def note_if_spent(m: Machine, iterable: Value, site: tree.Node) -> None:
    for each in _parameter_iterators(iterable):
        reads = getattr(each.cells.get(READS), "marks", ())
        first = next((read for read in reads if not paths.contradicts(read.path, m.path)), None)
        if first and each.lazy:
            m.record(Spent(site, m.path, each.lazy, first))


def _parameter_iterators(value: Value) -> list[Seq]:
    """None if it may be a list, which a branch that has used one up may have put in its place."""
    lists = [each for each in options(value) if isinstance(each, Seq)]
    is_lazy = all(each.lazy for each in lists)
    return [each for each in lists if is_lazy and any(isinstance(p, Param) for p in flattened([each]))]


def renew(m: Machine, item: Value, depth: int = 3) -> None:
    """The item stands for another one like it, whose iterators have not been read."""
    for each in options(item):
        if isinstance(each, Seq) and READS in each.cells:
            m.state.set(each.cells, READS, Marks())
        elif isinstance(each, (Seq, Map)) and depth:
            for inner in structure.inside(each):
                renew(m, inner, depth - 1)


def concatenate(m: Machine, parts: list[Value]) -> Seq:
    found = [part.items if isinstance(part, Seq) else iterate(m, part) for part in parts]
    return sequence((settled(m, v) for each in found for v in each.values), all(each.exact for each in found))


def difference(kept: Seq, dropped: Seq) -> Seq:
    """Of two sets. A parameter remembers the modules whose parameters are all taken out."""
    whole = (each for each in dropped.items.values if isinstance(each, Param) and not each.name)
    owners = tuple(each.owner for each in whole if not (each.picked or each.passed))
    test = frozenset({(paths.Within(owners), False)})
    return sequence(
        (_each_parameter(each, lambda p: replace(p, passed=p.passed | test)) for each in kept.items.values),
        exact=False,
    )


def unpack(m: Machine, value: Value, count: int, star: int | None) -> list[Value]:
    if isinstance(value, Either):
        ways = [unpack(m, option, count, star) for option in value.options if option != NONE]
        return [join_all(column) for column in zip(*ways, strict=True)]
    found = iterate(m, value)
    values = list(found.values)
    if found.exact and star is None and len(values) == count:
        return values
    if found.exact and star is not None and len(values) >= count - 1:
        end = len(values) - (count - star - 1)
        return [*values[:star], sequence(values[star:end]), *values[end:]]
    if isinstance(value, (Obj, Tensor)) and value.node:
        m.history.unpacked.add(value.node)
    if isinstance(value, Obj):
        return [value.part(f"[{position}]") for position in range(count)]
    if count > 1 and any(isinstance(each, Obj) and each.is_module for v in values for each in options(v)):
        return [unknown() for _ in range(count)]  # as one and the same, they would freeze and train together
    return [value if isinstance(value, Tensor) else picked(join_all(values))] * count


def _sliced(whole: Seq, ends: slice | None) -> Seq:
    values = whole.items.values
    if ends and whole.items.exact and values[ends]:
        return sequence(values[ends])
    if ends and ends.start == 1:  # their number is not known, so the first may stand for later ones too
        values = (*values[1:2], *values[:1], *values[2:])
    return sequence(map(picked, values), exact=False)


def item(m: Machine, holder: Value, index: Value, site: tree.Subscript) -> Value:
    key, holder = key_of(index), unwrapped(holder)
    if found := m.libraries.item(m, holder, key, site):
        return found
    match holder:
        case Seq():
            values, exact = holder.items.values, holder.items.exact
            if exact and isinstance(key, int) and -len(values) <= key < len(values):
                return values[key]
            if isinstance(site.index, tree.Opaque):  # a slice
                return _sliced(holder, site.index.ends)
            return picked(join_all(values))
        case Map() if type(index) is Obj and holder in index.attrs:
            return index.attrs[holder]
        case Map():
            return registries.look_up(m, holder, index) or _entry(holder, key) or unknown()
        case Namespace():
            return registries.in_module(m, holder, index, site) or unknown()
        case Ref("os.environ"):
            return data().part(key) if isinstance(key, str) else data()
        case Obj() if isinstance(site.index, tree.Opaque) and structure.contents(holder):
            return structure.some_submodule(holder)
        case Obj() if contents := structure.contents(holder):
            found = item(m, contents, index, site)
            is_lost = isinstance(found, Obj) and found.source is Source.COMPUTED and not found.owners
            return structure.some_submodule(holder) if is_lost else found
        case Obj() if own := members.own(m, holder, "__getitem__", site):
            return m.call(own, Arguments(site, [index]))
        case Obj() if isinstance(index, Const):
            return holder.attrs.get(f"[{key}]") or holder.part(f"[{key}]")
        case Obj():
            return structure.some_part(holder)
        case Either():
            return join_all(item(m, option, index, site) for option in holder.options if option != NONE)
    return unknown()


def store(m: Machine, holder: Value, index: Value, value: Value, site: tree.Node) -> Value:
    """Do `holder[index] = value`, and return what the holder now is."""
    key, value = key_of(index), settled(m, value)
    match holder:
        case Map():
            earlier = holder.cells.get(REST) if key is REST else None
            for own in _entries_behind(holder, value) if key is REST else ():
                m.state.set(holder.cells, own, value)
            m.state.set(holder.cells, key, join(earlier, value) if earlier else value)
            if type(index) is Obj:  # an unknown key remembers what was last stored under it
                m.state.set(index.attrs, holder, value)
        case Seq():
            values = list(holder.items.values)
            if holder.items.exact and isinstance(key, int) and -len(values) <= key < len(values):
                values[key] = value
                m.state.set(holder.cells, REST, items(values, exact=True))
            else:
                values.insert(0 if key == 0 else len(values), value)
                m.state.set(holder.cells, REST, items(map(_dropped, values), exact=False))
        case Obj() if contents := structure.contents(holder):
            store(m, contents, index, value, site)
        case Obj() if isinstance(key, str):
            m.state.set(holder.attrs, f"[{key}]", value)
        case Either():
            changed = [store(m, option, index, value, site) for option in holder.options]
            return holder if tuple(changed) == holder.options else join_all(changed)
    return m.libraries.set_item(m, holder, key, value, site)


def _entries_behind(mapping: Map, value: Value) -> list[Hashable]:
    """Those that a cut value replaces, as in a loop with `losses[name] = losses[name].item()`."""
    cut = value.node if isinstance(value, Tensor) else None
    behind = list(cut.inputs) if cut and cut.cut else []
    for node in behind:
        if node.effect in ("join", "convert", "cut"):
            behind += [each for each in node.inputs if each not in behind]
    return [key for key, each in mapping.cells.items() if getattr(each, "node", None) in behind]


def entries(m: Machine, source: Value) -> Cells:
    """What `dict(source)` would hold."""
    if isinstance(source, Obj):
        source = structure.contents(source) or source
    if isinstance(source, Map):
        return Cells(source.cells.items())
    return mapping_of(m, source).cells if isinstance(source, Seq) else Cells([(REST, source)])


def mapping_of(m: Machine, pairs: Value) -> Map:
    mapping = Map()
    for pair in iterate(m, pairs).values:
        index, value = unpack(m, pair, 2, None)
        earlier = mapping.cells.get(key_of(index))
        mapping.cells[key_of(index)] = join(earlier, value) if earlier else value
    return mapping


def method(m: Machine, holder: Seq | Map, name: str, args: Arguments) -> Value:
    given = [settled(m, value) for value in args.positional]
    if isinstance(holder, Map):
        return _map_method(m, holder, name, given, args)
    if name in ("append", "add", "insert", "extend", "update") and given:
        added = given[-1] if name in ("extend", "update") else sequence(given[-1:])
        # Inside a loop, this one call stands for any number of them.
        exact = name in ("append", "extend") and not any(frame.loops for frame in m.frames)
        grown = concatenate(m, [holder, added]).items
        m.state.set(holder.cells, REST, items(grown.values, grown.exact and exact))
        return NONE
    if name == "copy":
        return sequence(holder.items.values, holder.items.exact)
    if name in ("pop", "remove", "clear", "sort", "reverse"):
        values = holder.items.values
        holder.cells[REST] = items(map(_dropped, values), holder.items.exact)  # on the other paths, too
        kept = [v for v in values if name != "clear" and not (name == "remove" and v in given)]
        m.state.set(holder.cells, REST, items(map(_dropped, kept), exact=False))
        return picked(join_all(values))
    return unknown()


def _dropped(item: Value) -> Value:
    """An item that may have been taken out, and with it the tensors of a tuple."""
    if not (isinstance(item, Seq) and structure.carried([item])):
        return picked(item)
    changed = sequence(map(picked, item.items.values), item.items.exact)
    changed.cells.update((name, picked(each)) for name, each in item.cells.items() if isinstance(name, str))
    return changed


def _map_method(m: Machine, holder: Map, name: str, given: list[Value], args: Arguments) -> Value:
    keys = _keys(holder)
    exact = all(isinstance(key, Const) for key in keys)
    match name, given:
        case "values", []:
            return sequence(holder.cells.values(), exact)
        case "keys", []:
            return sequence(keys, exact)
        case "items", []:
            return sequence(map(sequence, zip(keys, holder.cells.values(), strict=True)), exact)
        case "pop" | "clear", []:
            for key, value in list(holder.cells.items()):
                m.state.set(holder.cells, key, picked(value))
        case "get" | "pop" | "setdefault", [index, *default]:
            found = registries.look_up(m, holder, index) or _entry(holder, key_of(index))
            if found is None and name == "setdefault":
                store(m, holder, index, default[0] if default else NONE, args.site)
            if name == "pop" and isinstance(found, Tensor) and found.graph is Graph.NONE:
                m.state.set(holder.cells, key_of(index), data())  # it is no term of the rest's sum
            elif name == "pop" and found and key_of(index) in holder.cells:
                m.state.set(holder.cells, key_of(index), picked(found))
            return found or (default[0] if default else unknown())
        case "update", _:
            for key, value in [*(entries(m, given[0]).items() if given else ()), *args.keywords.items()]:
                m.state.set(holder.cells, key, value)
            return NONE
        case "copy" | "to", _:
            return Map(entries(m, holder), holder.why, holder.is_record)
    return unknown()


def _entry(mapping: Map, key: Hashable) -> Value | None:
    if key is not REST and key in mapping.cells:
        return mapping.cells[key]
    if mapping.is_record and isinstance(key, int):
        return next(iter(mapping.cells.values()), None) if key == 0 else unknown()
    if (
        mapping.sought
        and key is REST
        and all(isinstance(each, (Class, Func)) for each in mapping.cells.values())
    ):
        return None  # a registry has only the entries that were asked for
    candidates = [
        value for each, value in mapping.cells.items() if REST in (key, each) or isinstance(each, Param)
    ]
    if len(candidates) == 1 and isinstance(only := candidates[0], Obj) and REST in mapping.cells:
        if only.is_module and only.source is Source.BUILT:
            return only
        if isinstance(key, str) and only.source is Source.GIVEN and not only.node:
            return only.part(f"[{key}]")
        return data() if only.graph is Graph.NONE else Obj()  # each key may hold something else
    return picked(join_all(candidates)) if candidates else None


def settled(m: Machine, value: Value, also: Path = ANYWHERE) -> Value:
    """A parameter takes the tests that it has passed with it, into a container or out of a function."""
    return _each_parameter(value, lambda p: replace(p, passed=p.passed | (m.path - p.birth) | also))


def entering_loop(m: Machine, value: Value) -> Value:
    return _each_parameter(value, lambda p: replace(p, birth=m.path))


def picked(value: Value) -> Value:
    """One of several items, or an item that may have been taken out."""
    if isinstance(value, Tensor) and value.node:
        either = join(value, PLAIN)
        assert isinstance(either, Tensor)
        return replace(value, node=either.node)
    return _each_parameter(value, lambda p: replace(p, picked=True))


def _each_parameter(value: Value, change: Callable[[Param], Param], depth: int = 2) -> Value:
    if type(value) is Param:
        return change(value)
    if type(value) is Grad:
        return replace(value, parameter=change(value.parameter))
    if type(value) is Either and any(isinstance(option, (Param, Grad)) for option in value.options):
        return Either(tuple(_each_parameter(option, change, 0) for option in value.options))
    if type(value) is Seq and depth and value.items.exact:
        changed = [_each_parameter(each, change, depth - 1) for each in value.items.values]
        if any(map(is_not, changed, value.items.values)):
            return sequence(changed)
    return value
