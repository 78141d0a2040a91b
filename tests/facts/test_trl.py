from pathlib import Path

import peft
import transformers as hf
import trl
from datasets import Dataset
from facts.configured import DATACLASS, check
from facts.support import IDS, called, llama, loads_partitioned, on_one_rank, settings, tokenizer, zero_config

pytestmark = on_one_rank


def test_trainers(fact):
    assert all(issubclass(cls, hf.Trainer) for cls in called(fact).values())


def test_trainers_of_one_model(fact):
    test_trainers(fact)
    model, trained = llama(), []

    class Callback(hf.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            trained.extend(name for name, each in model.named_parameters() if each.grad is not None)

    trl.SFTTrainer(
        model,
        settings(trl.SFTConfig),
        train_dataset=Dataset.from_dict({"input_ids": IDS.tolist()}),
        processing_class=tokenizer(),
        callbacks=[Callback()],
        peft_config=peft.LoraConfig(target_modules=["q_proj"]),
    ).train()
    assert trained and all("q_proj.lora_" in name for name in trained)


def test_configs(fact):
    llama().save_pretrained(".")
    for name, cls in called(fact).items():
        assert not loads_partitioned(), name
        _alive = settings(cls, deepspeed=zero_config(3))
        assert loads_partitioned(), name
        hf.integrations.deepspeed.unset_hf_deepspeed_config()


def test_parser(fact):
    llama().save_pretrained(".")
    Path("zero.json").write_text('{"train_batch_size": 1, "zero_optimization": {"stage": 3}}')
    for name in fact.methods:
        _alive = getattr(trl.TrlParser([trl.SFTConfig]), name)(
            ["--deepspeed", "zero.json", "--bf16", "false"]
        )
        assert loads_partitioned()


def test_argument_parser(tmp_path, monkeypatch):
    program = """from trl import TrlParser
(a,) = TrlParser(Options).parse_args_and_config()
probe.show(a.model_name, a.rank, a.frozen, a.tied)"""
    files = {"a.yaml": "model_name: a\nrank: 4\nfrozen: true"}
    check(tmp_path, monkeypatch, DATACLASS + program, "--rank 8 --config a.yaml", files)
