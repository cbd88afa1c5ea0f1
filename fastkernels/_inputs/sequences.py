"""From (samples, tokens, width) and a mask to rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastkernels._inputs.arguments import require_choice
from fastkernels._native import torch_state

POOLS = ("tokens", "mean", "first", "last")
Pool = str | Callable[[Tensor, Tensor], Tensor]  # a function gets the tokens, with zeros for padding, and the mask
Layers = Tensor | Sequence[Tensor]
Masks = Tensor | Sequence[Tensor | None] | None  # one, or a pair for x and y
_NOT_A_MASK = "mask: expected only 1 or true, at real tokens, and 0; for an additive mask, give mask == 0"
MASKS_DIFFER = 'mask: pool="tokens" needs the same tokens on both sides, but the masks differ; use pool="mean"'


class PairedRows(NamedTuple):
    x: Tensor  # (pairs of layers, rows, width), with zeros in the rows that are not kept
    y: Tensor  # the same, or (pairs, rows) labels
    keep: Tensor | None  # (rows,), or None for all
    is_sound: Tensor | None  # the checks of the masks that could not be read


def require_pool(pool: Pool | None) -> None:
    if pool is not None and not callable(pool):
        require_choice("pool", pool, POOLS)


def needs_pool(name: str, layer: Tensor) -> ValueError:
    return ValueError(
        f'{name}: expected (n, d), but got {tuple(layer.shape)}; give the loss pool="tokens" or "mean" for sequences, '
        f"use {name}.flatten(1) for one row per sample, or give it batched=True for (batch, n, d)"
    )


def mask_pair(mask: Masks) -> list[Any]:
    masks = list(mask) if isinstance(mask, (tuple, list)) else [mask, mask]
    if len(masks) != 2:
        raise ValueError(f"mask: expected one, or a pair for x and y, but got {len(masks)}")
    for each in masks:
        if each is not None and (not isinstance(each, Tensor) or each.ndim != 2):
            found = tuple(each.shape) if isinstance(each, Tensor) else type(each).__name__
            raise ValueError(f"mask: expected a (samples, tokens) tensor, but got {found}")
    return masks


def checked_mask(mask: Tensor) -> Tensor:
    """True at real tokens, of which every sample has one. This reads the device."""
    mask_pair([mask, None])
    if not ((mask == 0) | (mask == 1)).all():
        raise ValueError(_NOT_A_MASK)
    if empty := (~mask.bool().any(1)).nonzero()[:, 0].tolist():
        raise ValueError(f"mask: expected a real token in every sample, but sample {empty[0]} has none")
    return mask.bool()


def pooled(tokens: Tensor, mask: Tensor | None, pool: Pool) -> Tensor:
    """One row for each sample or, with "tokens", for each real token. Nothing at a masked position reaches it."""
    mask = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask.to(tokens.device)
    _require_fit(mask, tokens)
    if pool == "tokens":
        return tokens[mask].flatten(1)
    if pool in ("first", "last"):  # padding may be on either side
        place = mask.byte().argmax(1) if pool == "first" else mask.shape[1] - 1 - mask.flip(1).byte().argmax(1)
        return tokens[torch.arange(len(tokens), device=tokens.device), place].flatten(1)
    real = tokens.flatten(2).where(mask[..., None], 0)
    if callable(pool):
        return pool(real, mask)
    return real.sum(1, dtype=torch.promote_types(real.dtype, torch.float32)) / mask.sum(1, keepdim=True).clamp_min(1)


def _require_fit(mask: Tensor, tokens: Tensor) -> None:
    if mask.shape != tokens.shape[:2]:
        raise ValueError(f"mask: expected the shape {tuple(tokens.shape[:2])}, but got {tuple(mask.shape)}")


def padded(values: Tensor, dimension: int, least: int) -> Tensor:
    """With zeros at the end of that dimension, up to this length."""
    missing = least - values.shape[dimension]
    return functional.pad(values, [0, 0] * (values.ndim - 1 - dimension) + [0, missing]) if missing > 0 else values


def layer_pairs(x: Layers, y: Layers, pairs: Sequence[tuple[int, int]] | None) -> list[tuple[Any, Any]]:
    xs, ys = (list(each) if isinstance(each, (tuple, list)) else [each] for each in (x, y))
    if not xs or not ys or not all(isinstance(each, Tensor) and each.ndim for each in (*xs, *ys)):
        raise ValueError("x and y: expected a tensor each, or a list of at least one")
    if pairs is not None:
        if not pairs or not all(-len(xs) <= i < len(xs) and -len(ys) <= j < len(ys) for i, j in pairs):
            raise ValueError(f"pairs: expected places among {len(xs)} and {len(ys)} layers, but got {pairs}")
        return [(xs[i], ys[j]) for i, j in pairs]
    if isinstance(x, Tensor) or isinstance(y, Tensor):
        return [(one, other) for one in xs for other in ys]
    gaps = min(len(xs), len(ys)) - 1

    def at(layers: list[Any], step: int) -> Any:
        """The layer nearest to step / gaps of the way along."""
        return layers[(2 * step * (len(layers) - 1) + gaps) // (2 * gaps) if gaps else -1]

    return [(at(xs, step), at(ys, step)) for step in range(gaps + 1)]


def paired_rows(
    x: Layers, y: Layers, mask: Masks, pool: Pool | None, skip_first: int, pairs: Sequence[tuple[int, int]] | None
) -> PairedRows:
    """For a loss: every shape is known beforehand, and nothing is read from a GPU or within a compiled graph."""
    sides, given = list(zip(*layer_pairs(x, y, pairs), strict=True)), mask_pair(mask)
    masks = [_token_mask(layers, own, pool, skip_first) for layers, own in zip(sides, given, strict=True)]
    if mask is not None and all(each is None for each in masks):
        raise ValueError(f"mask: expected (samples, tokens, width) to go with it, but got {tuple(sides[0][0].shape)}")
    checks = _mask_checks(given, masks, pool)
    if skip_first:
        masks = [None if each is None else each & (each.cumsum(1) > skip_first) for each in masks]

    shape = next((each.shape[:2] for layers in sides for each in layers if _has_tokens(each, pool)), None)
    xs = [_rows_of("x", each, masks[0], pool, shape) for each in sides[0]]
    ys = [_rows_of("y", each, masks[1], pool, shape) for each in sides[1]]
    counts = [len(each) for each in (*xs, *ys)]
    if any(each != counts[0] for each in counts):
        raise ValueError(f"x and y: expected the same rows from every layer, but got {counts}")

    is_real = [each.flatten() if pool == "tokens" else each.any(1) for each in masks if each is not None]
    keep = is_real[0] & is_real[-1] if is_real else None  # a row must be real on each side that has a mask
    with torch.autocast(xs[0].device.type, enabled=False):
        return PairedRows(_stacked(xs, keep), _stacked(ys, keep), keep, _unread(checks))


def _token_mask(layers: Sequence[Tensor], given: Tensor | None, pool: Pool | None, skip_first: int) -> Tensor | None:
    """One side's mask, as booleans on its tokens' device. None where it has no tokens, or keeps them all."""
    tokens = next((each for each in layers if _has_tokens(each, pool)), None)
    if tokens is None:
        return None
    if given is None:
        return tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if skip_first else None
    return (given != 0).to(tokens.device)


def _mask_checks(given: list[Any], masks: list[Tensor | None], pool: Pool | None) -> list[tuple[Tensor, str]]:
    """What must hold of the masks' values, not yet read, each with its message."""
    checks = []
    for own in given:
        if own is not None:
            checks += [(((own == 0) | (own == 1)).all(), _NOT_A_MASK), (own.any(), "mask: it is false everywhere")]
    first, second = masks
    if pool == "tokens" and first is not None and second is not None and given[0] is not given[1]:
        if first.shape != second.shape:
            raise ValueError(MASKS_DIFFER)
        if given[0] is not None and given[1] is not None:
            checks.append(((first == second).all(), MASKS_DIFFER))
    return checks


def _has_tokens(layer: Tensor, pool: Pool | None) -> bool:
    return layer.ndim > 2 or (pool == "tokens" and layer.ndim == 2 and not layer.is_floating_point())


def _rows_of(name: str, layer: Tensor, mask: Tensor | None, pool: Pool | None, shape: Any) -> Tensor:
    """(rows, width), or (rows,) labels. `shape` is the samples and tokens of the layers that have them."""
    if pool is None and layer.ndim > 2:
        raise needs_pool(name, layer)
    if layer.ndim > 3:
        raise ValueError(f"{name}: expected (samples, tokens, width), but got {tuple(layer.shape)}")
    if not _has_tokens(layer, pool):  # an attribute of each sample
        rows = layer[:, None] if layer.ndim == 1 and layer.is_floating_point() else layer
        return rows.repeat_interleave(shape[1], 0) if pool == "tokens" and shape is not None else rows
    if pool != "tokens":
        return pooled(layer, mask, pool or "mean")
    if layer.shape[:2] != shape:
        raise ValueError(
            f'{name}: pool="tokens" needs the same tokens everywhere, {tuple(shape)}, but got {tuple(layer.shape)}'
        )
    if mask is not None:
        _require_fit(mask, layer)
    return layer.flatten(0, 1)


def _stacked(layers: list[Tensor], keep: Tensor | None) -> Tensor:
    """Columns of zeros change no distance, so layers of several widths share one call."""
    widest = max(each.shape[-1] for each in layers)
    rows = torch.stack([padded(each, 1, widest) if each.ndim == 2 else each for each in layers])
    return rows if keep is None else rows.masked_fill(~keep if rows.ndim == 2 else ~keep[:, None], 0)


def _unread(checks: list[tuple[Tensor, str]]) -> Tensor | None:
    """Raises for the checks that cost nothing to read. Returns whether the others hold."""
    left = []
    for holds, message in checks:
        if not (holds.is_cpu and torch_state.is_plain_eager(holds)):
            left.append(holds)
        elif not holds:
            raise ValueError(message)
    return torch.stack(left).all() if left else None
