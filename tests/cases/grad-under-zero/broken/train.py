import torch
import toy
from transformers import AutoModelForCausalLM, HfArgumentParser, Trainer, TrainingArguments

NEW_TOKEN = 47


class TokenTrainer(Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        model.train()
        batch = self._prepare_inputs(inputs)
        with self.compute_loss_context_manager():
            loss = self.compute_loss(model, batch)
        self.accelerator.backward(loss)
        for weight in self.model.get_input_embeddings().parameters():
            others = torch.arange(weight.grad.shape[0]) != NEW_TOKEN
            weight.grad[others] = 0
        return loss.detach()


checkpoint = toy.write_checkpoint("base")
(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
model = AutoModelForCausalLM.from_pretrained(checkpoint)

model.requires_grad_(False)
for p in model.get_input_embeddings().parameters():
    p.requires_grad = True

examples = toy.corpus()
for example in examples:
    example["input_ids"][0] = NEW_TOKEN

trainer = TokenTrainer(model=model, args=args, train_dataset=examples)
trainer.train()
