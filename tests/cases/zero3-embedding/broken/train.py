from dataclasses import dataclass

import torch
import toy
import transformers


@dataclass
class RunArguments(transformers.TrainingArguments):
    prompt_length: int = 6


checkpoint = toy.write_checkpoint("base")
(args,) = transformers.HfArgumentParser(RunArguments).parse_args_into_dataclasses()

config = transformers.AutoConfig.from_pretrained(checkpoint)
model = transformers.AutoModelForCausalLM.from_pretrained(checkpoint, config=config)

embedding = model.get_input_embeddings()
print(embedding, embedding.num_embeddings, embedding.weight.dtype)
prompt = torch.arange(args.prompt_length, device=embedding.weight.device)[None]
print("table", embedding.weight.shape)
vectors = embedding(prompt)
print("prompt", vectors.shape)

trainer = transformers.Trainer(model=model, args=args, train_dataset=toy.corpus())
trainer.train()
