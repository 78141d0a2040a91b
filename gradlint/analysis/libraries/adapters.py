"""Adding and loading adapters, and what that freezes."""

from __future__ import annotations

import re
from collections.abc import Iterator

from gradlint.analysis.domain import structure
from gradlint.analysis.domain.joins import unwrapped
from gradlint.analysis.domain.marks import (
    AdapterAdded,
    AdapterChosen,
    AdapterConfigured,
    By,
    Injected,
    Injection,
    InputsAttached,
    LoadedFrozen,
    Replaced,
    Trainable,
    Wrapped,
)
from gradlint.analysis.domain.values import NONE, REST, Const, Either, Obj, Ref, Source, Value, data, options
from gradlint.analysis.libraries import (
    adapter_targets,
    building,
    freezing,
    kinds,
    layers,
    library_models,
    partitions,
)
from gradlint.analysis.libraries.adapter_targets import patterns, setting
from gradlint.analysis.libraries.effects import LibraryCall, constructor, effect
from gradlint.analysis.python.machine import Machine
from gradlint.core import facts
from gradlint.core.events import Site
from gradlint.syntax import tree

NAMES_INPUTS = re.compile("emb|wte|shared")
NAMES_EMBEDDINGS = re.compile(f"{NAMES_INPUTS.pattern}|lm_head")
# Keys among a model's attributes:
UNWRAPPED = object()  # it has got an adapter by a method of its own
ONLY_ADAPTERS = object()  # the adapters that it has got leave nothing else trainable


@constructor("adapter-config")
def _config(m: Machine, call: LibraryCall) -> None:
    call.receiver.attrs.update(call.args.keywords)
    for role in call.fact.roles:
        if given := call.given(role):
            call.receiver.attrs[adapter_targets.attribute(call.fact, role)] = given
    if call.args.spread:
        call.receiver.attrs[REST] = call.args.spread
    if setting(call.receiver, "frozen") in (NONE, Const(False)):
        m.record(AdapterConfigured(call.site, m.path))


@effect("load-adapter-config")
def _load_config(m: Machine, call: LibraryCall) -> Value:
    """The configuration that is saved with an adapter is that for inference."""
    config = Obj(Source.BUILT, type="peft.LoraConfig", site=call.site)
    config.attrs.update([*call.args.keywords.items(), ("inference_mode", Const(True)), (REST, data())])
    return config


@effect("inject")
def _inject(m: Machine, call: LibraryCall) -> Value:
    return inject(m, call.value("model"), call.given("config"), call.site)


def inject(m: Machine, model: Value, config: Value | None, site: tree.Node) -> Value:
    """The model is rewired in place, so it goes on standing for its wrapper."""
    configs = [each for each in options(config or NONE) if isinstance(each, Obj)]
    known = configs[0] if len(configs) == 1 and kinds.effect_of(configs[0].type) == "adapter-config" else None
    is_frozen = known is not None and setting(known, "frozen") == Const(True)
    for module in options(unwrapped(model)):
        if isinstance(module, Obj):
            targets = tuple(t for each in configs for t in adapter_targets.selected(m, module, each, site))
            strays = tuple(adapter_targets.unmatched(m, module, known, site)) if known else ()
            _adapt(m, module, site, is_frozen, known.site if known and REST in known.attrs else None)
            heads = tuple(_frozen_heads(m, module, known)) if known and REST not in known.attrs else ()
            saves_more = not known or REST in known.attrs or bool(patterns(m, setting(known, "saved")))
            paths = tuple(each.path for each in targets)
            m.record(Injected(site, m.path, heads, known.site if known else None, saves_more, paths), module)
            m.record(Injection(site, m.path, targets, strays))
            if any(_trains_inputs(m, each) for each in configs):
                m.record(InputsAttached(site, m.path), module)
            if known and not (saves_more or _keeps_head(known) or _trains_biases(known)):
                m.state.set(module.attrs, ONLY_ADAPTERS, NONE)
    return model


def _trains_inputs(m: Machine, config: Obj) -> bool:
    """Whether the configuration trains a prompt or the embeddings, which the first block is given."""
    if kinds.effect_of(config.type) != "adapter-config":
        return facts.has_trait(config.type, "attaches-inputs")
    named = (each for role in ("targets", "saved") for each in patterns(m, setting(config, role)))
    is_named = any(each and NAMES_INPUTS.search(str(each[0].value)) for each in named)
    return is_named or setting(config, "tokens") != NONE


def _keeps_head(config: Obj) -> bool:
    """A task that is not known may."""
    task = setting(config, "task")
    name = task.name.rpartition(".")[2] if isinstance(task, Ref) else getattr(task, "value", "")
    return name == "" or facts.of_attribute(str(name)) == "keeps-head"


def _trains_biases(config: Obj) -> bool:
    return setting(config, "biases") not in (NONE, Const("none"))


def _adapt(m: Machine, module: Obj, site: tree.Node, is_frozen: bool, cause: Site | None = None) -> None:
    module.is_module = True
    m.mark(
        module,
        Trainable(site, m.path, False, is_frozen, By.ADAPTER_LOAD if is_frozen else By.INJECTION, cause),
    )
    m.mark(module, Wrapped(site, m.path, "adapter"))
    if not is_frozen:
        m.record(Replaced(site, m.path, "adapter"), module)


@effect("load-adapter")
def _load_adapter(m: Machine, call: LibraryCall) -> Value | None:
    model: Value | None = call.given("model")
    is_frozen = call.flag("trainable", default=False) is False
    if "loads-base" in call.fact.traits:
        model = layers.load_model(m, call)
    elif call.name == "load_adapter":
        model = call.receiver
        # It raises if the model has that adapter, which a `try` may be there for.
        if m.marks(call.receiver, Wrapped) or m.frame.tries or not kinds.is_pretrained(call.receiver):
            return _choose(m, call)  # beside another adapter, which may be the one that trains
        m.state.set(call.receiver.attrs, UNWRAPPED, NONE)
        is_frozen &= not call.is_set("config")  # transformers 4 then heeds that alone
    for module in options(unwrapped(model or NONE)):
        if isinstance(module, Obj):
            _adapt(m, module, call.site, is_frozen)
            if is_frozen and call.given("trainable") is None and (folder := call.given("folder")):
                m.record(LoadedFrozen(call.site, m.path, (folder, *_joined(m, call))), module)
    return model


def _joined(m: Machine, call: LibraryCall) -> Iterator[Value]:
    """The variables and settings in arguments such as `join(folder, "adapter")`."""
    if isinstance(site := call.site, tree.Call):
        named = (value for name, value in site.keywords if name in call.fact.places("folder"))
        given = [*site.positional[1:2], *named]
        yield from (m.evaluate(each) for each in tree.descend(given) if _is_dotted_variable(m, each))


def _is_dotted_variable(m: Machine, node: tree.Node) -> bool:
    while isinstance(node, tree.Attribute):
        node = node.value
    return isinstance(node, tree.Name) and isinstance(m.frame.scope.look_up(node.id), (Obj, Either))


@effect("add-adapter")
def _add_adapter(m: Machine, call: LibraryCall) -> Value | None:
    """A model of transformers or diffusers takes a configuration first. peft and adapters take a name."""
    first = call.args.positional[0] if call.args.positional else call.given("config") or call.given("name")
    if isinstance(first, Obj) and kinds.effect_of(first.type) == "adapter-config":
        inject(m, call.receiver, first, call.site)
        m.state.set(call.receiver.attrs, UNWRAPPED, NONE)
        if "attaches-inputs" in call.fact.traits:
            m.record(InputsAttached(call.site, m.path), call.receiver)
    elif isinstance(first, Const) and call.flag("active", default=False) is False:
        m.record(AdapterAdded(call.site, m.path, first.value), call.receiver)
        m.mark(call.receiver, Trainable(call.site, m.path, None, whole=False, by=By.LIBRARY))
    else:
        return _choose(m, call)
    return NONE


@effect("choose-adapter")
def _choose(m: Machine, call: LibraryCall) -> Value:
    only = getattr(call.given("only"), "value", None)
    m.record(AdapterChosen(call.site, m.path, only if isinstance(only, str) else None), call.receiver)
    m.mark(call.receiver, Trainable(call.site, m.path, None, whole=False, by=By.LIBRARY))
    return NONE


@effect("freeze-all")
def _freeze_all(m: Machine, call: LibraryCall) -> Value:
    modules = call.objects("model") if call.fact.roles else [call.receiver]
    for module in modules:
        module.is_module = True
        if "removes-adapters" in call.fact.traits:
            partitions.whole_use(m, module, "merge", call.site)
        if "removes-adapters" in call.fact.traits and not _trains_only_adapters(m, module):
            m.mark(module, Trainable(call.site, m.path, None, whole=False, by=By.LIBRARY))
            continue
        freezing.set_trainable(m, module, Const(False), call.site, By.LIBRARY)
        if "attaches-inputs" in call.fact.traits and call.flag("checkpointing", default=True) is not False:
            m.record(InputsAttached(call.site, m.path), module)
    return call.given("model") or call.receiver


def _trains_only_adapters(m: Machine, model: Obj) -> bool:
    """Merging freezes nothing by itself: what was trainable beside the adapters stays so."""
    settings = [mark for each in structure.below(model) for mark in m.marks(each, Trainable)]
    freezes = (
        mark.time
        for mark in m.marks(model, Trainable)
        if mark.value is False and (mark.whole or (mark.by is By.INJECTION and ONLY_ADAPTERS in model.attrs))
    )
    since = max(freezes, default=None)
    thaws = (mark for mark in settings if mark.by is By.USER and mark.value is not False)
    return since is not None and all(mark.time < since for mark in thaws)


def _frozen_heads(m: Machine, model: Obj, config: Obj) -> Iterator[tuple[str, Site]]:
    """New layers on top of a pretrained model that the configuration neither adapts nor keeps trainable."""
    kept = patterns(m, setting(config, "saved"))
    named = kept + patterns(m, setting(config, "targets"))
    if not kept and all(map(_leaves_out_the_embeddings, named)):
        yield from (("the embedding of each added token", each.site) for each in _grown(m, model))
    if _keeps_head(config) or None in named:
        return
    if building.NEW_HEAD in model.attrs and model.site:
        trees = library_models.trees(m, model)
        new = set.intersection(*({*each.architecture.heads} for each in trees)) if trees else set()
        saved = tuple(str(each[0].value).partition(".")[0] for each in named if each)
        if lost := sorted(
            head for head in new if not any(word in head for word in saved) and head not in model.attrs
        ):
            yield f"`{lost[0]}`", model.site
        elif not (kept or trees):
            yield "the classification head", model.site
    children = list(structure.children(model))
    is_a_librarys = kinds.effect_of(model.type) == "pretrained"
    if not (
        is_a_librarys or any(kinds.is_pretrained(each) for each in (model, *(child for _, child in children)))
    ):
        return
    for path, child in children:
        layers_in = [each for each in structure.below(child) if facts.has_trait(each.type, "has-weights")]
        is_new = (
            child.source is Source.BUILT
            and layers_in
            and not any(map(kinds.is_pretrained, structure.below(child)))
        )
        is_named = any(each and (each[1] or str(each[0].value).partition(".")[0] in path) for each in named)
        if is_new and child.site and not is_named:
            yield f"`{path}`", child.site


def _leaves_out_the_embeddings(pattern: adapter_targets.Pattern | None) -> bool:
    if not pattern:
        return False
    text, is_regex = str(pattern[0].value), pattern[1]
    return text == adapter_targets.EVERY_LINEAR if is_regex else not NAMES_EMBEDDINGS.search(text)


def _grown(m: Machine, model: Obj) -> list[Replaced]:
    """A vocabulary that has surely grown, by more than a padding token, which needs no training."""
    if any(m.file_has(facts.words("spares-tokens"), frame) for frame in m.frames):
        return []
    resizes = (
        mark for mark, target in m.history.targets(Replaced) if target is model and mark.by == "resize"
    )
    adds_tokens = any(m.file_has(facts.words("adds-tokens"), frame) for frame in m.frames)
    return [each for each in resizes if each.path <= m.path and (adds_tokens or _is_given_a_sum(each.site))]


def _is_given_a_sum(call: Site) -> bool:
    return isinstance(call, tree.Call) and any(getattr(each, "name", "") == "add" for each in call.positional)
