"""argparse: the options that a parser is given, and what each launch makes of them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any

from gradlint.analysis.domain import configured
from gradlint.analysis.domain.code import nodes_with
from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.summary import ANYTHING
from gradlint.analysis.domain.values import NONE, Const, Func, Graph, Obj, Ref, Seq, Value, data, record
from gradlint.analysis.libraries import sections
from gradlint.analysis.libraries.effects import LibraryCall, constructor, effect
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.sources import flags, plain
from gradlint.sources.flags import Dealt, Option, Words
from gradlint.sources.plain import OPEN
from gradlint.sources.shell import ANY_WORDS
from gradlint.syntax import tree

# Keys among a parser's attributes. The first two come with an option's flags, and with its name.
OPTION, DEFAULT = object(), object()
IS_PARSER = object()
IN_DOUBT = object()  # its defaults may have been changed
TYPES: dict[Value, Callable[[str], Any]] = {
    Ref(f"builtins.{each.__name__}"): each for each in (str, int, float, bool)
}
SWITCHES = {Const("store_true"): True, Const("store_false"): False}
EITHER_WAY = Ref("argparse.BooleanOptionalAction")
DEFAULT_TEXT = "default"  # stands for the flag
Reading = Callable[[str, Words], Any]  # from the flag that was used, and its words


@record
class Declared(Value):
    option: Option
    read: Reading


@constructor("parser")
def start(m: Machine, call: LibraryCall) -> None:
    parser = call.receiver
    parser.graph = Graph.NONE
    if call.args.spread or call.given("syntax"):
        return
    parser.attrs[IS_PARSER] = NONE
    parents = call.given("parents")
    for parent in parents.items.values if isinstance(parents, Seq) else ():
        parser.attrs.update(parent.attrs if isinstance(parent, Obj) else {})


@effect("option-group")
def _group(m: Machine, call: LibraryCall) -> Value:
    return call.receiver


@effect("subcommands")
def _subcommands(m: Machine, call: LibraryCall) -> Value:
    call.receiver.attrs[IN_DOUBT] = NONE
    return data()


@effect("set-defaults")
def _set_defaults(m: Machine, call: LibraryCall) -> Value:
    for name, value in call.args.keywords.items():
        m.state.set(call.receiver.attrs, (DEFAULT, name), value)
    if call.args.spread:
        call.receiver.attrs[IN_DOUBT] = NONE
    return NONE


@effect("add-option")
def _add_option(m: Machine, call: LibraryCall) -> Value:
    m.steps -= 1  # a long list of options must not starve the code that trains
    parser, settings = call.receiver, call.args.keywords
    names = tuple(str(each.value) for each in call.args.positional if isinstance(each, Const))
    stated = settings.get("dest", NONE)
    if not (names and len(names) == len(call.args.positional) and isinstance(stated, Const)):
        return data()
    longest = next((each for each in names if each[:2] == "--"), names[0])
    name = str(stated.value or (longest.lstrip("-").replace("-", "_") if longest[:1] == "-" else longest))
    declared, default = _declared(m, Option(name, names if names[0][:1] == "-" else ()), call)
    is_first = not any(each.option.name == name for each in declared_in(parser))
    if is_first and ("default" in settings or (DEFAULT, name) not in parser.attrs):
        m.state.set(parser.attrs, (DEFAULT, name), settings.get("default", default))
    # One that is declared on some path only takes no flag on the others, where the launch would fail.
    parser.attrs[OPTION, names] = declared
    return data()


def _declared(m: Machine, option: Option, call: LibraryCall) -> tuple[Declared, Value]:
    """With the default that its action implies."""
    settings = call.args.keywords
    action, constant = (
        settings.get("action", Const("store")),
        sections.content_of(settings.get("const", NONE)),
    )
    count = getattr(settings.get("nargs", NONE), "value", "...")
    if action in SWITCHES:
        return Declared(replace(option, count=0), lambda *_: SWITCHES[action]), Const(not SWITCHES[action])
    if action == Const("store_const"):
        return Declared(replace(option, count=0), lambda *_: constant), NONE
    if action == EITHER_WAY:
        both = (*option.flags, *(f"--no-{each[2:]}" for each in option.flags if each[:2] == "--"))
        return Declared(Option(option.name, both, 0), lambda flag, _: flag in option.flags), NONE
    if (
        call.args.spread
        or action != Const("store")
        or not (count in (None, "?", "*", "+") or type(count) is int)
    ):
        is_plain = isinstance(action, Const) and not call.args.spread
        return Declared(replace(option, count="*"), lambda *_: OPEN), NONE if is_plain else data()
    convert = _converter(m, settings.get("type", Ref("builtins.str")), call)
    default = NONE if option.flags and settings.get("required", Const(False)) == Const(False) else data()
    return Declared(replace(option, count=count), reading(count, convert, constant)), default


def reading(count: int | str | None, convert: Callable[[str], Any], constant: Any) -> Reading:
    def read(flag: str, words: Words) -> Any:
        if count in (None, "?") or flag == DEFAULT_TEXT:
            return convert(words[0]) if words else constant
        return [*map(convert, words)]

    return read


def builtin_converter(kind: Value) -> Callable[[str], Any]:
    def convert(word: str) -> Any:
        with suppress(ValueError, KeyError):
            return TYPES[kind](word)
        return OPEN

    return convert


def _converter(m: Machine, kind: Value, call: LibraryCall) -> Callable[[str], Any]:
    @cache
    def run(word: str) -> Any:
        with m.rehearsing(ANYTHING):
            return sections.content_of(m.call(kind, Arguments(call.site, [Const(word)])))

    return run if isinstance(kind, Func) else builtin_converter(kind)


def hand_over(values: list[Value]) -> None:
    """Code out of sight may change a parser's defaults."""
    for value in values:
        if type(value) is Obj and IS_PARSER in value.attrs:
            value.attrs[IN_DOUBT] = NONE


def declared_in(parser: Obj) -> list[Declared]:
    return [each for each in parser.attrs.values() if type(each) is Declared]


def defaults_of(parser: Obj) -> dict[str, Any]:
    """A default that is text is converted as if it had been given."""
    found = {key[1]: each for key, each in parser.attrs.items() if type(key) is tuple and key[0] is DEFAULT}
    defaults = {name: sections.content_of(each) for name, each in found.items()}
    for each in declared_in(parser):
        default = defaults.get(each.option.name)
        if isinstance(default, Const) and isinstance(default.value, str) and each.option.count != 0:
            converted = each.read(DEFAULT_TEXT, (default.value,))
            defaults[each.option.name] = default if converted == default.value else converted
    return (
        {name: plain.likely(each) for name, each in defaults.items()}
        if IN_DOUBT in parser.attrs
        else defaults
    )


def parsed(declared: list[Declared], defaults: dict[str, Any], words: Words) -> tuple[dict[Any, Any], Dealt]:
    """The plain content of what a parser makes of a command's arguments."""
    dealt = flags.deal(words, [each.option for each in declared])
    content = {name: plain.likely(each) if dealt.may_have_more else each for name, each in defaults.items()}
    for name, given in dealt.words.items():
        options = (each for each in declared if given and each.option.name == name)
        chosen = next((each for each in options if given and given[0] in (each.option.flags or ("",))), None)
        content[name] = chosen.read(*given) if chosen and given else OPEN
    return content | {OPEN: OPEN}, dealt


def own_arguments(m: Machine, call: LibraryCall) -> Words | None:
    """Those that the code parses instead of its command line. None if it does no such thing."""
    given = call.given("arguments") or NONE
    if given == NONE and not call.args.spread:
        is_edited = any(map(_edits_argv, nodes_with(m.code, m.frame.scope.module.file, "argv")))
        return (ANY_WORDS,) if is_edited else None
    found = configured.known(given)
    listed = found.value.items.values if found and isinstance(found.value, Seq) else ()
    return (*(str(getattr(each, "value", "")) for each in listed), ANY_WORDS)


def _edits_argv(node: tree.Node) -> bool:
    """By an assignment, or a method such as `extend`."""
    edited = (
        node.targets
        if isinstance(node, tree.Assign)
        else [node.function]
        if isinstance(node, tree.Call)
        else []
    )
    parts = [part for each in edited for part in (each, getattr(each, "value", None))]
    return any(isinstance(each, tree.Attribute) and each.name == "argv" for each in parts)


@effect("parse-options")
def _parse(m: Machine, call: LibraryCall) -> Value:
    parser, result = call.receiver, data()
    if IS_PARSER in parser.attrs and (call.given("namespace") or NONE) == NONE:
        declared, defaults, own = declared_in(parser), defaults_of(parser), own_arguments(m, call)
        given = [parsed(declared, defaults, own or each.arguments)[0] for each in sections.launches(m)]
        sections.made(m, sections.COMMAND_LINE, parsed(declared, defaults, own or ())[0], given, result)
    return sequence([result, data()]) if "known" in call.name else result
