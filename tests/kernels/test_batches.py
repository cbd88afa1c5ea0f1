"""Batches that would give a wrong comparison in silence: sorted ones, and those with items for **kwargs."""

import pytest
import torch
from torch import nn

import fastkernels as fk


class Conditioned(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, features, **kwargs):
        return self.second(self.shifted(self.first(features), **kwargs))

    def shifted(self, hidden, condition=None):
        return hidden if condition is None else hidden + condition.view(len(hidden), -1)


@pytest.mark.parametrize(("key", "shape"), [("features", (32, 8)), ("features", (32,)), ("x", (32,))])
def test_items_reach_a_model_through_kwargs(key, shape):
    model, features, condition = Conditioned(), torch.randn(32, 8), 3 * torch.randn(shape)
    batch = {key: features, "condition": condition, "names": ["unknown to the model"] * 32, "labels": torch.zeros(32)}
    found = fk.compare_models(model, model, [batch, batch], layers_a=["first"], layers_b=["second"])
    expected = fk.cka(model.first(features), model(features, condition=condition))
    assert found.matrix.item() == pytest.approx(expected.item(), abs=1e-4) and expected < 0.5


def test_sorted_batches_are_refused():
    rows = torch.randn(10, 1, 16) + torch.randn(10, 32, 16)
    model, meter = nn.Sequential(nn.Linear(16, 8), nn.ReLU()), fk.CKA()
    for batch in rows:
        meter.update(batch, batch.tanh())
    for compute in (meter.compute, lambda: fk.compare_models(model, model, rows)):
        with pytest.raises(ValueError, match="sorted by class"):
            compute()
    assert fk.compare_models(model, model, rows, within_batches=True).samples == 320
    shuffled = rows.flatten(0, 1)[torch.randperm(320)]
    low, high = fk.compare_models(model, model, shuffled.split(32)).interval()
    assert low[0, 1] < fk.cka(model[0](shuffled), model(shuffled)) < high[0, 1]


def test_random_batches_are_never_refused():
    for draw in (
        torch.randn,
        lambda *shape: torch.randn(shape) / torch.randn(shape),
        lambda *shape: torch.full(shape, 0.1),
    ):
        for batches, size in ((2, 4), (3, 50), (40, 5)):
            meter = fk.CKA()
            for batch in 1000 + draw(batches, size, 2):
                meter.update(batch, batch[:, :1])
            assert meter.compute().isfinite()
