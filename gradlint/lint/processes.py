"""The command line of a helper process."""

import sys

from gradlint.core.data import PACKAGE


def python_running(module: str) -> list[str]:
    """It calls the module's `serve`, of the very gradlint that is running here.

    The checked project's folder stays off its path, or the project's `yaml.py` would be taken for a library.
    """
    code = (
        "import sys; sys.path[:] = [sys.argv[1], *filter(None, sys.path)]; import gradlint; del sys.path[0]; "
        f"import {module} as m; m.serve()"
    )
    return [sys.executable, "-c", code, str(PACKAGE.parent)]
