"""MMD, and CKA on padded tokens, forward and backward."""

import torch

import fastkernels as fk
from bench import baselines
from bench.inputs import exact_gradient, features, gradient

SCALES = (0.25, 0.5, 1.0, 2.0, 4.0)


def test_mmd(device, compare, compiled):
    """The floor is the pooled rows' triangular Gram product, and the gradient's: 3N²d with both samples' gradients."""
    x, y = features(512, 512, device)
    baselines.upper_triangle(1024, x.device)
    rows = torch.cat([x, y]).detach().requires_grad_()

    def ours(rows, _):
        return fk.MMDLoss(scales=SCALES)(rows[:512], rows[512:])

    def plain(rows, _):
        return baselines.mmd(rows, 512, SCALES)

    functions = {"ours": ours, "eager": plain, "compiled": compiled and compiled(plain)}
    contenders = {name: gradient(function, rows, y) for name, function in functions.items()}
    compare("MMD, 512 + 512 rows, 5 scales", contenders, exact=exact_gradient(ours, rows, y), flops=3 * 1024**2 * 512)


def test_linear_mmd(device, compare):
    x, y = features(50_000, 64, device)

    def ours(x, y):
        return fk.mmd(x, y, kernel="linear")

    contenders = {"ours": gradient(ours, x, y), "eager": gradient(baselines.linear_mmd, x, y)}
    compare(
        "Linear MMD, 50,000 + 50,000 rows, d = 64",
        contenders,
        exact=exact_gradient(baselines.linear_mmd, x, y),
        budget=1,
    )


def test_padded_tokens(device, compare):
    """The baseline selects the real tokens, which a compiled graph can't, and which waits for a GPU."""
    x, y = (sample.detach().view(4, 16, 64, 256) for sample in features(4096, 256, device))
    mask = torch.arange(64, device=device) < torch.linspace(16, 64, 16, device=device)[:, None]

    def ours(x, y):
        return fk.CKALoss(pool="tokens", unbiased=False, median_grad=False)(x.unbind(), y.unbind(), mask=mask)

    def plain(x, y):
        return 1 - torch.stack([baselines.cka(a[mask], b[mask]) for a, b in zip(x, y, strict=True)]).mean()

    contenders = {"ours": gradient(ours, x.requires_grad_(), y), "eager": gradient(plain, x, y)}
    work = f"CKA on {int(mask.sum())} real tokens of 1,024, 4 layers of width 256"
    compare(work, contenders, exact=exact_gradient(ours, x, y))
