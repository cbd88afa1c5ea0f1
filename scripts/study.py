"""The best single teacher, MDL and URL under each loss, on paired episodes: python scripts/study.py DATA OUT

DATA holds the image folders omniglot, quickdraw, fruits360 and fashion_mnist. Run it again to carry on.
"""

import argparse
from pathlib import Path

import url_models as um
from url_models.evaluation.results import merged
from url_models.evaluation.tables import accuracy_table, difference_tables

LOSSES = ("cka+kl", "cka", "kl", "l2", "cosine")
HEADS = "ncc,pa,mokd:gamma=1,whitened"  # MOKD's paper has γ = 1 on Omniglot, QuickDraw and MNIST


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=2500)
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    seen = [um.load_domain(given.data / name) for name in ("omniglot", "quickdraw", "fruits360")]
    tested = [*seen, um.load_domain(given.data / "fashion_mnist")]
    settings = {"backbone": "conv4", "image_size": 28, "steps": given.steps, "seed": given.seed}

    teachers = [um.train(domain, given.out / domain.name, **settings) for domain in seen]
    students = {"MDL": um.train(seen, given.out / "mdl", batch_size=32, **settings)}
    for loss in LOSSES:
        students[loss] = um.distill(seen, teachers, given.out / loss, loss=loss, batch_size=32, **settings)

    runs = {name: um.evaluate(student, tested, "ncc", episodes=given.episodes) for name, student in students.items()}
    runs["Best teacher"] = um.evaluate(teachers, tested, {"ncc": "ncc:teachers=best"}, episodes=given.episodes)
    um.report(runs, given.out / "report.html")
    for table in (accuracy_table(merged(runs)), difference_tables(merged(runs))[0]):
        print(table.markdown().replace(": ncc", "     "), end="\n\n")
    heads = um.evaluate(students["cka+kl"], tested, HEADS, episodes=given.episodes)
    print(um.format_results(heads))


if __name__ == "__main__":
    main()
