"""The tests' false alarms and power at the 5% level, by simulation: python scripts/independence.py

Where hyppo is installed, its Hsic and MMD tests run on the same samples.
"""

from collections.abc import Callable
from importlib.util import find_spec

import torch

import fastkernels as fk
from url_models.evaluation.tables import Table

ROWS, TRIALS, NULL_TRIALS, PERMUTATIONS = 100, 500, 1000, 199
RELATIONS = {
    "y = 0.3x + noise": lambda x, noise: 0.3 * x + noise,
    "y = 0.4x² + noise": lambda x, noise: 0.4 * x.square() + noise,
    "y = sin 10x + 0.3 noise": lambda x, noise: (10 * x).sin() + 0.3 * noise,
}
SECOND_SAMPLES = {"shifted by 0.4": lambda x, noise: noise + 0.4, "1.5 times as wide": lambda x, noise: 1.5 * noise}
KINDS_OF_DATA = {
    "normal": lambda n: torch.randn(n, 1),
    "rounded, with ties": lambda n: torch.randn(n, 2).round(),
    "binary": lambda n: (torch.rand(n) < 0.3).float(),
    "300 columns": lambda n: torch.randn(n, 300),
    "flags that are 1% true": lambda n: (torch.rand(n) < 0.01).float(),
    "amounts that are 97% zero": lambda n: (torch.rand(n) < 0.03) * torch.randn(n).exp(),
}


def ours(test: Callable, **options: object) -> Callable:
    return lambda x, y: test(x, y, permutations=PERMUTATIONS, progress=False, **options).pvalue


def share(pvalues: list[float]) -> str:
    return f"{sum(pvalue <= 0.05 for pvalue in pvalues) / len(pvalues):.1%}"


def power(title: str, cases: dict[str, Callable], tests: dict[str, Callable]) -> str:
    rows = []
    for name, make in cases.items():
        samples = [(x, make(x, noise)) for x, noise in torch.randn(TRIALS, 2, ROWS, 1)]
        rows.append([name, *(share([test(*sample) for sample in samples]) for test in tests.values())])
    return Table(f"Rejections in {TRIALS} trials of {ROWS} rows", [title, *tests], rows, []).markdown()


def levels() -> str:
    tests = {
        "Independence, 100 rows": (ours(fk.independence_test), 100, 100),
        "Bootstrap, 1,001 rows": (ours(fk.independence_test), 1001, 1001),
        "Two samples, 100 + 100": (ours(fk.two_sample_test), 100, 100),
        "Two samples, 10 + 190": (ours(fk.two_sample_test), 10, 190),
    }
    rows = [
        [name, *(share([test(draw(m), draw(n)) for _ in range(NULL_TRIALS)]) for test, m, n in tests.values())]
        for name, draw in KINDS_OF_DATA.items()
    ]
    return Table(f"False alarms in {NULL_TRIALS:,} trials", ["Data", *tests], rows, []).markdown()


if __name__ == "__main__":
    torch.manual_seed(0)
    independence, two_samples = (
        {"Default": ours(test), "Median alone": ours(test, scale=1.0), "Gamma": ours(test, method="gamma")}
        for test in (fk.independence_test, fk.two_sample_test)
    )
    if find_spec("hyppo"):
        from hyppo.independence import Hsic
        from hyppo.ksample import MMD

        independence["hyppo"] = lambda x, y: Hsic().test(x.double().numpy(), y.double().numpy()).pvalue
        two_samples["hyppo"] = lambda x, y: MMD().test(x.double().numpy(), y.double().numpy()).pvalue
    print(
        power("Relation", RELATIONS, independence),
        power("Second sample", SECOND_SAMPLES, two_samples),
        levels(),
        sep="\n\n",
    )
