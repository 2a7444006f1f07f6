"""Training loops whose fix depends on what a flag or a backward is for. `order_programs` has the marks."""

HEAD_OPT = "\n        head_opt = torch.optim.SGD(head.parameters(), lr=0.1)"
UNSEEN = '    globals()["".join(reversed("niart"))]'

FLAGS = {
    "flag from the batch": """
        batches = [(x, y, bool(y[0])) for x, y in loader]
        for x, y, do_update in batches:
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            if do_update:
                opt.step()
    """,
    "flag set under a test of the loss": """
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            do_update = True
            if loss > 1.2:
                do_update = False
            opt.zero_grad()  # +
            loss.backward()
            if do_update:
                opt.step()
    """,
    "flag set under a count": """
        for i, (x, y) in enumerate(loader):
            do_update = False
            if i % 3 == 2:
                do_update = True
            (F.cross_entropy(model(x), y) / 3).backward()
            if do_update:
                opt.step()
                opt.zero_grad()  # +
    """,
    "flag set in a handler": """
        def check(y):
            if y[0] == 0:
                raise ValueError
        for x, y in loader:
            do_update = True
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            try:
                check(y)
            except ValueError:
                do_update = False
            if do_update:
                opt.step()
    """,
    "argument that judges the batch": """
        def learn(x, y, do_update):
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            if do_update:
                opt.step()
        for x, y in loader:
            learn(x, y, y[0].item() > 0)
    """,
    "argument that counts": """
        def learn(x, y, do_update):
            (F.cross_entropy(model(x), y) / 2).backward()
            if do_update:
                opt.step()
                opt.zero_grad()  # +
        for i, (x, y) in enumerate(loader):
            learn(x, y, do_update=i % 2 == 1)
    """,
    "argument that counts, early clear": """
        def learn(x, y, do_update):
            (F.cross_entropy(model(x), y) / 2).backward()
            opt.zero_grad()  # -
            if do_update:
                opt.step()
                opt.zero_grad()  # +
        for i, (x, y) in enumerate(loader):
            learn(x, y, i % 2 == 1)
    """,
    "literals under a test of the batch": """
        def learn(x, y, do_update):
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            if do_update:
                opt.step()
        for x, y in loader:
            if y[0] > 0:
                learn(x, y, True)
            else:
                learn(x, y, False)
    """,
    "option": """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--dry-run", action="store_true")
        args = parser.parse_args([])
        for x, y in loader:
            F.cross_entropy(model(x), y).backward()
            if not args.dry_run:
                opt.step()
                opt.zero_grad()  # +
    """,
    "flags looked up by the counter": """
        due = [1, 4, 6, 11]
        for i, (x, y) in enumerate(loader):
            (F.cross_entropy(model(x), y) / 3).backward()
            if i in due:
                opt.step()
                opt.zero_grad()  # +
    """,
    "monitor of spikes": """
        class Monitor:
            healthy = True
            def see(self, value):
                self.healthy = value < 1.2
        monitor = Monitor()
        for x, y in loader:
            loss = F.cross_entropy(model(x), y)
            monitor.see(loss.item())
            opt.zero_grad()  # +
            loss.backward()
            if monitor.healthy:
                opt.step()
    """,
    "trainer that counts in a method": """
        class Trainer:
            def __init__(self, every):
                self.every, self.pending = every, 0
            def feed(self, x, y):
                (F.cross_entropy(model(x), y) / self.every).backward()
                self.pending += 1
            def flush(self):
                opt.step()
                opt.zero_grad()  # +
                self.pending = 0
            def fit(self):
                for x, y in loader:
                    self.feed(x, y)
                    if self.pending >= self.every:
                        self.flush()
        Trainer(2).fit()
    """,
    "trainer with a property": """
        class Trainer:
            def __init__(self):
                self.seen = 0
            @property
            def is_due(self):
                return self.seen % 2 == 0
            def train_batch(self, x, y):
                self.seen += 1
                (F.cross_entropy(model(x), y) / 2).backward()
                opt.zero_grad()  # -
                if self.is_due:
                    opt.step()
                    opt.zero_grad()  # +
        trainer = Trainer()
        for x, y in loader:
            trainer.train_batch(x, y)
    """,
    "trainer with and without a scaler": """
        class Trainer:
            def __init__(self, amp):
                self.amp = amp
                self.scaler = torch.amp.GradScaler("cpu", enabled=amp)
            def train_batch(self, x, y):
                opt.zero_grad()  # +
                self.scaler.scale(F.cross_entropy(model(x), y)).backward()
                opt.zero_grad()  # -
                if self.amp:
                    self.scaler.step(opt)
                    self.scaler.update()
                else:
                    opt.step()
        trainer = Trainer(torch.rand(()).item() < 2)
        for x, y in loader:
            trainer.train_batch(x, y)
    """,
    "budget of tokens": """
        tokens = 0
        for x, y in loader:
            (F.cross_entropy(model(x), y, reduction="sum") / 8).backward()
            tokens += len(y)
            if tokens >= 8:
                opt.step()
                opt.zero_grad()  # +
                tokens = 0
    """,
    "AMP with accumulation and a last batch": """
        scaler = torch.amp.GradScaler("cpu")
        for i, (x, y) in enumerate(loader, 1):
            with torch.autocast("cpu"):
                loss = F.cross_entropy(model(x), y) / 5
            scaler.scale(loss).backward()
            is_last = i == len(loader)
            if i % 5 == 0 or is_last:
                scaler.unscale_(opt)
                clip_grad_norm_(model.parameters(), 0.5)
                scaler.step(opt)
                scaler.update()
                opt.zero_grad()  # +
    """,
    "AMP with accumulation, late clip": """
        scaler = torch.amp.GradScaler("cpu")
        for i, (x, y) in enumerate(loader, 1):
            scaler.scale(F.cross_entropy(model(x), y) / 3).backward()
            if i % 3:
                continue
            scaler.unscale_(opt)  # +
            clip_grad_norm_(model.parameters(), 0.1)  # +
            scaler.step(opt)
            scaler.update()
            clip_grad_norm_(model.parameters(), 0.1)  # -
            opt.zero_grad()
    """,
    "flag from a helper, kept in a global": """
        is_good = True
        def judge(y):
            global is_good
            is_good = bool(y[0])
        for x, y in loader:
            judge(y)
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            if is_good:
                opt.step()
    """,
    "flag in a dict": """
        state = {"good": True}
        for x, y in loader:
            state["good"] = y[0].item() > 0
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            if state["good"]:
                opt.step()
    """,
    "list of complaints": """
        complaints = []
        for x, y in loader:
            complaints.clear()
            if y[0] == 0:
                complaints.append("label")
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            if not complaints:
                opt.step()
    """,
    "count of bad labels in the batch": """
        for x, y in loader:
            bad = 0
            for label in y.tolist():
                bad += label == 0
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            if bad < 2:
                opt.step()
    """,
    "flag that alternates": """
        is_due = True
        for x, y in loader:
            is_due = not is_due
            (F.cross_entropy(model(x), y) / 2).backward()
            opt.zero_grad()  # -
            if is_due:
                opt.step()
                opt.zero_grad()  # +
    """,
    "count and a test of the loss in one flag": """
        for i, (x, y) in enumerate(loader):
            loss = F.cross_entropy(model(x), y) / 2
            loss.backward()
            is_due = i % 2 == 1
            is_good = loss.item() < 0.6
            if is_due and is_good:
                opt.step()
            if is_due:  # +
                opt.zero_grad()  # +
    """,
    "early scheduler, accumulation by an argument": """
        sched = torch.optim.lr_scheduler.StepLR(opt, 1, 0.8)
        def learn(x, y, is_due):
            sched.step()  # -
            (F.cross_entropy(model(x), y) / 2).backward()
            if is_due:
                opt.step()
                opt.zero_grad()
            sched.step()  # +
        for i, (x, y) in enumerate(loader):
            learn(x, y, i % 2 == 0)
    """,
    "no backward, step under an option": """
        def fit(is_training):
            for x, y in loader:
                opt.zero_grad()
                loss = F.cross_entropy(model(x), y)
                if is_training:
                    loss.backward()  # +
                    opt.step()
        fit(True)
    """,
    "remainder that drops batches": """
        for x, y in loader:
            opt.zero_grad()  # +
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            if y.sum().item() % 2 == 0:
                opt.step()
    """,
}

TWO_OPTIMIZERS = {
    "joint loss, then an auxiliary one": """
        for x, y in loader:
            opt.zero_grad()
            head_opt.zero_grad()  # +
            F.cross_entropy(head(model(x)), y).backward()
            opt.step()
            head(x[:, :3]).square().mean().backward()
            head_opt.step()
    """,
    "joint loss, then one on detached features": """
        for x, y in loader:
            opt.zero_grad()
            head_opt.zero_grad()  # +
            features = model(x)
            F.cross_entropy(head(features), y).backward()
            opt.step()
            head(features.detach()).square().mean().backward()
            head_opt.step()
    """,
    "joint loss, then an auxiliary one, early clear": """
        for x, y in loader:
            opt.zero_grad()
            F.cross_entropy(head(model(x)), y).backward()
            opt.step()
            head(x[:, :3]).square().mean().backward()
            head_opt.zero_grad()  # -
            head_opt.step()
            head_opt.zero_grad()  # +
    """,
    "joint loss of unknown networks": f"""
        def train(model, head, opt, head_opt, loader):
            for x, y in loader:
                opt.zero_grad()
                head_opt.zero_grad()  # +
                F.cross_entropy(head(model(x)), y).backward()
                opt.step()
                head(x[:, :3]).square().mean().backward()
                head_opt.step()
    {UNSEEN}(model, head, opt, head_opt, loader)
    """,
    "another network steps between two losses": """
        for x, y in loader:
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            head_opt.zero_grad()
            F.cross_entropy(head(x[:, :3]), y).backward()
            head_opt.step()
            model(-x).square().mean().backward()
            opt.step()
    """,
    "GAN of unknown networks, generator": f"""
        def train(model, head, opt, head_opt, loader):
            for x, y in loader:
                fake = model(x)
                head_opt.zero_grad()
                (F.softplus(head(fake.detach())) + F.softplus(-head(x[:, :3]))).mean().backward()
                head_opt.step()
                opt.zero_grad()  # +
                F.softplus(-head(fake)).mean().backward()
                opt.step()
    {UNSEEN}(model, head, opt, head_opt, loader)
    """,
    "GAN in methods, fakes made anew": """
        class Gan:
            def generator_step(self, x):
                opt.zero_grad()
                F.softplus(-head(model(x))).mean().backward()
                opt.step()
            def critic_step(self, x):
                with torch.no_grad():
                    fake = model(x)
                loss = F.softplus(head(fake)).mean() + F.softplus(-head(x[:, :3])).mean()
                head_opt.zero_grad()  # +
                loss.backward()
                head_opt.step()
        gan = Gan()
        for x, y in loader:
            gan.generator_step(x)
            gan.critic_step(x)
    """,
    "WGAN with several critic steps": """
        for x, y in loader:
            for _ in range(2):
                head_opt.zero_grad()  # +
                (head(model(x).detach()).mean() - head(x[:, :3]).mean()).backward()
                head_opt.step()
            opt.zero_grad()
            (-head(model(x)).mean()).backward()
            opt.step()
    """,
    "actor and critic": """
        for state, reward in loader:
            error = F.mse_loss(head(state[:, :3])[:, 0], reward.float())
            head_opt.zero_grad()  # +
            error.backward()
            head_opt.step()
            opt.zero_grad()
            (-head(model(state))[:, 0].mean()).backward()
            opt.step()
    """,
    "actor and critic, actor first": """
        for state, reward in loader:
            opt.zero_grad()
            (-head(model(state))[:, 0].mean()).backward()
            opt.step()
            head_opt.zero_grad()  # +
            F.mse_loss(head(state[:, :3])[:, 0], reward.float()).backward()
            head_opt.step()
    """,
    "actor and critic with a delayed actor": """
        for i, (state, reward) in enumerate(loader):
            head_opt.zero_grad()  # +
            F.mse_loss(head(state[:, :3])[:, 0], reward.float()).backward()
            head_opt.step()
            if i % 2 == 0:
                opt.zero_grad()
                (-head(model(state))[:, 0].mean()).backward()
                opt.step()
    """,
    "VAE-GAN, decoder": """
        critic = nn.Linear(3, 1)
        critic_opt = torch.optim.SGD(critic.parameters(), lr=0.1)
        for x, y in loader:
            opt.zero_grad()
            head_opt.zero_grad()  # +
            code = model(x)
            (F.mse_loss(head(code), x[:, :3]) + code.square().mean()).backward()
            opt.step()
            fake = head(torch.randn(4, 3))
            F.softplus(-critic(fake)).mean().backward()
            head_opt.step()
            critic_opt.zero_grad()
            (F.softplus(critic(fake.detach())) + F.softplus(-critic(x[:, :3]))).mean().backward()
            critic_opt.step()
    """,
    "VAE-GAN of unknown networks, decoder": f"""
        def train(model, head, critic, opt, head_opt, loader):
            for x, y in loader:
                opt.zero_grad()
                head_opt.zero_grad()  # +
                F.mse_loss(head(model(x)), x[:, :3]).backward()
                opt.step()
                fake = head(torch.randn(4, 3))
                F.softplus(-critic(fake)).mean().backward()
                head_opt.step()
                print(critic(fake.detach()).mean() - critic(x[:, :3]).mean())
    {UNSEEN}(model, head, nn.Linear(3, 1), opt, head_opt, loader)
    """,
    "DCGAN of unknown networks, one variable for all scores": f"""
        def train(model, head, opt, head_opt, loader):
            for x, y in loader:
                head_opt.zero_grad()
                output = head(x[:, :3])
                F.softplus(-output).mean().backward()
                fake = model(x)
                output = head(fake.detach())
                F.softplus(output).mean().backward()
                head_opt.step()
                output = head(fake)
                opt.zero_grad()  # +
                F.softplus(-output).mean().backward()
                opt.step()
    {UNSEEN}(model, head, opt, head_opt, loader)
    """,
    "GAN with a deeper critic, generator first": """
        critic = nn.Sequential(head, nn.ReLU(), nn.Linear(3, 1), nn.Sigmoid())
        for x, y in loader:
            opt.zero_grad()
            fake = model(x)
            F.binary_cross_entropy(critic(fake), torch.ones(4, 1)).backward()
            opt.step()
            real_loss = F.binary_cross_entropy(critic(x[:, :3]), torch.ones(4, 1))
            fake_loss = F.binary_cross_entropy(critic(fake.detach()), torch.zeros(4, 1))
            head_opt.zero_grad()  # +
            ((real_loss + fake_loss) / 2).backward()
            head_opt.step()
    """,
    "GAN with a convolutional critic class, generator first": """
        class Critic(nn.Module):
            def __init__(self):
                super().__init__()
                self.body = nn.Sequential(nn.Conv2d(1, 1, 1), nn.BatchNorm2d(1), nn.LeakyReLU(0.2))
            def forward(self, image):
                return self.body(image).flatten(1).mean(1)
        critic = Critic()
        critic_opt = torch.optim.SGD(critic.parameters(), lr=0.1)
        for x, y in loader:
            opt.zero_grad()
            fake = model(x).view(4, 1, 3, 1)
            F.softplus(-critic(fake)).mean().backward()
            opt.step()
            critic_opt.zero_grad()  # +
            (F.softplus(critic(fake.detach())) + F.softplus(-critic(x.view(4, 1, 2, 2)))).mean().backward()
            critic_opt.step()
    """,
    "tasks with a shared trunk": """
        second = nn.Linear(3, 1)
        second_opt = torch.optim.SGD(second.parameters(), lr=0.1)
        for x, y in loader:
            opt.zero_grad()  # +
            head_opt.zero_grad()
            F.cross_entropy(head(model(x)), y).backward()
            head_opt.step()
            second_opt.zero_grad()
            F.mse_loss(second(model(x)), x[:, :1]).backward()
            second_opt.step()
            opt.step()
    """,
    "tasks in a loop with a shared trunk": """
        second = nn.Linear(3, 3)
        tasks = [(head, head_opt), (second, torch.optim.SGD(second.parameters(), lr=0.1))]
        for x, y in loader:
            for layer, own in tasks:
                own.zero_grad()
                (F.cross_entropy(layer(model(x)), y) / 2).backward()
                own.step()
            opt.step()
            opt.zero_grad()  # +
    """,
    "early clear of a trunk, head stepped first": """
        for x, y in loader:
            head_opt.zero_grad()
            F.cross_entropy(head(model(x)), y).backward()
            opt.zero_grad()  # -
            head_opt.step()
            opt.step()
            opt.zero_grad()  # +
    """,
}

INPUT_GRADIENTS = {
    "saliency is logged before an auxiliary loss": """
        for x, y in loader:
            x.requires_grad_(True)
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            print(x.grad.abs().mean())
            model(x.detach()).square().mean().backward()
            opt.step()
    """,
    "weighted clean and adversarial losses": """
        for x, y in loader:
            x.requires_grad_(True)
            opt.zero_grad()  # +
            (0.5 * F.cross_entropy(model(x), y)).backward()
            adv = (x + 0.1 * x.grad.sign()).detach()
            (0.5 * F.cross_entropy(model(adv), y)).backward()
            opt.step()
    """,
    "learned temperature, then an auxiliary loss": """
        scale = torch.ones(1, requires_grad=True)
        scale_opt = torch.optim.SGD([scale], lr=0.1)
        for x, y in loader:
            scale_opt.zero_grad()
            opt.zero_grad()  # +
            F.cross_entropy(model(x) * scale, y).backward()
            scale_opt.step()
            model(x).square().mean().backward()
            opt.step()
    """,
    "attack that writes in place": """
        for x, y in loader:
            adv = x.clone().requires_grad_(True)
            F.cross_entropy(model(adv), y).backward()
            direction = adv.grad.sign()
            adv.data.add_(direction, alpha=0.1)
            loss = F.cross_entropy(model(adv.detach()), y)
            opt.zero_grad()  # +
            loss.backward()
            opt.step()
    """,
    "SAM": """
        for x, y in loader:
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            moves = []
            with torch.no_grad():
                for p in model.parameters():
                    move = 0.05 * p.grad / p.grad.norm()
                    p.add_(move)
                    moves.append(move)
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            with torch.no_grad():
                for p, move in zip(model.parameters(), moves):
                    p.sub_(move)
            opt.step()
    """,
    "FGM on a layer's weight": """
        for x, y in loader:
            opt.zero_grad()  # +
            F.cross_entropy(model(x), y).backward()
            backup = model.weight.data.clone()
            model.weight.data.add_(0.1 * model.weight.grad / model.weight.grad.norm())
            F.cross_entropy(model(x), y).backward()
            model.weight.data = backup
            opt.step()
    """,
    "MAML": """
        for x, y in loader:
            opt.zero_grad()  # +
            for k in range(2):
                inner = F.cross_entropy(model(x[k::2]), y[k::2])
                dw, db = torch.autograd.grad(inner, [model.weight, model.bias], create_graph=True)
                logits = F.linear(x, model.weight - 0.1 * dw, model.bias - 0.1 * db)
                (F.cross_entropy(logits, y) / 2).backward()
            opt.step()
    """,
    "context adapted for each task": """
        for x, y in loader:
            context = nn.Parameter(torch.zeros(4))
            inner = torch.optim.SGD([context], lr=0.5)
            for _ in range(2):
                inner.zero_grad()
                F.cross_entropy(model(x[:2] + context), y[:2]).backward()
                inner.step()
            opt.zero_grad()  # +
            F.cross_entropy(model(x[2:] + context.detach()), y[2:]).backward()
            opt.step()
    """,
}

PROGRAMS = FLAGS | {name: HEAD_OPT + code for name, code in TWO_OPTIMIZERS.items()} | INPUT_GRADIENTS
