"""Learn which features a dependence lies in, by ascending test power. Then test on rows that the learning never saw."""

import torch

import fastkernels as fk

torch.manual_seed(0)
x = torch.randn(600, 20)
y = torch.cos(3 * x[:, :1]) + 0.5 * torch.randn(600, 1)  # one feature of twenty matters, and not linearly
learn, test = slice(400), slice(400, None)

log_weights = torch.zeros(20, requires_grad=True)
optimiser = torch.optim.Adam([log_weights], lr=0.1)
for _ in range(150):
    power = fk.search_bandwidth(x[learn] * log_weights.exp(), y[learn], scales=[0.1], median_grad=True).power
    optimiser.zero_grad()
    (-power.sum()).backward()
    optimiser.step()

weights = log_weights.detach().exp()
before = fk.independence_test(x[test], y[test], scale=0.1).pvalue
after = fk.independence_test(x[test] * weights, y[test], scale=0.1).pvalue
print(
    f"Heaviest feature: {weights.argmax()}. p = {before:.3f} with the plain kernel, and {after:.3f} with the learned."
)
