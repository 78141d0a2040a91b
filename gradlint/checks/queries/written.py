"""What the source says of the call that made a node."""

from __future__ import annotations

from gradlint.analysis.domain.values import Node
from gradlint.core.events import Site
from gradlint.syntax import tree


def keyword(call: Site | None, name: str | None) -> tree.Node | None:
    return dict(call.keywords).get(name) if isinstance(call, tree.Call) else None


def may_set(call: Site | None, name: str) -> bool:
    """For an option that comes so late that few give it by position."""
    return not isinstance(call, tree.Call) or bool(
        keyword(call, name) or keyword(call, None) or call.positional[2:]
    )


def argument(call: Site | None, position: int, name: str) -> tree.Node | None:
    if not isinstance(call, tree.Call):
        return None
    return keyword(call, name) or (call.positional[position] if position < len(call.positional) else None)


def number(written: tree.Node | None) -> int | None:
    """Of an integer that is written out."""
    if isinstance(written, tree.Operation) and written.name == "neg":
        return (value := number(written.operands[0])) and -value
    return written.value if isinstance(written, tree.Literal) and type(written.value) is int else None


def axis(node: Node) -> int | None:
    """A tensor's method and a layer's class take it first, and a function after the tensor."""
    return next((each for n in (0, 1) if (each := number(argument(node.place, n, "dim"))) is not None), None)


def operation(node: Node) -> str:
    """The same for a function and its layer, such as "logsoftmax"."""
    return node.name.rpartition(".")[2].replace("_", "").lower()


def is_linear(node: Node) -> bool:
    return node.effect == "layer" and node.name == "torch.nn.Linear" and not (node.source and node.source.cls)


def has_one_output(node: Node) -> bool:
    return (
        is_linear(node)
        and node.source is not None
        and number(argument(node.source.site, 1, "out_features")) == 1
    )
