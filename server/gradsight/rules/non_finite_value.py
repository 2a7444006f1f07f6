"""A loss or a gradient is NaN or infinite. Only the probe reports this.

PyTorch raises nothing, and one step later every weight that the gradient reached is NaN. The finding is at
the operation where such a value first appears: a `log` or `sqrt` of zero, a division, an overflow, or the
first layer that gets it from the data. Gradients are looked at when the optimizer uses them, so the early
overflows that `GradScaler` skips do not count. Under `detect_anomaly`, PyTorch raises
"returned nan values in its … output".

Wrong:

```python
distance = (model(x) - model(x)).pow(2).sum().sqrt()
distance.backward()
optimizer.step()
```

Right:

```python
distance = ((model(x) - model(x)).pow(2).sum() + 1e-12).sqrt()
distance.backward()
optimizer.step()
```

There is no automatic fix. Add a small number under the root or the logarithm, clamp, use `log_softmax`, or
clean the data. `torch.where` does not help: the gradient still passes through the branch that it drops.
"""

NAME = "non-finite-value"
