"""A fault behind an argparse switch is reported only if some command line leads to it."""

import argparse
from itertools import combinations

import pytest

PARSERS = [
    "add('--raw', action='store_true')",
    "add('--raw', action='store_true', default=True)",
    "add('--raw', action='store_false')",
    "add('--raw', action='store_false', default=False)",
    "add('--raw', action='store_true'); parser.set_defaults(raw=True)",
    "add('--raw', action='store_true', default=True); parser.set_defaults(raw=False)",
    "add('--raw', action='store_true', default=True); add('--no-raw', dest='raw', action='store_false')",
    "add('--raw', action='store_true', default=True); add('--no-raw', dest='raw', action='store_const')",
    "add('--raw', action=argparse.BooleanOptionalAction, default=True)",
]
START = "parser = argparse.ArgumentParser()\nadd = parser.add_argument\n"


def values_of(flags):
    """What real argparse can make of the switch."""
    names = {"argparse": argparse}
    exec(START + flags, names)
    lines = (words for count in range(3) for words in combinations(["--raw", "--no-raw"], count))
    return {bool(names["parser"].parse_known_args(words)[0].raw) for words in lines}


def program(flags, test):
    return (
        f"import argparse\n{START}{flags}\nargs = parser.parse_args()\n"
        f"loss = model(x).sum()\nif {test}:\n    loss = model(x)\n    print(loss)\nloss.backward()\n"
    )


@pytest.mark.parametrize("flags", PARSERS)
@pytest.mark.parametrize(("test", "value"), [("args.raw", True), ("not args.raw", False)])
def test_a_fault_is_reported_if_argparse_can_lead_to_it(workspace, flags, test, value):
    expected = ["warning non-scalar-backward"] if value in values_of(flags) else []
    assert workspace.open(program(flags, test)).summary == expected


def test_hover_describes_the_branch_that_a_stuck_switch_never_takes(workspace):
    assert "(8, 3)" in workspace.open(program(PARSERS[1], "not args.raw")).hover("print($loss")
