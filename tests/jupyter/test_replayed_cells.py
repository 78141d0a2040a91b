"""In a real kernel: a cell that logs is replayed and its fault confirmed, and nothing is logged."""

OFFLINE = """import os
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_ALLOW_FILE_STORE="true")
os.environ.update(MLFLOW_TRACKING_URI="mlruns")
os.environ.update({f"WANDB_{name}_DIR": os.getcwd() for name in ("CACHE", "CONFIG", "DATA")})"""
SETUP = """import logging, pathlib, mlflow, torch, wandb
from torch.utils.tensorboard import SummaryWriter
from tqdm.auto import tqdm
encoder, head, X = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1), torch.ones(4, 2)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
logging.basicConfig(filename="train.log", level=logging.INFO, force=True)
def files():
    # W&B's own process writes when it likes. Its record is compared at the end.
    paths = (path for path in pathlib.Path().rglob("*") if path.is_file())
    return {path: "wandb" in str(path) or path.read_bytes() for path in paths}"""
START = """writer, log = SummaryWriter("runs/a"), open("log.txt", "w")
run = wandb.init(config={"steps": 5, "scale": 0.5})
wandb.watch(head, log="all", log_freq=1)
mlflow.start_run()
"""
LOOP = """for step in tqdm(range(wandb.config.steps)):
    loss = head(encoder(X).detach()).square().mean() * run.config["scale"]
    writer.add_scalar("loss", loss.item(), step), writer.flush()
    wandb.log({"loss": loss.item(), "weights": wandb.Histogram(head.weight.detach())})
    run.summary["last"] = wandb.run.summary["best"] = step
    mlflow.log_metric("loss", loss.item(), step=step)
    print(run.name, step, file=log, flush=True), logging.info("step %d", step)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
END = "writer.close(), log.close(), wandb.finish(), mlflow.end_run();"


def test_logs_tensorboard_and_trackers(kernel):
    cells = kernel(
        OFFLINE,
        SETUP,
        START,
        LOOP,
        "before, logged = files(), run.step\n%load_ext gradlint",
        "%gradcheck",
        "print(files() == before, run.step == logged, wandb.run is run)\n"
        "wandb.log({})\nprint(run.step - logged)",
        END,
        START + LOOP + END,
        "before = files()",
        "%gradcheck --cell 9",
        "print(files() == before, wandb.run, mlflow.active_run())",
    )
    for answer in (cells[5], cells[10]):
        assert "GL101 warning, confirmed" in answer.shown
        assert "was stopped after 3 optimizer steps. It has been rolled back." in answer.shown
    assert cells[6].shown.split() == ["True", "True", "True", "1"]
    assert cells[11].shown.split() == ["True", "None", "None"]


def test_widgets_and_progress_bars(kernel):
    *_, answer, after = kernel(
        """%load_ext gradlint
import ipywidgets, rich.progress, torch, tqdm.notebook
encoder, head = torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], lr=0.1)
slider, bar = ipywidgets.IntSlider(), tqdm.notebook.tqdm()
def state():
    return slider.value, bar.n, bar.desc, len(ipywidgets.widgets.widget._instances)""",
        """for step in rich.progress.track(range(5)):
    with ipywidgets.Output():
        slider.value += 1
        bar.update(), bar.set_description(f"step {bar.n + 1}")
        optimizer.zero_grad()
        head(encoder(torch.ones(2)).detach()).sum().backward()
        optimizer.step()""",
        "before = state()",
        "%gradcheck",
        "print(state() == before)",
    )
    assert "GL101 warning, confirmed" in answer.shown
    assert "was stopped after 3 optimizer steps" in answer.shown
    assert after.shown.strip() == "True"
