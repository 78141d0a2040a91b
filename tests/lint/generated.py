"""Training programs that all do the same work, each written with other constructs, and some with a fault."""

import re
from itertools import count
from textwrap import dedent, indent

from lint.constructs import BLOCKS, LOOPS, VALUES

VARIABLES = "x, y, out, loss, guard"
PRELUDE = """\
import contextlib, dataclasses, functools, io, typing
import torch
from torch import nn
model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = [(torch.randn(2, 3), torch.randn(2, 1)) for _ in range(3)]
"""
ZERO, FORWARD, LOSS = "optimizer.zero_grad()", "out = model(x)", "loss = nn.functional.mse_loss(out, y)"
BACKWARD, STEP, EVALUATE = "loss.backward()", "optimizer.step()", "print(model(batches[0][0]).mean().item())"
ORDERS = (
    [ZERO, FORWARD, LOSS, BACKWARD, STEP],
    [FORWARD, LOSS, ZERO, BACKWARD, STEP],
    [FORWARD, LOSS, BACKWARD, STEP, ZERO],
)
# What stops gradients for an evaluation, and then what lets them flow again.
PAUSES = (
    ["torch.set_grad_enabled(False)", "torch.set_grad_enabled(True)"],
    ["guard = torch.no_grad()", "guard.__enter__()", "guard.__exit__(None, None, None)"],
    ["guard = contextlib.ExitStack()", "guard.enter_context(torch.no_grad())", "guard.close()"],
    ["model.requires_grad_(False)", "model.requires_grad_(True)"],
    [f"for p in model.parameters():\n    p.requires_grad = {flag}" for flag in (False, True)],
)
# Each replaces one statement of the loop.
FAULTS = {
    "no zero_grad": (ZERO, []),
    "no step": (STEP, []),
    "cleared before the step": (STEP, [ZERO, STEP]),
    "detached": (FORWARD, ["out = model(x).detach()"]),
    "no_grad": (FORWARD, [f"with torch.no_grad():\n    {FORWARD}"]),
    "second backward": (BACKWARD, [BACKWARD, BACKWARD]),
    **{f"never resumed {n}": (FORWARD, [*pause[:-1], FORWARD]) for n, pause in enumerate(PAUSES)},
}
PLAIN = f"{PRELUDE}for x, y in batches:\n    {'; '.join(ORDERS[0])}\n"


def fill(template, **parts):
    """A part that stands alone on its line takes that line's indentation."""
    text = dedent(template).strip()
    text = re.sub(r"^( *)\$(\w+)$", lambda at: indent(parts[at[2]] or "pass", at[1]), text, flags=re.M)
    return re.sub(r"\$(n|value)", lambda at: parts[at[1]], text)


class Program:
    def __init__(self, random, fault=None):
        self.random, self.numbers, self.constructs = random, count(), []
        self.is_in_main = random.random() < 0.5
        self.density = random.choice([0.15, 0.3, 0.5])
        work = list(random.choice(ORDERS))
        if fault:
            statement, instead = FAULTS[fault]
            at = work.index(statement)
            work[at : at + 1] = instead
        if random.random() < 0.4:
            at = random.choice([0, len(work)])
            work[at:at] = self.evaluation()
        before = self.evaluation() if random.random() < 0.5 else []
        body = "\n".join(
            [VARIABLES.replace(",", " =") + " = None", self.block(before, 2), self.spread(LOOPS, work, 2)]
        )
        self.text = PRELUDE + (f"def main():\n{indent(body, '    ')}\nmain()\n" if self.is_in_main else body)

    def evaluation(self):
        *stop, resume = self.random.choice(PAUSES)
        return [*stop, EVALUATE, resume]

    def write(self, templates, **parts):
        name = self.random.choice(list(templates))
        self.constructs.append(name)
        shared = f"{'nonlocal' if self.is_in_main else 'global'} {VARIABLES}"
        return fill(templates[name], n=str(next(self.numbers)), shared=shared, **parts)

    def spread(self, templates, statements, depth):
        """The statements, shared out among the three places of a construct."""
        first, second = sorted(self.random.randint(0, len(statements)) for _ in range(2))
        shares = statements[:first], statements[first:second], statements[second:]
        a, b, c = (self.block(share, depth) for share in shares)
        return self.write(templates, a=a, b=b, c=c)

    def block(self, statements, depth):
        if statements and depth and self.random.random() < 1.5 * self.density:
            return self.spread(BLOCKS, statements, depth - 1)
        return "\n".join(map(self.statement, statements))

    def statement(self, text):
        if "\n" in text:
            return text
        target, equals, value = text.rpartition(" = ")
        lines = []
        while self.random.random() < self.density / 2:
            *more, value = self.write(VALUES, value=value).splitlines()
            lines += more
        return "\n".join([*lines, target + equals + value])
