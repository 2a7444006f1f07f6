"""A fault that the run saw, as a finding in the user's own names."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from itertools import chain

from gradsight.diagnostics.findings import Finding, Severity
from gradsight.fixes import losses, rewrites
from gradsight.probe import fixes
from gradsight.probe.places import Wanted, calling, is_write, site_at
from gradsight.probe.report import Fault, Place
from gradsight.project.files import Project
from gradsight.syntax.files import Site

_BACKWARD = calling("backward", "grad", "manual_backward")
_LISTED_NAMES = 4


class _Seen:
    """A fault, with its places looked up."""

    def __init__(self, project: Project, fault: Fault, site: Site) -> None:
        self.project, self.fault, self.site, self.facts = project, fault, site, fault.facts
        self.returned: Site | None = None

    def links(self, role: str, wanted: Wanted | None = None) -> list[Site]:
        sites = (site_at(self.project, place, wanted) for place in self.fault.links.get(role, ()))
        return [site for site in sites if site is not None]

    def link(self, role: str, wanted: Wanted | None = None) -> Site | None:
        return next(iter(self.links(role, wanted)), None)

    def at(self, site: Site) -> str:
        return f"{site.quoted(40)} ({site.place(self.site)})"

    def shape(self, key: str = "shape") -> str:
        return str(tuple(self.facts[key]))

    def finding(self, rule: str, message: str, severity: Severity = "warning") -> Finding:
        if self.fault.error:
            # What follows the first sentence is PyTorch's advice, which the finding replaces.
            error = re.split(r"(?<=[a-z)\]])[.:] | \(or directly|\n", self.fault.error)[0].rstrip(".")
            severity, message = "error", f'{message} PyTorch raised "{error}".'
        return Finding(rule, severity, losses.sentence(message), self.site.span)

    def loss(self) -> Site | None:
        """The code that gives a backward its loss."""
        given = rewrites.argument(self.site, 0, "tensors", "outputs", "loss")
        if not _BACKWARD(self.site.node):
            return self.returned
        if self.facts.get("function") == "backward" and (given is None or self.facts.get("has_gradient")):
            return rewrites.receiver(self.site)
        if given is not None and isinstance(given.node, ast.List | ast.Tuple):
            index = self.facts.get("index", 0)
            return given.at(given.node.elts[index]) if len(given.node.elts) == self.facts["roots"] else None
        return given if self.facts.get("roots") == 1 else None


def finding_of(project: Project, fault: Fault, fallback: Place) -> Finding | None:
    """`fallback` stands for code that is in no file of the user's, such as the backward of `--call`."""
    describe, wanted = _KINDS[fault.kind]
    wanted = wanted or calling(fault.facts.get("operation", ""))
    sites = (site_at(project, place, wanted) for place in (*fault.stack, *fault.links.get("returned", ())))
    site = next((site for site in sites if site is not None), None)
    if site is None:
        return _in_no_file(project, fault, fallback)
    seen = _Seen(project, fault, site)
    # Where a framework calls backward, the line that started it all is of little help.
    returned = None if _BACKWARD(site.node) else seen.link("returned")
    if returned is not None and isinstance(returned.node, ast.expr):
        seen.site = seen.returned = returned
    return describe(seen).link(site if seen.returned else None, "its backward runs from here")


def _in_no_file(project: Project, fault: Fault, fallback: Place) -> Finding | None:
    """A fault in the expression of `--call`, or in a library's own thread, shown where it has a link."""
    sites = (site_at(project, place) for place in (*chain(*fault.links.values()), fallback))
    site = next((site for site in sites if site is not None), None)
    if site is None:
        return None
    seen = _Seen(project, fault, site)
    finding = _KINDS[fault.kind][0](seen)
    finding.proposals = ()
    if fault.error:
        cause = "The fault is in the probed call or in a library, and not on this line."
        finding.message = seen.finding(finding.rule, cause).message
    return finding


def _holds(seen: _Seen) -> str:
    if seen.facts.get("gathered"):
        return f"one value per GPU, shape {seen.shape()}, from DataParallel"
    is_per_sample = seen.facts.get("reduction") == "none" and len(seen.facts["shape"]) == 1
    return f"{'one value per sample' if is_per_sample else 'many values'}, shape {seen.shape()}"


def _with_origin(seen: _Seen, finding: Finding) -> Finding:
    finding.link(seen.link("gathered"), "DataParallel gathers one value from each GPU")
    finding.link(seen.link("loss"), "the loss is computed here")
    made = seen.link("made")
    is_new = made is not None and all(other.span != made.span for other in finding.related)
    return finding.link(made if is_new else None, f"the shape {seen.shape()} comes from here")


def _non_scalar(seen: _Seen) -> Finding:
    loss = seen.loss()
    finding = seen.finding(
        "non-scalar-backward", f"{losses.named(loss)} is not a scalar: it has {_holds(seen)}."
    )
    return _with_origin(seen, finding).propose(*fixes.reductions(loss, seen.facts))


def _gradient_shape(seen: _Seen) -> Finding:
    output = losses.named(seen.loss(), "the output")
    message = f"The gradient has shape {seen.shape('gradient')}, but {output} has shape {seen.shape()}."
    finding = seen.finding("gradient-shape-mismatch", message)
    return finding.propose(*fixes.fitting_gradient(seen.site, seen.loss(), seen.facts))


def _non_tensor(seen: _Seen) -> Finding:
    parent = seen.site.file.parents.get(seen.site.node)
    if isinstance(seen.site.node, ast.Attribute) and isinstance(parent, ast.Call):
        seen.site = seen.site.at(parent)
    value = rewrites.receiver(seen.site) if calling("backward")(seen.site.node) else None
    kind = seen.facts["type"]
    is_method = kind in ("builtin_function_or_method", "method", "function")
    what = "a method that is never called" if is_method else "None" if kind == "NoneType" else f"a `{kind}`"
    message = f'{losses.named(value)} is {what}, not a tensor. Python raised "{seen.fault.error}".'
    finding = Finding("backward-on-non-tensor", "error", losses.sentence(message), seen.site.span)
    return finding.propose(*fixes.tensor_again(value, is_method, seen.facts))


def _is_tested_itself(site: Site) -> bool:
    """Unlike in `max(a, b)` or `a in b`, where something inside takes the truth of a tensor."""
    node = site.node
    if isinstance(node, ast.Compare):
        return len(node.ops) == 1 and not isinstance(node.ops[0], ast.In | ast.NotIn)
    if isinstance(node, ast.Call):
        return isinstance(node.func, ast.Attribute) and node.func.attr in ("isnan", "isinf", "isfinite")
    return isinstance(node, ast.Name | ast.Attribute | ast.Subscript)


def _read(seen: _Seen) -> Finding:
    site, how = seen.site, seen.facts["how"]
    subject: Site | None = None
    if how == "bool":
        subject = site if _is_tested_itself(site) else None
    elif how == "format" and isinstance(site.node, ast.FormattedValue | ast.JoinedStr):
        fields = [node.value for node in ast.walk(site.node) if isinstance(node, ast.FormattedValue)]
        subject = site.at(fields[0]) if len(fields) == 1 else None
    elif how == "index" and isinstance(site.node, ast.Subscript):
        subject = site.at(site.node.value)
    elif calling("item", "numpy")(site.node):
        subject = rewrites.receiver(site)
    elif calling("float", "int", "isnan", "isinf", "isfinite")(site.node):
        subject = rewrites.argument(site, 0)
    problems = {"index": "is a scalar, and has no element to index", "numpy": "requires grad"}
    problem = problems.get(how) or f"has {_holds(seen)}, not one"
    finding = seen.finding("invalid-scalar-read", f"{losses.named(subject, 'a tensor')} {problem}.")
    if how not in problems:
        _with_origin(seen, finding)
    return finding.propose(*fixes.valid_read(site, subject, seen.facts))


def _has_switch(node: ast.AST) -> bool:
    return any(keyword.arg in ("inplace", "max_norm") for keyword in getattr(node, "keywords", ()))


def _is_comparison(node: ast.AST) -> bool:
    callee = getattr(getattr(node, "func", None), "attr", "")
    return callee.endswith(("_loss", "_entropy", "_logits")) or isinstance(getattr(node, "op", 0), ast.Sub)


def _at_the_write(seen: _Seen) -> tuple[Site, Site | None]:
    """Moves the finding to what should be underlined. Gives the code that wrote, and the layer that asked."""
    write, layer = seen.site, seen.link("layer", _has_switch)
    if layer is not None and seen.facts.get("in_container"):
        seen.site = layer
    elif isinstance(write.node, ast.Subscript):
        seen.site = rewrites.statement_of(write)
    return write, layer


def _with_write(seen: _Seen, finding: Finding, write: Site, layer: Site | None) -> Finding:
    finding.link(layer, "this asks for the write").link(write if layer else None, "it runs here")
    return finding.link(seen.link("caller"), "called from here")


def _overwritten(seen: _Seen) -> Finding:
    saving = calling(*(save["operation"] for save in seen.facts["saves"]))
    savers, backward = seen.links("saved", saving), seen.link("backward", _BACKWARD)
    write, layer = _at_the_write(seen)
    is_result, is_step = seen.facts.get("is_result"), seen.facts.get("operation") == "step"
    saver = seen.at(savers[0]) if savers else "an earlier operation"
    if not seen.facts.get("operation"):
        message = f"A tensor that {saver} saved for backward was overwritten by code that cannot be traced."
    elif is_step:
        message = (
            f"{seen.site.quoted(40)} changes weights that {saver} saved for a backward that comes later."
        )
    else:
        what = "the result" if is_result else "an input" if savers else "a tensor"
        message = f"{seen.site.quoted(40)} overwrites {what} that {saver} saved for backward."
    finding = seen.finding("inplace-modifies-saved", message)
    for site, save in zip(savers, seen.facts.get("saves", ()), strict=False):
        finding.link(site, f"{save['operation']} saves its {'result' if save['is_result'] else 'input'} here")
    _with_write(seen, finding, write, layer).link(backward, "backward needs it here")
    if is_step:
        return finding.propose(fixes.later_step(write, backward))
    if not seen.facts.get("operation"):
        return finding
    return finding.propose(*fixes.spare_the_saved(write, layer, savers, seen.facts))


def _leaf_write(seen: _Seen) -> Finding:
    write, layer = _at_the_write(seen)
    message = f"{seen.site.quoted(40)} changes {seen.facts['target']}."
    finding = _with_write(seen, seen.finding("inplace-on-leaf", message), write, layer)
    finding.link(seen.link("used"), "the view is used here")
    return (
        finding
        if "used" in seen.fault.links
        else finding.propose(*fixes.allowed_write(write, layer, seen.facts))
    )


def _twice(seen: _Seen) -> Finding:
    shared, freed = seen.link("shared"), seen.link("freed", _BACKWARD)
    freer = f"the backward at {freed.place(seen.site)}" if freed else "an earlier backward"
    if freed == seen.site:
        freer = "this backward, on an earlier pass,"
    part = f"{seen.at(shared)}, whose graph" if shared else "a graph that"
    finding = seen.finding(
        "backward-twice", f"{losses.named(seen.loss())} depends on {part} {freer} has freed."
    )
    finding.link(shared, "the shared part of the graph").link(freed, "it is freed here")
    if freed is not None and freed != seen.site and not seen.facts["stepped_since"]:
        return finding.propose(fixes.retained(freed))
    return finding.propose(*fixes.detached_state(seen.site, seen.facts["carried"]))


def _detached(seen: _Seen) -> Finding:
    cut = seen.link("cut", calling("detach", "tensor", "argmax"))
    how = "runs with grad mode off" if seen.facts.get("cut") == "no_grad" else "cuts it off"
    cause = f": {seen.at(cut)} {how}" if cut else ""
    message = f"{losses.named(seen.loss())} depends on nothing that requires grad{cause}."
    finding = seen.finding("detached-loss", message).link(cut, "the graph is cut here")
    return finding.propose(fixes.uncut(cut, seen.facts.get("cut", "")))


def _loss_input(seen: _Seen) -> Finding:
    facts = seen.facts
    message = (
        f"`{facts['function']}` expects its {facts['role']} to be {facts['needs']}, but {facts['found']}."
    )
    if facts["function"] == "kl_div":
        message += " The result is no divergence, and can be negative or NaN."
    finding = seen.finding("wrong-loss-input", message).link(seen.link("made"), "the values come from here")
    return finding.propose(fixes.converted(seen.site, facts))


def _broadcast(seen: _Seen) -> Finding:
    node = seen.site.node
    if isinstance(node, ast.BinOp):
        sides: list[Site | None] = [seen.site.at(node.left), seen.site.at(node.right)]
    else:
        sides = [rewrites.argument(seen.site, index, name) for index, name in enumerate(("input", "target"))]
    if not seen.facts["is_direct"] or None in sides:
        sides = [None, None]
    message = (
        f"{losses.named(sides[0], 'the input')} has shape {seen.shape()}, "
        f"but {losses.named(sides[1], 'the target')} has shape {seen.shape('other')}."
    )
    if not seen.fault.error:
        message += (
            f" They broadcast to {seen.shape('result')}, so each prediction is compared with every target."
        )
    return seen.finding("loss-broadcast", message).propose(*fixes.same_shapes(sides, seen.facts))


def _listed(names: list[str]) -> str:
    more = f" and {len(names) - _LISTED_NAMES} more" if len(names) > _LISTED_NAMES else ""
    return ", ".join(f"`{name}`" for name in names[:_LISTED_NAMES]) + more


def _non_finite(seen: _Seen) -> Finding:
    facts, backward = seen.facts, seen.link("backward", _BACKWARD)
    subject = f"the gradient of {_listed(facts['names'])}" if facts["names"] else facts["subject"]
    when = "before" if facts["is_read"] else "at"
    origins = {
        "makes": f" It first appears in the result of {seen.site.quoted(40)}.",
        "receives": f" {seen.site.quoted(40)} already gets such values as its input.",
        "derivative": f" It first appears in the derivative of {seen.site.quoted(40)}.",
    }
    message = f"{subject} is {facts['value']} {when} backward {facts['backward']}."
    message += origins.get(facts["origin"], "")
    return seen.finding("non-finite-value", message).link(
        backward, "it is read here" if facts["is_read"] else "the backward"
    )


def _no_gradient(seen: _Seen) -> Finding:
    names = seen.facts["names"]
    message = (
        f"{_listed(names)} got no gradient in this run, though {'it is' if len(names) == 1 else 'they are'} "
        "trainable: no loss that was differentiated depends on "
        f"{'it' if len(names) == 1 else 'them'}."
    )
    finding = seen.finding("parameter-without-gradient", message, "hint")
    return finding.link(seen.link("step", calling("step")), "this step passes over them")


def _backward_fails(seen: _Seen) -> Finding:
    return seen.finding("backward-fails", f"The backward of {losses.named(seen.loss())} fails.")


_KINDS: dict[str, tuple[Callable[[_Seen], Finding], Wanted | None]] = {
    "non-scalar": (_non_scalar, _BACKWARD),
    "gradient-shape": (_gradient_shape, _BACKWARD),
    "non-tensor": (_non_tensor, _BACKWARD),
    "read": (_read, calling("item", "numpy", "float", "int")),
    "overwritten": (_overwritten, is_write),
    "leaf-write": (_leaf_write, is_write),
    "twice": (_twice, _BACKWARD),
    "detached": (_detached, _BACKWARD),
    "loss-input": (_loss_input, calling("kl_div", "binary_cross_entropy")),
    "broadcast": (_broadcast, _is_comparison),
    "non-finite": (_non_finite, None),
    "no-gradient": (_no_gradient, None),
    "backward-fails": (_backward_fails, _BACKWARD),
}
