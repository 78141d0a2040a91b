"""What Python's own functions, and helpers like them, do to tensors, modules and configurations."""

from __future__ import annotations

from gradlint.analysis.domain import amounts, structure
from gradlint.analysis.domain.joins import join_all, sequence
from gradlint.analysis.domain.marks import Reshaped
from gradlint.analysis.domain.summary import Does
from gradlint.analysis.domain.values import (
    NONE,
    Cells,
    Const,
    Either,
    Func,
    Graph,
    Obj,
    Param,
    Seq,
    Source,
    Tensor,
    Value,
    data,
    unknown,
)
from gradlint.analysis.libraries import (
    building,
    exposure,
    kinds,
    partitions,
    rebinding,
    sections,
    tensors,
    zero_stage,
)
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.core import facts
from gradlint.syntax import tree

NUMERIC_MODULES = ("math.", "statistics.")


@facts.cached
def helper(qualified: str) -> str:
    """Which kind of helper it is, if any."""
    if qualified.startswith(NUMERIC_MODULES):
        return "numeric"
    if qualified == "json.load":
        return "read-config"
    fact = facts.for_helper(qualified)
    return fact.kind if fact else ""


def call(m: Machine, qualified: str, args: Arguments) -> Value | None:
    site = args.site
    match qualified.removeprefix("builtins."), args.positional:
        case "float" | "int", [value]:
            if kinds.is_rank(value):
                return value
            return amounts.rounded(value, tensors.operate(m, "item", [value], site))
        case "copy.deepcopy" | "copy.copy", [value]:
            return _copy(m, value, site, is_deep=qualified == "copy.deepcopy")
        case "hasattr", [Param(is_detached=True), Const(str() as attribute)] if (
            facts.of_attribute(attribute) == "partition-metadata"
        ):
            return Const(False)
        case "hasattr", [Obj() as holder, Const(str() as attribute)] if _surely_has(m, holder, attribute):
            return Const(True)
        case "hasattr", [_, Const(str() as attribute)]:
            asks = facts.of_attribute(attribute) in ("asks-deepspeed", "partition-metadata")
            is_there = Obj(graph=Graph.NONE, attrs=Cells([(structure.MAY_BE_ABSENT, NONE)]))
            return kinds.about_deepspeed() if asks else is_there
        case "setattr", [Obj() as holder, _, value]:
            exposure.hand_over(m, [holder, value], site, Does.BUILD)
            building.adopt(m, holder, value, site)
            if not holder.is_module and any(structure.modules_in(value)):  # it may be a model's part
                m.record(Reshaped(site, m.path), holder)
            return NONE
    match helper(qualified), args.positional:
        case "entry-point", [Func() as main, *_]:
            return m.call(main, Arguments(site, spread=data()))
        case "read-config", [source, *_]:
            return zero_stage.read_config(m, source) or sections.from_file(m, source)
        case "numeric", _:
            return tensors.operate(m, "numpy", args.values, site)
    return None


def _surely_has(m: Machine, holder: Obj, attribute: str) -> bool:
    if holder.wraps and facts.of_attribute(attribute) == "unwrap":
        return kinds.is_wrapped(m, holder.wraps, attribute)
    is_a_module = holder.is_module and holder.source in (Source.BUILT, Source.LOADED)
    return is_a_module and holder.type != structure.PARAMETER and attribute in facts.words("parameters")


def _copy(m: Machine, value: Value, site: tree.Node, is_deep: bool) -> Value:
    match value:
        case Obj() if value.is_module:
            partitions.whole_use(m, value.wraps or value, "copy", site)
            return building.copy(m, value.wraps or value, site)
        case Obj() if value.graph is Graph.NONE:
            return data()
        case Const() | Tensor():
            return value
        case Seq() if value.items.values and all(isinstance(each, Tensor) for each in value.items.values):
            return sequence(value.items.values, exact=value.items.exact)
        case Either() if all(isinstance(each, Seq) for each in value.options):
            return join_all(_copy(m, each, site, is_deep) for each in value.options)
    return rebinding.unshared() if is_deep else unknown()
