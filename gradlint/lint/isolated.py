"""The linter in a process of its own, so that its memory and its faults stay away from a loaded model."""

from __future__ import annotations

import pickle
import subprocess
import sys

from gradlint.core.survey import Survey
from gradlint.lint.processes import python_running
from gradlint.lint.request import Request


class LinterFailed(RuntimeError):
    pass


def lint(request: Request) -> Survey:
    done = subprocess.run(
        python_running(__name__), input=pickle.dumps(request), capture_output=True, check=False
    )
    if done.returncode:
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise LinterFailed(f"the linter's process ended with status {done.returncode}. {last_words}".strip())
    survey: Survey = pickle.loads(done.stdout)
    return survey


def serve() -> None:
    from gradlint.lint import run

    answer, sys.stdout = sys.stdout.buffer, sys.stderr
    pickle.dump(run.lint(pickle.load(sys.stdin.buffer)), answer)
