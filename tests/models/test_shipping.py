"""Framing, exported graphs, files that stand alone, and FeatureClassifier."""

import io
import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pandas
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn import datasets, linear_model
from sklearn.utils.estimator_checks import check_estimator
from torch import nn
from torchvision import transforms

import url_models as um
from tests.helpers import assert_close
from tests.models.helpers import write_classes
from url_models.backbones.inputs import as_framing
from url_models.backbones.pretrained import timm_transform
from url_models.data.framing import Framing

SIDES = st.integers(1, 60)


@pytest.fixture
def support(tmp_path):
    return write_classes(tmp_path / "support", {"ant": 5, "bee": 5, "é": 5})


def photos():
    return [
        image[:, :side].copy() for image, side in zip(datasets.load_sample_images().images, (640, 300), strict=True)
    ]


@given(SIDES, SIDES, st.sampled_from(["squash", "pad", "crop"]), st.sampled_from(["paper", "antialias"]))
def test_the_graph_frames_as_predict_does(height, width, frame, resize):
    framing, pixels = (
        Framing(16, resize, None, frame, 875),
        torch.randint(256, (2, height, width, 3), dtype=torch.uint8),
    )
    torch.testing.assert_close(framing.as_graph(pixels), framing(pixels.numpy()), atol=1e-4, rtol=0)


def test_framing_against_pillow():
    makers, photo = timm_transform(nn.Identity()), photos()[0]
    squashed = np.array(Image.fromarray(photo).resize((224, 224), Image.Resampling.BILINEAR))
    assert (
        as_framing(makers, "squash").resized([photo])[0].permute(1, 2, 0) - torch.tensor(squashed)
    ).abs().max() < 1.1
    assert as_framing(makers, "crop").kept == pytest.approx(875, abs=3)
    assert_close(as_framing(makers, "crop")([photo]), makers([photo]), 0.15)
    padded = as_framing(makers, "pad", 64).resized([photo])[0]  # 427 × 640 fills 43 rows
    assert (padded == 127.5).all(2).all(0).tolist() == [True] * 10 + [False] * 43 + [True] * 11


@pytest.mark.parametrize(("resize", "sees"), [(None, True), ("pad", True), ("crop", False), ("backbone", False)])
def test_a_subject_at_the_edge(tmp_path, resize, sees):
    images = np.full((2, 90, 160, 3), 128, np.uint8)
    images[0, :, :30], images[1, :, :30] = (255, 0, 0), (0, 0, 255)
    network = nn.Sequential(nn.Conv2d(3, 8, 1), nn.AdaptiveAvgPool2d(2))
    size = 32 if resize == "pad" else None
    um.FewShotClassifier(network, resize=resize, image_size=size).fit(images, [0, 1]).save(tmp_path / "model.pt")
    model = um.FewShotClassifier.load(tmp_path / "model.pt", network)
    assert (model.predict(images).tolist() == [0, 1]) == sees
    assert (model._encoder.options.resize, model._encoder.options.image_size) == (resize, size)


def test_preprocessing_of_your_own_is_kept():
    corner = um.Backbone(nn.Flatten(), lambda images: Framing(4)(image[:4, :4] for image in images))
    images = np.random.default_rng(0).integers(256, size=(4, 20, 20, 3), dtype=np.uint8)
    expected = um.fit_head(corner.embed(images), [0, 1, 0, 1]).predict_proba(corner.embed(images))
    assert_close(um.FewShotClassifier(corner).fit(images, [0, 1, 0, 1]).predict_proba(images), expected, 1e-5)


def test_bytes_files_and_pickles(teachers, support):
    model, path = um.FewShotClassifier(teachers[0]).fit(support), support / "bee/00.png"
    expected, again = model.predict_proba(path), pickle.loads(pickle.dumps(model))
    with path.open("rb") as file:
        for form in (path.read_bytes(), file, [io.BytesIO(path.read_bytes())], [bytearray(path.read_bytes())]):
            np.testing.assert_array_equal(again.predict_proba(form), expected)
        assert not file.closed


@pytest.mark.parametrize("method", ["auto", "mokd", "mahalanobis", "knn", "tsa:steps=1"])
def test_the_module_is_the_classifier(teachers, support, method):
    model = um.FewShotClassifier(teachers[0], method, resize="pad").fit(support)
    for photo in photos():
        probabilities, familiarity = model.to_module()(torch.from_numpy(photo[None]))
        np.testing.assert_allclose(probabilities, model.predict_proba(photo), atol=1e-3)
        np.testing.assert_allclose(familiarity, model.familiarity(photo), atol=1e-3)


def test_pt2(teachers, support, tmp_path):
    model, extra = um.FewShotClassifier(teachers[0], "ncc").fit(support), {"classes": ""}
    program = torch.export.load(model.export(tmp_path / "model.pt2"), extra_files=extra).module()
    assert json.loads(extra["classes"]) == ["ant", "bee", "é"]
    for photo in photos():
        with torch.no_grad():  # torch 2.9 loads every parameter as trainable
            np.testing.assert_allclose(program(torch.from_numpy(photo[None]))[0], model.predict_proba(photo), atol=1e-3)


WITHOUT_TORCH = """
import json, sys, numpy, onnxruntime
session = onnxruntime.InferenceSession("model.onnx")
images = numpy.load("in.npz").values()
found = [[each[0].tolist() for each in session.run(None, {"pixels": pixels[None]})] for pixels in images]
assert "torch" not in sys.modules
print(json.dumps([json.loads(session.get_modelmeta().custom_metadata_map["classes"]), *zip(*found)]))
"""


@pytest.mark.slow
@pytest.mark.needs("onnxruntime")
def test_onnx_on_real_photos(real_data, tmp_path, command):
    folders = sorted((real_data / "fruits360").iterdir())[:3]
    files = [file for folder in folders for file in sorted(folder.iterdir())[::8]]
    model = um.FewShotClassifier("timm/resnet18.a1_in1k", resize="crop").fit(
        files, [file.parent.name for file in files]
    )
    model.save(tmp_path / "model.pt", with_backbone=True)
    command("export", tmp_path / "model.pt", "--out", tmp_path / "model.onnx")
    images = [*photos(), *(np.array(Image.open(sorted(folder.iterdir())[4])) for folder in folders)]
    np.savez(tmp_path / "in.npz", *images)
    classes, probabilities, familiarity = json.loads(
        subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH], cwd=tmp_path)
    )
    assert classes == [folder.name for folder in folders] and max(familiarity[:2]) < 0.05 < max(familiarity[2:])
    np.testing.assert_allclose(probabilities, model.predict_proba(images), atol=1e-3)
    np.testing.assert_allclose(familiarity, model.familiarity(images), atol=1e-3)


def test_what_export_refuses(teachers, support, tmp_path):
    for options, name, message in [
        ({"method": "svm"}, "a.pt2", "head of svm"),
        ({"method": linear_model.RidgeClassifier()}, "a.pt2", "head of RidgeClassifier"),
        ({"transform": transforms.ToTensor()}, "a.pt2", "--resize"),
        ({}, "a.zip", "Choose from: .onnx, .pt2"),
    ]:
        with pytest.raises(um.UserError, match=message):
            um.FewShotClassifier(teachers[0], **options).fit(support).export(tmp_path / name)
    assert [path.name for path in tmp_path.iterdir()] == ["support"]


def test_a_graph_that_disagrees_with_predict_is_not_written(support, tmp_path):
    class Moody(nn.AdaptiveAvgPool2d):
        def forward(self, images):
            return super().forward(images + 0.5 if torch.compiler.is_exporting() else images)

    (path := tmp_path / "a.pt2").write_text("an earlier export")
    with pytest.raises(um.UserError, match="is off by"):
        um.FewShotClassifier(Moody(2), "ncc", image_size=8).fit(support).export(path)
    assert path.read_text() == "an earlier export"


def test_a_timm_backbone_inside_the_file(support, tmp_path, monkeypatch):
    create = timm.create_model
    monkeypatch.setattr(timm, "create_model", lambda name, pretrained=False, **options: create(name, **options))
    model = um.FewShotClassifier("timm/test_resnet", image_size=32).fit(support)
    model.save(tmp_path / "a.pt", with_backbone=True)
    um.FewShotClassifier.load(tmp_path / "a.pt").save(tmp_path / "b.pt")
    np.testing.assert_allclose(
        um.FewShotClassifier.load(tmp_path / "b.pt").predict_proba(support), model.predict_proba(support)
    )
    with pytest.raises(um.UserError, match="own network can't be stored"):
        um.FewShotClassifier(nn.AdaptiveAvgPool2d(2)).fit(support).save(tmp_path / "c.pt", with_backbone=True)


@pytest.mark.needs("transformers")
def test_a_hugging_face_backbone_inside_the_file(support, tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": 3}
    transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=8, **sizes)).save_pretrained(
        tmp_path / "vit"
    )
    transformers.ViTImageProcessor(size=32).save_pretrained(tmp_path / "vit")
    model = um.FewShotClassifier(tmp_path / "vit").fit(support)
    assert model._fit.scorer.widths == (16, *(16, 144) * 3)
    expected = pickle.loads(pickle.dumps(model)).predict_proba(support)
    model.save(tmp_path / "a.pt", with_backbone=True)
    shutil.rmtree(tmp_path / "vit")
    um.FewShotClassifier.load(tmp_path / "a.pt").save(tmp_path / "b.pt")
    np.testing.assert_allclose(um.FewShotClassifier.load(tmp_path / "b.pt").predict_proba(support), expected)


@pytest.mark.filterwarnings("ignore")
def test_scikit_learns_own_checks():
    check_estimator(um.FeatureClassifier())


@pytest.mark.parametrize("method", ["auto", "mokd:gamma=1", "svm"])
def test_a_feature_classifier_is_the_head_and_loads_again(task, tmp_path, method):
    x, labels, query, _ = task
    frame, query_frame = (pandas.DataFrame(rows.numpy()).add_prefix("e") for rows in (x, query))
    model = um.FeatureClassifier(method).fit(frame, pandas.Series(labels).astype(str).astype(object))
    head = um.fit_head(x, [str(label) for label in labels.tolist()], method)
    model.save(tmp_path / "model.pt")
    loaded = um.FeatureClassifier.load(tmp_path / "model.pt")
    assert_close(loaded.predict_proba(query_frame), head.predict_proba(query), 1e-8)
    assert loaded.predict(query_frame, unknown="?").tolist() == model.predict(query_frame, unknown="?").tolist()
    with pytest.raises(ValueError, match="same order"):
        loaded.predict(query_frame.iloc[:, ::-1])
    with pytest.raises(um.UserError, match="not a url-models classifier"):
        um.FewShotClassifier.load(tmp_path / "model.pt")


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from([1, 2, 3, 7, 12, 13, 40, 333]), min_size=2, max_size=2),
    st.sampled_from(["squash", "pad", "crop"]),
    st.sampled_from(["paper", "antialias"]),
)
def test_python_and_the_graph_frame_any_shape_alike(sides, frame, resize):
    pixels, framing = (
        np.random.default_rng(0).integers(256, size=(1, *sides, 3), dtype=np.uint8),
        Framing(12, resize, None, frame, 875),
    )
    np.testing.assert_allclose(framing(pixels), framing.as_graph(torch.from_numpy(pixels)), atol=1e-3)


@pytest.mark.slow
def test_a_full_disk_during_an_export_is_an_error(teachers, support, tmp_path):
    script = (
        "import resource, sys, url_models as um; model = um.FewShotClassifier(sys.argv[1]).fit(sys.argv[2])\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000)); model.export(sys.argv[3])"
    )
    done = subprocess.run([sys.executable, "-c", script, teachers[0], support, tmp_path / "m.pt2"], capture_output=True)
    assert done.returncode == 1 and b"File too large" in done.stderr and not list(tmp_path.glob("*.p*"))


@pytest.mark.slow
@pytest.mark.needs("onnxruntime")
def test_large_weights_lie_beside_the_onnx_file(teachers, support, tmp_path, monkeypatch):
    import onnxruntime

    monkeypatch.setattr("url_models.classifier.outputs.export._MOST_ONNX_BYTES", 1000)
    model, pixels = um.FewShotClassifier(teachers[0], "ncc").fit(support), photos()[0]
    session = onnxruntime.InferenceSession(model.export(tmp_path / "out/model.onnx"))
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["model.onnx", "model.onnx.data"]
    np.testing.assert_allclose(session.run(None, {"pixels": pixels[None]})[0], model.predict_proba(pixels), atol=1e-3)
