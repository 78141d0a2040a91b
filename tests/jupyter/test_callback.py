"""A framework's callback in a live kernel."""

import pytest

MODEL = """
import lightning, torch
from gradlint.integrations.lightning import GradlintCallback

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(2, 2)
    def training_step(self, x):
        y = self.layer(x)
        meant = y.detach().var()  # gradlint: ignore[GL101]
        return y.sum() + meant + y.detach().std()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())
"""
FIT = """
trainer = lightning.Trainer(max_steps=4, barebones=True, callbacks=[GradlintCallback()])
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(4, 2)))
"""


@pytest.mark.slow
def test_it_names_cells_and_heeds_their_comments(kernel):
    said = kernel(MODEL, FIT)[1].shown
    assert "In[1]:12:34" in said
    assert "Found 1 warning" in said
