"""Which file tests which facts."""

from pathlib import Path

from gradlint.core import facts

FOLDER = Path(__file__).parent
SECOND_ENVIRONMENT = FOLDER / "transformers4"
UNTESTED = ("apex",)  # it is on no index, and needs CUDA


def library_of(path):
    """test_torch.py and test_torch_modules.py are both about torch."""
    libraries = {fact.library for fact in facts.every()}
    return next((name for name in libraries if f"{path.stem}_".startswith(f"test_{name}_")), None)


def needs_second_environment(fact):
    return fact.library in ("adapters", "timm", "torchvision") or fact.id in (
        "reentrant-by-default",
        "old-encode",
    )


def files_for(fact):
    folder = SECOND_ENVIRONMENT if needs_second_environment(fact) else FOLDER
    return [path for path in folder.glob("test_*.py") if library_of(path) == fact.library]
