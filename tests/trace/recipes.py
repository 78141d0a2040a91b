"""Correct training programs for one process, each written as its framework's users write them."""

import random
import tempfile
from functools import partial

import accelerate
import diffusers
import lightning
import peft
import sentence_transformers as st
import torch
import transformers as hf
import trl
from datasets import Dataset
from facts.support import bert_config, llama, tokenizer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from tokenizers.pre_tokenizers import Split
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from .runs import STEPS, adam, batch_loss, loop, mlp, save


def amp(run):
    """The first scale overflows, so the scaler skips some steps."""
    model = run.start(mlp().to(run.device))
    optimizer, scaler = adam(model), torch.amp.GradScaler(run.device, init_scale=2.0**19)
    steps = 0
    while steps < STEPS:
        for _ in range(2):
            with torch.autocast(run.device, torch.float16):
                loss = batch_loss(run, model) / 2
            scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        steps += bool(nn.utils.clip_grad_norm_(model.parameters(), 0.5).isfinite())
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    assert len(run.losses) > 2 * STEPS
    torch.save(scaler.state_dict(), run.folder / "scaler.pt")
    return save(run, model, optimizer)


def fused_bfloat16(run):
    model = run.start(mlp().to(run.device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0, fused=True)
    for _ in range(STEPS):
        with torch.autocast(run.device, torch.bfloat16):
            loss = batch_loss(run, model)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return save(run, model, optimizer)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.stem, self.block, self.reentrant = nn.Linear(4, 4), mlp(), reentrant

    def forward(self, x):
        return checkpoint(self.block, self.stem(x), use_reentrant=self.reentrant)


def checkpointing(run, reentrant):
    model = run.start(Checkpointed(reentrant).to(run.device))
    optimizer = adam(model)
    loop(run, model, optimizer)
    return save(run, model, optimizer)


def compiled(run, **options):
    torch.compiler.reset()
    model = run.start(mlp().to(run.device))
    optimizer = adam(model)
    loop(run, torch.compile(model, fullgraph=True, **options), optimizer)
    return save(run, model, optimizer)


def augment(rows):
    return torch.stack(rows) + torch.randn(4) * random.random()


def workers(run):
    """Each epoch starts new workers, so they inherit both of the tracer's tiers."""
    model = run.start(mlp().to(run.device))
    optimizer = adam(model)
    loader = DataLoader(
        torch.randn(STEPS, 4), 2, shuffle=True, num_workers=2, collate_fn=augment, timeout=120
    )
    for _ in range(2):
        loop(run, model, optimizer, loader)
    return save(run, model, optimizer)


def accelerator(run):
    accelerator = accelerate.Accelerator(cpu=run.device == "cpu", gradient_accumulation_steps=2)
    model = run.start(mlp().to(run.device))
    loader = DataLoader(torch.randn(4 * STEPS, 4), 2, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, adam(model), loader)
    for x in loader:
        with accelerator.accumulate(model):
            accelerator.backward(batch_loss(run, model, x))
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    accelerator.save_state(run.folder)
    return optimizer


def lightning_fit(run):
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, x, index):
            loss = batch_loss(run, self.net, x)
            self.log("loss", loss)
            return loss

        def validation_step(self, x, index):
            self.log("error", (self.net(x) - x[:, :2]).abs().mean())

        def configure_optimizers(self):
            return adam(self)

    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(
        accelerator=run.device,
        devices=1,
        max_epochs=2,
        accumulate_grad_batches=2,
        gradient_clip_val=0.5,
        **quiet,
    )
    data = torch.randn(2 * STEPS, 4)
    trainer.fit(run.start(Module()), DataLoader(data, 2, shuffle=True), DataLoader(data, STEPS))
    trainer.save_checkpoint(run.folder / "last.ckpt")
    return trainer.optimizers[0]


def diffusion(run):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [4]}
    unet = diffusers.UNet2DModel(
        4, 1, 1, **blocks, layers_per_block=1, norm_num_groups=2, attention_head_dim=2
    )
    optimizer, noising = adam(run.start(unet.to(run.device))), diffusers.DDPMScheduler(10)
    average = diffusers.EMAModel(unet.parameters())
    for images in torch.randn(STEPS, 2, 1, 4, 4, device=run.device):
        noise, times = torch.randn_like(images), torch.randint(10, (2,), device=run.device)
        predicted = unet(noising.add_noise(images, noise, times), times).sample
        run.loss(nn.functional.mse_loss(predicted, noise), predicted).backward()
        optimizer.step()
        optimizer.zero_grad()
        average.step(unet.parameters())
    diffusers.DDPMPipeline(unet, noising).save_pretrained(run.folder)
    torch.save(average.state_dict(), run.folder / "average.pt")
    return optimizer


def arguments(run, cls=hf.TrainingArguments, **keywords):
    quiet = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    training = {
        "max_steps": STEPS,
        "save_steps": STEPS,
        "learning_rate": 0.01,
        "per_device_train_batch_size": 4,
    }
    return cls(str(run.folder), use_cpu=run.device == "cpu", bf16=False, **quiet, **training, **keywords)


def fit(run, trainer):
    run.start(trainer.model)
    trainer.train()
    return trainer.optimizer


def penalising(run, cls, weight):
    """A subclass with a `compute_loss` of its own, whose penalty is on the weight of that name."""

    class Trainer(cls):
        def compute_loss(self, model, *args, **kwargs):
            penalised = next(each for name, each in model.named_parameters() if weight in name)
            return run.loss(super().compute_loss(model, *args, **kwargs), penalised)

    return Trainer


def token_rows():
    return [{"input_ids": row, "labels": row} for row in torch.randint(1, 8, (16, 5))]


def texts(*columns):
    return Dataset.from_list(
        [{name: "".join(random.sample("abcde", 3)) for name in columns} for _ in range(8)]
    )


def letters():
    splitting = tokenizer()
    splitting.backend_tokenizer.pre_tokenizer = Split("", "isolated")
    return splitting


def trainer(run):
    class Trainer(hf.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            output = model(**inputs, num_items_in_batch=num_items_in_batch)
            return run.loss(output.loss, output.logits)

    args = arguments(run, gradient_accumulation_steps=2)
    return fit(run, Trainer(llama(), args, train_dataset=token_rows()))


def lora(run):
    """B starts at zero and the first step has a rate of zero, so A has no gradient before the third."""
    model = peft.get_peft_model(llama(), peft.LoraConfig(r=2, lora_dropout=0.1, task_type="CAUSAL_LM"))
    cls = penalising(run, hf.Trainer, "lora_A")
    return fit(run, cls(model, arguments(run, warmup_steps=4), train_dataset=token_rows()))


def sft(run):
    rows = Dataset.from_dict({"input_ids": torch.randint(1, 8, (16, 5)).tolist()})
    cls, args = penalising(run, trl.SFTTrainer, "q_proj"), arguments(run, trl.SFTConfig)
    return fit(run, cls(llama(), args, train_dataset=rows, processing_class=letters()))


def dpo(run):
    rows = texts("prompt", "chosen", "rejected")
    cls, args = penalising(run, trl.DPOTrainer, "q_proj"), arguments(run, trl.DPOConfig)
    return fit(run, cls(llama(), llama(), args, train_dataset=rows, processing_class=letters()))


def grpo(run):
    def reward(completion_ids, **_):
        return [sum(ids) + random.random() for ids in completion_ids]

    args = arguments(run, trl.GRPOConfig, num_generations=4, max_completion_length=3)
    cls = penalising(run, trl.GRPOTrainer, "q_proj")
    return fit(run, cls(llama(), reward, args, train_dataset=texts("prompt"), processing_class=letters()))


def sentences(run):
    """BERT's pooler is in the optimizer and is never used, as in any such training."""

    class Loss(MultipleNegativesRankingLoss):
        def compute_loss_from_embeddings(self, embeddings, labels):
            return run.loss(super().compute_loss_from_embeddings(embeddings, labels), embeddings[0])

    with tempfile.TemporaryDirectory() as folder:
        hf.BertModel(bert_config()).save_pretrained(folder)
        letters().save_pretrained(folder)
        model = st.SentenceTransformer(folder, device=run.device, local_files_only=True)
    args, rows = arguments(run, st.SentenceTransformerTrainingArguments), texts("anchor", "positive")
    return fit(run, st.SentenceTransformerTrainer(model, args, rows, loss=Loss(model)))


RECIPES = {
    "amp": amp,
    "fused-bfloat16": fused_bfloat16,
    "reentrant-checkpoint": partial(checkpointing, reentrant=True),
    "checkpoint": partial(checkpointing, reentrant=False),
    "workers": workers,
    "accelerate": accelerator,
    "lightning": lightning_fit,
    "diffusers": diffusion,
    "trainer": trainer,
    "lora": lora,
    "sft": sft,
    "dpo": dpo,
    "grpo": grpo,
    "sentence-transformers": sentences,
}
