"""A small project with configs, and random edits of it such as people make."""

from typing import NamedTuple

# Each file is a list of lines, and a tuple holds the forms that one line takes in turn.
FILES = {
    "train.py": [
        "import torch",
        "import yaml",
        "from engine import fit",
        ("from nets.model import Net", "from nets import Net"),
        "settings = yaml.safe_load(open('configs/run.yaml'))",
        ("model = Net(settings['width'])", "model = Net(4)", "model = Net(settings["),
        "criterion = torch.nn.CrossEntropyLoss(reduction=settings['reduction'])",
        ("trained = model.parameters()", "trained = model.head.parameters()"),
        "fit(model, criterion, torch.optim.SGD(trained, lr=0.1))",
    ],
    "tune.py": [
        "import hydra",
        "import torch",
        "from engine import fit",
        "@hydra.main(config_path='conf', config_name='main')",
        "def main(cfg):",
        "    model = hydra.utils.instantiate(cfg.model)",
        "    criterion = hydra.utils.instantiate(cfg.loss)",
        ("    fit(model, criterion, torch.optim.Adam(model.parameters()))", "    print(model)"),
        "main()",
    ],
    "engine.py": [
        "import torch",
        "def fit(model, criterion, optimizer):",
        ('    """Train."""', '    """Train\n    for a while."""'),
        "    for step in range(100):",
        ("        optimizer.zero_grad()", "        pass", "        optimizer."),
        "        out = model(torch.randn(8, 4))",
        "        loss = criterion(out, torch.randint(3, (8,)))",
        ("        pass", "        loss = loss.mean()", "        loss = loss + 0.1 * out.sum().item()"),
        ("        loss.backward()", "        loss.backward(\n        )", "        (loss  ).backward()"),
        "        optimizer.step()",
        "def spare(x):",
        ("    return x", "    return torch.ones(3, requires_grad=True).backward()"),
    ],
    "nets/__init__.py": [("from .model import Net", "from .model import *", "")],
    "nets/model.py": [
        "import torch",
        "from torch import nn",
        "from .layers import Block",
        "class Net(nn.Module):",
        "    def __init__(self, width):",
        "        super().__init__()",
        "        self.body = nn.Sequential(nn.Linear(4, width), Block(), Block(), Block())",
        ("        self.head = nn.Linear(width, 3)", "        self.head = nn.Linear(4, 3)"),
        "    def forward(self, x):",
        ("        out = self.body(x)", "        out = self.body(x).detach()"),
        ("        return self.head(out)", "        return self.head(out).softmax(1)"),
    ],
    "nets/layers.py": [
        "import torch",
        "class Block(torch.nn.Module):",
        "    def forward(self, x):",
        ("        out = torch.sigmoid(x)", "        out = x * 2", "        out = torch.sigmoid( x )"),
        ("        out = out + x", "        out += x", "        out +="),
        "        return out",
        "def unused(x):",
        ("    return x", "    y = x.exp()\n    return y"),
    ],
    "configs/run.yaml": [("width: 4", "width: 6"), ("reduction: mean", "reduction: none", "reduction: [")],
    "conf/main.yaml": [
        "defaults:",
        ("  - loss: mean", "  - loss: each"),
        "model:",
        ("  _target_: nets.model.Net", "  _target_: nets.Net"),
        ("  width: 4", "  width: 5"),
    ],
    "conf/loss/mean.yaml": ["_target_: torch.nn.CrossEntropyLoss", ("reduction: mean", "reduction: sum")],
    "conf/loss/each.yaml": ["_target_: torch.nn.CrossEntropyLoss", "reduction: none"],
}
PROGRAMS = [name for name in FILES if name.endswith(".py")]
# For hover: a file, and text in it that starts with a name.
NAMES = [
    ("engine.py", "loss = criterion"),
    ("engine.py", "optimizer.step"),
    ("engine.py", "out = model"),
    ("train.py", "criterion = "),
    ("nets/model.py", "out = self"),
    ("nets/layers.py", "out = "),
]
_LAYOUTS = ["{}", "{}", "{}  # why", "\n{}", "# a note\n{}"]


class Edit(NamedTuple):
    name: str
    text: str | None  # None deletes the file


class Edits:
    """A file that is deleted comes back soon, so that most states of the project work."""

    def __init__(self, chance):
        self._chance, self._gone = chance, None
        self._forms = {name: [_forms(line)[0] for line in lines] for name, lines in FILES.items()}
        self._layouts = {name: ["{}"] * len(lines) for name, lines in FILES.items()}

    def text(self, name):
        lines = zip(self._layouts[name], self._forms[name], strict=True)
        return "".join(layout.format(form) + "\n" for layout, form in lines)

    def next(self):
        chance = self._chance
        (name,) = chance.choices(list(FILES), weights=list(map(len, FILES.values())))
        if self._gone is not None and chance.random() < 0.6:
            name, self._gone = self._gone, None
        elif self._gone is None and chance.random() < 0.07:
            self._gone = name
        elif chance.random() < 0.4:
            self._layouts[name][chance.randrange(len(FILES[name]))] = chance.choice(_LAYOUTS)
        else:
            index = chance.choice([i for i, line in enumerate(FILES[name]) if isinstance(line, tuple)] or [0])
            forms = _forms(FILES[name][index])
            self._forms[name][index] = chance.choice([forms[0], *forms])
        return Edit(name, None if name == self._gone else self.text(name))


def _forms(line):
    return line if isinstance(line, tuple) else (line,)
