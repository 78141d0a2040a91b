"""Traces a real run, and records observations. Only this package and `integrations` import torch.

`tracer` hooks into torch, and hands each call, backward pass and step to watchers, which share one `Run`.
Each room imports only those above it:

    lines       the user's lines in frames, in their source, and in tracebacks and warnings
    hooks       getting into torch and out again; all of torch's private API is in `internals`
    records     what happened to each parameter and optimizer; values, reduced on the device and fetched later
    provenance  the cuts that a tensor comes from, the line of each node of a graph, and a loss's terms
    keepers     watchers that only keep records: of steps, reach, losses, shards, and zeros behind a new LoRA
    symptoms    a watcher for each family, which writes findings, and evidence for or against the linter's
    tiers       the deep tier's `TorchFunctionMode`, when it runs, and when it stands back
    phases      where torch calls the tracer: in a forward pass, a backward pass and a step
    replay      running a cell again, and undoing it

A cut alone is never a finding: it only explains a symptom. The tracer holds no strong reference to a model,
and no weak one to a parameter. To tell of a fault early, the watchers draw their conclusions in a log that is
then put back as it was.
"""

import re
import sys
from importlib.util import find_spec

OLDEST_TORCH = (2, 6)


class TorchMissing(ImportError):
    """PyTorch is not installed, or is too old to trace."""


def require_torch() -> None:
    if find_spec("torch") is None:
        raise TorchMissing(
            "tracing needs PyTorch, which is not installed here. Install gradlint in the environment that "
            "you train in, or run `pip install torch`"
        )
    version = _torch_version()
    if version and tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise TorchMissing(
            f"tracing needs PyTorch {oldest} or later, and {version} is installed here. "
            "The linter works with any release"
        )


def _torch_version() -> str:
    """The import is left to the program. A build from source may have no metadata."""
    if "torch" in sys.modules:
        return str(getattr(sys.modules["torch"], "__version__", ""))
    from importlib import metadata

    return next((each.version for each in metadata.distributions(name="torch")), "")
