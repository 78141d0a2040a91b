import importlib
import json

import torch
from objectives import objective


def build(spec):
    library = importlib.import_module(spec["library"])
    return getattr(library, spec["model"])(getattr(library, spec["config"])(**spec["sizes"]))


def fit(spec, weight):
    torch.manual_seed(0)
    net = build(spec).eval()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
    for _ in range(3):
        ids = torch.randint(1, 40, (4, 6))
        optimizer.zero_grad()
        objective(net, ids, weight).backward()
        optimizer.step()
    print(net.generate(ids[:1], max_new_tokens=2, pad_token_id=0).tolist())
    return net


with open("model.json") as file:
    spec = json.load(file)
trained = fit(spec, weight=5.0)
