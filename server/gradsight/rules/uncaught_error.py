"""The program ends with an error that no other rule covers. Only the probe reports this.

The finding is at the last line of your own code in the traceback, quotes the error, and links the calls that
led there. The cause may be an argument or the data, so the probe's verdict is `inconclusive`. Missing files
or packages, lack of memory and `sys.exit` get no finding.

Wrong:

```python
sizes = {"train": 8}
(model(x).sum() / sizes["training"]).backward()
```

Right:

```python
sizes = {"train": 8}
(model(x).sum() / sizes["train"]).backward()
```

There is no automatic fix.
"""

from __future__ import annotations

from dataclasses import dataclass

from gradsight.diagnostics.findings import Role
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.syntax.files import Site


@dataclass(frozen=True)
class UncaughtError(Fault):
    kind: str  # the exception's class
    callers: tuple[Site, ...]  # the calls that led there, innermost first


def render(fault: UncaughtError) -> Wording:
    links = [Link(caller, "called from here", Role.CALLER) for caller in fault.callers]
    return Wording(f"The run ended here, with an uncaught `{fault.kind}`.", links, raiser="It")


RULE = Rule(name="uncaught-error", page=__doc__, detect=None, render=render)
