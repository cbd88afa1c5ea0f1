"""CKA, forward and backward to x. The floor is two triangular Gram products and one gradient product: 4n²d."""

import importlib.util

import pytest
import torch

import fastkernels as fk
from bench import baselines
from bench.inputs import cka, exact_gradient, exactly, features, gradient

URL_SIZES = [448, *[64] * 7]


def ckatorch_forward(x, y):
    """It detaches its kernels, so it has no backward pass to time."""
    if importlib.util.find_spec("ckatorch"):
        from ckatorch.core import cka_base

        return lambda: cka_base(x, y, kernel="rbf")
    return None


def keops_cka():
    """KeOps has no median, so it is handed both bandwidths."""
    if not importlib.util.find_spec("pykeops"):
        return None
    from pykeops.torch import LazyTensor

    def kernel(x):
        return (-(LazyTensor(x[:, None]) - LazyTensor(x[None])).square().sum(-1) / 2.6).exp()

    def cka(x, y):
        k, l, n = kernel(x), kernel(y), len(x)
        a, b = k.sum(1), l.sum(1)
        cross, x_self, y_self = (
            (p * q).sum(1).sum() - 2 * (u * v).sum() / n + u.sum() * v.sum() / n**2
            for p, q, u, v in ((k, l, a, b), (k, k, a, a), (l, l, b, b))
        )
        return cross / (x_self * y_self).sqrt()

    return cka


@pytest.mark.headline
@pytest.mark.parametrize("n", [448, 2048])
def test_cka(device, compare, compiled, n):
    x, y = features(n, 512, device)
    baselines.upper_triangle(n, x.device)
    functions = {"ours": cka, "eager": baselines.cka, "compiled": compiled and compiled(baselines.cka)}
    functions |= {"literal": baselines.literal_cka, "ours with its defaults": fk.cka}
    contenders = {name: gradient(function, x, y) for name, function in functions.items()}
    contenders["ckatorch, forward only"] = ckatorch_forward(x, y)
    exact, flops = exact_gradient(cka, x, y), 4 * n * n * 512
    compare(f"CKA, n = {n:,}", contenders, exact=exact, flops=flops, sweep=(str(device), 512, n), budget=5)


@pytest.mark.headline
def test_url_step(device, compare, compiled):
    x, y = features(sum(URL_SIZES), 512, device)

    def ours(x, y):
        return cka(x, y, sizes=URL_SIZES).sum()

    def summed(cka):
        return cka and (lambda x, y: sum(map(cka, x.split(URL_SIZES), y.split(URL_SIZES))))

    for size in URL_SIZES:
        baselines.upper_triangle(size, x.device)
    others = {
        "eager": baselines.cka,
        "compiled": compiled and compiled(baselines.cka),
        "literal": baselines.literal_cka,
    }
    contenders = {"ours": gradient(ours, x, y), **{name: gradient(summed(cka), x, y) for name, cka in others.items()}}
    if device.type == "cuda":
        contenders["ours as a graph"] = as_graph(contenders["ours"], device)
    flops = sum(4 * n * n * 512 for n in URL_SIZES)
    compare("URL step, 448 + 7×64", contenders, exact=exact_gradient(ours, x, y), flops=flops, budget=5)


def as_graph(work, device):
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            work()
        with torch.cuda.graph(graph, stream=stream):
            result = work()
    return lambda: graph.replay() or result


@pytest.mark.parametrize(
    ("n", "d"),
    [(16, 64), (64, 64), (448, 64), (2048, 64), (4480, 64), (16, 512), (64, 512), (4480, 512), (64, 5120), (448, 5120)],
)
def test_sweep(device, compare, n, d):
    x, y = features(n, d, device)
    functions = {"ours": cka, "eager": baselines.cka, "KeOps": keops_cka() if (n, d) == (448, 64) else None}
    contenders = {name: gradient(function, x, y) for name, function in functions.items()}
    contenders["`(x * y).sum()`"] = gradient(lambda x, y: (x * y).sum(), x, y) if (n, d) == (16, 64) else None
    exact = exact_gradient(cka, x, y) if n <= 2048 else None
    compare(
        f"CKA, n = {n:,}, d = {d:,}", contenders, exact=exact, flops=4 * n * n * d, sweep=(str(device), d, n), budget=1
    )


def test_batch(device, compare):
    x, y = (rows.view(80, 64, 512) for rows in features(80 * 64, 512, device))

    def ours(x, y):
        return cka(x, y).sum()

    contenders = {"ours": gradient(ours, x, y), "eager": gradient(lambda x, y: baselines.batched_cka(x, y).sum(), x, y)}
    compare(
        "CKA, batch of 80, n = 64", contenders, exact=exact_gradient(ours, x, y), flops=80 * 4 * 64 * 64 * 512, budget=1
    )


@pytest.mark.parametrize(("n", "d"), [(4096, 768), (16_384, 256), (50_000, 64)])
def test_linear_in_feature_space(device, compare, n, d):
    x, y = features(n, d, device)

    def ours(x, y):
        return cka(x, y, kernel="linear")

    contenders = {"ours": gradient(ours, x, y), "eager": gradient(baselines.linear_cka, x, y)}
    contenders["ours with its defaults"] = gradient(lambda x, y: fk.cka(x, y, kernel="linear"), x, y)
    exact = exactly(lambda x, y: gradient(baselines.linear_cka, x, y)(), x, y)
    compare(f"Linear CKA, n = {n:,}, d = {d}", contenders, exact=exact, flops=8 * n * d * d, budget=2)


HARD_ROWS = {
    "two tight clusters": lambda x: 1e-3 * x + x[torch.arange(len(x)) % 2],
    "80% zero rows": lambda x: x * (torch.arange(len(x), device=x.device) % 5 == 0)[:, None],
    "one row × 1e6": lambda x: torch.cat([1e6 * x[:1], x[1:]]),
}


@pytest.mark.parametrize("name", HARD_ROWS)
def test_hard_rows(device, compare, name):
    """With no baseline: distances from a plain Gram matrix are far off here."""
    x, y = torch.randn(2, 2048, 512, device=device)
    hard = HARD_ROWS[name](x).requires_grad_()
    contenders = {"ours": gradient(cka, hard, y), "Gaussian rows": gradient(cka, x.requires_grad_(), y)}
    compare(f"CKA, n = 2,048, {name}", contenders, exact=exact_gradient(cka, hard, y), memory=False, budget=2)


def test_beyond_the_tile_budget(device, compare):
    """With no baseline, which would hold several n×n matrices."""
    large, small = (gradient(cka, *features(n, 64, device)) for n in (20_000, 4000))
    contenders = {"ours": large, "as many pairs at n = 4,000": lambda: [small() for _ in range(25)] and None}
    compare("CKA, n = 20,000, d = 64", contenders, flops=4 * 20_000**2 * 64, budget=0)
