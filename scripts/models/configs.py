"""The keywords of configs.toml."""

import re
from pathlib import Path
from typing import Any

from gradlint.core import data


def keywords(name: str, *sections: str) -> dict[str, Any]:
    """Read anew each time, because configs change the dicts that they are given."""
    table = data.read(Path(__file__).with_suffix(".toml"))
    entries = (entry for section in sections for entry in table.get(section, {}).items())
    return {key: value for pattern, each in entries if re.match(pattern, name) for key, value in each.items()}
