"""A loss's layers and masks, checked and paired. Nothing here reads or copies their values."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from fastkernels._inputs.arguments import as_rows, in_one_precision, positive_number, require_choice, require_device

POOLS = ("tokens", "mean", "first", "last")
MOST_LAYERS = 40  # whose tokens one native call chooses. It equals LayerList::kMost in csrc/common/problem.h
Pool = str | Callable[[Tensor, Tensor], Tensor]  # a function gets the tokens, with zeros for padding, and the mask
Layers = Tensor | Sequence[Tensor]
Masks = Tensor | Sequence[Tensor | None] | None  # one, or a pair for x and y
_NOT_A_MASK = "mask: expected only 1 or true, at real tokens, and 0; for an additive mask, give mask == 0"
MASK_NEEDS_POOL = 'mask: it needs a pool; give the loss pool="tokens", "mean", "first" or "last"'
MASKS_DIFFER = 'mask: pool="tokens" needs the same tokens on both sides, but the masks differ; use pool="mean"'


class TokenRule(NamedTuple):
    """Which tokens count, in pairs of layers of one shape."""

    x_mask: Tensor | None  # (samples, tokens). None stands for all of them
    y_mask: Tensor | None
    samples: int
    lengths: Sequence[int]  # of x and of y. A side that has one row for each sample has 0
    pool: str
    skip_first: int
    outliers: float  # 0 keeps the massive tokens

    def keeps_all(self) -> bool:
        has_mask = self.x_mask is not None or self.y_mask is not None
        return not any(self.lengths) or not (has_mask or self.skip_first or self.outliers or self.pool in POOLS[2:])

    def mask_checks(self) -> list[tuple[Tensor, str]]:
        """Return what must hold of the masks' values, not yet read, each with its message."""
        checks, masks = [], [mask for mask in (self.x_mask, self.y_mask) if mask is not None]
        for mask in masks:
            checks += [(((mask == 0) | (mask == 1)).all(), _NOT_A_MASK), (mask.any(), "mask: it is false everywhere")]
        if self.pool == "tokens" and len(masks) == 2:
            checks.append((((masks[0] != 0) == (masks[1].to(masks[0].device) != 0)).all(), MASKS_DIFFER))
        return checks


class Sequences(NamedTuple):
    """Pairs of layers that share a rule. A layer is (samples, tokens, width), (samples, width), or labels."""

    xs: list[Tensor]
    ys: list[Tensor]
    rule: TokenRule


def too_few_rows(least: int, found: object) -> ValueError:
    return ValueError(
        f"expected at least {least} rows for this loss, but got {found}. If this is an epoch's last batch, give the "
        'DataLoader drop_last=True. Otherwise use a larger batch, or pool="tokens" for sequences'
    )


def require_pool(pool: Pool | None) -> None:
    if pool is not None and not callable(pool):
        require_choice("pool", pool, POOLS)


def checked_outliers(outliers: float | None, pool: Pool | None) -> float | None:
    """Check the `outliers` option, and return None where no token is to be left out."""
    if outliers is not None and positive_number("outliers", outliers) <= 1:
        raise ValueError(f"outliers: expected None, or a multiple of the median norm above 1, but got {outliers!r}")
    return None if pool in ("first", "last") else outliers


def needs_pool(name: str, layer: Tensor) -> ValueError:
    return ValueError(
        f'{name}: expected (n, d), but got {tuple(layer.shape)}; give the loss pool="tokens" or "mean" for sequences, '
        f"use {name}.flatten(1) for one row per sample, or give it batched=True for (batch, n, d)"
    )


def mask_pair(mask: Masks) -> list[Any]:
    masks = list(mask) if isinstance(mask, (tuple, list)) else [mask, mask]
    if len(masks) != 2:
        raise ValueError(f"mask: expected one, or a pair for x and y, but got {len(masks)}")
    for layer_mask in masks:
        if layer_mask is not None and (not isinstance(layer_mask, Tensor) or layer_mask.ndim != 2):
            found = tuple(layer_mask.shape) if isinstance(layer_mask, Tensor) else type(layer_mask).__name__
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


def require_fit(mask: Tensor | None, tokens: Tensor) -> None:
    if mask is not None and mask.shape != tokens.shape[:2]:
        raise ValueError(f"mask: expected the shape {tuple(tokens.shape[:2])}, but got {tuple(mask.shape)}")


def layer_pairs(x: Layers, y: Layers, pairs: Sequence[tuple[int, int]] | None) -> list[tuple[Any, Any]]:
    xs, ys = (list(side) if isinstance(side, (tuple, list)) else [side] for side in (x, y))
    if not xs or not ys or not all(isinstance(tensor, Tensor) and tensor.ndim for tensor in (*xs, *ys)):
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


def paired_sequences(
    pairs: Sequence[tuple[Tensor, Tensor]], mask: Masks, pool: Pool | None, skip_first: int, outliers: float | None
) -> list[Sequences]:
    """Check a loss's pairs of layers, and return them in runs of one shape. There is usually one run."""
    masks = mask_pair(mask)
    xs = [_checked_layer("x", x, pairs[0][0], pool) for x, _ in pairs]
    ys = [_checked_layer("y", y, xs[0], pool) for _, y in pairs]
    layers = in_one_precision([*xs, *ys])
    with_tokens = [layer for layer in layers if _length(layer)]
    if mask is not None and not with_tokens:
        raise ValueError(f"mask: expected (samples, tokens, width) to go with it, but got {tuple(xs[0].shape)}")
    if any(y.is_floating_point() != ys[0].is_floating_point() for y in ys):
        raise ValueError("y: expected labels in every layer or in none")
    if pool == "tokens" and with_tokens:
        _require_same_tokens(with_tokens, masks)
    if any(len(layer) != len(xs[0]) for layer in layers):
        raise ValueError(f"x and y: expected the same rows from every layer, but got {[len(at) for at in layers]}")

    runs: list[Sequences] = []
    for x, y in zip(layers[: len(xs)], layers[len(xs) :], strict=True):
        if pool == "tokens" and with_tokens and not (_length(x) or _length(y)):
            x = x[:, None].expand(-1, _length(with_tokens[0]), -1)
        rule = token_rule(x, y, masks, pool, skip_first, outliers)
        if runs and runs[-1].rule.lengths == rule.lengths and len(runs[-1].xs) < MOST_LAYERS:
            runs[-1].xs.append(x)
            runs[-1].ys.append(y)
        else:
            runs.append(Sequences([x], [y], rule))
    return runs


def unpaired_sequences(
    name: str, tokens: Tensor, mask: Tensor | None, pool: Pool, skip_first: int, outliers: float | None
) -> Sequences:
    """One of two samples, as a y without an x, so that it loses its own massive tokens."""
    tokens = _checked_layer(name, tokens, tokens, pool)
    if mask is not None and tokens.ndim != 3:
        raise ValueError(f"mask: expected (samples, tokens, width) to go with it, but got {tuple(tokens.shape)}")
    return Sequences([], [tokens], token_rule(None, tokens, [None, mask], pool, skip_first, outliers))


def token_rule(
    x: Tensor | None, y: Tensor, masks: list[Any], pool: Pool | None, skip_first: int, outliers: float | None
) -> TokenRule:
    lengths = [0 if x is None else _length(x), _length(y)]
    masks = [mask if length else None for mask, length in zip(masks, lengths, strict=True)]
    for mask, layer in zip(masks, (x, y), strict=True):
        if layer is not None:
            require_fit(mask, layer)
    is_searched = outliers is not None and y.ndim == 3
    name = pool if isinstance(pool, str) else "mean"
    return TokenRule(masks[0], masks[1], len(y), lengths, name, skip_first, float(outliers or 0) * is_searched)


def _length(layer: Tensor) -> int:
    """Return how many tokens each sample of a checked layer has, or 0 if it has one row or label."""
    return layer.shape[1] if layer.ndim == (3 if layer.is_floating_point() else 2) else 0


def _checked_layer(name: str, layer: Tensor, first: Tensor, pool: Pool | None) -> Tensor:
    if pool is None and layer.ndim > 2:
        raise needs_pool(name, layer)
    if layer.ndim > 3 or (layer.ndim == 3 and not layer.shape[1]):
        raise ValueError(f"{name}: expected (samples, tokens, width), but got {tuple(layer.shape)}")
    require_device(name, layer, first)
    if name == "y" and not (layer.is_floating_point() or layer.is_complex()) and layer.ndim <= 1 + (pool == "tokens"):
        return layer.long()
    return as_rows(name, layer)


def _require_same_tokens(layers: list[Tensor], masks: list[Any]) -> None:
    if masks[0] is not None and masks[1] is not None and masks[0].shape != masks[1].shape:
        raise ValueError(MASKS_DIFFER)
    for layer in layers:
        if layer.shape[:2] != layers[0].shape[:2]:
            raise ValueError(
                f'x and y: pool="tokens" needs the same tokens everywhere, {tuple(layers[0].shape[:2])}, but got '
                f"{tuple(layer.shape)}"
            )
