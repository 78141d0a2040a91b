"""What findings about a model's names say, and when a wrong name is meant."""

import pytest
from lint.programs import PRELUDE
from support import lint, write

NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4), nn.Linear(4, 1)
        self.prototypes = nn.Linear(4, 4).weight
    def forward(self, x):
        return self.head(self.body(x) @ self.prototypes.data)
model = Net()
"""
BERT = 'model = transformers.AutoModelForSequenceClassification.from_pretrained("bert-base-uncased")\n'
PHI3 = 'model = AutoModelForCausalLM.from_pretrained("microsoft/Phi-3-mini-4k-instruct")\n'
FREEZE = """
for name, p in model.named_parameters():
    if {}:
        p.requires_grad = False
"""
TRAIN = """
optimizer = torch.optim.SGD([*model.body.parameters(), *model.head.parameters(), model.prototypes])
model(torch.ones(4)).sum().backward()
optimizer.step()
"""


@pytest.mark.parametrize(
    ("program", "words"),
    [
        (NET + TRAIN, "`prototypes` reaches the loss only through a detached value"),
        (
            NET + FREEZE.format('name.startswith("classifier.")'),
            "no name starts with `classifier.`; the model has `body.`, `head.` and `prototypes`",
        ),
        (BERT + FREEZE.format('name.startswith("embeddings")'), "the model has `bert.embeddings`"),
        (BERT + FREEZE.format('"layer_norm" in name'), "the model has `LayerNorm`"),
        (PHI3 + 'get_peft_model(model, LoraConfig(target_modules=["q_proj", "o_proj"]))', "has `qkv_proj`"),
        (PHI3 + 'get_peft_model(model, LoraConfig(target_modules="o_proj"))', "as a regular expression"),
    ],
)
def test_message(program, words, tmp_path):
    write(tmp_path, {"train.py": PRELUDE + program})
    (finding,) = lint(tmp_path)
    assert words in finding.message


@pytest.mark.parametrize(("manager", "codes"), [("raises", []), ("warns", ["GL707"])])
def test_a_test_may_expect_peft_to_refuse_a_target(manager, codes, tmp_path):
    program = f"""
import pytest
def test_refusal():
    with pytest.{manager}(ValueError):
        get_peft_model(nn.Sequential(nn.Linear(4, 4)), LoraConfig(target_modules=["absent"]))
"""
    write(tmp_path, {"test_it.py": PRELUDE + program})
    assert [finding.code for finding in lint(tmp_path)] == codes
