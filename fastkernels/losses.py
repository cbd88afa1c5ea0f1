"""CKA, HSIC and MMD as modules, for rows, padded sequences and lists of layers."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastkernels._inputs import sequences
from fastkernels._inputs.arguments import (
    KERNELS,
    LayerProblem,
    LayerRows,
    Number,
    Sigma,
    Sizes,
    as_rows,
    checked_sizes,
    least_rows,
    make_problem,
    make_request,
    paired_inputs,
    require_choice,
    sigma_pair,
    whole_number,
)
from fastkernels._inputs.arrays import sample_tensors
from fastkernels._inputs.distributed import HasGroup, RankSizes, gather_layers, gather_rows, with_shared_classes
from fastkernels._inputs.memory import Memory, require_lasting_classes
from fastkernels._inputs.samples import pooled_samples
from fastkernels._inputs.sequences import Layers, Masks, Pool
from fastkernels._native import contracts, tokens, torch_state
from fastkernels._native.paths import solve, solve_layers
from fastkernels.functional import summed_mmd

REDUCTIONS = ("mean", "sum", "none")


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none" or losses.ndim == 0:
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def _padded(rows: Tensor, least: int) -> Tensor:
    return torch.cat([rows, rows.new_zeros(least - len(rows), *rows.shape[1:])]) if len(rows) < least else rows


def _keep_setting(module: nn.Module, name: str, value: Any) -> None:
    """A parameter is registered, and any other tensor follows the module's device."""
    if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
        module.register_buffer(name, value)
    else:
        setattr(module, name, value)


def _keep_pool(loss: Any, pool: Pool | None, skip_first: int, outliers: float | None, batched: bool) -> None:
    """Checks and sets a loss's options for 3-D input."""
    sequences.require_pool(pool)
    if (pool is None and skip_first) or (pool is not None and batched):
        raise ValueError("pool: skip_first needs one, and batched, whose first dimension is of problems, takes none")
    loss.skip_first, loss.batched = whole_number("skip_first", skip_first, 0), batched
    loss.outliers = sequences.checked_outliers(outliers, pool)
    vars(loss)["pool"] = pool
    if isinstance(pool, nn.Module):  # so that its weights are the loss's
        loss.pooling = pool


class _DependenceLoss(HasGroup, nn.Module):
    batched: bool
    skip_first: int
    statistic: str
    sigma: Any
    sigma_y: Any
    scale: Any
    pool: Pool | None
    outliers: float | None = None

    def __init__(
        self,
        *,
        kernel: str = "rbf",
        sigma: Sigma = None,
        scale: Number = 1.0,
        unbiased: bool = True,
        median_grad: bool | None = None,
        reduction: str = "mean",
        batched: bool = False,
        group: Any = None,
        pool: Pool | None = None,
        skip_first: int = 0,
        pairs: Sequence[tuple[int, int]] | None = None,
        outliers: float | None = 3.0,
        memory: int = 0,
    ) -> None:
        super().__init__()
        require_choice("kernel", kernel, KERNELS)
        require_choice("reduction", reduction, REDUCTIONS)
        _keep_pool(self, pool, skip_first, outliers, batched)
        if unbiased not in (True, False):
            raise ValueError(f"unbiased: expected True or False, but got {unbiased!r}")
        self.kernel, self.unbiased, self.median_grad = kernel, unbiased, median_grad
        self.reduction, self.group, self.pairs = reduction, group, pairs
        self.memory = Memory(memory) if whole_number("memory", memory, 0) else None
        if memory and batched:
            raise ValueError("memory: it joins the rows of one problem, so it can't go with batched")
        sigmas = list(sigma) if isinstance(sigma, (tuple, list)) else [sigma]
        self.paired = len(sigmas) != 1
        if self.paired:
            sigmas = sigma_pair(sigma)
        _keep_setting(self, "scale", scale)
        _keep_setting(self, "sigma", sigmas[0])
        if self.paired:
            _keep_setting(self, "sigma_y", sigmas[1])

    def forward(
        self,
        x: Layers,
        y: Layers,
        sizes: Sizes = None,
        *,
        mask: Masks = None,
        rank_sizes: RankSizes = None,
    ) -> Tensor:
        """Compute the loss.

        Args:
            x: (n, d), (samples, tokens, width) with a pool, or a list of such layers.
            y: The same, with widths of its own.
            sizes: Splits the rows of 2-D inputs into problems of these sizes, which run in one call and give one result
                each.
            mask: (samples, tokens), true or 1 at real tokens, or a pair for x and y.
            rank_sizes: Every rank's `sizes` in rank order, which spares a group the exchange of them and its wait. With
                a pool, a rank's one size is its samples or, for `"tokens"`, its samples times its tokens.

        Returns:
            A scalar or, with `reduction="none"`, one loss for each problem.
        """
        has_lists = isinstance(x, (tuple, list)) or isinstance(y, (tuple, list))
        if self.pool is None and mask is not None:
            raise ValueError(sequences.MASK_NEEDS_POOL)
        if self.pool is None and not has_lists:
            if not self.batched and isinstance(x, Tensor) and x.ndim == 3:
                raise sequences.needs_pool("x", x)
            if self.memory is None:
                return self._of_rows(x, y, sizes, rank_sizes)
            require_lasting_classes(x, y)
            x, y = with_shared_classes(x, y, self.group)
        if sizes is not None or self.batched:
            raise ValueError(
                "sizes and batched split plain rows, so they go with neither a pool, lists nor a memory. The third "
                "argument is sizes, so give a mask by name, as mask="
            )
        pairs = sequences.layer_pairs(x, y, self.pairs)
        runs = sequences.paired_sequences(pairs, mask, self.pool, self.skip_first, self.outliers)
        rows, soundness = tokens.rows_of(runs, self.pool)
        if callable(self.pool):  # whose rows may be anything
            runs = sequences.paired_sequences(list(zip(rows.xs, rows.ys, strict=True)), None, None, 0, None)
            rows = LayerRows([x for run in runs for x in run.xs], [y for run in runs for y in run.ys], rows.keep)
        return self._of_layers(rows, soundness, self.reduction if has_lists else "sum", rank_sizes)

    def reset_memory(self) -> None:
        """Forget the rows of earlier calls."""
        if self.memory is not None:
            self.memory = Memory(self.memory.size)

    def _of_rows(self, x: Any, y: Any, sizes: Sizes, rank_sizes: RankSizes) -> Tensor:
        if self.group is not None:
            x, y, sizes = gather_rows(x, y, sizes, self.group, rank_sizes)
        x, y = paired_inputs(x, y)
        counts, least = checked_sizes(sizes, x, 0) or [x.shape[-2]], least_rows(self.unbiased)
        if max(counts) < least:
            raise sequences.too_few_rows(least, max(counts))
        if min(counts) >= least:
            return _reduced(self._losses(x, y, None if sizes is None else counts), self.reduction)
        # A problem that is too small gets rows of zeros, which keeps the others in their places, and then drops out.
        large = [count >= least for count in counts]
        x, y = (torch.cat([_padded(part, least) for part in sample.split(counts)]) for sample in (x, y))
        losses = self._losses(x, y, [max(count, least) for count in counts])
        losses = torch.stack([loss if kept else 0 * loss for loss, kept in zip(losses, large, strict=True)])
        return losses.sum() / sum(large) if self.reduction == "mean" else _reduced(losses, self.reduction)

    def _of_layers(self, rows: LayerRows, soundness: Tensor | None, reduction: str, rank_sizes: RankSizes) -> Tensor:
        least = least_rows(self.unbiased)
        if self.group is not None:
            rows = gather_layers(rows, self.group, rank_sizes)
        if self.memory is not None and self.training and not torch_state.in_inference_mode():
            if soundness is not None and rows.keep is not None:  # nothing is remembered through a wrong mask
                rows = LayerRows(rows.xs, rows.ys, rows.keep & (soundness == 1))
            rows = self.memory.joined(rows, is_repeat=torch_state.in_backward())
        if rows.row_count() < least:
            raise sequences.too_few_rows(least, rows.row_count())
        request, factors = make_request(self.statistic, rows.xs[0], (len(rows.xs),), **self._options())
        losses = self._as_losses(solve_layers(LayerProblem(rows, factors, request)))
        if rows.keep is None:
            return _reduced(losses, reduction)
        # The number of kept rows stays on the device, so a pair that has too few drops out by its weight.
        soundness = losses.new_ones(()) if soundness is None else soundness.to(losses.dtype)
        weights = (rows.keep.sum(1) >= least) * soundness
        weights = weights / weights.sum().clamp_min(1) if reduction == "mean" else weights
        return losses * weights if reduction == "none" else losses.dot(weights)

    def _options(self) -> dict[str, Any]:
        return {
            "kernel": self.kernel,
            "sigma": (self.sigma, self.sigma_y) if self.paired else self.sigma,
            "scales": [self.scale],
            "unbiased": self.unbiased,
            "median_grad": self.median_grad,
        }

    def _losses(self, x: Tensor, y: Tensor, sizes: Sizes) -> Tensor:
        return self._as_losses(solve(make_problem(self.statistic, x, y, sizes=sizes, **self._options())))

    def _as_losses(self, values: Tensor) -> Tensor:
        return 1 - values if self.statistic == "cka" else values

    def extra_repr(self) -> str:
        pool = "" if self.pool is None else f", pool={self.pool!r}"
        return f"kernel={self.kernel!r}, unbiased={self.unbiased}, reduction={self.reduction!r}{pool}"


class CKALoss(_DependenceLoss):
    """1 − CKA of x and y: (n, d) rows, (samples, tokens, width) with a `pool`, or two lists of such layers.

    Call it as `loss(x, y)`, with any `mask=`: (samples, tokens), true at real tokens, or a pair for x and y.

    Args:
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma²: a number, a tensor, or a pair for the two sides. By default
            sigma² is the median squared distance. An `nn.Parameter` is registered, here and as `scale`.
        scale: Multiplies sigma².
        unbiased: Use the unbiased estimate, which needs 4 rows. The biased one needs 2, and rates noise as a match
            where rows are few.
        median_grad: How a gradient passes through the median. By default it has no part along a rescaling of the rows.
            True is the exact derivative, and False holds the median constant.
        reduction: `"mean"`, `"sum"` or `"none"`, over pairs of layers, `sizes` or a batch. A problem with too few
            rows gives 0 and drops out of the mean. If the shapes show that all have too few, the call is refused.
        batched: 3-D input is (problems, n, d). Without this or a pool it is refused.
        group: A process group. Each problem then has every rank's rows, and under DistributedDataParallel the gradients
            equal one process's on the whole batch.
        pool: How (samples, tokens, width) becomes rows. `"tokens"` makes each real token a row. `"mean"`, `"first"`,
            `"last"`, or a function of the tokens and the mask, make one for each sample.
        skip_first: Leaves out each sample's first real tokens.
        pairs: (i, j) for each pair of layers. By default the lists are paired evenly, from first to last.
        outliers: A massive token of y counts as padding, on both sides of that pair of layers. Its norm is over this
            many times the median in its sample, and lies mostly in a few coordinates that the samples share.
            None keeps every token, and so do `"first"` and `"last"`.
        memory: In training mode, so many of the last rows of earlier calls join each batch, detached. The gradient is
            scaled so that accumulating small batches approaches one large batch. Each use needs its own loss.

    Examples:
        >>> import torch, fastkernels as fk
        >>> student, teacher = torch.randn(8, 5, 16, requires_grad=True), torch.randn(8, 5, 32)
        >>> mask = torch.arange(5) < torch.tensor([5, 2, 3, 5, 4, 1, 2, 3])[:, None]
        >>> fk.CKALoss(pool="tokens")(student, teacher, mask=mask).backward()
        >>> bool(student.grad[~mask].any())
        False
    """

    statistic = "cka"


class HSICLoss(_DependenceLoss):
    """HSIC of x and y, which falls as they become independent.

    Call it as `loss(x, y)`, on the inputs and any `mask=` that `CKALoss` takes. y may also be an attribute of each
    sample: (samples,) labels or numbers, or (samples, k) numbers. With `pool="tokens"` it goes to each of that sample's
    tokens, or is (samples, tokens) labels. One tensor is paired with every layer of a list.

    Args:
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma²: a number, a tensor, or a pair for the two sides. By default
            sigma² is the median squared distance. An `nn.Parameter` is registered, here and as `scale`.
        scale: Multiplies sigma².
        unbiased: On by default. The loss may then be negative.
        median_grad: How a gradient passes through the median. By default it has no part along a rescaling of the rows.
            True is the exact derivative, and False holds the median constant.
        reduction: `"mean"`, `"sum"` or `"none"`, over pairs of layers, `sizes` or a batch. A problem with too few
            rows gives 0 and drops out of the mean. If the shapes show that all have too few, the call is refused.
        batched: 3-D input is (problems, n, d). Without this or a pool it is refused.
        group: A process group. Each problem then has every rank's rows, and under DistributedDataParallel the gradients
            equal one process's on the whole batch.
        pool: How (samples, tokens, width) becomes rows. `"tokens"` makes each real token a row. `"mean"`, `"first"`,
            `"last"`, or a function of the tokens and the mask, make one for each sample.
        skip_first: Leaves out each sample's first real tokens.
        pairs: (i, j) for each pair of layers. By default the lists are paired evenly, from first to last.
        outliers: A massive token of y counts as padding, on both sides of that pair of layers. Its norm is over this
            many times the median in its sample, and lies mostly in a few coordinates that the samples share.
            None keeps every token, and so do `"first"` and `"last"`.
        memory: In training mode, so many of the last rows of earlier calls join each batch, detached. The gradient is
            scaled so that accumulating small batches approaches one large batch. Each use needs its own loss.

    Examples:
        >>> import torch, fastkernels as fk
        >>> features, attribute = torch.randn(64, 16, requires_grad=True), torch.arange(64) % 2
        >>> fk.HSICLoss()(features, attribute).backward()
    """

    statistic = "hsic"


class MMDLoss(nn.Module):
    """`mmd` of x, (m, d), and y, (n, d), summed over several bandwidths in one pass.

    Call it as `loss(x, y)`. With a `pool`, each is (samples, tokens, width), and `mask=` is a pair for x and y.

    Args:
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma². By default sigma² is the pooled rows' median squared distance.
        scales: Multiples of sigma², at most 64.
        unbiased: Use the unbiased estimate, which needs 2 rows in each sample and may be negative.
        median_grad: Differentiate through the median, which is otherwise a constant.
        reduction: `"mean"`, `"sum"` or `"none"`, over a batch of pairs of samples.
        batched: 3-D input is (problems, rows, d). Without this or a pool it is refused.
        pool: How (samples, tokens, width) becomes rows, as in `CKALoss`.
        skip_first: Leaves out each sample's first real tokens.
        outliers: A massive token of either side counts as padding. Its norm is over this many times the median in its
            sample, and lies mostly in a few coordinates that the samples share.
            None keeps every token, and so do `"first"` and `"last"`.

    Examples:
        >>> import torch, fastkernels as fk
        >>> source = torch.randn(32, 8, requires_grad=True)
        >>> fk.MMDLoss()(source, torch.randn(48, 8) + 1).backward()
    """

    sigma: Any
    pool: Pool | None = None
    batched = False
    skip_first: int
    outliers: float | None

    def __init__(
        self,
        *,
        kernel: str = "rbf",
        sigma: Number | None = None,
        scales: Sequence[float] = (0.25, 1.0, 4.0),
        unbiased: bool = True,
        median_grad: bool = False,
        reduction: str = "mean",
        batched: bool = False,
        pool: Pool | None = None,
        skip_first: int = 0,
        outliers: float | None = 3.0,
    ) -> None:
        super().__init__()
        require_choice("kernel", kernel, KERNELS)
        require_choice("reduction", reduction, REDUCTIONS)
        if not hasattr(scales, "__len__") or not 1 <= len(scales) <= contracts.MAX_TERMS:
            raise ValueError(f"scales: expected a list of 1 to {contracts.MAX_TERMS} numbers, but got {scales!r}")
        self.kernel, self.scales, self.unbiased = kernel, [float(scale) for scale in scales], unbiased
        self.median_grad, self.reduction = median_grad, reduction
        _keep_setting(self, "sigma", sigma)
        _keep_pool(self, pool, skip_first, outliers, batched)

    def forward(self, x: Tensor, y: Tensor, *, mask: Masks = None) -> Tensor:
        """Compute the loss.

        Args:
            x: (m, d), or (samples, tokens, width) with a pool.
            y: The other sample, of the same width.
            mask: A pair of (samples, tokens) masks, true or 1 at real tokens, or one for both.

        Returns:
            A scalar or, with `batched` and `reduction="none"`, one loss for each problem.
        """
        if self.pool is None:
            if mask is not None:
                raise ValueError(sequences.MASK_NEEDS_POOL)
            x, y = sample_tensors(x, y)
            for name, sample in (("x", x), ("y", y)):
                if not self.batched and as_rows(name, sample).ndim == 3:
                    raise sequences.needs_pool(name, sample)
            return _reduced(self._loss(as_rows("x", x), as_rows("y", y), None), self.reduction)
        samples, keeps, soundness = [], [], []
        for name, sample, own_mask in zip("xy", (x, y), sequences.mask_pair(mask), strict=True):
            run = sequences.unpaired_sequences(name, sample, own_mask, self.pool, self.skip_first, self.outliers)
            (_, (rows,), keep), is_sound = tokens.rows_of([run], self.pool)
            samples.append(as_rows(name, rows).flatten(0, -2))
            keeps.append(rows.new_ones(len(samples[-1]), dtype=torch.bool) if keep is None else keep[0])
            soundness += [] if is_sound is None else [is_sound]
        loss = self._loss(samples[0], samples[1], torch.cat(keeps) if soundness else None)
        return loss * (soundness[0] * soundness[-1]) if soundness else loss

    def _loss(self, x: Tensor, y: Tensor, keep: Tensor | None) -> Tensor:
        if (rows := min(x.shape[-2], y.shape[-2])) < (least := 2 if self.unbiased else 1):
            raise sequences.too_few_rows(least, f"{rows} in one sample")
        return summed_mmd(
            pooled_samples(x, y, least), self.kernel, self.sigma, self.scales, self.unbiased, self.median_grad, keep
        )
