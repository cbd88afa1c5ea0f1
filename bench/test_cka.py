"""CKA, forward and backward to x. The floor is two triangular Gram products and one gradient product: 4n²d."""

import importlib.util

import pytest
import torch

import fastkernels as fk
from bench import baselines, timing
from bench.inputs import exact_gradient, exactly, features, gradient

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


@pytest.mark.parametrize(("n", "target"), [(448, 4), (2048, 5)])
def test_cka(device, compare, compiled, n, target):
    x, y = features(n, 512, device)
    baselines.upper_triangle(n, x.device)
    functions = {"ours": fk.cka, "eager": baselines.cka, "compiled": compiled and compiled(baselines.cka)}
    functions["literal"] = baselines.literal_cka
    contenders = {name: gradient(function, x, y) for name, function in functions.items()}
    contenders["ckatorch, forward only"] = ckatorch_forward(x, y)
    exact, flops = exact_gradient(fk.cka, x, y), 4 * n * n * 512
    compare(f"CKA, n = {n:,}", contenders, exact=exact, flops=flops, targets=(target, None), sweep=(n, 512), budget=6)


def test_url_step(device, compare, compiled):
    x, y = features(sum(URL_SIZES), 512, device)

    def ours(x, y):
        return fk.cka(x, y, sizes=URL_SIZES).sum()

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
    compare(
        "URL step, 448 + 7×64", contenders, exact=exact_gradient(ours, x, y), flops=flops, targets=(5, 10), budget=6
    )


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
    functions = {"ours": fk.cka, "eager": baselines.cka, "KeOps": keops_cka() if (n, d) == (448, 64) else None}
    contenders = {name: gradient(function, x, y) for name, function in functions.items()}
    exact = exact_gradient(fk.cka, x, y) if n <= 2048 else None
    compare(f"CKA, n = {n:,}, d = {d:,}", contenders, exact=exact, flops=4 * n * n * d, sweep=(n, d), budget=1)


def test_batch(device, compare):
    x, y = (each.view(80, 64, 512) for each in features(80 * 64, 512, device))

    def ours(x, y):
        return fk.cka(x, y).sum()

    contenders = {"ours": gradient(ours, x, y), "eager": gradient(lambda x, y: baselines.batched_cka(x, y).sum(), x, y)}
    compare(
        "CKA, batch of 80, n = 64", contenders, exact=exact_gradient(ours, x, y), flops=80 * 4 * 64 * 64 * 512, budget=1
    )


def test_linear_in_feature_space(device, compare):
    x, y = features(50_000, 64, device)

    def ours(x, y):
        return fk.cka(x, y, kernel="linear")

    contenders = {"ours": gradient(ours, x, y), "eager": gradient(baselines.linear_cka, x, y)}
    exact = exactly(lambda x, y: gradient(baselines.linear_cka, x, y)(), x, y)
    compare("Linear CKA, n = 50,000, d = 64", contenders, exact=exact, budget=1)


@pytest.mark.parametrize("n", [20_000, 50_000])
def test_beyond_the_tile_budget(device, record, n):
    """Once, and with no baseline, which would hold several n×n matrices."""
    work, seconds = gradient(fk.cka, *features(n, 64, device)), []
    memory = timing.peak_bytes(lambda: seconds.append(timing.seconds_for(work, device)), device)
    record(f"CKA, n = {n:,}, d = 64", seconds[0], memory=memory, floor=4 * n * n * 64 / timing.best_rate(device))


def test_large_on_a_gpu(device, compare):
    if device.type != "cuda":
        pytest.skip("needs a GPU")
    x, y = features(16_384, 512, device)
    contenders = {"ours": gradient(fk.cka, x, y), "eager": gradient(baselines.cka, x, y)}
    compare("CKA, n = 16,384", contenders, flops=4 * 16_384**2 * 512, targets=(None, 3))
