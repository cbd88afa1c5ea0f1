"""Near-duplicates are learned from, but never vouch for each other. Other images are not taken for them."""

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.datasets import load_wine
from torch import nn

import url_models as um


def on_pixels(method="auto"):
    return um.FewShotClassifier(nn.Sequential(nn.AvgPool2d(4), nn.Flatten()), method, image_size=32)


def scenes(labels, draws):
    colours = 60 + 120 * np.eye(4)[:, :3]
    cells = (colours[labels, None, None] + draws.normal(0, 50, (len(labels), 4, 4, 3))).clip(0, 255).astype(np.uint8)
    return [Image.fromarray(pixels).resize((120, 120)) for pixels in cells]


def bursts(images):
    return [image.crop((x, y, x + 112, y + 112)) for image in images for x, y in ((0, 0), (8, 2), (3, 8))]


def test_one_burst_of_each_class_gives_no_estimate_and_refuses_no_new_photograph():
    draws = np.random.default_rng(0)
    model = on_pixels().fit(bursts(scenes(np.arange(4), draws)), np.arange(12) // 3)
    assert model.estimate_ is None and [len(group) for group in model.review().duplicates] == [3] * 4
    with pytest.warns(UserWarning, match="near-duplicates"):
        assert np.mean(model.predict(scenes(np.arange(40) % 4, draws), unknown=-1) == -1) < 0.1


@pytest.mark.parametrize("method", ["auto", "knn"])
def test_bursts_lie_in_one_fold(method):
    images, labels = bursts(scenes(np.zeros(60, int), np.random.default_rng(0))), np.arange(180) // 3 % 4  # at random
    whole, firsts = (on_pixels(method).fit(images[::step], labels[::step]).estimate_ for step in (1, 3))
    assert whole.tested == firsts.tested == 60 and abs(whole.accuracy - firsts.accuracy) < 10 and whole.high < 75


def test_every_shot_is_learned_from():
    images, labels = bursts(scenes(np.arange(8) % 4, np.random.default_rng(0))), np.arange(24) // 3 % 4
    whole, firsts = on_pixels().fit(images, labels), on_pixels().fit(images[::3], labels[::3])
    own = [model.predict_proba(images)[np.arange(24), labels].reshape(8, 3)[:, 1:].mean() for model in (whole, firsts)]
    assert 1 - own[0] < 0.9 * (1 - own[1])


def test_two_lightings_make_no_copies():
    draws, labels = np.random.default_rng(0), np.arange(40) % 4
    images = np.where(np.arange(40) // 4 % 2, 30, 210).astype(np.uint8)[:, None, None, None] * np.ones(
        (32, 32, 3), np.uint8
    )
    images[:, 12:20, 12:20] = (draws.uniform(0, 255, (4, 8, 8, 3))[labels] + draws.normal(0, 60, (40, 8, 8, 3))).clip(
        0, 255
    )
    assert on_pixels().fit(images, labels).estimate_.tested >= 38


def test_a_tables_rows_are_not_copies_because_one_column_is_large():
    x, y = load_wine(return_X_y=True)
    assert um.FeatureClassifier().fit(x[::2], y[::2]).estimate_.tested == 89


@pytest.mark.parametrize("count", [30, 1500])
def test_copies_among_features_of_any_number(count):
    rows, labels = torch.randn(count, 8), torch.arange(count) % 5
    copied = torch.cat([rows, rows[:10], rows[10:20] + 1e-3 * torch.randn(10, 8)])
    assert um.FeatureClassifier("ncc").fit(copied, torch.cat([labels, labels[:20]])).estimate_.tested == count


def test_unlabelled_rows_never_add_confidence():
    centres, labels = torch.randn(9, 128), torch.arange(18) // 3
    support, others = (centres[classes] + torch.randn(len(classes), 128) for classes in (labels, torch.arange(72) // 8))
    alone, helped = (um.fit_head(support, labels, unlabelled=rows) for rows in (None, others))
    assert (helped.predict_proba(others).amax(1) <= alone.predict_proba(others).amax(1) + 1e-3).all()
    assert torch.equal(helped.predict(others), helped.scorer.informed(others).argmax(1))
    assert helped.scorer.informed(others[48:]).softmax(1).amax(1).mean() > 0.7  # which is what the cap is for
