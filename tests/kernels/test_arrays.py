"""NumPy arrays and pandas objects give what tensors give."""

import numpy as np
import pytest
import torch

import fastkernels as fk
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
    assert fk.independence_test(a, b, permutations=9, seed=0) == fk.independence_test(x, y, permutations=9, seed=0)


def test_labels():
    x, labels = related(30, 4, 0, torch.float64)
    names = [f"class {each}" for each in labels.tolist()]
    forms = [labels.numpy(), np.array(names), np.array(names, object), pd.Series(names), pd.Categorical(names)]
    for y in (*forms, pd.Series(labels.numpy(), dtype="Int64"), pd.Series(labels.numpy() / 2, dtype="category")):
        assert_close(fk.hsic(x, y), fk.hsic(x, labels), 1e-12)


def test_whole_numbers_among_features():
    frame = pd.DataFrame({"age": np.arange(12) % 5, "height": np.arange(12.0), "smokes": np.arange(12) > 4})
    x = torch.tensor(frame.to_numpy(float))
    assert fk.cka(frame, frame[["age"]]) == fk.cka(x, x[:, :1]) and fk.cka(frame["age"], x) == fk.cka(x[:, 0], x)


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (pd.DataFrame({"a": [1.0, 2, 3, 4], "city": list("abcd")}), np.ones(4), "column 'city'"),
        (pd.DataFrame({"a": [1.0, 2, None, 4]}), np.ones(4), "row 2 of the column 'a' has a missing value"),
        (np.array([1, np.nan, 2, 3]), np.ones(4), "x: row 1 has a missing"),
        (np.ma.masked_equal([1.0, 2, 3, 4], 4), np.ones(4), "x: row 3 has a missing"),
        (np.ones(4), pd.Series(["a", None, "b", "a"]), "y: row 1 has a missing"),
        (np.ones(4), np.array(["a", "b", None, "a"]), "y: row 2 has a missing"),
        (np.array(list("abcd")), np.ones(4), "only y may be class labels"),
    ],
)
def test_mistakes_are_named(x, y, message):
    with pytest.raises(ValueError, match=message):
        fk.hsic(x, y)
