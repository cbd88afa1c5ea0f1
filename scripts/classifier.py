"""The heads' tables in docs/accuracy.md, on paired test episodes: python scripts/classifier.py DATA

DATA holds the image folders omniglot, quickdraw, fruits360, fashion_mnist, grocery and caltech101.
"""

import argparse
import tempfile
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression, LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import normalize
from threadpoolctl import threadpool_limits

import url_models as um
from url_models.backbones.embedder import Embedder
from url_models.backbones.sizes import framed
from url_models.classifier.fit.familiarity import Familiarity
from url_models.data.preprocessing import batched
from url_models.evaluation.results import interval
from url_models.evaluation.tables import Table
from url_models.methods.parsing import as_method

BACKBONES = ("timm/resnet18.a1_in1k", "facebook/dinov2-small")
PHOTOGRAPHS = ("grocery", "caltech101")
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
    others = map(um.load_domain, (data / "quickdraw", fashion, data / "fruits360"))
    return [replace(omniglot, classes=classes), *others, *(load_photographs(data / name) for name in PHOTOGRAPHS)]


def load_photographs(folder: Path) -> um.Domain:
    """Every second class is for testing. The constants were chosen on the others."""
    domain = um.load_domain(folder)
    classes = [replace(found, split=("val", "test")[place % 2]) for place, found in enumerate(domain.classes)]
    return replace(domain, classes=classes, declared_splits=True)


def embedded_rows(embedder: Embedder, images: Iterable[np.ndarray], amp: bool = False) -> torch.Tensor:
    """Each image's final feature, and then its views."""
    found = (embedder.embed(batch, amp)[0] for batch in batched(images, 16))
    return torch.cat([torch.cat([final, *views], 1) for final, views in found])


def logistic_scores(support: torch.Tensor, labels: np.ndarray, query: torch.Tensor) -> np.ndarray:
    """Probabilities from scikit-learn, on unit rows. C is cross-validated, or 100 if a class has one example."""
    folds, model = min(3, np.bincount(labels).min()), LogisticRegression(C=100, max_iter=300)
    if folds > 1:
        model = LogisticRegressionCV(
            Cs=[1, 10, 100, 1000], cv=StratifiedKFold(folds), scoring="neg_log_loss", max_iter=300
        )
    with warnings.catch_warnings(action="ignore"):
        return model.fit(normalize(support), labels).predict_proba(normalize(query))


def embed(backbone: um.Backbone, domain: um.Domain) -> Embedded:
    tested = [
        place
        for place, image_class in enumerate(domain.classes)
        if domain.evaluation_split() in (image_class.split, "all")
    ]
    numbers = np.concatenate([np.arange(*domain.starts[place : place + 2]) for place in tested])
    embedder = Embedder([framed(backbone, "squash", None)], with_views=True)
    rows = embedded_rows(embedder, domain.read(numbers))
    return Embedded(domain, numbers, domain.starts.searchsorted(numbers, "right"), rows, tuple(embedder.view_widths))


def accuracy(logits: Any, labels: np.ndarray) -> float:
    return 100 * float(np.mean(np.asarray(logits).argmax(1) == labels))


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
    finals, started = data.rows[:, : -sum(data.views)], time.thread_time()
    scores = logistic_scores(finals[support], episode.support_labels, finals[query])
    found["logistic, ms"] = 1e3 * (time.thread_time() - started)
    return found | {"logistic − whitened": accuracy(scores, episode.query_labels) - found["whitened"]}


def unlabelled_trial(data: Embedded, draws: Draws, shots: int) -> dict[str, float]:
    """Ten classes, which have from a tenth to all of their spare images unlabelled. Four others of each are tested."""
    classes = data.shuffled_classes(draws)
    known, spare = classes[:10], [image_class[shots + 4 :] for image_class in classes[:10]]
    support, query = (
        np.concatenate([members[part] for members in known]) for part in (slice(shots), slice(shots, shots + 4))
    )
    unlabelled = np.concatenate([members[: len(members) * tenths // 10] for tenths, members in enumerate(spare, 1)])
    foreign = draws.permutation(np.concatenate([unlabelled[:0], *classes[10:20]]))[: len(unlabelled)]
    method = as_method("auto")
    task = data.task(method, support, np.arange(10).repeat(shots))

    def with_unlabelled(places: np.ndarray) -> float:
        scorer = method.fit(task._replace(unlabelled=data.seen_by(method, places)))
        return accuracy(scorer(data.seen_by(method, query)), np.arange(10).repeat(4))

    found = {"unlabelled images": len(unlabelled), "without": with_unlabelled(unlabelled[:0])}
    found["gain"] = with_unlabelled(unlabelled) - found["without"]
    if len(foreign) == len(unlabelled):
        found["gain if half is foreign"] = with_unlabelled(np.concatenate([unlabelled, foreign])) - found["without"]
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


def repeated(trial: Callable[[Any, Draws], dict[str, float]], data: Any, count: int) -> dict[str, list[float]]:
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
    backbone, methods = framed(um.load_backbone(BACKBONES[0]), "squash", 84), ["whitened", "mokd", "copa", "tsa"]
    results, trials = um.evaluate(backbone, domains, methods, episodes=episodes, ways=5, shots=5), {}
    for domain, entries in results["domains"].items():
        found = {name: np.array(entry["episodes"]) for name, entry in entries.items()}
        seconds = results["tasks"][domain]["seconds_per_episode"]
        trials[domain] = {"whitened": found["whitened"]}
        trials[domain] |= {f"{name} − whitened": found[name] - found["whitened"] for name in methods[1:]}
        trials[domain] |= {f"{name}, ms": [1e3 * seconds[name]] for name in ("whitened", "tsa")}
    show(f"{BACKBONES[0]} at 84 pixels, 5-way 5-shot", trials)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--backbone", action="append", help="by default, both")
    parser.add_argument("--tsa-episodes", type=int, default=0, help="make only the table of tsa, with this many")
    given = parser.parse_args()
    trials = {f"{protocol} episodes": partial(heads_trial, protocol=protocol) for protocol in ("standard", "1shot")}
    trials |= {f"unlabelled, {shots}-shot": partial(unlabelled_trial, shots=shots) for shots in (1, 5)}
    trials |= {f"unknown, {shots}-shot": partial(unknown_trial, shots=shots) for shots in (2, 5)}
    with tempfile.TemporaryDirectory() as scratch:
        domains = load_domains(given.data, Path(scratch))
        if given.tsa_episodes:
            against_tsa(domains[:3], given.tsa_episodes)
            return
        for name in given.backbone or BACKBONES:
            backbone = um.load_backbone(name)
            embedded = [embed(backbone, domain) for domain in domains]
            with threadpool_limits(1):  # for the times
                for title, trial in trials.items():
                    show(
                        f"{name}, {title}",
                        {data.domain.name: repeated(trial, data, given.episodes) for data in embedded},
                    )
                print(f"{name}: predict takes {predict_cost(backbone, domains[3]):.2f} forward passes\n", flush=True)


if __name__ == "__main__":
    main()
