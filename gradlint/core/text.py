"""Counts and lists in sentences."""

from collections.abc import Iterable, Sequence

MOST_NAMES = 3


def counted(number: int, noun: str) -> str:
    plural = "es" if noun.endswith(("s", "ch")) else "s"
    return f"{number} {noun}{'' if number == 1 else plural}"


def listed(names: Sequence[str]) -> str:
    rest = f" and {len(names) - MOST_NAMES} more" if len(names) > MOST_NAMES else ""
    return ", ".join(f"`{name}`" for name in names[:MOST_NAMES]) + rest


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """Such as "; did you mean `select`?", or nothing if none is near."""
    from difflib import SequenceMatcher

    def nearness(word: str) -> tuple[float, list[bool]]:
        """Between equals, the one that differs latest."""
        one, other = wrong.lower()[:100], word.lower()
        return SequenceMatcher(None, one, other).ratio(), list(map(str.__eq__, one, other))

    nearest = max(known, key=nearness, default="")
    return f"; did you mean `{nearest}`?" if nearness(nearest)[0] >= 0.6 else ""
