"""select_features, against planted columns and the Lasso's conditions of optimality."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fastkernels as fk
from tests.helpers import assert_close


def test_planted_columns_and_their_copies(device):
    x = torch.randn(300, 30, device=device)
    x[:, 20], x[:, 21], x[:, 22] = 3 * x[:, 4] + 1, x[:, 9], 5
    y = x[:, 4] + x[:, 9].square() + (2 * x[:, 13]).sin()
    for target in (y, (y > y.median()).long()):
        found = fk.select_features(x, target, k=5)
        assert {{20: 4, 21: 9}.get(column, column) for column in found.columns[:3]} == {4, 9, 13}
        assert not {4, 20} <= set(found.columns) and not {9, 21} <= set(found.columns)
        assert_close(found.scores, [fk.cka(column, target) for column in x.T], 1e-5)


@given(seed=st.integers(0, 999), k=st.integers(1, 8))
def test_the_weights_solve_a_non_negative_lasso(seed, k):
    torch.manual_seed(seed)
    x = torch.randn(60, 3).double() @ torch.randn(3, 8).double() + 0.3 * torch.randn(60, 8)
    found = fk.select_features(x, x[:, 0] + x[:, 1].abs(), k)
    left = found.scores - fk.cka_matrix(list(x.T))[:, found.columns] @ found.weights.double()
    assert (found.weights >= 0).all() and len(found.columns) <= k
    assert (left[found.columns] >= left.max() - 1e-4).all()


def test_a_frame_with_classes():
    pd, draws = pytest.importorskip("pandas"), np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "noise": 1e6 * draws.normal(size=200),
            "city": draws.choice(list("abc"), 200),
            "age": draws.integers(20, 80, 200),
        }
    )
    y = (frame.city == "b") + frame.age / 100
    assert fk.select_features(frame, y.sample(frac=1, random_state=0), 2).columns == ["city", "age"]
    assert fk.select_features(frame, frame.city).columns == ["city"]


def test_mistakes_are_named():
    x = torch.randn(20, 3)
    for arguments, message in [
        ((x, x[:, 0], 4), "at most the 3"),
        ((x / 0, x[:, 0]), "NaN"),
        ((x[:3], x[:3, 0]), "at least 4"),
    ]:
        with pytest.raises(ValueError, match=message):
            fk.select_features(*arguments)
