"""Learn features that predict a label, and say little about an attribute, by adding HSIC to the loss."""

import torch
from sklearn.neighbors import KNeighborsClassifier
from torch import nn
from torch.nn import functional

import fastkernels as fk

torch.manual_seed(0)
label, attribute = torch.randint(2, (2, 3000))
x = torch.cat([torch.randn(3000, 2) + 3 * label[:, None], torch.randn(3000, 2) + 3 * attribute[:, None]], 1)
x = x @ torch.randn(4, 16)  # mixed, so that no column can simply be dropped
train, test = slice(2000), slice(2000, None)


def accuracies(weight: float) -> list[float]:
    """Of a nearest-neighbour probe on the learned features: for the label, and for the attribute."""
    encoder, head, dependence = nn.Linear(16, 8), nn.Linear(8, 2), fk.HSICLoss()
    optimiser = torch.optim.Adam([*encoder.parameters(), *head.parameters()], 0.01)
    for rows in torch.randint(2000, (400, 128)):
        features = encoder(x[rows])
        loss = functional.cross_entropy(head(features), label[rows]) + weight * dependence(features, attribute[rows])
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    features = encoder(x).detach()
    probes = [KNeighborsClassifier(25).fit(features[train], target[train]) for target in (label, attribute)]
    return [probe.score(features[test], target[test]) for probe, target in zip(probes, (label, attribute), strict=True)]


plain, penalised = accuracies(0), accuracies(30)
print("Label and attribute: {:.0%} and {:.0%} without HSIC, {:.0%} and {:.0%} with it".format(*plain, *penalised))
