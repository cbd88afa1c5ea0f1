"""Whole head fits against autograd with torch.optim."""

from functools import partial

import pytest
import torch

import fastkernels as fk
from fastkernels import reference
from tests.helpers import assert_close, related, with_gradients


def assert_same_fit(x, labels, fit=fk.fit_projection, **options):
    weight, losses = fit(x, labels, **options)
    with fk.use_backend("reference"):
        expected = fit(x, labels, **options)
    identity = torch.eye(x.shape[-1])
    assert_close(weight - identity, expected.weight - identity, 1e-8)
    assert_close(losses, expected.losses, 1e-8)


@pytest.mark.parametrize("loss", ["mokd", "ssl-hsic", "centroid"])
def test_ragged_fits_with_history(target, tiles, loss):
    x, labels = related(131, 101, 0, torch.float64)
    scales = {"scale_zy": torch.tensor([0.5, 1, 2]), "scale_zz": 0.8, "kernel": "imq"}
    assert_same_fit(x, labels, loss=loss, sizes=[13, 101, 17], steps=2, weight_decay=0.1, history=True, **scales)


def test_ragged_copa_with_history(target, tiles):
    x, labels = related(131, 101, 0, torch.float64)
    assert_same_fit(x, labels, fk.fit_copa, sizes=[13, 101, 17], steps=3, lr=0.01, history=True)


@pytest.mark.parametrize("loss", ["mokd", "centroid", "copa"])
@pytest.mark.parametrize("spread", [0, 9], ids=["alike", "rows of every size"])
def test_float32_fits(target, loss, spread):
    """A GPU splits the products of rows this wide."""
    x, labels = related(70, 24, 0)
    x = x * 10 ** (spread * torch.rand(70, 1) - spread / 2)
    fit = fk.fit_copa if loss == "copa" else partial(fk.fit_projection, loss=loss)
    found = fit(x, labels, sizes=[13, 57], steps=3, history=True)
    with fk.use_backend("reference"):
        expected = fit(x.double(), labels, sizes=[13, 57], steps=3, history=True)
    assert_close(found.losses, expected.losses, 1e-5)
    assert_close(found.weight - torch.eye(24), expected.weight - torch.eye(24), 2e-4)


def test_copas_loss_is_that_of_its_whole_logits():
    (x, labels), weights = related(31, 6, 0, torch.float64), torch.randn(2, 6, 6, dtype=torch.float64)
    found, expected = (with_gradients(loss, x, labels, weights) for loss in (fk.copa_loss, reference.copa_loss))
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted, 1e-10)


def test_more_classes_than_a_tile(target):
    x = torch.randn(2, 150, 7, dtype=torch.float64)
    assert_same_fit(x, torch.randperm(150) % 101 * -3, loss="centroid", steps=2)
    assert_same_fit(x, torch.randperm(150) % 101 * -3, fk.fit_copa, steps=2)


def test_a_row_of_zeros_and_no_steps(target):
    x, labels = related(20, 6, 0, torch.float64)
    x[3] = 0
    assert_same_fit(x, labels, loss="centroid", steps=3)
    assert torch.equal(fk.fit_projection(x, labels, steps=0).weight, torch.eye(6, dtype=x.dtype))


@pytest.mark.parametrize("backend", ["native", "reference"])
def test_under_inference_mode(backend):
    x, labels = related(20, 6, 0)
    expected = fk.fit_projection(x, labels, steps=3).weight
    with torch.inference_mode(), fk.use_backend(backend):
        assert_close(fk.fit_projection(x.clone(), labels.clone(), steps=3).weight, expected, 1e-6)
