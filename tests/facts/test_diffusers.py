import inspect

import diffusers
import pytest
import torch
from facts.support import (
    called,
    check_schedule,
    check_warm_up,
    is_module_class,
    keyword,
    needed,
    reaches,
    trainable,
    training_state,
    with_gradient,
)

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
X = torch.ones(1, 4, 4, 4)
SMALL = {"block_out_channels": (4,), "layers_per_block": 1, "norm_num_groups": 2}


def unet():
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    return diffusers.UNet2DConditionModel(8, **SMALL, **blocks, cross_attention_dim=4, attention_head_dim=2)


def autoencoder():
    return diffusers.AutoencoderKL(4, 4, **SMALL)


def denoise(model):
    return model(X, 1, torch.ones(1, 1, 4)).sample


def stable_diffusion():
    absent = dict.fromkeys(("text_encoder", "tokenizer", "safety_checker", "feature_extractor"))
    parts = {"vae": autoencoder(), "unet": unet(), "scheduler": diffusers.DDIMScheduler()}
    return diffusers.StableDiffusionPipeline(**parts, **absent, requires_safety_checker=False)


def grad_modes_around(function):
    """The managers of grad mode with which a function is decorated."""
    while hasattr(function, "__wrapped__"):
        if factory := inspect.getclosurevars(function).nonlocals.get("ctx_factory"):
            yield type(factory.__self__)
        function = function.__wrapped__


def test_pipelines(fact):
    """A pipeline is no module. It holds its models under their keywords, and leaves them trainable."""
    assert not [name for name, cls in called(fact).items() if is_module_class(cls)]
    model = unet()
    pipeline = diffusers.DDPMPipeline(unet=model, scheduler=diffusers.DDPMScheduler())
    assert pipeline.unet is model and all(each.requires_grad for each in model.parameters())


def test_pipeline_call(fact):
    modes = []

    def callback(pipeline, step, time, tensors):
        modes.append((torch.is_grad_enabled(), torch.is_inference_mode_enabled()))
        return tensors

    keywords = {
        "num_inference_steps": 1,
        "guidance_scale": 1,
        "output_type": "pt",
        keyword(fact, "callback"): callback,
    }
    images = stable_diffusion()(prompt_embeds=torch.ones(1, 1, 4, requires_grad=True), **keywords).images
    assert not images.requires_grad
    assert modes == [(False, "inference" in fact.traits)]


def test_pipeline_call__is_without_gradients_in_every_pipeline(fact):
    """Hundreds cannot each be built, so this reads their decorators."""
    functions = {name: call for name, call in called(fact).items() if inspect.isfunction(call)}
    assert "diffusers.StableDiffusionPipeline.__call__" in functions
    others = {call for call in functions.values() if list(grad_modes_around(call)) != [torch.no_grad]}
    assert others == {diffusers.ModularPipeline.__call__}


def test_a_modular_pipeline_runs_its_blocks_without_gradients():
    modes = []

    class Block(diffusers.ModularPipelineBlocks):
        def __call__(self, components, state):
            modes.append(torch.is_grad_enabled())
            return components, state

    diffusers.ModularPipeline(Block())()
    assert modes == [False]


def is_model_class(cls):
    return is_module_class(cls) or cls is diffusers.AutoModel


def test_load_model(fact, tmp_path):
    for saved in (unet(), autoencoder()):
        saved.requires_grad_(False).save_pretrained(tmp_path)
        for name in (type(saved).__name__, "AutoModel"):
            model = called(fact)[f"diffusers.{name}.from_pretrained"](str(tmp_path))
            assert type(model) is type(saved) and all(each.requires_grad for each in model.parameters())
    assert not [name for name, load in called(fact).items() if not is_model_class(load.__self__)]


def test_models(fact):
    model, coder = unet(), autoencoder()
    assert reaches(denoise(model), model.conv_in.weight)
    assert reaches(coder(X).sample, coder.encoder.conv_in.weight)
    assert not [name for name, cls in called(fact).items() if not is_module_class(cls)]


def test_schedules(fact):
    values = {"name": "constant", "num_warmup_steps": 1, "num_training_steps": 4, "step_rules": "1:2,0.5"}
    assert {"diffusers.get_scheduler", "diffusers.get_constant_schedule"} <= set(called(fact))
    for make in called(fact).values():
        check_schedule(lambda optimizer, make=make: make(optimizer=optimizer, **needed(make, values)))


def test_checkpointing(fact):
    """Its checkpoints are not reentrant, so blocks learn though no input requires grad."""
    for name in fact.methods:
        model = unet().requires_grad_(False).train()
        model.mid_block.resnets.requires_grad_(True)
        before = training_state(model)
        try:
            getattr(model, name)()
        except (ModuleNotFoundError, ValueError):  # xformers needs its package, and a CUDA device
            assert "xformers" in name
        assert training_state(model) == before, name
        assert model.is_gradient_checkpointing == ("checkpointing" in name)
        denoise(model).sum().backward()
        assert with_gradient(model) == trainable(model), name


def test_optimizer_of_a_named_schedule(fact):
    check_warm_up(fact)


def test_optimizers_of_schedules(fact):
    check_warm_up(fact)


def test_length_of_a_named_schedule(fact):
    check_warm_up(fact)


def test_lengths_of_schedules(fact):
    check_warm_up(fact)


def test_processors(fact):
    for name in fact.methods:
        model = unet().requires_grad_(False)
        getattr(model, name)(diffusers.models.attention_processor.IPAdapterAttnProcessor2_0(4, 4))
        assert trainable(model), name
