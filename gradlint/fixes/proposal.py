"""What a fixer gives back."""

from collections.abc import Sequence
from typing import NamedTuple

from gradlint.core.finding import Edit


class Proposal(NamedTuple):
    name: str  # a key of the rule's `fixes`
    edits: Sequence[Edit]
    is_safe: bool = False
