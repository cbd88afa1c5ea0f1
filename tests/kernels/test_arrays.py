"""Arrays, series and frames give what tensors give, by one rule for classes and measurements."""

import datetime
import importlib

import numpy as np
import pytest
import torch

import fastkernels as fk
from fastkernels._inputs.scaling import on_one_scale
from tests.helpers import assert_close, related

pd = pytest.importorskip("pandas")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("form", [np.asarray, np.asfortranarray, pd.DataFrame, lambda x: x[::-1].copy()[::-1]])
def test_features(form, dtype):
    x, y = related(30, 4, 2, dtype)
    a, b = form(x.numpy()), form(y.numpy())
    assert fk.cka(a, b) == fk.cka(x, b) == fk.cka(x, y) and fk.hsic(a, y) == fk.hsic(x, y)
    assert torch.equal(fk.search_bandwidth(a, b).power, fk.search_bandwidth(x, y).power)
    assert torch.equal(fk.cka_matrix([a, b]), fk.cka_matrix([x, y]))
    assert fk.independence_test(a, b, seed=0, standardize=False) == fk.independence_test(x, y, seed=0)


def by_meter(x, y):
    meter = fk.CKA()
    meter.update(x, y)
    return meter.compute()


EVERYWHERE = pytest.mark.parametrize(
    "function",
    [fk.cka, by_meter, lambda x, y: fk.cka_matrix([x], [y])[0, 0], lambda x, y: 1 - fk.CKALoss()(x, y)],
    ids=["cka", "meter", "matrix", "loss"],
)


@EVERYWHERE
def test_classes_on_either_side(function):
    x, labels = related(30, 4, 0, torch.float64)
    names, numbers = [f"class {label}" for label in labels.tolist()], labels.unique(return_inverse=True)[1].numpy()
    expected = fk.cka(x, torch.eye(3, dtype=torch.float64)[numbers])
    forms = [labels, np.array(names), np.array(names, object), pd.Series(names), pd.Categorical(numbers * 7)]
    for y in (*forms, pd.Series(numbers / 2, dtype="category"), pd.DataFrame({"kind": names})):
        assert_close(function(x, y), expected, 1e-5)
        assert_close(function(y, x), expected, 1e-5)
    for y in (numbers, numbers + 1, numbers[:, None], pd.Series(numbers, dtype="Int64")):
        assert_close(function(x, y), expected, 1e-5)
    for y in (numbers > 0, np.sign(numbers - 0.5).astype(int)):
        assert_close(function(x, y), fk.cka(x, torch.tensor(numbers > 0)), 1e-5)


@EVERYWHERE
@pytest.mark.parametrize(
    "integers", [20 + np.arange(30) % 9, np.arange(30), np.arange(30) % 3 * 2, np.arange(30).clip(1)]
)
def test_other_integers_are_measurements_as_x_and_refused_as_y(function, integers):
    assert_close(function(integers, integers.astype(float)), 1, 1e-6)
    assert_close(function(pd.Series(integers), pd.DataFrame({"age": integers})), 1, 1e-6)
    assert_close(function(integers, pd.Series(integers / 1, dtype=object)), 1, 1e-6)
    for y in (integers, pd.Series(integers)):
        with pytest.raises(ValueError, match=r"astype\(float\).*astype\(str\)"):
            function(integers, y)


@EVERYWHERE
def test_paired_rows_are_matched_by_index(function):
    x, y = (pd.DataFrame(rows.numpy(), index=[f"row {at}" for at in range(30)]) for rows in related(30, 4, 2))
    assert function(x, y.sample(frac=1, random_state=0)) == function(x, y)
    assert function(x, y[0][::-1]) == function(x, y[0].to_numpy())
    with pytest.raises(ValueError, match="lacks the label 'row 0'"):
        function(x, y.reset_index(drop=True))
    with pytest.raises(ValueError, match="repeat"):
        function(x.set_axis([0, 1] * 15), y.set_axis([1, 0] * 15))


def people(n, seed):
    draws = np.random.default_rng(seed)
    return {
        "income": draws.normal(5e4, 1e4, n),
        "height": draws.normal(1.7, 0.1, n),
        "city": draws.choice(list("abc"), n),
    }


@pytest.mark.parametrize(
    "library", ["pandas", pytest.param("polars", marks=[pytest.mark.slow, pytest.mark.needs("polars")])]
)
def test_two_samples_share_their_columns_classes_and_scales(library):
    frame, old, new = importlib.import_module(library).DataFrame, people(40, 0), people(30, 1)
    new["city"][new["city"] == "a"] = "d"
    pooled = {name: np.concatenate([old[name], new[name]]) for name in old}
    cities = (pooled["city"][:, None] == np.array(list("abcd"))) * 1.0
    blocks = [pooled["income"][:, None], pooled["height"][:, None], cities]
    numbers = on_one_scale(torch.from_numpy(np.hstack(blocks[:2])))
    raw, scaled = np.hstack(blocks), np.hstack([numbers, cities / cities.var(0, ddof=1).sum() ** 0.5])
    x, y = frame(old), frame(dict(reversed(new.items())))
    assert_close(fk.mmd(x, y), fk.mmd(raw[:40], raw[40:]), 1e-9)
    for options, rows in (({"scale": 1.0}, scaled), ({"standardize": False}, raw), ({"sigma": 1e4}, raw)):
        assert_close(
            fk.two_sample_test(x, y, seed=0, **options)[:2],
            fk.two_sample_test(*torch.from_numpy(rows).split(40), seed=0, **options)[:2],
            1e-9,
        )
    assert (
        fk.independence_test(x, x["height"], seed=0).pvalue
        < 0.01
        < fk.independence_test(x, x["height"], seed=0, standardize=False).pvalue
    )
    assert fk.two_sample_test(x["city"], y["city"], seed=0).pvalue < 0.05
    with pytest.raises(ValueError, match=r"only one of them has \['city'\]"):
        fk.two_sample_test(x, y[["income", "height"]])
    with pytest.raises(ValueError, match="classes in the column 'city'"):
        fk.mmd(x, frame(new | {"city": new["height"]}))
    with pytest.raises(ValueError, match="row 1 of the column 'height'"):
        fk.mmd(x, frame(new | {"height": np.where(np.arange(30) == 1, np.nan, 1.0)}))


def test_rounding_is_not_drift():
    old, new = (pd.DataFrame({"amount": people(80, seed)["income"], "rate": 0.2, "id": 2**24 + 1}) for seed in (2, 3))
    expected = fk.two_sample_test(old, new, seed=0).pvalue
    assert expected > 0.05
    assert fk.two_sample_test(old.astype("float32"), new, seed=0).pvalue == pytest.approx(expected, abs=0.01)
    for form in (np.asarray, pd.Series):
        assert fk.two_sample_test(form(old["rate"]), form(new["rate"].astype("float32"))).pvalue == 1
    assert fk.mmd(np.float16([1, 2]), np.array([1e9, 2e9]), kernel="linear") > 1e18  # which float16 can't hold


def test_classes_of_two_types_and_infinity_are_named():
    codes = pd.DataFrame({"region": np.arange(30) % 3}).astype("category")
    with pytest.raises(ValueError, match="classes in the column 'region' are numbers and the other's are not"):
        fk.two_sample_test(codes, codes.astype(str).astype("category"))
    assert fk.two_sample_test(codes.astype(str), codes.astype(str)).pvalue == 1  # which are plainly classes
    with pytest.raises(ValueError, match="y: row 7 of the column 'a' has infinity"):
        fk.two_sample_test(*(pd.DataFrame({"a": np.where(np.arange(9) == row, np.inf, 1)}) for row in (-1, 7)))


def test_a_frame_beside_an_array_or_a_tensor():
    x, y = torch.randn(2, 20, 3)
    frame = pd.DataFrame(x.numpy(), columns=list("abc"))
    assert fk.mmd(frame, y.numpy()) == fk.mmd(frame, y) == fk.mmd(x, y)
    assert fk.mmd(frame, y.requires_grad_()).requires_grad


@pytest.mark.parametrize("factor", [1e-12, 1e10])
@pytest.mark.parametrize("kernel", ["rbf", "imq", "linear"])
def test_the_scale_of_a_whole_input_changes_nothing(factor, kernel):
    x, y = torch.randn(2, 1100, 3)
    y, labels = y + 0.1 * x, (y[:, 0] + 0.1 * x[:, 0] > 0).long()

    def results(x, y):
        meter = fk.CKA(kernel=kernel)
        meter.update(x, y)
        found = [fk.cka(x, other, kernel=kernel) for other in (y, labels)]
        found += [
            fk.cka(x[:200], y[:200], kernel=kernel),
            fk.cka_matrix([x], [y], kernel=kernel)[0, 0],
            meter.compute(),
        ]
        for options in ({"permutations": 99}, {"method": "gamma"}):
            for test in (fk.independence_test, fk.two_sample_test):
                found.append(test(x[:60], y[:60], kernel=kernel, seed=0, **options).pvalue)
        return found

    for actual, expected in zip(results(factor * x, factor * y), results(x, y), strict=True):
        assert_close(actual, expected, 1e-3)


def test_whole_numbers_among_features():
    frame = pd.DataFrame({"age": np.arange(12) % 5, "height": np.arange(12.0), "smokes": np.arange(12) > 4})
    x = torch.tensor(frame.to_numpy(float))
    assert fk.cka(frame, frame[["age"]]) == fk.cka(x, x[:, :1]) and fk.cka(frame["age"], x) == fk.cka(x[:, 0], x)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (pd.DataFrame({"a": [1.0, 2, 3, 4], "when": pd.date_range("2020", periods=4)}), np.ones(4), "column 'when'"),
        (pd.DataFrame({"a": [1.0, 2, None, 4]}), np.ones(4), "row 2 of the column 'a' has a missing value"),
        (np.array([1, np.nan, 2, 3]), np.ones(4), "x: row 1 has a missing"),
        (np.ma.masked_equal([1.0, 2, 3, 4], 4), np.ones(4), "x: row 3 has a missing"),
        (np.ones(4), pd.Series(["a", None, "b", "a"]), "y: row 1 has a missing"),
        (np.ones(4), np.array(["a", "b", None, "a"]), "y: row 2 has a missing"),
        (pd.DataFrame({"a": [1.0, 2, "n/a", 4]}), np.ones(4), "numbers in the column 'a', but also 'n/a'"),
        (pd.DataFrame({"id": [f"u{at}" for at in range(20_000)]}), np.ones(20_000), "column 'id': 20,000 classes"),
        (pd.DataFrame({"id": [f"u{at}" for at in range(30)]}), np.ones(30), "column 'id'.*none repeats"),
        (pd.DataFrame({"day": pd.date_range("2020", periods=4).date}), np.ones(4), "column 'day'.*type date"),
        (np.ones(4), pd.Series(pd.period_range("2020", periods=4, freq="D")), "y: expected numbers or classes"),
        (np.ones(4), np.array([datetime.time(9), datetime.time(10)] * 2), "type time"),
        (pd.DataFrame({"tags": [["a"], ["b"], ["a"], []]}), np.ones(4), "column 'tags'.*type list"),
        (pd.DataFrame({"vector": list(np.eye(4))}), np.ones(4), "column 'vector'.*type ndarray"),
        (pd.DataFrame({"age": ["31", "45", "31", "60"]}), np.ones(4), "held as text in the column 'age'"),
        (np.ones(4), np.array(["1.5", "2", "1.5", "3e-2"]), "y: there are numbers held as text"),
        (pd.DataFrame({"a": np.ones(4)}), pd.Series([1, np.inf, 2, 3], index=[3, 2, 1, 0]), "y: row 1 has infinity"),
        (torch.ones(4, 2).long(), np.ones(4), r"x.float\(\)"),
    ],
)
def test_mistakes_are_named(x, y, message):
    with pytest.raises(ValueError, match=message):
        fk.hsic(x, y)
