"""Which words of a command line go to which option, as argparse deals them out."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from gradlint.sources.shell import ANY_WORDS, UNKNOWN

NUMBER = re.compile(r"-\d+|-\d*\.\d+")
Words = tuple[str, ...]


@dataclass(frozen=True)
class Option:
    name: str  # of the attribute that it sets
    flags: Words  # none for a positional
    count: int | str | None = None  # argparse's `nargs`


@dataclass
class Dealt:
    words: dict[str, tuple[str, Words] | None] = field(default_factory=dict)  # by name; None where unsettled
    strangers: dict[str, Words] = field(default_factory=dict)  # by a flag that is no option's, as a name
    may_have_more: bool = False  # a word that is not known may hold any flags


def deal(arguments: Words, options: Collection[Option]) -> Dealt:
    """Each option that is given gets the flag that was used last, and the words after that."""
    by_flag = {flag: option for option in options for flag in option.flags}
    positionals = [option for option in options if not option.flags]
    dealt, loose = Dealt(may_have_more=ANY_WORDS in arguments), list[str]()
    for flag, words, is_attached in runs([each for each in arguments if each != ANY_WORDS]):
        taken = 0
        if option := by_flag.get(flag):
            taken, is_whole = _share(option, words)
            is_phrase = len(words) > taken > 0 and not positionals and words[taken] != UNKNOWN
            is_known = is_whole and not (is_phrase or UNKNOWN in "".join(words[:taken]))
            dealt.words[option.name] = (flag, words[:taken]) if is_known else None
            dealt.may_have_more |= isinstance(option.count, str) and UNKNOWN in words[1:taken]
        elif flag:
            taken = 1
            dealt.may_have_more |= UNKNOWN in flag
            dealt.strangers[flag.lstrip("-").replace("-", "_")] = words
            dealt.words |= {by_flag[each].name: None for each in by_flag if _may_mean(flag, each)}
        loose += words[max(taken, is_attached) :]
    dealt.may_have_more |= any(each == UNKNOWN or each[:1] == "@" for each in loose[len(positionals) :])
    is_plain = len(loose) == len(positionals) and not (dealt.strangers or UNKNOWN in "".join(loose))
    for number, option in enumerate(positionals if loose else ()):
        dealt.words[option.name] = ("", (loose[number],)) if is_plain else None
    return dealt


def runs(arguments: Sequence[str]) -> list[tuple[str, Words, bool]]:
    """Each flag with the words up to the next, and whether the first came after an `=`."""
    runs: list[tuple[str, list[str], bool]] = [("", [], False)]
    for word in arguments:
        if word[:1] == "-" and len(word) > 1 and not NUMBER.fullmatch(word):
            flag, equals, value = word.partition("=")
            runs.append((flag, [value] if equals else [], bool(equals)))
        else:
            runs[-1][1].append(word)
    return [(flag, tuple(words), is_attached) for flag, words, is_attached in runs]


def _share(option: Option, words: Words) -> tuple[int, bool]:
    """How many of the words it takes, and whether that is enough."""
    if isinstance(option.count, str):
        return min(len(words), 1) if option.count == "?" else len(words), bool(words) or option.count != "+"
    wanted = 1 if option.count is None else option.count
    return wanted, len(words) >= wanted


def _may_mean(written: str, flag: str) -> bool:
    """An abbreviation, or short flags that are run together. It may also be a flag that was not seen."""
    return flag.startswith(written) or (written[1] != "-" and len(flag) == 2 and flag[1] in written)
