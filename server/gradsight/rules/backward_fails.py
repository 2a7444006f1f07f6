"""A backward raises an error that no other rule covers. Only the probe reports this.

The finding quotes the error. Common ones are "appears to not have been used in the graph" from
`autograd.grad`, "returned an incorrect number of gradients" or "returned an invalid gradient" from a custom
`Function`, and an exception in a hook.

Wrong:

```python
torch.autograd.grad(model.weight.sum(), [model.weight, model.bias])
```

Right:

```python
torch.autograd.grad(model.weight.sum(), [model.weight, model.bias], allow_unused=True)
```

There is no automatic fix.
"""

NAME = "backward-fails"
