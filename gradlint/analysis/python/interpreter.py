"""Python's semantics, put together."""

from __future__ import annotations

from gradlint.analysis.python import calls, expressions, members, statements
from gradlint.analysis.python.machine import Machine


class Interpreter(Machine):
    evaluate = expressions.evaluate
    deferred = expressions.deferred
    run = statements.run
    assign = statements.assign
    read = members.read
    call = calls.call
    method = calls.method
