"""`outputs[0]` of a transformers model is the loss if labels were passed, and otherwise the logits."""

import pytest

from harness import IMPORTS

PROGRAM = """\
import data
from transformers import AutoModelForSequenceClassification as Model
model = {wrapper}(Model.from_pretrained("name"))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def update(value):
    value.backward()
for step, batch in enumerate(data.batches()):
    {body}
"""


def opened(workspace, body, wrapper=""):
    return workspace.open(PROGRAM.format(wrapper=wrapper, body=body.replace("\n", "\n    ")), IMPORTS)


@pytest.mark.parametrize("backward", ["loss.backward()", "update(loss)", "go = loss.backward\ngo()"])
@pytest.mark.parametrize(
    ("wrapper", "found"), [("nn.DataParallel", ["warning non-scalar-backward"]), ("", [])]
)
def test_the_first_output_is_one_loss_per_gpu(backward, wrapper, found, workspace):
    body = f"optimizer.zero_grad()\nloss = model(**batch)[0]\n{backward}\noptimizer.step()"
    result = opened(workspace, body, wrapper)
    assert result.summary == found
    assert all("one value per GPU" in finding.message for finding in result.findings)


def test_the_first_output_may_be_the_logits_in_a_loop_that_trains(workspace):
    body = """optimizer.zero_grad()
logits = model(**batch)[0]
print(logits[0], logits.argmax(1))
F.cross_entropy(logits, batch.y).backward()
optimizer.step()"""
    assert opened(workspace, body).summary == []


def test_a_backward_on_the_first_output_lets_a_warning_rest_on_the_labels(workspace):
    body = (
        "update(model(**batch)[0])\nif (step + 1) % 4 == 0:\n    optimizer.step()\n    optimizer.zero_grad()"
    )
    assert opened(workspace, body).summary == ["hint unscaled-accumulation"]


def test_without_labels_the_first_output_is_the_logits(workspace):
    body = "optimizer.zero_grad()\nupdate(model(input_ids=batch)[0])\noptimizer.step()"
    assert opened(workspace, body).summary == ["warning non-scalar-backward"]
