"""A trainable parameter gets no gradient. Only the probe reports this.

It requires grad and its optimizer stepped, but no backward of the run reached it, so it keeps its first
values. A layer is left out of `forward`, or its result is cut off or overwritten. Frozen parameters, and
those that are in no optimizer, do not count. A branch that only later batches take looks the same within two
steps, so this is a hint.

Wrong:

```python
head = nn.Linear(3, 3)
optimizer.add_param_group({"params": head.parameters()})
F.cross_entropy(model(x), y).backward()
optimizer.step()
```

Right:

```python
head = nn.Linear(3, 3)
optimizer.add_param_group({"params": head.parameters()})
F.cross_entropy(head(model(x)), y).backward()
optimizer.step()
```

There is no automatic fix. Use the layer, remove it, or freeze it with `requires_grad_(False)`.
"""

NAME = "parameter-without-gradient"
