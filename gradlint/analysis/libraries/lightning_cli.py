"""`LightningCLI`, which builds a module and a Trainer from a command line and its files, and fits the one."""

from __future__ import annotations

from typing import Any

from gradlint.analysis.domain import configured
from gradlint.analysis.domain.joins import sequence
from gradlint.analysis.domain.values import NONE, Cells, Class, Obj, Ref, Seq, Value, unknown
from gradlint.analysis.libraries import hydra, sections
from gradlint.analysis.libraries.effects import LibraryCall, constructor
from gradlint.analysis.python.machine import Arguments, Machine
from gradlint.sources import jsonargparse
from gradlint.sources.flags import Words
from gradlint.sources.launch import Launch
from gradlint.sources.plain import OPEN
from gradlint.syntax import tree

LOOPS = ("fit", "validate", "test", "predict")


@constructor("lightning-cli")
def _cli(m: Machine, call: LibraryCall) -> None:
    """A subclass may link arguments to one another, so what a file leaves out is not taken for a default."""
    cli, site = call.receiver, call.site
    is_launched = (call.given("arguments") or NONE) == NONE

    def content(words: Words, launch: Launch) -> Any:
        return jsonargparse.parsed(words, lambda name: sections.read(m, name, launch), LOOPS)

    given = [content(each.arguments, each) if is_launched else OPEN for each in sections.launches(m)]
    config = sections.made(m, sections.COMMAND_LINE, {OPEN: OPEN}, given)
    model = _instance(m, m.read(config, "model", site), call.given("model"), site)
    trainer_class = call.given("trainer") or Ref(f"{call.name.partition('.')[0]}.Trainer")
    trainer = _instance(m, m.read(config, "trainer", site), trainer_class, site)
    held = {"model": model, "trainer": trainer, "config": config}
    for name, value in held.items():
        m.state.set(cli.attrs, name, value)
    loop = configured.known(m.read(config, jsonargparse.SUBCOMMAND, site))
    if isinstance(model, Obj) and model.cls and call.flag("runs", default=True):
        name = str(getattr(loop.value, "value", "")) if loop else "fit"
        m.method(trainer, name, Arguments(site, [model]))


def _instance(m: Machine, config: Value, in_code: Value | None, site: tree.Node) -> Value:
    entries = configured.entries(config) or Cells()
    if isinstance(config, Obj) and "class_path" in config.parts:
        configured.known(config.parts["class_path"])  # launches that differ in it are judged apart
    if "class_path" in entries:
        in_code = hydra.located(m, entries["class_path"], site)
        entries = configured.entries(entries.get("init_args", NONE)) or Cells()
    if not isinstance(in_code, (Class, Ref)):
        return unknown()
    keywords = {name: _argument(m, each, site) for name, each in entries.items() if isinstance(name, str)}
    return m.call(in_code, Arguments(site, [], keywords, spread=Obj()))


def _argument(m: Machine, value: Value, site: tree.Node) -> Value:
    if isinstance(value, Seq) and not configured.is_setting(value):
        return sequence((_argument(m, each, site) for each in value.items.values), value.items.exact)
    if configured.section_of(value) and "class_path" in (configured.entries(value) or ()):
        return _instance(m, value, None, site)
    return value
