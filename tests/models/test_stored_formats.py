"""Files of each format, with the outputs that they gave then. Never regenerate them: add new ones beside them."""

import json
import pickle
import shutil
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import url_models as um
from tests.helpers import assert_close
from tests.models.stand_ins import use_bag_of_words

STORED = Path(__file__).parents[1] / "stored/1"
RUN = {"image_size": 9, "batch_size": 8, "steps": 4, "val_episodes": 2, "device": "cpu"}
METHODS = ["auto", "mokd", "mahalanobis", "svm", "knn", "tsa"]


def small_network():
    return nn.Sequential(nn.Conv2d(3, 2, 3, 3), nn.Conv2d(2, 2, 3, 2, 1), nn.BatchNorm2d(2), nn.Flatten())


def teacher():
    return um.load_backbone(STORED / "teacher.pt", network=small_network())


def images():
    return list(um.load_domain(STORED / "store").read([0, 30, 55]))


@pytest.fixture
def expected():
    return json.loads((STORED / "expected.json").read_text())


def test_store(expected):
    domain = um.load_domain(STORED / "store")
    assert [len(domain.class_names(split)) for split in ("train", "val", "test")] == [4, 5, 5]
    assert np.sum(images(), (1, 2)).tolist() == expected["store"]


def test_checkpoint(expected):
    assert_close(um.load_backbone(STORED / "conv4.pt").embed(images())[:, :16], expected["conv4"], 1e-4)


def test_an_unfinished_run_resumes(expected, tmp_path, capsys):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    um.distill(STORED / "store", teacher(), run, backbone=small_network(), **RUN)
    assert "Resuming after step 2" in capsys.readouterr().err
    assert_close(torch.load(run / "last.pt")["network"]["0.weight"].flatten(), expected["run"], 1e-4)


def test_a_run_that_has_lost_its_best_weights(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")

    def resume():
        (run / "best.pt").write_bytes(b"damaged")
        um.distill(STORED / "store", teacher(), run, backbone=small_network(), **RUN)

    with pytest.warns(UserWarning, match="steps that remain"):
        resume()
    assert torch.load(run / "best.pt")["step"] > 2
    with pytest.raises(um.UserError, match=r"copy last\.pt in its place"):  # now that no steps remain
        resume()
    shutil.copy(run / "last.pt", run / "best.pt")
    um.distill(STORED / "store", teacher(), run, backbone=small_network(), **RUN)


@pytest.mark.parametrize("method", METHODS)
def test_classifier(expected, method):
    model = um.FewShotClassifier.load(STORED / f"classifier-{method}.pt", backbone=teacher())
    assert model.classes_.tolist() == ["a", "b", "c"]
    assert_close(model.predict_proba(images()), expected[method], 1e-4)


def test_results(expected, tmp_path):
    assert expected["results"] in um.report(STORED / "results.json", tmp_path / "report.html").read_text()


def test_format_2():
    later, domain = STORED.with_name("2"), um.load_domain(STORED.with_name("2") / "store")
    assert np.array_equal(list(domain.read([0, 30, 55])), images())
    for method, expected in json.loads((later / "expected.json").read_text()).items():
        model = um.FewShotClassifier.load(later / f"classifier-{method}.pt", backbone=teacher())
        assert model.bit_depth == 12
        assert_close(model.predict_proba(images()), expected, 1e-4)


def test_results_with_a_checksum(tmp_path):
    assert "mokd took no step" in um.report(STORED / "results-with-checksum.json", tmp_path / "report.html").read_text()


def nearest_example(features, labels):
    return lambda query: torch.stack([-torch.cdist(query, features[labels == label]).amin(1) for label in range(3)], 1)


@pytest.mark.usefixtures("on_the_cpu")
def test_checkpoints_with_states_and_classifiers_of_format_3():
    later, expected = STORED.with_name("3"), json.loads((STORED.with_name("3") / "expected.json").read_text())
    examples, labels = list(um.load_domain(STORED / "store").read([0, 1, 30, 31, 55, 54])), list("aabbcc")
    backbones = {
        "alfa": um.load_backbone(STORED.with_name("2") / "alfa.pt", network=small_network()),
        "urt": STORED.with_name("2") / "urt.pt",
    }
    for method, backbone in backbones.items():
        model = um.FewShotClassifier(backbone, method).fit(examples, labels)
        assert_close(model.predict_proba(images()), expected[method], 1e-4)
    model = um.FewShotClassifier.load(later / "classifier-alfa.pt", backbones["alfa"])
    assert_close(model.predict_proba(images()), expected["alfa"], 1e-4)
    model = um.FewShotClassifier.load(
        later / "classifier-own.pt", [teacher(), backbones["alfa"]], method=nearest_example
    )
    assert_close(model.predict_proba(images()), expected["own"], 1e-4)


def staged_network():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict({f"layer{number}": nn.Conv2d(3, 3, 2) for number in (2, 3, 4)}))


def test_classifiers_of_format_4_and_feature_classifiers_of_format_1():
    later, expected = STORED.with_name("4"), json.loads((STORED.with_name("4") / "expected.json").read_text())
    model = um.FewShotClassifier.load(later / "classifier-auto.pt", staged_network())
    assert_close(model.predict_proba(images()), expected["auto"], 1e-4)
    assert_close(model.familiarity(images()), expected["familiarity"], 1e-3)
    assert model.add(images()[:1], ["d"]).review().counts == [2, 2, 2, 1]
    features = um.FeatureClassifier.load(STORED / "feature-classifier.pt")
    assert_close(features.predict_proba(np.eye(4)), expected["features"], 1e-4)


def test_classifiers_of_format_5_and_feature_classifiers_of_format_2():
    expected = json.loads((STORED.with_name("4") / "expected.json").read_text())
    model = um.FewShotClassifier.load(STORED.with_name("5") / "classifier-auto.pt", staged_network())
    assert_close(model.predict_proba(images()), expected["auto"], 1e-4)
    assert_close(model.familiarity(images()), expected["familiarity"], 1e-3)
    assert model.add(images()[:1], ["d"]).review().counts == [2, 2, 2, 1]
    features = um.FeatureClassifier.load(STORED.with_name("2") / "feature-classifier.pt")
    assert_close(features.predict_proba(np.eye(4)), expected["features"], 1e-4)


def test_classifiers_of_format_6_and_text_classifiers_of_format_1(monkeypatch):
    later, expected = STORED.with_name("6"), json.loads((STORED.with_name("6") / "expected.json").read_text())
    named, several = (
        um.FewShotClassifier.load(later / f"classifier-{name}.pt", staged_network())
        for name in ("names", "multi-label")
    )
    assert_close(named.predict_proba(images()), expected["names"], 1e-4)
    assert_close(named.familiarity(images()), expected["familiarity"], 1e-3)
    assert named.add(images()[:1], ["d"]).review().counts == [2, 2, 2, 1]
    assert_close(several.predict_proba(images()), expected["multi-label"], 1e-4)
    assert_close(several.thresholds_, expected["thresholds"], 1e-4)
    assert several.remove(classes=["b"]).review().counts == [3]
    use_bag_of_words(monkeypatch)
    texts = um.TextClassifier.load(STORED / "text-classifier.pt")
    assert_close(texts.predict_proba(["red pear", "blue van"]), expected["texts"], 1e-4)
    assert texts.review().examples[0].name == "red apple"


@pytest.mark.parametrize("again", [False, True], ids=["converted", "and pickled again"])
def test_pickles_that_name_the_old_modules(again):
    expected = [json.loads((STORED.with_name(number) / "expected.json").read_text()) for number in "34"]
    found = um.load_old_pickle(STORED.with_name("4") / "classifiers.pickle")
    found = pickle.loads(pickle.dumps(found)) if again else found
    assert_close(found["alfa"].predict_proba(images()), expected[0]["alfa"], 1e-4)
    assert_close(found["auto"].predict_proba(images()), expected[1]["auto"], 1e-4)
    assert_close(found["auto"].familiarity(images()), expected[1]["familiarity"], 1e-3)
    assert found["auto"].add(images()[:1], ["d"]).review().counts == [2, 2, 2, 1]
    assert_close(found["features"].predict_proba(np.eye(4)), expected[1]["features"], 1e-4)


class UnseededGuess:
    def __init__(self, features, labels):
        self.weight = torch.randn(features.shape[1], 3)

    def __call__(self, query):
        return query.float() @ self.weight.to(query.device)


@pytest.mark.parametrize("method", ["auto", "mokd:gamma=1", "tsa:steps=1", UnseededGuess])
@pytest.mark.parametrize("backbone", [lambda: STORED / "conv4.pt", staged_network], ids=["stored", "own"])
def test_a_pickle_names_no_private_module(backbone, method):
    if backbone is staged_network and method == "tsa:steps=1":
        method = "finetune:steps=1"
    blank = pickle.loads(pickle.dumps(um.FewShotClassifier(backbone(), method, image_size=12, batch_size=2)))
    pairs = [(blank.fit(images(), list("abc")), images())]
    if not blank.method.needs_images:
        pairs.append((um.FeatureClassifier(method).fit(np.eye(3), list("abc")), np.eye(3)))
    for model, queries in pairs:
        pickled = pickle.dumps(model)
        assert b"url_models." not in pickled and blank.batch_size == 2
        np.testing.assert_array_equal(pickle.loads(pickled).predict_proba(queries), model.predict_proba(queries))


def test_classifiers_of_format_7_with_their_kin(monkeypatch):
    later, expected = STORED.with_name("7"), json.loads((STORED.with_name("7") / "expected.json").read_text())
    use_bag_of_words(monkeypatch)
    found = {
        "images": (um.FewShotClassifier.load(later / "classifier.pt", staged_network()), images()),
        "texts": (um.load_classifier(later / "text-classifier.pt"), ["red pear", "blue van"]),
        "features": (um.FeatureClassifier.load(later / "feature-classifier.pt"), np.eye(4)),
    }
    for name, (model, queries) in found.items():
        assert_close(model.predict_proba(queries), expected[name]["probabilities"], 1e-4)
        assert_close(model.familiarity(queries), expected[name]["familiarity"], 1e-3)
        assert model.estimate_.untested == ["c"]
    assert len(found["texts"][0]._fit.examples.overruled) == 1


def linear_network():
    network = nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(12, 6), nn.Tanh(), nn.Linear(6, 6))
    for weight in network.parameters():
        weight.data = (torch.arange(weight.numel()) * 7 % 11 / 8 - 0.625).view(weight.shape)
    return network


def test_a_classifier_of_format_7_with_adapters():
    later = STORED.with_name("7")
    model = um.FewShotClassifier.load(later / "classifier-lora.pt", linear_network())
    assert_close(model.predict_proba(images()), json.loads((later / "expected.json").read_text())["lora"], 1e-4)


def test_recalls():
    recall = json.loads((STORED / "retrieval.json").read_text())["domains"]["tiny"]["recall"]
    last_row = um.format_results(STORED / "retrieval.json").splitlines()[-1]
    assert [cell.strip() for cell in last_row.split("|")[2:-1]] == [f"{value:.1f}" for value in recall.values()]
