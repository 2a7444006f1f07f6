"""Programs with known findings, and ways to hand them to the command."""

import json
import sys

from harness import PRELUDE

COMMAND = [sys.executable, "-m", "gradsight"]
# An error whose fixes are unsafe, one whose fix is safe, and a hint.
NOT_SCALAR = PRELUDE + 'loss = F.cross_entropy(model(x), y, reduction="none")\nloss.backward()\n'
IN_PLACE = PRELUDE + "out = torch.relu(model(x))\nout += 1\nout.sum().backward()\n"
IN_PLACE_FIXED = IN_PLACE.replace("out += 1", "out = out + 1")
HINT = PRELUDE + "nn.MSELoss(size_average=False)\n"


def write(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def notebook(*sources, **layout):
    """As Jupyter saves it, with a Markdown cell first."""
    output = {"output_type": "stream", "name": "stdout", "text": ["out += 1 é\n"]}
    cells = [{"cell_type": "markdown", "id": "title", "metadata": {}, "source": ["loss.backward()"]}]
    cells += [
        {
            "cell_type": "code",
            "execution_count": count,
            "id": f"cell-{count}",
            "metadata": {"source": "kept"},
            "outputs": [output],
            "source": source.splitlines(keepends=True),
        }
        for count, source in enumerate(sources, 1)
    ]
    whole = {"cells": cells, "metadata": {"scale": 1.5}, "nbformat": 4, "nbformat_minor": 5}
    return json.dumps(whole, **{"indent": 1, "ensure_ascii": False, **layout}) + "\n"
