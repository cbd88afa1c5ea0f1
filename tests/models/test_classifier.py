import copy
import csv
import weakref

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn import model_selection, neighbors
from torch import nn
from torch.nn import functional
from torchvision import transforms

import url_models as um
from tests.helpers import assert_close
from tests.models.helpers import write_classes
from url_models.backbones.backbone import fingerprint
from url_models.classifier.fit.estimate import cross_validate
from url_models.classifier.labels.targets import OneLabel
from url_models.data.images import read_image
from url_models.methods.fitting import tune_copy
from url_models.methods.parsing import as_method
from url_models.methods.task import Task
from url_models.methods.tuned import descent

NAMES = ["=SUM(1,2)", 'cat, "big"', "é"]


@pytest.fixture
def support(tmp_path):
    return write_classes(tmp_path / "support", {NAMES[0]: 9, f"{NAMES[1]}/nested": 3, NAMES[2]: 1})


@pytest.mark.parametrize("method", ["auto", "mokd", "mahalanobis", "svm", "knn", "tsa:steps=3", "finetune:steps=3"])
def test_the_same_alone_in_a_batch_and_after_loading(teachers, support, tmp_path, method, device):
    backbone = um.load_backbone(teachers[0]).to(device).train()
    before, files = fingerprint(backbone), sorted(support.rglob("*.png"))
    model = um.FewShotClassifier(backbone, method).fit(support)
    assert model.classes_.tolist() == NAMES
    assert model.predict(files).tolist() == [NAMES[0]] * 9 + [NAMES[1]] * 3 + [NAMES[2]]
    assert (
        backbone.training
        and fingerprint(backbone) == before
        and all(weight.grad is None for weight in backbone.parameters())
    )
    together = model.predict_proba(support)
    model.save(tmp_path / "model.pt")
    loaded = um.FewShotClassifier.load(tmp_path / "model.pt")
    forms = [
        files[0],
        Image.open(files[1]),
        np.array(Image.open(files[2])),
        transforms.ToTensor()(Image.open(files[3])),
    ]
    np.testing.assert_allclose(np.concatenate([loaded.predict_proba(form) for form in forms]), together[:4], atol=1e-4)
    np.testing.assert_allclose(together.sum(1), 1)
    assert loaded.estimate_ == model.estimate_


def test_the_callers_own_network_is_checked_on_loading(support, tmp_path):
    network, transform, path = nn.Conv2d(3, 5, 4, 4), transforms.ToTensor(), tmp_path / "model.pt"
    files = sorted(support.rglob("00.png"))
    um.FewShotClassifier(network, transform=transform).fit(files, torch.tensor([5, -1, 3])).save(path)
    assert um.FewShotClassifier.load(path, backbone=network, transform=transform).predict(files).tolist() == [5, -1, 3]
    for arguments, message in [
        ((), "your own network"),
        ((nn.Conv2d(3, 5, 4, 4), transform), "fingerprint"),
        ((network,), "another transform"),
    ]:
        with pytest.raises(um.UserError, match=message):
            um.FewShotClassifier.load(path, *arguments)


@pytest.mark.parametrize("budget", [1 << 30, 5000])
def test_tsa_equals_a_plain_statement_of_it(monkeypatch, budget):
    monkeypatch.setattr(descent, "activation_budget", lambda device: budget)
    network = nn.Sequential(nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 6, 3, 2, 1), nn.BatchNorm2d(6), nn.Flatten())
    images, labels = torch.randn(9, 3, 8, 8), torch.arange(9) % 3
    tuned, scorer = tune_copy(as_method("tsa:steps=4"), um.Backbone(network, lambda _: images), [], labels, 3)
    frozen = copy.deepcopy(network).eval()
    adapter, weight = (1e-4 * torch.eye(6, 4)[..., None, None]).requires_grad_(), torch.eye(96, requires_grad=True)
    optimiser = torch.optim.Adadelta([{"params": [adapter], "lr": 0.5}, {"params": [weight]}])
    for _ in range(5):
        z = frozen[2:](frozen[1](stem := frozen[0](images)) + functional.conv2d(stem, adapter, stride=2)) @ weight.T
        logits = 10 * functional.normalize(z) @ functional.normalize(z.view(3, 3, -1).mean(0)).T
        optimiser.zero_grad()
        functional.cross_entropy(logits, labels).backward()
        optimiser.step()
    assert_close(scorer(tuned(images)), logits, 1e-4)


def test_tuning_in_evaluate_starts_each_episode_afresh(folders, teachers):
    methods = "ncc,finetune:steps=0,tsa:steps=3,finetune:steps=3:lr=0.001,tsa:steps=03"
    found = [
        entry["episodes"]
        for entry in um.evaluate(teachers[0], folders[1], methods, episodes=2)["domains"]["beta"].values()
    ]
    assert found[0] == found[1] and found[2] == found[4]
    with pytest.raises(um.UserError, match="3×3 convolutions"):
        um.evaluate(nn.Flatten(), folders[1], "tsa")


def test_the_estimate_is_cross_validation():
    labels = torch.arange(40) // 10
    x = torch.randn(4, 6)[labels] + torch.randn(40, 6)
    folds = model_selection.PredefinedSplit(np.arange(40) % 5)
    expected = model_selection.cross_val_predict(
        neighbors.KNeighborsClassifier(1, metric="cosine"), x, labels, cv=folds
    )
    found = cross_validate(as_method("knn"), Task(x, labels, 4), OneLabel(), range(4))
    recall = [100 * np.mean(expected[labels == label] == label) for label in range(4)]
    assert list(found.recall.values()) == pytest.approx(recall)
    assert 0 < found.accuracy - np.mean(recall) < 1  # for the fifth of the examples that each fold lacked
    assert found.low < found.accuracy < found.high
    assert cross_validate(as_method("knn"), Task(x[::10], labels[::10], 4), OneLabel(), range(4)) is None


def test_fit_and_predict_commands(teachers, support, tmp_path, command):
    model, out = tmp_path / "model.pt", tmp_path / "predictions.csv"
    assert "Estimated accuracy" in command("fit", support, "--backbone", teachers[0], "--out", model)
    command("predict", model, support, "--out", out)
    written = out.read_text(encoding="utf-8-sig")
    rows = list(csv.DictReader(written.splitlines()))
    assert list(rows[0]) == ["path", "label", "confidence"]
    assert [row["label"] for row in rows] == [f"'{NAMES[0]}"] * 9 + [NAMES[1]] * 3 + [NAMES[2]]
    (support / NAMES[1] / "broken.jpg").write_text("x")
    assert "broken.jpg" in command("predict", model, support / NAMES[1] / "broken.jpg", "--out", out, fails=True)
    assert out.read_text(encoding="utf-8-sig") == written
    out.unlink()
    assert "broken.jpg" in command("predict", model, support, "--out", out, fails=True)
    assert out.read_text(encoding="utf-8-sig") == written
    assert "Skipped 1" in command("predict", model, support, "--out", out, "--skip-unreadable")
    assert out.read_text(encoding="utf-8-sig") == written


def test_predicting_holds_one_batch(teachers, folders, support, tmp_path, monkeypatch):
    model, alive, read = um.FewShotClassifier(teachers[0], batch_size=4).fit(support), [], read_image

    def watched(path, bit_depth):
        assert sum(pixels() is not None for pixels in alive) <= 4
        if isinstance(path, np.ndarray):  # decoded already
            return path
        alive.append(weakref.ref(pixels := read(path)))
        return pixels

    monkeypatch.setattr("url_models.data.images.read_image", watched)
    assert um.write_predictions(model, [folders[0]], tmp_path / "out.csv") == len(alive) == 200


@pytest.mark.slow
def test_amp_runs_only_the_network_in_bfloat16(folders, teachers, tmp_path, command):
    backbone, seen, support = um.load_backbone(teachers[0]), set(), folders[0] / "val"
    exact, half = (um.FewShotClassifier(backbone, amp=amp).fit(support) for amp in (False, True))
    expected = exact.predict_proba(support)
    layer = next(module for module in backbone.modules() if isinstance(module, torch.nn.Conv2d))
    with layer.register_forward_hook(lambda _, inputs, output: seen.add((inputs[0].dtype, output.dtype))):
        found = half.predict_proba(support)
    assert seen == {(torch.float32, torch.bfloat16)} and 0 < np.abs(found - expected).max() < 0.05
    assert half.export(tmp_path / "model.pt2").exists()

    command("fit", support, "--backbone", teachers[0], "--amp", "--out", tmp_path / "model.pt")
    np.testing.assert_allclose(
        um.FewShotClassifier.load(tmp_path / "model.pt", amp=True).predict_proba(support), found, atol=1e-3
    )
    plain, halved = (um.evaluate(backbone, folders[0], "auto", episodes=3, amp=amp) for amp in (False, True))
    means = [results["domains"]["alpha"]["auto"]["mean"] for results in (plain, halved)]
    assert halved["settings"]["amp"] and abs(means[0] - means[1]) < 2
