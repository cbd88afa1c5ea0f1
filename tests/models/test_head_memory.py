"""A head's memory follows its features, and not the square of its classes or width."""

import sys

import pytest
import torch

import url_models as um
from scripts.head_memory import HEADS, Job, added_megabytes
from tests.helpers import assert_close
from url_models.methods.auto import whitening


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("head", HEADS)
def test_1200_classes(head):
    assert added_megabytes(head, Job(1200, 3, 64, 900)) < 400


@pytest.mark.parametrize("head", ["auto", "ncc", "svm"])
def test_working_in_parts_changes_nothing(task, monkeypatch, head):
    x, labels, query, _ = task
    expected = um.fit_head(x, labels, head).logits(query)
    monkeypatch.setattr("url_models.methods.task.ENTRIES_AT_ONCE", 1)
    monkeypatch.setattr("url_models.methods.task._QUERIES_AT_ONCE", 7)
    monkeypatch.setattr(whitening, "ENTRIES_AT_ONCE", 8 * 4 * 5)
    assert_close(um.fit_head(x, labels, head).logits(query), expected, 1e-10)


def test_mahalanobis_with_more_features_than_examples():
    x, query, labels = torch.randn(9, 40).double() + 3, torch.randn(5, 40).double(), torch.arange(9) % 3
    columns = []
    for rows in (x[labels == label] for label in range(3)):
        offsets, covariance = query - rows.mean(0), 0.75 * rows.T.cov() + 0.25 * x.T.cov() + torch.eye(40)
        columns.append(-(offsets @ covariance.inverse() * offsets).sum(1))
    assert_close(um.fit_head(x, labels, "mahalanobis").logits(query), torch.stack(columns, 1), 1e-10)
