"""The tests' false alarms and power at the 5% level, by simulation: python scripts/independence.py

Where hyppo is installed, its Hsic and MMD tests run on the same samples.
"""

from collections.abc import Callable
from importlib.util import find_spec

import torch

import fastkernels as fk
from url_models.evaluation.tables import Table

ROWS, TRIALS, PERMUTATIONS = 100, 500, 199
RELATIONS = {
    "independent": lambda x, noise: noise,
    "y = 0.3x + noise": lambda x, noise: 0.3 * x + noise,
    "y = 0.4x² + noise": lambda x, noise: 0.4 * x.square() + noise,
    "y = sin 10x + 0.3 noise": lambda x, noise: (10 * x).sin() + 0.3 * noise,
}
SECOND_SAMPLES = {
    "the same": lambda x, noise: noise,
    "shifted by 0.4": lambda x, noise: noise + 0.4,
    "1.5 times as wide": lambda x, noise: 1.5 * noise,
}


def ours(test: Callable, **options: object) -> Callable:
    return lambda x, y: test(x, y, permutations=PERMUTATIONS, **options).pvalue


def simulated(title: str, cases: dict[str, Callable], tests: dict[str, Callable]) -> str:
    rows = []
    for name, make in cases.items():
        samples = [(x, make(x, noise)) for x, noise in torch.randn(TRIALS, 2, ROWS, 1)]
        rows.append(
            [name, *(f"{sum(test(*each) <= 0.05 for each in samples) / TRIALS:.1%}" for test in tests.values())]
        )
    return Table(f"Rejections in {TRIALS} trials of {ROWS} rows", [title, *tests], rows, []).markdown()


if __name__ == "__main__":
    torch.manual_seed(0)
    independence = {
        "Median": ours(fk.independence_test),
        "Grid": ours(fk.independence_test, scales=fk.DEFAULT_SCALES),
        "Gamma": ours(fk.independence_test, method="gamma"),
    }
    two_samples = {"Median": ours(fk.two_sample_test), "Gamma": ours(fk.two_sample_test, method="gamma")}
    if find_spec("hyppo"):
        from hyppo.independence import Hsic
        from hyppo.ksample import MMD

        independence["hyppo"] = lambda x, y: Hsic().test(x.double().numpy(), y.double().numpy()).pvalue
        two_samples["hyppo"] = lambda x, y: MMD().test(x.double().numpy(), y.double().numpy()).pvalue
    print(
        simulated("Relation", RELATIONS, independence),
        simulated("Second sample", SECOND_SAMPLES, two_samples),
        sep="\n\n",
    )
