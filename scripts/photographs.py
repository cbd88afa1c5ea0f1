"""The classifier's tables in docs/accuracy.md, on photographs of test classes: python scripts/photographs.py DATA

DATA holds the image folders grocery and caltech101. Each image is embedded once, as `FewShotClassifier` embeds it.
"""

import argparse
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from classifier import (
    PHOTOGRAPHS,
    Draws,
    Embedded,
    accuracy,
    embed,
    embedded_rows,
    load_photographs,
    logistic_scores,
    repeated,
    show,
)
from PIL import Image
from sklearn.metrics import average_precision_score, f1_score

import url_models as um
from url_models.backbones.embedder import Embedder
from url_models.backbones.sizes import framed
from url_models.backbones.text_side import read_names
from url_models.classifier import DEFAULT_BACKBONE, DEFAULT_NAMES_BACKBONE
from url_models.classifier.fit.familiarity import Familiarity
from url_models.classifier.images import crops_of
from url_models.methods.auto import Auto, Whitening
from url_models.methods.auto.multi_label import MultiLabel
from url_models.methods.auto.names import NameLogits, WithNames

WAYS, CANDIDATES = 15, 10  # classes in a task, and the images of each that may be examples. All others are tested
LABELS, MONTAGES, TESTED_MONTAGES = 10, 200, 160
HALF_PRECISION_IMAGES = 6  # of each class


class Photographs(NamedTuple):
    data: Embedded
    members: np.ndarray  # (classes, images) places in `data.rows`. A class's candidates come first
    crops: torch.Tensor  # (classes, CANDIDATES, 2, d)
    names: torch.Tensor | None  # (classes, e)
    meaningless: torch.Tensor | None

    def episode(self, draws: Draws, shots: int) -> tuple[np.ndarray, um.Task, torch.Tensor, np.ndarray]:
        """The classes, the support set, and the queries with their labels."""
        classes = draws.permutation(len(self.members))[:WAYS]
        picks = np.array([draws.permutation(CANDIDATES)[:shots] for _ in classes], int)
        support = self.members[classes[:, None], picks].flatten()
        query = np.concatenate(
            [np.delete(self.members[number], own) for number, own in zip(classes, picks, strict=True)]
        )
        labels, crops = torch.arange(WAYS).repeat_interleave(shots), self.crops[classes[:, None], picks].flatten(0, 1)
        task = um.Task(self.data.rows[support], labels, WAYS, views=self.data.views, crops=crops)
        return classes, task, self.data.rows[query], np.arange(WAYS).repeat(len(query) // WAYS)


def prepared(backbone: um.Backbone, embedder: Embedder, domain: um.Domain, with_names: bool) -> Photographs:
    data, draws = embed(backbone, domain), np.random.default_rng(0)
    members = np.array([draws.permutation(np.flatnonzero(data.labels == label)) for label in np.unique(data.labels)])
    candidates = domain.read(data.numbers[members[:, :CANDIDATES].flatten()])
    crops = embedded_rows(embedder, (crop for pixels in candidates for crop in crops_of(pixels)))[:, : -sum(data.views)]
    words = [name.replace("_", " ") for name in domain.class_names("test")]
    names = (
        [read_names(backbone, own).vectors for own in (words, [f"class {number}" for number in range(len(words))])]
        if with_names
        else [None, None]
    )
    return Photographs(data, members, crops.unflatten(0, (-1, CANDIDATES, 2)), *names)


def finals(task: um.Task, query: torch.Tensor) -> tuple[um.Task, torch.Tensor]:
    return um.Task(task.features[:, : -sum(task.views)], task.labels, task.classes), query[:, : -sum(task.views)]


def overconfidence(logits: torch.Tensor, truth: np.ndarray) -> float:
    return 100 * float(logits.softmax(1).amax(1).mean()) - accuracy(logits, truth)


def default_trial(photographs: Photographs, draws: Draws, shots: int) -> dict[str, float]:
    _, task, query, truth = photographs.episode(draws, shots)
    (plain, plain_query), logits = finals(task, query), Auto().fit(task)(query)
    return {
        "logistic": accuracy(logistic_scores(plain.features, task.labels.numpy(), plain_query), truth),
        "whitened": accuracy(Whitening().fit(plain)(plain_query), truth),
        "auto without crops": accuracy(Auto().fit(task._replace(crops=None))(query), truth),
        "auto": accuracy(logits, truth),
        "its confidence − accuracy": overconfidence(logits, truth),
    }


def names_trial(photographs: Photographs, draws: Draws, shots: int) -> dict[str, float]:
    classes, task, query, truth = photographs.episode(draws, shots)
    names = NameLogits(photographs.names[classes], None)
    logits = WithNames(names).fit(task)(query)
    found = {"names": accuracy(logits, truth), "confidence − accuracy": overconfidence(logits, truth)}
    if shots < 2:
        pool = query[::3]
        informed, rest = WithNames(names).fit(task._replace(unlabelled=pool))(query), np.arange(len(query)) % 3 > 0
        found["gain from unlabelled"] = accuracy(informed[rest], truth[rest]) - accuracy(logits[rest], truth[rest])
    if not shots:
        return found
    plain, plain_query = finals(task, query)
    fixed = Whitening().fit(plain)(plain_query) + 0.3 * (names(query) - names(task.features).mean(0))
    found |= {"no names": accuracy(Auto().fit(task)(query), truth), "whitened + 0.3 × names": accuracy(fixed, truth)}
    found["names − that"] = found["names"] - found["whitened + 0.3 × names"]
    for title, vectors in (
        ("shuffled", names.vectors[draws.permutation(WAYS)]),
        ("meaningless", photographs.meaningless[classes]),
    ):
        found[f"{title} − no names"] = (
            accuracy(WithNames(NameLogits(vectors, None)).fit(task)(query), truth) - found["no names"]
        )
    partly = WithNames(names).fit(task.rows(task.labels < 7))(query)
    found["7 classes with examples"], found["their confidence − accuracy"] = (
        accuracy(partly, truth),
        overconfidence(partly, truth),
    )
    if shots > 1:  # five classes with examples, five with names alone, and five unknown
        known = task.rows(task.labels < 5)._replace(classes=10)
        refused = Familiarity.with_names(known, names.of(torch.arange(10)))(query).numpy() < 0.05
        for part, title in enumerate(("with examples", "named", "unknown")):
            found[f"refused: {title}"] = 100 * refused[truth // 5 == part].mean()
    return found


def montages(photographs: Photographs, embedder: Embedder) -> tuple[um.Task, torch.Tensor, np.ndarray]:
    """Grids of one to four photographs, of 14 classes of which 10 are labels. No tested photograph is in an example."""
    draws, images, present = np.random.default_rng(0), [], np.zeros((MONTAGES + TESTED_MONTAGES, 14), bool)
    for number in range(len(present)):
        images.append(np.full((224, 224, 3), 128, np.uint8))
        for cell in draws.permutation(4)[: draws.integers(1, 5)]:
            present[number, label := draws.integers(14)] = True
            place = draws.choice(photographs.members[label, int(number >= MONTAGES) :: 2])
            (pixels,) = photographs.data.domain.read(photographs.data.numbers[[place]])
            top, left = 112 * (cell // 2), 112 * (cell % 2)
            images[-1][top : top + 112, left : left + 112] = Image.fromarray(pixels).resize((112, 112))
    rows, labels = embedded_rows(embedder, images), present[:, :LABELS]
    task = um.Task(rows[:MONTAGES], torch.from_numpy(labels[:MONTAGES]), LABELS, views=photographs.data.views)
    return task, rows[MONTAGES:], labels[MONTAGES:]


def montage_trial(data: tuple[um.Task, torch.Tensor, np.ndarray], draws: Draws, count: int) -> dict[str, float]:
    everything, query, truth = data
    while not (task := everything.rows(torch.from_numpy(draws.permutation(MONTAGES)[:count]))).labels.any(0).all():
        pass
    (plain, plain_query), scorer = finals(task, query), MultiLabel().fit(task)
    probabilities = scorer(query).sigmoid().numpy()
    logistic = np.stack(
        [logistic_scores(plain.features, own.long().numpy(), plain_query)[:, 1] for own in task.labels.T], 1
    )
    bins = np.minimum(10 * probabilities, 9).astype(int).flatten()
    return {
        "logistic, mAP": 100 * average_precision_score(truth, logistic),
        "whitened, mAP": 100 * average_precision_score(truth, MultiLabel().fit(plain)(plain_query)),
        "auto, mAP": 100 * average_precision_score(truth, probabilities),
        "auto, F1": 100 * f1_score(truth, probabilities >= scorer.thresholds.numpy(), average="macro"),
        "calibration error": 100 * np.abs(np.bincount(bins, (probabilities - truth).flatten())).sum() / len(bins),
    }


def half_precision(photographs: Photographs, embedder: Embedder) -> tuple[Embedded, np.ndarray, torch.Tensor]:
    members, data = photographs.members[:, :HALF_PRECISION_IMAGES], photographs.data
    return data, members, embedded_rows(embedder, data.domain.read(data.numbers[members.flatten()]), amp=True)


def amp_trial(given: tuple[Embedded, np.ndarray, torch.Tensor], draws: Draws) -> dict[str, float]:
    """One example of every class, where near ties are commonest."""
    data, members, halves = given
    truth, places = np.arange(len(members)).repeat(HALF_PRECISION_IMAGES), np.arange(members.size)
    support = places[::HALF_PRECISION_IMAGES] + draws.integers(HALF_PRECISION_IMAGES, size=len(members))
    query = np.delete(places, support)
    exact, rounded = (
        Auto()
        .fit(um.Task(rows[support], torch.arange(len(members)), len(members), views=data.views))(rows[query])
        .softmax(1)
        for rows in (data.rows[members.flatten()], halves)
    )
    return {
        "float32": accuracy(exact, truth[query]),
        "bfloat16 − that": accuracy(rounded, truth[query]) - accuracy(exact, truth[query]),
        "labels that change": 100 - accuracy(rounded, exact.argmax(1).numpy()),
        "greatest change of a probability": 100 * float((exact - rounded).abs().max()),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument(
        "--part", action="append", choices=["default", "montages", "amp", "names"], help="by default, all"
    )
    given = parser.parse_args()
    domains = [load_photographs(given.data / name) for name in PHOTOGRAPHS]
    for part in given.part or ["default", "montages", "amp", "names"]:
        backbone = um.load_backbone(DEFAULT_NAMES_BACKBONE if part == "names" else DEFAULT_BACKBONE)
        embedder = Embedder([framed(backbone, "squash", None)], with_views=True)
        sets = {domain.name: prepared(backbone, embedder, domain, part == "names") for domain in domains}
        trials = {
            "default": {f"{shots}-shot": partial(default_trial, shots=shots) for shots in (1, 2, 5)},
            "names": {f"{shots}-shot": partial(names_trial, shots=shots) for shots in (0, 1, 2, 5)},
            "montages": {f"{count} examples": partial(montage_trial, count=count) for count in (20, 50, 150)},
            "amp": {"1-shot": amp_trial},
        }[part]
        if make := {"montages": montages, "amp": half_precision}.get(part):
            sets = {name: make(photographs, embedder) for name, photographs in sets.items()}
        for title, trial in trials.items():
            show(f"{part}, {title}", {name: repeated(trial, data, given.episodes) for name, data in sets.items()})


if __name__ == "__main__":
    main()
