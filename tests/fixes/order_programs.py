"""Training loops with one call missing or misplaced, each with its correction.

A line that ends in `# -` is only in the faulty program, and one that ends in `# +` only in the corrected one.
"""

import textwrap

SETTING = """\
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import clip_grad_norm_
model, head = nn.Linear(4, 3), nn.Linear(3, 3)
opt = torch.optim.SGD(model.parameters(), lr=0.1)
data = torch.utils.data.TensorDataset(torch.randn(48, 4), torch.randint(3, (48,)))
loader = torch.utils.data.DataLoader(data, batch_size=4)
"""


def versions(code):
    """The faulty program and the corrected one."""

    def version(own, other):
        lines = textwrap.dedent(code).splitlines()
        return SETTING + "".join(f"{line.removesuffix(own)}\n" for line in lines if not line.endswith(other))

    return version("  # -", "  # +"), version("  # +", "  # -")


PROGRAMS = {
    "early clear, step under a test": """
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            opt.zero_grad()  # +
            loss.backward()
            opt.zero_grad()  # -
            if loss < 1.2:
                opt.step()
    """,
    "early clear, continue before the step": """
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            opt.zero_grad()  # +
            loss.backward()
            opt.zero_grad()  # -
            if loss > 1.2:
                continue
            opt.step()
    """,
    "early clear, step in a try": """
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            opt.zero_grad()  # +
            loss.backward()
            opt.zero_grad()  # -
            try:
                assert loss < 1.2
                opt.step()
            except AssertionError:
                print("skipped")
    """,
    "early clear, a step in each branch": """
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            opt.zero_grad()  # -
            if loss > 1.2:
                clip_grad_norm_(model.parameters(), 0.1)
                opt.step()
            else:
                opt.step()
            opt.zero_grad()  # +
    """,
    "early clear, accumulation": """
        for i, (x, y) in enumerate(loader):
            (F.cross_entropy(model(x), y) / 2).backward()
            opt.zero_grad()  # -
            if (i + 1) % 2 == 0:
                opt.step()
                opt.zero_grad()  # +
    """,
    "clear in each pass of an accumulation": """
        for i, (x, y) in enumerate(loader):
            opt.zero_grad()  # -
            (F.cross_entropy(model(x), y) / 2).backward()
            if (i + 1) % 2 == 0:
                opt.step()
                opt.zero_grad()  # +
    """,
    "clear in each micro-batch, step under a test": """
        for x, y in loader:
            opt.zero_grad()  # +
            for k in range(2):
                opt.zero_grad()  # -
                loss = F.cross_entropy(model(x[k::2]), y[k::2]) / 2
                loss.backward()
            if loss < 0.6:
                opt.step()
    """,
    "early clear, two backwards": """
        for x, y in loader:
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            loss = F.cross_entropy(model(-x), y)
            loss.backward()
            opt.zero_grad()  # -
            if loss > 1.2:
                continue
            opt.step()
    """,
    "early clear of a container, two optimizers": """
        head_opt = torch.optim.SGD(head.parameters(), lr=0.1)
        net = nn.Sequential(model, head)
        for x, y in loader:
            F.cross_entropy(net(x), y).backward()
            net.zero_grad()  # -
            opt.step()
            head_opt.step()
            net.zero_grad()  # +
    """,
    "early clear in a loop over optimizers": """
        head_opt = torch.optim.SGD(head.parameters(), lr=0.1)
        for x, y in loader:
            F.cross_entropy(head(model(x)), y).backward()
            for each in (opt, head_opt):
                each.zero_grad()  # -
                each.step()
                each.zero_grad()  # +
    """,
    "early clear, step before backward": """
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            opt.zero_grad()
            opt.step()  # -
            loss.backward()
            clip_grad_norm_(model.parameters(), 0.1)
            opt.step()  # +
    """,
    "early clear, attack": """
        for x, y in loader:
            x.requires_grad_(True)
            F.cross_entropy(model(x), y).backward()
            adv = (x + 0.1 * x.grad.sign()).detach()
            loss = F.cross_entropy(model(adv), y)
            opt.zero_grad()  # +
            loss.backward()
            opt.zero_grad()  # -
            opt.step()
    """,
    "early clear, helper that returns early": """
        def train_step(x, y):
            loss = F.cross_entropy(model(x), y)
            opt.zero_grad()  # +
            loss.backward()
            opt.zero_grad()  # -
            if loss > 1.2:
                return
            opt.step()
        for x, y in loader:
            train_step(x, y)
    """,
    "no clear, FGSM": """
        for x, y in loader:
            x.requires_grad_(True)
            F.cross_entropy(model(x), y).backward()
            adv = (x + 0.1 * x.grad.sign()).detach()
            loss = F.cross_entropy(model(adv), y)
            opt.zero_grad()  # +
            loss.backward()
            opt.step()
    """,
    "no clear, PGD in a helper": """
        def attack(x, y):
            delta = torch.zeros_like(x, requires_grad=True)
            for _ in range(3):
                F.cross_entropy(model(x + delta), y).backward()
                delta.data = (delta + 0.05 * delta.grad.sign()).clamp(-0.1, 0.1)
                delta.grad.zero_()
            return delta.detach()
        for x, y in loader:
            loss = F.cross_entropy(model(x + attack(x, y)), y)
            opt.zero_grad()  # +
            loss.backward()
            opt.step()
    """,
    "no clear, attack with an optimizer": """
        for x, y in loader:
            delta = torch.zeros(4, 4, requires_grad=True)
            inner = torch.optim.SGD([delta], lr=0.1)
            for _ in range(2):
                inner.zero_grad()
                (-F.cross_entropy(model(x + delta), y)).backward()
                inner.step()
            opt.zero_grad()  # +
            F.cross_entropy(model(x + delta.detach()), y).backward()
            opt.step()
    """,
    "no clear, attack within an accumulation": """
        for i, (x, y) in enumerate(loader):
            x.requires_grad_(True)
            F.cross_entropy(model(x), y).backward()  # -
            F.cross_entropy(model(x), y).backward(inputs=[x])  # +
            adv = (x + 0.1 * x.grad.sign()).detach()
            (F.cross_entropy(model(adv), y) / 2).backward()
            if (i + 1) % 2 == 0:
                opt.step()
                opt.zero_grad()  # +
    """,
    "no clear, the training backward also gives the input's gradient": """
        delta = torch.zeros(4, 4)
        for x, y in loader:
            noise = delta.clone().requires_grad_(True)
            opt.zero_grad()  # +
            F.cross_entropy(model(x + noise), y).backward()
            delta = (delta + 0.1 * noise.grad.sign()).clamp(-0.1, 0.1)
            opt.step()
    """,
    "no clear, step under a test": """
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            opt.zero_grad()  # +
            loss.backward()
            if loss < 1.2:
                opt.step()
    """,
    "no clear, accumulation": """
        for i, (x, y) in enumerate(loader):
            (F.cross_entropy(model(x), y) / 2).backward()
            if (i + 1) % 2 == 0:
                opt.step()
                opt.zero_grad()  # +
    """,
    "no clear, accumulation by continue": """
        for i, (x, y) in enumerate(loader):
            (F.cross_entropy(model(x), y) / 2).backward()
            if (i + 1) % 2 != 0:
                continue
            opt.step()
            opt.zero_grad()  # +
    """,
    "no clear, accumulation and a test": """
        for i, (x, y) in enumerate(loader):
            loss = F.cross_entropy(model(x), y) / 2
            loss.backward()
            if (i + 1) % 2 == 0:
                if loss < 0.6:
                    opt.step()
                opt.zero_grad()  # +
    """,
    "no clear, micro-batches and a test": """
        for x, y in loader:
            opt.zero_grad()  # +
            for k in range(2):
                loss = F.cross_entropy(model(x[k::2]), y[k::2]) / 2
                loss.backward()
            if loss < 0.6:
                opt.step()
    """,
    "no clear, backward under a test": """
        for x, y in loader:
            opt.zero_grad()  # +
            if y[0] > 0:
                F.cross_entropy(model(-x), y).backward()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            if loss < 1.2:
                opt.step()
    """,
    "no clear, try": """
        def check(loss):
            if loss > 1.2:
                raise ValueError
        for x, y in loader:
            opt.zero_grad()  # +
            try:
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                check(loss)
            except ValueError:
                continue
            opt.step()
    """,
    "no clear, closure with two backwards": """
        opt = torch.optim.LBFGS(model.parameters(), max_iter=3)
        for x, y in loader:
            def closure():
                opt.zero_grad()  # +
                total = 0.0
                for k in range(2):
                    loss = (F.cross_entropy(model(x[k::2]), y[k::2]) + model.weight.square().sum()) / 2
                    loss.backward()
                    total += loss.item()
                return total
            opt.step(closure)
    """,
    "no clear, closure with a helper": """
        def gradients(x, y):
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            return loss
        def fit(optimizer):
            for x, y in loader:
                def closure():
                    optimizer.zero_grad()  # +
                    return gradients(x, y)
                optimizer.step(closure)
        fit(opt)
    """,
    "no clear, step in a helper": """
        def apply(optimizer, loss):
            if loss < 1.2:
                optimizer.step()
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            opt.zero_grad()  # +
            loss.backward()
            apply(opt, loss)
    """,
    "no clear, helper that is called twice": """
        def learn(x, y, optimizer, last):
            F.cross_entropy(model(x), y).backward()
            if not last:
                return
            optimizer.step()
            optimizer.zero_grad()  # +
        for x, y in loader:
            learn(x, y, opt, False)
            learn(-x, y, opt, True)
    """,
    "no clear for a critic": """
        head_opt = torch.optim.SGD(head.parameters(), lr=0.1)
        for x, y in loader:
            head_opt.zero_grad()  # +
            head(x[:, :3]).mean().neg().backward()
            head(model(x).detach()).mean().backward()
            head_opt.step()
            opt.zero_grad()
            head(model(x)).mean().neg().backward()
            opt.step()
    """,
    "no clear for a critic, generator first": """
        head_opt = torch.optim.SGD(head.parameters(), lr=0.1)
        for x, y in loader:
            opt.zero_grad()
            head(model(x)).mean().neg().backward()
            opt.step()
            head_opt.zero_grad()  # +
            for sign, batch in ((-1, x[:, :3]), (1, model(x).detach())):
                (sign * head(batch).mean()).backward()
            head_opt.step()
    """,
    "no clear in a loop over optimizers": """
        head_opt = torch.optim.SGD(head.parameters(), lr=0.1)
        for x, y in loader:
            F.cross_entropy(head(model(x)), y).backward()
            for each in (opt, head_opt):
                each.step()
                each.zero_grad()  # +
    """,
    "no clear, scaler and a test": """
        scaler = torch.amp.GradScaler("cpu")
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            opt.zero_grad()  # +
            scaler.scale(loss).backward()
            if loss < 1.2:
                scaler.step(opt)
                scaler.update()
    """,
    "no clear, update by hand under a test": """
        w = torch.zeros(4, 3, requires_grad=True)
        for x, y in loader:
            loss = F.cross_entropy(x @ w, y)
            w.grad = None  # +
            loss.backward()
            if loss < 1.1:
                with torch.no_grad():
                    w -= 0.5 * w.grad
        model.weight.data = w.detach().T
    """,
    "no step, two backwards and a clip": """
        for x, y in loader:
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            F.cross_entropy(model(-x), y).backward()
            clip_grad_norm_(model.parameters(), 0.1)
            opt.step()  # +
    """,
    "no step, micro-batches": """
        for x, y in loader:
            opt.zero_grad()
            for k in range(2):
                (F.cross_entropy(model(x[k::2]), y[k::2]) / 2).backward()
            opt.step()  # +
    """,
    "no step, accumulation": """
        for i, (x, y) in enumerate(loader):
            (F.cross_entropy(model(x), y) / 2).backward()
            if (i + 1) % 2 == 0:
                opt.step()  # +
                opt.zero_grad()
    """,
    "no step, scaler": """
        scaler = torch.amp.GradScaler("cpu")
        for x, y in loader:
            opt.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(opt)  # +
            scaler.update()  # +
    """,
    "no backward, clip": """
        for x, y in loader:
            opt.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()  # +
            clip_grad_norm_(model.parameters(), 0.1)
            opt.step()
    """,
    "no backward, accumulation": """
        for i, (x, y) in enumerate(loader):
            loss = F.cross_entropy(model(x), y) / 2
            loss.backward()  # +
            if (i + 1) % 2 == 0:
                opt.step()
                opt.zero_grad()
    """,
    "late clip, two optimizers": """
        head_opt = torch.optim.SGD(head.parameters(), lr=0.1)
        net = nn.Sequential(model, head)
        for x, y in loader:
            net.zero_grad()
            F.cross_entropy(net(x), y).backward()
            clip_grad_norm_(net.parameters(), 0.1)  # +
            opt.step()
            head_opt.step()
            clip_grad_norm_(net.parameters(), 0.1)  # -
    """,
    "late clip, a step in each branch": """
        for x, y in loader:
            opt.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            clip_grad_norm_(model.parameters(), 0.1)  # +
            if loss > 1.2:
                opt.step()
                print("hard batch")
            else:
                opt.step()
            clip_grad_norm_(model.parameters(), 0.1)  # -
    """,
    "early clip whose norm is used": """
        norms = []
        for i, (x, y) in enumerate(loader):
            norm = clip_grad_norm_(model.parameters(), 0.1)  # -
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            norm = clip_grad_norm_(model.parameters(), 0.1)  # +
            if norm < 1.0:
                opt.step()
            norms.append(norm)
    """,
    "late clip, closure": """
        for x, y in loader:
            def closure():
                opt.zero_grad()
                loss = F.cross_entropy(model(x), y)
                loss.backward()
                clip_grad_norm_(model.parameters(), 0.1)  # +
                return loss
            opt.step(closure)
            clip_grad_norm_(model.parameters(), 0.1)  # -
    """,
    "scaled clip under a test": """
        scaler = torch.amp.GradScaler("cpu")
        for i, (x, y) in enumerate(loader):
            opt.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            if i > 1:
                scaler.unscale_(opt)  # +
                clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(opt)
            scaler.update()
    """,
    "scaled clip, two optimizers": """
        head_opt = torch.optim.SGD(head.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu")
        net = nn.Sequential(model, head)
        for x, y in loader:
            net.zero_grad()
            scaler.scale(F.cross_entropy(net(x), y)).backward()
            scaler.unscale_(opt)  # +
            scaler.unscale_(head_opt)  # +
            clip_grad_norm_(net.parameters(), 0.1)
            scaler.step(opt)
            scaler.step(head_opt)
            scaler.update()
    """,
    "scaled clip, continue": """
        scaler = torch.amp.GradScaler("cpu")
        for x, y in loader:
            opt.zero_grad()
            loss = F.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            clip_grad_norm_(model.parameters(), 0.1)  # -
            if loss > 1.2:
                continue
            scaler.unscale_(opt)  # +
            clip_grad_norm_(model.parameters(), 0.1)  # +
            scaler.step(opt)
            scaler.update()
    """,
    "plain steps of scaled gradients, two optimizers": """
        head_opt = torch.optim.SGD(head.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu")
        for x, y in loader:
            opt.zero_grad()
            head_opt.zero_grad()
            scaler.scale(F.cross_entropy(head(model(x)), y)).backward()
            opt.step()  # -
            head_opt.step()  # -
            scaler.step(opt)  # +
            scaler.step(head_opt)  # +
            scaler.update()  # +
    """,
    "no update, second step under a test": """
        head_opt = torch.optim.SGD(head.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu")
        for i, (x, y) in enumerate(loader):
            opt.zero_grad()
            head_opt.zero_grad()
            scaler.scale(F.cross_entropy(head(model(x)), y)).backward()
            if i > 1:
                scaler.step(head_opt)
            scaler.step(opt)
            scaler.update()  # +
    """,
    "early scheduler, step under a test": """
        sched = torch.optim.lr_scheduler.StepLR(opt, 1, 0.8)
        for i, (x, y) in enumerate(loader):
            sched.step()  # -
            (F.cross_entropy(model(x), y) / 2).backward()
            if i % 2 == 0:
                opt.step()
                opt.zero_grad()
            sched.step()  # +
    """,
    "early scheduler, continue": """
        sched = torch.optim.lr_scheduler.StepLR(opt, 1, 0.8)
        for epoch in range(3):
            sched.step()  # -
            for x, y in loader:
                opt.zero_grad()
                F.cross_entropy(model(x), y).backward()
                opt.step()
            sched.step()  # +
            if epoch < 1:
                continue
            print(epoch)
    """,
    "scheduler for each epoch, accumulation": """
        epochs = 2
        sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, T_max=epochs * len(loader))
        for epoch in range(epochs):
            for i, (x, y) in enumerate(loader):
                (F.cross_entropy(model(x), y) / 2).backward()
                if i % 2 == 0:
                    opt.step()
                    opt.zero_grad()
                sched.step()  # +
            sched.step()  # -
    """,
    "no clear, steps since the last update": """
        last = -1
        for i, (x, y) in enumerate(loader):
            (F.cross_entropy(model(x), y) / 2).backward()
            if i - last >= 2:
                opt.step()
                opt.zero_grad()  # +
                last = i
    """,
    "no clear, a backward in each branch of an accumulation": """
        for i, (x, y) in enumerate(loader):
            loss = F.cross_entropy(model(x), y) / 2
            is_due = (i + 1) % 2 == 0 or i + 1 == len(loader)
            if is_due:
                loss.backward()
                opt.step()
                opt.zero_grad()  # +
            else:
                loss.backward()
    """,
    "no clear, test of a value that was read before": """
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            opt.zero_grad()  # +
            loss.backward()
            norm = clip_grad_norm_(model.parameters(), 10.0)
            is_fine = float(norm) < 1.2
            if is_fine:
                opt.step()
    """,
    "no clear, accumulation behind a function": """
        def is_due(i):
            return i % 2 == 1
        for i, (x, y) in enumerate(loader):
            (F.cross_entropy(model(x), y) / 2).backward()
            if is_due(i):
                opt.step()
                opt.zero_grad()  # +
    """,
    "no clear, FGSM on unknown batches": """
        def train(model, loader, opt):
            for x, y in loader:
                x.requires_grad = True
                F.cross_entropy(model(x), y).backward()
                adv = (x + 0.1 * x.grad.data.sign()).detach()
                opt.zero_grad()  # +
                F.cross_entropy(model(adv), y).backward()
                opt.step()
        globals()["".join(reversed("niart"))](model, loader, opt)
    """,
    "no clear, attack between two training backwards": """
        for x, y in loader:
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            z = x.clone().requires_grad_(True)
            F.cross_entropy(model(z), y).backward()  # -
            F.cross_entropy(model(z), y).backward(inputs=[z])  # +
            F.cross_entropy(model(x + 0.1 * z.grad.sign()), y).backward()
            opt.step()
    """,
    "no clear, a weight's gradient is logged between two backwards": """
        for x, y in loader:
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            print(model.weight.grad.norm())
            F.cross_entropy(model(-x), y).backward()
            opt.step()
    """,
    "early clear, finite loss": """
        for i, (x, y) in enumerate(loader):
            loss = F.cross_entropy(model(x / (i - 3)), y)
            opt.zero_grad()  # +
            loss.backward()
            opt.zero_grad()  # -
            if torch.isfinite(loss):
                opt.step()
    """,
    "early clear, warm-up": """
        for i, (x, y) in enumerate(loader):
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            opt.zero_grad()  # -
            if i > 0:
                opt.step()
    """,
    "early clear, generator": """
        head_opt = torch.optim.SGD(head.parameters(), lr=0.1)
        for x, y in loader:
            head_opt.zero_grad()
            head(model(x).detach()).mean().backward()
            head_opt.step()
            head(model(x)).mean().neg().backward()
            opt.zero_grad()  # -
            opt.step()
            opt.zero_grad()  # +
    """,
    "no clear, two stages of a pipeline": """
        opt = torch.optim.SGD([*model.parameters(), *head.parameters()], lr=0.1)
        for x, y in loader:
            sent = model(x)
            received = sent.detach().requires_grad_(True)
            opt.zero_grad()  # +
            F.cross_entropy(head(received), y).backward()
            sent.backward(received.grad)
            opt.step()
    """,
    "early clear in one of two whole branches": """
        is_clipped = torch.rand(()).item() < 2
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            if is_clipped:
                loss.backward()
                opt.zero_grad()  # -
                clip_grad_norm_(model.parameters(), 0.1)
                opt.step()
                opt.zero_grad()  # +
            else:
                loss.backward()
                opt.step()
                opt.zero_grad()
    """,
    "early clear, critic": """
        head_opt = torch.optim.SGD(head.parameters(), lr=0.1)
        for x, y in loader:
            head_opt.zero_grad()  # +
            head(x[:, :3]).mean().neg().backward()
            head(model(x).detach()).mean().backward()
            head_opt.zero_grad()  # -
            head_opt.step()
            opt.zero_grad()
            head(model(x)).mean().neg().backward()
            opt.step()
    """,
    "no step, test of the loss": """
        for x, y in loader:
            opt.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            if loss > 1.2:
                continue
            opt.step()  # +
    """,
    "no clear, test of a call's result": """
        import random
        random.seed(0)
        for x, y in loader:
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            is_dropped = random.choice([True, False])
            if is_dropped:
                continue
            opt.step()
    """,
    "late clip of a comprehension": """
        for x, y in loader:
            opt.zero_grad()
            F.cross_entropy(model(x), y).backward()
            clip_grad_norm_([p for p in model.parameters()], 0.1)  # +
            opt.step()
            for p in head.parameters():
                print(p.shape)
            clip_grad_norm_([p for p in model.parameters()], 0.1)  # -
    """,
}
