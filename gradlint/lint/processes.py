"""The command line of a helper process."""

import sys

from gradlint.core.data import PACKAGE


def python_running(module: str) -> list[str]:
    """It calls the module's `serve`.

    The checked project's folder stays off its path, or the project's `yaml.py` would be taken for a library.
    """
    code = (
        f"import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; import {module} as m; m.serve()"
    )
    return [sys.executable, "-c", code, str(PACKAGE.parent)]
