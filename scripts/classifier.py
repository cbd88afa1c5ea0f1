"""The tables of docs/accuracy.md, on paired test episodes: python scripts/classifier.py DATA

DATA holds the image folders omniglot, quickdraw, fruits360 and fashion_mnist.
"""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import url_models as um
from url_models.backbones.embedder import Embedder
from url_models.backbones.inputs import framed
from url_models.classifier.familiarity import Familiarity
from url_models.evaluation.results import interval
from url_models.evaluation.tables import Table
from url_models.methods.parsing import as_method

BACKBONES = ("timm/resnet18.a1_in1k", "facebook/dinov2-small")
ALPHABETS, FASHION_IMAGES = 3, 60  # of Omniglot's 20 for testing, and of each of Fashion-MNIST's classes
HEADS = ("whitened", "auto", "mokd", "copa")
Draws = np.random.Generator


class Embedded(NamedTuple):
    """A domain's test images."""

    domain: um.Domain
    numbers: np.ndarray
    labels: np.ndarray
    rows: torch.Tensor  # the final feature, then the views
    views: tuple[int, ...]

    def task(self, method: um.Method, support: np.ndarray, labels: np.ndarray) -> um.Task:
        views = self.views if method.uses_views else ()
        return um.Task(self.seen_by(method, support), torch.as_tensor(labels), int(labels.max()) + 1, views=views)

    def seen_by(self, method: um.Method, places: np.ndarray) -> torch.Tensor:
        return self.rows[places, : None if method.uses_views else -sum(self.views)]

    def shuffled_classes(self, draws: Draws) -> list[np.ndarray]:
        return [
            draws.permutation(np.flatnonzero(self.labels == label))
            for label in draws.permutation(np.unique(self.labels))
        ]


def load_domains(data: Path, scratch: Path) -> list[um.Domain]:
    omniglot = um.load_domain(data / "omniglot")
    kept = sorted({image_class.group for image_class in omniglot.classes if image_class.split == "test"})[:ALPHABETS]
    classes = [
        image_class if image_class.group in kept else replace(image_class, split="val")
        for image_class in omniglot.classes
    ]
    (fashion,) = um.prepare(data / "fashion_mnist", scratch / "fashion", max_per_class=FASHION_IMAGES)
    return [replace(omniglot, classes=classes), *map(um.load_domain, (data / "quickdraw", fashion, data / "fruits360"))]


def embed(backbone: um.Backbone, domain: um.Domain) -> Embedded:
    tested = [
        place
        for place, image_class in enumerate(domain.classes)
        if domain.evaluation_split() in (image_class.split, "all")
    ]
    numbers = np.concatenate([np.arange(*domain.starts[place : place + 2]) for place in tested])
    embedder = Embedder([backbone], with_views=True)
    ((final, views),) = embedder.embed_domain(domain, numbers, 16)
    rows = torch.cat([final, *views], 1)
    return Embedded(domain, numbers, domain.starts.searchsorted(numbers, "right"), rows, tuple(embedder.view_widths))


def accuracy(logits: torch.Tensor, labels: np.ndarray) -> float:
    return 100 * float(np.mean(logits.argmax(1).numpy() == labels))


def heads_trial(data: Embedded, draws: Draws, protocol: str) -> dict[str, float]:
    (episode,) = um.sample_episodes(
        data.domain, 1, protocol=protocol, split=data.domain.evaluation_split(), seed=int(draws.integers(2**32))
    )
    support, query = (data.numbers.searchsorted(part) for part in (episode.support, episode.query))
    found = {}
    for name in HEADS if protocol == "standard" else HEADS[:2]:
        method, started = as_method(name), time.thread_time()
        logits = method.fit_many([data.task(method, support, episode.support_labels)])[0](data.seen_by(method, query))
        found[f"{name}, ms"] = 1e3 * (time.thread_time() - started)
        found[name] = accuracy(logits, episode.query_labels)
        if name in HEADS[:2]:
            found[f"{name}, confidence − accuracy"] = 100 * float(logits.softmax(1).amax(1).mean()) - found[name]
        if name != "whitened":
            found[f"{name} − whitened"] = found[name] - found["whitened"]
    return found


def unlabelled_trial(data: Embedded, draws: Draws, shots: int) -> dict[str, float]:
    """Ten classes, which have from a tenth to all of their spare images unlabelled. Four others of each are tested."""
    classes = data.shuffled_classes(draws)
    known, spare = classes[:10], [image_class[shots + 4 :] for image_class in classes[:10]]
    support, query = (
        np.concatenate([members[part] for members in known]) for part in (slice(shots), slice(shots, shots + 4))
    )
    unlabelled = np.concatenate([members[: len(members) * tenths // 10] for tenths, members in enumerate(spare, 1)])
    foreign = draws.permutation(np.concatenate([unlabelled[:0], *classes[10:20]]))[: len(unlabelled)]
    found = {"unlabelled images": len(unlabelled)}
    for name in HEADS[:2]:
        method = as_method(name)
        task = data.task(method, support, np.arange(10).repeat(shots))

        def with_unlabelled(places: np.ndarray, method: um.Method = method, task: um.Task = task) -> float:
            scorer = method.fit(task._replace(unlabelled=data.seen_by(method, places)))
            return accuracy(scorer(data.seen_by(method, query)), np.arange(10).repeat(4))

        found[name] = with_unlabelled(unlabelled[:0])
        found[f"{name}, gain"] = with_unlabelled(unlabelled) - found[name]
        if len(foreign) == len(unlabelled):
            found[f"{name}, gain if half is foreign"] = (
                with_unlabelled(np.concatenate([unlabelled, foreign])) - found[name]
            )
    return found


def unknown_trial(data: Embedded, draws: Draws, shots: int) -> dict[str, float]:
    """Five known classes, and five unknown."""
    classes, auto, whitened = data.shuffled_classes(draws), as_method("auto"), as_method("whitened")
    support, labels = np.concatenate([image_class[:shots] for image_class in classes[:5]]), np.arange(5).repeat(shots)
    query, is_known = (
        np.concatenate([image_class[shots : shots + 10] for image_class in classes[:10]]),
        np.arange(100) < 50,
    )
    familiarity = Familiarity.of(data.task(auto, support, labels))(data.seen_by(auto, query))
    logits = whitened.fit(data.task(whitened, support, labels))(data.seen_by(whitened, query))
    scores = {
        "familiarity": familiarity,
        "whitened's best cosine": logits.amax(1),
        "its softmax": logits.softmax(1).amax(1),
    }
    refused = 100 * (familiarity < 0.05).double()
    return {f"AUROC of {name}": 100 * roc_auc_score(is_known, score) for name, score in scores.items()} | {
        "known refused": float(refused[:50].mean()),
        "unknown refused": float(refused[50:].mean()),
    }


def show(title: str, trials: dict[str, dict[str, list[float]]]) -> None:
    """Each measure's mean on each domain, with its 95% interval, and over the domains that have it."""
    rows = []
    for measure in next(iter(trials.values())):
        found = [interval(trial[measure]) if measure in trial else None for trial in trials.values()]
        means, widths = np.array([list(entry.values()) for entry in found if entry]).T
        found.append({"mean": means.mean(), "ci95": np.linalg.norm(widths) / len(widths)})
        rows.append([measure, *(f"{entry['mean']:.1f} ± {entry['ci95']:.1f}" if entry else "–" for entry in found)])
    print(Table(title, ["", *trials, "Mean"], rows, []).markdown(), end="\n\n", flush=True)


def repeated(
    trial: Callable[[Embedded, Draws], dict[str, float]], data: Embedded, count: int
) -> dict[str, list[float]]:
    found, draws = defaultdict(list), np.random.default_rng(0)
    for _ in range(count):
        for measure, value in trial(data, draws).items():
            found[measure].append(value)
    return found


def predict_cost(backbone: um.Backbone, domain: um.Domain) -> float:
    """`predict` on 32 decoded images, with 10 classes of 5, over the bare forward pass. The least of five tries."""
    images = list(domain.read(np.concatenate([np.arange(start, start + 5) for start in domain.starts[:10]])))
    model = um.FewShotClassifier(backbone).fit(images, np.arange(10).repeat(5))
    batch, seconds = backbone.preprocess(images[:32]), []
    for work in (partial(model.predict, images[:32]), torch.no_grad()(partial(backbone, batch))) * 5:
        started = time.thread_time()
        work()
        seconds.append(time.thread_time() - started)
    return min(seconds[::2]) / min(seconds[1::2])


def against_tsa(domains: list[um.Domain], episodes: int) -> None:
    backbone, methods = framed(um.load_backbone(BACKBONES[0]), "squash", 84), [*HEADS, "tsa"]
    results, trials = um.evaluate(backbone, domains, methods, episodes=episodes, ways=5, shots=5), {}
    for domain, entries in results["domains"].items():
        found = {name: np.array(entry["episodes"]) for name, entry in entries.items()}
        seconds = results["tasks"][domain]["seconds_per_episode"]
        trials[domain] = {"whitened": found["whitened"]}
        trials[domain] |= {f"{name} − whitened": found[name] - found["whitened"] for name in methods[1:]}
        trials[domain] |= {f"{name}, ms": [1e3 * seconds[name]] for name in ("auto", "tsa")}
    show(f"{BACKBONES[0]} at 84 pixels, 5-way 5-shot", trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--tsa-episodes", type=int, default=6)
    given, threads = parser.parse_args(), torch.get_num_threads()
    trials = {f"{protocol} episodes": partial(heads_trial, protocol=protocol) for protocol in ("standard", "1shot")}
    trials |= {f"unlabelled, {shots}-shot": partial(unlabelled_trial, shots=shots) for shots in (1, 5)}
    trials |= {f"unknown, {shots}-shot": partial(unknown_trial, shots=shots) for shots in (2, 5)}
    with tempfile.TemporaryDirectory() as scratch:
        domains = load_domains(given.data, Path(scratch))
        for name in BACKBONES:
            backbone = um.load_backbone(name)
            torch.set_num_threads(threads)
            embedded = [embed(backbone, domain) for domain in domains]
            torch.set_num_threads(1)  # for the times
            for title, trial in trials.items():
                show(f"{name}, {title}", {data.domain.name: repeated(trial, data, given.episodes) for data in embedded})
            print(f"{name}: predict takes {predict_cost(backbone, domains[-1]):.2f} forward passes\n", flush=True)
        against_tsa(domains[:3], given.tsa_episodes)


if __name__ == "__main__":
    main()
