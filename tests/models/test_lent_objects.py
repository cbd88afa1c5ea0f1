"""A network, transform or tensor that we are lent comes back untouched, or is named as the cause."""

import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torchvision import transforms

import url_models as um
from tests.models.helpers import SMALL, trained_tensors
from url_models.backbones.backbone import fingerprint
from url_models.methods.parsing import as_method
from url_models.methods.registry import METHODS

IMAGES, LABELS = list(np.random.default_rng(0).integers(0, 256, (8, 12, 12, 3), dtype=np.uint8)), list("abababab")


class Network(nn.Sequential):
    """`wrap(the layers' forward, x)` is its forward."""

    def __init__(self, wrap=lambda forward, x: forward(x)):
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.Conv2d(4, 4, 3, padding=1)
        super().__init__(*layers, nn.AdaptiveAvgPool2d(2))
        self.wrap = wrap

    def forward(self, x):
        return self.wrap(super().forward, x)


def fitted(network, method="auto", *steps):
    return um.FewShotClassifier(network, method, transforms.Compose([*steps, transforms.ToTensor()])).fit(
        IMAGES, LABELS
    )


def test_one_thread_leaves_while_another_is_predicting():
    model, entered, left = fitted(network := Network()), threading.Event(), threading.Event()
    network[2].eval()
    expected, before, found = model.predict_proba(IMAGES), fingerprint(network), []
    late = threading.Thread(target=lambda: found.append(model.predict_proba(IMAGES)))

    def interleaved(forward, x):
        if threading.current_thread() is late:
            entered.set(), left.wait(10)
        else:
            late.start(), entered.wait(10)
        return forward(x)

    network.wrap = interleaved
    found.append(model.predict_proba(IMAGES))
    left.set(), late.join()
    assert np.array_equal(found, [expected, expected]) and fingerprint(network) == before
    assert [layer.training for layer in network] == [True, True, False, True, True]


@pytest.mark.parametrize("method", ["tsa:steps=3", "finetune:steps=3"])
def test_a_network_that_changes_its_input_is_tuned_alike(method):
    found = [
        fitted(Network(lambda forward, x, step=step: forward(step(x, 0.5))), method)
        for step in (torch.sub, torch.Tensor.sub_)
    ]
    assert np.array_equal(*(model.predict_proba(IMAGES) for model in found))


def test_a_student_that_changes_its_input_leaves_the_teachers_theirs(folders, teachers, tmp_path):
    for step in (torch.sub, torch.Tensor.sub_):
        student = Network(lambda forward, x, step=step: forward(step(x, 0.5)))
        um.distill(folders, teachers, tmp_path / step.__name__, **SMALL | {"backbone": student, "steps": 2})
    assert all(map(torch.equal, trained_tensors(tmp_path / "sub"), trained_tensors(tmp_path / "sub_")))


@pytest.mark.parametrize("method", [name for name in METHODS if not as_method(name).needs_images and name != "urt"])
def test_a_head_neither_changes_nor_keeps_the_callers_tensors(task, method):
    x, labels, query, _ = task
    split, copies = (
        (lambda rows: list(rows.chunk(2, 1))) if method == "sur" else (lambda rows: rows),
        [tensor.clone() for tensor in task],
    )
    head = um.fit_head(split(x), labels, method)
    expected = head.predict(split(query))
    assert all(map(torch.equal, task, copies))
    x.zero_(), labels.zero_()
    assert torch.equal(head.predict(split(query)), expected)


def test_the_callers_random_numbers_are_left_alone(work):
    network, before = Network(), torch.get_rng_state()
    fitted(network, "tsa:steps=1")
    um.FewShotClassifier.load("model.pt").predict(IMAGES)
    um.evaluate("run", "data", episodes=1)
    um.train("data", "other", **SMALL | {"steps": 1})
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fitted(Network(), "auto", transforms.RandomHorizontalFlip()), "transform is random"),
        (lambda: fitted(Network(), "auto", transforms.RandomGrayscale(0.2)), "transform is random"),
        (lambda: fitted(Network(lambda forward, x: functional.dropout(forward(x)))), "other features on each call"),
        (lambda: fitted(Network(lambda forward, x: forward(x).detach()), "tsa"), "tsa can't change"),
        (lambda: fitted(Network(torch.no_grad()(lambda forward, x: forward(x))), "finetune"), "finetune can't change"),
        (lambda: um.FewShotClassifier(Network(), transform=transforms.Resize(9)).fit(IMAGES, LABELS), "ToTensor"),
        (lambda: fitted(Network()).predict([IMAGES[0], IMAGES[0][:9]]), "several shapes"),
    ],
)
def test_one_that_cannot_do_the_job_is_named(call, message):
    with pytest.raises(um.UserError, match=message):
        call()


def test_training_refuses_a_network_without_gradients(folders, tmp_path):
    with pytest.raises(um.UserError, match="no_grad"):
        um.train(folders[0], tmp_path, **SMALL | {"backbone": Network(lambda forward, x: forward(x).detach())})
