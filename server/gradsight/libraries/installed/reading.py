"""Models of the user's environment that no shipped summary covers. Each is read once, and never imported."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from gradsight.domain.values import (
    NO,
    NONE,
    Call,
    Class,
    Const,
    External,
    Instance,
    Native,
    Seq,
    Unknown,
    Value,
    constant,
    is_none,
)
from gradsight.interp.core import calls
from gradsight.interp.library import Library
from gradsight.interp.state import Interpreter
from gradsight.libraries.installed import building, interpreting, shipped, transformer_heads
from gradsight.libraries.installed.interpreting import IS_READING, SIZES, UNKNOWN, Recipe
from gradsight.libraries.installed.summary import ModuleSummary
from gradsight.libraries.pretrained import CONFIG, PRETRAINED
from gradsight.libraries.registry import put
from gradsight.project import records, tally
from gradsight.project.files import Project
from gradsight.project.indexes import index_of
from gradsight.project.observations import Recorded, question
from gradsight.project.resolver import Resolver

CREATE_MODEL = "timm.create_model"
# Where packages keep their models of images. Looking up every installed name would cost too much.
_HOMES = ("torchvision.models.", "timm.models.", "segmentation_models_pytorch.", "monai.networks.nets.")
_LOADED = re.compile(r"transformers\.(?:\w+\.)*(?!Auto)([A-Z]\w*For\w+)(\.from_pretrained)?")
_PRETRAINED = Class("transformers.PreTrainedModel", [building.SUMMARISED, *PRETRAINED.order], opaque=True)
# These only load weights. They may also turn an auxiliary head on or off.
_WEIGHTS = ("weights", "pretrained", "encoder_weights", "weights_backbone")
_TIMM_SIZES = ("num_classes", "in_chans")  # the tag of the weights may set them
MAX_SEARCHED = 24  # of timm's files, for the one that defines a model
MAX_REMEMBERED = 64


@dataclass(frozen=True)
class _Answer:
    summary: ModuleSummary | None


_remembered: dict[str, Recorded[_Answer]] = {}


def read_model(run: Interpreter, callee: Value, call: Call) -> Value | None:
    """The model that a call of an installed class or function makes, if its source shows that."""
    if not isinstance(callee, External) or IS_READING in run.memo:
        return None
    if loaded := _LOADED.fullmatch(callee.dotted):
        return _read_head(run, loaded[1], call)
    # Detection models take lists of images and targets, so they are left out.
    takes_images = callee.dotted.startswith((*_HOMES, CREATE_MODEL)) and ".detection." not in callee.dotted
    if not takes_images or call.more_args or call.more_kwargs:
        return None
    return _read_image_model(run, callee.dotted, call)


def _read_image_model(run: Interpreter, dotted: str, call: Call) -> Value | None:
    package, args = dotted.partition(".")[0], call.args
    if not run.project.observe(_home, package):
        return None
    given = {name: value for name, value in call.kwargs.items() if not is_none(value)}
    has_weights = any(constant(given[name], True) for name in _WEIGHTS if name in given)
    if dotted == CREATE_MODEL:
        name = constant(call.get(0))
        if not isinstance(name, str) or constant(given.get("features_only", NO), True):
            return None
        dotted, args = f"{CREATE_MODEL}.{name.partition('.')[0]}", []
        given = {**{size: run.unknown("int") for size in _TIMM_SIZES}, **given}
    left_out = {*_WEIGHTS, *shipped.neutral_arguments(package)} - {"img_size"}
    given = {name: value for name, value in sorted(given.items()) if name not in left_out}
    if not all(map(_is_setting, (*args, *given.values()))):
        return None
    if any(isinstance(value, Unknown) and value.symbol.default == 0 for value in map(given.get, SIZES)):
        return None  # no classes means no head
    kwargs = {name: _plain(value) for name, value in given.items()}
    kwargs |= {name: UNKNOWN for name in SIZES if type(kwargs.get(name)) is int and kwargs[name] > 0}
    kwargs |= {"encoder_weights": None} if package == "segmentation_models_pytorch" else {}
    request = json.dumps([[_plain(value) for value in args], kwargs])
    if (summary := run.project.observe(_summary, dotted, request).summary) is None:
        return None
    if has_weights and package == "torchvision" and not summary.chain:
        summary = replace(summary, output=None, evaluated=None, complete=False)
    tally.current().summaries[dotted, "installed"] = summary.complete
    return building.build(run, summary, {**{str(index): value for index, value in enumerate(args)}, **given})


def _is_setting(value: Value) -> bool:
    """Whether an argument is a plain setting. A summary cannot hold a layer or a backbone."""
    if isinstance(value, Seq):
        return all(isinstance(item, Const | Unknown) and _is_setting(item) for item in value.values)
    if isinstance(value, Unknown):
        return bool(value.kind) or (value.made_at is None and value.weights is None and not value.is_layer)
    return isinstance(value, Const)


def _read_head(run: Interpreter, name: str, call: Call) -> Value | None:
    if not run.project.observe(_home, "transformers"):
        return None
    if (summary := run.project.observe(_summary, f"transformers.{name}", "").summary) is None:
        return None
    tally.current().summaries[f"transformers.{name}", "installed"] = summary.complete
    model = Instance(_PRETRAINED, run.pc, run.here)
    put(run, model, "config", calls.call_value(run, CONFIG, Call([], call.kwargs)))
    building.fill(run, model, summary, {})
    return model


def _plain(value: Value) -> Any:
    if isinstance(value, Seq):
        items = [_plain(item) for item in value.values]
        return UNKNOWN if value.gap or UNKNOWN in items else items
    is_plain = isinstance(value, Const) and isinstance(value.value, int | float | str | None)
    return constant(value) if is_plain else UNKNOWN


@question
def _home(project: Project, package: str) -> Path | None:
    return next(filter(None, (project.find_in(folder, package) for folder in project.site_packages)), None)


@question
def _release(project: Project, package: Path) -> tuple[str, ...]:
    return tuple(sorted(path.name for path in package.parent.glob(f"{package.name}-*.dist-info")))


@question
def _modules_in(project: Project, folder: Path) -> tuple[str, ...]:
    with suppress(OSError):
        return tuple(sorted(name for name in os.listdir(folder) if name[0] != "_"))
    return ()


@question
def _summary(project: Project, dotted: str, request: str) -> _Answer:
    """From memory, the disk cache or source. It holds while the files that were read stay the same."""
    key = repr((dotted, request, project.site_packages))
    known = _remembered.pop(key, None)
    if known is None or not project.agrees_with(known.observations):
        known = records.recall(project, _Answer, key)
        if known is None:
            known = project.record(lambda: _Answer(_read(project, dotted, request)))
            records.keep(project, key, known)
    _remembered[key] = known
    if len(_remembered) > MAX_REMEMBERED:
        del _remembered[next(iter(_remembered))]
    return known.value


def _libraries(package: str) -> Library:
    from gradsight.libraries.library import Libraries  # here, to avoid an import cycle

    class WithoutEnvironment(Libraries):
        """Takes every environment variable to be unset, so that the default implementation is read."""

        def external(self, run: Interpreter, dotted: str) -> Value | None:
            if dotted in ("os.environ.get", "os.getenv"):
                return Native(dotted, lambda _, call: call.get(1, "default") or NONE)
            # A relative import that is not followed still names a part of the package.
            return super().external(run, package + dotted if dotted.startswith(".") else dotted)

    return WithoutEnvironment()


def _read(project: Project, dotted: str, request: str) -> ModuleSummary | None:
    package, *parts, name = dotted.split(".")
    if (home := project.observe(_home, package)) is None:
        return None
    project.observe(_release, home.parent)  # so that another version is read again
    if package == "transformers":
        files = _modeling_files(project, home, name)
    elif dotted.startswith(f"{CREATE_MODEL}."):
        files = _likely_files(project, home, name)
    else:
        files = _imported_from(project, home, [*parts, name])
    if (path := next((path for path in files if name in index_of(project, path).names), None)) is None:
        return None
    if package == "transformers":
        return transformer_heads.summarise(project, _libraries(package), path, name)
    return interpreting.summarise(project, _libraries(package), Recipe(path, name, *json.loads(request)))


def _imported_from(project: Project, module: Path, parts: list[str]) -> Iterator[Path]:
    resolver = Resolver(project, project.root / "<summary>.py")
    while len(parts) > 1 and (submodule := resolver.submodule(module, parts[0])):
        module, parts = submodule, parts[1:]
    return (target.path for target in resolver.targets(module, ".".join(parts)) if target.path)


def _likely_files(project: Project, home: Path, name: str) -> Iterator[Path]:
    """timm's files, those named most like the model first. The caller checks which one defines it."""
    spelled = name.replace("vit_", "vision_transformer_")

    def likeness(file: str) -> int:
        return -SequenceMatcher(None, file.removesuffix(".py"), spelled).find_longest_match().size

    folder = home.parent / "models"
    files = sorted(project.observe(_modules_in, folder), key=lambda file: (likeness(file), len(file)))
    return (folder / file for file in files[:MAX_SEARCHED])


def _modeling_files(project: Project, home: Path, name: str) -> Iterator[Path]:
    """The name of a class of transformers starts with that of its architecture's folder."""
    folder = home.parent / "models"
    fitting = [
        one for one in project.observe(_modules_in, folder) if name.lower().startswith(one.replace("_", ""))
    ]
    return (folder / one / f"modeling_{one}.py" for one in sorted(fitting, key=len, reverse=True))
