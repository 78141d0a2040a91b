"""Each broken program has its symptom with the real libraries, and the fixed one has not."""

import pytest
import torch
from fixes.fixing import each_case


def check(case):
    """test_proposals.py shows that `case.fixed` is what gradlint writes."""

    def run(program):
        torch.manual_seed(0)
        exec(compile(program + case.checks, "train.py", "exec"), {"__name__": "__main__"})

    assert case.symptom
    with pytest.raises(Exception, match=case.symptom):
        run(case.broken)
    run(case.fixed)


@each_case(lambda case: case.safety != "none" and not case.code.startswith("GL8"))
@pytest.mark.filterwarnings("ignore")
def test_in_one_process(case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    check(case)


@each_case(lambda case: case.safety != "none" and case.code.startswith("GL8"))
@pytest.mark.usefixtures("rank", "second_rank")
@pytest.mark.xdist_group("rule-examples")
def test_on_two_ranks(case):
    check(case)
