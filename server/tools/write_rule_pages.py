"""Write docs/rules.md from the docstrings of the rule files."""

from pathlib import Path

from gradsight.ide.rule_pages import SAFETY, body, summaries

PAGE = Path(__file__).parents[2] / "docs" / "rules.md"
INTRODUCTION = f"""\
<!-- Written by server/tools/write_rule_pages.py. Edit the rule's docstring, then run `make docs`. -->

# Rules

`gradsight explain RULE` prints one of these pages.
[Settings and comments](command-line.md#settings) turn rules off.

| Severity | Meaning |
|---|---|
| `error` | PyTorch raises whenever this line is reached |
| `warning` | It raises under a condition that the message names, or it silently trains the wrong thing |
| `hint` | Often a mistake, sometimes meant |

{SAFETY}gradsight recommends a finding's first fix. [Fixes](command-line.md#fixes) says how each is checked.

The examples start from:

```python
import torch
import torch.nn.functional as F
from torch import nn

model = nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
x, y = torch.randn(8, 4), torch.randint(3, (8,))
```
"""


def render() -> str:
    rows = "".join(f"| [{name}](#{name}) | {summary} |\n" for name, summary in summaries().items())
    pages = (f"## {name}\n\n{body(name)}" for name in summaries())
    return "\n".join([INTRODUCTION, f"| Rule | The bug |\n|---|---|\n{rows}", *pages])


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
