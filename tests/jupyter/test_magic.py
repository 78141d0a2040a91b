"""`%gradcheck` in a real kernel."""

import pytest
from support import DEVICES, write

SETUP = """%load_ext gradlint
import torch
model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
"""
LOOP = """for step in range(5):
    model(torch.ones(2)).backward()
    report()
    optimizer.step()
    optimizer.zero_grad()"""
MODELS = {
    "distilgpt2": 'AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")',
    "random": "AutoModelForCausalLM.from_config(GPT2Config(n_layer=1))",
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("model", MODELS)
def test_a_replay_confirms_a_dead_term_and_changes_no_bit(model, device, kernel):
    *_, answer, after = kernel(
        f"""import hashlib, pickle, random, numpy, torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, GPT2Config
model = get_peft_model({MODELS[model]}, LoraConfig(task_type="CAUSAL_LM")).to("{device}").train()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
def digest():
    state = [model.state_dict(), optimizer.state_dict(), [p.grad for p in model.parameters()]]
    state += [torch.get_rng_state(), torch.cuda.get_rng_state_all(), random.getstate()]
    leaves = torch.utils._pytree.tree_leaves([*state, numpy.random.get_state()])
    plain = [each.cpu().numpy().tobytes() if torch.is_tensor(each) else each for each in leaves]
    return hashlib.sha256(pickle.dumps(plain)).hexdigest()""",
        """for step in range(4):
    ids = torch.randint(0, 1000, (2, 8), device=model.device) + random.randint(0, 9) + numpy.random.randint(9)
    out = model.generate(ids, max_new_tokens=2, do_sample=True, output_logits=True, return_dict_in_generate=1)
    loss = model(ids, labels=ids).loss + out.logits[0].softmax(-1).max(-1).values.mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()""",
        "before = digest()",
        "%load_ext gradlint",
        "%gradcheck",
        "print(digest() == before, step); optimizer.step(); print(digest() == before)",
    )
    assert answer.shown.startswith("gradcheck: replaying In[2] for up to 3 steps")
    assert "GL201 warning, confirmed" in answer.shown
    assert "--> In[2]:3:11" in answer.shown
    assert "Not undone" not in answer.shown
    assert after.shown.split() == ["True", "3", "False"]


def test_a_trainer_is_rolled_back_and_writes_no_checkpoint(kernel, tmp_path):
    *_, answer, after = kernel(
        """%load_ext gradlint
import copy, shutil, torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
model = GPT2LMHeadModel(GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(0, 40, (64, 4))]
trainer = Trainer(model, TrainingArguments("out", max_steps=5, save_steps=2), train_dataset=rows)
def state():
    held = trainer.state, trainer.lr_scheduler.state_dict(), trainer.optimizer.state_dict()
    return repr(held), [p.tolist() for p in model.parameters()]""",
        "trainer.train()",
        "before = state(); shutil.rmtree('out')",
        "%gradcheck",
        "print(state() == before)",
    )
    assert "was stopped before writing a checkpoint, at In[2]:1:1" in answer.shown
    assert after.shown.strip() == "True"
    assert not list(tmp_path.glob("out/*/*"))


def test_imported_modules_edits_and_html(kernel, tmp_path):
    helper = "def norms(m):\n    return [p.grad.norm() for p in m.parameters()]  # <script>$x$"
    write(tmp_path, {"helpers.py": helper})
    cells = kernel(
        SETUP + "from helpers import norms\nmodel[0].requires_grad_(False)",
        "def report():\n    norms(model)",
        f"\n\n{LOOP}  # raises",
        "%gradcheck",
        "def report():\n    print('quiet during a replay')\nunrelated = 1",
        "%gradcheck --steps 2",
    )
    assert "GL401 error, confirmed" in cells[3].shown
    assert "--> helpers.py:2:13" in cells[3].shown
    page = cells[3].outputs[-1].data["text/html"]
    assert "&lt;script&gt;" in page
    assert "<script>" not in page
    assert "Traced 2 backward passes" in cells[5].shown
    assert "GL401 error" not in cells[5].shown
    assert "quiet" not in cells[5].shown


def test_above_code_it_traces_the_real_run(kernel):
    cells = kernel(
        SETUP + "report = lambda: None",
        f"%%gradcheck\nimport asyncio\nawait asyncio.sleep(0)\n{LOOP}",
        "\n%gradcheck\nkept = step\nmodel(torch.ones(2)).detach().backward()  # raises",
        "print(kept, torch._C._len_torch_function_stack())",
        "%%gradcheck\n%%time\nx = model(torch.ones(2)).detach()\nx.backward()  # raises",
    )
    assert "Traced 5 backward passes and 5 optimizer steps. No fault found." in cells[1].shown
    assert "GL101 error, confirmed" in cells[2].shown
    assert "--> In[3]:4:1" in cells[2].shown
    assert cells[3].shown.split() == ["4", "0"]
    assert "--> In[5]:3:5" in cells[4].shown


def test_what_is_not_replayed(kernel, tmp_path):
    cells = kernel(
        SETUP,
        "%gradcheck",
        "model(torch.ones(2)).backward()\n!echo ran >> shell.log",
        "%gradcheck",
        "import asyncio\nawait asyncio.sleep(0)",
        "%gradcheck --cell 5",
        "model[0].weight.ds_id = 0",
        "%gradcheck --cell 3",
        "%gradcheck --cell 99  # raises",
    )
    assert "linting only" in cells[1].shown
    assert "stopped before a shell command" in cells[3].shown
    assert (tmp_path / "shell.log").read_text() == "ran\n"
    assert "top-level `await`. Put `%gradcheck` at the top of the cell (or `%%gradcheck`)" in cells[5].shown
    assert "the model is sharded" in cells[7].shown
    assert "In[99] is not a cell" in cells[8].shown


def test_comments_and_settings_hold_in_a_kernel(kernel, tmp_path):
    setup = "import torch\nnet = torch.nn.Linear(2, 1)\nopt = torch.optim.SGD(net.parameters(), lr=0.1)"
    fault = "%gradcheck\nloss = net(torch.ones(2)).detach(){}\nloss.requires_grad_().backward()\nopt.step()"
    ignore = "_ = open('gradlint.toml', 'w').write('{} = [\"GL1\"]')"
    cells = kernel(
        f"%load_ext gradlint\n{setup}",
        fault.format(""),
        fault.format("  # noqa: GL101"),
        ignore.format("ignore"),
        fault.format(""),
    )
    assert ["GL101 error" in cells[n].shown for n in (1, 2, 4)] == [True, False, False]
    assert "No fault found" in cells[2].shown


def test_a_traceback_shows_none_of_the_tracers_frames(kernel):
    *_, answer = kernel(SETUP, "%gradcheck\nmodel(torch.ones(3))  # raises")
    [shown] = ["".join(each.traceback) for each in answer.outputs if each.output_type == "error"]
    assert "linear.py" in shown and "gradlint/trace" not in shown
