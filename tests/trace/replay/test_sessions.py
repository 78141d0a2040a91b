"""By difference: a session's files, variables and next five steps are the same with and without a replay."""

import os
import random

import pytest
import torch

from .pieces import PIECES, SETUP, training_cell
from .replaying import codes, files, replay

SEED = int(os.environ.get("GRADLINT_SEED", 0))
GENERATED = 30


def session(pieces, folder, is_replayed):
    """What it ends with, and what the replay saw."""
    folder.mkdir()
    os.chdir(folder)
    namespace, cell, outcome = {"__name__": "__main__"}, training_cell(pieces), None

    def look():
        states = [repr(eval(piece.state, namespace)) for piece in pieces]
        return states, list(namespace["seen"]), sorted(namespace), files(folder)

    with torch.compiler.set_stance("force_eager"):  # torchao would spend a minute compiling its step
        exec("\n".join([SETUP, *(piece.setup for piece in pieces), cell]), namespace)
        if is_replayed:
            outcome = replay(cell, namespace)
        at_once = look()
        exec(cell, namespace)
        later = look()
    exec("\n".join(piece.end for piece in pieces), namespace)
    return (at_once, later, files(folder)), outcome


def check(names, tmp_path):
    pieces = [PIECES[name] for name in names]
    expected, _ = session(pieces, tmp_path / "plain", is_replayed=False)
    found, outcome = session(pieces, tmp_path / "replayed", is_replayed=True)
    assert found == expected, names
    assert outcome.not_undone == []
    if not (outcome.is_held_back and any(piece.stops for piece in pieces)):
        assert outcome.ending == "was stopped after 3 optimizer steps", names
        assert "GL101" in codes(outcome)


@pytest.mark.parametrize("name", PIECES)
def test_each_piece(name, tmp_path):
    check([name], tmp_path)


@pytest.mark.parametrize("number", range(GENERATED))
def test_generated_sessions(number, tmp_path):
    choices = random.Random(f"{SEED} {number}")
    names = choices.sample([name for name, piece in PIECES.items() if not piece.stops], 6)
    check(
        names + choices.sample([name for name, piece in PIECES.items() if piece.stops], number % 2), tmp_path
    )
