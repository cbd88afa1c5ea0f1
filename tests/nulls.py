"""Data for which each test's null holds. `scripts/independence.py` runs them all, and the tests a quick part."""

import torch
from torch import rand, randn
from torch.nn import functional


def _with_a_far_row(n):
    return randn(n, 2) * (1 + 1e4 * (torch.arange(n) == torch.randint(n, ()))[:, None])


def _rare_classes(n):
    return torch.multinomial(torch.tensor([0.94, 0.02, 0.02, 0.01, 0.01]), n, replacement=True)


KINDS_OF_DATA = {
    "normal": lambda n: randn(n, 1),
    "rounded, with ties": lambda n: randn(n, 2).round(),
    "flags that are 30% true": lambda n: (rand(n) < 0.3).float(),
    "flags that are 1% true": lambda n: (rand(n) < 0.01).float(),
    "counts that are 95% zero": lambda n: torch.poisson(torch.full((n, 3), 0.05)),
    "amounts that are 97% zero": lambda n: (rand(n) < 0.03) * randn(n).exp(),
    "rare classes": _rare_classes,
    "Cauchy": lambda n: torch.empty(n, 2).cauchy_(),
    "one far row": _with_a_far_row,
    "300 columns": lambda n: randn(n, 300),
}


def _given(width, side, of_z=lambda z: z):
    """Draw x, y and z. Each side is one function of z and of its own standard normal noise."""

    def draw(n):
        z = of_z(randn(n, width))
        return side(z, randn(n)), side(z, randn(n)), z

    return draw


def _given_classes(count, noise):
    def draw(n):
        classes = torch.randint(count, (n,))
        means = randn(count)[classes]
        return means + noise * randn(n), means + noise * randn(n), classes

    return draw


def _given_both_kinds(n):
    classes, amounts = torch.randint(4, (n,)), randn(n)
    means = classes + (classes - 1.5) * amounts
    return means + randn(n) / 2, means + randn(n) / 2, torch.column_stack([functional.one_hot(classes), amounts])


def _fixed(width, x, y):
    def draw(n):
        z = randn(n, width)
        return x(z), y(z), z

    return draw


def _index(z):
    return z.sum(1) / z.shape[1] ** 0.5


def _with_sentinels(z):
    return z.where(rand(z.shape) > 0.3, -999)


CONDITIONAL = {
    "No effect": {f"{width}-column z": _given(width, lambda z, e: e) for width in (1, 5, 10)},
    "Linear": {
        **{f"{width}-column z": _given(width, lambda z, e: z.sum(1) + e / 2) for width in (1, 5, 10)},
        "weak, of 10 columns": _given(10, lambda z, e: _index(z) + 2 * e),
        "with little noise": _given(3, lambda z, e: _index(z) + e / 30),
    },
    "Curved": {
        "sin 3z": _given(1, lambda z, e: (3 * z[:, 0]).sin() + e / 5),
        "a step": _given(1, lambda z, e: z[:, 0].sign() + e / 3),
        "a step beside a slope": _given(2, lambda z, e: (z[:, 0] > 0.7) * 2 + z[:, 1] + e / 3),
        "tanh of a sum of 5": _given(5, lambda z, e: z.sum(1).tanh() + e / 3),
        "sine of a sum of 10": _given(10, lambda z, e: (2 * _index(z)).sin() + e / 3),
        "a sum of 5 sines": _given(5, lambda z, e: (2 * z).sin().sum(1) + e / 2),
        "the norm of 5": _given(5, lambda z, e: z.norm(dim=1) + e / 3),
        "the largest of 3": _given(3, lambda z, e: z.amax(1) + e / 3),
        "noise within the curve": _given(3, lambda z, e: (z.sum(1) + e).exp()),
    },
    "Through few of the columns": {
        "tanh of 1 in 5": _given(5, lambda z, e: (2 * z[:, 0]).tanh() + e / 3),
        "sine of 1 in 10": _given(10, lambda z, e: (2 * z[:, 0]).sin() + e / 3),
        "a product of 2 in 5": _given(5, lambda z, e: z[:, 0] * z[:, 1] + e / 2),
    },
    "Skewed z": {
        "its log": _given(1, lambda z, e: z[:, 0].log() + e / 2, torch.exp),
        "itself": _given(1, lambda z, e: z[:, 0] + e / 2, lambda z: (1.5 * z).exp()),
        "a sum of 5": _given(5, lambda z, e: _index(z) + e / 2, torch.exp),
        "30% of it is -999": _given(1, lambda z, e: z[:, 0].clamp_min(-3) + e / 2, _with_sentinels),
    },
    "Classes in z": {"6": _given_classes(6, 0.5), "40": _given_classes(40, 1), "beside an amount": _given_both_kinds},
    "Unequal variances": {
        "1 column": _given(1, lambda z, e: z[:, 0] + e * z[:, 0].exp()),
        "1 in 5": _given(5, lambda z, e: _index(z) + e * (0.2 + z[:, 0].abs())),
        "a sum of 5": _given(5, lambda z, e: e * (_index(z) / 2).exp()),
    },
    "Flags, counts and heavy tails": {
        "flags": _given(3, lambda z, e: (z.sum(1) + e > 0).float()),
        "flags that z nearly fixes": _given(3, lambda z, e: (_index(z) + e / 7 > 0).float()),
        "rare flags": _given(2, lambda z, e: (z[:, 0] + e > 2.4).float()),
        "sparse counts": _given(2, lambda z, e: torch.poisson((z[:, 0] - 1).exp())),
        "zero-inflated": _given(2, lambda z, e: (z.sum(1) + e - 1).relu()),
        "Cauchy": _given(2, lambda z, e: _index(z) + e / randn(len(e))),
        "wide rows": _given(2, lambda z, e: z[:, :1].tanh() + randn(len(e), 50)),
    },
    "z fixes x, or both": {
        "x": _fixed(2, lambda z: z[:, 0].abs(), lambda z: z[:, 0].abs() + randn(len(z)) / 2),
        "by classes": _given_classes(6, 0),
        "by curves": _fixed(1, lambda z: (2 * z).sin(), torch.abs),
        "by norms of 3": _fixed(3, lambda z: z.norm(dim=1), lambda z: z.abs().sum(1)),
        "by steps": _fixed(1, torch.sign, torch.round),
        "by one threshold": _fixed(3, lambda z: _index(z).sign(), lambda z: _index(z).sign()),
    },
}


def _dependent(width, effect):
    def draw(n):
        z, e = randn(n, width), randn(n)
        return _index(z) + e, _index(z) + effect(e, z) + randn(n), z

    return draw


# Here y has x's noise e in it too, so the null does not hold.
DEPENDENT = {
    "0.25e, given 1 column": _dependent(1, lambda e, z: e / 4),
    "0.25e, given 5": _dependent(5, lambda e, z: e / 4),
    "0.25e, given 10": _dependent(10, lambda e, z: e / 4),
    "0.3e², given 1": _dependent(1, lambda e, z: 0.3 * e.square()),
    "0.5e with the sign of z₁, given 1": _dependent(1, lambda e, z: e / 2 * z[:, 0].sign()),
    "0.5e with the sign of z₁, given 5": _dependent(5, lambda e, z: e / 2 * z[:, 0].sign()),
}
