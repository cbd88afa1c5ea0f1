"""A caller's own Method, function or estimator works wherever ours do."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace
from typing import ClassVar

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.neighbors import NearestCentroid
from torch import nn

import url_models as um
from tests.helpers import assert_close
from tests.models.helpers import SMALL, logged

HERE = __name__


class Distances(um.Method):
    power: float = 2.0
    shift: float = 0.0

    def fit(self, task):
        return lambda query: self.shift - torch.cdist(query, task.means(), self.power)


@dataclass
class Stretched(um.Scorer):
    means: torch.Tensor
    stretch: torch.Tensor

    def __call__(self, query):
        return -torch.cdist(query * self.stretch, self.means * self.stretch)


class Metric(um.Method):
    """Learns a weight for each feature."""

    name = "metric"
    training: ClassVar = {"optimiser": "adam", "lr": 0.02, "tasks": 2}
    start: float = 0.01

    def new_state(self, backbones):
        return nn.ParameterList([torch.full((backbones[0].width(),), self.start)])

    def fit(self, task):
        return Stretched(task.means(), self.state[0])


class EndToEnd(Distances):
    training: ClassVar = {"optimiser": "adam"}
    trains_backbone = True


def centroids(features, labels, shrink=None):
    return NearestCentroid(shrink_threshold=shrink).fit(features, labels)


def test_all_kinds_agree_in_fit_head(task):
    x, labels, query, _ = task
    expected = NearestCentroid().fit(x, labels).predict(query).tolist()
    texts = [
        f"{HERE}:Distances:shift=-1",
        f"{HERE}:centroids",
        "sklearn.neighbors:NearestCentroid",
        "protonet-euclidean",
    ]
    for method in (Distances, Distances(shift=-3), centroids, NearestCentroid(), NearestCentroid, *texts):
        assert um.fit_head(x, labels, method).predict(query).tolist() == expected


@pytest.mark.parametrize("classes", [2, 4])
def test_an_estimators_own_scores_are_used(classes):
    x, labels, estimator = torch.randn(24, 5).double(), torch.arange(24) % classes, LogisticRegression()
    head = um.fit_head(x, labels, estimator, C=0.1)
    assert_close(head.predict_proba(x), LogisticRegression(C=0.1).fit(x, labels).predict_proba(x), 1e-9)
    assert estimator.C == 1 and not hasattr(estimator, "coef_")
    ridge = um.fit_head(x, labels, "sklearn.linear_model:RidgeClassifier:alpha=30:fit_intercept=false")
    assert ridge.predict(x).tolist() == RidgeClassifier(30, fit_intercept=False).fit(x, labels).predict(x).tolist()


def test_evaluate_keys_them_by_name_and_options(folders, teachers):
    methods = [Distances(), Distances(power=1), centroids, NearestCentroid(), f"{HERE}:Distances:power=1"]
    found = um.evaluate(teachers[0], folders[1], methods, episodes=3)["domains"]["beta"]
    assert list(found) == ["Distances", "Distances:power=1.0", "centroids", "NearestCentroid", methods[-1]]
    assert found["Distances"]["episodes"] == found["centroids"]["episodes"] == found["NearestCentroid"]["episodes"]
    configured = um.evaluate(teachers[0], folders[1], Distances, episodes=3, config={"Distances": {"power": 1}})
    assert configured["domains"]["beta"]["Distances"] == found["Distances:power=1.0"] == found[methods[-1]]


@pytest.mark.parametrize(
    "method", [Distances(power=1), centroids, LogisticRegression()], ids=["method", "function", "estimator"]
)
def test_a_classifier_is_fitted_again_at_loading(folders, teachers, tmp_path, method):
    model = um.FewShotClassifier(teachers, method).fit(folders[0] / "val")
    model.save(tmp_path / "model.pt")
    assert model.estimate_.accuracy > 60 and torch.load(tmp_path / "model.pt", weights_only=True)["method"]["own"]
    again = um.FewShotClassifier.load(
        tmp_path / "model.pt", method=Distances if isinstance(method, um.Method) else method
    )
    assert_close(again.predict_proba(folders[0] / "test"), model.predict_proba(folders[0] / "test"), 1e-6)
    with pytest.raises(um.UserError, match="your own method"):
        um.FewShotClassifier.load(tmp_path / "model.pt")
    with pytest.raises(um.UserError, match="Give the same method"):
        um.FewShotClassifier.load(tmp_path / "model.pt", method=RidgeClassifier())


def test_a_functions_options_are_stored_and_configured(folders, teachers, tmp_path):
    model = um.FewShotClassifier(teachers[0], LogisticRegression(), C=0.001).fit(folders[0] / "val")
    model.save(tmp_path / "model.pt")
    again = um.FewShotClassifier.load(tmp_path / "model.pt", method=LogisticRegression())
    assert_close(again.predict_proba(folders[0] / "test"), model.predict_proba(folders[0] / "test"), 1e-6)
    results = um.evaluate(
        teachers[0], folders[1], centroids, episodes=1, curves=True, config={"centroids": {"shrink": 0.1}}
    )
    assert results["domains"]["beta"]["centroids"]["options"] == {"shrink": 0.1}


def test_one_with_learned_state_on_the_command_line(folders, teachers, tmp_path, command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [folder for folder in sys.path if folder])
    (tmp_path / "my_methods.py").write_text(f"from {HERE} import Metric\n")
    method, data = "my_methods:Metric", ["--data", folders[0]]
    command(
        "train", *data, "--backbone", teachers[0], "--method", f"{method}:start=0.02", "--steps", 40, "--out", "run"
    )
    first, *_, last = logged(tmp_path / "run").values()
    assert last < first / 2 and um.load_backbone("run").states["metric"]["options"] == {"start": 0.02}
    assert method in command("evaluate", *data, "--backbone", "run", "--methods", method, "--episodes", 2)
    command("fit", folders[0] / "val", "--backbone", "run", "--method", method, "--out", "model.pt")
    assert "--method module:name" in command("predict", "model.pt", folders[0] / "val", fails=True)
    command("predict", "model.pt", folders[0] / "val", "--method", method)
    assert (tmp_path / "predictions.csv").read_text().splitlines()[1].split(",")[1] == "alpha-val0"
    assert "train --method metric" in command(
        "evaluate", *data, "--backbone", teachers[0], "--methods", method, fails=True
    )


def test_one_that_trains_the_backbone(folders, tmp_path):
    um.train(folders, tmp_path, method=EndToEnd, **SMALL | {"steps": 12, "log_every": 4})
    first, *_, last = logged(tmp_path).values()
    assert last < first


def test_an_exception_names_the_domain_and_episode(folders, teachers):
    class Failing(um.Method):
        calls: ClassVar = []

        def fit(self, task):
            self.calls.append(1 / (2 - len(self.calls)))
            return um.Centroids(task.means())

    with pytest.raises(ZeroDivisionError) as caught:
        um.evaluate(teachers[0], folders[1], Failing, episodes=4)
    assert caught.value.__notes__ == ["This was in episode 2 of beta Failing."]


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("no_such_module:Thing", "Can't import"),
        (f"{HERE}:Absent", "Can't import"),
        (f"{HERE}:HERE", "Can't use"),
        (f"{HERE}:Distances:powr=1", "Did you mean 'power'"),
        (f"{HERE}:centroids:size=1", "unexpected keyword"),
        (um.Method, "has no `fit`"),
        (lambda features, labels: None, "must give a function"),
        (lambda features, labels: SimpleNamespace(predict=lambda query: np.zeros(1)), "one label for each"),
    ],
    ids=lambda value: value if isinstance(value, str) else "object",
)
def test_mistakes_are_named(task, method, message):
    with pytest.raises(um.UserError, match=message):
        um.fit_head(*task[:2], method).predict(task[2])
