"""Linear HSIC with labels, and linear MMD, which take time linear in the rows."""

import pytest
import torch

import fastkernels as fk
from fastkernels._native import class_sums, engine
from tests.helpers import assert_close, assert_matches_reference, related, with_gradients


@pytest.fixture(autouse=True)
def no_tiles_of_labels(monkeypatch):
    def run(*arguments, labels, **others):
        assert labels is None, "the tiles are quadratic in the rows"
        return native(*arguments, labels=labels, **others)

    native = engine.run
    monkeypatch.setattr(engine, "run", run)


@pytest.mark.parametrize("function", [fk.hsic, fk.cka])
@pytest.mark.parametrize(("unbiased", "lone_classes"), [(False, 90), (True, 90), (True, 5)])  # few go as one-hot rows
def test_labels(device, function, unbiased, lone_classes, monkeypatch):
    monkeypatch.setattr(class_sums, "_CHUNK_ENTRIES", 0)
    x, labels = (rows.to(device) for rows in related(2200, 5, 0))
    labels[:lone_classes] = torch.arange(lone_classes)
    for rows, classes in ((x + 100, labels), (x.view(2, 1100, 5), labels.view(2, 1100))):
        assert_matches_reference(lambda x, y: function(x, y, kernel="linear", unbiased=unbiased), rows, classes)


@pytest.mark.parametrize("labels", [torch.zeros(1100), torch.arange(1100), torch.arange(1100) == 3])
def test_labels_that_say_nothing(labels):
    x = torch.randn(1100, 3)
    for function in (fk.hsic, fk.cka):
        assert not any(
            result.any()
            for result in with_gradients(lambda x, f=function: f(x, labels.long(), kernel="linear", unbiased=True), x)
        )


@pytest.mark.parametrize("sizes", [(100_000, 100_000), (200_000, 5)])
def test_mmd_is_the_distance_of_the_means(device, sizes):
    x, y = (torch.randn(n, 4, device=device) + 50 + shift for n, shift in zip(sizes, (0, 0.5), strict=True))

    def from_moments(x, y):
        return (x.mean(0) - y.mean(0)).square().sum() - x.var(0).sum() / len(x) - y.var(0).sum() / len(y)

    ours = with_gradients(lambda x, y: fk.mmd(x, y, kernel="linear"), x, y)
    for actual, expected in zip(ours, with_gradients(from_moments, x.double(), y.double()), strict=True):
        assert_close(actual, expected, 1e-5)
    assert_close(fk.MMDLoss(kernel="linear", scales=[1, 2])(x, y), 2 * ours[0], 1e-6)


def test_transforms():
    x, labels = related(2200, 3, 0)
    x, labels = x.view(2, 1100, 3), labels.view(2, 1100)

    def loss(x, labels):
        return fk.hsic(x, labels, kernel="linear")

    expected = loss(x, labels)
    assert_close(torch.vmap(loss)(x, labels), expected, 1e-6)
    assert_close(torch.compile(loss, fullgraph=True, backend="aot_eager")(x, labels), expected, 1e-6)
