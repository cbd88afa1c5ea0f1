"""One small call of every kernel, for sanitizers: `python -m tests.cuda.every_kernel DEVICE`."""

import math
import sys
from itertools import product

import torch

import fastkernels as fk
from fastkernels._native import engine
from tests.helpers import related, with_gradients


def run_all(x, y):
    labels, sigma, sizes = torch.arange(150) % 7, torch.tensor(3.0), [131, 19]
    mask = torch.arange(50) < torch.tensor([9, 30, 2])[:, None]
    near = torch.cat([x[:80], x[:5] + 1e-3, x[0] + 1e-3 * x[85:]])  # tiles with a few near pairs, and with many
    gains, pooled = 1 + 99 * (torch.arange(150) % 50 == 0), fk.CKALoss(pool="mean", unbiased=False)
    loud = x.index_add(1, labels[:1], gains[:, None].to(x.dtype)).view(3, 50, -1)  # with a massive first token
    return [
        *with_gradients(lambda x, y: fk.cka(x, y, scale=0.01), near, y),
        *with_gradients(lambda x: fk.cka(x, y[:100], kernel="linear"), x[:100].index_fill(0, labels[:1], 1e12)),
        *with_gradients(lambda x: fk.cka(x, y[:20]), x[:20].repeat(1, 60)),  # which is wider than a warp takes
        *with_gradients(lambda x, y: fk.cka(x, y, sizes=sizes, median_grad=True), x, y),
        *with_gradients(lambda x, sigma: fk.hsic_with_variance(x, labels, sigma=sigma), x, sigma),
        *fk.fit_projection(x, labels, steps=2, sizes=sizes),
        *fk.fit_projection(x, labels, steps=2, sizes=sizes, loss="centroid"),
        *fk.fit_copa(x, labels, steps=2, sizes=sizes),
        *with_gradients(lambda x, y: fk.CKALoss(pool="tokens")(x.view(3, 50, -1), y.view(3, 50, -1), mask=mask), x, y),
        *with_gradients(lambda x: pooled([x, x[..., :9]], loud, mask=mask), x.view(3, 50, -1)),
        *with_gradients(lambda x: fk.cka(x, y.bfloat16(), kernel="linear"), (x[:, :9] * gains[:, None]).bfloat16()),
        *fk.fit_projection(x[:, :8], labels, steps=2, sizes=sizes, loss="centroid"),  # whose products are split
        fk.cka_matrix([x, y]),
        *fk.witness(x[:80], x[80:]),
        torch.tensor(fk.precision_recall(x[:80], x[80:])),
        torch.tensor(fk.independence_test(x, y, method="bootstrap", permutations=9, scale=1.0, seed=0)),
        *with_gradients(lambda x: fk.mmd(x[:20], x[20:40], kernel="polynomial", unbiased=False), x),
        *with_gradients(fk.cka, x.bfloat16(), y.half()),
        *with_gradients(lambda x: fk.MMDLoss()(x[:80], x[80:]), x.bfloat16()),
    ]


if __name__ == "__main__":
    with fk.use_backend("native"), torch.device(sys.argv[1]):
        for budget, work in product((engine.TILE_BUDGET, {"cpu": 0, "cuda": 0}), (engine.LIBRARY_WORK, -math.inf)):
            engine.TILE_BUDGET, engine.LIBRARY_WORK = budget, work
            assert all(result.isfinite().all() for result in run_all(*related(150, 70, 5)))
