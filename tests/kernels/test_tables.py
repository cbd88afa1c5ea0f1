"""Drift in tables: in any units, despite stray cells, and column by column."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import fastkernels as fk
from fastkernels._inputs.scaling import on_one_scale
from fastkernels.stats.column_tests import _likelihood_ratios


@pytest.fixture
def tables():
    """Two samples of 20 columns in very different units."""
    draws = np.random.default_rng(0)
    return [pd.DataFrame(draws.normal(size=(200, 20)) * np.logspace(-3, 3, 20)).add_prefix("c") for _ in range(2)]


@pytest.mark.parametrize("form", [pd.DataFrame.copy, pd.DataFrame.to_numpy], ids=["frame", "array"])
@pytest.mark.parametrize("options", [{}, {"scale": 1.0}, {"method": "gamma"}], ids=str)
def test_neither_units_nor_a_stray_cell_hide_a_shift(tables, form, options):
    old, new = tables
    assert fk.two_sample_test(form(old), form(new), seed=0, **options).pvalue > 0.05
    new["c0"] += 3 * old["c0"].std()
    new.loc[0, "c0"] = -999
    assert fk.two_sample_test(form(old), form(new), seed=0, **options).pvalue <= 0.001
    both, labels = pd.concat(tables, ignore_index=True), torch.arange(400) // 200
    assert fk.independence_test(form(both), labels, seed=0, **options).pvalue <= 0.001


@pytest.mark.parametrize(
    "change",
    [
        lambda column: column + 0.6 * column.std(),
        lambda column: 2 * column,
        lambda column: column.where(column.index % 10 > 0, 0.0),
        lambda column: column.where(column.index % 12 > 0, -999.0),
    ],
    ids=["shifted", "wider", "a tenth filled in", "a twelfth missing"],
)
def test_the_column_that_drifted_is_named(tables, change):
    old, new = tables
    found = fk.two_sample_test(old, new.assign(c3=change(new["c3"])), seed=0)
    assert next(iter(found.columns)) == "c3" and found.pvalue <= 0.05 and set(found.columns) == set(old)
    assert [name for name, pvalue in found.columns.items() if pvalue <= 0.05] == ["c3"]


def test_a_new_category_in_a_few_rows(tables):
    old, new = (table.assign(shop=list("abcd") * 50) for table in tables)
    new.loc[:13, "shop"] = "e"
    found = fk.two_sample_test(old, new, seed=0)
    assert found.columns["shop"] <= 0.01 and found.pvalue <= 0.05
    assert fk.two_sample_test(old, new, scale=1.0, seed=0).pvalue > found.pvalue


def test_columns_are_corrected_for_their_number():
    found = [fk.two_sample_test(*torch.randn(2, 30, 30).numpy(), permutations=39).columns for _ in range(60)]
    assert sorted(found[0]) == list(range(30))
    assert sum(min(columns.values()) <= 0.05 for columns in found) <= 8


def test_the_g_statistic_is_scipys():
    exact = stats.chi2_contingency([[7, 0], [13, 80]], correction=False, lambda_="pearson").expected_freq
    expected = stats.entropy([7, 0, 13, 80], exact.ravel()) * 100
    assert _likelihood_ratios(torch.tensor([[7.0]]), torch.tensor([7.0]), 20, 100).item() == pytest.approx(
        expected, 1e-5
    )


def test_embeddings_as_arrays_are_tested_as_tensors():
    x, y = torch.randn(2, 50, 128) * torch.linspace(0.5, 3, 128)
    assert repr(found := fk.two_sample_test(x.numpy(), y.numpy(), seed=0)) == repr(fk.two_sample_test(x, y, seed=0))
    assert found.columns is None
    assert fk.independence_test(x.numpy(), y.numpy(), seed=0) == fk.independence_test(x, y, seed=0)


def test_scaling_leaves_ordinary_columns_and_flags_as_standardising_does():
    rows = torch.stack([torch.rand(500), torch.arange(500) < 5, torch.arange(500) % 3, torch.zeros(500)], 1)
    torch.testing.assert_close(on_one_scale(rows), ((rows - rows.mean(0)) / rows.std(0)).nan_to_num())


@pytest.mark.parametrize("kernel", ["rbf", "imq", "energy"])
def test_the_witness_puts_far_rows_outermost(tables, kernel):
    old, new = tables
    new["c5"] += old["c5"].std()
    new.loc[7, "c0"], new.loc[3, "c1"], old.loc[9, "c2"] = -999, 5, 1e9
    for x, y in ((old, new), (old.to_numpy(), new.to_numpy())):
        old_scores, new_scores = fk.witness(x, y, kernel=kernel)
        assert new_scores.topk(2).indices.tolist() == [7, 3] and old_scores.argmin() == 9
