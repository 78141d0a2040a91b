"""Under each framework, tracing changes nothing, raises no false alarm, and finds a planted fault."""

import math
import os
import pickle
import subprocess
from functools import partial
from unittest.mock import patch

import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from lint.programs import marks, read_cases
from support import DEVICES, ON_CPU_RANKS, ON_RANKS, ROOT, TORCHRUN, needs_fsdp2

import gradlint
from gradlint.confirm import judge
from gradlint.confirm.ranks import merged_traces
from gradlint.core.survey import Survey

from . import planted, recipes_for_cuda
from .recipes import RECIPES, compiled
from .runs import PLANTED_LINE, STEPS, one_thread, outcome, planted_faults, statuses


def rows(anywhere, only_for_cuda):
    on_cpu = [pytest.param(recipe, "cpu", id=f"{name}-cpu") for name, recipe in anywhere.items()]
    on_gpu = [
        pytest.param(recipe, "cuda", id=f"{name}-cuda", marks=pytest.mark.cuda)
        for name, recipe in (anywhere | only_for_cuda).items()
    ]
    return pytest.mark.parametrize(("recipe", "device"), on_cpu + on_gpu)


in_one_process = rows(RECIPES, recipes_for_cuda.EAGER)
on_ranks = pytest.mark.parametrize(
    "name", ["ddp", "fsdp1", pytest.param("fsdp2", marks=needs_fsdp2()), "zero1", "zero2", "zero3"]
)
sharded = pytest.mark.parametrize(
    "name",
    [
        *("zero1", "zero2", "zero3", "zero2-bfloat16", "fsdp1", "fsdp1-original-parameters"),
        pytest.param("fsdp2", marks=needs_fsdp2()),
    ],
)
CASES = dict(read_cases(ROOT / "tests/trace/on_ranks"))
in_the_launch = pytest.mark.xdist_group("traced-ranks")


@pytest.fixture
def run(device, tmp_path):
    """accelerate keeps its settings in singletons and in the environment, so each run clears them."""

    def run(recipe, kind):
        try:
            with patch.dict(os.environ), one_thread():
                return outcome(recipe, device, tmp_path / kind, kind)
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
            GradientState._reset_state()

    return run


@pytest.fixture(scope="module", params=DEVICES)
def launched(request, tmp_path_factory):
    """The outcomes of a recipe of ranks.py, one for each rank. NCCL allows one rank on each GPU."""
    folder, device = tmp_path_factory.mktemp("ranks"), request.param
    ranks = 2 if device == "cpu" else min(2, torch.cuda.device_count())
    done = subprocess.run(
        [*TORCHRUN, f"--nproc-per-node={ranks}", "-m", "tests.trace.ranks", folder, device],
        cwd=ROOT,
        env={**os.environ, **(ON_CPU_RANKS if device == "cpu" else ON_RANKS), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=600,
    )

    def outcomes(name, kind):
        for rank in range(ranks):
            file = folder / f"{name}-{kind}-{rank}"
            result = pickle.loads(file.read_bytes()) if file.exists() else done.stderr
            if isinstance(result, str):
                pytest.fail(f"rank {rank}: {result}", pytrace=False)
            yield result

    return outcomes


def check_unchanged(untraced, traced):
    state = traced.state
    assert [part for part in state if state[part] != untraced.state[part]] == []
    assert all(state.values()) and all(map(math.isfinite, state["losses"]))
    assert state["weights"].keys() == traced.first_weights.keys()
    assert state["weights"] != traced.first_weights
    assert f"Traced {len(state['losses'])} backward passes and {STEPS} optimizer steps" in traced.summary


def check_healthy(traced):
    assert not any(each.fails or each.code == "GL005" for each in traced.findings), traced.summary
    assert traced.is_healthy, traced.summary


def check_found(faulty):
    assert len(faulty.state["losses"]) >= STEPS
    faults = [(each.code, each.span.line.strip()) for each in faulty.findings if each.fails]
    assert faults == [("GL101", PLANTED_LINE)], faulty.summary
    assert not faulty.is_healthy


@in_one_process
def test_a_correct_run_is_unchanged_and_healthy(recipe, run):
    untraced, traced = run(recipe, "untraced"), run(recipe, "traced")
    check_unchanged(untraced, traced)
    check_healthy(traced)


@pytest.mark.slow
@in_one_process
def test_a_detached_penalty_is_found(recipe, run):
    check_found(run(recipe, "planted"))


@rows({"aot_eager": partial(compiled, backend="aot_eager")}, recipes_for_cuda.COMPILED)
def test_a_compiled_run_is_unchanged_and_not_called_healthy(recipe, run):
    untraced, traced = run(recipe, "untraced"), run(recipe, "traced")
    check_unchanged(untraced, traced)
    assert [each.code for each in traced.findings if each.fails or each.code == "GL005"] == ["GL005"]
    assert not traced.is_healthy


@in_the_launch
@on_ranks
def test_a_correct_run_is_unchanged_and_healthy_on_each_rank(name, launched):
    for untraced, traced in zip(launched(name, "untraced"), launched(name, "traced"), strict=True):
        check_unchanged(untraced, traced)
        check_healthy(traced)


@in_the_launch
@on_ranks
def test_a_detached_penalty_is_found_on_each_rank(name, launched):
    for faulty in launched(name, "planted"):
        check_found(faulty)


@in_the_launch
@sharded
@pytest.mark.parametrize("kind", ["planted", "traced"])
def test_each_sharded_parameter_is_judged_as_in_a_plain_loop(name, kind, launched):
    with gradlint.watch() as plain:
        model = planted.Net(kind == "planted")
        planted.train(model, planted.make_optimizer(model, kind == "planted"))
    for findings, parameters, _ in launched(f"sharded-{name}", kind):
        assert sorted((each.code, each.span.row) for each in findings) == planted_faults() * (
            kind == "planted"
        )
        assert statuses(parameters) == statuses(plain.parameters)


@in_the_launch
@pytest.mark.parametrize(("number", "files"), list(enumerate(CASES.values())), ids=list(CASES))
def test_a_case_gets_the_faults_that_it_marks(number, files, launched):
    traces = list(launched(f"case-{number}", "traced"))
    if len(traces) < 2:
        pytest.skip("it takes two ranks")
    findings = judge(Survey(), merged_traces(traces))
    found = [
        ("train.py", each.span.row, f"{each.code} {each.severity.value}") for each in findings if each.fails
    ]
    assert found == marks(files)
    assert not any(trace.gaps for trace in traces)


@in_the_launch
@sharded
def test_the_tracer_starts_no_collective(name, launched):
    untraced, traced = (
        [each[2] for each in launched(f"sharded-{name}", kind)] for kind in ("untraced", "traced")
    )
    assert traced == untraced
