"""`HfArgumentParser` and those that derive from it, which make an option of each field of a dataclass."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from gradlint.analysis.domain.values import NONE, Class, Const, Func, Obj, Ref, Seq, Value, data
from gradlint.analysis.libraries import parsers, sections, zero_stage
from gradlint.analysis.libraries.effects import LibraryCall, constructor, effect
from gradlint.analysis.libraries.parsers import Declared
from gradlint.analysis.python.machine import Machine
from gradlint.core import facts
from gradlint.sources import plain
from gradlint.sources.discovery import CONFIG_SUFFIXES
from gradlint.sources.flags import Option, Words
from gradlint.sources.launch import Launch
from gradlint.sources.plain import OPEN, Likely
from gradlint.sources.shell import ANY_WORDS, UNKNOWN
from gradlint.syntax import outline, tree

CLASSES, PARSED = object(), object()  # keys among a parser's attributes
TRUTHS = dict.fromkeys(("yes", "true", "t", "y", "1"), True) | dict.fromkeys(
    ("no", "false", "f", "n", "0"), False
)
WRAPPERS = {"Optional", "typing", "None"}
LISTS = {"List", "list"}


@constructor("dataclass-parser")
def _parser(m: Machine, call: LibraryCall) -> None:
    parsers.start(m, call)
    given = call.given("classes") or data()
    if isinstance(given, (Class, Ref)) or (isinstance(given, Seq) and given.items.exact):
        call.receiver.attrs[CLASSES] = given


@effect("parse-arguments")
def _parse_arguments(m: Machine, call: LibraryCall) -> Value:
    result = _of_the_launch(m, call, parsers.own_arguments(m, call))
    zero_stage.turn_on(m, result, zero_stage.from_launch(m, call.site, "accelerate", "--deepspeed"))
    return result


@effect("parse-file")
def _parse_file(m: Machine, call: LibraryCall) -> Value:
    """A script that also parses its command line is taken to read the file that is its only argument."""
    fields, result = _Fields(m, call), data()
    if file := sections.contents_of_file(m, call.value("file")):
        default, *given = (fields.from_file(each) for each in (file[1], *file[2]))
        fields.fill(result, default, given)
    elif m.mentions(facts.words("parse-arguments")):
        result = _of_the_launch(m, call, None)
    return result


def _of_the_launch(m: Machine, call: LibraryCall, own: Words | None) -> Obj:
    """Each way to parse it gives the same objects, so it does not matter which way a branch takes."""
    parser = call.receiver
    if isinstance(earlier := parser.attrs.get(PARSED), Obj) and not own:
        return earlier
    fields, result = _Fields(m, call), data()
    given = [fields.from_words(own or each.arguments, each) for each in sections.launches(m)]
    fields.fill(result, fields.from_words(own or (), None), given)
    parser.attrs.update({} if own else {PARSED: result})
    return result


@dataclass
class _Fields:
    m: Machine
    call: LibraryCall

    def __post_init__(self) -> None:
        parser = self.call.receiver
        given = parser.attrs.get(CLASSES) if parsers.IS_PARSER in parser.attrs else None
        self.classes = given.items.values if isinstance(given, Seq) else (given,) if given else ()
        self.declared, self.defaults = parsers.declared_in(parser), dict[str, Any]()
        self.names: list[list[str]] = []  # for each class
        for cls in self.classes:
            fields = dict(_fields_of(cls)) if isinstance(cls, Class) else {}
            self.names.append(
                [name for name in fields if isinstance(cls, Class) and not _rewrites(cls, name)]
            )
            for name, (statement, value) in fields.items():
                self._declare(name, statement, value)
        self.defaults |= parsers.defaults_of(parser)
        if parsers.IN_DOUBT in parser.attrs:
            self.defaults = {name: plain.likely(each) for name, each in self.defaults.items()}

    def _declare(self, name: str, statement: tree.Assign | tree.Declare, value: Value | None) -> None:
        names = (
            each
            for each in tree.descend(statement.annotation)
            if isinstance(each, (tree.Name, tree.Attribute))
        )
        words = {each.id if isinstance(each, tree.Name) else each.name for each in names}
        kinds = words - WRAPPERS - LISTS
        kind = kinds.pop() if len(kinds) == 1 else ""
        default = sections.content_of(value or (Const(False) if words == {"bool"} else None))
        flags = tuple(dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"]))
        count = "+" if words & LISTS else "?" if kind == "bool" else None
        convert = parsers.builtin_converter(Ref(f"builtins.{kind}"))
        if kind == "Literal" and isinstance(getattr(default, "value", None), str):
            convert = str
        elif kind == "bool":
            convert = _truth
        self.declared.append(Declared(Option(name, flags, count), parsers.reading(count, convert, True)))
        if kind == "bool" and default == Const(True):
            negations = (f"--no_{name}", f"--no-{name.replace('_', '-')}")
            self.declared.append(Declared(Option(name, negations, 0), lambda *_: False))
        has_aliases = tree.mentions(frozenset({"aliases"}), [statement])
        self.defaults[name] = plain.likely(default) if has_aliases else default

    def from_file(self, content: Any) -> Any:
        if isinstance(content, Likely):
            return plain.likely(self.from_file(content.value))
        if not isinstance(content, dict):
            return {OPEN: OPEN}
        own = {key: each for key, each in content.items() if key in self.defaults or isinstance(each, bool)}
        return {key: plain.likely(each) for key, each in content.items()} | self.defaults | own | {OPEN: OPEN}

    def from_words(self, words: Words, launch: Launch | None) -> Any:
        defaults = self.defaults
        if launch and len(words) == 1 and words[0].endswith(CONFIG_SUFFIXES):
            return self.from_file(sections.read(self.m, words[0], launch))
        if "reads-config" in self.call.fact.traits and "--config" in words[:-1]:
            defaults = self.from_file(sections.read(self.m, words[words.index("--config") + 1], launch))
        content, dealt = parsers.parsed(self.declared, defaults, words)
        return content | {
            name: _undeclared(each) for name, each in dealt.strangers.items() if name not in self.defaults
        }

    def fill(self, result: Obj, default: Any, given: list[Any]) -> None:
        """A class of a library's has the options that no other class declares."""
        for number, (cls, names) in enumerate(zip(self.classes, self.names, strict=True)):
            is_foreign = not isinstance(cls, Class) or cls.is_foreign

            def share(content: Any, names: list[str] = names, is_foreign: bool = is_foreign) -> Any:
                if isinstance(content, Likely):
                    return Likely(share(content.value))
                keys = (key for key in content if key in names or (is_foreign and key not in self.defaults))
                return {key: content[key] for key in keys} | {OPEN: OPEN}

            holder = result.part(f"[{number}]")
            sections.made(self.m, sections.COMMAND_LINE, share(default), [*map(share, given)], holder)
            _note_checkpointing(self.m, holder, cls)


def _fields_of(cls: Class) -> Iterator[tuple[str, tuple[tree.Assign | tree.Declare, Value | None]]]:
    for each in reversed([cls, *cls.ancestors]):
        for statement in each.node.body:
            match statement:
                case tree.Assign([tree.Name(name)]) | tree.Declare([tree.Name(name)]) if statement.annotation:
                    yield name, (statement, each.cells.get(name))


def _rewrites(cls: Class, name: str) -> bool:
    """As `__post_init__` may."""
    methods = (f for each in (cls, *cls.ancestors) for f in each.cells.values() if isinstance(f, Func))
    return any(each.node.has(frozenset({name + outline.SET, "setattr"})) for each in methods)


def _truth(word: str) -> Any:
    return TRUTHS.get(word.lower(), OPEN)


def _undeclared(words: Words) -> Any:
    """The type of a library's field is not known, and the class may change all but a switch."""
    if len(words) > 1 or UNKNOWN in "".join(words):
        return OPEN
    return {"true": True, "false": False}.get(words[0].lower(), Likely(words[0])) if words else True


def _note_checkpointing(m: Machine, holder: Obj, cls: Value) -> None:
    """As the constructor of training arguments does."""
    fact = facts.for_call(cls.type if isinstance(cls, Class) else getattr(cls, "name", ""))
    if not (fact and fact.meaning == "training-arguments"):
        return
    if any(holder.attrs.get(each) == Const(True) for each in fact.places("checkpointing")):
        names = tuple(map(str, fact.places("checkpointing-settings")))
        is_free = any(ANY_WORDS in each.arguments for each in m.commands)
        is_tuned = is_free or any(each in holder.parts for each in names) or m.code.assigned(m.script, names)
        holder.attrs[zero_stage.CHECKPOINTING] = data() if is_tuned else NONE
