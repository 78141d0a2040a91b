"""Which file tests which facts."""

from pathlib import Path

from gradlint.core import facts

FOLDER = Path(__file__).parent
SECOND_ENVIRONMENT = FOLDER / "transformers4"


def library_of(path):
    """test_torch.py and test_torch_modules.py are both about torch, but test_torch_geometric.py is not."""
    libraries = {fact.library for fact in facts.every()}
    fitting = (name for name in libraries if f"{path.stem}_".startswith(f"test_{name}_"))
    return max(fitting, key=len, default=None)


def needs_second_environment(fact):
    is_for_an_old_release = fact.id in ("reentrant-by-default", "old-encode")
    return is_for_an_old_release or fact.library in ("adapters", "open_clip", "timm", "torchvision")


def files_for(fact):
    folder = SECOND_ENVIRONMENT if needs_second_environment(fact) else FOLDER
    return [path for path in folder.glob("test_*.py") if library_of(path) == fact.library]
