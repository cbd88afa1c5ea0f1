"""From real images to a table, and to trained weights."""

import numpy as np
import pytest
import torch
from torch.nn import functional

pytest.importorskip("tests.url_models_dependencies")

import url_models as um
from bench import baselines
from url_models.data.preprocessing import Preprocessing
from url_models.devices import place
from url_models.methods.learned_state import start_state
from url_models.methods.meta.objectives import Classification
from url_models.training.augmentation import as_input
from url_models.training.batches import Batches
from url_models.training.choices import Choices
from url_models.training.optimisation import Optimisation
from url_models.training.student import Student

EPISODES, TIMED_ANEW = 600, 2


def test_evaluate(device, open_row, real_data):
    backbone = um.Backbone(um.build_network("resnet18"), Preprocessing()).to(device).eval()
    domain = um.load_domain(real_data / "quickdraw")
    episodes = um.sample_episodes(domain, EPISODES)
    sizes = np.array([len(episode.support) + len(episode.query) for episode in episodes])
    # One episode from the middle of each half by size, scaled up by the images in all.
    timed = sizes.argsort()[EPISODES // (2 * TIMED_ANEW) :: EPISODES // TIMED_ANEW]

    def anew(episode):
        x, query = (backbone.embed_domain(domain, numbers) for numbers in (episode.support, episode.query))
        labels = torch.as_tensor(episode.support_labels, device=device)
        centroids = baselines.averaging_matrix(labels, x) @ x
        for weight in (torch.eye(512, device=device), baselines.mokd(x, labels)):
            (functional.normalize(query @ weight.T) @ functional.normalize(centroids @ weight.T).T).argmax(1).tolist()

    distinct = len(
        np.unique(np.concatenate([part for episode in episodes for part in (episode.support, episode.query)]))
    )
    baseline = f"scaled from {TIMED_ANEW} episodes"
    benchmarks = open_row(
        f"evaluate: ResNet-18, QuickDraw, {EPISODES} episodes, ncc and mokd",
        ["ours", baseline],
        baselines=[baseline],
        remark=f"each of {distinct:,} images recurs {sizes.sum() / distinct:.0f} times",
    )
    benchmarks["ours"].pedantic(um.evaluate, (backbone, real_data / "quickdraw", "ncc,mokd"), {"episodes": EPISODES})
    benchmarks[baseline].pedantic(lambda: [anew(episodes[number]) for number in timed])
    benchmarks[baseline].extra_info["times"] = float(sizes.sum() / sizes[timed].sum())


@pytest.mark.parametrize(("network", "size", "batch"), [("conv4", 28, 64), ("resnet18", 84, 16)])
def test_training(device, compare, real_data, network, size, batch):
    """A whole step, with loading and augmentation, beside the same network and optimiser on one fixed batch."""
    domain = um.load_domain(real_data / "fruits360")
    settings = Choices(
        [domain.name], False, None, None, {"backbone": network, "image_size": size, "batch_size": batch}
    ).resolve()
    backbone, method = um.Backbone(um.build_network(network), Preprocessing(size)).to(device), Classification()
    start_state(method, [backbone], {domain.name: len(domain.training_classes())})
    student = Student(backbone, method, settings)
    optimisation = Optimisation(place(student, device).train())
    batches = Batches([domain], method, settings, [backbone]).from_step(0)
    fixed, sgd = next(batches), next(iter(optimisation.rates))
    images = as_input(fixed.pixels, None)

    def bare():
        functional.cross_entropy(student.classifiers[0](student.backbone(images)), fixed.labels[0]).backward()
        sgd.step()
        sgd.zero_grad()

    contenders = {"ours": lambda: optimisation.step(next(batches), 0), "bare network": bare}
    compare(
        f"Training step: {network}, {size} px, {batch} images", contenders, baselines=["bare network"], memory=False
    )
