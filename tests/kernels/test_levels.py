"""A quick, seeded part of the table of nulls, and what the conditional test finds and refuses."""

import pytest
import torch
from scipy import stats

import fastkernels as fk
from tests.nulls import CONDITIONAL, DEPENDENT, KINDS_OF_DATA

CASES = {f"{kind}: {name}": draw for kind, cases in CONDITIONAL.items() for name, draw in cases.items()}


def assert_keeps_level(pvalues):
    """A test with a true level of 5% fails this once in a thousand seeds."""
    assert sum(pvalue <= 0.05 for pvalue in pvalues) <= stats.binom.isf(1e-3, len(pvalues), 0.05)


def conditional(draw, n=200):
    x, y, z = draw(n)
    return fk.independence_test(x, y, given=z, permutations=99).pvalue


@pytest.mark.parametrize("name", [name for name in KINDS_OF_DATA if name not in ("normal", "300 columns")])
def test_unconditional_levels(name):
    draw, options = KINDS_OF_DATA[name], {"permutations": 39}
    assert_keeps_level(
        [fk.independence_test(draw(300), draw(300), method="bootstrap", **options)[1] for _ in range(20)]
    )
    assert_keeps_level([fk.two_sample_test(draw(10).numpy(), draw(90).numpy(), **options)[1] for _ in range(20)])


@pytest.mark.parametrize("name", ["Skewed z: its log", "Skewed z: 30% of it is -999", "Classes in z: 40"])
def test_conditional_levels(name):
    assert_keeps_level([conditional(CASES[name]) for _ in range(12)])


@pytest.mark.slow
@pytest.mark.parametrize("kind", CONDITIONAL)
def test_every_kind_of_conditional_null(kind):
    assert_keeps_level([conditional(draw) for draw in CONDITIONAL[kind].values() for _ in range(4)])


@pytest.mark.parametrize("name", ["by classes", "by curves", "by steps"])
def test_nothing_depends_once_z_fixes_it(name):
    assert conditional(CONDITIONAL["z fixes x, or both"][name]) == 1


@pytest.mark.parametrize("name", [name for name in DEPENDENT if name.endswith(("given 1", "column"))])
def test_conditional_power(name):
    assert conditional(DEPENDENT[name], 800) <= 0.02


def test_conditional_finds_what_little_z_leaves(device):
    z, noise = torch.randn(2, 200, device=device)
    x, y = z + noise / 100, 1e6 * z + 1e4 * (noise + torch.randn_like(noise))
    found = fk.independence_test(x, y, given=z, seed=0)
    assert (found.pvalue, found.method) == (0.001, "bootstrap") and found.statistic > 0
    x[0] = -999
    assert fk.independence_test(x, y, given=z, seed=0).pvalue < 0.01


def test_conditional_on_classes_and_constants():
    x, y, z = DEPENDENT["0.25e, given 1 column"](100)
    assert fk.independence_test(x, (x + z[:, 0]).round().long().clamp(-1, 1), given=z).pvalue < 0.01
    assert fk.independence_test(0 * x, y, given=z).pvalue == 1
    assert fk.independence_test(x, x.square(), given=0 * z).pvalue < 0.01


def test_conditional_mistakes():
    x, y, z = CASES["Linear: 5-column z"](100)
    for given, options, message in [
        (z[:9], {}, "same rows"),
        (z / 0, {}, "given: row 0"),
        (z[:, :0], {}, "None"),
        (z, {"scale": 2.0}, "its own"),
        (torch.randn(100, 6), {}, "100 rows are too few .* need 120"),
        (torch.arange(100) % 50, {}, "need 200"),
        (torch.randn(100, 384), {}, "too many"),
    ]:
        with pytest.raises(ValueError, match=message):
            fk.independence_test(x, y, given=given, **options)
