"""The linter against CPython: generated programs are really run, and the run says which are healthy."""

import os
from random import Random

import pytest
from lint.generated import FAULTS, PLAIN, Program
from support import lint, write

torch = pytest.importorskip("torch")

SEED = os.environ.get("GRADLINT_SEED", "0")
WITHOUT_A_FAULT, WITH_EACH_FAULT = 200, 8


def trained_weights(text):
    """None if autograd refuses the program."""
    variables = {"__name__": "__main__", "print": str}
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch.manual_seed(0)
        try:
            exec(text, variables)
        except RuntimeError:
            return None
    return torch.nn.utils.parameters_to_vector(variables["model"].parameters()).tolist()


def is_healthy(program):
    return trained_weights(program.text) == trained_weights(PLAIN)


def alarms(program, folder):
    write(folder, {"train.py": program.text})
    findings = lint(folder)
    assert not [each.message for each in findings if each.code.startswith("GL0")], folder
    return [f"{each.span.filename}:{each.span.row}: {each.code}" for each in findings if each.fails]


@pytest.mark.slow
def test_a_program_whose_gradients_arrive_gets_no_alarm(tmp_path):
    programs = [Program(Random(f"{SEED} {number}")) for number in range(WITHOUT_A_FAULT)]
    healthy = list(filter(is_healthy, programs))
    assert len(healthy) > 0.95 * len(programs)
    assert not [alarm for n, each in enumerate(healthy) for alarm in alarms(each, tmp_path / str(n))]


@pytest.mark.slow
def test_most_programs_whose_gradients_go_wrong_get_one(tmp_path):
    found = {fault: [] for fault in FAULTS}
    for fault, verdicts in found.items():
        for number in range(WITH_EACH_FAULT):
            program = Program(Random(f"{SEED} {fault} {number}"), fault)
            if not is_healthy(program):
                verdicts.append(bool(alarms(program, tmp_path / f"{fault} {number}")))
    assert all(map(any, found.values())), found
    assert sum(map(sum, found.values())) > 0.55 * len(FAULTS) * WITH_EACH_FAULT, found
