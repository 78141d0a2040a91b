"""Torch's private API is used in one module, and is there. `make test-releases` tries other releases."""

import ast
import copy
import importlib
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.utils.data import DataLoader

from gradlint.trace.hooks import internals
from gradlint.trace.lines import frames

FOLDER = Path(internals.__file__).parent.parent
OTHERS = {"_replace", "_by_id", "_getframe", "_bootstrap"}  # Python's, and the ledger's own


def test_no_other_module_uses_it():
    for path in set(FOLDER.rglob("*.py")) - {Path(internals.__file__)}:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Attribute) and re.fullmatch(r"_[A-Za-z]\w*", node.attr):
                assert node.attr in OTHERS or ast.unparse(node.value) in ("self", "sys"), (path, node.attr)
            if isinstance(node, ast.Import | ast.ImportFrom):
                assert not re.search(r"torch\b.*[. ]_", ast.unparse(node)), path


def test_what_is_patched_is_there():
    """The names that are only looked up have been, by the import."""
    pairs = [internals.RUNS_BACKWARD, internals.CLIPS_BY_NORM, internals.STARTS_DDP_FORWARD]
    pairs += [internals.REPLICATES, internals.SHOWS_WARNING]
    pairs += [internals.FINDS_MODULE_HOOKS] * (torch.__version__ >= "2.7")
    dynamo, graphs, fsdp1, fsdp2 = map(
        importlib.import_module, (internals.DYNAMO, internals.DYNAMO_GRAPHS, internals.FSDP1, internals.FSDP2)
    )
    pairs += [(dynamo, internals.SWITCHES_DYNAMO), (graphs.OutputGraph, internals.COMPILES_GRAPH)]
    pairs += [(fsdp1.FlatParamHandle, internals.VIEWS_FLAT), (fsdp2.FSDPParam, internals.GATHERS_SHARD)]
    pairs += [(torch, internals.ZEROES_ALL), (torch._C, internals.SETS_GRAD_MODE)]
    assert [name for owner, name in pairs if not callable(getattr(owner, name, None))] == []
    assert id(torch.compile(lambda: None, backend="eager").__code__) in internals.compiled_wrappers(dynamo)


@pytest.mark.parametrize(
    ("name", "work"),
    [
        (frames.MODULE_CALL, lambda layer: layer(torch.ones(1))),
        (frames.UNPICKLES, lambda layer: pickle.loads(pickle.dumps(layer))),
        (internals.CONVERTS, lambda layer: layer.double()),
    ],
)
def test_the_names_of_frames(name, work):
    names, layer = set(), nn.Linear(1, 1)
    sys.setprofile(lambda frame, *_: names.add(frame.f_code.co_name))
    try:
        work(layer)
    finally:
        sys.setprofile(None)
    assert name in names


def test_the_graph():
    x, first = torch.ones(2, requires_grad=True), internals.next_number()
    root = x.pow(0.5)
    node, inside = root.grad_fn, []
    assert (internals.number_of(node), internals.exponent_of(node)) == (first, 0.5)
    assert type(node.next_functions[0][0]) is internals.LEAF and internals.results_of(node)[0].shape == [2]
    assert list(internals.saved_tensors(node)) == ["self"] * (torch.__version__ >= "2.7")
    node.register_hook(lambda *_: inside.append(internals.is_in_autograd()))
    root.sum().backward()
    assert inside == [True] and not internals.is_in_autograd()


def test_a_checkpoint_is_not_computed_again_to_see_what_it_saved():
    x = torch.ones(2, requires_grad=True)
    node = torch.utils.checkpoint.checkpoint(torch.log, x, use_reentrant=False).grad_fn
    assert internals.saved_tensors(node) == {}


def test_tensors():
    x = torch.tensor([[1.0, -3.0]])
    view = x.t()
    assert internals.is_view(view) and internals.base_of(view) is x and internals.shares_memory(x, view)
    internals.set_version(x, 7)
    assert internals.version_of(view) == 7 and internals.use_count(view) == 1
    assert internals.flattened([view, x]).tolist() == [1, -3, 1, -3]
    assert internals.norms([x], torch.inf)[0] == 3 and internals.sparse_values(x.to_sparse()).numel() == 2
    assert all(hasattr(x, table) for table in internals.HOOK_TABLES)


def test_modules_optimizers_and_scalers():
    model, scaler = nn.Sequential(nn.Linear(1, 1)), torch.amp.GradScaler("cpu", 4.0)
    layer, optimizer = internals.children(model)["0"], torch.optim.SGD(model.parameters())
    assert list(internals.own_parameters(layer)) == ["weight", "bias"]
    assert {internals.CHILDREN, internals.BUFFERS} <= vars(layer).keys()
    assert not (internals.has_own_code(layer) or internals.has_step_hooks(optimizer))
    scaler.scale(model(torch.ones(1))).backward()
    scaler.step(optimizer)
    assert internals.loss_scale(scaler) == 4 and id(optimizer) in internals.scaler_states(scaler)
    for register in (nn.Module.register_forward_hook, nn.Module.register_forward_pre_hook):
        register(hooked := copy.deepcopy(layer), print)
        assert internals.has_own_code(hooked)
    optimizer.register_step_post_hook(print)
    assert internals.has_step_hooks(optimizer)


def test_data_loaders():
    loader = DataLoader(range(4), 2, num_workers=1)
    iterator = internals.iterate_here(loader)
    assert isinstance(iterator, internals.LoaderIterator)
    first = next(iterator)
    assert next(internals.batches_from_the_start(iterator, lambda parts: parts)).equal(first)


@pytest.mark.parametrize("use_orig_params", [False, True])
@pytest.mark.filterwarnings("ignore")
def test_a_flat_parameter(use_orig_params):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        layer = nn.Linear(3, 2)
        model = FullyShardedDataParallel(
            layer, device_id=torch.device("cpu"), use_orig_params=use_orig_params
        )
    finally:
        dist.destroy_process_group()
    assert internals.children(model)[internals.FSDP_WRAPPED] is layer
    flat = model._handle.flat_param
    assert internals.is_flat(flat) and all(map(internals.is_flattened, model.parameters()))
    members = [
        (each.module, each.name, each.size, each.original is not None)
        for each in internals.flat_members(flat)
    ]
    assert members == [(layer, "weight", 6, use_orig_params), (layer, "bias", 2, use_orig_params)]


def test_collectives_check_what_they_send(monkeypatch):
    checked, values = [], torch.ones(2)
    for name in internals.CHECK_WHAT_IS_SENT:
        monkeypatch.setattr(dist.distributed_c10d, name, lambda given, _: checked.append(given))
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        dist.all_reduce(values)
        dist.all_gather(parts := [torch.ones(2)], values)
    finally:
        dist.destroy_process_group()
    assert set(map(id, checked)) == {id(values), id(parts)}
