"""Lightning's command line."""

import pytest
from facts.configured import check

PARTS = """import lightning, probe, torch
class Head(torch.nn.Module):
    def __init__(self, size: int = 1):
        super().__init__()
        self.size = size
class Net(lightning.LightningModule):
    def __init__(self, head: Head, frozen: bool = True):
        super().__init__()
        self.head = head
        self.frozen = frozen
        self.body = torch.nn.Linear(1, 1)
    def training_step(self, batch, index):
        probe.show(self.frozen, self.head.size)
        return self.body(batch).sum()
    def train_dataloader(self):
        return torch.utils.data.DataLoader([torch.ones(1)])
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)
"""
HEAD = "head: {class_path: parts.Head, init_args: {size: 2}}"
FILES = {
    "parts.py": PARTS,
    "quiet.yaml": "seed_everything: false\ntrainer: {fast_dev_run: true, accelerator: cpu, logger: false}",
    "net.yaml": f"model: {{class_path: parts.Net, init_args: {{frozen: true, {HEAD}}}}}",
    "plain.yaml": f"model: {{frozen: false, {HEAD}}}",
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("given", "arguments"),
    [
        ("", "--config net.yaml"),
        ("", "--config=net.yaml --model.frozen false --model.init_args.head.size=3"),
        ("parts.Net", "-c plain.yaml"),
    ],
)
def test_cli(given, arguments, tmp_path, monkeypatch):
    program = f"from lightning.pytorch.cli import LightningCLI\nimport parts\nLightningCLI({given})"
    check(tmp_path, monkeypatch, program, f"fit -c quiet.yaml {arguments}", FILES)
