"""Training loops that a flag runs with or without a GradScaler, in the many ways that people write them."""

import re
from textwrap import indent

# The lines of each stage: with the scaler, and without.
STAGES = {
    "loss": 2 * ["loss = model(x).square().mean()"],
    "backward": ["scaler.scale(loss).backward()", "loss.backward()"],
    "unscale": ["scaler.unscale_(optimizer)", ""],
    "clip": 2 * ["torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)"],
    "step": ["scaler.step(optimizer)", "optimizer.step()"],
    "update": ["scaler.update()", ""],
    "schedule": 2 * ["scheduler.step()"],
    "zero": 2 * ["optimizer.zero_grad()"],
}
HEAD = "import torch\nargs, batches = load()\n"
SET_UP = """\
model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2)
scaler = torch.amp.GradScaler("cpu"){}
"""
# A test for the scaler, its opposite, and what follows the scaler's constructor.
FLAGS = [
    ("args.amp", "not args.amp", ""),
    ("args.amp", "not args.amp", " if args.amp else None"),
    ("scaler is not None", "scaler is None", " if args.amp else None"),
    ("scaler", "not scaler", " if args.amp else None"),
    ("args.precision == 'fp16'", "args.precision != 'fp16'", ""),
    ("args.precision in ('fp16', 'mixed')", "args.precision not in ('fp16', 'mixed')", ""),
    ("args.amp and args.precision == 'fp16'", "not (args.amp and args.precision == 'fp16')", ""),
]
# A fault leaves a stage out, or moves it to just ahead of another.
FAULTS = [
    *((stage, None) for stage in ("backward", "unscale", "step", "update", "zero")),
    *(("clip", stage) for stage in ("backward", "unscale", "update")),
    ("zero", "step"),
]
KEPT = r"\b(model|optimizer|scheduler|scaler|args)\b"


class Loop:
    """A program. With no fault, all that accumulate compute the same, and so do all that do not."""

    def __init__(self, random, fault=None):
        self.random = random
        self.on, self.off, made = random.choice(FLAGS)
        self.accumulates, self.asks_to_clip = random.random() < 0.5, random.random() < 0.5
        stages = list(STAGES)
        if not self.accumulates and random.random() < 0.5:
            stages.insert(random.randrange(2), stages.pop())
        arms = random.choice([(0, 1), (0,), (1,)]) if fault else ()
        lines = [line for stage in stages for line in self._lines(stage, fault, arms)]
        split = [stage for stage, _ in lines].index("unscale")  # where a batch ends and an update begins
        parts = [lines[:split], lines[split:]] if self.accumulates else [lines]
        self.text = HEAD + self._hosted(SET_UP.format(made), [*map(self._grouped, parts)])

    def _lines(self, stage, fault, arms):
        moved, place = fault or (None, None)
        if stage == place:
            yield place, [line if arm in arms else "" for arm, line in enumerate(STAGES[moved])]
        yield (
            stage,
            ["" if stage == moved and arm in arms else line for arm, line in enumerate(STAGES[stage])],
        )

    def _grouped(self, lines):
        """Blocks of code, each for some neighbouring stages."""
        blocks = []
        while lines:
            size = self.random.choice([1, 1, 2, 3, 8])
            arms = ["\n".join(filter(None, (each[arm] for _, each in lines[:size]))) for arm in (0, 1)]
            blocks.append(self._branched(*arms))
            lines = lines[size:]
        text = r"if args.clips:\n\1    \2"
        clipped = (re.sub(r"( *)(torch.nn.utils.clip.*)", rf"\1{text}", each) for each in blocks)
        return [each for each in (clipped if self.asks_to_clip else blocks) if each]

    def _branched(self, scaled, plain):
        if scaled == plain:
            return scaled
        arms = [(test, code) for test, code in [(self.on, scaled), (self.off, plain)] if code]
        self.random.shuffle(arms)
        heads = [f"if {test}:" for test, _ in arms]
        if len(arms) == 2 and self.random.random() < 0.8:
            heads[1] = "else:"
        return "\n".join(
            f"{head}\n{indent(code, '    ')}" for head, (_, code) in zip(heads, arms, strict=True)
        )

    def _loop(self, parts):
        each, *update = ("\n".join(blocks) for blocks in parts)
        if update and self.random.random() < 0.5:
            each += f"\nif (number + 1) % args.every == 0:\n{indent(update[0], '    ')}"
        elif update:
            each += f"\nif (number + 1) % args.every != 0:\n    continue\n{update[0]}"
        return f"for number, x in enumerate(batches):\n{indent(each, '    ')}\n"

    def _hosted(self, set_up, parts):
        """As a script, a function or a class. The caller of the last two may be out of sight."""
        host = self.random.choice(["script", "function", "class", "methods"])
        start = self.random.choice(["{}", "exec({!r})"]).format
        if host == "script":
            return set_up + self._loop(parts)
        if host == "function":
            call = "train(model, optimizer, scheduler, scaler, args, batches)"
            return f"def {call}:\n{indent(self._loop(parts), '    ')}{set_up}{start(call)}\n"
        methods = ""
        for blocks in parts if host == "methods" else ():
            for n, block in enumerate(blocks):
                if "loss =" not in block and self.random.random() < 0.6:
                    name, given = f"part_{len(methods)}", "loss" if "loss" in block else ""
                    methods += f"def {name}(self, {given}):\n{indent(block, '    ')}\n"
                    blocks[n] = f"self.{name}({given})"
        methods += f"def train(self, batches):\n{indent(self._loop(parts), '    ')}"
        own = "def __init__(self, args):\n    self.args = args\n" + re.sub(
            KEPT, r"self.\1", indent(set_up, "    ") + methods
        )
        call = "trainer = Trainer(args); trainer.train(batches); model = trainer.model"
        return f"class Trainer:\n{indent(own, '    ')}{start(call)}\n"
