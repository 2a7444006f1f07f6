"""Each fix to the order of a training step gives the weights of the corrected program, under real torch."""

import intent_programs
import order_programs
import pytest
import torch

from gradsight.engine.verification import verified_fixes
from gradsight.syntax.text import apply_edits
from harness import run

PROGRAMS = order_programs.PROGRAMS | intent_programs.PROGRAMS
# The rules find nothing in these.
MISSED = {
    "count and a test of the loss in one flag",
    "count of bad labels in the batch",
    "budget of tokens",
    "early clear of a trunk, head stepped first",
    "trainer that counts in a method",
}
# No right fix is known for these, so there may be none.
WITHHELD = {
    "FGM on a layer's weight",
    "SAM",
    "VAE-GAN of unknown networks, decoder",
    "VAE-GAN, decoder",
    "actor and critic, actor first",
    "flag from the batch",
    "flag in a dict",
    "flag that alternates",
    "flags looked up by the counter",
    "joint loss of unknown networks",
    "joint loss, then an auxiliary one",
    "joint loss, then an auxiliary one, early clear",
    "joint loss, then one on detached features",
    "learned temperature, then an auxiliary loss",
    "list of complaints",
    "literals under a test of the batch",
    "monitor of spikes",
    "remainder that drops batches",
    "saliency is logged before an auxiliary loss",
    "tasks with a shared trunk",
    "weighted clean and adversarial losses",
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
    faulty, corrected = order_programs.versions(PROGRAMS[name])
    opened, expected = workspace.open(faulty, prelude=""), weights(corrected)
    fixes = [fix for finding in opened.findings for fix in verified_fixes(opened.analysis, finding)]
    assert bool(opened.findings) == (name not in MISSED)
    assert fixes or name in WITHHELD | MISSED
    for fix in fixes:
        torch.testing.assert_close(weights(apply_edits(opened.text, fix.edits)), expected, msg=fix.title)


def test_a_step_that_waits_for_accelerate_keeps_the_gradients_until_then(workspace):
    faulty, corrected = order_programs.versions("""
        from accelerate import Accelerator
        accelerator = Accelerator(gradient_accumulation_steps=2)
        for x, y in loader:
            with accelerator.accumulate(model):
                accelerator.backward(F.cross_entropy(model(x), y))
                if accelerator.sync_gradients:
                    opt.step()
                    opt.zero_grad()  # +
    """)
    opened = workspace.open(faulty, prelude="")
    fixes = [fix for finding in opened.findings for fix in verified_fixes(opened.analysis, finding)]
    assert [apply_edits(opened.text, fix.edits) for fix in fixes] == [corrected]


def test_a_setting_that_is_named_like_the_flag_of_accelerate_is_a_setting(workspace):
    def titles(name):
        faulty, _ = order_programs.versions(f"""
            import argparse
            args = argparse.Namespace({name}=True)
            for x, y in loader:
                F.cross_entropy(model(x), y).backward()
                opt.zero_grad()
                if args.{name}:
                    opt.step()
        """)
        opened = workspace.open(faulty, prelude="")
        return [fix.title for finding in opened.findings for fix in verified_fixes(opened.analysis, finding)]

    assert titles("sync_gradients") == titles("trains") != []
