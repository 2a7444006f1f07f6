"""What a piece of code may do, judged from its words alone.

A sign only chooses what is analysed, and is never evidence for a finding. The patterns start with fixed text
where they can, which makes a search ten times faster.
"""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from functools import lru_cache

_GRADIENTS = ("backward", ".step", "zero_grad", ".grad")
_TRAINING = (
    "backward loss Loss criterion optimizer optimiser cross_entropy kl_div autograd.grad zero_grad".split()
)
_LOSSES = ("loss", "Loss", "criterion", "cross_entropy", "kl_div", "zero_grad")
_DRIVES_TRAINING = (".backward(", "autograd.grad(", "training_step")
_TENSORS = ("torch", "nn.", "F.", "optim.", "Variable", "forward(", "lightning", "transformers", "accelerate")
_LOOKING_AROUND = ("listdir(", "os.walk(", "scandir(", "glob(", "iterdir(", "importlib", "_available(")
_READS = (".item()", ".numpy()", ".data[0]", "sum()[0]", "mean()[0]")
_WEIGHTS = ("parameters(", "Parameter(", "requires_grad", ".weight", ".bias")

WORD = re.compile(r"\w+")
_CALLED_REVERSED = re.compile(r"\(([\w.]+)")
_AUGMENTED = re.compile(r"=(?<=[-+*/%@&|^]=)(?! *(?:\[|f?[\"']))")
_ITEM_STORE = re.compile(r"\](?<![\"']\]) *=(?!=)")
_WRITING_CALL = re.compile(r"\.(?<!init\.)(?!requires_grad_)[a-z]\w*[^\W_]_\(")
_OUT = re.compile(r"out=(?<!\wout=)")
_SWITCH = re.compile(r"inplace(?!(?: *: *bool)? *= *False)|max_norm *=")
_POSITIONAL_SWITCH = re.compile(r"(?:LU6?|lu|ut|ut[123]d|sh|oid|anh|old)\([^()=]*\bTrue")
_TEST = r"\b(?:if|elif|while|assert|and|or|not|float|int|bool)[ (]+"
_TESTED = re.compile(
    _TEST + r"(?:(\w+)(?:\[[^]\n]*\])? *(?:[<>:)\n]|[=!]=|and |or |else )|(?:torch|F)\.(?!is_)[a-z]\w*\()"
)
_COMPUTES = re.compile(r"(?:torch\.\w+|F\.\w+|self\.\w+|model|net)\(")
_ALIAS = re.compile(r" *(?! )(?:for )?([\w, ()]+) (?:=|in) (.*)")
_HOLDS_WEIGHT = re.compile(
    r"parameters\(|Parameter\(|requires_grad(?:=True|_\()"
    r"|\.(?:weight|bias)\w*(?:\[.*\]|\.(?:view|t)\(.*\))? *$"
)
_FUNCTION = re.compile(r"def (?!__init__)\w+\(\s*(?:self,\s*)?(\w+)(.*?)(?=\bdef |\Z)", re.S)
_LAYER = re.compile(r"self\.(\w+) = (?:[\w.]*Sequential\(\s*)?([\w.]+\([^()]*)")


def may_train(code: str) -> bool:
    return any(word in code for word in _TRAINING)


def is_plumbing(code: str) -> bool:
    if may_train(code) or any(word in code for word in ("optim", "add_argument", "Parameter")):
        return False
    if any(word in code for word in ("Dataset", "DataLoader", "PIL")):
        return code.count("nn.") == code.count("nn.Module")
    return not any(word in code for word in ("nn.", "Module", "forward", "model", "Model"))


def is_errand(code: str) -> bool:
    """A function that looks around the disk or the installation, whatever else its file holds."""
    if not any(word in code for word in _LOOKING_AROUND):
        return False
    return not may_train(code) and not any(
        word in code for word in ("torch.", "nn.", "optim", "add_argument")
    )


def knows_tensors(text: str) -> bool:
    return any(word in text for word in _TENSORS) or may_train(text)


def has_loss(code: str) -> bool:
    return any(word in code for word in _LOSSES)


def touches_gradients(code: str) -> bool:
    return any(word in code for word in _GRADIENTS) and bool(
        re.search(r"backward(?!s?_compat)|\.step\b|zero_grad|\.grad\b", code)
    )


def drives_training(code: str) -> bool:
    wrapped = code.count("_backward(") > code.count(".save_for_backward(")  # as in `manual_backward(`
    return wrapped or any(word in code for word in _DRIVES_TRAINING)


def has_weights(code: str) -> bool:
    return any(word in code for word in _WEIGHTS)


def writes(code: str) -> bool:
    """It changes something in place."""
    return _first_write(code) is not None


def _first_write(code: str) -> re.Match[str] | None:
    call = _WRITING_CALL.search(code) if "_(" in code else None
    return call or _AUGMENTED.search(code) or _ITEM_STORE.search(code) or _OUT.search(code)


def asks_for_writes(code: str) -> bool:
    """It has a layer or function work in place."""
    if ("inplace" in code or "max_norm" in code) and _SWITCH.search(code):
        return True
    return (" True)" in code or "(True)" in code) and _POSITIONAL_SWITCH.search(code) is not None


def _tracked_lines(code: str) -> Iterator[str]:
    """The lines outside `with no_grad()`."""
    depth = None
    for line in code.split("\n"):
        indent = len(line) - len(line.lstrip())
        if depth is None or (line.strip() and indent <= depth):
            depth = indent if "no_grad" in line else None
            yield line


def writes_weights(code: str, parameter_names: frozenset[str]) -> bool:
    """It changes what may be a parameter in place, which is a fault without any backward."""
    if not writes(code):
        return False
    names = set(parameter_names)
    for line in _tracked_lines(code):
        if write := _first_write(line):
            target = line[write.end() :] if write.re is _OUT else line[: write.start()].rpartition(" = ")[2]
            target = target.partition("[")[0] if target.count("[") > target.count("]") else target
            if ".data" not in target and (has_weights(target) or not names.isdisjoint(WORD.findall(target))):
                return True
        elif alias := _ALIAS.match(line):
            held = WORD.findall(alias[2])
            if _HOLDS_WEIGHT.search(alias[2]) or (held and held[-1] in names):
                names.update(WORD.findall(alias[1]))
    return False


def parameter_names(code: str) -> frozenset[str]:
    """The attributes that hold a parameter."""
    made = re.findall(r"self\.(\w+) = [^\n]*Parameter\w*\(", code)
    return frozenset(made + re.findall(r"register_parameter\([\"'](\w+)", code))


def reads_tensor(code: str) -> bool:
    """It turns what may be a tensor into a number, an array or a truth value."""
    if any(word in code for word in _READS):
        return True
    if "if " not in code and not any(
        word in code for word in ("while ", "assert ", "float(", "int(", "bool(")
    ):
        return False
    computed = set[str]()
    for line in code.split("\n"):
        if "if " in line or "while " in line or "assert " in line or "t(" in line or "bool(" in line:
            if computed or "torch." in line or "F." in line:
                if any(not name or name in computed for name in _TESTED.findall(line + "\n")):
                    return True
        targets, _, value = line.partition(" = ")
        if "(" in value and "." not in targets and _COMPUTES.search(value):
            computed.update(WORD.findall(targets))
    return False


@lru_cache(maxsize=512)
def writes_input(code: str) -> bool:
    """A function in it changes its first argument in place, before it gives that name another value."""
    switched = [f"self.{name}" for name, made in _LAYER.findall(code) if asks_for_writes(made + ")")]
    if not (switched or writes(code) or asks_for_writes(code)):
        return False
    for name, body in _FUNCTION.findall(code):
        for line in map(str.strip, _tracked_lines(body)):
            write = _first_write(line)
            if write and WORD.findall(line[: write.start()].rpartition(" = ")[2].removeprefix("return "))[
                :1
            ] == [name]:
                return True
            if any(f"{layer}({name})" in line for layer in switched) or (
                f"({name}, " in line and asks_for_writes(line)
            ):
                return True
            if line.startswith(f"{name} = ") and not line.startswith(
                (f"{name} = {name}[", f"{name} = {name}.")
            ):
                break
    return False


def only_delegates(code: str, function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
    options = function.args.kwarg
    if options is None or not all(
        isinstance(part, ast.Assign | ast.Return | ast.Expr) for part in function.body
    ):
        return False
    parameters = {parameter.arg for parameter in function.args.args}
    called = (name for name in callees(code) if not name.startswith(f"{options.arg}."))
    return not any("." in name or name in parameters for name in called)


def callees(code: str) -> list[str]:
    """The dotted names that are called. Searching backwards from each bracket spares trying every word."""
    return [name[::-1] for name in reversed(_CALLED_REVERSED.findall(code[::-1])) if name[-1] != "."]
