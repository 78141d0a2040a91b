"""What is particular to the callback for Trainer."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
import trl
from datasets import Dataset
from facts.support import llama, tokenizer

import gradlint
from gradlint.integrations.transformers import GradlintCallback

from . import jobs
from .jobs import DEAD_TERM, NAN, Net, lines, weights

pytestmark = [pytest.mark.usefixtures("job"), pytest.mark.filterwarnings("ignore")]


def test_the_example_in_the_manual():
    made = jobs.trainer(Net(NAN))
    names = {"model": made.model, "args": made.args, "dataset": made.train_dataset}
    with pytest.raises(gradlint.TrainingStopped, match="GL111"):
        exec(jobs.example("callbacks.md", "integrations.transformers"), {"Trainer": type(made), **names})


def sft(*callbacks, kind=trl.SFTTrainer):
    torch.manual_seed(0)
    rows = Dataset.from_dict({"input_ids": torch.randint(1, 8, (16, 5)).tolist()})
    quiet = {"report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False, "save_strategy": "no"}
    args = trl.SFTConfig(
        "out", use_cpu=True, bf16=False, max_steps=6, logging_steps=2, warmup_steps=2, **quiet
    )
    adapters = peft.LoraConfig(target_modules=["q_proj"])
    return kind(llama(), args, None, rows, None, tokenizer(), callbacks=list(callbacks), peft_config=adapters)


def test_sft_with_lora_has_the_same_weights_and_logs(capsys):
    ends = []
    for callbacks in ([], [GradlintCallback("warning")]):
        (trainer := sft(*callbacks)).train()
        *history, closing = trainer.state.log_history
        printed = [
            line for line in capsys.readouterr().out.splitlines() if "'loss'" in line or "gradlint" in line
        ]
        ends.append((weights(trainer.model), history, list(closing), printed))
    assert ends[0] == ends[1] and len(printed) == 3 and "mean_token_accuracy" in history[1]


def test_sft_with_a_dead_term():
    class Penalising(trl.SFTTrainer):
        def compute_loss(self, model, *args, **kwargs):
            penalty = sum(each.detach().square().sum() for each in model.parameters() if each.requires_grad)
            return super().compute_loss(model, *args, **kwargs) + penalty

    with pytest.raises(gradlint.TrainingStopped) as caught:
        sft(GradlintCallback("warning"), kind=Penalising).train()
    ((code, line),) = lines(caught.value.findings)
    assert code == "GL101" and line.startswith("penalty = ")


def test_a_callback_that_is_added_later_and_a_second_train(capsys):
    trainer = jobs.trainer(Net())
    trainer.train()
    trainer.add_callback(GradlintCallback)
    trainer.evaluate()
    for _ in range(2):
        trainer.optimizer = trainer.lr_scheduler = None
        trainer.train()
    assert capsys.readouterr().err.count("No fault found") == 2


def test_a_layer_that_the_given_optimizer_lacks():
    net = Net()
    optimizer = torch.optim.SGD(net.body.parameters(), 0.1)
    with pytest.raises(gradlint.TrainingStopped, match=r"GL302.*`head`"):
        jobs.trainer(net, GradlintCallback("warning"), optimizers=(optimizer, None)).train()


@pytest.mark.parametrize("strategy", ["epoch", "best"])
def test_other_checkpoints_are_guarded_too(strategy):
    best = {"eval_strategy": "epoch", "metric_for_best_model": "runtime"} if strategy == "best" else {}
    with pytest.raises(gradlint.TrainingStopped, match="after step 10"):
        jobs.trainer(
            Net(NAN, from_step=9), GradlintCallback(), steps=30, save_strategy=strategy, **best
        ).train()
    assert not list(Path("out").glob("checkpoint-*"))


def test_a_trainer_with_a_loop_of_its_own_is_refused():
    class Own(transformers.Trainer):
        def train(self):
            self.callback_handler.on_train_begin(self.args, self.state, self.control)

    with pytest.raises(RuntimeError, match="gradlint run"):
        Own(Net(), jobs.trainer(Net()).args, callbacks=[GradlintCallback()]).train()


def test_mlflow_has_a_stopped_job_as_failed(mlflow_store):
    with pytest.raises(gradlint.TrainingStopped):
        jobs.trainer(Net(NAN), GradlintCallback(), report_to="mlflow").train()
    status, metrics, text = jobs.mlflow_run(mlflow_store)
    assert (status, metrics["gradlint/errors"], metrics["gradlint/GL111"]) == ("FAILED", 1, 1) and NAN in text


def test_mlflow_gets_the_last_word_in_the_same_run(mlflow_store):
    jobs.trainer(Net(DEAD_TERM), GradlintCallback(), report_to="mlflow").train()
    status, metrics, text = jobs.mlflow_run(mlflow_store)
    assert (status, metrics["gradlint/warnings"]) == ("FINISHED", 1) and "6 optimizer steps" in text


def test_wandb(offline_wandb):
    jobs.trainer(Net(DEAD_TERM), GradlintCallback(), report_to="wandb").train()
    summary = offline_wandb.summary
    assert summary["train/gradlint/GL101"] == 1 and DEAD_TERM in summary["train/gradlint/findings"]
