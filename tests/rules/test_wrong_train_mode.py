"""`wrong-train-mode`. A line that ends in `# here` is the one finding of its program."""

from dataclasses import replace

import pytest
from mode_programs import PARTS, marked, reported

from gradsight.domain.mode_events import Forward
from gradsight.engine.entries import interpret
from gradsight.interp.budget import BUDGET
from gradsight.libraries.library import Libraries
from harness import run

RULE = "wrong-train-mode"
LEFT_IN_EVAL = {
    "train() only before the epochs": """
        net.train()
        for epoch in range(3):
            fit(net)
            validate(net)
    """,
    "every few epochs, of which none that runs is followed by training": """
        for epoch in range(50):
            fit(net)
            if (epoch + 1) % 5 == 0:
                validate(net)
    """,
    "every few epochs, and after the last": """
        for epoch in range(20):
            fit(net)
            if (epoch + 1) % 5 == 0 or epoch == 19:
                validate(net)
    """,
    "in the middle of an epoch": """
        for epoch in range(2):
            net.train()
            for step, (x, y) in enumerate(batches):
                learn(net, x, y)
                if step % 100 == 0:
                    validate(net)
    """,
    "before the first step of a loop": """
        for step in range(30):
            if step % 10 == 0:
                validate(net)
            learn(net, xs, ys)
    """,
    "a baseline before the fine-tuning": "validate(net)\nfit(net)",
    "a baseline of a model that only some runs wrap": """
        if torch.cuda.device_count() > 1:
            net = nn.DataParallel(net)
        validate(net)
        fit(net)
    """,
    "in a trainer, on one process of several": """
        import os
        class Trainer:
            def __init__(self, model):
                self.model = nn.DataParallel(model)
            def run(self):
                step = 0
                while step < 40:
                    learn(self.model, xs, ys)
                    step += 1
                    if step % 20 == 0 and not os.environ.get("RANK"):
                        validate(self.model)
        Trainer(net).run()
    """,
}
WRONG = {
    "a validation loss with a graph, after each step": """
        for x, y in batches:
            F.cross_entropy(net(x), y).backward()
            optimizer.step()
            optimizer.zero_grad()
            print(F.cross_entropy(net(xs), ys).item())  # here
    """,
    "a loss in a loop of its own": """
        fit(net)
        with torch.no_grad():
            for x, y in batches:
                print(F.cross_entropy(net(x), y).item())  # here
    """,
    "an accuracy with autograd on": """
        fit(net)
        _, guess = torch.max(net(xs).data, 1)  # here
        print((guess == ys).sum().item())
    """,
    "an error that a helper computes": """
        def rmse(a, b):
            return (a - b).pow(2).mean().sqrt()
        fit(net)
        with torch.inference_mode():
            out = net(xs)  # here
        print(rmse(out, torch.ones(16, 3)))
    """,
    "a hand-written overlap": """
        def dice(a, b):
            return 2 * (a * b).sum() / (a.sum() + b.sum())
        fit(net)
        with torch.no_grad():
            print(dice(net(xs).sigmoid(), torch.ones(16, 3)).item())  # here
    """,
    "predictions collected for scikit-learn": """
        from sklearn.metrics import roc_auc_score
        for epoch in range(3):
            fit(net)
            scores = []
            with torch.no_grad():
                for x, y in batches:
                    scores.extend(net(x)[:, 0].cpu().numpy())  # here
            print(roc_auc_score(ys, scores))
    """,
    "loaded weights": """
        net.load_state_dict(torch.load("best.pt"))
        with torch.no_grad():
            print(net(xs).argmax(1))  # here
    """,
    "a method of the model": """
        fit(net)
        with torch.no_grad():
            print(F.mse_loss(net.encode(xs), torch.ones(16, 6)))  # here
    """,
    "eval that is not called": """
        fit(net)
        net.eval
        with torch.no_grad():
            print(net(xs).argmax(1).eq(ys).sum())  # here
    """,
    "eval on another model": """
        other = Net()
        fit(net)
        other.eval()
        with torch.no_grad():
            print(net(xs).argmax(1).eq(ys).sum())  # here
    """,
    "a test after a validation that went back to training": """
        for epoch in range(3):
            fit(net)
            validate(net)
            net.train()
        with torch.no_grad():
            print(net(xs).argmax(1).eq(ys).sum())  # here
    """,
    "both phases in one loop": """
        for epoch in range(3):
            for phase in ("train", "val"):
                for x, y in batches:
                    optimizer.zero_grad()
                    with torch.set_grad_enabled(phase == "train"):
                        loss = F.cross_entropy(net(x), y)  # here
                        if phase == "train":
                            loss.backward()
                            optimizer.step()
                    print(phase, loss.item())
    """,
    "held-out data in the training's own loop": """
        for epoch in range(100):
            out = net(xs[:8])
            loss = F.cross_entropy(out, ys[:8])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            with torch.no_grad():
                out = net(xs[8:])  # here
                loss = F.cross_entropy(out, ys[8:])
            print(loss.item())
    """,
    "a validation that asks for train()": """
        for epoch in range(3):
            fit(net)
            net.train()
            with torch.no_grad():
                for x, y in batches:
                    print(F.cross_entropy(net(x), y))  # here
    """,
    "a metric of torchmetrics": """
        from torchmetrics import Accuracy
        accuracy = Accuracy("multiclass", num_classes=3).to("cpu")
        fit(net)
        with torch.no_grad():
            accuracy.update(net(xs), ys)  # here
    """,
    "the default dropout of a transformer": """
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2), 2)
        encoder.load_state_dict(torch.load("best.pt"))
        with torch.no_grad():
            print(F.mse_loss(encoder(xs), xs))  # here
    """,
    "dropout between recurrent layers": """
        rnn = nn.LSTM(4, 3, num_layers=2, dropout=0.2)
        rnn.load_state_dict(torch.load("best.pt"))
        with torch.no_grad():
            print(F.cross_entropy(rnn(xs)[0], ys))  # here
    """,
    "an installed model": """
        import torchvision
        resnet = torchvision.models.resnet18(weights="DEFAULT")
        with torch.no_grad():
            print(resnet(torch.rand(1, 3, 64, 64)).argmax(1))  # here
    """,
    "a dropout that the forward builds": """
        class Noisy(Net):
            def forward(self, x):
                return nn.Dropout(0.5)(super().forward(x))  # here
        validate(Noisy())
    """,
    "functional dropout in a part": """
        class Part(nn.Module):
            def forward(self, x):
                return F.dropout(x)  # here
        validate(nn.Sequential(net, Part()))
    """,
}
RIGHT = {
    "a loss of the step that its backward leaves out": """
        for x, y in batches:
            optimizer.zero_grad()
            loss = F.cross_entropy(net(x), y)
            penalty = net(x + torch.randn_like(x)).pow(2).mean()
            penalty.backward()
            optimizer.step()
            print(loss.item())
    """,
    "train() in each epoch": "for epoch in range(9):\n    net.train()\n    fit(net)\n    validate(net)",
    "train() after the validation": "for _ in range(9):\n    fit(net)\n    validate(net)\n    net.train()",
    "a validation after the last epoch only": """
        for epoch in range(20):
            fit(net)
            if epoch == 19:
                validate(net)
    """,
    "a validation after the last epoch only, and a log every few": """
        for epoch in range(20):
            fit(net)
            if epoch % 2 == 1:
                if epoch == 19:
                    validate(net)
    """,
    "a validation that ends the loop": """
        for epoch in range(20):
            fit(net)
            if epoch % 7 == 6:
                validate(net)
                break
    """,
    "a new model for each fold": """
        for fold in range(10):
            net = Net()
            optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
            fit(net)
            if fold % 2:
                validate(net)
    """,
    "the mode is restored": """
        for epoch in range(9):
            fit(net)
            was = net.training
            validate(net)
            net.train(was)
    """,
    "train() only if needed": """
        for epoch in range(50):
            if not net.training:
                net.train()
            fit(net)
            if (epoch + 1) % 5 == 0:
                validate(net)
    """,
    "code out of sight gets the model": """
        import engine
        for epoch in range(3):
            engine.before_epoch(net)
            fit(net)
            validate(net)
        engine.before_test(net)
        with torch.no_grad():
            print(F.cross_entropy(net(xs), ys))
    """,
    "a wrapper out of sight is switched": """
        import engine
        wrapper = engine.wrap(net)
        fit(net)
        wrapper.eval()
        with torch.no_grad():
            print(F.cross_entropy(net(xs), ys))
    """,
    "no layer depends on the mode": """
        net = nn.Sequential(nn.Linear(4, 3), nn.Dropout(0.0), nn.BatchNorm1d(3, track_running_stats=False))
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for epoch in range(3):
            fit(net)
            validate(net)
    """,
    "a frozen part": """
        for epoch in range(3):
            net.train()
            net.body.eval()
            fit(net)
            validate(net)
    """,
    "only the norms": """
        class Frozen(Net):
            def train(self, mode=True):
                super().train(mode)
                for part in self.modules():
                    if isinstance(part, nn.BatchNorm1d):
                        part.eval()
                return self
        net = Frozen()
        optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
        for epoch in range(3):
            net.train()
            fit(net)
            validate(net)
    """,
    "eval() from the first step on": "net.eval()\nfor epoch in range(3):\n    fit(net)\n    validate(net)",
    "a last stage in eval()": "fit(net)\nvalidate(net)\nnet.eval()\nfit(net)",
    "a head that is trained on fixed features": """
        fit(net)
        validate(net)
        optimizer = torch.optim.SGD(net.head.parameters(), lr=0.1)
        fit(net)
    """,
    "an attack on the inputs": """
        fit(net)
        validate(net)
        noise = torch.zeros(16, 4, requires_grad=True)
        attack = torch.optim.SGD([noise], lr=0.1)
        for _ in range(3):
            attack.zero_grad()
            F.cross_entropy(net(xs + noise), ys).neg().backward()
            attack.step()
    """,
    "adversarial training": """
        for x, y in batches:
            validate(net)
            x.requires_grad_()
            F.cross_entropy(net(x), y).backward()
            net.train()
            learn(net, (x + x.grad.sign()).detach(), y)
    """,
    "a teacher": """
        teacher = Net()
        for x, y in batches:
            with torch.no_grad():
                guess = teacher(x).argmax(1)
                print((guess == y).float().mean())
            learn(net, x, guess)
    """,
    "samples that are chosen by their loss": """
        for x, y in batches:
            with torch.no_grad():
                hardest = F.cross_entropy(net(x), y, reduction="none").topk(4).indices
            learn(net, x[hardest], y[hardest])
    """,
    "labels for the next round": """
        for round in range(3):
            with torch.no_grad():
                labels = torch.cat([net(x).argmax(1) for x, _ in batches])
            print((labels == ys).sum())
            for x, y in DataLoader(TensorDataset(xs, labels), batch_size=8):
                learn(net, x, y)
    """,
    "an agent that acts": """
        import gym
        env = gym.make("CartPole-v1")
        for step in range(100):
            with torch.no_grad():
                action = net(xs).argmax(1)[0].item()
            env.step(action)
            learn(net, torch.randn(16, 4), ys)
    """,
    "samples of a generator": "fit(net)\nwith torch.no_grad():\n    torch.save(net(xs), 'samples.pt')",
    "Monte Carlo dropout": """
        fit(net)
        net.train()
        with torch.no_grad():
            for x, y in batches:
                print((torch.stack([net(x) for _ in range(20)]).mean(0).argmax(1) == y).sum())
    """,
    "Monte Carlo dropout in the mode that the training has left": """
        fit(net)
        with torch.no_grad():
            print(torch.stack([net(xs.cuda()) for _ in range(20)]).mean(0).argmax(1))
            print(F.mse_loss(net(xs), net(xs)))
    """,
    "Monte Carlo dropout in its layers alone": """
        fit(net)
        net.eval()
        net.drop.train()
        with torch.no_grad():
            print(F.cross_entropy(net(xs), ys))
    """,
    "a look at the batch that was just trained on": """
        for x, y in batches:
            learn(net, x, y)
            with torch.no_grad():
                print((net(x).argmax(1) == y).sum())
    """,
    "a smoke test": "with torch.no_grad():\n    print(F.cross_entropy(net(xs), ys))",
    "a function that nothing calls": """
        def score():
            with torch.no_grad():
                return F.cross_entropy(net(xs), ys)
    """,
    "a literal training=True": """
        class Noisy(Net):
            def forward(self, x):
                return F.dropout(super().forward(x), 0.5, training=True)
        validate(Noisy())
    """,
    "functional dropout behind a test of the mode": """
        class Noisy(Net):
            def forward(self, x):
                return F.dropout(x, 0.5) if self.training else x
        validate(Noisy())
    """,
    "Lightning": """
        import lightning as L
        class Task(L.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = Net()
            def training_step(self, batch, index):
                with torch.no_grad():
                    self.log("held out", F.cross_entropy(self.net(xs), ys))
                return F.cross_entropy(self.net(batch[0]), batch[1])
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        L.Trainer().fit(Task(), batches)
    """,
}


@pytest.mark.parametrize("name", LEFT_IN_EVAL)
def test_training_in_eval_is_found_and_its_fix_trains_in_training_mode(name, workspace):
    opened = workspace.open(LEFT_IN_EVAL[name], PARTS)
    assert reported(opened) == [(RULE, "model.eval()")]
    watch = (
        "modes = set()\n"
        "net.drop.register_forward_hook(lambda m, *_: modes.add((torch.is_grad_enabled(), m.training)))\n"
    )
    before, after = (
        run(text.replace("optimizer = ", watch + "optimizer = ", 1))["modes"]
        for text in (opened.text, opened.fixed())
    )
    assert (True, False) in before and after == {(True, True), (False, False)}


@pytest.mark.parametrize("name", WRONG)
def test_the_wrong_mode_is_found(name, workspace):
    assert reported(workspace.open(WRONG[name], PARTS)) == marked(WRONG[name], RULE)


@pytest.mark.parametrize("name", RIGHT)
def test_a_mode_that_is_right_or_meant_is_left_alone(name, workspace):
    assert reported(workspace.open(RIGHT[name], PARTS)) == []


def test_an_epoch_that_is_too_costly_to_run_twice_stands_for_the_next(workspace, monkeypatch):
    monkeypatch.setattr("gradsight.interp.core.loops.COSTLY_EPOCH_STEPS", 10)
    code = "for epoch in range(9):\n    {}\n    fit(net)\n    validate(net)\n"
    assert reported(workspace.open(code.format("pass"), PARTS)) == [(RULE, "model.eval()")]
    for cure in ("net.train()", "if epoch > 0: net.train()", "if epoch > 0: resume(net)"):
        assert workspace.open(code.format(cure), PARTS + "def resume(m):\n    m.train()\n").findings == []


def test_the_fix_of_a_metric_goes_back_to_training(workspace):
    opened = workspace.open(WRONG["held-out data in the training's own loop"], PARTS)
    assert "    net.eval()\n    with torch.no_grad():" in opened.fixed()
    assert "    net.train()\n    print(" in opened.fixed()
    assert run(opened.fixed())["net"].body[1].num_batches_tracked == 100


def test_a_summarised_call_has_the_layers_of_an_interpreted_one(workspace, monkeypatch):
    monkeypatch.setattr("gradsight.libraries.torch.summaries.MIN_STEPS", 25)
    opened = workspace.open("for epoch in range(3):\n    fit(net)\n    validate(net)\n", PARTS)
    project = opened.analysis.project
    traces = [
        interpret(
            project, Libraries(), project.file(opened.path), budget=replace(BUDGET, uses_summaries=uses)
        )
        for uses in (True, False)
    ]
    layers = [[[(u.site, bool(u.training)) for u in f.layers] for f in t.all(Forward)] for t in traces]
    assert traces[0].summaries_used and layers[0] == layers[1]


def validating_a_copy(flag):
    return f"""
        import argparse, copy
        parser = argparse.ArgumentParser()
        parser.add_argument('--ema', {flag})
        args, averaged = parser.parse_args(), copy.deepcopy(net)
        for epoch in range(3):
            fit(net)
            if args.ema:
                tested = averaged
            else:
                tested = net
            validate(tested)
    """


def test_the_message_names_the_option_that_validates_the_trained_model(workspace):
    (finding,) = workspace.open(validating_a_copy("action='store_true'"), PARTS).findings
    assert "is not undone when `args.ema` is false" in finding.message


def test_a_copy_that_is_always_the_one_validated_leaves_the_model_training(workspace):
    assert workspace.open(validating_a_copy("action='store_true', default=True"), PARTS).findings == []
