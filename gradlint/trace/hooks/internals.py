"""All that the tracer uses of torch's private API, and where the supported releases differ.

tests/trace/test_internals.py tries each name on the oldest and the newest of them.
"""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import Callable, Iterator
from functools import cache
from itertools import repeat
from operator import attrgetter, methodcaller
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.jit import _builtins
from torch.nn import Module, Parameter
from torch.nn.modules import batchnorm, dropout
from torch.nn.modules import module as _module
from torch.nn.parallel import DistributedDataParallel, _functions
from torch.nn.utils import clip_grad
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils.data import DataLoader, _DatasetKind, dataloader

_C: Any = torch._C

# Functions to patch, each as its owner and its name

RUNS_BACKWARD = torch.autograd, "_engine_run_backward"
CLIPS_BY_NORM = clip_grad, "_clip_grads_with_norm_"
STARTS_DDP_FORWARD = DistributedDataParallel, "_pre_forward"
REPLICATES = Module, "_replicate_for_data_parallel"
FINDS_MODULE_HOOKS = _module, "_has_any_global_hook"  # for a warning of `torch.compile`; not in torch 2.6
SHOWS_WARNING = warnings, "_showwarnmsg"  # Python's own, after its filters
script_operator, script_operators = _builtins._find_builtin, _builtins._get_builtin_table

# The tables of global hooks

BEFORE_STEPS, AFTER_STEPS = _global_optimizer_pre_hooks, _global_optimizer_post_hooks
BEFORE_MODULES, AFTER_MODULES = _module._global_forward_pre_hooks, _module._global_forward_hooks
EVEN_ON_ERROR = _module._global_forward_hooks_always_called
MODULE_BACKWARDS = _module._global_backward_hooks

# Names of torch's functions, as a frame or a mode shows them

CONVERTS = "_apply"  # `Module.to` and its kin; lines/frames.py, which may not import torch, has two more
SETS_GRAD_MODE, ZEROES_ALL = "_set_grad_enabled", "_foreach_zero_"

# Modes

push_mode, pop_mode = _C._push_on_torch_function_stack, _C._pop_torch_function_stack
count_modes: Callable[[], int] = _C._len_torch_function_stack
top_mode = torch.overrides._get_current_function_mode
all_modes = torch.overrides._get_current_function_mode_stack
LIFTS_MODE: CodeType = inspect.unwrap(torch.overrides._pop_mode_temporarily).__code__
unseen_by_modes = _C.DisableTorchFunction
set_grad_mode, is_forward_grad_enabled = _C._set_grad_enabled, _C._is_fwd_grad_enabled
is_jit_tracing: Callable[[], bool] = _C._is_tracing
has_transforms: Callable[[], bool] = _C._are_functorch_transforms_active
SWITCHES = (  # each as its getter and its setter
    (_C._get_float32_matmul_precision, torch.set_float32_matmul_precision),
    (_C._get_cudnn_benchmark, _C._set_cudnn_benchmark),
    (_C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
)


def default_device() -> torch.device | None:
    """None if none is set. In torch 2.6, `get_default_device` fails once one has been unset."""
    context = getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)
    return context.device if context else None


# Autograd's graph

LEAF = _C._functions.AccumulateGrad
CUSTOM = _C._FunctionBase  # the nodes of an `autograd.Function`
TRANSFERS = _functions.Scatter, _functions.Gather  # of `DataParallel`
SCATTER_NODE, GATHER_NODE = (each._backward_cls for each in TRANSFERS)
next_number: Callable[[], int] = _C._autograd._get_sequence_nr  # that a node made on this thread will get
number_of: Callable[[Any], int] = methodcaller("_sequence_nr")
function_of: Callable[[Any], Any] = attrgetter("_forward_cls")  # of a custom node
results_of: Callable[[Any], Any] = attrgetter("_input_metadata")  # of a node's operation


def exponent_of(node: Any) -> Any:
    return node._saved_exponent


def divisor_of(node: Any) -> Tensor | None:
    """As a float. None if it cannot be read without running a checkpoint's hook."""
    divisor = saved_tensors(node).get("other")
    return None if divisor is None else torch.as_tensor(divisor).float()


def is_summed(node: Any) -> bool:
    """Whether it is a loss function's, with `reduction="sum"`."""
    return getattr(node, "_saved_reduction", None) == 2


def axis_of(node: Any) -> int:
    """Of a softmax, counted from the front. Torch gives a negative one as an unsigned number."""
    axis: int = node._saved_dim
    return (axis - 2**64 if axis >= 2**63 else axis) % max(len(results_of(node)[0].shape), 1)


def saved_tensors(node: Any) -> dict[str, Tensor]:
    """By name, those that can be read without running a checkpoint's hook. Torch 2.6 cannot tell which."""
    names = [name.removeprefix("_raw_saved_") for name in dir(node) if name.startswith("_raw_saved_")]
    plain = [name for name in names if getattr(getattr(node, f"_raw_saved_{name}"), "unpack_hook", 0) is None]
    return {name: each for name in plain if (each := getattr(node, f"_saved_{name}")) is not None}


def is_in_autograd() -> bool:
    """Whether the engine is running a backward pass on this thread."""
    return bool(_C._current_graph_task_id() != -1)


# Tensors

HOOK_TABLES = ("_backward_hooks", "_post_accumulate_grad_hooks")
base_of: Callable[[Tensor], Any] = attrgetter("_base")
is_view: Callable[[Tensor], bool] = methodcaller("_is_view")
version_of: Callable[[Tensor], int] = attrgetter("_version")
use_count: Callable[[Tensor], int] = methodcaller("_use_count")
sparse_values: Callable[[Tensor], Tensor] = methodcaller("_values")
shares_memory: Callable[[Tensor, Tensor], bool] = _C._is_alias_of
flattened = _C._nn.flatten_dense_tensors
unlinked_view, norms = torch.ops.aten._unsafe_view, torch._foreach_norm
schemas_of = _C._jit_get_schemas_for_operator


def set_version(tensor: Tensor, version: int) -> None:
    try:
        _C._autograd._unsafe_set_version_counter((tensor,), (version,))
    except TypeError:  # torch 2.6
        _C._autograd._unsafe_set_version_counter(tensor, version)


# Modules, optimizers and scalers

own_parameters: Callable[[Module], dict[str, Parameter | None]] = attrgetter("_parameters")
children: Callable[[Module], dict[str, Module | None]] = attrgetter("_modules")
BatchNorm, Dropout = batchnorm._BatchNorm, dropout._DropoutNd  # the bases of each kind
CHILDREN, BUFFERS = "_modules", "_buffers"  # as keys of a module's variables


def has_own_code(module: Module) -> bool:
    """Hooks, or a `forward` in place of its class's."""
    held = vars(module)
    return bool(held.get("_forward_hooks") or held.get("_forward_pre_hooks") or "forward" in held)


def replica_parameters(replica: Module) -> dict[str, Tensor]:
    return dict(vars(replica).get("_former_parameters", {}))


def script_attributes(module: torch.ScriptModule) -> list[tuple[str, Any]]:
    """The values that a TorchScript module holds, apart from its submodules."""
    attributes = _C._jit_debug_module_iterators(module)["named_attributes"]
    return [(name, value) for name, value in attributes if not isinstance(value, torch.ScriptModule)]


def has_communication_hooks(model: DistributedDataParallel) -> bool:
    return bool(model._comm_hooks)


def has_step_hooks(optimizer: Optimizer) -> bool:
    held = vars(optimizer)
    return bool(held.get("_optimizer_step_pre_hooks") or held.get("_optimizer_step_post_hooks"))


def loss_scale(scaler: object) -> Tensor | None:
    """None if it is disabled, or has scaled no loss yet."""
    return getattr(scaler, "_scale", None)


def scaler_states(scaler: object) -> dict[int, Any]:
    """By the id of each optimizer."""
    return getattr(scaler, "_per_optimizer_states", {})


# Shards and collectives

# Functions of `distributed_c10d` that each collective calls with its tensors, however it was imported.
CHECK_WHAT_IS_SENT = ("_check_single_tensor", "_check_tensor_list")
SHARD_MARKS = ("_fsdp_flattened", "_local_tensor", "_local_shard")
COLLECTIVES = (
    *("all_gather", "all_gather_into_tensor", "all_reduce", "all_reduce_coalesced"),
    *("reduce_scatter", "reduce_scatter_tensor"),
)


FSDP1, FSDP2 = "torch.distributed.fsdp._flat_param", "torch.distributed.fsdp._fully_shard._fsdp_param"
GATHERS_SHARD = "to_unsharded"  # a method of FSDP 2's `FSDPParam`
VIEWS_FLAT = "_use_unsharded_views"  # a method of FSDP 1's `FlatParamHandle`
FSDP_WRAPPED = "_fsdp_wrapped_module"  # the name that FSDP 1 gives to the module that it wraps
gathered_copy: Callable[[Any], Parameter] = attrgetter("_unsharded_param")  # of an `FSDPParam`


class FlatMember(NamedTuple):
    """A parameter that FSDP 1 keeps inside a flat one."""

    module: Module
    name: str
    size: int
    original: Parameter | None  # it lives on with `use_orig_params`


def flat_members(flat: Any) -> list[FlatMember]:
    rows = zip(flat._param_infos, flat._numels, flat._params or repeat(None), strict=False)
    return [FlatMember(place.module, place.param_name, size, original) for place, size, original in rows]


def local_shard(tensor: object) -> Tensor | None:
    """This rank's part of a `DTensor`."""
    return getattr(tensor, "_local_tensor", None)


def is_flattened(tensor: object) -> bool:
    """Whether it is a flat parameter of FSDP 1, or a part of one."""
    return hasattr(tensor, "_fsdp_flattened")


def is_flat(tensor: object) -> bool:
    return getattr(tensor, "_is_flat_param", False)


@cache
def unseen_collectives() -> tuple[str, ...]:
    """Those that matter to the tracer, in a release that shows none of them to a function mode."""
    if not torch.distributed.is_available():
        return ()
    code = inspect.unwrap(torch.distributed.distributed_c10d.all_reduce).__code__
    return () if "handle_torch_function" in code.co_names else COLLECTIVES


# Dynamo. Importing it takes a second, so that is left to the program.

DYNAMO, SWITCHES_DYNAMO = "torch._dynamo.eval_frame", "_maybe_set_eval_frame"
COMPILES_GRAPH = "call_user_compiler"  # a method of `OutputGraph`
DYNAMO_PACKAGE, DYNAMO_GRAPHS = "torch._dynamo", "torch._dynamo.output_graph"


def never_compile(code: CodeType, nor_its_callees: bool) -> None:
    eval_frame = _C._dynamo.eval_frame
    if hasattr(eval_frame, "set_code_exec_strategy"):
        skip, default = eval_frame._FrameAction.SKIP, eval_frame._FrameAction.DEFAULT
        strategy = eval_frame._FrameExecStrategy(skip, skip if nor_its_callees else default)
        eval_frame.set_code_exec_strategy(code, strategy)
    else:  # torch 2.6
        eval_frame.skip_code(code)


def example_of(node: torch.fx.Node) -> Any:
    return node.meta.get("example_value")


def compiled_wrappers(dynamo: ModuleType) -> set[int]:
    """The ids of the code that `torch.compile` may return, whose name differs between releases."""
    constants = dynamo._TorchDynamoContext.__call__.__code__.co_consts
    return {id(each) for each in constants if isinstance(each, CodeType)}


# Data loaders

LoaderIterator = dataloader._BaseDataLoaderIter


def iterate_here(loader: DataLoader[Any]) -> Iterator[Any]:
    """Its batches, loaded by this thread instead of by its workers."""
    alone = copy.copy(loader)
    vars(alone).update(num_workers=0, timeout=0, persistent_workers=False, _iterator=None)
    return alone._get_iterator()


def batches_from_the_start(iterator: Any, replace: Callable[[Any], Any]) -> Iterator[Any]:
    """What a DataLoader's iterator would give in a new pass. `replace` may swap the parts that it uses."""
    parts = iterator._dataset, iterator._auto_collation, iterator._collate_fn, iterator._drop_last
    kind, sampler, parts = iterator._dataset_kind, replace(iterator._index_sampler), replace(parts)

    def batches() -> Iterator[Any]:
        fetcher = _DatasetKind.create_fetcher(kind, *parts)
        yield from map(fetcher.fetch, sampler)

    return batches()
