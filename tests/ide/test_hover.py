NET = """
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 3)

    def forward(self, x, y):
        return F.cross_entropy(self.fc(x), y, reduction="mean")
"""

TRAIN = """
criterion = nn.CrossEntropyLoss({})
loss = criterion(model(x), y)
loss.mean().backward()
optimizer.step()
"""


def test_a_per_sample_loss(workspace):
    assert workspace.open(TRAIN.format('reduction="none"')).hover("$loss.mean").split("  \n") == [
        "**loss**: not a scalar, one value per sample",
        "shape `(8,)` · reduction: `none` · requires grad",
        'From `nn.CrossEntropyLoss(reduction="none")`, train.py:7',
        "`backward()` needs one number: use `.mean()` or `.sum()`.",
    ]


def test_a_scalar_loss(workspace):
    opened = workspace.open(TRAIN.format(""))
    first, second, *rest = opened.hover("$loss = ").split("  \n")
    assert (first, second) == ("**loss**: scalar", "shape `()` · reduction: `mean` · requires grad")
    assert "changes nothing" in rest[-1]
    assert "changes nothing, because `loss` is already a scalar" in opened.hover("loss.$mean")


def test_a_reduction_says_what_it_reduces(workspace):
    text = workspace.open(TRAIN.format('reduction="none"')).hover("loss.$mean")
    assert "averages one value per sample, from shape `(8,)` to `()`" in text


def test_a_criterion_says_what_it_returns_and_expects(workspace):
    opened = workspace.open(TRAIN.format('reduction="sum"') + "F.kl_div(a, b, reduction='none')")
    for place in ("$criterion(", "nn.$CrossEntropyLoss"):
        assert all(part in opened.hover(place) for part in ("a scalar", "reduction: `sum`", "must be logits"))
    assert "must be log-probabilities" in opened.hover("F.$kl_div")


def test_a_hand_written_criterion_and_loss(workspace):
    code = """
    class Squared(nn.Module):
        def forward(self, a, b):
            errors = (a - b) ** 2
            return errors.sum()
    criterion = Squared()
    criterion(model(x), torch.zeros(8, 3)).backward()
    """
    opened = workspace.open(code)
    assert "reduction: `sum`" in opened.hover("$criterion(")
    assert opened.hover("$errors.sum").startswith("**errors**: not a scalar")


def test_a_loss_out_of_data_parallel(workspace):
    text = workspace.open(NET + "loss = nn.DataParallel(Net())(x, y)\nloss.mean().backward()").hover(
        "$loss.mean"
    )
    assert text.startswith("**loss**: depends, scalar on one GPU, one value per GPU on several")
    assert all(part in text for part in ("reduction: `mean`", "equal share", "harmless"))


def test_backward_says_whether_it_runs(workspace):
    assert workspace.open(TRAIN.format("")).hover(".$backward").startswith("**backward**: will run")
    assert workspace.open("model(x).backward()").hover(".$backward").startswith("**backward**: will fail")
    stale = workspace.open("out = model(x).relu()\nout += 1\nout.sum().backward()")
    assert stale.hover(".$backward").startswith("**backward**: will fail")


def test_backward_links_to_a_fault_in_another_file(workspace):
    model = workspace.write(
        "my_(model)/net.py", "def f(x):\n    out = x.relu()\n    out += len('line 2')\n    return out", ""
    )
    script = "from net import f\nf(model(x)).sum().backward()"
    _, place, message = workspace.open(script, name="my_(model)/train.py").hover(".$backward").split("  \n")
    assert place == f"The fault is in [net.py:3]({model.as_uri()}#L3)."
    assert f"`x.relu()` ([net.py:2]({model.as_uri()}#L2))" in message
    assert "len('line 2')`" in message and "(line" not in message


def test_backward_leaves_a_file_name_that_reads_like_a_line_alone(workspace):
    workspace.write("net.py", "def f(out):\n    out += 1", "")
    script = "from net import f\nout = model(x).relu()\nf(out)\nout.sum().backward()"
    text = workspace.open(script, name="line 2.py").hover(".$backward")
    assert "`model(x).relu()` ([line 2.py:8](" in text


def test_backward_explains_a_gradient_of_ones(workspace):
    text = workspace.open("out = model(x)\nout.backward(torch.ones_like(out))").hover(".$backward")
    assert "the same as calling backward on the `.sum()` of `out`" in text


def test_backward_per_sample_is_right_and_adds_up(workspace):
    code = """
    for i in range(8):
        F.cross_entropy(model(x[i]), y[i], reduction="sum").backward()
    optimizer.step()
    """
    opened = workspace.open(code)
    assert opened.summary == []
    assert "add up over several calls before the step" in opened.hover(".$backward")
    assert "the only backward before the step" in workspace.open(TRAIN.format("")).hover(".$backward")


def test_a_saved_tensor_names_the_operation(workspace):
    opened = workspace.open("raw = model(x)\nout = torch.relu(raw)\nout.sum().backward()")
    assert "`torch.relu(raw)`, train.py:8, saves it" in opened.hover("$out = ")
    assert "saves it" not in opened.hover("$raw = ")
    written = workspace.open("out = model(x).relu()\nout += 1\nout.square().sum().backward()")
    assert "`model(x).relu()`, train.py:7, saves it" in written.hover("$out += 1")


def test_anything_else_gets_nothing(workspace):
    opened = workspace.open(TRAIN.format("") + "average = x.mean()")
    places = (
        "optimizer.$step",
        "$model(x)",
        "x.$mean",
        "$nn.Cross",
        "loss $= ",
    )
    assert [opened.hover(place) for place in places] == [None] * len(places)


def test_file_names_are_not_taken_for_markdown(workspace):
    assert r"\_\_init\_\_.py:7" in workspace.open(TRAIN.format(""), name="__init__.py").hover("$loss = ")


def test_a_loss_that_is_given_a_gradient_needs_no_reduction(workspace):
    opened = workspace.open(
        "loss = F.cross_entropy(model(x), y, reduction='none')\nloss.backward(torch.ones(8))"
    )
    assert opened.hover("$loss.backward").endswith("because it is given a gradient.")


def test_a_mean_under_the_same_condition_as_data_parallel_is_a_scalar(workspace):
    code = """
    from transformers import BertForSequenceClassification
    net, n_gpu = BertForSequenceClassification.from_pretrained("m"), torch.cuda.device_count()
    if n_gpu > 1:
        net = nn.DataParallel(net)
    loss = net(x, labels=y)[0]
    if n_gpu > 1:
        loss = loss.mean()
    loss.backward()
    """
    assert workspace.open(code).hover("$loss.backward").startswith("**loss**: scalar")


def test_the_users_text_stays_text(workspace):
    from markdown_it import MarkdownIt

    reduction = "` ![x](y) <b>\\n# `[z](w)"
    name = "[a](b) <img src=x> *c* `d` ~~e~~ &amp;.py"
    opened = workspace.open(TRAIN.format(f'reduction="{reduction}"') + "model(x).backward()", name=name)
    for place in ("$criterion(", ".$backward"):
        _, inline, _ = MarkdownIt().enable("strikethrough").parse(opened.hover(place))
        kinds = [token.type for token in inline.children]
        assert kinds.count("strong_open") == 1
        assert set(kinds) <= {"text", "code_inline", "hardbreak", "strong_open", "strong_close"}
    assert r"\[a\](b) \<img src=x> \*c\*" in opened.hover("$criterion(")
