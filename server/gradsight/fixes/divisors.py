"""What a mean must divide by, where a loss is masked, ignores some targets, or weights its classes."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from gradsight.diagnostics import losses
from gradsight.domain import shapes
from gradsight.domain.guards import UNSURE
from gradsight.domain.tensors import Derivation, Tensor
from gradsight.fixes import rewrites
from gradsight.syntax import variables
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, assigned, callee_name, receiver
from gradsight.syntax.per_file import nodes_in

IGNORED = -100  # torch's default `ignore_index`
MAX_DEPTH = 12
_PRODUCTS = ("mul", "multiply")
_QUOTIENTS = ("div", "divide", "true_divide")
_NO_MASKS = frozenset("rand randn rand_like randn_like linspace arange exp softmax sigmoid tensor".split())
# Methods without side effects, so a fix may repeat an expression that calls them.
_REPEATABLE = frozenset(
    (
        "view view_as reshape flatten squeeze unsqueeze transpose t permute contiguous expand expand_as "
        "float bool long int to type type_as cuda detach ne eq gt ge lt le logical_not size"
    ).split()
)


class Divisor(NamedTuple):
    code: str  # empty where it cannot be written down
    written_at: Site  # the operation whose variables `code` uses
    names: frozenset[str] = frozenset()
    is_built_in: bool = False  # the loss's own `reduction="mean"` divides by this
    is_weight: bool = False  # it is a sum of class weights, not a count
    doubt: str = ""  # what to check, where the factor is not shown to be a mask
    is_likely: bool = True

    def is_visible(self, place: Site) -> bool:
        """Whether its variables hold the same at `place`, which runs later."""
        made = self.written_at
        if not self.code or place.scope is not made.scope:
            return False
        if place.statement is made.statement:
            return True
        start, end = made.at(made.statement).span.start, place.at(place.statement).span.start
        uses = (n for n in ast.walk(made.node) if isinstance(n, ast.Name) and n.id in self.names)
        is_reached = made.file.parents[made.statement] in place.file.ancestors(place.node)
        return is_reached and not any(
            not access.reads and start <= made.at(access.node).span.start < end
            for name in uses
            for access in variables.accesses(made.at(name))
        )


def of(tensor: Tensor, depth: int = 0) -> Divisor | None:
    """What the tensor's sum must be divided by, if its masked or ignored elements are zero."""
    found = _as_made(tensor, depth) if depth < MAX_DEPTH else None
    for write in losses.updates(tensor) if depth < MAX_DEPTH else ():
        found = _by_mask(write, tensor) or (found if write.operation in _PRODUCTS + _QUOTIENTS else None)
    return _by_assignment(tensor) or found


def _as_made(tensor: Tensor, depth: int) -> Divisor | None:
    made, parts = tensor.derivation, losses.parts(tensor)
    if made and losses.is_fresh(tensor):
        return _built_in(made)
    if tensor.reduced_by:
        return None
    if made is None:
        is_whole = len(parts) == 1 and not isinstance(tensor.site.node, ast.Subscript | ast.BinOp)
        return of(parts[0], depth + 1) if is_whole else None
    mask = _by_mask(made, tensor)
    if mask and not mask.doubt:
        return mask
    inner = [of(part, depth + 1) for part in parts if not shapes.is_single(part.shape)]
    if made.operation in _PRODUCTS or made.operation == "neg":
        return next(filter(None, inner), mask)
    if made.operation in _QUOTIENTS:
        return inner[0] if inner and parts[0] is made.arguments[0] else None
    is_alike = len(inner) == len(made.arguments) and len({each and each.code for each in inner}) == 1
    return inner[0] if made.operation in ("add", "sub") and is_alike else None


def _built_in(call: Derivation) -> Divisor | None:
    if call.operation not in ("cross_entropy", "nll_loss"):
        return None
    scores, labels = call.arguments
    assert isinstance(scores, Tensor) and isinstance(labels, Tensor)
    is_soft = "float" in labels.dtype or shapes.rank(labels.shape) == (shapes.rank(scores.shape) or -1)
    ignores = "ignore_index" in call.options or _may_be_padded(labels, call.site)
    is_weight = "weight" in call.options
    if is_soft or not (ignores or is_weight):
        return None
    unwritten = Divisor("", call.site, is_built_in=True, is_weight=is_weight)
    target = argument(call.site, 1, "target")
    options = {name: _option(call, name) for name in ("weight", "ignore_index") if name in call.options}
    if target is None or not _is_repeatable(target) or not all(options.values()):
        return unwritten
    counted = f"{rewrites.as_operand(target)} != {options.get('ignore_index', IGNORED)}"
    if is_weight:
        picked = f"{rewrites.as_operand(target)}[{counted}]" if ignores else target.text
        code = f"{options['weight']}[{picked}].sum()"
    else:
        code = f"({counted}).sum()"
    return unwritten._replace(code=code, names=_names(code))


def _option(call: Derivation, name: str) -> str:
    """Code for an argument of the loss, or for the attribute of its module."""
    if "module" not in call.options:
        given = argument(call.site, {"weight": 2, "ignore_index": 4}[name], name)
        return rewrites.as_operand(given) if given and _is_repeatable(given) else ""
    callee = call.site.at(getattr(call.site.node, "func", call.site.node))
    if isinstance(callee.node, ast.Call):
        given = argument(callee, {"weight": 0, "ignore_index": 2}[name], name)
        return rewrites.as_operand(given) if given and _is_repeatable(given) else ""
    is_module = _is_repeatable(callee) and callee_name(call.site.node) != "forward"
    return f"{callee.text}.{name}" if is_module else ""


def _may_be_padded(labels: Tensor, call: Site) -> bool:
    """Whether some labels may be -100. A wrong yes is harmless: without such labels, both means are equal."""
    chain = _copies(labels)
    sites = [site for tensor in chain for site in (tensor.site, *(w.at.site for w in tensor.storage.writes))]
    if any(IGNORED in tensor.derivation.arguments for tensor in chain if tensor.derivation):
        return True
    if callee_name(chain[-1].site.node) in ("randint", "argmax", "arange") and len(sites) == len(chain):
        return False
    return any(
        isinstance(node.op, ast.USub) and getattr(node.operand, "value", None) == -IGNORED
        for file in {site.file for site in (call, *sites)}
        for node in nodes_in(file, ast.UnaryOp)
    )


def _copies(tensor: Tensor) -> list[Tensor]:
    """The tensor, then each one that it is a copy, a cast, a view or the complement (`1 - x`) of."""
    chain = [tensor]
    while not chain[-1].reduced_by and len(parts := losses.parts(chain[-1])) == 1 and parts[0] not in chain:
        made = chain[-1].derivation
        is_complement = isinstance(node := chain[-1].site.node, ast.BinOp) and isinstance(node.op, ast.Sub)
        if made or (isinstance(node, ast.BinOp) and not (is_complement and _is_bit(node.left))):
            break
        chain.append(parts[0])
    return chain


def _is_bit(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and node.value in (0, 1)


def _is_mask(tensor: Tensor, depth: int = 0) -> bool:
    """Whether it holds only zeros and ones."""
    chain = _copies(tensor)
    if any(each.dtype == "bool" for each in chain):
        return True
    origin = chain[-1]
    if (made := origin.derivation) is not None:
        factors = [part for part in made.arguments if isinstance(part, Tensor) and depth < MAX_DEPTH]
        is_product = made.operation in _PRODUCTS and len(factors) == 2
        return is_product and all(_is_mask(factor, depth + 1) for factor in factors)
    maker, data = callee_name(origin.site.node), argument(origin.site, 0)
    if maker in ("ones", "zeros", "ones_like", "zeros_like"):
        statements = [write.at.site.statement for write in origin.storage.writes]
        return bool(statements) and all(isinstance(s, ast.Assign) and _is_bit(s.value) for s in statements)
    return (
        maker.lower().endswith("tensor")
        and data is not None
        and all(isinstance(n, ast.List | ast.Load) or _is_bit(n) for n in ast.walk(data.node))
    )


def _operands(made: Derivation) -> Iterator[tuple[Tensor | float | None, Site | None]]:
    """Each argument with its code."""
    site, node = made.site, made.site.node
    codes: list[Site | None] = []
    if isinstance(node, ast.BinOp):
        codes = [site.at(node.left), site.at(node.right)]
    elif isinstance(node, ast.AugAssign):
        codes = [site.at(node.target), site.at(node.value)]
    elif isinstance(node, ast.Call) and callee_name(node).rstrip("_") == made.operation:
        codes = [site.at(part) for part in (*node.args, *(keyword.value for keyword in node.keywords))]
        if len(codes) < len(made.arguments):
            codes.insert(1 if made.operation == "where" else 0, receiver(site))
    is_matched = len(codes) == len(made.arguments)
    return zip(made.arguments, codes if is_matched else [None] * len(made.arguments), strict=True)


def _is_zero(value: Tensor | float | None) -> bool:
    if not isinstance(value, Tensor):
        return value == 0
    origin = _copies(value)[-1]
    given = argument(origin.site, 0)
    is_literal = given is not None and isinstance(given.node, ast.Constant) and given.node.value == 0
    maker = callee_name(origin.site.node)
    return not origin.storage.writes and ("zeros" in maker or (maker == "tensor" and is_literal))


def _by_mask(made: Derivation, result: Tensor) -> Divisor | None:
    operands = list(_operands(made))
    values = [value for value, _ in operands]
    if made.operation == "masked_fill" and len(values) == 3 and _is_zero(values[2]):
        return _counted(made.site, operands[1], operands[0], result, is_inverted=True)
    if made.operation == "where" and len(values) == 3 and any(map(_is_zero, values[1:])):
        is_inverted = _is_zero(values[1])
        return _counted(made.site, operands[0], operands[1 + is_inverted], result, is_inverted)
    if made.operation not in _PRODUCTS or len(values) != 2:
        return None
    for factor, loss in (operands[::-1], operands):
        mask, other = factor[0], loss[0]
        if not isinstance(mask, Tensor) or not isinstance(other, Tensor) or shapes.is_single(mask.shape):
            continue
        found = _counted(made.site, factor, loss, result)
        if _is_mask(mask):
            return _with_earlier_mask(found, other, factor[1])
        chain = _copies(mask)
        origin = chain[-1]
        is_computed = origin.terms or origin.cut or origin.loss or origin.derivation or mask.grad & ~UNSURE
        if is_computed or callee_name(origin.site.node) in _NO_MASKS or not (factor[1] and other.loss):
            continue
        # A factor for each sample is often a weight. One for each token is nearly always a mask.
        is_flattened = any(callee_name(t.site.node) in ("view", "reshape", "flatten") for t in chain)
        is_likely = other.is_torch_loss and (shapes.least_rank(other.shape) > 1 or is_flattened)
        if is_likely or "float" not in origin.dtype:
            return found._replace(doubt=f"check that {factor[1].quoted(30)} is a mask", is_likely=is_likely)
    return None


def _with_earlier_mask(found: Divisor, loss: Tensor, mask: Site | None) -> Divisor:
    """For `loss * first * second`, count only the elements that both masks keep."""
    made = loss.derivation
    for factor, code in _operands(made) if made and made.operation in _PRODUCTS else ():
        if isinstance(factor, Tensor) and _is_mask(factor):
            if not (mask and code and found.code and _is_repeatable(code)):
                return found._replace(code="")
            both = f"({rewrites.as_operand(code)} * {rewrites.as_operand(mask)}).sum()"
            is_plain = factor.shape == loss.shape and code.statement is mask.statement
            return found._replace(code=both if is_plain else "", names=_names(both))
    return found


def _counted(
    site: Site,
    mask: tuple[Tensor | float | None, Site | None],
    loss: tuple[Tensor | float | None, Site | None],
    result: Tensor,
    is_inverted: bool = False,
) -> Divisor:
    (kept, code), (_, loss_code) = mask, loss
    if code is None or not isinstance(kept, Tensor) or not _is_repeatable(code):
        return Divisor("", site)
    text = _complement(code) if is_inverted else rewrites.as_operand(code)
    # KL divergence is summed over the classes, so the mask is not expanded over them.
    if _is_spread(kept, result) and not (result.loss and result.loss.function == "kl_div"):
        if loss_code is None or not _is_repeatable(loss_code):
            sizes = shapes.count(result.shape), shapes.count(kept.shape)
            count = f"({text}.sum() * {sizes[0] // sizes[1]})" if sizes[0] and sizes[1] else ""
            return Divisor(count, site, _names(count))
        text = f"{text}.expand_as({loss_code.text})"
    return Divisor(f"{text}.sum()", site, _names(text))


def _is_spread(mask: Tensor, result: Tensor) -> bool:
    """Whether one element of the mask may cover several of the loss."""
    if mask.shape == result.shape and shapes.rank(mask.shape) is not None:
        return 1 in mask.shape and shapes.count(mask.shape) is None
    ranks = shapes.rank(mask.shape), shapes.rank(result.shape)
    is_per_target = bool(result.loss and result.loss.function in ("cross_entropy", "nll_loss"))
    return 1 in mask.shape or (ranks[0] != ranks[1] if all(ranks) else not is_per_target)


def _complement(mask: Site) -> str:
    if isinstance(mask.node, ast.UnaryOp) and isinstance(mask.node.op, ast.Invert):
        return rewrites.as_operand(mask.at(mask.node.operand))
    return f"(~{rewrites.as_operand(mask)})"


def _by_assignment(tensor: Tensor) -> Divisor | None:
    """The divisor after `loss[padding] = 0`, where the index is a boolean mask."""
    for write in tensor.storage.writes[-1:]:
        site, statement = write.at.site, write.at.site.statement
        is_zeroed = isinstance(statement, ast.Assign) and getattr(statement.value, "value", None) == 0
        if is_zeroed and isinstance(site.node, ast.Subscript) and shapes.rank(tensor.shape):
            index = site.at(site.node.slice)
            if _is_test(index):
                is_alike = shapes.rank(tensor.shape) == 1 or tensor.is_torch_loss
                code = f"{_complement(index)}.sum()" if is_alike and _is_repeatable(index) else ""
                return Divisor(code, index, _names(code))
    return None


def _is_test(code: Site) -> bool:
    """Whether the code is like `a == b` or `~a`, or is a variable that is only assigned such values."""
    values: list[ast.AST | None] = [code.node]
    if isinstance(code.node, ast.Name):
        stores = (code.file.parents[each.node] for each in variables.accesses(code) if not each.reads)
        values = [getattr(store, "value", None) if assigned(store) else None for store in stores]
    return bool(values) and all(
        isinstance(value, ast.Compare) or isinstance(getattr(value, "op", None), ast.Invert)
        for value in values
    )


def _is_repeatable(code: Site) -> bool:
    return code.span.start.line == code.span.end.line and all(
        callee_name(node) in _REPEATABLE if isinstance(node, ast.Call) else type(node) is not ast.NamedExpr
        for node in ast.walk(code.node)
    )


def _names(code: str) -> frozenset[str]:
    return frozenset(node.id for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Name))
