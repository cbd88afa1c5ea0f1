"""Any backbone at any size, against timm's own resampling."""

import copy
import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image

import url_models as um
from tests.helpers import assert_close

IMAGES = list(np.random.default_rng(0).integers(0, 256, (4, 50, 70, 3), np.uint8))
BRIEF = {"steps": 1, "batch_size": 4, "val_episodes": 1}


def trained_module(name, **options):
    torch.manual_seed(0)
    network = timm.create_model(name, **options).eval()
    for weight in network.parameters():
        weight.data += 0.02 * torch.randn_like(weight)
    return network


@pytest.fixture
def publish(monkeypatch):
    """Makes random weights the published ones of a timm model."""

    def with_weights(name):
        weights, create = trained_module(name).state_dict(), timm.create_model

        def download(name, pretrained=False, **options):
            overlay = {"pretrained_cfg_overlay": {"state_dict": copy.copy(weights)}} if pretrained else {}
            return create(name, pretrained, **overlay | options)

        monkeypatch.setattr(timm, "create_model", download)
        return f"timm/{name}"

    return with_weights


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("test_vit", 64),
        ("test_resnet", 64),
        pytest.param("deit_tiny_distilled_patch16_224", 128, marks=pytest.mark.slow),
        pytest.param("eva02_tiny_patch14_224", 126, marks=pytest.mark.slow),
        pytest.param("swin_tiny_patch4_window7_224", 128, marks=pytest.mark.slow),
    ],
)
def test_a_published_model_is_as_timm_loads_it_at_that_size(name, size, publish):
    backbone = um.load_backbone(publish(name), image_size=size)
    theirs = timm.create_model(name, True, num_classes=0, **{} if "resnet" in name else {"img_size": size}).eval()
    squares = [np.array(Image.fromarray(image).resize((size, size))) for image in IMAGES]
    mean, deviation = (torch.tensor(theirs.pretrained_cfg[key]) for key in ("mean", "std"))
    batch = ((torch.from_numpy(np.stack(squares)) / 255 - mean) / deviation).permute(0, 3, 1, 2)
    assert_close(backbone.embed(squares), theirs(batch).detach(), 1e-4)


@pytest.mark.parametrize("with_backbone", [False, True])
@pytest.mark.parametrize("method", ["auto", "lora:steps=2"])
def test_a_classifier_keeps_its_size(method, with_backbone, publish, tmp_path):
    name, found = publish("test_vit"), []
    for backbone, size in ((name, 48), (um.load_backbone(name, image_size=48), None)):
        model = um.FewShotClassifier(backbone, method, image_size=size, device="cpu").fit(IMAGES, list("abab"))
        model.save(tmp_path / "model.pt", with_backbone=with_backbone)
        found += [one.predict_proba(IMAGES) for one in (model, um.load_classifier(tmp_path / "model.pt", device="cpu"))]
    assert all(np.allclose(found[0], other, atol=1e-6) for other in found)


def test_the_callers_module_is_left_at_its_own_size(folders):
    network = trained_module("test_vit", num_classes=0)
    before = copy.deepcopy(network.state_dict())
    assert um.evaluate(network, folders[0], "ncc", episodes=1, image_size=32)["tasks"]["alpha"]["input_sizes"] == [32]
    assert um.retrieve(network, folders[0], image_size=32)["domains"]["alpha"]["input_sizes"] == [32]
    assert all(torch.equal(before[key], value) for key, value in network.state_dict().items())
    with pytest.raises(um.UserError, match="transform decides"):
        um.evaluate(network, folders[0], image_size=32, transform=lambda image: torch.zeros(3, 160, 160))


def test_a_size_that_a_network_cannot_take_is_refused(publish):
    with pytest.raises(um.UserError, match="can't take images of 4 pixels"):
        um.load_backbone(publish("test_vit"), image_size=4)


def test_a_pretrained_start_is_trained_alike_however_it_is_given(folders, publish, tmp_path):
    name, records, features = publish("test_vit"), [], []
    module = timm.create_model("test_vit", True, num_classes=0)
    for number, start in enumerate([{"backbone": name, "pretrained": True}, um.load_backbone(name), module]):
        start = start if isinstance(start, dict) else {"backbone": start}
        um.train(folders[0], run := tmp_path / str(number), image_size=32, device="cpu", **start, **BRIEF)
        settings = json.loads((run / "settings.json").read_text())
        records.append([settings[key] for key in ("optimiser", "lr", "image_size")])
        blank = timm.create_model("test_vit", num_classes=0) if number == 2 else None
        features.append(um.load_backbone(run, network=blank).embed(IMAGES))
    assert records == [["adamw", 1e-4, 32]] * 3
    assert_close(features[1], features[0], 1e-4)
    assert_close(features[2], features[0], 1e-3)
    assert um.load_backbone(tmp_path / "0", image_size=48).embed(IMAGES).shape == features[0].shape


def test_a_timm_modules_colours_are_kept_only_if_it_came_trained(folders, tmp_path):
    trained = um.train(folders[0], tmp_path / "old", backbone=trained_module("test_resnet"), image_size=32, **BRIEF)
    assert trained.preprocess.colours is not None
    new = timm.create_model("test_resnet", num_classes=0)
    for _ in range(2):  # the second finds the same run, though the module has been trained meanwhile
        assert um.train(folders[0], tmp_path / "new", backbone=new, image_size=32, **BRIEF).preprocess.colours is None
    assert json.loads((tmp_path / "new/settings.json").read_text())["optimiser"] == "sgd"


def test_frozen_teachers_take_the_size_that_is_given(folders, teachers, publish, tmp_path):
    options = {"method": "urt", "steps": 1, "val_episodes": 1, "max_support": 8, "image_size": 32}
    name = publish("test_vit")
    um.train(folders[0], tmp_path / "run", backbone=[name, name], **options)
    task = um.evaluate(tmp_path / "run", folders[0], "urt", episodes=1)["tasks"]["alpha"]
    assert task["input_sizes"] == [32, 32]
