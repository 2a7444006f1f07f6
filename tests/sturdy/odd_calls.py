"""Every modelled function, method and class, called as it is while its arguments are being typed."""

from gradsight.interp.builtins.builtin_functions import BUILTINS
from gradsight.libraries import library  # noqa: F401  (importing it fills the registry
from gradsight.libraries.registry import NAMES
from gradsight.libraries.torch import facts, tensors

PRELUDE = "".join(f"import {package}\n" for package in sorted({name.split(".")[0] for name in NAMES})) + (
    "import numpy\n"
    "model = torch.nn.Linear(4, 3)\n"
    "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
    "x = torch.randn(8, 4, requires_grad=True) * 2\n"
    "loss = torch.nn.functional.mse_loss(x, x.detach())\n"
)
VALUES = (
    "x x x loss x[0] x[None,None] x.shape x.long() torch.zeros(0) torch.zeros(n,m) model optimizer n n() "
    "0 1 -1 2 7 -7 10**18 0.5 1e999 True None ... '' 'none' 'ij,j' b'a' "
    "1j () [] {} [x] [x,x] (0,0) (1,-1,9) [n] [[]] "
    "['a'] [None] {'a':x} *n *[] (x)if(n)else(None) (1)if(n)else(x) int lambda:x numpy.zeros(3) range(n) "
    "slice(1) (i)for(i)in()"
).split()
KEYWORDS = (
    "dim keepdim reduction out dtype inplace size shape kernel_size stride padding default weight".split()
)
OPERATORS = "+ - * / // % ** @ & << < == in += *= |=".split()


def callees():
    operations = list(facts._table())
    return sorted(
        {
            *NAMES,
            *(name for name, value in BUILTINS.items() if not hasattr(value, "dotted")),
            *(f"torch.{name}" for name in operations),
            *(f"x.{name}" for name in (*operations, *tensors._METHODS) if "." not in name),
            *(f"numpy.{name}" for name in "array zeros stack mean reshape arange concatenate".split()),
            *(
                f"{owner}.{name}"
                for owner, like in (("[x]", list), ("{1:x}", dict), ("'a'", str))
                for name in dir(like)
            ),
        }
    )


def program(callee, random):
    """A call with odd arguments, and the uses that its result commonly gets."""

    def value():
        return f"({found})" if (found := random.choice(VALUES))[0] != "*" else "n"

    def arguments():
        given = [
            found if found[0] == "*" else f"({found})"
            for found in random.choices(VALUES, k=random.randrange(5))
        ]
        if given and random.random() < 0.4:
            given[0] = "x"
        named = [f"{name}={value()}" for name in random.sample(KEYWORDS, random.choice([0, 0, 1, 2]))]
        return ", ".join([*given, *named, *(["**n"] if random.random() < 0.05 else [])])

    methods = [name for base in getattr(NAMES.get(callee), "order", ()) for name in base.attributes]
    uses = [
        "z(x).backward()",
        f"z({arguments()})",
        f"z.{random.choice(methods or ['backward'])}({arguments()})",
        f"z {random.choice(OPERATORS)} {value()}",
        f"z[{value()}, {value()}:{value()}]",
        f"z[{value()}] = {value()}",
        "for a, *b in z: pass",
        "with z: pass",
    ]
    if methods and random.random() < 0.3:  # its own constructor is yet to call the base's
        callee = f"0\nclass Own({callee}):\n    def __init__(self, *_, **__): pass\nz = Own"
    return f"z = {callee}({arguments()})\n" + "\n".join(random.sample(uses, 4)) + "\nz.backward()\n"
