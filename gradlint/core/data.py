"""Reading the TOML files of rules/."""

import sys
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = 1
PACKAGE = Path(__file__).resolve().parent.parent
# A wheel holds rules/ inside the package; a checkout has it beside the package.
RULES = PACKAGE / "rules" if (PACKAGE / "rules").is_dir() else PACKAGE.parent / "rules"


def read(path: Path) -> dict[str, Any]:
    table = tomllib.loads(path.read_text(encoding="utf-8"))
    if (found := table.pop("format", None)) != FORMAT:
        raise ValueError(f"{path} has format {found}, and this gradlint reads format {FORMAT}")
    return table
