"""1 − CKA as a module."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fastkernels.arguments import KERNELS, Number, Sigma, Sizes, require_choice, sigma_pair
from fastkernels.distributed import gather_rows
from fastkernels.functional import cka

REDUCTIONS = ("mean", "sum", "none")


class CKALoss(nn.Module):
    """1 − CKA, reduced over a batch of problems. The other options are those of `cka`.

    3-D input is refused unless `batched`, since (samples, tokens, width) would be misread in silence. With a process
    `group`, each problem has the rows of every rank, and under DistributedDataParallel the gradients equal one
    process's on the whole batch. An `nn.Parameter` as `sigma` or `scale` is registered, and any other tensor follows
    the module's device.
    """

    sigma: Any
    sigma_y: Any
    scale: Any

    def __init__(
        self,
        *,
        kernel: str = "rbf",
        sigma: Sigma = None,
        scale: Number = 1.0,
        unbiased: bool = False,
        median_grad: bool = False,
        reduction: str = "mean",
        batched: bool = False,
        group: Any = None,
    ) -> None:
        super().__init__()
        require_choice("kernel", kernel, KERNELS)
        require_choice("reduction", reduction, REDUCTIONS)
        self.kernel, self.unbiased, self.median_grad = kernel, unbiased, median_grad
        self.reduction, self.batched, self.group = reduction, batched, group
        sigmas = list(sigma) if isinstance(sigma, (tuple, list)) else [sigma]
        self.paired = len(sigmas) != 1
        values: dict[str, Any] = {"scale": scale}
        if self.paired:
            values["sigma"], values["sigma_y"] = sigma_pair(sigma)
        else:
            values["sigma"] = sigmas[0]
        for name, value in values.items():
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(
        self, x: Tensor, y: Tensor, sizes: Sizes = None, *, rank_sizes: Sequence[Sequence[int]] | None = None
    ) -> Tensor:
        """`rank_sizes`, every rank's `sizes` in rank order, spares a group the exchange of them and its wait."""
        if not self.batched and isinstance(x, Tensor) and x.ndim == 3:
            raise ValueError(
                f"x: expected (n, d), but got {tuple(x.shape)}; use x.flatten(1) for one row per sample, "
                "or CKALoss(batched=True) for (batch, n, d)"
            )
        if self.group is not None:
            x, y, sizes = gather_rows(x, y, sizes, self.group, rank_sizes)
        losses = 1 - cka(
            x,
            y,
            kernel=self.kernel,
            sigma=(self.sigma, self.sigma_y) if self.paired else self.sigma,
            scale=self.scale,
            unbiased=self.unbiased,
            sizes=sizes,
            median_grad=self.median_grad,
        )
        if self.reduction == "none" or losses.ndim == 0:
            return losses
        return losses.mean() if self.reduction == "mean" else losses.sum()

    def extra_repr(self) -> str:
        return f"kernel={self.kernel!r}, unbiased={self.unbiased}, reduction={self.reduction!r}"
