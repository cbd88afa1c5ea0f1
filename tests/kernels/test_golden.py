"""The papers' own values, from every set of kernels and from the reference."""

import pytest
import torch
from torch.nn.functional import normalize

import fastkernels as fk
from tests.helpers import assert_close, assert_summary, golden_pair, golden_task, with_gradients

PRECISIONS = pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-8), (torch.float32, 1e-4)])


def check_pair(case, dtype, tolerance):
    x, y = golden_pair(case, dtype)
    for name, function in {
        "cka_rbf": lambda x: fk.cka(x, y, unbiased=False, median_grad=False),
        "hsic_scale_half": lambda x: fk.hsic(x, y, scale=0.5, median_grad=False),
        "variance_scale_half": lambda x: fk.hsic_with_variance(x, y, scale=0.5, median_grad=False)[1],
    }.items():
        value, gradient = with_gradients(function, x)
        assert_close(value, case[name], tolerance)
        assert_summary(gradient, case[f"{name}_grad_x"], tolerance)
    assert_close(fk.cka(x, y, kernel="linear", unbiased=False), case["cka_linear"], tolerance)


def check_task(case, dtype, tolerance, fit=True):
    x, labels = golden_task(case, dtype)
    identity = torch.eye(case["d"])
    squares = [value**2 for value in fk.DEFAULT_SCALES]
    for kernel, sigma, scales in (("rbf", None, fk.DEFAULT_SCALES), ("imq", 1.0, squares)):
        expected = case[f"mokd_{kernel}"]
        search = fk.search_bandwidth(normalize(x), labels, kernel=kernel, sigma=sigma, scales=scales)
        assert_close(search.power, expected["power"], tolerance)
        assert fk.DEFAULT_SCALES[search.index] == expected["grid_value"]
        options = {"scale_zy": search.scale, "scale_zz": search.scale, "kernel": kernel, "sigma": sigma}
        first = fk.mokd_loss(normalize(x), labels, gamma=expected["gamma"], **options)
        assert_close(first, expected["first_loss"], tolerance)
        if fit:
            options |= {key: expected[key] for key in ("lr", "gamma", "weight_decay")}
            weight, losses = fk.fit_projection(x, labels, **options)
            assert_close(losses[[0, -1]], [expected["first_loss"], expected["last_loss"]], tolerance)
            assert_summary(weight - identity, expected["weight_minus_identity"], tolerance)
    if fit:
        weight = fk.fit_projection(x, labels, loss="centroid", lr=case["pa"]["lr"]).weight
        assert_summary(weight - identity, case["pa"]["weight_minus_identity"], tolerance)


@PRECISIONS
def test_pairs(target, tiles, golden, dtype, tolerance):
    for case in golden("kernels")["pairs"]:
        if target != "emulated-cuda" or case["n"] * case["dx"] < 50_000:  # test_largest_cases has the rest
            check_pair(case, dtype, tolerance)


@PRECISIONS
def test_tasks(target, golden, dtype, tolerance):
    for case in golden("kernels")["tasks"]:
        check_task(case, dtype, tolerance, fit=case["d"] < 512 or target not in ("emulated-cuda", "baseline"))


@pytest.mark.slow
def test_largest_cases(target, golden):
    for case in golden("kernels")["pairs"]:
        check_pair(case, torch.float32, 1e-4)
    check_task(golden("kernels")["tasks"][-1], torch.float32, 1e-4)


def test_reference(golden):
    with fk.use_backend("reference"):
        for case in golden("kernels")["pairs"]:
            check_pair(case, torch.float64, 1e-8)
        for case in golden("kernels")["tasks"]:
            check_task(case, torch.float64, 1e-8, fit=case["d"] < 512)
