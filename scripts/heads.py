"""Every head on both pretrained backbones, on paired test episodes: python scripts/heads.py DATA OUT

DATA holds the image folders omniglot, quickdraw, fruits360 and fashion_mnist.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import mean

import url_models as um
from url_models.evaluation.summary import paired_difference
from url_models.evaluation.tables import Table

BACKBONES = ("timm/resnet18.a1_in1k", "facebook/dinov2-small")
HEADS = ("mokd", "whitened", "ncc", "pa", "ssl-hsic", "mahalanobis", "logistic", "svm", "knn")
ALPHABETS = 5  # of Omniglot's 20 for testing, which would be three quarters of all the embedding


def first_alphabets(domain: um.Domain) -> um.Domain:
    kept = sorted({each.group for each in domain.classes if each.split == "test"})[:ALPHABETS]
    return replace(
        domain, classes=[each if each.group in kept else replace(each, split="val") for each in domain.classes]
    )


def table(title: str, results: dict) -> Table:
    domains, rows = results["domains"], []
    methods = list(next(iter(domains.values())))
    for method in methods:
        difference = paired_difference(results, method, methods[0])
        seconds = mean(task["seconds_per_episode"][method] for task in results["tasks"].values())
        accuracies = [f"{entries[method]['mean']:.1f} ± {entries[method]['ci95']:.1f}" for entries in domains.values()]
        average = results["summary"]["means"]["all"][method]["mean"]
        gain = f"{difference['mean']:+.2f} ± {difference['ci95']:.2f}"
        rows.append([method, *accuracies, f"{average:.1f}", gain, f"{1e3 * seconds:.1f}"])
    return Table(title, ["Head", *domains, "Mean", f"Minus {methods[0]}", "ms"], rows, [])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--episodes", type=int, default=200)
    given = parser.parse_args()
    omniglot = first_alphabets(um.load_domain(given.data / "omniglot"))
    domains = [omniglot, *(given.data / name for name in ("quickdraw", "fruits360", "fashion_mnist"))]
    for name in BACKBONES:
        results = um.evaluate(name, domains, HEADS, episodes=given.episodes, out=given.out / f"{Path(name).name}.json")
        print(table(name, results).markdown(), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
