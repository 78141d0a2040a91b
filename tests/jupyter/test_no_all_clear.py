"""The magic gives no all-clear where it has seen no backward pass."""

SETUP = """%load_ext gradlint
import torch
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)"""
STEP = "optimizer.zero_grad()\nmodel(torch.ones(2)).backward()\noptimizer.step()"


def test_no_form_reads_like_a_clean_run(kernel):
    cells = kernel(SETUP, "%gradcheck", "%gradcheck\nmodel(torch.ones(2))", f"!true\n{STEP}", "%gradcheck")
    for cell in (cells[1], cells[2], cells[4]):
        assert "No gradient was checked." in cell.shown
        assert "passed" not in cell.shown and "No fault" not in cell.shown
