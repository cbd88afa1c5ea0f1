"""Every command and method on a stand-in for a GPU, which refuses what a GPU would refuse."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from sklearn.linear_model import RidgeClassifier

import fastkernels as fk
import url_models as um
from tests.cuda.stand_in import GPU, on_gpu, standing_in
from tests.helpers import assert_close, related
from tests.models.helpers import LEARNED, SMALL, train_method
from tests.models.stand_ins import use_bag_of_words, use_text_side
from url_models.devices import without_tf32
from url_models.methods.auto import Auto
from url_models.methods.registry import METHODS

pytestmark = pytest.mark.filterwarnings("ignore:.*CUDA is not available")
QUICK = {name: f"{name}:steps=2" for name in ("tsa", "finetune", "copa-tsa")} | {"lora": "lora:steps=2:amp=false"}
EVERY_METHOD = [pytest.param(name, marks=[pytest.mark.slow] * (name in LEARNED)) for name in METHODS]


@pytest.fixture
def gpu(monkeypatch):
    """With convolutions in full float32, so that its results can be compared with the CPU's."""
    with standing_in(monkeypatch) as mode, without_tf32():
        yield mode


@pytest.fixture
def backbone(folders, teachers, learned, name, tmp_path):
    """One that the method can use, trained on the CPU."""
    if name == "lora":
        um.train(folders[0], tmp_path / "vit", **SMALL | {"backbone": "timm/test_vit", "image_size": 32, "steps": 1})
        return tmp_path / "vit"
    return learned(name) if name in LEARNED else learned("urt") if name == "sur" else teachers[0]


def test_it_refuses_what_a_gpu_would(gpu):
    x = torch.ones(3, device=GPU)
    assert (x.device, x[1:].device, x.cpu().device.type) == (GPU, GPU, "cpu")
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(3)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    assert (x.sum().item(), gpu.reads.total()) == (3, 2)


def test_the_losses_never_wait(gpu):
    x, y = (rows.to(GPU) for rows in related(600, 5, 3))
    x, labels = x.requires_grad_(), torch.arange(600, device=GPU) % 4
    scale = fk.search_bandwidth(x, labels).scale
    loss = fk.CKALoss(median_grad=True)(x, y, [500, 100]) + fk.mokd_loss(x, labels, scale_zy=scale, scale_zz=1, gamma=3)
    (loss + fk.cka(x.bfloat16(), y, kernel="linear", unbiased=True)).backward()
    tokens, mask = x.view(60, 10, 5), torch.arange(10, device=GPU) < labels[:60, None] + 5
    for pool in ("tokens", "mean", "last"):
        fk.CKALoss(pool=pool, skip_first=1)([tokens, tokens], [y.view(60, 10, 3)], mask=(mask, mask.long())).backward()
    remembering = fk.CKALoss(pool="mean", memory=50)
    sum(remembering(tokens + step, y.view(60, 10, 3), mask=mask) for step in range(2)).backward()
    (fk.HSICLoss(pool="tokens")(tokens, labels[:60], mask=mask) + fk.MMDLoss()(x[:50], x[50:])).backward()
    results = [x.grad, fk.fit_projection(x, labels, steps=2).weight, fk.cka_matrix([x.detach(), y])]
    assert all(map(on_gpu, results))
    assert not gpu.reads


def test_auto_waits_once_for_all_its_views(gpu):
    views, labels = (4, 16, 8, 32, 12, 48), torch.arange(30) % 5
    rows = (torch.randn(5, 150)[labels] + 2 * torch.randn(30, 150)).relu()
    method, queries = Auto(), torch.rand(9, 150)
    scorer = method.fit(um.Task(rows.to(GPU), labels.to(GPU), 5, views=views))
    assert gpu.reads == {"_eigenpairs": 1}
    assert_close(scorer(queries.to(GPU)), method.fit(um.Task(rows, labels, 5, views=views))(queries), 1e-4)


def test_a_seeded_independence_test_under_a_default_device(gpu):
    x, y = related(30, 3, 2)
    expected = fk.independence_test(x, y, permutations=19, scales=[1, 2], seed=1)
    found = fk.independence_test(x.to(GPU), y.to(GPU), permutations=19, scales=[1, 2], seed=1)
    assert found[1:] == expected[1:]
    with torch.device(GPU):
        assert fk.independence_test(x.to(GPU), y.to(GPU), permutations=19, scales=[1, 2], seed=1) == found


@pytest.mark.parametrize("options", [{}, {"method": "protonet"}, {"amp": True, "classifier": "cosine"}], ids=str)
def test_train(folders, tmp_path, gpu, options):
    assert um.train(folders, tmp_path, **SMALL | {"device": "cuda"} | options).device == GPU


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNED)
def test_train_a_method(folders, teachers, tmp_path, gpu, name):
    assert train_method(name, folders, teachers, tmp_path, device="cuda", steps=1).device == GPU


def test_distillation_waits_only_to_log_and_save(folders, teachers, tmp_path, gpu):
    reads = []
    for steps in (2, 5):
        gpu.reads.clear()
        um.distill(
            folders, teachers, tmp_path / str(steps), **SMALL | {"device": "cuda", "steps": steps, "validate_every": 9}
        )
        reads.append(gpu.reads.copy())
    assert reads[0] == reads[1]


@pytest.mark.parametrize("name", EVERY_METHOD)
def test_evaluate(folders, backbone, gpu, name):
    arguments = backbone, folders[1], QUICK.get(name, name)
    found, expected = (um.evaluate(*arguments, episodes=2, device=device)["domains"] for device in ("cuda", "cpu"))
    assert found == expected


def test_a_callers_heads(folders, teachers, gpu):
    def ridge(features, labels):
        return RidgeClassifier().fit(features, labels)

    def in_torch(features, labels):
        assert features.device == labels.device == GPU
        return SimpleNamespace(predict=lambda query: labels[torch.cdist(query, features).argmin(1)])

    found = um.evaluate(teachers[0], folders[1], [ridge, in_torch], episodes=2, device="cuda")["domains"]["beta"]
    assert found["ridge"] == um.evaluate(teachers[0], folders[1], [ridge], episodes=2)["domains"]["beta"]["ridge"]


@pytest.mark.slow
@pytest.mark.parametrize("name", EVERY_METHOD)
def test_fit_and_predict(folders, backbone, tmp_path, command, gpu, name):
    support, model = folders[1] / "val", tmp_path / "classifier.pt"
    command("fit", support, "--backbone", backbone, "--method", QUICK.get(name, name), "--out", model, "--device", GPU)
    for device in ("cuda", "cpu"):
        command("predict", model, support, "--out", tmp_path / device, "--device", device)
    assert (tmp_path / "cuda").read_text() == (tmp_path / "cpu").read_text()


def test_retrieve(folders, teachers, tmp_path, gpu):
    found = um.retrieve(teachers[0], folders[1], device="cuda", picture=tmp_path / "neighbours.png")
    assert found["domains"] == um.retrieve(teachers[0], folders[1], device="cpu")["domains"]


@pytest.mark.slow
def test_names_several_labels_and_texts(folders, teachers, tmp_path, monkeypatch, gpu):
    use_text_side(monkeypatch, {})
    use_bag_of_words(monkeypatch)
    files = sorted((folders[1] / "val").rglob("0[0-3].png"))
    labels, texts = [file.parent.name for file in files], [f"{file.parent.name} {file.stem}" for file in files]
    for model, items in [
        (um.FewShotClassifier.from_names(["x", "y"], backbone=teachers[0], device=GPU, unlabelled=files), files),
        (um.FewShotClassifier(teachers[0], device=GPU).fit(files[:2], [[], labels[:1]]), files),
        (um.TextClassifier.from_names(["x", "y"], device=GPU), texts),
    ]:
        model.add(items[2:], labels[2:]).remove(items[-1]).save(path := tmp_path / type(model).__name__)
        assert len(model.review(items).to_label) > 0
        on_host = type(model).load(path, device="cpu")
        assert_close(on_host.predict_proba(items), model.predict_proba(items), 1e-5)


BESIDE_A_GPU = "test_shipping or test_stored_formats or test_a_hub_student or test_a_students_weights"


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="there they run beside a real one")
def test_modules_and_stored_files_where_a_gpu_is_the_default():
    """These tests hand tensors to a classifier or a trained network, without naming its device."""
    command = [sys.executable, "-m", "pytest", "-xq", "-p", "no:cacheprovider", "--stand-in", "-k", BESIDE_A_GPU]
    run = subprocess.run([*command, Path(__file__).parent], capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr


def test_its_convolutions_round_as_torch_allows(monkeypatch):
    images, weight = torch.randn(2, 3, 5, 5), torch.randn(4, 3, 2, 2)
    exact = torch.conv2d(images, weight)
    with standing_in(monkeypatch):
        rounded = torch.conv2d(images.to(GPU), weight.to(GPU)).cpu()
        with without_tf32():
            assert torch.equal(torch.conv2d(images.to(GPU), weight.to(GPU)).cpu(), exact)
    assert 1e-5 < torch.dist(rounded, exact) / exact.norm() < 1e-3
