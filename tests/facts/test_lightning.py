import importlib
from types import SimpleNamespace

import deepspeed
import lightning
import pytest
import torch
from facts.support import (
    called,
    half_trained,
    is_installed,
    is_module_class,
    keyword,
    live,
    member_names,
    on_one_rank,
    on_two_ranks,
    reaches,
    trainable,
    training_state,
    zero_config,
)
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, StrategyRegistry
from torch import nn

from gradlint.analysis.libraries import strategies

pytestmark = pytest.mark.filterwarnings("ignore")
BATCHES = torch.utils.data.DataLoader([torch.ones(4)])
PACKAGES = ["lightning", "pytorch_lightning"]
OFF = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
QUIET = {"accelerator": "cpu", "max_epochs": 1, **dict.fromkeys(OFF, False)}


@pytest.fixture(params=PACKAGES)
def package(request):
    return importlib.import_module(request.param)


@pytest.fixture
def trainer(package, tmp_path):
    return package.Trainer(**QUIET, devices=1, default_root_dir=tmp_path)


def module(package, **members):
    members.setdefault("training_step", lambda self, batch: self.layer(batch).sum())
    members.setdefault("configure_optimizers", lambda self: torch.optim.SGD(self.parameters(), lr=0.1))
    made = type("Model", (package.LightningModule,), members)()
    made.layer = nn.Linear(4, 1)
    return made


def with_gradient(model):
    return {name for name, each in model.layer.named_parameters() if each.grad is not None}


def test_module(fact):
    assert all(map(is_module_class, called(fact).values()))


def test_finetuning(fact):
    for name, callback in called(fact).items():
        body, head = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)
        optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
        callback.unfreeze_and_add_param_group(body, optimizer)
        assert body.weight.requires_grad and optimizer.param_groups[1]["params"][0] is body.weight, name


def test_fit(package, trainer):
    model = module(package)
    before = model.layer.bias.item()
    trainer.fit(model, BATCHES)
    assert model.layer.bias.item() == pytest.approx(before - 0.1, abs=1e-6)


@pytest.mark.parametrize("in_dict", [False, True])
def test_training_step(package, trainer, in_dict):
    def training_step(self, batch, index):
        assert batch.shape == (1, 4) and index == 0
        loss = self.layer.bias.sum()
        return {"other": self.layer.weight.sum(), "loss": loss} if in_dict else loss

    model = module(package, training_step=training_step)
    trainer.fit(model, BATCHES)
    assert with_gradient(model) == {"bias"}


def test_manual_backward(fact, package, trainer):
    def training_step(self, batch):
        for name in fact.methods:
            getattr(self, name)(self.layer.bias.sum())
        return self.layer.weight.sum()  # not back-propagated

    model = module(package, training_step=training_step, automatic_optimization=False)
    trainer.fit(model, BATCHES)
    assert with_gradient(model) == {"bias"}


def test_evaluation(fact, package, trainer):
    loops = {"validation_step": trainer.validate, "test_step": trainer.test, "predict_step": trainer.predict}
    modes = []
    for pattern in fact.calls:
        hook = pattern.rpartition(".")[2]
        model = module(
            package, **{hook: lambda own, *_: modes.append(torch.is_grad_enabled() or own.training)}
        )
        loops[hook](model, BATCHES)
        assert model.training or hook == "predict_step"
    assert modes == [False] * len(fact.calls)


@pytest.mark.parametrize("settings", [{}, {"inference_mode": False}])
def test_evaluation_loops(fact, package, settings, tmp_path):
    """A loop's step and its `on_..._epoch_end` run in inference mode, unless that is switched off."""
    trainer, modes = package.Trainer(**QUIET, **settings, default_root_dir=tmp_path), []
    for loop in member_names(fact):
        stage = loop.replace("validate", "validation")
        names = f"{stage}_step", f"on_{stage}_epoch_end"
        hooks = dict.fromkeys(names, lambda *_: modes.append(torch.is_inference_mode_enabled()))
        getattr(trainer, loop)(module(package, **hooks), BATCHES)
    assert modes == [not settings] * 2 * len(fact.calls)


def test_old_evaluation_loops(fact, package):
    """Inference mode came with release 1.7."""
    modes = []
    model = module(package, test_step=lambda *_: modes.append(torch.is_inference_mode_enabled()))
    package.Trainer(**QUIET).test(model, BATCHES)
    assert modes == [not is_installed(fact)]


def test_avoids_inference_mode(fact, package):
    """None of these runs on a CPU, so Lightning's own wrapper of its loops is asked about each."""
    base = "lightning.pytorch" if package is lightning else package.__name__
    offered, accelerators, loops = (
        importlib.import_module(f"{base}.{name}")
        for name in ("strategies", "accelerators", "loops.utilities")
    )
    registered = {
        "fsdp": offered.StrategyRegistry["fsdp"]["strategy"],
        "fsdp_cpu_offload": offered.StrategyRegistry["fsdp_cpu_offload"]["strategy"],
        "tpu": accelerators.AcceleratorRegistry["tpu"]["accelerator"],
        "xla": offered.StrategyRegistry["xla"]["strategy"],
    }
    ask = loops._no_grad_context(lambda _: torch.is_inference_mode_enabled())
    for name in (*fact.attributes, "DDPStrategy"):
        cls = registered.get(name) or getattr(offered, name, None) or getattr(accelerators, name)
        cls = accelerators.XLAAccelerator if cls is offered.XLAStrategy else cls  # it takes no other
        loop, chosen = package.Trainer(**QUIET).test_loop, object.__new__(cls)
        loop.trainer = SimpleNamespace(strategy=chosen, accelerator=chosen)
        assert ask(loop) == (name not in fact.attributes), name


@on_two_ranks
def test_avoids_inference_mode__between_cpu_processes():
    modes = []
    model = module(lightning, test_step=lambda *_: modes.append(torch.is_inference_mode_enabled()))
    lightning.Trainer(**QUIET, devices=2, strategy="ddp").test(model, BATCHES)
    assert modes == [False]


def test_training_step__may_train_by_itself(package, trainer):
    def training_step(self, batch):
        self.layer.bias.sum().backward()
        self.optimizers().optimizer.step()

    model = module(package, training_step=training_step)
    nn.init.zeros_(model.layer.bias)
    trainer.fit(model, BATCHES)
    assert model.layer.bias.item() == pytest.approx(-0.1)


def test_save_checkpoint(fact, package, trainer, tmp_path):
    model = module(package)
    trainer.fit(model, BATCHES)
    for name in fact.methods:
        getattr(trainer, name)(tmp_path / name)
        assert torch.equal(torch.load(tmp_path / name)["state_dict"]["layer.bias"], model.layer.bias)
        assert with_gradient(model) == {"weight", "bias"}


@pytest.mark.parametrize("count", [1, 2])
def test_optimizers(fact, package, trainer, count):
    """It gives what `configure_optimizers` made: one by itself, several as a list."""
    made, seen = [], []

    def configure_optimizers(self):
        made.extend(torch.optim.SGD([each], lr=0.1) for each in list(self.parameters())[:count])
        return made

    def training_step(self, batch):
        seen.extend(getattr(self, name)() for name in member_names(fact))

    members = {"training_step": training_step, "configure_optimizers": configure_optimizers}
    trainer.fit(module(package, **members, automatic_optimization=False), BATCHES)
    (given,) = seen
    assert [each.optimizer for each in (given if count > 1 else [given])] == made


@on_two_ranks
@pytest.mark.parametrize("library", PACKAGES)
def test_all_gather(fact, library):
    package, seen = importlib.import_module(library), []

    def training_step(self, batch):
        x = live(1)
        for name in member_names(fact):
            for gathered in (getattr(self, name)(x * 2), getattr(self, name)(x * 2, None, True)):
                seen.append((len(gathered), reaches(gathered, x)))
        return self.layer(batch).sum()

    trainer = package.Trainer(**QUIET, devices=2, strategy="ddp")
    trainer.fit(module(package, training_step=training_step), BATCHES)
    assert seen == [(2, False), (2, True)]


def test_bookkeeping(fact, package, trainer):
    done = []

    def training_step(self, batch):
        loss, before = self.layer.bias.sum(), training_state(self)
        arguments = {
            "log": ("loss", loss),
            "log_dict": ({"other": loss},),
            "save_hyperparameters": ({"a": 1},),
            "print": (loss,),
        }
        done.extend(getattr(self, name)(*arguments[name]) for name in member_names(fact))
        assert training_state(self) == before
        return loss

    model = module(package, training_step=training_step)
    trainer.fit(model, BATCHES)
    assert done == [None] * len(fact.calls)
    assert with_gradient(model) == {"bias"}


def test_trainer(fact):
    for name, cls in called(fact).items():
        package, seen = importlib.import_module(name.partition(".")[0]), []
        callback = type(
            "Callback", (package.Callback,), {"on_train_end": lambda *_, seen=seen: seen.append(1)}
        )
        cls(**QUIET, devices=1, **{keyword(fact, "callbacks"): [callback()]}).fit(module(package), BATCHES)
        assert seen == [1], name


def progress(model):
    """The gradient of a bias that starts at 0, and its value."""
    bias = model.layer.bias
    return None if bias.grad is None else bias.grad.item(), bias.item()


def progress_in_hooks(fact, package, trainer):
    seen = []
    model = module(
        package, **dict.fromkeys(member_names(fact), lambda self, *_, **__: seen.append(progress(self)))
    )
    nn.init.zeros_(model.layer.bias)
    trainer.fit(model, BATCHES)
    return seen


def progress_in_callbacks(fact, package, trainer):
    model, seen = module(package), []

    def hook(self, *arguments):
        seen.append(progress(arguments[fact.receives.index("model")]))

    nn.init.zeros_(model.layer.bias)
    trainer.callbacks.append(type("Callback", (package.Callback,), dict.fromkeys(member_names(fact), hook))())
    trainer.fit(model, BATCHES)
    return seen


def test_before_forward(fact, package, trainer):
    assert progress_in_hooks(fact, package, trainer) == [(None, 0)] * len(fact.calls)


def test_callback_before_forward(fact, package, trainer):
    assert progress_in_callbacks(fact, package, trainer) == [(None, 0)] * len(fact.calls)


def test_after_backward(fact, package, trainer):
    """Each runs when there is a gradient, and before the step."""
    assert progress_in_hooks(fact, package, trainer) == [(1, 0)] * len(fact.calls)


def test_callback_after_backward(fact, package, trainer):
    assert progress_in_callbacks(fact, package, trainer) == [(1, 0)] * len(fact.calls)


def test_after_step(fact, package, trainer):
    assert progress_in_hooks(fact, package, trainer) == [(1, pytest.approx(-0.1))] * len(fact.calls)


def test_callback_after_step(fact, package, trainer):
    assert progress_in_callbacks(fact, package, trainer) == [(1, pytest.approx(-0.1))] * len(fact.calls)


def by_hand(package, trainer, step):
    """Fit with an optimizer for the weight, and another for a bias that starts at 0."""
    members = {"training_step": lambda self, batch: step(self, *self.optimizers())}
    members["configure_optimizers"] = lambda self: [
        torch.optim.SGD([each], 0.1) for each in self.parameters()
    ]
    model = module(package, **members, automatic_optimization=False)
    nn.init.zeros_(model.layer.bias)
    trainer.fit(model, BATCHES)
    return model


def test_manual_backward__steps_nothing(package, trainer):
    model = by_hand(package, trainer, lambda self, *_: self.manual_backward(self.layer.bias.sum()))
    assert progress(model) == (1, 0)


def test_toggle(fact, package, trainer):
    """It freezes what the other optimizers hold, and a second one does not undo the first."""
    (name,), seen = member_names(fact), []

    def step(self, *optimizers):
        for optimizer in optimizers:
            getattr(self, name)(optimizer)
            seen.append(trainable(self.layer))

    by_hand(package, trainer, step)
    assert seen == [{"weight"}, set()]


def test_untoggle(package, trainer):
    seen = []

    def step(self, first, second):
        self.toggle_optimizer(first)
        self.untoggle_optimizer(first)
        with self.toggled_optimizer(second):
            seen.append(trainable(self.layer))
        seen.append(trainable(self.layer))

    by_hand(package, trainer, step)
    assert seen == [{"bias"}, {"weight", "bias"}]


def test_clip(fact, package, trainer):
    """It clips what one optimizer holds."""

    def step(self, first, second):
        self.manual_backward(self.layer(torch.ones(4)).sum())
        for name in member_names(fact):
            getattr(self, name)(second, 0.5, "value")

    model = by_hand(package, trainer, step)
    assert progress(model) == (0.5, 0) and (model.layer.weight.grad == 1).all()


def test_schedulers(fact, package, trainer):
    """Their step changes no weight, and clears no gradient."""

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]

    def training_step(self, batch):
        self.manual_backward(self.layer.bias.sum())
        for name in member_names(fact):
            getattr(self, name)().step()

    members = {"training_step": training_step, "configure_optimizers": configure_optimizers}
    model = module(package, **members, automatic_optimization=False)
    nn.init.zeros_(model.layer.bias)
    trainer.fit(model, BATCHES)
    assert progress(model) == (1, 0)


def test_manual_schedulers(fact, package, trainer):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        self.schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        return [optimizer], [self.schedule]

    def training_step(self, batch):
        self.manual_backward(self.layer.bias.sum())
        self.optimizers().step()

    members = {"training_step": training_step, "configure_optimizers": configure_optimizers}
    model = module(package, **members, automatic_optimization=False)
    trainer.fit(model, BATCHES)
    assert all(getattr(model, name)() is model.schedule for name in member_names(fact))
    assert all(getattr(trainer, name)[0].scheduler is model.schedule for name in fact.attributes)
    assert model.schedule.last_epoch == 0


@on_two_ranks
def test_rank(fact):
    trainer = lightning.Trainer(**QUIET, devices=2, strategy="ddp")
    trainer.fit(module(lightning), BATCHES)
    assert [getattr(trainer, name) for name in fact.attributes] == [torch.distributed.get_rank() == 0]


def test_deepspeed_strategy(fact):
    """The stage is 2 unless it is given, and a configuration overrides it."""
    for name, cls in called(fact).items():
        given = {keyword(fact, "config"): zero_config(1), keyword(fact, "stage"): 3}
        made = cls(), cls(**{keyword(fact, "stage"): 3}), cls(**given)
        assert [each.config["zero_optimization"]["stage"] for each in made] == [
            strategies.DEFAULT_STAGE,
            3,
            1,
        ]
        assert "zero_optimization" not in cls(**{keyword(fact, "enabled"): False}).config, name


def test_deepspeed_strategy__and_fsdp_by_name():
    for name, entry in StrategyRegistry.items():
        named = strategies.DEEPSPEED.fullmatch(name)
        assert bool(named) == (entry["strategy"] is DeepSpeedStrategy), name
        assert bool(strategies.FSDP.fullmatch(name)) == (entry["strategy"] is FSDPStrategy), name
        if named:
            stage = StrategyRegistry.get(name).config["zero_optimization"]["stage"]
            assert stage == int(named[1] or strategies.DEFAULT_STAGE), name


class DeepSpeedOnCpu(DeepSpeedStrategy):
    """Lightning asks for a GPU, which DeepSpeed itself does without."""

    def setup_environment(self):
        pass

    def _setup_model_and_optimizer(self, model, optimizer, lr_scheduler=None):
        engine, optimizer, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=self.config)
        return engine, optimizer


@on_one_rank
def test_deepspeed_strategy__at_stage_3():
    """Weights are whole in `configure_optimizers` and in a step, and empty in other hooks and afterwards."""
    seen = {}

    def configure_optimizers(self):
        seen["configure"] = self.layer.weight.numel()
        return torch.optim.AdamW(self.parameters())

    def training_step(self, batch):
        seen["step"] = self.layer.weight.numel()
        return self.layer(batch).sum()

    model = module(
        lightning,
        configure_optimizers=configure_optimizers,
        training_step=training_step,
        on_train_start=lambda self: seen.update(start=self.layer.weight.numel()),
        on_after_backward=lambda self: seen.update(gradient=self.layer.weight.grad),
        on_train_batch_end=lambda self, *_: seen.update(end=self.layer.weight.numel()),
    )
    config = {**zero_config(3), "train_micro_batch_size_per_gpu": 1}
    lightning.Trainer(**QUIET, devices=1, strategy=DeepSpeedOnCpu(config=config)).fit(model, BATCHES)
    assert seen == {"configure": 4, "start": 0, "step": 4, "gradient": None, "end": 0}
    assert not model.state_dict()["layer.weight"].numel()


def test_fsdp_strategy(fact):
    """It shards, and keeps the original parameters, unless it is told otherwise."""
    for name, cls in called(fact).items():
        usual = cls()
        other = cls(**{keyword(fact, "strategy"): "NO_SHARD", keyword(fact, "keeps-parameters"): False})
        assert [each.sharding_strategy.name for each in (usual, other)] == ["FULL_SHARD", "NO_SHARD"], name
        assert [each.kwargs["use_orig_params"] for each in (usual, other)] == [True, False], name


def fabric():
    return lightning.Fabric(accelerator="cpu", devices=1)


def test_fabric(fact):
    """Making one changes nothing in a model, or in grad mode."""
    model = half_trained()
    before = training_state(model)
    for cls in called(fact).values():
        assert not isinstance(cls(accelerator="cpu", devices=1), nn.Module)
        assert training_state(model) == before


def test_fabric_backward(fact):
    """It neither steps nor clears."""
    for backward in called(fact).values():
        running, layer = fabric(), nn.Linear(4, 1)
        wrapper, _ = running.setup(layer, torch.optim.SGD(layer.parameters()))
        before = layer.bias.item()
        for total in (1, 2):
            backward(running, wrapper(torch.ones(4)))
            assert (layer.bias.grad, layer.bias) == (total, before)


def test_fabric_setup(fact):
    """It returns a wrapper for each argument, which holds the same parameters."""
    for name, setup in called(fact).items():
        layer = nn.Linear(4, 1)
        optimizer, before = torch.optim.SGD(layer.parameters(), lr=1.0), layer.bias.item()
        if name.endswith("module"):
            wrapper = setup(fabric(), layer)
        elif name.endswith("optimizers"):
            wrapper, optimizer = layer, setup(fabric(), optimizer)
        else:
            wrapper, optimizer = setup(fabric(), layer, optimizer)
        wrapper(torch.ones(4)).backward()
        optimizer.step()
        assert getattr(wrapper, "module", wrapper) is layer, name
        assert layer.bias.item() == pytest.approx(before - 1, abs=1e-6), name


def test_fabric_setup__returns_a_scheduler_last(fact):
    layer = nn.Linear(4, 1)
    schedule = torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.SGD(layer.parameters()), 1)
    assert fabric().setup(layer, optimizer, **{keyword(fact, "last"): schedule})[2] is schedule


def test_fabric_setup_module(fact):
    test_fabric_setup(fact)


def test_fabric_backward__passes_its_arguments_on(fact):
    loss = live().square().sum()
    fabric().backward(loss, *[None] * (fact.roles["retains"][0] - 1), True)
    loss.backward()


def test_manual_backward__passes_its_arguments_on(fact, package, trainer):
    def training_step(self, batch):
        loss = self.layer(batch).square().sum()
        self.manual_backward(loss, *[None] * (fact.roles["retains"][0] - 1), True)
        self.manual_backward(loss)

    model = module(package, training_step=training_step, automatic_optimization=False)
    trainer.fit(model, BATCHES)
    assert with_gradient(model)
