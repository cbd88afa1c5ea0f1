"""cka_matrix, compare_models and independence_test."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fastkernels as fk
from tests.helpers import assert_close, related, with_gradients


@pytest.mark.parametrize("kernel", ["rbf", "imq", "linear"])
@pytest.mark.parametrize("unbiased", [False, True])
def test_matrix_equals_pairs(target, tiles, kernel, unbiased):
    x, y = related(103, 12, 5)
    xs, ys = [x.view(103, 3, 2, 2), x.relu() * 1e9, torch.ones(103, 2)], [y, x[:, 0]]
    options = {"kernel": kernel, "unbiased": unbiased}
    with fk.use_backend("reference"):
        expected = [[fk.cka(a.flatten(1), b, **options) for b in ys] for a in xs]
        assert_close(fk.cka_matrix(xs, ys, **options), expected, 1e-6)
    assert_close(fk.cka_matrix(xs, ys, **options), expected, 1e-5)


def test_matrix_is_differentiable_and_contains_nan():
    x, y = related(20, 4, 3)
    assert_close(with_gradients(lambda x: fk.cka_matrix([x], [y]), x)[1], with_gradients(fk.cka, x, y)[1], 1e-6)
    assert fk.cka_matrix([x, y / 0]).isnan().tolist() == [[False, True], [True, True]]


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv1, self.norm, self.relu = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        self.tokens, self.constant = nn.GRU(4, 5, batch_first=True), nn.Identity()
        self.drop, self.unused = nn.Dropout(), nn.Linear(1, 1)

    def forward(self, image):
        maps = self.relu(self.norm(self.conv1(self.drop(image))))
        self.constant({"ones": torch.ones_like(maps)})
        return self.relu(self.tokens(maps.flatten(2).mT)[0].clone())


LAYERS = ["drop", "conv1", "norm", "relu", "constant", "tokens", "relu#2"]


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_a_model_against_its_copy(device, kernel):
    model = Awkward().to(device)
    model.norm.eval()
    loader = DataLoader(TensorDataset(torch.randn(35, 3, 6, 6), torch.arange(35)), 16, shuffle=True)
    result = fk.compare_models(model, copy.deepcopy(model), loader, kernel=kernel)
    assert (result.layers_a, result.samples) == (LAYERS, 32)
    assert_close(result.matrix.diagonal(), [name != "constant" for name in LAYERS], 1e-5)
    assert result.matrix[2, 3] < 0.99  # the norm's output was read before the ReLU overwrote it
    assert [module.training for module in model.modules()] == [module is not model.norm for module in model.modules()]
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("form", [lambda x: x, lambda x: (x, 0), lambda x: {"label": x[:, 0], "features": x}])
def test_batches_accumulate_unbiased_hsic(form):
    a, b, batches = nn.Sequential(nn.Linear(4, 6)), nn.Sequential(nn.Tanh()), torch.randn(3, 10, 4)
    x, y = a(batches), b(batches)
    expected = fk.hsic(x, y).sum() / (fk.hsic(x, x).sum() * fk.hsic(y, y).sum()).sqrt()
    assert_close(fk.compare_models(a, b, map(form, batches)).matrix[0, 0], expected, 1e-5)


def test_huge_activations_and_half_precision():
    model, batches = nn.Sequential(nn.Linear(4, 300, bias=False), nn.ReLU()), torch.randn(2, 20, 4)
    expected = fk.compare_models(model, model, batches, kernel="linear").matrix
    assert_close(fk.compare_models(model, model, batches * 1e9, kernel="linear").matrix, expected, 1e-5)
    assert_close(fk.compare_models(model, copy.deepcopy(model).half(), batches, kernel="linear").matrix, expected, 1e-3)


def test_layer_names(tmp_path):
    model, batches = Awkward(), torch.randn(1, 8, 3, 6, 6)
    for wrong, nearest in (("conv1.weight", "conv1"), ("tokns", "tokens")):
        with pytest.raises(ValueError, match=f"nearest is '{nearest}'"):
            fk.compare_models(model, model, None, layers_b=[wrong])
    with pytest.raises(ValueError, match=r"did not run.*unused"):
        fk.compare_models(model, model, batches, layers_a=["conv1", "unused"])
    assert model.training
    assert not any(module._forward_hooks for module in model.modules())
    with pytest.raises(ValueError, match="at least 4 rows"):
        fk.compare_models(model, model, batches[:, :3])
    result = fk.compare_models(model, model, [{"image": batches[0]}], layers_a=["relu", "conv1"], layers_b=["tokens"])
    assert result.layers_a == ["relu", "relu#2", "conv1"]
    pytest.importorskip("matplotlib")
    assert result.plot(tmp_path / "map.png").axes[0].images[0].get_array().shape == (3, 1)
    assert (tmp_path / "map.png").read_bytes().startswith(b"\x89PNG")


def test_independence_counts_the_observed_order(target):
    x = torch.arange(25.0)
    result = fk.independence_test(x, x, permutations=100)
    assert result.pvalue == 1 / 101
    assert_close(result.statistic, fk.hsic(x.double(), x.double()), 1e-6)


def test_independence_with_ties_labels_and_bad_rows():
    x, labels = related(400, 2, 0)
    assert fk.independence_test(x, labels, permutations=19).pvalue == 1 / 20
    assert fk.independence_test(x, torch.ones(400)).pvalue == 1
    pairs = torch.tensor([0.0, 0, 1, 1])  # a third of all orders tie with this one
    assert fk.independence_test(pairs, pairs, seed=0).pvalue == pytest.approx(1 / 3, abs=0.05)
    with pytest.raises(ValueError, match="x: row 0 has NaN or infinity"):
        fk.independence_test(x / 0, labels)
    with pytest.raises(ValueError, match="10,000"):
        fk.independence_test(torch.zeros(10_001), torch.zeros(10_001), method="permutation")


def test_classes_that_never_repeat_are_refused():
    with pytest.raises(ValueError, match="none repeats"):
        fk.independence_test(torch.randn(20), torch.arange(20))


@pytest.mark.parametrize("kernel", ["rbf", "imq", "linear"])
@pytest.mark.parametrize("width", [0, 2])
def test_the_gamma_test_equals_a_plain_statement_of_it(target, kernel, width):
    (x, y), n = related(60, 3, width, torch.float64), 60
    x = x + 2 * torch.randn_like(x)
    rows = y if width else torch.nn.functional.one_hot(y.unique(return_inverse=True)[1]).double()

    def trace(rows):
        squares = torch.cdist(rows, rows).square() / 1.5**2
        k = {"rbf": (-squares / 2).exp(), "imq": (1 + squares).rsqrt(), "linear": rows @ rows.T}[kernel]
        return (k.trace() - k.sum() / n) / (n - 1)

    options = {"kernel": kernel, "sigma": 1.5}
    mean = float(trace(x) * trace(rows) / n)
    variance = float(2 * fk.hsic(x, x, **options) * fk.hsic(rows, rows, **options) / (n * (n - 3)))
    found = fk.independence_test(x, y, method="gamma", **options)
    assert_close(found.statistic, fk.hsic(x, rows, **options), 1e-9)
    stats = pytest.importorskip("scipy.stats")
    assert_close(found.pvalue, stats.gamma.sf(found.statistic + mean, mean**2 / variance, scale=variance / mean), 1e-6)


def test_the_gamma_tests_level_power_and_edges():
    def rejections(trials, make_y):
        tests = [fk.independence_test(x, make_y(x), method="gamma") for x in torch.randn(trials, 100, 1)]
        return sum(test.pvalue <= 0.05 for test in tests) / trials

    assert 0.025 < rejections(800, torch.randn_like) < 0.075
    assert rejections(100, lambda x: x.square() + 0.3 * torch.randn_like(x)) > 0.95
    x = torch.randn(20)
    assert fk.independence_test(x, torch.ones(20), method="gamma").pvalue == 1


@pytest.mark.parametrize("n", [4, 9, 33, 131])
@pytest.mark.parametrize("discrete", [False, True])
def test_native_permutations_count_as_the_plain_ones_do(n, discrete):
    x, y = torch.randn(2, n, 2)
    x, y = (x.sign(), (torch.arange(n) % 2)) if discrete else (x, y)
    with fk.use_backend("reference"):
        expected = fk.independence_test(x, y, permutations=300, seed=n)
    assert fk.independence_test(x, y, permutations=300, seed=n).pvalue == expected.pvalue
