"""URL's loss and the training augmentation, against independent statements of them."""

import colorsys

import numpy as np
import pytest
import torch
from torch.nn import functional

import url_models as um
from bench.baselines import literal_cka
from tests.helpers import assert_close
from url_models.training import augmentation

FEATURE_LOSSES = {
    "cka": lambda a, b: 1 - literal_cka(a, b),
    "l2": lambda a, b: functional.mse_loss(a, b) * a.shape[1],
    "cosine": lambda a, b: 1 - functional.cosine_similarity(a, b).mean(),
}


@pytest.mark.parametrize("name", FEATURE_LOSSES)
def test_url_loss_is_the_papers(name):
    loss = um.URLLoss(6, [4, 7, 5], feature_loss=name, feature_weight=[4, 1, 1], kl_weight=2, anneal_steps=[10, 4, 2])
    features, logits, taught = ([torch.randn(n, d) for n in (9, 5, 6)] for d in (6, 3, 3))
    labels, targets = [torch.randint(3, (n,)) for n in (9, 5, 6)], [torch.randn(9, 4), torch.randn(5, 7), None]
    expected = sum(map(functional.cross_entropy, logits, labels))
    for at, (w, weight) in enumerate([(0.7, 4), (0.25, 1)]):
        p, q = (taught[at] / 4).softmax(1), (logits[at] / 4).softmax(1)
        pair = functional.normalize(features[at] @ loss.adaptors[at].weight.T), functional.normalize(targets[at])
        expected = expected + w * (2 * 16 * (p * (p / q).log()).sum(1).mean() + weight * FEATURE_LOSSES[name](*pair))
    ours = loss(features, logits, labels, targets, [*taught[:2], None], step=3)
    assert_close(ours, expected, 1e-5)
    *gradients, unused = torch.autograd.grad(ours, list(loss.parameters()))
    for actual, wanted in zip(gradients, torch.autograd.grad(expected, list(loss.parameters())[:2]), strict=True):
        assert_close(actual, wanted, 1e-4)
    assert not unused.any()


@pytest.mark.parametrize(("turn", "saturation"), [(0.0, 1.0), (0.03, 1.2), (-0.03, 0.8)])
def test_hue_and_saturation_are_hsvs(turn, saturation):
    pixels = torch.cat([255 * torch.rand(300, 3), torch.cartesian_prod(*[torch.tensor([0.0, 90, 255])] * 3)]).double()
    hsv = [colorsys.rgb_to_hsv(*pixel) for pixel in pixels.tolist()]
    expected = [colorsys.hsv_to_rgb((h + turn) % 1, min(1, s * saturation), v) for h, s, v in hsv]
    ours = augmentation.recoloured(pixels[..., None, None], *torch.tensor([turn, saturation], dtype=torch.float64))
    assert_close(ours[..., 0, 0], expected, 1e-9)


def test_shifts_reflect():
    images = torch.rand(3, 3, 84, 84)
    shifted = augmentation.shifted(images, torch.tensor([[-1.0, 0.999], [0, 0], [0.12, -1]]))
    padded = np.pad(images, ((0, 0), (0, 0), (8, 8), (8, 8)), "reflect")
    for number, (top, left) in enumerate([(0, 16), (8, 8), (9, 0)]):
        assert np.array_equal(shifted[number], padded[number, :, top : top + 84, left : left + 84])
