import os
import zipfile

import numpy as np
import pytest
import torch

import url_models as um
from tests.helpers import assert_summary


@pytest.fixture
def seeded(golden):
    """The golden weights and input."""
    case = golden("resnet18")
    r, state = np.random.RandomState(case["seed"]), {}
    for key, shape in sorted(case["shapes"].items()):
        if key.endswith("num_batches_tracked"):
            state[key] = torch.tensor(0)
        elif len(shape) == 4:
            state[key] = torch.tensor(r.randn(*shape) / np.sqrt(np.prod(shape[1:]))).float()
        else:
            positive = key.endswith(("weight", "running_var"))
            state[key] = torch.tensor(r.uniform(0.5, 1.5, shape) if positive else 0.1 * r.randn(*shape)).float()
    return state, torch.tensor(r.uniform(-1, 1, (2, 3, 84, 84))).float(), case["features"]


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
        ({"format": 2, "kind": "checkpoint"}, "Upgrade"),
        (Code(), "never run"),
    ]:
        torch.save(content, path)
        with pytest.raises(um.UserError, match=message):
            um.load_backbone(path)
    assert not (tmp_path / "ran").exists()
    path.write_bytes(teachers[0].read_bytes()[:5000])
    with pytest.raises(um.UserError, match="corrupt"):
        um.load_backbone(path)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "width"), [("timm/resnet18.a1_in1k", 512), ("facebook/dinov2-small", 384)])
def test_pretrained_models_classify_fruit(real_data, tmp_path, name, width):
    classes = sorted((real_data / "fruits360").iterdir())[::15]
    support, query = ([sorted(each.iterdir())[number] for each in classes] for number in (0, 1))
    model = um.FewShotClassifier(name).fit(support, labels := [each.name for each in classes])
    assert model.backbone.width() == width
    model.save(tmp_path / "model.pt")
    loaded = um.FewShotClassifier.load(tmp_path / "model.pt")
    assert loaded.predict(query).tolist() == labels
    np.testing.assert_allclose(loaded.predict_proba(query[2]), model.predict_proba(query)[2:3], atol=1e-4)
