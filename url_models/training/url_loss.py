"""URL's objective (Li, Liu and Bilen, ICCV 2021, eq. 2)."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

import fastkernels as fk
from url_models.errors import UserError, require_choice
from url_models.limits import require_at_least
from url_models.methods.task import widened

FeatureLoss = Callable[[Tensor, Tensor], Tensor]  # (adapted student rows, teacher rows), both normalised, to a mean
PerDomain = float | Sequence[float]
TERMS = ("cross_entropy", "kl", "feature")
_PAIRWISE: dict[str, FeatureLoss] = {
    "l2": lambda student, teacher: (student - teacher).square().sum(1).mean(),
    "cosine": lambda student, teacher: 1 - (student * teacher).sum(1).mean(),
}


class URLLoss(nn.Module):
    """URL's objective, for a training loop of your own. It owns a linear adaptor for each domain.

    It is the sum over domains of cross-entropy + w(step) · (kl_weight · T² · KL + feature_weight · feature loss). Call
    it with the arguments of `terms`. Given half-precision features, CKA takes its rows in that format. All else is
    computed in float32.

    Args:
        width: Of the student's features.
        teacher_widths: Of each domain's teacher's.
        feature_loss: `"cka"`, `"l2"`, `"cosine"`, or a function of the student's and the teacher's normalised rows.
        feature_weight: λᶠ. One number, or one for each domain.
        kl_weight: λᵖ. One number, or one for each domain.
        anneal_steps: Over which w falls from 1 to 0. One number, or one for each domain.
        temperature: T, which softens both predictions.
        group: A process group. Each rank then passes its own rows, and under DistributedDataParallel the gradients
            equal one process's on the whole batch.

    Examples:
        >>> import torch, url_models as um
        >>> features, logits = torch.randn(16, 8, requires_grad=True), torch.randn(16, 3)
        >>> loss = um.URLLoss(8, [32])
        >>> loss([features], [logits], [torch.arange(16) % 3], [torch.randn(16, 32)], [torch.randn(16, 3)]).backward()
    """

    def __init__(
        self,
        width: int,
        teacher_widths: Sequence[int],
        *,
        feature_loss: str | FeatureLoss = "cka",
        feature_weight: PerDomain = 1.0,
        kl_weight: PerDomain = 1.0,
        anneal_steps: PerDomain = math.inf,
        temperature: float = 4.0,
        group: Any = None,
    ) -> None:
        super().__init__()
        if isinstance(feature_loss, str):
            require_choice("feature loss", feature_loss, ("cka", *_PAIRWISE))
        self.adaptors = nn.ModuleList(nn.Linear(width, teacher_width, bias=False) for teacher_width in teacher_widths)
        for weight in self.adaptors.parameters():
            nn.init.xavier_normal_(weight)
        self.feature_loss = _PAIRWISE.get(feature_loss) if isinstance(feature_loss, str) else feature_loss
        self.cka = fk.CKALoss(unbiased=False, median_grad=False, reduction="none", group=group)  # as the paper has it
        self.feature_weights = self._each("feature_weight", feature_weight)
        self.kl_weights = self._each("kl_weight", kl_weight)
        self.anneal_steps = self._each("anneal_steps", anneal_steps)
        require_at_least(0, feature_weight=min(self.feature_weights), kl_weight=min(self.kl_weights))
        self.temperature, self.group = temperature, group

    def _each(self, name: str, value: Any) -> list[Any]:
        values = list(value) if isinstance(value, Sequence) else [value] * len(self.adaptors)
        if len(values) != len(self.adaptors):
            raise UserError(f"{name} needs one entry for each of {len(self.adaptors)} domains, but has {len(values)}.")
        return values

    def annealing(self, step: int) -> list[float]:
        """Return each domain's w. Where it is 0, that teacher's outputs may be None."""
        return [1 - step / steps if step < steps else 0.0 for steps in self.anneal_steps]

    def forward(self, *inputs: Any, **options: Any) -> Tensor:
        """The sum of `terms`, which takes the same arguments."""
        return self.terms(*inputs, **options).sum()

    def terms(
        self,
        features: Sequence[Tensor],
        logits: Sequence[Any],
        labels: Sequence[Any],
        teacher_features: Sequence[Any],
        teacher_logits: Sequence[Any],
        step: int = 0,
        rank_sizes: Sequence[Sequence[int]] | None = None,
    ) -> Tensor:
        """Return the loss in its parts. Each list has one tensor for each domain.

        Args:
            features: The student's, (n, width).
            logits: The student's, (n, classes). Where these or the labels are None, there is no cross-entropy.
            labels: (n,).
            teacher_features: (n, that teacher's width).
            teacher_logits: (n, classes).
            step: Of training, for the annealing.
            rank_sizes: Every rank's batch size for each domain, which spares a group the exchange of them.

        Returns:
            (domains, 3): the weighted cross-entropy, KL and feature terms.
        """
        inputs = features, logits, labels, teacher_features, teacher_logits
        return self._terms(*inputs, [w or None for w in self.annealing(step)], rank_sizes)

    def _terms(
        self,
        features: Sequence[Tensor],
        logits: Sequence[Any],
        labels: Sequence[Any],
        teacher_features: Sequence[Any],
        teacher_logits: Sequence[Any],
        annealing: Sequence[Any],
        rank_sizes: Sequence[Sequence[int]] | None,
    ) -> Tensor:
        """Each w is None once it is 0. As a tensor, it can change without a compiled graph being built again."""
        for values in (features, logits, labels, teacher_features, teacher_logits):
            self._each("Each input", list(values))
        sizes = [len(rows) for rows in features]
        if self.group is not None and rank_sizes is None:
            rank_sizes = [sizes] * dist.get_world_size(self.group)
            dist.all_gather_object(rank_sizes, sizes, self.group)
        shares = rank_shares(sizes, rank_sizes)
        active = [number for number, w in enumerate(annealing) if w is not None and self.feature_weights[number]]
        with torch.autocast(features[0].device.type, enabled=False):
            matched = self._feature_terms(active, features, teacher_features, shares, rank_sizes)
            rows = []
            for number, (w, share, adaptor) in enumerate(zip(annealing, shares, self.adaptors, strict=True)):
                scores = None if logits[number] is None else widened(logits[number])
                entropy = kl = widened(features[number].new_zeros(()))
                if scores is not None and labels[number] is not None:
                    entropy = share * functional.cross_entropy(scores, labels[number])
                if scores is not None and w is not None and self.kl_weights[number]:
                    kl = share * (w * self.kl_weights[number]) * self._kl(scores, teacher_logits[number])
                if number in matched:
                    feature = w * self.feature_weights[number] * matched[number]
                else:  # an adaptor out of use still gets a gradient, of zero, which DistributedDataParallel waits for
                    feature = 0 * next(adaptor.parameters())[0, 0]
                rows.append(torch.stack([entropy, kl, feature]))
        return torch.stack(rows)

    def _kl(self, logits: Tensor, teacher_logits: Tensor) -> Tensor:
        ours, theirs = (
            (scores / self.temperature).log_softmax(1) for scores in (logits, teacher_logits.detach().to(logits))
        )
        return self.temperature**2 * functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)

    def _feature_terms(
        self,
        active: list[int],
        features: Sequence[Tensor],
        teacher_features: Sequence[Tensor],
        shares: list[float],
        rank_sizes: Sequence[Sequence[int]] | None,
    ) -> dict[int, Tensor]:
        ours = [functional.normalize(self.adaptors[number](widened(features[number]))) for number in active]
        theirs = [functional.normalize(widened(teacher_features[number].detach())) for number in active]
        if self.feature_loss is not None:
            losses = map(self.feature_loss, ours, theirs)
            return {number: shares[number] * loss for number, loss in zip(active, losses, strict=True)}
        if not active:
            return {}
        table = rank_sizes and [[sizes[number] for number in active] for sizes in rank_sizes]
        rows = [_stacked(ours), _stacked(theirs)]
        if features[0].dtype in (torch.bfloat16, torch.float16):  # so that a GPU multiplies them on tensor cores
            rows = [row.to(features[0].dtype) for row in rows]
        values = self.cka(*rows, [len(rows) for rows in ours], rank_sizes=table)
        return dict(zip(active, values, strict=True))


def rank_shares(sizes: Sequence[int], rank_sizes: Sequence[Sequence[int]] | None) -> list[float]:
    """Return what turns this rank's mean into its part of the whole batch's, given that DDP averages over the ranks."""
    table = rank_sizes or [sizes]
    return [size * len(table) / sum(column) for size, column in zip(sizes, zip(*table, strict=True), strict=True)]


def _stacked(parts: list[Tensor]) -> Tensor:
    """Columns of zeros change no distance, so teachers of several widths share one ragged call."""
    width = max(part.shape[1] for part in parts)
    return torch.cat(
        [functional.pad(part, (0, width - part.shape[1])) if part.shape[1] < width else part for part in parts]
    )
