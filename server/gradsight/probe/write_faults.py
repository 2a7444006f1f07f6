"""The faults of in-place writes, from what a run reported."""

from __future__ import annotations

import ast
from itertools import pairwise

from gradsight.diagnostics.writes import Copy, SaveSite, WriteSite, written_variable
from gradsight.probe.located import LocatedFault, is_backward
from gradsight.probe.places import calling
from gradsight.probe.report import Json
from gradsight.rules.inplace_modifies_saved import OverwrittenSave
from gradsight.rules.inplace_on_leaf import WriteToLeaf
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import assigned, callee_name, is_same_expression, siblings, statement_of


def leaf_write(seen: LocatedFault) -> WriteToLeaf:
    write, facts = _write(seen), seen.facts
    used_at = seen.link("used")
    return WriteToLeaf(
        write.underlined, seen.verdict, write, facts["target"], facts["is_trained"], used_at=used_at
    )


def overwritten(seen: LocatedFault) -> OverwrittenSave:
    write, reported = _write(seen), seen.facts["saves"]
    sites = seen.links("saved", calling(*(save["operation"] for save in reported)))
    saves = [
        (SaveSite(site, save["operation"], save["is_result"]), save)
        for site, save in zip(sites, reported, strict=True)
        if site is not None
    ]
    variable, backward = written_variable(write.site), seen.link("backward", is_backward)
    saved = [_saved_code(save, facts, variable) for save, facts in saves]
    # Cloning helps only if it covers every operation that saved the tensor.
    is_spared = bool(saved) and all(saved) and len(saved) == seen.facts["savers"]
    found = (
        Copy(site, save.is_result) for (save, _), sites in zip(saves, saved, strict=True) for site in sites
    )
    copies = tuple(dict.fromkeys(found)) if is_spared else ()
    return OverwrittenSave(
        write.underlined,
        seen.verdict,
        write,
        tuple(save for save, _ in saves),
        backward,
        (copies,) if copies else (),
        _next_step(backward) if write.operation == "step" else None,
        has_no_alias=len(copies) == 1 and copies[0].is_result and _was_just_named(write.site, copies[0].site),
    )


def _has_switch(node: ast.AST) -> bool:
    return any(keyword.arg in ("inplace", "max_norm") for keyword in getattr(node, "keywords", ()))


def _write(seen: LocatedFault) -> WriteSite:
    site, facts, variable = seen.site, seen.facts, written_variable(seen.site)
    switch = seen.link("layer", _has_switch) or (site if _has_switch(site.node) else None)
    has_keyword = switch is not None and any(
        key.arg == "inplace" for key in getattr(switch.node, "keywords", ())
    )
    return WriteSite(
        site,
        facts.get("operation") or "",
        switch,
        has_flag=has_keyword or facts.get("has_switch", False),
        in_container=facts.get("in_container", False),
        caller=seen.link("caller"),
        is_analysed=False,
        variable_holds=facts.get("variables", {}).get(variable and getattr(variable.node, "id", None), ""),
    )


def _saved_code(save: SaveSite, facts: Json, written: Site | None) -> list[Site]:
    """The code whose value an operation saved, if that is beyond doubt."""
    if facts["is_write"] or not facts["is_direct"] or not isinstance(save.site.node, ast.expr):
        return []

    def holds_it(node: ast.AST) -> bool:
        root = node.value if isinstance(node, ast.Subscript) else node
        is_written = written is not None and is_same_expression(root, written.node)
        return is_written or (isinstance(root, ast.Name) and root.id in facts["names"])

    return [site for site in save.candidates if save.is_result or holds_it(site.node)]


def _was_just_named(write: Site, saver: Site) -> bool:
    """Whether the statement just before the write gave the saver's fresh result its only name."""
    made, variable = saver.statement, written_variable(write)
    return (
        variable is not None
        and isinstance(variable.node, ast.Name)
        and getattr(made, "value", None) is saver.node
        and is_same_expression(assigned(made), [variable.node])
        and (made, write.statement) in pairwise(siblings(statement_of(write)))
    )


def _next_step(backward: Site | None) -> Site | None:
    """The step after the backward, found by syntax because the run ended before it."""
    if backward is None or callee_name(backward.node) != "backward":
        return None
    block = siblings(statement_of(backward))
    later = block[block.index(backward.statement) :] if block else []
    calls = (node.value for node in later if isinstance(node, ast.Expr))
    return next((backward.at(call) for call in calls if callee_name(call) == "step"), None)
