"""Summarising a class of the installed transformers, as far as its loss.

Only the folder of the class's architecture is read. What that imports from the rest of the package is known
by name, as it is in a project's own model.
"""

from __future__ import annotations

from pathlib import Path

from gradsight.domain.choices import options
from gradsight.domain.guards import TooComplex
from gradsight.domain.shapes import SCALAR, Batch, Rest
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import YES, Call, Class, Function, Instance, Value, is_none
from gradsight.interp.core import attributes, calls, imports
from gradsight.interp.library import Library
from gradsight.interp.state import Interpreter
from gradsight.libraries.installed import interpreting
from gradsight.libraries.installed.summary import ModuleSummary, Output
from gradsight.libraries.model_outputs import OUTPUT
from gradsight.libraries.pretrained import CONFIG, PRETRAINED
from gradsight.project.files import Project
from gradsight.project.resolver import Resolver
from gradsight.syntax.outline import Imported

_TARGETS = ("labels", "start_positions", "end_positions", "next_sentence_label")


class _WithinFolder(Resolver):
    def modules(self, importer: Path, origin: Imported) -> list[Path | None]:
        is_sibling = origin.level == 1 and not "".join(origin.module).startswith("configuration_")
        return (
            super().modules(importer, origin)
            if is_sibling
            else [None] * (len(origin.module) + bool(origin.level))
        )


def summarise(project: Project, library: Library, path: Path, name: str) -> ModuleSummary | None:
    """None unless the class's output starts with a loss that is known to be a scalar."""
    run = interpreting.new_interpreter(project, library)
    run.resolver = _WithinFolder(project, run.script.path)
    try:
        cls = attributes.get_attribute(run, imports.module_at(run, path), name)
        is_model = isinstance(cls, Class) and cls.derives_from(PRETRAINED)
        forward = cls.find("forward") if isinstance(cls, Class) and is_model else None
        return (
            _summary(run, cls, forward) if isinstance(cls, Class) and isinstance(forward, Function) else None
        )
    except (TooComplex, RecursionError):
        return None
    finally:
        run.logic.dissolve()


def _summary(run: Interpreter, cls: Class, forward: Function) -> ModuleSummary | None:
    inputs = [parameter.arg for parameter in forward.node.args.args[1:]]
    targets = tuple(name for name in _TARGETS if name in inputs)
    if not targets:
        return None
    model = calls.call_value(run, cls, Call([Instance(CONFIG, run.pc)]))

    def losses(*names: str) -> list[Value]:
        """The values other than None that `output.loss` may have when these inputs are given."""
        given: dict[str, Value] = {name: Tensor((Batch.SIZE, Rest.PLAIN), run.here) for name in names}
        given |= {"return_dict": YES} if "return_dict" in inputs else {}
        found: list[Value] = []
        for _, output in options(calls.call_value(run, model, Call([], given)), run.pc):
            loss = attributes.get_attribute(run, output, "loss") if _starts_with_loss(output) else output
            found += [option for _, option in options(loss, run.pc) if not is_none(option)]
        return found

    found = losses(inputs[0], *targets)
    scalars = [loss for loss in found if isinstance(loss, Tensor) and loss.shape == SCALAR and loss.loss]
    if not found or scalars != found or losses(inputs[0]) or not run.pc:
        return None
    reduction, *others = {loss.loss.reduction for loss in scalars if loss.loss}
    loss = Output(shape=(), reduction="unknown" if others else reduction, needs=targets)
    output = Output("record", parts={"loss": loss}, is_open=True)
    return ModuleSummary(cls.name, has_group=True, inputs=tuple(inputs[:1]), output=output, complete=False)


def _starts_with_loss(output: Value) -> bool:
    if not isinstance(output, Instance) or not output.cls.derives_from(OUTPUT):
        return False
    return next(iter(output.cls.fields or output.cls.attributes), None) == "loss"
