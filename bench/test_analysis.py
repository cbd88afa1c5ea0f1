"""Layer-by-layer CKA and the independence test."""

import contextlib
import io

import pytest
import torch
from torch import nn

import fastkernels as fk
from bench import baselines
from bench.inputs import exactly


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
@pytest.mark.parametrize(("n", "d"), [(256, 512), (1024, 512), (64, 65_536)])
def test_matrix(device, compare, kernel, n, d):
    layers = [torch.randn(n, d, device=device).relu() for _ in range(16)]

    def ours(*layers):
        return fk.cka_matrix(layers[:8], layers[8:], kernel=kernel, unbiased=False)

    contenders = {"ours": lambda: ours(*layers), "eager": lambda: baselines.cka_matrix(layers[:8], layers[8:], kernel)}
    options = {"exact": exactly(ours, *layers), "flops": 16 * n * n * d}
    compare(f"8×8 layers, {kernel}, n = {n:,}, d = {d:,}", contenders, **options, budget=1.5)


def conv4():
    blocks = [
        [nn.Conv2d(width, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)]
        for width in (3, 64, 64, 64)
    ]
    return nn.Sequential(*(layer for block in blocks for layer in block))


def test_whole_models(device, compare):
    other = pytest.importorskip("cka", reason="pytorch-cka is not installed")
    a, b = (conv4().to(device).eval() for _ in range(2))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(torch.randn(512, 3, 28, 28)), 128)
    layers = ["3", "7", "11", "15"]

    def theirs():
        with contextlib.redirect_stderr(io.StringIO()):
            other.compute_cka(a, b, loader, layers=layers, device=device)

    def ours():
        fk.compare_models(a, b, loader, layers_a=layers, layers_b=layers, kernel="linear")

    @torch.no_grad()
    def networks():
        for (images,) in loader:
            a(images.to(device)), b(images.to(device))

    contenders = {"ours": ours, "pytorch-cka": theirs, "the networks alone": networks}
    compare("Two conv4s, 4×4 layers, linear, 512 images", contenders, baselines=["pytorch-cka"], memory=False)


def test_independence(device, compare):
    hyppo = pytest.importorskip("hyppo.independence", reason="hyppo is not installed")
    x, y = torch.randn(2, 200, 5, dtype=torch.float64, device=device)
    arrays = x.numpy(force=True), y.numpy(force=True)
    contenders = {
        "ours": lambda: fk.independence_test(x, y, permutations=999),
        "hyppo": lambda: hyppo.Hsic().test(*arrays, reps=1000, auto=False),
    }
    compare("Independence test, n = 200, 999 orders", contenders, baselines=["hyppo"], memory=False)


def test_independence_at_scale(device, compare):
    x, y = torch.randn(2, 2000, 5, device=device)
    contenders = {
        "ours": lambda: fk.independence_test(x, y),
        "eager": lambda: baselines.permutation_test(x, y, 999),
        "gamma": lambda: fk.independence_test(x, y, method="gamma"),
    }
    compare("Independence test, n = 2,000, 999 orders", contenders, memory=False)
