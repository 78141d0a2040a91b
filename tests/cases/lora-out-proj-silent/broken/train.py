import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from towers import ScanReportModel


def build_model():
    config = LoraConfig(
        r=4,
        lora_alpha=8,
        target_modules=["out_proj", "fc1"],
    )
    return get_peft_model(ScanReportModel(), config)


@torch.no_grad()
def recall_at_one(model, scans, reports):
    model.eval()
    best = model(scans, reports).argmax(-1)
    return (best == torch.arange(len(best))).float().mean().item()


torch.manual_seed(0)
batches = [(torch.randn(6, 1, 8, 8), torch.randint(0, 50, (6, 9))) for _ in range(4)]
model = build_model()
model.print_trainable_parameters()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)

model.train()
for scans, reports in batches[:3]:
    logits = model(scans, reports)
    target = torch.arange(len(logits))
    loss = F.cross_entropy(logits, target) + F.cross_entropy(logits.T, target)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

print("recall@1", recall_at_one(model, *batches[3]))
