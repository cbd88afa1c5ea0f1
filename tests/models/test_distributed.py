"""Two gloo processes under torchrun, against one process. This file is also the script that they run."""

import copy
import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastkernels as fk
import url_models as um
from tests.helpers import assert_close, related
from tests.models.helpers import SMALL, logged, smooth_network, trained_tensors

pytestmark = pytest.mark.slow
# Odd batches leave the ranks uneven, and one domain's adaptor falls out of use before the other's.
OPTIONS = {**SMALL, "batch_size": 7, "steps": 5, "freeze_batch_norm": True, "log_every": 1}
CONFIG = {"domains": {"alpha": {"anneal": 0.4}}}
ROWS = [[*range(3), *range(11, 18)], list(range(3, 11))]  # the second rank has none of the second problem


def run_everything(out, folders, teachers):
    um.distill(folders, teachers, out / "url", **OPTIONS | {"backbone": smooth_network()}, config=CONFIG)
    um.train(folders, out / "protonet", **OPTIONS | {"backbone": smooth_network()}, method="protonet")
    for method in ("alfa", "finetune-linear:steps=1"):  # three tasks leave the ranks uneven
        options = {"backbone": smooth_network(), "tasks": 3, "optimiser": "sgd", "lr": 0.01, "val_episodes": 1}
        um.train(folders, out / method, method=method, **OPTIONS | options | {"steps": 3})
    um.evaluate(teachers[0], folders, "ncc,mokd", episodes=70, batch_size=16, device="cpu", out=out / "results.json")


def cka_gradient(group):
    torch.manual_seed(0)
    (x, y), layer = related(18, 5, 3, torch.float64), nn.Linear(5, 4, dtype=torch.float64)
    if group is None:
        loss = fk.CKALoss()(layer(x), y, [11, 7])
    else:
        rows, model = ROWS[dist.get_rank()], nn.parallel.DistributedDataParallel(layer)
        loss = fk.CKALoss(group=group)(model(x[rows]), y[rows], [[3, 7], [8, 0]][dist.get_rank()])
    loss.backward()
    return loss.detach(), layer.weight.grad


def masked_gradient(group):
    torch.manual_seed(0)
    x, layer = torch.randn(5, 4, 3).double(), nn.Linear(3, 2, dtype=torch.float64)
    mask, own = torch.arange(4) < torch.tensor([4, 1, 2, 3, 2])[:, None], slice(None)
    if group is not None:
        own, layer = [slice(2), slice(2, 5)][dist.get_rank()], nn.parallel.DistributedDataParallel(layer)
    loss = fk.CKALoss(pool="tokens", group=group)([layer(x[own])] * 2, [x[own], x[own].tanh()], mask=mask[own])
    loss.backward()
    return loss.detach(), next(layer.parameters()).grad


def remembered_gradient(group):
    torch.manual_seed(0)
    (x, y), layer = related(18, 5, 3, torch.float64), nn.Linear(5, 4, dtype=torch.float64)
    loss, own = fk.CKALoss(memory=7, group=group), slice(None)
    if group is not None:
        own, layer = [slice(1), slice(1, 3)][dist.get_rank()], nn.parallel.DistributedDataParallel(layer)
    for some, others in zip(x.split(3), y.split(3), strict=True):
        (value := loss(layer(some[own]), others[own])).backward()
    return value.detach(), next(layer.parameters()).grad


def with_named_classes(group):
    """Each rank meets the classes in another order, and the first lacks one. The loss is a saved copy."""
    torch.manual_seed(0)
    sites, own = np.array(["north", "south"] * 3 + ["east", "south", "north"] * 3), slice(None)
    numbers = torch.tensor(np.unique(sites, return_inverse=True)[1])
    x, table = torch.randn(15, 3).double() + numbers[:, None], pd.DataFrame({"site": sites, "size": np.arange(15.0)})
    if group is not None:
        own = [slice(6), slice(6, 15)][dist.get_rank()]
    loss, _ = pickle.loads(pickle.dumps(copy.deepcopy([fk.HSICLoss(group=group), fk.CKA(group=group)])))
    values = [loss(x[own], y[own]) for y in (sites, pd.Series(sites, dtype="category"), table)]
    return torch.stack([*values, *(loss(classes[own], x[own]) for classes in (sites, numbers, table))])


def over(group):
    return (
        with_named_classes(group),
        *cka_gradient(group),
        *masked_gradient(group),
        *remembered_gradient(group),
        metered(group),
    )


def metered(group):
    torch.manual_seed(0)
    meter, batches = fk.CKA(group=group), torch.randn(3, 8, 2)
    for x in batches if group is None else batches[dist.get_rank() :: 2]:
        meter.update(x, x.square())
    return meter.compute()


@pytest.fixture(scope="module")
def outputs(folders, teachers, tmp_path_factory):
    one, two = (tmp_path_factory.mktemp(name) for name in ("one", "two"))
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *launch, "--local-addr=127.0.0.1", "-m", __name__, two, *folders, *teachers]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run(command, check=True, cwd=Path(__file__).parents[2], env={**os.environ, **loopback}, timeout=240)
    run_everything(one, folders, teachers)
    return one, two


def test_the_loss_and_the_meter_over_a_group(outputs):
    for actual, expected in zip(torch.load(outputs[1] / "cka.pt"), over(None), strict=True):
        assert_close(actual, expected, 1e-10)


@pytest.mark.parametrize("run", ["url", "protonet", "alfa", "finetune-linear:steps=1"])
def test_training_equals_one_process(outputs, run):
    one, two = (folder / run for folder in outputs)
    assert logged(two) == pytest.approx(logged(one), rel=1e-5)
    for actual, expected in zip(trained_tensors(two), trained_tensors(one), strict=True):
        assert_close(actual, expected, 1e-4)
    momenta = [torch.load(run / "last.pt")["training"]["optimisers"][0]["state"] for run in (two, one)]
    assert_close(*(state[0]["momentum_buffer"] for state in momenta), 1e-4)  # a sum of the first layer's gradients


def test_evaluation_equals_one_process(outputs):
    one, two = (um.evaluation.results.load_results(folder / "results.json") for folder in outputs)
    assert one["domains"] == two["domains"]


if __name__ == "__main__":
    out, *paths = map(Path, sys.argv[1:])
    dist.init_process_group("gloo")
    result = over(dist.group.WORLD)
    if dist.get_rank() == 1:
        torch.save(result, out / "cka.pt")
    run_everything(out, paths[:2], paths[2:])
    dist.destroy_process_group()
