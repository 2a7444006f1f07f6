"""Two things that decide a size: what is still a mask after an operation, and what a set drops."""

import pytest
import torch

from harness import IMPORTS, run

MASKS = IMPORTS + "values = torch.arange(16.0).view(4, 4)\na, b = values > 3, values < 9\n"


@pytest.mark.parametrize(
    "index",
    [
        *("a * b", "a + b", "a & b", "a | b", "a ^ b", "~a", "a * True", "torch.maximum(a, b)", "a.triu(1)"),
        *("torch.cat([a[:2], b[2:]])", "a.max(0).values", "a.unbind(0)[1]", "a.tile(1, 1)"),
        *("a * 1", "1 + a", "a & 1", "a.sum(0) - 1", "a.cumsum(0) - 1", "a.prod(0)"),
        *("a.square()", "a * b.long()"),
    ],
)
def test_the_rank_after_indexing_is_that_of_torch(workspace, index):
    opened = workspace.open(f"picked = values[{index}]\n", MASKS)
    names = {}
    exec(opened.text, names)
    shown = opened.hover("$picked").split("`")[1].strip("(,)").split(", ")
    assert len(shown) == names["picked"].dim() and "…" not in shown
    assert ("?" in shown) == (eval(index, names).dtype is torch.bool)


@pytest.mark.parametrize(
    "words",
    ["set(said)", "{word for word in said}", "{*said}", "{'a', 'b', 'a', 'c'}", "set(said) | set(said)"],
)
def test_a_vocabulary_from_a_set_has_no_repeats(workspace, words):
    opened = workspace.open(
        f"""
        said = "a b a c".split()
        number = {{word: place for place, word in enumerate(list({words}))}}
        labels = torch.LongTensor([number[word] for word in said])
        F.cross_entropy(model(x[:4]), labels).backward()
        """
    )
    run(opened.text)
    assert opened.findings == []


def test_a_set_of_unknown_items_has_an_unknown_length(workspace):
    code = "kinds = list({input(), input()})\nnn.Linear(1, 2)(torch.ones(len(kinds)))"
    assert workspace.open(code).findings == []
