"""A fault that a run reported, with its places looked up in the code."""

from __future__ import annotations

import re
from dataclasses import dataclass

from gradsight.diagnostics.backwards import BackwardSite, for_root
from gradsight.diagnostics.certainty import Verdict
from gradsight.probe.places import Wanted, calling, site_at
from gradsight.probe.report import Json, ReportedFault
from gradsight.project.files import Project
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, receiver

is_backward = calling("backward", "grad", "manual_backward")
_END_OF_SENTENCE = re.compile(r"(?<=[a-z)\]])(?:\. |(?<!CUDA error): (?![\d']))| \(or directly|\n")


def function_name(reported: str) -> str:
    """The analysis's name for a backward function."""
    return "autograd.grad" if reported == "grad" else reported


@dataclass(frozen=True)
class LocatedFault:
    project: Project
    reported: ReportedFault
    site: Site
    is_returned_loss: bool = False  # `site` computes a loss, on which a framework calls backward

    @property
    def facts(self) -> Json:
        return self.reported.facts

    @property
    def verdict(self) -> Verdict:
        # What follows the first sentence is PyTorch's advice, which the finding replaces.
        return Verdict(True, observed_error=_END_OF_SENTENCE.split(self.reported.error)[0].rstrip("."))

    def links(self, role: str, wanted: Wanted | None = None) -> list[Site | None]:
        places = self.reported.links.get(role, [])
        if role == "made" and places == self.reported.stack[:1] and self._is_handed_on:
            # A library scaled the loss, so the run puts it at `trainer.fit`. Use the hook's `return` instead.
            places = self.reported.links["returned"]
        return [site_at(self.project, place, wanted) for place in places]

    @property
    def _is_handed_on(self) -> bool:
        return "returned" in self.reported.links and self.backward.function == "wrapper"

    def link(self, role: str, wanted: Wanted | None = None) -> Site | None:
        return next(filter(None, self.links(role, wanted)), None)

    @property
    def backward(self) -> BackwardSite:
        """The backward call that raised this fault."""
        function, index, roots = (
            function_name(self.facts["function"]),
            self.facts["index"],
            self.facts["roots"],
        )
        given = argument(self.site, 0, "tensors", "outputs", "loss")
        if not is_backward(self.site.node):
            return BackwardSite(
                self.site, "wrapper", self.site if self.is_returned_loss else None, index, roots
            )
        if function == "backward" and (given is None or self.facts["has_gradient"]):
            return BackwardSite(self.site, function, receiver(self.site), index, roots)
        # The loss is an argument of the user's call, as in `accelerator.backward(loss)`.
        function = "wrapper" if function == "backward" else function
        return BackwardSite(self.site, function, for_root(given, index, roots), index, roots)
