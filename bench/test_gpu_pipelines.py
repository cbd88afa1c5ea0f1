"""One episode of `evaluate`, and one step of training, on a GPU. The images are noise in memory, of 84 pixels."""

from functools import partial
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

pytest.importorskip("tests.url_models_dependencies")

import url_models as um
from bench import timing
from url_models.data.domain import ImageClass
from url_models.data.preprocessing import Preprocessing
from url_models.devices import place

pytestmark = pytest.mark.gpu
SPLITS = ["train"] * 30 + ["val"] * 5 + ["test"] * 25


def noise_domain(name, per_class):
    pixels = np.random.default_rng(0).integers(256, size=(len(SPLITS) * per_class, 84, 84, 3), dtype=np.uint8)
    classes = [ImageClass(f"{number:02}", split, per_class) for number, split in enumerate(SPLITS)]
    return um.Domain(name, classes, lambda numbers: (pixels[number] for number in numbers))


def time_each_further(benchmark, work, repeats, device):
    """Records what `work(count)` takes for each further repeat, which leaves out its start and its end."""
    work(repeats)
    few = timing.seconds_for(lambda: work(repeats), device)
    many = benchmark.pedantic(timing.seconds_for, (lambda: work(3 * repeats), device))
    benchmark.extra_info["times"] = (1 - few / many) / (2 * repeats)


@pytest.mark.parametrize("method", ["mokd", "whitened", "auto"])
def test_episode(device, open_row, sized, method):
    backbone = um.Backbone(um.build_network("resnet18"), Preprocessing()).to(device).eval()
    domain, benchmarks = noise_domain("noise", sized(40)), open_row(f"One episode in evaluate: {method}", ["ours"])
    time_each_further(
        benchmarks["ours"], lambda count: um.evaluate(backbone, domain, method, episodes=count), sized(50), device
    )


def bare_step(batch, amp, device, compiled):
    """The network alone, on one fixed batch, compiled with CUDA graphs."""
    network = place(nn.Sequential(um.build_network("resnet18"), nn.Flatten(), nn.Linear(512, 30)), device)
    images = torch.randn(batch, 3, 84, 84, device=device).to(memory_format=torch.channels_last)
    labels, sgd = torch.arange(batch, device=device) % 30, torch.optim.SGD(network.parameters(), 0.01, 0.9, fused=True)
    forward = torch.compile(network, mode="reduce-overhead") if compiled else network

    def steps(count):
        for _ in range(count):
            with torch.autocast(device.type, torch.bfloat16, enabled=amp):
                loss = functional.cross_entropy(forward(images), labels)
            loss.backward()
            sgd.step()
            sgd.zero_grad()

    return steps


@pytest.mark.parametrize("amp", [False, True], ids=["float32", "amp"])
@pytest.mark.parametrize("batches", [[64], [448, *[64] * 7]], ids=["teacher", "URL"])
def test_training_step(device, open_row, compiled, sized, tmp_path, batches, amp):
    domains, runs = [noise_domain(f"noise{number}", 16) for number in range(len(batches))], count()
    config = {
        "domains": {domain.name: {"batch_size": sized(size)} for domain, size in zip(domains, batches, strict=True)}
    }
    options = {"device": device, "val_episodes": 1, "amp": amp, "checkpoint_every": 10**6}
    teachers = [um.train(domain, tmp_path / domain.name, steps=1, batch_size=4, **options) for domain in domains]

    def ours(steps, compile=False):
        out, given = tmp_path / str(next(runs)), options | {"steps": steps, "validate_every": steps, "config": config}
        given |= {"compile": compile}
        return um.distill(domains, teachers, out, **given) if len(domains) > 1 else um.train(domains, out, **given)

    work = f"Training step, {'URL' if len(domains) > 1 else 'a teacher'}, batch {sum(batches)}" + ", amp" * amp
    bare = f"the bare network, {'compiled' if compiled else 'eager'}"
    benchmarks = open_row(work, ["ours", *["ours, compiled"] * bool(compiled), bare], baselines=[bare])
    repeats = sized(50 if len(domains) > 1 else 200)
    time_each_further(benchmarks["ours"], ours, repeats, device)
    if compiled:
        time_each_further(benchmarks["ours, compiled"], partial(ours, compile=True), repeats, device)
    time_each_further(benchmarks[bare], bare_step(sized(sum(batches)), amp, device, compiled), repeats, device)
