"""From (samples, tokens, width) and a mask to rows."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastkernels.arguments import require_choice

POOLS = ("tokens", "mean", "first", "last")
Pool = str | Callable[[Tensor, Tensor], Tensor]  # a function gets the tokens, with zeros for padding, and the mask


def require_pool(pool: Pool | None) -> None:
    if pool is not None and not callable(pool):
        require_choice("pool", pool, POOLS)


def checked_mask(mask: Tensor, name: str = "mask") -> Tensor:
    """(samples, tokens), true at real tokens. This reads the device."""
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        found = tuple(mask.shape) if isinstance(mask, Tensor) else type(mask).__name__
        raise ValueError(f"{name}: expected a (samples, tokens) tensor, but got {found}")
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError(
            f"{name}: expected 1 or true at real tokens and 0 at padding, but got other values; "
            "for an additive mask, give mask == 0"
        )
    if empty := (~mask.bool().any(1)).nonzero()[:, 0].tolist():
        raise ValueError(f"{name}: expected a real token in every sample, but sample {empty[0]} has none")
    return mask.bool()


def pooled(tokens: Tensor, mask: Tensor | None, pool: Pool) -> Tensor:
    """One row for each sample or, with "tokens", for each real token. Nothing at a masked position reaches it."""
    mask = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask.to(tokens.device)
    if mask.shape != tokens.shape[:2]:
        raise ValueError(f"mask: expected the shape {tuple(tokens.shape[:2])}, but got {tuple(mask.shape)}")
    if pool == "tokens":
        return tokens[mask].flatten(1)
    if pool in ("first", "last"):  # padding may be on either side
        place = mask.byte().argmax(1) if pool == "first" else mask.shape[1] - 1 - mask.flip(1).byte().argmax(1)
        return tokens[torch.arange(len(tokens), device=tokens.device), place].flatten(1)
    real = tokens.flatten(2).where(mask[..., None], 0)
    if callable(pool):
        return pool(real, mask)
    return real.sum(1, dtype=torch.promote_types(real.dtype, torch.float32)) / mask.sum(1, keepdim=True)
