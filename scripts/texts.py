"""The table of texts in docs/accuracy.md: python scripts/texts.py CORPORA

CORPORA is NLTK's folder of that name, with reuters and qc unpacked in it. No constant was chosen on either.
"""

import argparse
import html
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from classifier import Draws, accuracy, logistic_scores, repeated, show

import url_models as um
from url_models.backbones.sentences import SentenceEmbedder
from url_models.classifier import DEFAULT_TEXT_BACKBONE

WAYS, LEAST, MOST = 10, 30, 60  # classes in a task, and the texts of a class that is used


def headlines(folder: Path) -> Iterator[tuple[str, str]]:
    """Reuters-21578's headlines, of the stories that have one topic."""
    for file, *topics in map(str.split, (folder / "cats.txt").read_text().splitlines()):
        if len(topics) == 1:
            yield html.unescape((folder / file).read_text("latin-1").partition("\n")[0]), topics[0]


def questions(folder: Path) -> Iterator[tuple[str, str]]:
    """Li and Roth's questions, by their fine classes."""
    for line in (folder / "train.txt").read_text("latin-1").splitlines():
        label, _, text = line.partition(" ")
        yield text, label


def embedded(embedder: SentenceEmbedder, pairs: Iterable[tuple[str, str]]) -> list[torch.Tensor]:
    by_class, draws = defaultdict(list), np.random.default_rng(0)
    for text, label in dict(pairs).items():
        by_class[label].append(text)
    chosen = [draws.permutation(texts)[:MOST].tolist() for texts in by_class.values() if len(texts) >= LEAST]
    print(f"{len(chosen)} classes")
    return [embedder.embed(texts)[0].final for texts in chosen]


def trial(classes: list[torch.Tensor], draws: Draws, shots: int) -> dict[str, float]:
    rows = [
        classes[number][draws.permutation(len(classes[number]))] for number in draws.permutation(len(classes))[:WAYS]
    ]
    support, query = (torch.cat([own[part] for own in rows]) for part in (slice(shots), slice(shots, shots + 20)))
    labels, truth = np.arange(WAYS).repeat(shots), np.arange(WAYS).repeat(20)
    probabilities = um.fit_head(support, labels).predict_proba(query)
    ours, logistic = accuracy(probabilities, truth), accuracy(logistic_scores(support, labels, query), truth)
    return {
        "logistic": logistic,
        "auto − that": ours - logistic,
        "confidence − accuracy": 100 * float(probabilities.amax(1).mean()) - ours,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpora", type=Path)
    corpora, embedder = parser.parse_args().corpora, SentenceEmbedder(DEFAULT_TEXT_BACKBONE, None)
    sets = {
        "Reuters": embedded(embedder, headlines(corpora / "reuters")),
        "TREC": embedded(embedder, questions(corpora / "qc")),
    }
    for shots in (1, 2, 5, 10):
        show(
            f"{shots}-shot",
            {name: repeated(partial(trial, shots=shots), classes, 50) for name, classes in sets.items()},
        )


if __name__ == "__main__":
    main()
