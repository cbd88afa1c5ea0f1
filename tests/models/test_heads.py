import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import linear_model, neighbors, pipeline, preprocessing, svm
from torch.nn import functional

import fastkernels as fk
import url_models as um
from tests.helpers import assert_close, assert_summary, golden_task
from url_models.methods.auto import whitening
from url_models.methods.parsing import as_method
from url_models.methods.task import Task

HEADS = [
    "auto",
    "ncc",
    "pa",
    "mokd",
    "mokd:search=both:kernel=imq",
    "ssl-hsic",
    "mahalanobis",
    "logistic",
    "svm",
    "knn",
]


def test_golden_heads(golden, device):
    for case in golden("kernels")["tasks"]:
        x, labels = (tensor.to(device) for tensor in golden_task(case))
        for key, method in (("mokd_rbf", "mokd"), ("mokd_imq", "mokd:kernel=imq"), ("pa", "pa")):
            options = {name: value for name, value in case[key].items() if name in ("lr", "gamma", "weight_decay")}
            weight = um.fit_head(x, labels, method, **options).weight.cpu()
            assert_summary(weight - torch.eye(case["d"]), case[key]["weight_minus_identity"], 1e-8)


def test_searching_both_scales():
    x, labels = torch.randn(60, 40, dtype=torch.float64), torch.arange(60) % 3
    x[:, 0] += 2 * labels
    z = functional.normalize(x)
    scales = {"scale_zy": fk.search_bandwidth(z, labels).scale, "scale_zz": fk.search_bandwidth(z, z).scale}
    assert scales["scale_zy"] != scales["scale_zz"]
    assert_close(
        um.fit_head(x, labels, "mokd", search="both").weight, fk.fit_projection(x, labels, **scales).weight, 1e-12
    )


@pytest.mark.parametrize("method", HEADS)
@pytest.mark.parametrize("counts", [(1, 1), (1, 1, 1, 1, 1), (2, 1), (30, 1, 2)])
def test_any_support_set_and_labels(method, counts, device):
    names = np.array(["zebra", "ant", "Émile", "10", "9"])[: len(counts)]
    centres = 4 * torch.eye(8, device=device)[: len(counts)]
    x = centres.repeat_interleave(torch.tensor(counts, device=device), 0)
    with torch.inference_mode():
        head = um.fit_head(x + 0.01 * torch.rand_like(x) * (x > 0), names.repeat(counts).tolist(), method)
    assert head.predict(centres).tolist() == names.tolist()
    assert_close(head.logits(centres[:1]), head.logits(centres)[:1], 1e-5)


def test_nothing_to_learn_leaves_the_identity():
    for labels in ([0, 1, 1], [0, 1, 2, 3, 4]):
        head = um.fit_head(torch.randn(len(labels), 6), labels, "mokd", weight_decay=0.25)
        assert torch.equal(head.weight, torch.eye(6))


@pytest.mark.filterwarnings("error::FutureWarning")
@pytest.mark.parametrize("two_classes", [False, True])
def test_against_scikit_learn(task, two_classes):
    x, labels, query, _ = task
    labels = (labels > 8).long() if two_classes else labels
    no_penalty = {"alpha": 0} if hasattr(linear_model.LogisticRegression(), "alpha") else {"C": np.inf}
    models = {
        "logistic": linear_model.LogisticRegression(**no_penalty, max_iter=1000),
        "svm": pipeline.make_pipeline(preprocessing.StandardScaler(), svm.SVC(kernel="linear", break_ties=True)),
        "knn": neighbors.KNeighborsClassifier(1, metric="cosine"),
    }
    for method, model in models.items():
        assert um.fit_head(x, labels, method).predict(query).tolist() == model.fit(x, labels).predict(query).tolist()
    assert_close(um.fit_head(x, labels, "logistic").predict_proba(query), models["logistic"].predict_proba(query), 1e-8)


def test_mahalanobis_against_its_definition(task):
    x, labels, query, _ = task
    columns = []
    for rows in (x[labels == label] for label in labels.unique()):
        share, offsets = len(rows) / (len(rows) + 1), query - rows.mean(0)
        q = share * (rows.T.cov() if len(rows) > 1 else 0) + (1 - share) * x.T.cov() + torch.eye(12)
        columns.append(-(offsets @ q.inverse() * offsets).sum(1))
    assert_close(um.fit_head(x, labels, "mahalanobis").logits(query), torch.stack(columns, 1), 1e-10)


def test_sur_selects_the_teacher_that_knows(task):
    x, labels, query, truth = task
    support, queries = ([torch.randn(len(features), 3).double(), features] for features in (x, query))
    head = um.fit_head(support, labels, "sur")
    assert head.scorer.gates[1] > 2 * head.scorer.gates[0]
    assert (head.predict(queries) == truth).sum() > (
        um.fit_head(support, labels, "ncc").predict(queries) == truth
    ).sum()


def centred_means(task):
    return task.means() - task.means().sum(0) / (task.classes + 1)


def whitened_cosines(task, query, ridge):
    """By the definition, with a d×d inverse."""
    residuals = task.features - task.means()[task.labels]
    root = torch.linalg.cholesky((residuals.T @ residuals + ridge * torch.eye(query.shape[1]).double()).inverse())
    query = query - task.means().sum(0) / (task.classes + 1)
    return functional.normalize(query @ root) @ functional.normalize(centred_means(task) @ root).T


@given(st.lists(st.integers(2, 5), min_size=2, max_size=4), st.integers(2, 20))
def test_auto_leaves_one_out_exactly(counts, d):
    labels = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    task = Task(functional.normalize(torch.randn(len(labels), d, dtype=torch.float64)), labels, len(counts))
    task.features[0, 0] = -task.features[0, 0].abs()  # so that no root is taken
    scatter, ridge = whitening.Scatter.of_views([task])[0], torch.tensor([0.7], dtype=torch.float64)
    ours = scatter.left_out_cosines(ridge / scatter.trace)
    for row, kept in enumerate(~torch.eye(len(labels), dtype=torch.bool)):
        others = Task(task.features[kept], labels[kept], task.classes)
        assert_close(ours[:, row], whitened_cosines(others, task.features[row : row + 1], ridge), 1e-8)


def posterior_by_refitting(task, ridge, sharpnesses):
    """The log-likelihood of each sharpness, with each row that has a classmate left out in turn."""
    rows = (task.labels.bincount()[task.labels] > 1).nonzero()[:, 0]
    doubt, total = 1 / (len(rows) + 2), 0
    for row in rows:
        kept = torch.arange(len(task.labels)) != row
        cosines = whitened_cosines(task.rows(kept), task.features[row, None], ridge)
        logarithms = (sharpnesses[:, None] * cosines).log_softmax(1)
        total = total + (1 - doubt) * logarithms[:, task.labels[row]] + doubt * logarithms.mean(1)
    return total


@pytest.mark.parametrize("rooted", [False, True])
def test_auto_against_its_definition(task, rooted):
    x, labels, query, _ = task
    chosen, deviations = set(), (torch.arange(-2, 3).double(), 0.3 * torch.arange(-12, 13).double())
    ridges, sharpnesses = 0.35 * (0.7 * deviations[0]).exp(), 8 * (0.7 * deviations[1]).exp()
    for nuisance in (0, 10):  # one direction of strong noise, which a smaller ridge removes better
        noisy = x + nuisance * torch.randn(18, 1) * torch.eye(12)[0]
        head = um.fit_head(noisy.abs() if rooted else noisy, labels)
        unit, unit_query = (
            functional.normalize(features.abs().sqrt() if rooted else features) for features in (noisy, query)
        )
        numbered = Task(unit, labels.unique(return_inverse=True)[1], 4)
        trace = (unit - numbered.means()[numbered.labels]).square().sum() / (18 - 4)
        posterior = torch.stack([posterior_by_refitting(numbered, ridge * trace, sharpnesses) for ridge in ridges])
        posterior -= (deviations[0][:, None] ** 2 + deviations[1] ** 2) / 2
        chosen.add(best := int(posterior.logsumexp(1).argmax()))
        sharpness = (posterior[best].softmax(0) @ sharpnesses.log()).exp()
        gain = (1 + (9 / 8 + 5 / 4 + 3 / 2) / 18) ** 0.5  # for classes of 9, 5, 3 and 1
        expected = gain * sharpness * whitened_cosines(numbered, unit_query, ridges[best] * trace)
        assert_close(head.logits(query.abs() if rooted else query), expected, 1e-8)
    assert rooted or len(chosen) == 2


@pytest.mark.parametrize("spread", [0.0, 0.25, 0.5])
def test_auto_is_calibrated(spread):
    centres, labels = spread * torch.randn(5, 32), torch.arange(3000) % 5
    x = centres[labels] + torch.randn(3000, 32)
    confidence, predicted = um.fit_head(x[:200], labels[:200]).predict_proba(x[200:]).max(1)
    assert abs(confidence.mean() - (predicted == labels[200:]).float().mean()) < 0.08


def test_a_ragged_batch_equals_single_fits(task):
    x, labels, *_ = task
    tasks = [Task(x[:n], labels[:n].unique(return_inverse=True)[1], len(labels[:n].unique())) for n in (18, 3, 11)]
    for method in map(as_method, ("mokd", "pa")):
        for one, scorer in zip(tasks, method.fit_many(tasks), strict=True):
            assert_close(scorer(x), method.fit_many([one])[0](x), 1e-10)


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ("mokdd", "Did you mean 'mokd'"),
        ("mokd:gama=1", "Did you mean 'gamma'"),
        ("mokd:gamma", "as in mokd:gamma=1"),
        ("mokd:gamma=nan", "gamma must be at least 0"),
        ("pa:steps=1.5", "whole number"),
        ("mokd:search=all", "Choose from: one, both"),
        ("tsa", "needs images"),
        ("sur", "several backbones"),
    ],
)
def test_bad_methods(task, method, message):
    with pytest.raises(um.UserError, match=message):
        um.fit_head(*task[:2], method)


def test_bad_inputs(task):
    x, labels, *_ = task
    for arguments, message in [
        ((x, labels[1:]), "each of the 18"),
        ((x, 0 * labels), "2 classes"),
        ((x / 0, labels), "NaN"),
    ]:
        with pytest.raises(um.UserError, match=message):
            um.fit_head(*arguments)
    with pytest.raises(um.UserError, match="width"):
        um.fit_head(x, labels).predict(x[:, :5])
