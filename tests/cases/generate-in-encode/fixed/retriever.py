import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import MistralConfig, MistralForCausalLM


class DenseRetriever(nn.Module):
    def __init__(self, lm, temperature=0.05):
        super().__init__()
        self.lm = lm
        self.temperature = temperature

    @classmethod
    def build(cls, rank):
        config = MistralConfig(
            vocab_size=64,
            hidden_size=16,
            intermediate_size=32,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=2,
            pad_token_id=0,
        )
        lora = LoraConfig(task_type="CAUSAL_LM", r=rank, target_modules=["q_proj", "v_proj"])
        return cls(get_peft_model(MistralForCausalLM(config), lora))

    def encode(self, ids):
        mask = ids.ne(0).long()
        output = self.lm(input_ids=ids, attention_mask=mask, output_hidden_states=True)
        states = output.hidden_states[-1]
        return F.normalize(states[:, -1], dim=-1)

    def expand_query(self, ids, extra_tokens=3):
        return self.lm.generate(input_ids=ids, attention_mask=ids.ne(0).long(), max_new_tokens=extra_tokens)

    def forward(self, query, passage):
        scores = self.encode(query) @ self.encode(passage).T / self.temperature
        loss = F.cross_entropy(scores, torch.arange(len(scores), device=scores.device))
        return {"loss": loss, "scores": scores}
