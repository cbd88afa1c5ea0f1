"""The independence test's false alarms and power at the 5% level, by simulation: python scripts/independence.py"""

import torch

import fastkernels as fk
from url_models.evaluation.tables import Table

ROWS, TRIALS = 100, 1000
RELATIONS = {
    "independent": lambda x, noise: noise,
    "y = 0.3x + noise": lambda x, noise: 0.3 * x + noise,
    "y = 0.4x² + noise": lambda x, noise: 0.4 * x.square() + noise,
    "y = sin 10x + 0.3 noise": lambda x, noise: (10 * x).sin() + 0.3 * noise,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    rows = []
    for name, relation in RELATIONS.items():
        samples = [(x, relation(x, noise)) for x, noise in torch.randn(TRIALS, 2, ROWS)]
        rows.append([name])
        for options in ({}, {"scales": fk.DEFAULT_SCALES}, {"method": "gamma"}):
            rejected = sum(fk.independence_test(*each, permutations=199, **options).pvalue <= 0.05 for each in samples)
            rows[-1].append(f"{rejected / TRIALS:.1%}")
    print(
        Table(
            f"Rejections in {TRIALS} trials of {ROWS} rows", ["Relation", "Median", "Grid", "Gamma"], rows, []
        ).markdown()
    )
