"""Layer-by-layer CKA the tests, and comparisons of sets."""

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
        "ours": lambda: fk.independence_test(x, y, scale=1.0),
        "ours with four scales": lambda: fk.independence_test(x, y),
        "hyppo": lambda: hyppo.Hsic().test(*arrays, reps=1000, auto=False),
    }
    compare("Independence test, n = 200, 999 orders", contenders, baselines=["hyppo"], memory=False)


def test_independence_at_scale(device, compare):
    x, y = torch.randn(2, 2000, 5, device=device)
    contenders = {
        "ours": lambda: fk.independence_test(x, y, method="permutation", scale=1.0),
        "bootstrap with four scales": lambda: fk.independence_test(x, y),
        "eager": lambda: baselines.permutation_test(x, y, 999),
        "gamma": lambda: fk.independence_test(x, y, method="gamma"),
    }
    compare("Independence test, n = 2,000, 999 orders", contenders, memory=False)


def test_two_samples(device, compare):
    x, y = torch.randn(2, 3000, 384, device=device)
    contenders = {
        "ours": lambda: fk.two_sample_test(x, y, scale=1.0),
        "eager": lambda: baselines.two_sample_test(x, y, 999),
        "ours with four scales": lambda: fk.two_sample_test(x, y),
    }
    compare("Two-sample test, 3,000 + 3,000, d = 384, 999 orders", contenders, flops=6000**2 * (384 + 1000), budget=6)
    baselines.forget_triangles()


@pytest.mark.parametrize("width", [1, 2, 3])
def test_conditional_independence(device, compare, width):
    kci = pytest.importorskip("causallearn.utils.KCI.KCI", reason="causal-learn is not installed")
    z = torch.randn(2000, width, dtype=torch.float64, device=device)
    x, y = z.sum(1, keepdim=True) + torch.randn(2, 2000, 1, device=device)
    arrays = [sample.numpy(force=True) for sample in (x, y, z)]
    contenders = {
        "ours": lambda: fk.independence_test(x, y, given=z),
        "causal-learn": lambda: kci.KCI_CInd().compute_pvalue(*arrays),
    }
    compare(f"Conditional test, n = 2,000, z of width {width}", contenders, baselines=["causal-learn"], memory=False)


def test_selection(device, compare):
    """Mutual information only ranks the columns, and takes no account of copies."""
    selection = pytest.importorskip("sklearn.feature_selection")
    x = torch.randn(1000, 500, device=device)
    y = x[:, 0] + x[:, 1].square()
    arrays = x.numpy(force=True), y.numpy(force=True)
    contenders = {
        "ours": lambda: fk.select_features(x, y, 10),
        "scikit-learn's ranking": lambda: selection.mutual_info_regression(*arrays),
    }
    compare("Choosing 10 of 500 columns, n = 1,000", contenders, memory=False)


def test_precision_recall(device, compare):
    prdc = pytest.importorskip("prdc", reason="prdc is not installed")
    x, y = torch.randn(2, 10_000, 1000, device=device)
    arrays = x.numpy(force=True), y.numpy(force=True)

    def theirs():
        with contextlib.redirect_stdout(io.StringIO()):
            prdc.compute_prdc(*arrays, 5)

    contenders = {"ours": lambda: fk.precision_recall(x, y), "prdc": theirs}
    compare("Precision and recall, 10,000 + 10,000, d = 1,000", contenders, baselines=["prdc"], flops=20_000**2 * 1000)


@pytest.mark.parametrize(
    ("name", "ours", "plain"),
    [("KID", fk.kid, baselines.kid), ("Precision and recall", fk.precision_recall, baselines.precision_recall)],
    ids=["kid", "precision_recall"],
)
def test_two_sets(device, compare, name, ours, plain):
    x, y = torch.randn(2, 3000, 1024, device=device).relu()
    contenders = {"ours": lambda: ours(x, y), "eager": lambda: plain(x, y)}
    compare(f"{name}, 3,000 + 3,000, d = 1,024", contenders, flops=6000**2 * 1024, budget=3)
