"""Several labels for an example, or none."""

import csv
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, strategies
from PIL import Image
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import average_precision_score
from torch.nn import functional

import url_models as um
from tests.helpers import assert_close
from url_models.classifier.fit.estimate import cross_validate
from url_models.classifier.labels.targets import SeveralLabels
from url_models.methods.auto import multi_label
from url_models.methods.auto.multi_label import MultiLabel, Regression, best_thresholds


@pytest.mark.parametrize(("count", "cells"), [(6, 1), (6, 9), (30, 9)])
def test_left_out_scores_are_those_of_refitting_scikit_learns_ridge(count, cells):
    rows, labels = torch.randn(count, 8 * cells).double(), torch.rand(count, 3) < 0.4
    units = functional.normalize(rows.view(count, 8, cells).mT, dim=2).numpy()
    means, expected = units.mean(1), []
    for row in range(count):
        others = np.arange(count) != row
        ridge = Ridge(0.3 * means.var(0).sum()).fit(means[others], labels[others].double())
        expected.append(((units[row] - means[others].mean(0)) @ ridge.coef_.T).max(0))
    assert_close(Regression(um.Task(rows, labels, 3), 0, 8 * cells, cells).left_out_scores(), np.array(expected), 1e-8)


def scenes(objects, count):
    """Each of nine cells has a background, and each label's object is in one of them, a third of the time."""
    labels, cells = torch.rand(count, len(objects)) < 0.3, torch.randn(count, 9, objects.shape[1])
    for label, present in enumerate(labels.T):
        cells[present, torch.randint(9, (int(present.sum()),))] += objects[label]
    rows = torch.cat([cells.mean(1), torch.randn(count, 5), cells.mT.flatten(1)], 1)
    return um.Task(rows, labels, len(objects), views=(1, 1, 1, 1, 1, 9 * objects.shape[1]))


def test_it_beats_one_against_the_rest_and_is_calibrated():
    objects = 1.2 * torch.randn(6, 48)
    task, test = scenes(objects, 80), scenes(objects, 2000)
    probabilities = MultiLabel().fit(task)(test.features).sigmoid()
    logistic = [
        LogisticRegression(C=10).fit(task.features[:, :48], own).decision_function(test.features[:, :48])
        for own in task.labels.T
    ]
    ours, theirs = (average_precision_score(test.labels, scores) for scores in (probabilities, np.stack(logistic, 1)))
    assert ours > theirs + 0.05
    for band in (probabilities < 0.2, (probabilities - 0.5).abs() <= 0.3, probabilities > 0.8):
        assert abs(probabilities[band].mean() - test.labels[band].float().mean()) < 0.08


def test_many_labels_are_calibrated_on_few_rows_as_on_all(monkeypatch):
    truth = torch.rand(1200, 100) < torch.logspace(-2.5, -0.5, 100)
    rows, fitted = truth.float() @ torch.randn(100, 64) + 2 * torch.randn(1200, 64), []
    for stand_ins in (0, 10**9):
        monkeypatch.setattr(multi_label, "_STAND_INS_OF_ALL_LABELS", stand_ins)
        fitted.append(MultiLabel().fit(um.Task(rows[:1000], truth[:1000], 100))(rows[1000:]).sigmoid())
        chosen, weights = multi_label._stand_ins(rows[:, :1].T.expand(100, -1).double(), truth.T.double())
        assert (weights * truth.T.gather(1, chosen)).sum(1).tolist() == truth.sum(0).tolist()
        assert (weights.sum(1) == 1200).all() and (stand_ins or chosen.shape[1] <= 192)
    assert (fitted[0] - fitted[1]).abs().max() < 0.01


def test_labels_that_cannot_be_foreseen_get_about_their_base_rates():
    rows, labels = torch.randn(2060, 32), torch.rand(60, 8) < 0.2
    probabilities = MultiLabel().fit(um.Task(rows[:60], labels, 8))(rows[60:]).sigmoid()
    assert (probabilities - labels.float().mean(0)).abs().mean() < 0.06


def test_a_common_label_that_cannot_be_foreseen_is_not_given_to_everything():
    rows, labels = torch.randn(1090, 32), torch.rand(90, 6) < 0.33
    scorer = MultiLabel().fit(um.Task(rows[:90], labels, 6))
    assert (scorer(rows[90:]).sigmoid() >= scorer.thresholds).float().mean() < 0.2


def test_labels_that_come_in_turn_are_spread_over_the_folds():
    labels = torch.eye(5, dtype=torch.bool).repeat(8, 1)
    assert (
        cross_validate(
            MultiLabel(), um.Task(labels + 0.1 * torch.randn(40, 5), labels, 5), SeveralLabels(), range(5)
        ).accuracy
        > 90
    )


@given(strategies.lists(strategies.floats(0.01, 0.99), min_size=2, max_size=20))
def test_no_other_threshold_has_a_greater_expected_f1(values):
    probabilities = torch.tensor(values, dtype=torch.float64)

    def f1(threshold):
        given = probabilities >= threshold
        return 2 * probabilities[given].sum() / (given.sum() + probabilities.sum())

    least = np.clip(1.4 * np.mean(values), 0.25, 0.5)
    best = max(f1(value) for value in [least, *values] if value >= least)
    assert f1(best_thresholds(probabilities[None])) >= best - 1e-9


@pytest.fixture
def table(tmp_path, monkeypatch):
    """Grey images, with a corner that is red, blue, both or neither."""
    monkeypatch.chdir(tmp_path)
    Path("images").mkdir()
    draws, lines, lists = np.random.default_rng(0), ["path,label"], []
    for number in range(32):
        pixels = draws.integers(40, 215, (12, 12, 3), np.uint8)
        lists.append(["blue"] * (number % 2) + ["red"] * (number // 2 % 2))
        pixels[:6, :6] = (0, 0, 255) if "blue" in lists[-1] else pixels[:6, :6]
        pixels[6:, 6:] = (255, 0, 0) if "red" in lists[-1] else pixels[6:, 6:]
        Image.fromarray(pixels).save(f"images/{number:02d}.png")
        lines += [f"images/{number:02d}.png,{label}" for label in lists[-1] or [""]] * (number < 24)
    Path("labels.csv").write_text("\n".join(lines))
    return sorted(Path("images").iterdir()), lists


def test_from_lists_or_a_table_to_a_file_and_an_export(teachers, table):
    files, lists = table
    model = um.FewShotClassifier(teachers[0]).fit(files[:24], lists[:24])
    expected = model.predict_proba(files[24:])
    assert model.predict(files[24:]) == lists[24:] and model.predict([]) == [] and model.estimate_.tested == 24
    assert model.score(files[24:], [[], ["blue"], ["red"], ["red"]] * 2) == 0.75
    assert ((expected >= model.thresholds_) == [["blue" in own, "red" in own] for own in lists[24:]]).all()

    model.save("model.pt")
    for other in (
        um.FewShotClassifier.load("model.pt"),
        pickle.loads(pickle.dumps(model)),
        um.FewShotClassifier(teachers[0]).fit("labels.csv", multi_label=True),
        um.FewShotClassifier(teachers[0]).fit(files[:8], lists[:8]).add(files[8:24], lists[8:24]),
        um.FewShotClassifier(teachers[0]).fit(files, lists).remove(files[24:]),
    ):
        np.testing.assert_allclose(other.predict_proba(files[24:]), expected, atol=1e-4)
    program = torch.export.load(model.export("model.pt2"), extra_files=(extra := {"thresholds": ""}))
    assert_close(program.module()(torch.from_numpy(np.stack(list(map(Image.open, files[24:])))))[0], expected, 1e-3)
    assert json.loads(extra["thresholds"]) == model.thresholds_.tolist()
    assert model.remove(classes="red").predict(files[24:28]) == [[], ["blue"]] * 2


def test_review_finds_a_missing_label(teachers, table):
    files, lists = table
    review = um.FewShotClassifier(teachers[0]).fit(files[:24], [*lists[:3], ["red"], *lists[4:24]]).review(files[20:])
    (wrong,) = review.wrong_labels
    assert (wrong.name, wrong.label, wrong.predicted) == ("images/03.png", ["red"], ["blue", "red"])
    assert review.counts == [11, 12] and len(review.to_label) == 8 and review.save("review.html").exists()


def test_the_commands(teachers, table, command):
    common = "--backbone", teachers[0], "--out", "model.pt"
    assert "or fit with --multi-label" in command("fit", "labels.csv", *common, fails=True)
    assert "every label right: 100%" in command("fit", "labels.csv", "--multi-label", *common)
    command("predict", "model.pt", *table[0][24:28], "--copy-to", "sorted")
    rows = [
        (row["path"][-6:-4], row["label"]) for row in csv.DictReader(Path("predictions.csv").read_text().splitlines())
    ]
    assert rows == [("24", ""), ("25", "blue"), ("26", "red"), ("27", "blue"), ("27", "red")]
    assert "100.0%" in (printed := command("score", "model.pt", "sorted")) and "; 3 images" in printed
    assert "27 examples" in command("add", "model.pt", "sorted", "--out", "other.pt")
    assert "28 examples" in command("add", "model.pt", "predictions.csv", "--out", "model.pt")
    assert "there is no unknown" in command("predict", "model.pt", "images", "--unknown", "x", fails=True)
    Path("joined.csv").write_text("path,label\nimages/00.png,\nimages/03.png,blue;red\n")
    assert "'blue;red', which may be several" in command("fit", "joined.csv", "--multi-label", *common, fails=True)


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([[], [], []], {}, "No example has a label"),
        ([["a"], ["a", "b"], ["a"]], {}, "Every example has the label 'a'"),
        ([[0, 1, 0], [1, 0, 0], [0, 0, 1]], {}, "not a matrix"),
        (np.eye(3), {"multi_label": True}, "not a matrix"),
        ([["a"], [None], []], {}, "missing"),
        ([["a"], []], {}, "each of the 3 examples"),
        ([["a"], ["b"], []], {"unlabelled": "images"}, "examples alone"),
    ],
)
def test_bad_labels(teachers, table, labels, options, message):
    with pytest.raises(um.UserError, match=message):
        um.FewShotClassifier(teachers[0]).fit(table[0][:3], labels, **options)


def test_the_fewest_examples_and_what_cannot_take_several_labels(teachers, table):
    files, lists = table
    model = um.FewShotClassifier(teachers[0]).fit(files[:2], [[], [7]])
    assert model.predict(files[:2]) == [[], [7]] and model.estimate_ is None and not model.review().wrong_labels
    with pytest.raises(um.UserError, match="auto or whitened, but it is ncc"):
        um.FewShotClassifier(teachers[0], "ncc").fit(files, lists)
    with pytest.raises(um.UserError, match="one label to each"):
        model.fit(files[:2], ["a", "b"]).add(files[2:4], lists[2:4])


def test_any_embeddings_take_several_labels(tmp_path):
    draws, names = np.random.default_rng(0), np.array(list("abc"))
    table = draws.random((80, 3)) < 0.4
    rows, lists = (
        table @ draws.normal(size=(3, 20)) + 0.1 * draws.normal(size=(80, 20)),
        [list(names[own]) for own in table],
    )
    model = um.FeatureClassifier().fit(rows[:50], lists[:50])
    assert (
        model.score(rows[50:], lists[50:]) > 0.9 and model.estimate_.accuracy > 90 and model.thresholds_.shape == (3,)
    )
    assert model.score(rows[50:54], [*lists[50:53], [*lists[53], "d"]]) == 0.75
    model.save(tmp_path / "model.pt")
    assert um.FeatureClassifier.load(tmp_path / "model.pt").predict(rows[50:]) == model.predict(rows[50:])
    with pytest.raises(um.UserError, match="auto or whitened"):
        um.FeatureClassifier("ncc").fit(rows, lists)
