"""Reading TOML: the files of rules/, and those that users write."""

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


class BadFile(ValueError):
    """Settings, facts or a baseline that cannot be used. The message names the file and the cause."""


def read(path: Path) -> dict[str, Any]:
    table = toml(path)
    require_format(path, table.pop("format", None), FORMAT)
    return table


def toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise BadFile(f"cannot read {path}: {error.strerror}") from error
    except UnicodeError as error:
        raise BadFile(f"{path} must be saved as UTF-8, as TOML requires: {error}") from error
    except (ValueError, RecursionError) as error:
        raise BadFile(f"{path} is not valid TOML: {error}") from error


def require_format(path: Path, found: object, known: int) -> None:
    if found != known:
        has = "names no `format`" if found is None else f"has format {found!r}"
        raise BadFile(f"{path} {has}, and this gradlint reads format {known}")
