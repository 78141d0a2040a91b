"""What a module's own `forward` hands back, so that it can be judged whoever calls it."""

from __future__ import annotations

from gradlint.analysis.domain.marks import Forwarded
from gradlint.analysis.domain.structure import flattened
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import Func, Obj, Value, clock
from gradlint.analysis.libraries import tensors
from gradlint.analysis.python import following
from gradlint.analysis.python.machine import Arguments, Machine


def call_forward(m: Machine, module: Obj, forward: Value, args: Arguments) -> Value:
    began, is_recording = next(clock), not m.ambient.off
    result = m.call(forward, args)
    if is_recording and _may_have_cut(m, forward):
        outputs = tensors.nodes_in(m, [result, *_fields(result)], args.site)
        m.record(Forwarded(args.site, m.path, outputs, began), module)
    return result


def _may_have_cut(m: Machine, forward: Value) -> bool:
    if not (isinstance(forward, Func) and forward.node in m.history.visits):
        return False
    return Does.CUT in following.summary(m, forward)


def _fields(result: Value) -> list[Value]:
    """Those of a record, such as a dataclass."""
    records = (each for each in flattened([result]) if isinstance(each, Obj) and each.cls)
    return [value for each in records if not each.is_module for value in each.attrs.values()]
