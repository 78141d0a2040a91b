"""The names of all that a model holds now: what the source has built, and what a library has.

They are listed when a member's name is first tested. A part that is out of sight becomes an entry that may
pass or fail any test, so it can only silence a finding.
"""

from __future__ import annotations

from dataclasses import dataclass

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.marks import By, Exposed, Reshaped, Trainable, Wrapped
from gradlint.analysis.domain.names import Entry, Roster
from gradlint.analysis.domain.summary import ANYTHING, Does
from gradlint.analysis.domain.values import Graph, Map, Obj, Param, Seq, Source, Value, options
from gradlint.analysis.libraries import building, kinds, library_models
from gradlint.analysis.libraries.library_models import Tree
from gradlint.analysis.python.machine import Machine
from gradlint.core import facts
from gradlint.core.events import Site
from gradlint.core.models import Architecture, Part

MOST_ENTRIES = 20_000
ANY_WORD: frozenset[str] = frozenset()
WRAPPERS = ("", "module.", "_orig_mod.", "_orig_mod.module.", "module._orig_mod.")
MAY_ADD_LAYERS = Does.BUILD | Does.ADAPT | Does.UNKNOWN


def roster(m: Machine, module: Obj, of: str) -> Roster:
    """`of` is "parameters", "modules", or "children", whose parameters go by their child's name."""
    family = [*structure.above(module), *structure.below(module)[1:]]
    wraps = {mark.kind for each in family for mark in m.marks(each, Wrapped)}
    is_inner_wrapped = any(m.marks(each, Wrapped) for each in structure.below(module)[1:])
    settings = (mark for each in family for mark in m.marks(each, Trainable))
    has_adapters = "adapter" in wraps or any(mark.by is not By.USER and not mark.whole for mark in settings)
    if is_inner_wrapped or has_adapters or "fsdp" in wraps:  # these rename what is inside
        return Roster(module, [Entry("", module, rest=ANY_WORD)])
    found = take(m, module)
    entries = [each for each in found.entries if each.rest is not None or bool(each.cls) == (of == "modules")]
    count = len(entries)
    if of == "children":
        entries = [_as_child(each) for each in entries if "." in each.name or each.rest is not None]
    found.entries, found.has_all_weights = entries, of != "modules" and len(entries) == count
    found.prefixes = WRAPPERS if m.marks(module, Wrapped) else ("",)
    return found


def take(m: Machine, module: Obj) -> Roster:
    """Its parameters and its modules."""
    taking = Inventory(m, Roster(module, []))
    taking.add(module, Entry("", module), ())
    family = [*structure.above(module), *structure.below(module)]
    handed = (getattr(mark, "may_do", ANYTHING) for each in family for mark in m.marks(each, Exposed))
    if m.history.every(Reshaped) or any(does & MAY_ADD_LAYERS for does in handed):
        taking.leave_open(Entry("", module))
    return taking.found


@dataclass
class Inventory:
    """`at` is the entry that a module would have, with a dot after its name."""

    m: Machine
    found: Roster

    def add(self, value: Value, at: Entry, around: tuple[Obj, ...]) -> None:
        for option in options(value):
            here = at._replace(is_sure=at.is_sure and option is value)
            if isinstance(option, Param):
                self._note(here._replace(owner=option.owner, path=""))
            elif isinstance(option, Obj) and option.graph is Graph.UNKNOWN and option not in around:
                self._add_object(option, here._replace(owner=option, path=""), (*around, option))

    def leave_open(self, at: Entry, words: frozenset[str] = ANY_WORD) -> None:
        self.found.entries.append(at._replace(rest=words, is_sure=at.is_sure and bool(words)))

    def _note(self, at: Entry, cls: str = "") -> None:
        if at.name:
            self.found.entries.append(at._replace(name=at.name[:-1], path=at.path[:-1], cls=cls))

    def _add_object(self, module: Obj, at: Entry, around: tuple[Obj, ...]) -> None:
        if len(self.found.entries) > MOST_ENTRIES or module.wraps:
            self.leave_open(at)
        elif trees := library_models.trees(self.m, module):
            self._add_library_model(module, trees, at, around)
        elif kinds.effect_of(module.type) in ("stateless-module", "loss-module") and not module.cls:
            self._note(at, module.type)
        elif module.parent or module.source is not Source.BUILT:
            self._note(at._replace(is_sure=at.is_sure and module.is_module), module.type or "?")
            self.leave_open(at)
            self._add_attributes(module, at, around)
        elif module.is_module or (module.cls and module.cls.is_foreign):
            self._note(at, module.cls.node.name if module.cls else module.type)
            self._add_own_weights(module, at)
            self._add_attributes(module, at, around)

    def _add_own_weights(self, module: Obj, at: Entry) -> None:
        fact = facts.for_call(module.type) if module.type else None
        traits = fact.traits if fact else []
        if "plain-weights" in traits:
            is_sure = at.is_sure and building.WEIGHTLESS not in module.attrs
            self._note(_below(at, "weight")._replace(is_sure=is_sure))
            self._note(_below(at, "bias")._replace(is_sure=False))
        elif {"bare", "holds-layers"}.isdisjoint(traits):
            is_torchs = module.type.startswith("torch.nn.") and "stacks-layers" not in traits
            self.leave_open(at, facts.words("inner-name") if is_torchs else ANY_WORD)

    def _add_attributes(self, module: Obj, at: Entry, around: tuple[Obj, ...]) -> None:
        fact = facts.for_call(module.type) if module.type else None
        bypassed = fact.bypasses if fact and not (module.cls and module.cls.defines("forward")) else []
        for key, value in module.attrs.items():
            if isinstance(key, str):
                self.add(value, _below(at, key, module.site if key in bypassed else None), around)
        match structure.contents(module):
            case Seq(items=listed):
                at = at._replace(is_numbered=at.is_numbered or not listed.exact)
                for number, value in enumerate(listed.values):
                    self.add(value, _below(at, str(number)), around)
                if not listed.values:
                    self.leave_open(at)
            case Map(cells=cells):
                for key, value in cells.items():
                    if isinstance(key, str):
                        self.add(value, _below(at, key), around)
                    else:
                        self.leave_open(at)
        if any(map(_has_additions, module.parts.values())):
            self.leave_open(at)

    def _add_library_model(self, module: Obj, trees: list[Tree], at: Entry, around: tuple[Obj, ...]) -> None:
        """What only some releases have is not sure."""
        found, start = self.found, len(self.found.entries)
        found.is_default |= library_models.is_default(module)
        for architecture, part, path in trees:
            here = at._replace(owner=structure.lineage(module)[0], path=path)
            self._add_part(part, module, here, around, architecture.is_exact)
            found.optional |= architecture.words - architecture.root.attributes()
            found.optional |= set() if architecture.is_exact else {"bias"}
            if architecture.is_open:
                self.leave_open(here)
        if building.NEW_HEAD in module.attrs:
            heads = trees[0].architecture.heads
            found.new_heads += [
                module.part(head) for head in heads if head.isidentifier() and head not in module.attrs
            ]
        doubtful = tuple(name for tree in trees for name in _may_lack(tree.architecture))
        alike: dict[tuple[str, bool], list[Entry]] = {}
        for entry in found.entries[start:]:
            alike.setdefault((entry.name, entry.rest is None), []).append(entry)
        found.entries[start:] = [
            first
            if len(others) + 1 >= len(trees) and not first.path.startswith(doubtful)
            else first._replace(is_sure=False)
            for first, *others in alike.values()
        ]

    def _add_part(
        self, part: Part, view: Obj | None, at: Entry, around: tuple[Obj, ...], is_exact: bool
    ) -> None:
        """`view` is the object through which the source has reached the part, and may have changed it."""
        self._note(at, part.cls)
        for name in part.parameters:
            self._note(_below(at, name))
        given = view.attrs.items() if view else ()
        assigned = {library_models.key_of(key, part): value for key, value in given if isinstance(key, str)}
        views = {library_models.key_of(key, part): each for key, each in (view.parts if view else {}).items()}
        fact = facts.for_call(part.cls) if "." in part.cls else None
        for key, child in part.children.items():
            is_block = key.isdigit() and not is_exact
            is_repeat = is_block and int(key) > 1 and child is part.children.get(str(int(key) - 1))
            if key not in assigned and not (is_repeat and key not in views):
                below = _below(at, key, at.owner.site if fact and key in fact.bypasses else None)
                below = below._replace(is_numbered=at.is_numbered or is_block)
                self._add_part(child, views.get(key), below, around, is_exact)
        for key, value in assigned.items():
            self.add(value, _below(at, key), around)
        if any(_has_additions(each) for key, each in views.items() if key not in part.children):
            self.leave_open(at)


def _may_lack(architecture: Architecture) -> list[str]:
    """What a model lists under another name, or has only if it is asked to."""
    repeated = [name for name, _ in (*architecture.tied, *architecture.shared)]
    return [*repeated, *architecture.heads] if architecture.is_headless else repeated


def _below(at: Entry, key: str, bypassed_by: Site | None = None) -> Entry:
    return at._replace(name=f"{at.name}{key}.", path=f"{at.path}{key}.", bypassed_by=bypassed_by)


def _as_child(entry: Entry) -> Entry:
    child, dot, _ = entry.name.partition(".")
    return entry._replace(name=child, rest=None) if dot else entry


def _has_additions(part: Obj) -> bool:
    """Whether the source has put what may be a layer into a part whose place is not known."""
    held = (
        value for each in structure.below(part) for key, value in each.attrs.items() if isinstance(key, str)
    )
    return any(True for value in held for _ in structure.modules_in(value, depth=0))
