"""Adapters on a submodule that its parent never calls."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch.nn import Module, Parameter

from gradlint.core import facts
from gradlint.core.finding import Severity, Span
from gradlint.core.observation import Weight
from gradlint.core.text import counted, listed
from gradlint.trace.hooks import tree
from gradlint.trace.provenance.tags import TorchCall
from gradlint.trace.records.ledger import BackwardRecord, LeafEntry
from gradlint.trace.records.log import BACKWARD, named
from gradlint.trace.records.models import Models, named_parameters
from gradlint.trace.run import Run, Watcher


class AdapterWatcher(Watcher):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._examined: set[BackwardRecord] = set()
        self._read_at: dict[
            LeafEntry, Span
        ] = {}  # weights under adapters that the user's own line computes with

    def on_call(self, call: TorchCall) -> None:
        if call.at and call.outputs and torch.is_grad_enabled():
            for weight in (each.tensor for each in call.operands if isinstance(each.tensor, Parameter)):
                if (entry := self.ledger.entry(weight)).frozen and entry.frozen.by_adapters:
                    self._read_at.setdefault(entry, call.at)

    def _unmatched_names(self, root: Module) -> None:
        modules = dict(tree.named_modules(root))
        configs = (
            each for module in modules.values() for each in vars(module).get("peft_config", {}).values()
        )
        for config in configs:
            given = (getattr(config, each, None) for each in ("target_modules", "modules_to_save"))
            for name in (name for names in given if isinstance(names, (list, set)) for name in names):
                if not any(path.endswith(name) for path in modules):
                    evidence = f"none of the model's {counted(len(modules), 'module')} is called `{name}`"
                    self.log.note("GL707", Weight.SYMPTOM, evidence, subject=f"`{name}` ")

    def conclude(self) -> None:
        """The same fault in the user's own module: it reads a layer's weight, and never calls the layer."""
        idle = [
            e
            for e in self.run.models.listed
            if e.is_adapter and e.trainable and e.steps and not e.has_gradient
        ]
        for base, span in self._read_at.items():
            path = base.layer.path.rpartition(".")[0] if base.layer and not base.layer.was_called else None
            if dead := [e for e in idle if e.name.startswith(f"{path}.") and e not in self.log.explained]:
                evidence = f"its frozen weight was used, and {named(dead)} got no gradient"
                self.log.explained.update(dead)
                way = [(dead[0].born_at, "the adapters are injected here")]
                self.log.fault("GL701", "read", span, evidence, Severity.WARNING, way, path=path)

    def after_backward(
        self, roots: list[torch.Tensor], done: BackwardRecord, error: Exception | None
    ) -> None:
        if not (roots and self.run.is_deep) or done in self._examined:
            return
        self._examined.add(done)
        if self.run.flagged("GL707"):
            for root in self.run.models.roots(only_recent=True):
                self._unmatched_names(root)
        has_any = any(map(self.run.models.bypassed_by, list(self.run.models.kinds)))
        models = self.run.models.roots(only_recent=True) if has_any else []
        dead: dict[str, dict[str, LeafEntry]] = {}
        for path, child in (each for model in models for each in _bypassed(model, self.run.models)):
            read = {id(getattr(child, name, None)) for name in facts.words("weight")}
            own = {
                n: p for n, p in tree.named_parameters(child, path) if p.requires_grad and id(p) not in read
            }
            if unused := {n: entry for n, p in own.items() if not (entry := self.ledger.entry(p)).reached}:
                dead[path] = unused
        if not dead:
            self.log.note(
                "GL701", Weight.UNCLEAR, "a backward pass ran, and no such adapter was seen in its model"
            )
            return
        entries = {name: entry for unused in dead.values() for name, entry in unused.items()}
        trainable = sum(parameter.requires_grad for _, parameter in named_parameters(models))
        path, total = next(iter(dead)), counted(trainable, "trainable parameter")
        injected_at = next((entry.born.span for entry in entries.values() if entry.born), None)
        self.log.explained.update(entries.values())
        self.log.fault(
            "GL701",
            "traced",
            injected_at or done.span,
            f"no backward reached {len(entries)} of {total}: {listed([*entries])}",
            Severity.ERROR if len(entries) == trainable else Severity.WARNING,
            [(done.span, BACKWARD)],
            [injected_at],
            path=path,
            attention=path.rpartition(".")[0].rpartition(".")[2],
        )


def _bypassed(root: Module, models: Models) -> Iterator[tuple[str, Module]]:
    for path, parent in tree.named_modules(root):
        if not models.was_called(parent):
            continue
        for name in models.bypassed_by(type(parent)):
            if not models.was_called(child := getattr(parent, name)):
                yield f"{path}.{name}".lstrip("."), child
