import torch
from torch import nn

rnn = nn.GRU(4, 8, batch_first=True)
head = nn.Linear(8, 1)
criterion = nn.MSELoss()
parameters = [*rnn.parameters(), *head.parameters()]
optimizer = torch.optim.Adam(parameters, lr=1e-2)
state = torch.zeros(1, 5, 8)
history = []

for step in range(6):
    window, target = torch.randn(5, 7, 4), torch.randn(5)
    output, state = rnn(window, state.detach())
    guess = head(output[:, -1]).squeeze(1)
    error = criterion(guess, target)
    penalty = guess.abs().mean()
    total = error + 0.1 * penalty
    optimizer.zero_grad()
    total.backward()
    nn.utils.clip_grad_norm_(parameters, 1.0)
    optimizer.step()
    with torch.no_grad():
        head.bias -= 0.01 * head.bias
    history.append(total.item())
    match step:
        case 0:
            print("first", history[0])
        case _:
            print("then", history[-1])
