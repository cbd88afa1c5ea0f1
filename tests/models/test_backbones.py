import os
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

import url_models as um
from tests.helpers import assert_summary
from tests.models.helpers import golden_resnet18


@pytest.fixture
def seeded(golden):
    """The golden weights and input."""
    state, images = golden_resnet18(case := golden("resnet18"))
    state = {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in state.items()}
    return state, images.float(), case["features"]


def save_as_the_authors(path, state):
    """The pre-zip format, with NumPy 1's module name and tensors that were on a GPU."""
    path.parent.mkdir(exist_ok=True)
    scalars = {"best_val_acc": np.float64(71.5), "best_val_loss": np.float32(1), "epoch_acc": [np.float64(3)]}
    torch.save(
        {"state_dict": state, "epoch": 9, "args": {}, "optimizer": {}, **scalars},
        path,
        _use_new_zipfile_serialization=False,
    )
    content = path.read_bytes().replace(b"cnumpy._core.", b"cnumpy.core.")
    path.write_bytes(content.replace(b"X\x03\x00\x00\x00cpu", b"X\x06\x00\x00\x00cuda:0"))
    assert not zipfile.is_zipfile(path) and b"cuda:0" in path.read_bytes()


def test_the_authors_teacher_gives_the_golden_features(seeded, tmp_path):
    state, batch, expected = seeded
    path = tmp_path / "birds-net/model_best.pth.tar"
    save_as_the_authors(path, {**state, "cls_fn.weight": torch.randn(512, 140), "cls_fn.scale": torch.tensor(10.0)})
    backbone = um.load_backbone(path)
    assert_summary(backbone(batch), expected, 1e-5)
    assert list(backbone.trained_on) == ["cu_birds"] and not backbone.training
    assert (backbone.preprocess.size, backbone.preprocess.resize) == (84, "paper")


def test_the_authors_student(seeded, tmp_path):
    heads = {
        f"cls_fn.{n}.{part}": torch.zeros(shape)
        for n in range(8)
        for part, shape in (("weight", (3 + n, 512)), ("bias", 3 + n))
    }
    save_as_the_authors(tmp_path / "url/model_best.pth.tar", seeded[0] | heads)
    backbone = um.load_backbone(tmp_path / "url")
    assert len(backbone.trained_on) == 8 and backbone.classifiers["quickdraw"].out_features == 8


def test_corrupt_and_foreign_files(teachers, tmp_path):
    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    path = tmp_path / "file.pt"
    for content, message in [
        ({"state_dict": {"fc.weight": torch.zeros(1)}}, "another network.*missing: bn1.bias"),
        ([1, 2], "not a url-models checkpoint"),
        ({"format": 99, "kind": "checkpoint"}, "Upgrade"),
        (Code(), "never run"),
    ]:
        torch.save(content, path)
        with pytest.raises(um.UserError, match=message):
            um.load_backbone(path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(teachers[0].read_bytes()[:5000])
    with pytest.raises(um.UserError, match="corrupt"):
        um.load_backbone(path)


def test_embed_takes_every_form_of_image(teachers, tmp_path):
    backbone = um.load_backbone(teachers[0])
    pixels = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "image.png")
    forms = [pixels, Image.fromarray(pixels), tmp_path / "image.png", torch.from_numpy(pixels).permute(2, 0, 1)]
    torch.testing.assert_close(backbone.embed(forms), backbone(backbone.preprocess([pixels] * 4)))


def features_by_timm(name, images):
    import timm

    network = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    return network.forward_head(network.forward_features(torch.stack(list(map(transform, images)))), pre_logits=True)


def features_by_transformers(name, images):
    import transformers

    batch = transformers.AutoImageProcessor.from_pretrained(name)(images, return_tensors="pt")
    return transformers.AutoModel.from_pretrained(name)(**batch).pooler_output


@pytest.mark.slow
@pytest.mark.needs("transformers")
@pytest.mark.parametrize(
    ("name", "width", "features_by_library"),
    [("timm/resnet18.a1_in1k", 512, features_by_timm), ("facebook/dinov2-small", 384, features_by_transformers)],
)
def test_pretrained_models_agree_with_their_own_library(real_data, tmp_path, name, width, features_by_library):
    classes = sorted((real_data / "fruits360").iterdir())[::15]
    labels = [image_class.name for image_class in classes]
    support, query = ([sorted(image_class.iterdir())[number] for image_class in classes] for number in (0, 1))
    with torch.no_grad():
        features = features_by_library(name, [Image.open(path).convert("RGB") for path in support + query])
    support_features, query_features = features.chunk(2)
    expected = um.fit_head(support_features, torch.arange(len(labels))).logits(query_features).softmax(1)

    model = um.FewShotClassifier(name, "whitened", resize="backbone").fit(support, labels)
    assert model.backbone.width() == width
    torch.testing.assert_close(model.backbone.embed(support + query), features, atol=1e-4, rtol=0)
    model.save(tmp_path / "model.pt")
    loaded = um.FewShotClassifier.load(tmp_path / "model.pt")
    np.testing.assert_allclose(loaded.predict_proba(query), expected, atol=1e-4)
    assert loaded.predict(query).tolist() == [labels[best] for best in expected.argmax(1)]
    np.testing.assert_allclose(loaded.predict_proba(query[2]), model.predict_proba(query)[2:3], atol=1e-4)
