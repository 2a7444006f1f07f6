"""Each fix to the order of a training step gives the weights of the corrected program, under real torch."""

import pytest
import torch
from order_programs import PROGRAMS, versions

from gradsight.engine.verification import verified_fixes
from gradsight.syntax.text import apply_edits
from harness import run

# No right fix is known for these, so there may be none.
WITHHELD = {
    "early clear, warm-up",
    "late clip, closure",
    "no backward, clip",
    "no clear, attack between two training backwards",
    "no clear, attack within an accumulation",
    "no clear, step in a helper",
    "no clear, test of a call's result",
    "no step, accumulation",
    "no step, micro-batches",
    "no step, scaler",
    "no step, test of the loss",
    "no step, two backwards and a clip",
    "scaled clip, two optimizers",
}


def weights(text):
    variables = run(text)
    return torch.cat(
        [p.detach().flatten() for name in ("model", "head") for p in variables[name].parameters()]
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PROGRAMS)
def test_every_fix_gives_the_corrected_weights(workspace, name):
    faulty, corrected = versions(PROGRAMS[name])
    opened, expected = workspace.open(faulty, prelude=""), weights(corrected)
    fixes = [fix for finding in opened.findings for fix in verified_fixes(opened.analysis, finding)]
    assert opened.findings
    assert fixes or name in WITHHELD
    for fix in fixes:
        torch.testing.assert_close(weights(apply_edits(opened.text, fix.edits)), expected, msg=fix.title)
