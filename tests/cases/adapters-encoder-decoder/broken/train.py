import torch
from torch import nn
from transformers import (
    BertGenerationConfig,
    BertGenerationDecoder,
    BertGenerationEncoder,
    EncoderDecoderModel,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    set_seed,
)
from transformers.models.bert.modeling_bert import BertOutput


class Bottleneck(nn.Module):
    def __init__(self, width, reduction):
        super().__init__()
        self.down = nn.Linear(width, width // reduction)
        self.up = nn.Linear(width // reduction, width)

    def forward(self, hidden):
        return hidden + self.up(torch.relu(self.down(hidden)))


def add_adapter(model, name, reduction=2):
    for module in list(model.modules()):
        if isinstance(module, BertOutput):
            module.adapters = nn.ModuleDict({name: Bottleneck(module.dense.out_features, reduction)})
            module.register_forward_hook(lambda layer, args, out: layer.adapters[name](out))


def train_adapter(model, name):
    model.requires_grad_(False)
    for key, param in model.named_parameters():
        if f".adapters.{name}." in key:
            param.requires_grad = True


set_seed(0)
sizes = {
    "vocab_size": 60,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 32,
}
encoder = BertGenerationEncoder(BertGenerationConfig(**sizes))
decoder = BertGenerationDecoder(BertGenerationConfig(**sizes, is_decoder=True, add_cross_attention=True))
model = EncoderDecoderModel(encoder=encoder, decoder=decoder)
model.config.decoder_start_token_id = 2
model.config.pad_token_id = 0

add_adapter(model, "plain_language")
train_adapter(model, "plain_language")

pairs = [{"input_ids": torch.randint(3, 60, (10,)), "labels": torch.randint(3, 60, (6,))} for _ in range(12)]
args = Seq2SeqTrainingArguments(
    output_dir="runs/plain",
    max_steps=3,
    per_device_train_batch_size=4,
    learning_rate=3e-4,
    save_strategy="no",
    report_to="none",
)
trainer = Seq2SeqTrainer(model=model, args=args, train_dataset=pairs)
print(trainer.train().metrics)
