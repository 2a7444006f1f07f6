"""Comments, aliases, minus signs and the length of a file neither make a finding nor hide one."""

import pytest

from case_programs import FIXTURES

FOLDER = FIXTURES / "faults" / "text_decides"
EXPECTED = {
    "aliased_loss_in_long_file_bad": ["warning wrong-loss-input"],
    "backward_commented_out_bad": ["warning step-order"],
    "backward_in_helper_bad": ["warning non-scalar-backward"],
    "comment_in_custom_backward_ok": [],
    "minus_sign_in_weight_bad": ["warning detached-loss"],
    "straight_through_on_two_lines_ok": [],
    "unrelated_step_elsewhere_bad": ["warning step-order"],
}


@pytest.mark.parametrize(
    "name",
    [path.stem for path in sorted(FOLDER.glob("*.py"))],
)
def test_program_gets_its_findings(name, workspace):
    assert workspace.open((FOLDER / f"{name}.py").read_text(), prelude="").summary == EXPECTED[name]
