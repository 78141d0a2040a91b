import pytest
import torch
from facts.support import (
    called,
    distinct,
    half_trained,
    keyword,
    mlp,
    needed,
    trainable,
    training_state,
)
from ignite import distributed, handlers
from ignite.engine import Engine, EventEnum, Events
from torch import nn

from gradlint.analysis.libraries.engines import ENDINGS, EVENTS

BATCHES = [(torch.ones(4), torch.ones(1))] * 2


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1.0)


def idle():
    return Engine(lambda engine, batch: None)


def test_engine(fact):
    """It calls the function only once it runs, with itself and a batch, and leaves grad mode alone."""
    for cls in distinct(fact).values():
        seen = []
        engine = cls(lambda *given, seen=seen: seen.append((*given, torch.is_grad_enabled())))
        assert not seen
        engine.run([1, 2])
        assert seen == [(engine, 1, True), (engine, 2, True)]


def test_supervised_trainer(fact):
    """At each batch it clears, passes the batch through the functions in turn, back-propagates and steps."""
    for create in distinct(fact).values():
        model = nn.Linear(4, 1).eval()
        before = model.bias.item()
        functions = {
            keyword(fact, "prepare"): lambda batch, **_: (batch[0], batch[1] * 2),
            keyword(fact, "forward"): lambda model, x: model(x) * 3,
            keyword(fact, "transform"): lambda output: output * 5,
        }
        create(model, sgd(model), lambda output, target: output @ target, **functions).run(BATCHES)
        assert model.training and model.bias.grad == 30
        assert model.bias.item() == pytest.approx(before - 60, abs=1e-4)


def test_supervised_evaluator(fact):
    for create in distinct(fact).values():
        model = half_trained()
        before = training_state(model)
        create(model).run(BATCHES)
        assert training_state(model) == before


def test_run(fact):
    for run in distinct(fact).values():
        seen = []
        engine = Engine(lambda engine, batch, seen=seen: seen.append("batch"))
        for name in EVENTS:
            engine.add_event_handler(getattr(Events, name), seen.append, name)
        run(engine, [1, 2], max_epochs=2)
        epoch = [EVENTS[1], *[EVENTS[2], "batch", EVENTS[3]] * 2, EVENTS[4]]
        assert seen == [EVENTS[0], *epoch * 2, EVENTS[5]]


@pytest.mark.parametrize(
    ("name", "end"), list(zip(ENDINGS, [Engine.terminate, Engine.interrupt, lambda _: 1 / 0], strict=True))
)
def test_run__goes_no_further_after_an_ending(name, end):
    engine, seen = Engine(lambda engine, batch: end(engine)), []
    engine.add_event_handler(getattr(Events, name), lambda *_: seen.append(name))
    assert engine.run([1, 2]).iteration == 1 and seen == [name]


def test_add_handler(fact):
    """A handler gets the engine only if it has a parameter to spare."""
    for add in distinct(fact).values():
        engine, seen = idle(), []
        add(engine, Events.STARTED, lambda first, *, into: into.append([first]), 1, into=seen)
        add(engine, Events.STARTED, lambda first, second, *, into: into.append([first, second]), 1, into=seen)
        add(engine, Events.ITERATION_COMPLETED(every=2), lambda *given, into: into.append(given), into=seen)
        engine.run([1, 2, 3])
        assert seen == [[1], [engine, 1], (engine,)]


def test_on(fact):
    for on in distinct(fact).values():
        engine, seen = idle(), []

        def handler(engine, into):
            into.append(engine)

        assert on(engine, Events.COMPLETED, seen)(handler) is handler
        engine.run([1])
        assert seen == [engine]


def test_fire_event(fact):
    class Own(EventEnum):
        ONE = "one"
        OTHER = "other"

    for fire in distinct(fact).values():
        engine, seen = idle(), []
        engine.register_events(*Own)
        for event in Own:
            engine.add_event_handler(event, seen.append, event.value)
        engine.run([1])
        fire(engine, Own.OTHER)
        assert seen == ["other"]


def test_handlers(fact, tmp_path):
    """None of them steps, clears or freezes, when it is made or when its engine runs."""
    for name, cls in distinct(fact).items():
        model, engine = half_trained(), idle()
        optimizer, before = sgd(model), training_state(model)
        given = {"model": model, "optimizer": optimizer, "to_save": {"model": model, "optimizer": optimizer}}
        given |= {"save_handler": str(tmp_path / name), "dirname": tmp_path / name, "param_name": "lr"}
        given |= {"milestones_values": [(0, 1.0)], "start_value": 1, "end_value": 0, "cycle_size": 2}
        given |= {"lr_scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1), "metric_name": "loss"}
        handler = cls(**needed(cls, given))
        if cls is handlers.EMAHandler:
            handler.attach(engine)
        else:
            saved = [given["to_save"]] * (cls is handlers.ModelCheckpoint)
            engine.add_event_handler(Events.ITERATION_COMPLETED, handler, *saved)
        engine.run([1, 2])
        assert training_state(model) == before, name


def test_save_model(fact, tmp_path):
    for call in distinct(fact).values():
        model = half_trained()
        before = training_state(model)
        call(handlers.ModelCheckpoint(tmp_path), idle(), {"model": model, "optimizer": sgd(model)})
        assert training_state(model) == before and list(tmp_path.iterdir())


def test_load(fact):
    saved = mlp()
    for load in called(fact).values():
        model = half_trained()
        weight = model[0].weight
        load({"model": model}, {"model": saved.state_dict()}, **{keyword(fact, "strict"): False})
        assert weight.equal(saved[0].weight) and trainable(model) == {"1.weight", "1.bias"}


def test_auto_model(fact):
    for wrap in distinct(fact).values():
        model = half_trained()
        before = training_state(model)
        assert training_state(wrap(model)) == before


def test_auto_optim(fact):
    for wrap in distinct(fact).values():
        assert wrap(optimizer := sgd(mlp())) is optimizer


def test_parallel(fact):
    for cls in distinct(fact).values():
        with (made := cls()) as entered:
            assert entered is made and torch.is_grad_enabled()


def test_parallel_run(fact):
    for run in distinct(fact).values():
        seen = []
        with distributed.Parallel() as parallel:
            run(parallel, lambda *given, into: into.append(given), "settings", into=seen)
        assert seen == [(0, "settings")]
