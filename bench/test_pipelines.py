"""From real images to a table, and to trained weights."""

import time

import numpy as np
import pytest
import torch
from torch.nn import functional

import url_models as um
from bench import baselines, timing
from url_models.data.preprocessing import Preprocessing
from url_models.devices import place
from url_models.training.batches import Batches
from url_models.training.loop import Optimisation
from url_models.training.settings import resolve
from url_models.training.student import Student

EPISODES, TIMED_ANEW = 600, 4


def test_evaluate(device, record, real_data):
    backbone = um.Backbone(um.build_network("resnet18"), Preprocessing()).to(device).eval()
    started = time.perf_counter()
    um.format_results(um.evaluate(backbone, real_data / "quickdraw", "ncc,mokd", episodes=EPISODES))
    ours = time.perf_counter() - started

    domain = um.load_domain(real_data / "quickdraw")
    episodes = um.sample_episodes(domain, EPISODES)
    sizes = np.array([len(each.support) + len(each.query) for each in episodes])
    # One episode from the middle of each quarter by size, scaled up by the images in all.
    timed = sizes.argsort()[EPISODES // (2 * TIMED_ANEW) :: EPISODES // TIMED_ANEW]

    def anew(episode):
        x, query = (backbone.embed_domain(domain, numbers) for numbers in (episode.support, episode.query))
        labels = torch.as_tensor(episode.support_labels, device=device)
        centroids = baselines.averaging_matrix(labels, x) @ x
        for weight in (torch.eye(512, device=device), baselines.mokd(x, labels)):
            (functional.normalize(query @ weight.T) @ functional.normalize(centroids @ weight.T).T).argmax(1).tolist()

    seconds = timing.seconds_for(lambda: [anew(episodes[number]) for number in timed], device)
    distinct = len(np.unique(np.concatenate([part for each in episodes for part in (each.support, each.query)])))
    record(
        f"evaluate: ResNet-18, QuickDraw, {EPISODES} episodes, ncc and mokd",
        ours,
        baseline=seconds * sizes.sum() / sizes[timed].sum(),
        baseline_name=f"scaled from {TIMED_ANEW} episodes",
        target=20,
        remark=f"each of {distinct:,} images recurs {sizes.sum() / distinct:.0f} times",
    )


@pytest.mark.parametrize(("network", "size", "batch"), [("conv4", 28, 64), ("resnet18", 84, 16)])
def test_training(device, record, real_data, network, size, batch):
    """A whole step, with loading and augmentation, beside the same network and optimiser on one fixed batch."""
    domain = um.load_domain(real_data / "fruits360")
    settings = resolve(
        [domain.name], False, {}, None, None, {"backbone": network, "image_size": size, "batch_size": batch}
    )
    trained_on = {domain.name: domain.training_classes()}
    student = Student(
        um.Backbone(um.build_network(network), Preprocessing(size), trained_on=trained_on), settings, [], None
    )
    optimisation = Optimisation(place(student, device).train())
    batches = Batches([domain], settings, device).from_step(0)
    fixed, sgd = next(batches), next(iter(optimisation.rates))

    def bare():
        functional.cross_entropy(student.classifiers[0](student.backbone(fixed.images)), fixed.labels[0]).backward()
        sgd.step()
        sgd.zero_grad()

    times = timing.interleaved({"ours": lambda: optimisation.step(next(batches), 0), "bare": bare}, device)
    remark = f"{batch / times['ours']:,.0f} against {batch / times['bare']:,.0f} images/s"
    work = f"Training step: {network}, {size} px, {batch} images"
    record(work, times["ours"], baseline=times["bare"], baseline_name="bare network", remark=remark)
