"""Distillation from any backbones into any student, with or without labels."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torchvision import transforms

import url_models as um
from tests.helpers import assert_close
from tests.models.helpers import SMALL, logged
from url_models.backbones import pretrained
from url_models.backbones.inputs import as_preprocessing
from url_models.data.preprocessing import PillowTransform, Preprocessing
from url_models.training.teachers import load_teachers

TIMM = "timm/test_resnet.r160_in1k"
PIXELS = np.random.default_rng(0).integers(256, size=(3, 16, 16, 3), dtype=np.uint8)


def transform(*steps):
    return PillowTransform(transforms.Compose([transforms.Resize((16, 16)), transforms.ToTensor(), *steps]))


@pytest.fixture
def published(monkeypatch):
    """Stands in for timm's download. Its input is 16 pixels, with ImageNet's colours."""

    def build(name=TIMM, weights=None, size=None):
        torch.manual_seed(1)
        network = timm.create_model(name.removeprefix("timm/"), num_classes=0)
        network.pretrained_cfg |= {
            "input_size": (3, 16, 16),
            "crop_pct": 1.0,
            "mean": (0.485, 0.456, 0.406),
            "std": (0.2, 0.3, 0.4),
        }
        return network.eval(), pretrained.timm_transform(network)

    monkeypatch.setattr(pretrained, "_from_timm", build)
    return build


@pytest.fixture
def unlabelled(folders, tmp_path):
    (folder := tmp_path / "unlabelled").mkdir()
    for number, image in enumerate(sorted(folders[0].glob("train/*/*.png"))):
        shutil.copy(image, folder / f"{number}.png")
    return folder


@pytest.mark.parametrize(
    ("steps", "on_device"),
    [
        ([transforms.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))], True),
        ([lambda x: 255 * x.flip(0)], True),
        ([torch.sqrt], False),
    ],
    ids=["normalised", "BGR", "not affine"],
)
def test_a_teacher_gets_its_own_input(folders, steps, on_device):
    backbone = um.Backbone(nn.Flatten(), transform(*steps))
    (teacher,) = load_teachers(backbone, [um.load_domain(folders[0])], torch.device("cpu"))
    assert (as_preprocessing(backbone.preprocess) is not None) == on_device
    assert_close(teacher(Preprocessing(16)(PIXELS))[0], backbone.embed(PIXELS), 1e-5)


def test_so_does_a_bare_timm_module(folders, published):
    (teacher,) = load_teachers(published()[0], [um.load_domain(folders[0])], torch.device("cpu"))
    assert_close(teacher(Preprocessing(16)(PIXELS))[0], um.load_backbone(TIMM).embed(PIXELS), 1e-4)


def test_several_teachers_on_one_domain(folders, teachers, published, tmp_path, command):
    named = [f"alpha={teachers[0]}", f"beta={TIMM}", f"alpha={TIMM}"]
    options = "--data", folders[0], "--data", folders[1], "--steps", 1, "--batch-size", 12, "--out"
    said = command(
        "distill", *(part for teacher in named for part in ("--teachers", teacher)), *options, tmp_path / "three"
    )
    assert f"{TIMM} has no classifier for beta" in said
    um.distill(folders, {"alpha": teachers[0], "beta": [TIMM]}, tmp_path / "two", steps=1, batch_size=12)

    def terms(name):
        return [logged(tmp_path / run, name)[1] for run in ("two", "three")]

    assert terms("kl/beta") == [0, 0] and terms("feature/alpha")[1] > terms("feature/alpha")[0] > 0
    for name in ("cross_entropy/alpha", "kl/alpha"):  # neither counts twice
        assert_close(*terms(name), 1e-6)
    assert "Name the domain of each" in command(
        "distill", "--teachers", TIMM, "--teachers", named[0], *options, tmp_path / "no", fails=True
    )


def test_a_folder_without_labels(unlabelled, teachers, published, tmp_path):
    student = um.distill(unlabelled, [teachers[1], TIMM], tmp_path / "run", **SMALL | {"steps": 20, "log_every": 5})
    first, *_, last = logged(tmp_path / "run").values()
    assert 0 < last < first and not any(logged(tmp_path / "run", "cross_entropy/unlabelled").values())
    assert student.trained_on == {"unlabelled": []} and not um.load_backbone(tmp_path / "run").classifiers
    with pytest.raises(um.UserError, match="no class folders"):
        um.train(unlabelled, tmp_path / "other", **SMALL)


def test_a_student_starts_from_its_published_weights_and_input(unlabelled, teachers, published, tmp_path, capsys):
    options = {"backbone": TIMM, "steps": 1, "batch_size": 4}
    um.distill(unlabelled, teachers[0], tmp_path / "kept", pretrained=True, lr=0, **options)
    assert "random weights" not in capsys.readouterr().err
    assert_close(um.load_backbone(tmp_path / "kept").embed(PIXELS), um.load_backbone(TIMM).embed(PIXELS), 1e-4)
    assert torch.load(tmp_path / "kept/last.pt")["settings"]["optimiser"] == "adamw"
    um.distill(unlabelled, teachers[0], tmp_path / "random", **options)
    assert "random weights" in capsys.readouterr().err


@pytest.mark.needs("transformers")
def test_a_hub_student_and_teacher(unlabelled, folders, tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    transformers.ViTModel(transformers.ViTConfig(image_size=16, patch_size=8, **sizes)).save_pretrained(
        hub := tmp_path / "hub"
    )
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}, image_mean=[0.3, 0.4, 0.5]).save_pretrained(hub)
    student = um.distill(unlabelled, hub, tmp_path / "run", backbone=hub, steps=2, batch_size=4).cpu()
    loaded, before = (um.load_backbone(source).embed(PIXELS) for source in (tmp_path / "run", hub))
    assert torch.equal(loaded, student.embed(PIXELS)) and 0 < torch.dist(loaded, before) < 0.1 * before.norm()
    um.train(
        folders[0], tmp_path / "urt", method="urt:keys=4", backbone=[hub, tmp_path / "run"], steps=2, val_episodes=1
    )
    assert torch.equal(um.load_backbone(tmp_path / "urt").embed(PIXELS), before)
    um.FewShotClassifier(tmp_path / "urt", "urt").fit(folders[0] / "val").save(tmp_path / "model.pt")
    assert um.FewShotClassifier.load(tmp_path / "model.pt").predict(PIXELS).shape == (3,)


@pytest.mark.parametrize("name", ["resnet18", "vit_tiny_patch16_224", "mobilevit_xxs"])
def test_timms_declared_colours_are_what_its_transform_does(name):
    transform = pretrained.timm_transform(SimpleNamespace(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict()))
    measured = as_preprocessing(PillowTransform(transform.transform))
    assert transform.declared.size == measured.size
    assert_close(transform.declared.colours, measured.colours, 1e-5)
