"""The tests of independence and of two samples: their levels, their power, and their results."""

import math
import pickle
import signal
from itertools import combinations

import numpy as np
import pytest
import torch

import fastkernels as fk
from fastkernels import _progress
from fastkernels._native import engine
from tests.helpers import assert_close, related


def rejections(trials, test):
    return sum(test().pvalue <= 0.05 for _ in range(trials)) / trials


def assert_level(test, trials=300, is_exact=True):
    """Within three standard errors. A test on data with ties may fall short."""
    found, margin = rejections(trials, test), 3 * math.sqrt(0.05 * 0.95 / trials)
    assert 0.05 - (margin if is_exact else 0.05) <= found <= 0.05 + margin


DATA = {
    "normal": lambda n: torch.randn(n, 1),
    "ties": lambda n: torch.randn(n, 2).round(),
    "binary": lambda n: (torch.rand(n) < 0.3).float(),
    "wide": lambda n: torch.randn(n, 300),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DATA)
def test_levels(name):
    draw, options = DATA[name], {"permutations": 39}
    assert_level(lambda: fk.two_sample_test(draw(8), draw(52), **options), 1000, is_exact=name != "binary")
    assert_level(lambda: fk.independence_test(draw(40), draw(40), **options), 200, is_exact=name != "binary")


@pytest.mark.slow
@pytest.mark.parametrize("name", DATA)
def test_the_bootstraps_level(name):
    draw = DATA[name]
    assert_level(lambda: fk.independence_test(draw(300), draw(300), method="bootstrap", permutations=39), 500)


@pytest.mark.parametrize("method", ["permutation", "bootstrap"])
def test_several_bandwidths_find_fine_structure(method):
    def test(**options):
        x = torch.randn(100)
        return fk.independence_test(
            x, (10 * x).sin() + 0.3 * torch.randn(100), permutations=99, method=method, **options
        )

    assert rejections(100, test) > 0.7 and rejections(50, lambda: test(scale=1.0)) < 0.2


def test_two_samples_against_every_relabelling(target):
    rows = torch.tensor([0.0, 1, 1, 2, 3, 3, 5, 9], dtype=torch.float64)

    def statistic(chosen):
        is_first = torch.isin(torch.arange(8), torch.tensor(chosen))
        with fk.use_backend("reference"):
            return float(fk.mmd(rows[is_first], rows[~is_first]))

    exact = np.mean([statistic(chosen) >= statistic((0, 1, 4)) - 1e-12 for chosen in combinations(range(8), 3)])
    found = fk.two_sample_test(rows[[0, 1, 4]], rows[[2, 3, 5, 6, 7]], scale=1.0, permutations=2500, seed=0)
    assert found.pvalue == pytest.approx(exact, abs=0.03)
    assert_close(found.statistic, statistic((0, 1, 4)), 1e-9)


@pytest.mark.parametrize("kernel", ["rbf", "imq", "linear", "energy", "polynomial"])
@pytest.mark.parametrize("method", ["permutation", "bootstrap", "gamma"])
def test_the_statistic_is_that_at_the_median(kernel, method):
    x, y = related(50, 3, 2)
    for other in (y, (y[:, 0] > 0).long(), y[:, 0].round().long()):
        found = fk.independence_test(x, other, kernel=kernel, method=method, permutations=99, seed=0)
        assert_close(found.statistic, fk.hsic(x, other, kernel=kernel), 1e-4)
        assert found.method == method and found.pvalue < 0.2
    assert_close(fk.two_sample_test(x[:20, :2], y, kernel=kernel).statistic, fk.mmd(x[:20, :2], y, kernel=kernel), 1e-4)


def test_results():
    x = torch.linspace(-1, 1, 1001)
    found = fk.independence_test(x, (25 * x).sin(), scales=[0.001, 4], permutations=99)
    assert (found.method, found.scale, found.pvalue) == ("bootstrap", 0.001, 0.01)
    assert_close(found.statistic, fk.hsic(x, (25 * x).sin()), 1e-6)
    assert fk.independence_test(x, x > 0, permutations=9).method == "permutation"
    assert fk.independence_test(x[:50], x[:50], sigma=2.0).scale == 1
    statistic, pvalue = two = fk.two_sample_test(x, x + 1, permutations=9)
    for result in (found, two):
        assert repr(pickle.loads(pickle.dumps(result))) == repr(result)
    assert (two.statistic, two.pvalue) == (statistic, pvalue) and "scale" in repr(two)


@pytest.mark.parametrize("amounts", [False, True], ids=["flags", "zero-inflated"])
def test_the_bootstrap_keeps_its_level_on_rare_events(amounts):
    def rare():
        return (torch.rand(300) < 0.03) * (torch.randn(300).exp() if amounts else 1.0)

    pvalues = [fk.independence_test(rare(), rare(), method="bootstrap", permutations=99).pvalue for _ in range(60)]
    assert sum(pvalue <= 0.05 for pvalue in pvalues) <= 5
    x = rare()
    assert fk.independence_test(x, x + rare(), method="bootstrap", permutations=99).pvalue <= 0.05


def test_a_long_test_reports_its_progress_and_stops(monkeypatch, request):
    shares = []
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))

    def report(host, done):
        shares.append(done)
        if done > 0:
            signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(engine.Host, "report", report)
    with pytest.raises(KeyboardInterrupt):
        fk.two_sample_test(*torch.randn(2, 12_000, 2), sigma=1.0, scales=[1.0, 2.0])
    assert 0 < shares[-1] < 0.5


def test_the_bar(monkeypatch, capsys):
    tqdm = pytest.importorskip("tqdm").tqdm
    monkeypatch.setattr(_progress, "_tqdm", lambda **options: tqdm(mininterval=0, **options))
    fk.independence_test(torch.randn(20), torch.randn(20))
    assert "testing:  50%" in capsys.readouterr().err
