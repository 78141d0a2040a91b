"""Python's tests of strings, on the name of any member of a model."""

from __future__ import annotations

import re
from collections.abc import Callable, Hashable, Sequence
from functools import reduce
from operator import itemgetter, methodcaller
from typing import Any

from gradlint.analysis.domain import configured, names, paths
from gradlint.analysis.domain.names import NAME, NUMBER, Entry, Match, Name, Roster
from gradlint.analysis.domain.values import Cond, Const, Obj, Partial, Ref, Seq, Value, data
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.syntax import tree

TESTS: dict[str, Callable[[Any, str], object]] = {
    "contains": lambda name, text: text in name,
    "starts with": str.startswith,
    "ends with": str.endswith,
    "is": lambda name, text: name == text,
    "matches": lambda name, text: re.search(text, name),
}
ANCHORS = {"re.search": "{}", "re.match": "^(?:{})", "re.fullmatch": "^(?:{})$"}
AFFIXES = {"startswith": "starts with", "endswith": "ends with"}
STEPS = ("lower", "split", "rsplit", "partition", "rpartition", "replace", "removeprefix", "removesuffix")


def compare(operator: str, left: Value, right: Value, site: tree.Node) -> Cond | None:
    if operator == "in" and (name := names.name_in(right)):
        return _any_text(name, "contains", left, site)
    if operator == "in" and (name := names.name_in(left)):
        return _any_text(name, "is", right, site, is_list=True)
    if operator == "==" and (name := names.name_in(left) or names.name_in(right)):
        return _any_text(name, "is", right if names.name_in(left) else left, site)
    return None


def method(name: Name, called: str, args: Arguments) -> Value | None:
    if called in AFFIXES and len(args.values) == 1:
        return _any_text(name, AFFIXES[called], args.values[0], args.site, is_list=None)
    given = [each.value for each in args.positional if isinstance(each, Const)]
    if called in STEPS and len(given) == len(args.values):
        return _derived(name, methodcaller(called, *given))
    return None


def item(name: Name, key: Hashable) -> Value:
    return _derived(name, itemgetter(key)) if isinstance(key, int) else data()


def search(function: str, args: Arguments) -> Cond | None:
    """`re.search` and its kin."""
    match args.values:
        case [Const(str()) as pattern, subject] if name := names.name_in(subject):
            return _test(name, "matches", pattern, args.site, False, ANCHORS[function])
    return None


def compiled(pattern: Value) -> Obj:
    """What `re.compile` gives."""
    made = data()
    made.attrs.update({each.removeprefix("re."): Partial(Ref(each), (pattern,), ()) for each in ANCHORS})
    return made


def each_word(m: Machine, loop: tree.Loop, words: Value) -> list[Value] | None:
    """The items of `word in name for word in words`, however many the words are."""
    match loop:
        case tree.Loop(
            tree.Name() as target, _, [tree.Yield(tree.Compare() | tree.Not() | tree.Call() as test)]
        ):
            variables = (each.id for each in tree.descend(test) if isinstance(each, tree.Name))
            if any(names.name_in(m.frame.scope.look_up(each) or words) for each in variables):
                found = configured.known(words)
                if found and isinstance(found.value, Seq):
                    return [_with(m, target, word, found.is_sure, test) for word in found.value.items.values]
    return None


def _with(m: Machine, target: tree.Name, word: Value, is_sure: bool, test: tree.Node) -> Value:
    m.assign(target, word)
    result = m.evaluate(test)
    for match in names.matches_in(result.if_true if isinstance(result, Cond) else ()):
        match.is_default |= not is_sure
    return result


def always(m: Machine, node: tree.Logical) -> Cond | None:
    """For `"a" or "b" in name`, which every name passes."""
    operands = _alternatives(node)
    texts = [
        each.value for each in operands if isinstance(each, tree.Literal) and isinstance(each.value, str)
    ]
    for each in operands if texts else ():
        variable = each.right if isinstance(each, tree.Compare) else None
        if isinstance(variable, tree.Name) and (name := names.name_in(m.evaluate(variable))):
            match = Match(name.members, name.members.roster.everything, 0, "always", texts[0], node)
            return _about(paths.Contains(name, texts[0], match))
    return None


def _alternatives(node: tree.Node) -> list[tree.Node]:
    if isinstance(node, tree.Logical) and not node.is_and:
        return [*_alternatives(node.left), *_alternatives(node.right)]
    return [node]


def joined(tests: Sequence[Cond], is_and: bool) -> Cond:
    """As `all` or `any` of at least one test."""

    def both(left: Cond, right: Cond) -> Cond:
        claim = paths.Both(left, right)
        return Cond(left.if_true | right.if_true | {(claim, True)}, frozenset({(claim, False)}))

    def turned(test: Cond) -> Cond:
        return test if is_and else Cond(test.if_false, test.if_true)

    if len(tests) == 1:
        return tests[0]
    half = len(tests) // 2  # by halves, since each claim holds all those of its parts
    return turned(both(turned(joined(tests[:half], is_and)), turned(joined(tests[half:], is_and))))


def _derived(name: Name, step: Callable[[Any], object]) -> Value:
    text = data()
    text.attrs[NAME] = Name(name.members, (*name.steps, step))
    return text


def _any_text(
    name: Name, how: str, given: Value, site: tree.Node, is_list: bool | None = False
) -> Cond | None:
    if not (found := configured.known(given)) or is_list not in (None, isinstance(found.value, Seq)):
        return None
    texts = found.value.items.values if isinstance(found.value, Seq) else [found.value]
    words = [each for each in texts if isinstance(each, Const) and isinstance(each.value, str)]
    tests = [test for word in words if (test := _test(name, how, word, site, not found.is_sure))]
    return joined(tests, is_and=False) if tests and len(tests) == len(texts) else None


def _test(
    name: Name, how: str, word: Const, site: tree.Node, is_default: bool, anchors: str = "{}"
) -> Cond | None:
    roster, text = name.members.roster, str(word.value)
    operand = anchors.format(text)
    if all(entry.rest == frozenset() and not entry.name for entry in roster.entries):
        return None
    if (how, operand) not in name.matches:
        try:
            answers = [_answer(name, how, operand, entry) for entry in roster.entries]
        except (re.error, LookupError, TypeError, ValueError, AttributeError):  # the program would raise too
            return None
        answers.append(_for_optional_parts(roster, how, operand, answers))
        passing, failing = (
            sum(1 << n for n, each in enumerate(answers) if each is so) for so in (True, False)
        )
        match = Match(name.members, passing, failing, how, text, site, is_default, is_chosen=not word.site)
        name.matches[how, operand] = match
    return _about(paths.Contains(name, text, name.matches[how, operand]))


def _about(claim: Hashable) -> Cond:
    return Cond(frozenset({(claim, True)}), frozenset({(claim, False)}))


def _answer(name: Name, how: str, text: str, entry: Entry) -> bool | None:
    answers = {
        _answer_as(prefix + entry.name, name, how, text, entry) for prefix in name.members.roster.prefixes
    }
    return answers.pop() if len(answers) == 1 else None


def _answer_as(whole: str, name: Name, how: str, text: str, entry: Entry) -> bool | None:
    """None where it depends on the number of a block, or on what is out of sight."""
    if entry.rest is not None:
        if name.steps or (entry.is_numbered and NUMBER.search(text)):
            return None
        if how in ("contains", "starts with") and TESTS[how](whole, text):
            return True
        if how in ("starts with", "is") and not text.startswith(whole):
            return False
        return None if not entry.rest or names.may_spell(text, entry.rest, how == "matches") else False
    if entry.is_numbered and how == "matches" and re.search(r"\d|\\d", text):
        return None
    is_about_a_block = entry.is_numbered and NUMBER.search(text)
    if is_about_a_block:
        whole, text = NUMBER.sub("0", whole), NUMBER.sub("0", text)
    passes = bool(TESTS[how](reduce(lambda value, step: step(value), name.steps, whole), text))  # type: ignore[arg-type, return-value]
    return None if is_about_a_block and passes else passes


def _for_optional_parts(roster: Roster, how: str, text: str, answers: list[bool | None]) -> bool | None:
    """They share their beginnings and ends with the others, but have words of their own."""
    if len(set(answers)) != 1 or (
        answers[0] is False and names.may_spell(text, roster.optional, how == "matches")
    ):
        return None
    return answers[0]
