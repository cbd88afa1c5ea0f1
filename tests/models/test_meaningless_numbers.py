"""A diverged fit is refused, a NaN gets no label, and a method that took no step says so."""

import math

import pytest
import torch

import url_models as um
from tests.models.test_heads import HEADS
from tests.models.test_stored_formats import STORED, teacher

DIVERGING = "finetune:lr=1e9:steps=3", "tsa:lr=1e9:adapter_lr=1e9:steps=9"


@pytest.mark.parametrize("method", DIVERGING)
def test_a_diverged_fit_is_refused(work, command, method):
    assert "diverged" in command(
        "fit", "data/val", "--backbone", "run", "--method", method, "--out", "new.pt", fails=True
    )
    with pytest.raises(um.UserError, match="diverged on episode 0 of data"):
        um.evaluate("run", "data", method, episodes=1, out="new.json")
    assert not list(work.glob("new*"))


@pytest.mark.parametrize("method", ["finetune:lr=1:steps=3", "pa:lr=1e9:weight_decay=1e9"])
def test_a_fit_that_ends_far_worse_draws_a_warning(work, method):
    with pytest.warns(UserWarning, match="rose from"):
        um.FewShotClassifier("run", method).fit("data/val")


def test_a_diverged_classifier_of_an_earlier_release_is_refused(work):
    content = torch.load(STORED / "classifier-mokd.pt")
    content["scorer"]["means"][0, 0] = math.nan
    torch.save(content, "model.pt")
    with pytest.raises(um.UserError, match="diverged"):
        um.FewShotClassifier.load("model.pt", teacher())


@pytest.mark.parametrize("method", HEADS)
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e200])
def test_a_nan_feature_gets_no_label(task, method, bad):
    x, labels, query, _ = task
    clean = (head := um.fit_head(x, labels, method)).predict_proba(query)
    query[3, 1] = x[0, 0] = bad
    found = head.predict_proba(query)
    assert found[3].isnan().all() and torch.equal(found[4:], clean[4:])
    with pytest.raises(um.UserError, match=r"get no label: 3\."):
        head.predict(query)
    with pytest.raises(um.UserError, match="in 1 of 18 rows"):
        um.fit_head(x, labels, method)


def test_nan_labels_are_refused():
    with pytest.raises(um.UserError, match="labels are NaN"):
        um.fit_head(torch.randn(4, 2), [0, 1, math.nan, math.nan])


def test_a_method_that_took_no_step_says_so(work):
    results = um.evaluate("run", "data", "ncc,pa,mokd,ssl-hsic,mokd:steps=0", episodes=3, protocol="1shot")
    assert [entry.get("without_steps") for entry in results["domains"]["data"].values()] == [None, None, 3, 3, None]
    told = "On data, mokd took no step, and so is ncc, in 3 of 3 episodes."
    assert told in um.format_results(results) and told in um.report(results, "report.html").read_text()
    with pytest.warns(UserWarning, match="mokd took no step"):
        um.fit_head(torch.randn(5, 3), range(5), "mokd")
