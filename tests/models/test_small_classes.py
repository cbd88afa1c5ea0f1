"""Small classes are told the truth: by the estimate, by `unknown`, and beside near-duplicates."""

import pickle

import numpy as np
import pytest

import url_models as um
from tests.models.stand_ins import use_bag_of_words


def task(draws, sizes, noise):
    """A fitted classifier, and 60 new rows of each class with their labels."""
    centres, labels = draws.normal(size=(len(sizes), 64)), np.repeat(range(len(sizes)), sizes)
    truth = np.repeat(range(len(sizes)), 60)
    rows, new = (centres[own] + noise * draws.normal(size=(len(own), 64)) for own in (labels, truth))
    return um.FeatureClassifier().fit(rows, labels), new, truth


@pytest.mark.parametrize("noise", [1.4, 2.2])
def test_the_interval_holds_at_two_examples(noise):
    draws = np.random.default_rng(0)
    found = [
        (model.estimate_, 100 * model.score(*new)) for model, *new in (task(draws, [2] * 10, noise) for _ in range(30))
    ]
    assert np.mean([estimate.low <= actual <= estimate.high for estimate, actual in found]) >= 0.9
    assert abs(np.mean([estimate.accuracy - actual for estimate, actual in found])) < 8


def test_untested_classes_are_named_and_widen_the_interval(tmp_path):
    model, *new = task(np.random.default_rng(0), [20, 20, 1, 1, 1], 1.6)
    model.save(tmp_path / "model.pt")
    for own in (model, pickle.loads(pickle.dumps(model)), um.FeatureClassifier.load(tmp_path / "model.pt")):
        estimate = pickle.loads(pickle.dumps(own.estimate_))
        assert estimate.untested == [2, 3, 4] and "untested=[2, 3, 4]" in repr(estimate) and estimate.recall[0] > 80
        assert estimate.low < 100 * model.score(*new) < estimate.high


def test_a_lone_example_does_not_make_its_class_unknown():
    draws, refused = np.random.default_rng(0), []
    for _ in range(10):
        model, new, truth = task(draws, [12, 12, 12, 1, 1], 1.0)
        refused.append(np.mean(model.predict(new[truth > 2], unknown=-1) == -1))
    assert np.mean(refused) < 0.08
    assert np.mean(model.predict(1.4 * draws.normal(size=(200, 64)), unknown=-1) == -1) > 0.3


def test_replies_count_as_their_tickets(monkeypatch, command, tmp_path):
    monkeypatch.chdir(tmp_path)
    use_bag_of_words(monkeypatch)
    tickets = [f"ticket{number} about{number}" for number in range(12)]
    model = um.TextClassifier().fit([*tickets, *(f"RE: Fwd: {ticket}" for ticket in tickets)], list("ab") * 12)
    assert model.estimate_.tested == 12 and model.estimate_.accuracy < 80
    model.save("model.pt")
    (tmp_path / "more.csv").write_text("text,label\nalone,lone")
    printed = command("add", "model.pt", "more.csv", "--out", "model.pt")
    assert "Recall, lowest first" in printed and "2 different texts: lone" in printed
