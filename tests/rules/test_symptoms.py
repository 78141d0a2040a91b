"""Runs examples with no tracer: the flagged one has the rule's symptom, and the accepted one has not."""

import runpy
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradlint.core.catalog import rule


class Run:
    """One run of a program, whose globals are its attributes."""

    def __init__(self, text):
        self.text, self.globals, self.error = text, {}, None
        self.first = {}  # each parameter, as the first forward pass found it
        self.applied = []  # the norm of the gradients at each step
        self.inherits = False  # whether a forward pass has found the gradient of an earlier batch
        self.modes_in_training = set()  # of the modules that ran with gradients on
        with ExitStack() as stack:
            path = Path(stack.enter_context(TemporaryDirectory()), "example.py")
            path.write_text(text)
            stack.enter_context(register_module_forward_pre_hook(self._note_forward))
            stack.enter_context(register_optimizer_step_pre_hook(self._note_step))
            try:
                self.globals = runpy.run_path(str(path))
            except (AttributeError, RuntimeError) as error:
                self.error = error

    def __getattr__(self, name):
        return self.globals[name]

    def _note_forward(self, module, inputs):
        self.modes_in_training.update([module.training] * torch.is_grad_enabled())
        for each in module.parameters():
            self.first.setdefault(each, each.detach().clone())
            self.inherits |= each.grad is not None

    def _note_step(self, optimizer, *_):
        held = (each for group in optimizer.param_groups for each in group["params"])
        self.applied.append(torch.nn.utils.get_total_norm([p.grad for p in held if p.grad is not None]))

    def is_stuck(self, module):
        return all(each.equal(self.first[each]) for each in module.parameters())


class Raises(str):
    """A symptom that is an error with these words."""


def is_random(model):
    inputs = torch.ones(4)
    return not model(inputs).equal(model(inputs))


def has_its_graph(term):
    """A backward pass through it would have freed that."""
    try:
        return term.grad_fn.next_functions[0][0]._saved_self is not None
    except RuntimeError:
        return False


def has_no_floor_at_zero(run):
    """Scores that are sure of the right class should give a loss of zero."""
    run.model[0].bias.data = torch.tensor([50.0, 0, 0])
    for name in ("cross_entropy", "nll_loss"):
        if name in run.text:
            return abs(getattr(torch.nn.functional, name)(run.model(run.batch), torch.zeros(8).long())) > 0.1


def ranks_differ(value):
    both = [None, None]
    dist.all_gather_object(both, value)
    return both[0] != both[1]


def is_not_zeroed(run):
    with run.deepspeed.zero.GatheredParameters(run.embedding.weight):
        return run.embedding.weight.any()


NO_GRAPH = Raises("element 0 of tensors does not require grad")
FREED = Raises("Trying to backward through the graph a second time")
OVERWRITTEN = Raises("modified by an inplace operation")
NONE = Raises("'NoneType' object has no attribute")

IN_ONE_PROCESS = {
    "GL102": lambda run: run.is_stuck(run.model),
    "GL103": lambda run: run.is_stuck(run.encoder),
    "GL104": NO_GRAPH,
    "GL106": lambda run: run.is_stuck(run.model),
    "GL107": Raises("returned an incorrect number of gradients"),
    "GL108": lambda run: run.model.bias.grad > 0,
    "GL109": lambda run: not run.penalty.requires_grad,
    "GL112": lambda run: has_its_graph(run.spread),
    "GL203": NO_GRAPH,
    "GL204": NO_GRAPH,
    "GL205": Raises("Inference tensors cannot be saved for backward"),
    "GL206": Raises("a leaf Variable that requires grad is being used in an in-place operation"),
    "GL207": lambda run: run.prediction.requires_grad,
    "GL302": lambda run: run.head.weight.grad.any() and run.is_stuck(run.head),
    "GL303": lambda run: run.is_stuck(run.model[1]),
    "GL304": lambda run: run.is_stuck(run.model.blocks[0]),
    "GL305": lambda run: is_random(run.model),
    "GL306": lambda run: run.is_stuck(run.model.second),
    "GL307": lambda run: not run.is_stuck(run.model[0]),
    "GL403": NONE,
    "GL404": lambda run: run.norm == 0,
    "GL501": lambda run: run.inherits,
    "GL502": lambda run: run.is_stuck(run.model),
    "GL503": lambda run: not run.inherits,
    "GL504": lambda run: run.is_stuck(run.model),
    "GL505": lambda run: max(run.applied) > 0.011,
    "GL506": lambda run: max(run.applied) < 1e-4,
    "GL507": lambda run: max(run.applied) > 0.011,
    "GL508": lambda run: run.is_stuck(run.model.layer),
    "GL510": lambda run: run.model(run.batch).square().mean() > 1e-4,
    "GL513": lambda run: min(run.applied) > 1e4,
    "GL601": FREED,
    "GL602": FREED,
    "GL603": OVERWRITTEN,
    "GL604": OVERWRITTEN,
    "GL605": lambda run: getattr(run.total, "grad_fn", None),
    "GL702": NO_GRAPH,
    "GL703": lambda run: run.is_stuck(run.model.base_model.model[0].lora_B.task),
    "GL704": NO_GRAPH,
    "GL705": lambda run: run.is_stuck(run.base.classifier),
    "GL706": lambda run: run.is_stuck(run.block),
    "GL707": lambda run: not hasattr(run.base.model.layers[0].self_attn.qkv_proj, "lora_A"),
    "GL901": lambda run: False in run.modes_in_training,
    "GL902": lambda run: run.model.training,
    "GL903": lambda run: run.backbone[1].running_mean.any(),
    "GL904": has_no_floor_at_zero,
    "GL905": lambda run: (
        not run.model(run.batch).exp().sum(1).allclose(torch.ones(8)) or run.is_stuck(run.model)
    ),
    "GL906": lambda run: run.terms.shape == (8, 8),
    "GL908": lambda run: run.optimizer.param_groups[0]["lr"] != pytest.approx(1e-3),
    "GL910": lambda run: run.labels[:, 1:-1].equal(run.inputs[:, 2:]),
}
ON_TWO_RANKS = {
    "GL105": NO_GRAPH,
    "GL405": NONE,
    "GL802": is_not_zeroed,
    "GL803": lambda run: ranks_differ(dist.all_reduce.call_count),
    "GL804": lambda run: ranks_differ(run.model.module.weight.tolist()),
    "GL805": lambda run: run.is_stuck(run.model),
    "GL806": Raises("Expected to have finished reduction in the prior iteration"),
    "GL808": lambda run: ranks_differ(run.norm.item()) and run.model.clip_grad_norm_(torch.inf) > 0.011,
}
ON_ONE_RANK = {"GL807": lambda run: run.is_stuck(run.model)}
both_kinds = pytest.mark.parametrize("kind", ["flagged", "accepted"])


def check(code, kind, symptom):
    for text in getattr(rule(code), kind):
        run = Run(text)
        if kind == "flagged" and isinstance(symptom, Raises):
            assert symptom in str(run.error), run.error
        elif run.error:
            raise run.error
        elif not isinstance(symptom, Raises):
            assert bool(symptom(run)) == (kind == "flagged")


@both_kinds
@pytest.mark.parametrize("code", IN_ONE_PROCESS)
@pytest.mark.filterwarnings("ignore")
def test_in_one_process(code, kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    check(code, kind, IN_ONE_PROCESS[code])


@both_kinds
@pytest.mark.parametrize("code", ON_ONE_RANK)
@pytest.mark.usefixtures("rank")
@pytest.mark.xdist_group("rule-examples")
def test_on_one_rank(code, kind):
    check(code, kind, ON_ONE_RANK[code])


@both_kinds
@pytest.mark.parametrize("code", ON_TWO_RANKS)
@pytest.mark.usefixtures("rank", "second_rank")
@pytest.mark.xdist_group("rule-examples")
def test_on_two_ranks(code, kind):
    torch.manual_seed(dist.get_rank())
    with ExitStack() as stack:
        stack.enter_context(patch.object(dist, "init_process_group"))  # the group is there already
        if code == "GL803":  # count the calls, since one would hang
            stack.enter_context(patch.object(dist, "all_reduce"))
        check(code, kind, ON_TWO_RANKS[code])
