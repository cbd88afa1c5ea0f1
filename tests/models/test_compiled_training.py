"""`--compile`, as far as a CPU can show it."""

import copy
import json

import pytest
import torch
from torch import nn

import url_models as um
from tests.helpers import assert_close
from tests.models.helpers import SMALL, logged, smooth_network, trained_tensors
from url_models.data.preprocessing import Preprocessing
from url_models.training.optimisation import Optimisation

COLOURS = ((2.0, 0.0, 0.0, 0.1), (0.0, 0.0, 3.0, -0.2), (0.0, 1.5, 0.0, 0.3))
OPTIONS = SMALL | {"steps": 8, "validate_every": 2, "log_every": 1, "lr": 0.02}


@pytest.fixture
def graphs(monkeypatch):
    """Lists the graphs that are compiled. They are traced with their gradients, but no C++ is built for them."""
    found, compile = [], torch.compile

    def backend(graph, inputs):
        found.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", lambda step, mode, **options: compile(step, backend=backend, **options))
    return found


def assert_same_runs(eager, compiled, tolerance):
    assert_close(*(torch.tensor(list(logged(run).values())) for run in (compiled, eager)), tolerance)
    for ours, theirs in zip(trained_tensors(compiled), trained_tensors(eager), strict=True):
        assert (ours.float() - theirs).abs().max() <= 10 * tolerance * max(1, theirs.abs().max())
    first, second = (torch.load(run / "last.pt") for run in (eager, compiled))
    assert list(first["network"]) == list(second["network"]) and first["settings"] == second["settings"]
    for optimisers in zip(first["training"]["optimisers"], second["training"]["optimisers"], strict=True):
        assert optimisers[0]["param_groups"] == optimisers[1]["param_groups"]
        assert optimisers[0]["param_groups"][0]["fused"]


def test_a_step_is_one_graph_through_validation_and_saving(folders, tmp_path, graphs):
    for name in ("eager", "compiled"):
        network = um.Backbone(smooth_network(), Preprocessing(12, colours=COLOURS))
        um.train(folders, tmp_path / name, **OPTIONS | {"backbone": network}, compile=name == "compiled")
    assert len(graphs) == 1 and "pin_memory" not in graphs[0].code
    assert_same_runs(tmp_path / "eager", tmp_path / "compiled", 1e-5)


@pytest.mark.slow
def test_distillation_compiles_again_only_when_a_teacher_has_faded(folders, teachers, tmp_path, graphs):
    options = OPTIONS | {"config": {"domains": {"beta": {"anneal": 0.5}}}}
    for name in ("eager", "compiled"):
        um.distill(
            folders, teachers, tmp_path / name, **options | {"backbone": smooth_network()}, compile=name != "eager"
        )
    assert len(graphs) == 2 and all("fastkernels" in graph.code for graph in graphs)
    assert_same_runs(tmp_path / "eager", tmp_path / "compiled", 1e-4)
    assert [value > 0 for value in logged(tmp_path / "compiled", "kl/beta").values()] == [True] * 4 + [False] * 4


@pytest.mark.slow
@pytest.mark.parametrize("backbone", ["resnet18", "timm/test_vit"])
def test_real_networks_are_one_graph_in_mixed_precision(backbone, folders, teachers, tmp_path, graphs):
    options = {"backbone": backbone, "image_size": 32, "steps": 3, "amp": True, "batch_size": 4, "classifier": "cosine"}
    um.distill(folders, teachers, tmp_path, **OPTIONS | options, compile=True)
    assert len(graphs) == 1


@pytest.mark.slow
def test_the_real_compiler_follows_eager_and_either_resumes_the_other(folders, teachers, tmp_path, monkeypatch, device):
    options, step = OPTIONS | {"device": device}, Optimisation.step

    def run(name, compile):
        um.distill(folders, teachers, tmp_path / name, **options | {"backbone": smooth_network()}, compile=compile)

    def interrupted(self, batch, number):
        if number == 4:
            raise KeyboardInterrupt
        return step(self, batch, number)

    run("eager", False)
    for first in (True, False):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Optimisation, "step", interrupted)
            run(str(first), first)
        run(str(first), not first)
        assert_same_runs(tmp_path / "eager", tmp_path / str(first), 1e-3 if str(device) == "cpu" else 1e-2)


def test_the_command_passes_it_on(folders, tmp_path, command, graphs):
    small = ["--backbone", "conv4", "--image-size", 12, "--steps", 2, "--val-episodes", 1, "--device", "cpu"]
    command("train", "--data", folders[0], "--out", tmp_path, *small, "--compile")
    assert len(graphs) == 1 and "compile" not in json.loads((tmp_path / "settings.json").read_text())


class Skipping(nn.Module):
    """One layer is first used in the third step, as under stochastic depth."""

    def __init__(self):
        super().__init__()
        self.body, self.late, self.steps = smooth_network(), nn.Linear(24, 24), 0

    def forward(self, images):
        self.steps += self.training
        return self.late(self.body(images)) if self.steps > 2 else self.body(images)


def test_the_fused_optimiser_takes_the_steps_of_the_plain_one(folders, tmp_path, monkeypatch):
    network, sgd = Skipping(), torch.optim.SGD
    um.train(folders[0], tmp_path / "fused", **OPTIONS | {"backbone": copy.deepcopy(network)})

    def plain(groups, lr, momentum, fused):
        optimiser = sgd(groups, lr, momentum, foreach=False)
        optimiser.register_step_pre_hook(lambda own, *_: None if network.steps > 1 else own.state.clear())
        return optimiser

    monkeypatch.setattr(torch.optim, "SGD", plain)
    um.train(folders[0], tmp_path / "plain", **OPTIONS | {"backbone": network})
    for ours, theirs in zip(trained_tensors(tmp_path / "fused"), trained_tensors(tmp_path / "plain"), strict=True):
        assert (ours - theirs).abs().max() < 1e-5


@pytest.mark.parametrize("optimiser", ["sgd", "adam"])
@pytest.mark.parametrize("layout", [lambda weight: weight.repeat(1, 2)[:, :24], lambda weight: weight.T.contiguous().T])
def test_a_weight_may_be_a_slice_or_a_transpose_with_an_old_gradient(layout, optimiser, folders, tmp_path):
    dense = nn.Sequential(smooth_network(), nn.Linear(24, 24))
    strided = copy.deepcopy(dense)
    strided[1].weight = nn.Parameter(layout(dense[1].weight.detach()))
    strided[1].weight.grad = torch.ones(24, 24)
    for name, network in {"dense": dense, "strided": strided}.items():
        um.train(folders[0], tmp_path / name, **OPTIONS | {"backbone": network, "optimiser": optimiser})
    assert (dense[1].weight - strided[1].weight).abs().max() < 1e-5


class Filtering(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.Parameter(torch.ones(13, dtype=torch.complex64))

    def forward(self, features):
        return torch.fft.irfft(self.gains * torch.fft.rfft(features))


def test_a_weight_may_be_complex(folders, tmp_path):
    um.train(folders[0], tmp_path, **OPTIONS | {"backbone": nn.Sequential(smooth_network(), last := Filtering())})
    assert last.gains.imag.abs().max() > 0
