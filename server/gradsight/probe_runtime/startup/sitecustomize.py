"""Puts a Python process that the program starts under the same guard and tracer."""

import os
import sys


def join_the_probe():  # type: ignore[no-untyped-def]
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)  # the environment's own, which this one hides
    except ImportError:
        sys.modules[__name__] = this
    scratch, main = os.environ.get("GRADSIGHT_PROBE"), os.path.join(os.path.dirname(here), "main.py")
    names = {"__name__": "main", "__file__": main}  # type: dict  # type: ignore[type-arg]
    with open(main) as file:
        exec(compile(file.read(), main, "exec"), names)
    if scratch and sys.version_info >= names["OLDEST"]:
        names["load"]("session").join(scratch)


if __name__ == "sitecustomize":
    join_the_probe()
