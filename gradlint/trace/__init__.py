"""A real run -> observations. Only this package's modules import torch."""

from importlib.util import find_spec


class TorchMissing(ImportError):
    pass


def require_torch() -> None:
    if find_spec("torch") is None:
        raise TorchMissing(
            "tracing needs PyTorch, which is not installed here. Install gradlint in the environment that "
            "you train in, or run `pip install torch`"
        )
