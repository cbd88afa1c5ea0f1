"""The formulas in plain PyTorch. They work in float64 where the device has it, and hold whole n×n matrices."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from fastkernels._inputs.arguments import Problem, Request, least_rows, result_dtype
from fastkernels._inputs.sequences import TokenRule

# A 32nd of the coordinates holds nearly all of a massive token of GPT-2, T5 or ViT-B.
_COORDINATES_FOR_ONE_MASSIVE = 32
_HEAVY_ROWS = 8  # of each side, which the linear kernel's formula in feature space sets apart


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def widened(x: Tensor) -> Tensor:
    return x.to(widest(x.device)) if x.is_floating_point() else x


def centred_rows(x: Tensor) -> Tensor:
    x = x - x[..., :1, :]  # so that equal rows give exactly zero
    return x - x.mean(-2, keepdim=True)


def squared_distances(x: Tensor) -> Tensor:
    """Exact values from the rows' differences, with the derivatives of the Gram formula."""
    centred = centred_rows(x)
    norms = centred.square().sum(-1)
    smooth = norms[..., :, None] + norms[..., None, :] - 2 * centred @ centred.mT
    exact = torch.cdist(x.detach(), x.detach(), compute_mode="donot_use_mm_for_euclid_dist").square()
    return exact + (smooth - smooth.detach())


def median_distance(distances: Tensor, differentiable: bool) -> Tensor:
    """The lower median of the positive distances above the diagonal, or 1 where there are none."""
    upper = distances.triu(1).flatten(-2)
    median = torch.where(upper > 0, upper, math.nan).detach().nanmedian(-1, keepdim=True).values
    if differentiable:  # through the first pair at that distance
        median = torch.where(median > 0, upper.gather(-1, (upper == median).byte().argmax(-1, keepdim=True)), median)
    return torch.where(median > 0, median, 1)[..., 0]


def in_proportion(median: Tensor, distances: Tensor) -> Tensor:
    """Return the same value, with the derivatives of a multiple of the rows' total variance, which ΣD is."""
    total = distances.sum((-2, -1))
    total = torch.where(total > 0, total, 1)
    return median * (total / total.detach())


def squared_bandwidth(distances: Tensor, median_grad: bool | None) -> Tensor:
    median = median_distance(distances, bool(median_grad))
    return in_proportion(median, distances) if median_grad is None else median


def kernel_matrices(x: Tensor, labels: bool, scales: Tensor, base: float, request: Request) -> Tensor:
    """Return the kernels as (..., terms, n, n), up to an added constant, which no statistic sees.

    `scales` is (..., terms).
    """
    scales, kernel = scales[..., None, None], request.kernel
    if labels:
        same = (x[..., :, None] == x[..., None, :]).to(scales.dtype)
    if kernel == "linear":
        return (same if labels else centred_rows(x) @ centred_rows(x).mT)[..., None, :, :] + 0 * scales
    if kernel == "polynomial":
        u = None if labels else x @ x.mT / x.shape[-1]
        return (same if u is None else u * (3 + u * (3 + u)))[..., None, :, :] + 0 * scales
    distances = 2 - 2 * same if labels else squared_distances(x)
    if kernel == "energy":
        return -root(distances)[..., None, :, :] + 0 * scales
    unit = base or squared_bandwidth(distances, request.median_grad)[..., None, None, None]
    u = distances[..., None, :, :] / (scales * unit)
    if kernel == "rbf":
        logarithm = -u / 2
    elif kernel == "imq":
        logarithm = -u.log1p() / 2
    else:
        raise NotImplementedError(f"the reference has no formula for the kernel {kernel!r}")
    nearly_one = logarithm.mean((-2, -1), keepdim=True) > -1
    return torch.where(nearly_one, logarithm.expm1(), logarithm.exp())


def without_diagonal(matrix: Tensor) -> Tensor:
    return matrix * (1 - torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device))


def dot(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((-2, -1))


def centre(kernel: Tensor, unbiased: bool) -> Tensor:
    """The centred kernel, scaled so that HSIC is the dot product of two. Rounding noise counts as zero."""
    n = kernel.shape[-1]
    if unbiased:
        kernel = without_diagonal(kernel)
        rows = kernel.sum(-1, keepdim=True)
        total = rows.sum(-2, keepdim=True)
        centred = without_diagonal(kernel - (rows + rows.mT) / (n - 2) + total / ((n - 1) * (n - 2)))
    else:
        rows = kernel.mean(-1, keepdim=True)
        centred = kernel - rows - rows.mT + rows.mean(-2, keepdim=True)
    is_noise = dot(centred, centred) <= (64 * torch.finfo(kernel.dtype).eps) ** 2 * dot(kernel, kernel)
    return centred * ~is_noise[..., None, None] / (n * (n - 3) if unbiased else (n - 1) ** 2) ** 0.5


def variance(k: Tensor, l: Tensor) -> Tensor:
    """Return the variance of unbiased HSIC (Song et al. 2012)."""
    n = k.shape[-1]
    k, l = without_diagonal(k), without_diagonal(l)
    a, b, p = (matrix.sum(-1, keepdim=True) for matrix in (k, l, k * l))
    sum_a, sum_b, sum_p, a_dot_b = (vector.sum(-2, keepdim=True) for vector in (a, b, p, a * b))
    h = (n - 2) ** 2 * p + (n - 2) * (sum_p - k @ b - l @ a) - n * a * b + sum_b * a + sum_a * b - a_dot_b
    g = h / (2 * (n - 1) * (n - 2) * (n - 3))
    return 16 / n * g.var((-2, -1), correction=0)


def root(square: Tensor) -> Tensor:
    """The square root, with a zero gradient at zero."""
    return torch.where(square == 0, 1, square).sqrt() * (square != 0)


def normalised(cross: Tensor, x_self: Tensor, y_self: Tensor) -> Tensor:
    """CKA from three HSICs. It is zero where either kernel is."""
    norms = root(x_self) * root(y_self)
    return cross / torch.where(norms == 0, 1, norms) * (norms != 0)


def scales_of(x: Tensor, factors: Tensor | None, request: Request) -> Tensor:
    """Return each term's scales for x and for y, as (..., terms, 2)."""
    scales = torch.tensor(request.scales, dtype=x.dtype, device=x.device)[:, None].expand(-1, 2)
    return scales if factors is None else scales * factors


def split(problem: Problem) -> list[Problem]:
    """A ragged batch's problems."""
    x, y, factors, request, _ = problem
    sizes = list(request.sizes or [])
    return [
        Problem(rows, others, None if factors is None else factors[number], request._replace(sizes=None))
        for number, (rows, others) in enumerate(zip(x.split(sizes), y.split(sizes), strict=True))
    ]


def kept_rows(problem: Problem) -> Problem:
    """Return one problem's kept rows alone or, if they are too few, rows of zeros. This reads the device."""
    x, y, factors, request, keep = problem
    assert keep is not None
    least = least_rows(request.unbiased)
    if int(keep.sum()) >= least:
        return Problem(x[keep], y[keep], factors, request)
    nothing = keep.new_zeros(())
    return Problem(x[:least].where(nothing, 0), y[:least].where(nothing, 0), factors, request)


def dependence(problem: Problem, for_derivatives: bool = False) -> Tensor:
    """Compute what the native operation of this name does.

    `for_derivatives` of that operation, it saves memory: it works in the result's precision, or in feature space.
    """
    x, y, factors, request, keep = problem
    if keep is not None and keep.ndim > 1:
        parts = map(Problem, x, y, [None] * len(x) if factors is None else factors, [request] * len(x), keep)
        return torch.stack([dependence(part, for_derivatives) for part in parts])
    if keep is not None:
        return dependence(kept_rows(problem), for_derivatives)
    if request.sizes is not None:
        return torch.stack([dependence(part, for_derivatives) for part in split(problem)])
    is_linear = request.kernel == "linear" and request.statistic in ("cka", "hsic") and y.is_floating_point()
    with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
        if for_derivatives and is_linear and factors is None and x.shape[-2] > 128 + x.shape[-1] + y.shape[-1]:
            return _linear_statistic(widened(x), widened(y), request).to(result_dtype(x))
        dtype = result_dtype(x) if for_derivatives else widest(x.device)
        value = _statistic(x.to(dtype), y.to(dtype) if y.is_floating_point() else y, factors, request)
    return value.to(result_dtype(x))


def hsic_from_sums(entries: Tensor, totals: Tensor, rows: Tensor, n: int, unbiased: bool) -> Tensor:
    """HSIC from Σ K∘L, 1ᵀK1 · 1ᵀL1 and (K1)·(L1). The unbiased estimate's leave out the diagonals."""
    if unbiased:
        return (entries + totals / ((n - 1) * (n - 2)) - 2 * rows / (n - 2)) / (n * (n - 3))
    return (entries + totals / n**2 - 2 * rows / n) / (n - 1) ** 2


def _linear_statistic(x: Tensor, y: Tensor, request: Request) -> Tensor:
    """Linear CKA or HSIC with no n×n matrix. The longest rows' entries are formed one by one, or they would cancel."""
    n, diagonal = x.shape[-2], float(request.unbiased)
    x, y = (rows - rows.detach().median(-2, keepdim=True).values for rows in (x, y))
    first = x.detach().norm(dim=-1).topk(_HEAVY_ROWS).indices
    second = y.detach().norm(dim=-1).scatter(-1, first, -1.0).topk(_HEAVY_ROWS).indices
    places = torch.cat([first, second], -1)[..., None]
    is_own = (places == torch.arange(n, device=x.device)).to(x.dtype)  # (..., heavy, n)
    is_light = 1 - is_own.sum(-2, keepdim=True)

    def parts(rows: Tensor) -> tuple[Tensor, ...]:
        """The light rows, the diagonal that they leave out, the kernel's heavy rows, and all of its row sums."""
        light, heavy = rows * is_light.mT, rows.take_along_dim(places, -2) @ rows.mT * (1 - diagonal * is_own)
        norms = diagonal * light.square().sum(-1, keepdim=True)
        sums = light @ light.sum(-2, keepdim=True).mT - norms + (heavy.sum(-2, keepdim=True) * is_light).mT
        return light, norms, heavy, sums + is_own.mT @ heavy.sum(-1, keepdim=True)

    def hsic(p: tuple[Tensor, ...], q: tuple[Tensor, ...]) -> Tensor:
        entries = (p[0].mT @ q[0]).square().sum((-2, -1)) - dot(p[1], q[1]) + dot(p[2] * (1 + is_light), q[2])
        return hsic_from_sums(entries, p[3].sum((-2, -1)) * q[3].sum((-2, -1)), dot(p[3], q[3]), n, request.unbiased)

    of_x, of_y = parts(x), parts(y)
    if request.statistic == "hsic":
        return len(request.scales) * hsic(of_x, of_y)
    return normalised(hsic(of_x, of_y), hsic(of_x, of_x).clamp_min(0), hsic(of_y, of_y).clamp_min(0))


def _statistic(x: Tensor, y: Tensor, factors: Tensor | None, request: Request) -> Tensor:
    n, scales = x.shape[-2], scales_of(x, factors, request)
    k = kernel_matrices(x, False, scales[..., 0], request.bases[0], request)
    l = kernel_matrices(y, not y.is_floating_point(), scales[..., 1], request.bases[1], request)
    k_centred, l_centred = centre(k, request.unbiased), centre(l, request.unbiased)
    cross, x_self, y_self = dot(k_centred, l_centred), dot(k_centred, k_centred), dot(l_centred, l_centred)
    if request.statistic == "hsic":
        return cross.sum(-1)
    if request.statistic == "cka":
        return normalised(cross, x_self, y_self)[..., 0]
    if request.statistic == "mokd":
        return n * (request.gamma * x_self[..., -1] - cross[..., 0])
    if request.statistic == "ssl-hsic":
        return n * (request.gamma * root(x_self) - cross)[..., 0]
    spread = variance(k, l) * (x_self != 0) * (y_self != 0)
    return torch.stack([cross, spread, scales_of(x, None, request)[:, 0] + 0 * cross.detach()], -1)


def centred_kernel(x: Tensor, factors: Tensor | None, request: Request) -> tuple[Tensor, Tensor]:
    x = widened(x)
    kernel = kernel_matrices(x, False, scales_of(x, factors, request)[..., 0], request.bases[0], request)
    return centre(kernel, request.unbiased)[..., 0, :, :], x.new_ones(x.shape[:-2])


def quadratic_forms(x: Tensor, y: Tensor | None, vectors: Tensor, request: Request) -> tuple[Tensor, Tensor]:
    """Compute what the native reduction of this name does, as the next two functions also do."""
    x, matrices = widened(x), []
    for side, rows in enumerate([x] if y is None else [x, widened(y)]):
        scales = scales_of(x, None, request)[:, side]
        matrices.append(
            centre(kernel_matrices(rows, not rows.is_floating_point(), scales, request.bases[side], request), True)
        )
    sizes = torch.stack([dot(matrix, matrix).sqrt() for matrix in matrices]).prod(0)
    matrix = torch.stack(matrices).prod(0) / torch.where(sizes > 0, sizes, 1)[:, None, None]
    return (vectors.to(x) * (matrix @ vectors.to(x))).sum(1), sizes


def kernel_products(x: Tensor, vectors: Tensor, request: Request) -> tuple[Tensor, Tensor]:
    x = widened(x)
    (kernel,) = kernel_matrices(x, False, scales_of(x, None, request)[:, 0], request.bases[0], request)
    return (without_diagonal(kernel) @ vectors.to(x)).to(vectors.dtype), kernel[0, 0]


def neighbours(x: Tensor, count: int, split: int) -> tuple[Tensor, Tensor]:
    distances, is_first = squared_distances(widened(x)), torch.arange(len(x), device=x.device) < split
    across = is_first[:, None] != is_first
    nearest = distances.masked_fill(across, math.inf).fill_diagonal_(math.inf).sort(dim=1, stable=True)
    inside = across & ((distances < nearest.values[:, count - 1, None]) | (distances == 0))
    return nearest.indices[:, :count], torch.stack([inside.sum(1), inside.sum(0)], 1)


def random_bits(n: int, count: int, seed: int, first: int, device: torch.device | str) -> Tensor:
    """Return the (n, count) hashes of csrc/common/resamples.h. int64 wraps round as its unsigned numbers do."""

    def scrambled(bits: Tensor) -> Tensor:
        for shift, factor in ((30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 1)):
            bits = (bits ^ (bits >> shift) & (2 ** (64 - shift) - 1)) * factor
        return bits

    step = 0x9E3779B97F4A7C15 - 2**64
    starts = scrambled(seed + torch.arange(first, first + count, device=device) * step)
    return scrambled(starts + torch.arange(n, device=device)[:, None] * step)


def resamples(n: int, count: int, chosen: int | None, seed: int, first: int) -> Tensor:
    """Draw what the native reduction of this name does."""
    uniforms = random_bits(n, count, seed, first, "cpu") >> 32 & (2**32 - 1)
    if chosen is None:
        return (2 * (uniforms >> 31) - 1).bfloat16()
    taken, wanted = torch.empty_like(uniforms, dtype=torch.bfloat16), torch.full_like(uniforms[0], chosen)
    for i, uniform in enumerate(uniforms):
        taken[i] = is_taken = uniform * (n - i) >> 32 < wanted
        wanted -= is_taken.long()
    return taken


def kept_tokens(targets: Sequence[Tensor], rule: TokenRule) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each pair of layers' flags of x's tokens, of y's and of its rows, and the masks' soundness."""
    everything, reals = targets[0].new_ones((), dtype=torch.bool), []
    for mask, length in zip((rule.x_mask, rule.y_mask), rule.lengths, strict=True):
        real = everything.expand(rule.samples, length) if mask is None else mask != 0
        rank = real.cumsum(1) - rule.skip_first
        is_chosen = rank == 1 if rule.pool == "first" else rank == rank[:, -1:] if rule.pool == "last" else everything
        reals.append((real & (rank > 0) & is_chosen).expand(len(targets), -1, -1))
    if rule.outliers:
        massive = torch.stack([massive_tokens(target, reals[1][0], rule.outliers) for target in targets])
        reals[1] = reals[1] & ~massive
        if rule.lengths[0] == rule.lengths[1]:  # x loses them too, if it has the same tokens
            if rule.x_mask is not None and rule.y_mask is not None:
                massive = massive & ((rule.x_mask != 0) == (rule.y_mask != 0)).all()
            reals[0] = reals[0] & ~massive
    rows = [real.flatten(1) if rule.pool == "tokens" else real.any(2) for real in reals if real.shape[2]]
    is_sound = torch.stack([everything, *(holds for holds, _ in rule.mask_checks())]).all()
    return reals[0], reals[1], rows[0] & rows[-1], torch.where(is_sound, 1.0, math.nan)


def massive_tokens(tokens: Tensor, real: Tensor, outliers: float) -> Tensor:
    """Return a (samples, tokens) mask of the real tokens that hold a massive activation.

    Such a token is loud: its norm is over `outliers` times its sample's median. But so is an event among quiet tokens.
    What sets it apart is that most of its squared norm lies in a few coordinates, the same in every sample.
    Tokens that are all zeros, as padding without a mask is, are not counted in the median. Infinity stays, to be seen.
    """
    tokens, dtype = tokens.detach(), result_dtype(tokens)
    norms = torch.linalg.vector_norm(tokens, dim=2, dtype=dtype)
    counted = real & (norms > 0) & (norms < torch.inf)
    middle = ((counted.sum(1, keepdim=True) - 1) // 2).clamp_min(0)
    is_loud = counted & (norms > outliers * norms.where(counted, torch.inf).sort(1).values.gather(1, middle))

    # Each sample's loudest token, if it has a loud one, votes with each coordinate's share of its squared norm.
    largest, place = norms.where(is_loud, 0).max(1, keepdim=True)
    loudest = tokens.gather(1, place[..., None].expand(-1, -1, tokens.shape[2]))[:, 0]
    votes = (loudest / largest).where(largest > 0, 0).square().sum(0)
    most_votes, few = votes.topk(tokens.shape[2] // _COORDINATES_FOR_ONE_MASSIVE)
    in_few = torch.linalg.vector_norm(tokens.index_select(2, few), dim=2, dtype=dtype)
    return is_loud & (in_few > 0.5**0.5 * norms) & (most_votes.sum() > votes.sum() / 2)


def token_means(tokens: Tensor, flags: Tensor) -> Tensor:
    """Return each sample's mean over its flagged tokens. Nothing at another position reaches it."""
    return tokens.where(flags[..., None], 0).sum(1, dtype=result_dtype(tokens)) / flags.sum(1, keepdim=True).clamp_min(
        1
    )


def centroid_loss(z: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy of ten times the cosine to each class's centroid."""
    classes = labels.unique(return_inverse=True)[1]
    sums = functional.one_hot(classes).to(z.dtype).T @ z
    return functional.cross_entropy(10 * functional.normalize(z) @ functional.normalize(sums).T, classes)


def copa_loss(x: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return CoPA's loss.

    Each row is to pick out its own centroid among all the rows' centroids, and each of those its own row.
    """
    sums = (labels[:, None] == labels).to(x.dtype) @ x
    logits = math.exp(2) * functional.normalize(x @ weights[0].T) @ functional.normalize(sums @ weights[1].T).T
    own = torch.arange(len(x), device=x.device)
    return (functional.cross_entropy(logits, own) + functional.cross_entropy(logits.T, own)) / 2


@torch.inference_mode(False)
@torch.enable_grad()
def fit_projection(problem: Problem, steps: int, lr: float, decay: float, history: bool) -> tuple[Tensor, Tensor]:
    x, labels, factors, request, _ = problem
    if request.sizes is not None or x.ndim > 2:
        each_factor = [None] * len(x) if factors is None else factors
        problems = split(problem) if request.sizes else map(Problem, x, labels, each_factor, [request] * len(x))
        fits = [fit_projection(problem, steps, lr, decay, history) for problem in problems]
        return torch.stack([fit[0] for fit in fits]), torch.stack([fit[1] for fit in fits])
    x, labels = widened(x).clone(), labels.clone()
    weight, copa = torch.eye(x.shape[1], dtype=x.dtype, device=x.device), request.statistic == "copa"
    weight = (weight.repeat(2, 1, 1) if copa else weight).requires_grad_()
    optimiser = (torch.optim.Adam if copa else torch.optim.Adadelta)([weight], lr=lr, weight_decay=decay)
    weights, losses = [weight.detach().clone()], x.new_empty(steps)
    for step in range(steps):
        if copa:
            loss = copa_loss(x, labels, weight)
        elif request.statistic == "centroid":
            loss = centroid_loss(x @ weight.T, labels)
        else:
            loss = dependence(Problem(functional.normalize(x @ weight.T), labels, factors, request))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        losses[step] = loss.detach()
        weights += [weight.detach().clone()] * history
    return (torch.stack(weights) if history else weight.detach()).to(problem.x.dtype), losses.to(problem.x.dtype)
