"""Hydra's entry point and `instantiate`, and the configurations that OmegaConf loads and merges."""

from __future__ import annotations

from functools import reduce
from typing import Any

from gradlint.analysis.domain import configured
from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.values import (
    NONE,
    REST,
    Cells,
    Class,
    Const,
    Func,
    Map,
    Obj,
    Partial,
    Ref,
    Seq,
    Value,
    data,
    record,
    unknown,
)
from gradlint.analysis.libraries import sections
from gradlint.analysis.libraries.effects import LibraryCall, effect
from gradlint.analysis.python import definitions, imports
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.sources import omega, plain
from gradlint.sources.flags import Words
from gradlint.sources.plain import OPEN
from gradlint.sources.shell import UNKNOWN
from gradlint.syntax import tree

ORIGIN = "OmegaConf"
RESERVED = ("_target_", "_partial_", "_recursive_", "_convert_", "_args_")
PLACES = {"--config-path": "folder", "-cp": "folder", "--config-name": "name", "-cn": "name"}
SWITCHES = ("-m", "--multirun", "-r", "--run")


@record
class Unresolved(Value):
    """A configuration as it was written. After a merge, its interpolations may give other values."""

    default: Any
    given: list[Any]


@effect("hydra-main")
def _main(m: Machine, call: LibraryCall) -> Value:
    written = {"folder": _text(call.given("folder") or NONE, "."), "name": _text(call.given("name"), UNKNOWN)}
    default, *given = (
        _composed(m, written, words) for words in ((), *(each.arguments for each in sections.launches(m)))
    )
    decorator = data()
    if any(each is not OPEN for each in (default, *given)):
        decorator.attrs[definitions.SUPPLIES] = sections.made(m, ORIGIN, default, given)
    return decorator


def _composed(m: Machine, written: dict[str, str], words: Words) -> Any:
    places, overrides = dict(written), []
    rest = (part for word in words for part in (word.split("=", 1) if word[:1] == "-" else [word]))
    for word in rest:
        if word in PLACES:
            places[PLACES[word]] = next(rest, UNKNOWN)
        elif word not in SWITCHES:
            overrides.append(word)
    if UNKNOWN in places["folder"]:
        return OPEN
    return m.code.composed(m.frame.scope.module.file, places["folder"], places["name"], tuple(overrides))


def _text(value: Value | None, if_none: str) -> str:
    found = configured.known(value)
    text = getattr(found.value, "value", UNKNOWN) if found else UNKNOWN
    return if_none if text is None else str(text)


@effect("load-config")
def _load(m: Machine, call: LibraryCall) -> Value:
    m.lessons.has_settings |= configured.is_setting(call.value("file"))
    file = sections.contents_of_file(m, call.value("file"))
    return _config(m, Unresolved(*file[1:])) if file else data()


@effect("config-of-arguments")
def _from_command_line(m: Machine, call: LibraryCall) -> Value:
    if call.args.values:
        return data()
    return _config(m, Unresolved({}, [omega.of_words(each.arguments) for each in sections.launches(m)]))


@effect("merge-configs")
def _merge(m: Machine, call: LibraryCall) -> Value:
    """One that is not known is taken to leave what it is merged into as it is, but not surely."""
    held = [each.attrs.get(Unresolved) if isinstance(each, Obj) else None for each in call.args.values]
    empty = Unresolved(plain.likely({}), [plain.likely({})] * len(sections.launches(m)))
    parts = [each if isinstance(each, Unresolved) else empty for each in held]
    if all(each is empty for each in parts):
        return data()
    given = [reduce(omega.merged, column) for column in zip(*(each.given for each in parts), strict=True)]
    return _config(m, Unresolved(reduce(omega.merged, (each.default for each in parts)), given))


def _config(m: Machine, written: Unresolved) -> Value:
    made = data()
    if any(isinstance(plain.bare(each), dict) for each in (written.default, *written.given)):
        sections.made(m, ORIGIN, omega.resolved(written.default), [*map(omega.resolved, written.given)], made)
        made.attrs[Unresolved] = written
    return made


@effect("edit-config")
def _edit(m: Machine, call: LibraryCall) -> Value:
    configured.note_change(call.value("config"))
    return data()


@effect("locate")
def _locate(m: Machine, call: LibraryCall) -> Value | None:
    return located(m, call.value("path"), call.site)


def located(m: Machine, path: Value | None, site: tree.Node) -> Value | None:
    """The class or function that a dotted path names."""
    first, *rest = parts = _text(path, UNKNOWN).split(".")
    if not (rest and all(each.isidentifier() for each in parts)):
        return None
    found = reduce(lambda holder, name: m.read(holder, name, site), rest, imports.by_name(m, first))
    return found if isinstance(found, (Class, Func, Ref)) else None


@effect("instantiate")
def _instantiate(m: Machine, call: LibraryCall) -> Value | None:
    config, args = call.value("config"), call.args
    keywords = {name: each for name, each in args.keywords.items() if name not in call.fact.places("config")}
    if not (configured.section_of(config) or isinstance(config, (Map, Seq))):
        configured.known(config)  # a launch may give it
        return None
    return _instance(m, config, Arguments(args.site, args.positional[1:], keywords, args.spread))


def _instance(m: Machine, config: Value, args: Arguments) -> Value | None:
    """None where it is not known what is made."""
    site = args.site
    if isinstance(config, Seq):
        return sequence((_nested(m, each, site) for each in config.items.values), config.items.exact)
    entries = Cells((config.cells if isinstance(config, Map) else configured.entries(config) or {}).items())
    entries.update(args.keywords.items())
    spread = entries.pop(REST, args.spread)
    callee = located(m, entries.get("_target_"), site)
    is_partial, recurs = _switch(entries, "_partial_", False), _switch(entries, "_recursive_", True)
    if (callee is None and (spread or "_target_" in entries)) or is_partial is None or recurs is None:
        return None
    keywords = {
        str(name): _nested(m, each, site) if recurs else each
        for name, each in entries.items()
        if name not in RESERVED
    }
    if callee is None:
        return Map(Cells(keywords.items()), is_record=True)
    positional = args.positional
    if "_args_" in entries and not positional:
        found = configured.known(entries["_args_"])
        listed = _nested(m, found.value if found else entries["_args_"], site)
        if not isinstance(listed, Seq):
            return None
        positional = list(listed.items.values)
    if is_partial:
        return Partial(callee, tuple(positional), tuple(keywords.items()))
    return m.call(callee, Arguments(site, positional, keywords, spread))


def _nested(m: Machine, value: Value, site: tree.Node) -> Value:
    """A setting of which nothing is known may be a target."""
    if isinstance(value, Obj) and isinstance(
        setting := value.attrs.get(configured.SETTING), configured.Setting
    ):
        return value if setting.value else unknown()
    has_sections = isinstance(value, Seq) and any(map(configured.section_of, value.items.values))
    if not (
        has_sections or configured.section_of(value) or (isinstance(value, Map) and "_target_" in value.cells)
    ):
        return value
    return _instance(m, value, Arguments(site)) or unknown()


def _switch(entries: Cells, name: str, default: bool) -> bool | None:
    found = configured.known(entries.get(name, Const(default)))
    return bool(found.value.value) if found and isinstance(found.value, Const) else None
