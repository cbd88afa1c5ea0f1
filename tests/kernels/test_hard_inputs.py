"""Outliers, zero rows and tight clusters: where distances from a Gram matrix lose their digits."""

import pytest
import torch

import fastkernels as fk
from tests.helpers import assert_close, assert_matches_reference, related

SPOILED = {
    "outlier": lambda x: torch.cat([1e6 * x[:1], x[1:]]),
    "zero rows": lambda x: x * (torch.arange(len(x)) % 5 == 0)[:, None],
    "two clusters": lambda x: 1e-2 * x + x[torch.arange(len(x)) % 2],
    "sorted clusters": lambda x: 1e-2 * x + x[torch.arange(len(x)) * 3 // len(x)],
}


@pytest.mark.parametrize("spoil", SPOILED.values(), ids=SPOILED)
def test_value_and_gradient(target, tiles, spoil):
    x, y = related(140, 40, 4)
    assert_matches_reference(fk.cka, spoil(x), y)


@pytest.mark.parametrize("spoil", SPOILED.values(), ids=SPOILED)
def test_many_tiles(device, tiles, spoil):
    x, y = related(900, 130, 4)
    assert_matches_reference(fk.cka, spoil(x).to(device), y.to(device))


def check_one_huge_activation(x, y):
    for size in (1e4, 1e5, 1e6):
        x[0, 0] = size
        for function in (fk.cka, fk.hsic):
            with fk.use_backend("reference"):
                expected = function(x.double(), y.double(), kernel="linear", unbiased=True)
            assert_close(function(x, y, kernel="linear", unbiased=True), expected, 1e-4)


def test_one_huge_activation(target, tiles):
    x = torch.randn(64, 32)
    check_one_huge_activation(x, x + 0.5 * torch.randn(64, 32))


def test_one_huge_activation_in_feature_space(device):
    x = torch.randn(1000, 32, device=device)
    check_one_huge_activation(x, x + 0.5 * torch.randn_like(x))
