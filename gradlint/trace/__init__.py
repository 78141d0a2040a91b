"""Traces a real run, and records observations. Only this package's modules import torch."""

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
