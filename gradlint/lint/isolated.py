"""The linter in a process of its own, so that a crash of the parser cannot take a loaded model with it."""

from __future__ import annotations

import pickle
import subprocess
import sys

from gradlint.core.data import PACKAGE
from gradlint.core.survey import Survey
from gradlint.lint.request import Request

# The checked project's folder stays off the child's path, or its `yaml.py` would be imported as a library.
CHILD = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]];"
    "from gradlint.lint.isolated import serve; serve()"
)


class LinterFailed(RuntimeError):
    pass


def lint(request: Request) -> Survey:
    command = [sys.executable, "-c", CHILD, str(PACKAGE.parent)]
    done = subprocess.run(command, input=pickle.dumps(request), capture_output=True, check=False)
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise LinterFailed(f"the linter's process ended with status {done.returncode}. {last_words}".strip())
    survey: Survey = pickle.loads(done.stdout)
    return survey


def serve() -> None:
    from gradlint.lint import run

    answer, sys.stdout = sys.stdout.buffer, sys.stderr
    pickle.dump(run.lint(pickle.load(sys.stdin.buffer)), answer)
