"""A probe that lacks its data, and the button that runs it on a stand-in batch."""

import sys

import pytest
from lsprotocol import types

from lsp_editor import editing, until

CPU = {"interpreter": sys.executable, "probe": {"device": "cpu"}}
TRAIN = """\
import torch

class Rows(torch.utils.data.Dataset):
    def __init__(self):
        self.rows = torch.load("absent.pt")

    def __len__(self):
        return len(self.rows)

model = torch.nn.Linear(4, 3)
for x, y in torch.utils.data.DataLoader(Rows(), batch_size=8):
    torch.nn.functional.cross_entropy(model(x), y, reduction="none").backward()
"""


@pytest.mark.thorough
async def test_one_click_probes_on_the_offered_batch(tmp_path):
    async with editing(tmp_path, settings=CPU) as editor:
        asked = []

        @editor.client.feature(types.WINDOW_SHOW_MESSAGE_REQUEST)
        def click(params):
            asked.append(params.message)
            return params.actions[0] if params.actions[0].title == "Probe with this batch" else None

        editor.open("train.py", TRAIN)
        target = {"uri": editor.uri("train.py")}
        outcome = await editor.execute("gradsight.probe", target)
        batch = "[torch.rand(4, 4), torch.randint(3, (4,))]"
        assert (outcome["verdict"], outcome["suggestedBatch"]) == ("inconclusive", batch)
        await until(lambda: asked)
        assert batch in asked[0] and "--batch" not in asked[0]
        await until(lambda: len(asked) == 2)
        assert "found a fault: non-scalar-backward" in asked[1]

        # The fixes are tried on the batch that showed the fault.
        tried = await editor.execute("gradsight.tryFixes", target)
        assert tried["fixes"][0]["trial"]["runs"] is True
        assert "tried the fixes" in await editor.message()

        wrong = await editor.execute("gradsight.probe", {**target, "batch": "torch.rand("})
        assert wrong["verdict"] == "inconclusive" and "SyntaxError" in wrong["reason"]
        assert "The batch cannot be evaluated" in await editor.message()
