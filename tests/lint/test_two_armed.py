"""Loops with an arm for a GradScaler are really run, with it and without, to say which are healthy."""

from pathlib import Path
from random import Random
from types import SimpleNamespace

import pytest
from lint.two_armed import FAULTS, Loop
from support import lint, write

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore")


def trained_weights(loop, amp):
    """None if torch refuses the program."""
    args = SimpleNamespace(amp=amp, precision="fp16" if amp else "no", clips=True, every=2)
    variables = {"load": lambda: (args, torch.randn(8, 4, 2))}
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        try:
            exec(loop.text, variables)
        except (AssertionError, AttributeError, RuntimeError):
            return None
    return variables["model"].weight.tolist()


@pytest.fixture(scope="module")
def healthy():
    return [Loop(Random(number)) for number in range(200)]


def is_like(loop, others):
    twin = next(each for each in others if each.accumulates == loop.accumulates)
    return (
        trained_weights(loop, amp=True)
        == trained_weights(loop, amp=False)
        == trained_weights(twin, amp=False)
    )


def flagged(loops, folder):
    write(folder, {f"loop_{number}.py": each.text for number, each in enumerate(loops)})
    return {Path(each.span.filename) for each in lint(folder) if each.fails}


def test_a_healthy_loop_gets_no_alarm(healthy, tmp_path):
    assert trained_weights(healthy[0], amp=True) and all(is_like(each, healthy) for each in healthy)
    assert not flagged(healthy, tmp_path)


@pytest.mark.parametrize("fault", FAULTS, ids=str)
def test_a_fault_in_one_arm_or_both_is_found(fault, healthy, tmp_path):
    loops = (Loop(Random(f"{fault} {number}"), fault) for number in range(20))
    faulty = [each for each in loops if not is_like(each, healthy)]
    assert faulty and len(flagged(faulty, tmp_path)) >= 0.8 * len(faulty)
