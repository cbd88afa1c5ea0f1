"""The tests' false alarms and power at the 5% level, by simulation: python -m scripts.independence [TABLE ...]

The tables are power, levels and conditional. Where hyppo is installed, its Hsic and MMD tests run on the same samples.
"""

import sys
from collections.abc import Callable
from importlib.util import find_spec

import pandas
import torch

import fastkernels as fk
from tests.nulls import CONDITIONAL, DEPENDENT, KINDS_OF_DATA
from url_models.evaluation.tables import Table

ROWS, TRIALS, PERMUTATIONS = 100, 500, 199
CONDITIONAL_ROWS, CONDITIONAL_TRIALS = 200, 200
RELATIONS = {
    "y = 0.3x + noise": lambda x, noise: 0.3 * x + noise,
    "y = 0.4x² + noise": lambda x, noise: 0.4 * x.square() + noise,
    "y = sin 10x + 0.3 noise": lambda x, noise: (10 * x).sin() + 0.3 * noise,
}
SECOND_SAMPLES = {"shifted by 0.4": lambda x, noise: noise + 0.4, "1.5 times as wide": lambda x, noise: 1.5 * noise}


def ours(test: Callable, **options: object) -> Callable:
    return lambda x, y: test(x, y, permutations=PERMUTATIONS, progress=False, **options).pvalue


def of_tables(x: torch.Tensor, y: torch.Tensor) -> float:
    """Test the samples as frames, each with a normal column more."""
    frames = (pandas.DataFrame(rows.numpy()).assign(normal=torch.randn(len(rows)).numpy()) for rows in (x, y))
    return ours(fk.two_sample_test)(*frames)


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
        "1,000": (ours(fk.independence_test), 1000, 1000),
        "1,001": (ours(fk.independence_test), 1001, 1001),
        "Gamma, 100": (ours(fk.independence_test, method="gamma"), 100, 100),
        "Gamma, 1,001": (ours(fk.independence_test, method="gamma"), 1001, 1001),
        "Two samples, 100 + 100": (ours(fk.two_sample_test), 100, 100),
        "10 + 190": (ours(fk.two_sample_test), 10, 190),
        "Gamma, 10 + 190": (ours(fk.two_sample_test, method="gamma"), 10, 190),
        "Frames, 100 + 100": (of_tables, 100, 100),
    }
    rows = [
        [name, *(share([test(draw(m), draw(n)) for _ in range(TRIALS)]) for test, m, n in tests.values())]
        for name, draw in KINDS_OF_DATA.items()
    ]
    return Table(f"False alarms in {TRIALS} trials", ["Data", *tests], rows, []).markdown()


def conditional() -> str:
    def rejected(draw: Callable) -> str:
        samples = (draw(CONDITIONAL_ROWS) for _ in range(CONDITIONAL_TRIALS))
        return share([ours(fk.independence_test, given=z)(x, y) for x, y, z in samples])

    kinds = CONDITIONAL | {"Power, where y has x's noise e": DEPENDENT}
    rows = [[kind, name, rejected(draw)] for kind, cases in kinds.items() for name, draw in cases.items()]
    title = f"Rejections in {CONDITIONAL_TRIALS} trials of {CONDITIONAL_ROWS} rows"
    return Table(title, ["Kind", "Case", "Rejected"], rows, []).markdown()


def powers() -> str:
    independence, two_samples = (
        {"Default": ours(test), "Median alone": ours(test, scale=1.0), "Gamma": ours(test, method="gamma")}
        for test in (fk.independence_test, fk.two_sample_test)
    )
    if find_spec("hyppo"):
        from hyppo.independence import Hsic
        from hyppo.ksample import MMD

        independence["hyppo"] = lambda x, y: Hsic().test(x.double().numpy(), y.double().numpy()).pvalue
        two_samples["hyppo"] = lambda x, y: MMD().test(x.double().numpy(), y.double().numpy()).pvalue
    return f"{power('Relation', RELATIONS, independence)}\n\n{power('Second sample', SECOND_SAMPLES, two_samples)}"


if __name__ == "__main__":
    tables = {"power": powers, "levels": levels, "conditional": conditional}
    for name in sys.argv[1:] or tables:
        torch.manual_seed(0)
        print(tables[name](), end="\n\n", flush=True)
