"""What we are timed against: well-written PyTorch, and the papers' formulas taken literally."""

import math

import torch
from torch.nn import functional

import fastkernels as fk


def squared_distances(x):
    norms = x.square().sum(1)
    return torch.addmm(norms[:, None] + norms, x, x.T, alpha=-2)


_TRIANGLES = {}


def upper_triangle(n, device):
    if (n, device) not in _TRIANGLES:
        rows, columns = torch.triu_indices(n, n, 1, device=device)
        _TRIANGLES[n, device] = rows * n + columns
    return _TRIANGLES[n, device]


def forget_triangles():
    _TRIANGLES.clear()


def median(distances):
    return distances.detach().flatten()[upper_triangle(len(distances), distances.device)].median()


def rbf(x, scale=1.0, sigma=None):
    distances = squared_distances(x)
    return (distances * (-0.5 / (scale * (sigma**2 if sigma else median(distances))))).exp()


def centred(kernel):
    means = kernel.mean(1)
    return kernel - means - (means - means.mean())[:, None]


def dot(a, b):
    """BLAS counts elements in 32 bits."""
    return a @ b if len(a) < 2**31 else sum(map(torch.dot, a.split(2**30), b.split(2**30)))


def fits(n, device):
    """Whether CKA's matrices and its median's indices do."""
    return device.type != "cuda" or 32 * n * n < torch.cuda.get_device_properties(device).total_memory


def alignment(k, l):
    k, l = k.flatten(), l.flatten()
    return dot(k, l) / (dot(k, k) * dot(l, l)).sqrt()


def cka(x, y, sigma=None):
    return alignment(centred(rbf(x, sigma=sigma)), centred(rbf(y, sigma=sigma)))


def batched_exponents(x):
    """(batch, n, n): −D / 2·median."""
    norms = x.square().sum(2)
    distances = torch.baddbmm(norms[:, None] + norms[..., None], x, x.mT, alpha=-2)
    medians = distances.detach().flatten(1)[:, upper_triangle(x.shape[1], x.device)].median(1).values
    return distances * (-0.5 / medians[:, None, None])


def batched_cka(x, y):
    k, l = (torch.vmap(centred)(batched_exponents(side).exp()).flatten(1) for side in (x, y))
    return functional.cosine_similarity(k, l)


def linear_cka(x, y):
    x, y = x - x.mean(0), y - y.mean(0)
    if len(x) <= 2 * x.shape[1]:  # on few rows, the Gram matrices cost less
        return alignment(x @ x.T, y @ y.T)
    return (x.T @ y).square().sum() / ((x.T @ x).norm() * (y.T @ y).norm())


def linear_hsic(x, y):
    return (x.T @ (y - y.mean(0))).square().sum() / (len(x) - 1) ** 2


def hollow(kernel):
    return kernel - torch.diag(kernel.diagonal())


def hsic_from_sums(entries, a, b):
    n = len(a)
    return (entries + a.sum() * b.sum() / ((n - 1) * (n - 2)) - 2 * (a @ b) / (n - 2)) / (n * (n - 3))


def hsic(x, y):
    k, l = hollow(rbf(x)), hollow(rbf(y))
    return hsic_from_sums(dot(k.flatten(), l.flatten()), k.sum(1), l.sum(1))


def batchwise_cka(xs, ys):
    sums = 0
    for x, y in zip(xs, ys, strict=True):
        kernels = torch.stack([rbf(x).fill_diagonal_(0), rbf(y).fill_diagonal_(0)])
        n, entries, rows = len(x), kernels.flatten(1), kernels.sum(2)
        totals = rows.sum(1)
        products = entries @ entries.T + totals[:, None] * totals / ((n - 1) * (n - 2)) - 2 * rows @ rows.T / (n - 2)
        sums = sums + products / (n * (n - 3))
    return sums[0, 1] / (sums[0, 0] * sums[1, 1]).sqrt()


def label_kernel(same, scale):
    return hollow(same + (1 - same) * torch.as_tensor(-0.5 / scale).exp())


def value_and_variance(k, l):
    n, a, b, p = len(k), k.sum(1), l.sum(1), (k * l).sum(1)
    value = hsic_from_sums(p.sum(), a, b)
    h = (n - 2) ** 2 * p + (n - 2) * (p.sum() - k @ b - l @ a) - n * a * b + b.sum() * a + a.sum() * b - a @ b
    g = h / (2 * (n - 1) * (n - 2) * (n - 3))
    return value, 16 / n * (g - value).square().mean()


def hsic_variance(x, y):
    return value_and_variance(hollow(rbf(x)), hollow(rbf(y)))[1]


def power(k, l):
    value, variance = value_and_variance(k, l)
    return value / (variance + 1e-5).sqrt()


def search(z, labels):
    distances, same = squared_distances(z), (labels[:, None] == labels).to(z.dtype)
    distances = distances * (-0.5 / median(distances))
    # The clamp keeps the narrowest kernels out of the denormals, which would slow this several times over.
    kernels = ((distances / scale).clamp_min_(-40).exp_().fill_diagonal_(0) for scale in fk.DEFAULT_SCALES)
    return torch.stack(
        [power(k, label_kernel(same, scale)) for k, scale in zip(kernels, fk.DEFAULT_SCALES, strict=True)]
    )


def mokd_objective(z, l, l_sums, scale):
    k = hollow(rbf(z, scale))
    a, flat = k.sum(1), k.flatten()
    return len(z) * (3 * hsic_from_sums(flat @ flat, a, a) - hsic_from_sums(flat @ l.flatten(), a, l_sums))


def mokd_loss(weight, x, l, l_sums, scale):
    return mokd_objective(functional.normalize(x @ weight.T), l, l_sums, scale)


def pa_loss(weight, x, labels, averaging):
    z = x @ weight.T
    return functional.cross_entropy(10 * functional.normalize(z) @ functional.normalize(averaging @ z).T, labels)


def descend(loss, x, lr, *arguments):
    weight = torch.eye(x.shape[-1], dtype=x.dtype, device=x.device).repeat(*x.shape[:-2], 1, 1).requires_grad_()
    optimiser = torch.optim.Adadelta([weight], lr)
    for _ in range(40):
        optimiser.zero_grad()
        loss(weight, x, *arguments).backward()
        optimiser.step()
    return weight.detach()


def best_scale(powers):
    return powers.new_tensor(fk.DEFAULT_SCALES)[powers.argmax()]


def mokd(x, labels, loss=mokd_loss, powers=search):
    scale = best_scale(powers(functional.normalize(x), labels))
    l = label_kernel((labels[:, None] == labels).to(x.dtype), scale)
    return descend(loss, x, 0.25, l, l.sum(1), scale)


def batched_mokd(x, labels, prepare=lambda loss: loss):
    """Episodes of one size, (batch, n, d), with every product a batched one."""
    n, same = x.shape[1], (labels[:, None] == labels[..., None]).to(x.dtype)
    off_diagonal, hsic = 1 - torch.eye(n, device=x.device), torch.vmap(hsic_from_sums)

    def label_kernels(scale):
        return (same + (1 - same) * torch.as_tensor(-0.5 / scale).exp()) * off_diagonal

    def loss(weight, x):
        k = (batched_exponents(functional.normalize(x @ weight.mT, dim=2)) / scale).exp() * off_diagonal
        a = k.sum(2)
        return n * (3 * hsic((k * k).sum((1, 2)), a, a) - hsic((k * l).sum((1, 2)), a, l_sums)).sum()

    exponents = batched_exponents(functional.normalize(x, dim=2))
    powers = [
        torch.vmap(power)((exponents / scale).clamp_min_(-40).exp_().mul_(off_diagonal), label_kernels(scale))
        for scale in fk.DEFAULT_SCALES
    ]
    scale = x.new_tensor(fk.DEFAULT_SCALES)[torch.stack(powers).argmax(0), None, None]
    l = label_kernels(scale)
    l_sums = l.sum(2)
    return descend(prepare(loss), x, 0.25)


def averaging_matrix(labels, like):
    return functional.normalize(functional.one_hot(labels).T.to(like), p=1)


def pa(x, labels, loss=pa_loss):
    return descend(loss, x, 1.0, labels, averaging_matrix(labels, x))


def copa_loss(a, b, x, means, labels, log_sizes):
    """With one column for each class, and not for each row."""
    logits = math.exp(2) * functional.normalize(x @ a.T) @ functional.normalize(means @ b.T).T
    totals = (logits + log_sizes).logsumexp(1) + logits.logsumexp(0)[labels]
    return (totals / 2 - logits.gather(1, labels[:, None])[:, 0]).mean()


def copa(x, labels, loss=copa_loss):
    weights = [torch.eye(x.shape[-1], dtype=x.dtype, device=x.device, requires_grad=True) for _ in range(2)]
    optimiser = torch.optim.Adam(weights, 1e-3, weight_decay=0.1, fused=True)
    means, log_sizes = averaging_matrix(labels, x) @ x, labels.bincount().to(x.dtype).log()
    for _ in range(50):
        optimiser.zero_grad()
        loss(*weights, x, means, labels, log_sizes).backward()
        optimiser.step()
    return torch.stack(weights).detach()


def mmd(rows, m, scales):
    """Unbiased, of the first m rows against the rest, as one quadratic form. Its diagonal is a constant."""
    n, distances = len(rows) - m, squared_distances(rows)
    exponents = distances * (-0.5 / median(distances))
    kernel = sum((exponents / scale).exp() for scale in scales)
    sides = torch.block_diag(rows.new_ones(m, 1), rows.new_ones(n, 1))
    sums = sides.T @ kernel @ sides
    within = (sums[0, 0] - m * len(scales)) / (m * (m - 1)) + (sums[1, 1] - n * len(scales)) / (n * (n - 1))
    return within - 2 * sums[0, 1] / (m * n)


def linear_mmd(x, y):
    (x_variance, x_mean), (y_variance, y_mean) = torch.var_mean(x, 0), torch.var_mean(y, 0)
    return (x_mean - y_mean).square().sum() - x_variance.sum() / len(x) - y_variance.sum() / len(y)


@torch.compiler.disable  # which would unroll it
def draw_orders(n, count, device):
    return torch.stack([torch.arange(n, device=device), *(torch.randperm(n, device=device) for _ in range(count))], 1)


def two_sample_test(x, y, permutations):
    """Every relabelling at once, as one product of the kernel with a matrix of signs."""
    k, n = rbf(torch.cat([x, y])).fill_diagonal_(0), len(x) + len(y)
    is_x = (draw_orders(n, permutations, x.device) < len(x)).to(k.dtype)
    within_x, x_with_all, m = (is_x * (k @ is_x)).sum(0), k.sum(0) @ is_x, len(x)
    within_y = k.sum() - 2 * x_with_all + within_x
    values = within_x / (m * (m - 1)) + within_y / ((n - m) * (n - m - 1)) - 2 * (x_with_all - within_x) / (m * (n - m))
    return (values >= values[0]).float().mean()


def precision_recall(real, generated, k=5):
    radii = [squared_distances(rows).topk(k + 1, largest=False).values[:, -1] for rows in (real, generated)]
    across = torch.addmm(real.square().sum(1)[:, None] + generated.square().sum(1), real, generated.T, alpha=-2)
    in_real, in_generated = across < radii[0][:, None], across < radii[1]
    shares = in_real.any(0), in_generated.any(1), in_real.sum(0) / k, in_real.any(1)
    return torch.stack([share.float().mean() for share in shares])


def kid(x, y):
    xx, yy, xy = ((a @ b.T / x.shape[1] + 1) ** 3 for a, b in ((x, x), (y, y), (x, y)))
    return sum((k.sum() - k.trace()) / (len(k) * (len(k) - 1)) for k in (xx, yy)) - 2 * xy.mean()


def cmmd(x, y):
    x, y = functional.normalize(x), functional.normalize(y)
    xx, yy, xy = (((a @ b.T - 1) / 100).exp().mean() for a, b in ((x, x), (y, y), (x, y)))
    return 1000 * (xx + yy - 2 * xy)


def witness(x, y):
    members = torch.block_diag(x.new_ones(len(x), 1), y.new_ones(len(y), 1))
    means = rbf(torch.cat([x, y])).fill_diagonal_(0) @ members / (members.sum(0) - members)
    return means[:, 1] - means[:, 0]


def mutual_knn(x, y, k=10):
    units = functional.normalize(x), functional.normalize(y)
    ours, theirs = ((rows @ rows.T).fill_diagonal_(-2).topk(k).indices for rows in units)
    return (ours[:, :, None] == theirs[:, None]).sum() / ours.numel()


def permutation_test(x, y, permutations):
    k, l = centred(rbf(x)), rbf(y)
    orders = (torch.randperm(len(x), device=x.device) for _ in range(permutations))
    sums = torch.stack([k.flatten() @ l.index_select(0, order).index_select(1, order).flatten() for order in orders])
    return (1 + (sums >= k.flatten() @ l.flatten()).sum()) / (1 + permutations)


def cka_matrix(xs, ys, kernel):
    build = rbf if kernel == "rbf" else lambda x: x @ x.T
    left, right = (
        functional.normalize(torch.stack([centred(build(x)).flatten() for x in layers])) for layers in (xs, ys)
    )
    return left @ right.T


def literal_hsic(x, y):
    h = torch.eye(len(x), device=x.device) - 1 / len(x)
    return ((h @ rbf(x) @ h) * (h @ rbf(y) @ h)).sum()


def literal_cka(x, y):
    """Products with H, and six kernel matrices."""
    return literal_hsic(x, y) / (literal_hsic(x, x) * literal_hsic(y, y)).sqrt()


def literal_unbiased(k, l):
    n, product = len(k), k @ l
    return (product.trace() + k.sum() * l.sum() / ((n - 1) * (n - 2)) - 2 * product.sum() / (n - 2)) / (n * (n - 3))


def literal_search(z, labels):
    """Kernels and medians anew for each scale, and HSIC from a matrix product."""
    same, found = (labels[:, None] == labels).to(z.dtype), []
    for scale in fk.DEFAULT_SCALES:
        k, l = hollow(rbf(z, scale)), label_kernel(same, scale)
        found.append(power(k, l) + 0 * literal_unbiased(k, l))
    return torch.stack(found)


def literal_mokd_loss(weight, x, l, _, scale):
    z = functional.normalize(x @ weight.T)
    return len(x) * (
        3 * literal_unbiased(hollow(rbf(z, scale)), hollow(rbf(z, scale))) - literal_unbiased(hollow(rbf(z, scale)), l)
    )
