"""From padded sequences to rows: the operations that choose the tokens that count, and that average them.

Every shape is known beforehand, and nothing is read from a GPU or a compiled graph.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arguments import LayerRows, as_rows, result_dtype
from fastkernels._inputs.sequences import Pool, Sequences, TokenRule, require_fit, token_rule
from fastkernels._native import choice, contracts, engine, ops, torch_state


class KeptTokens(NamedTuple):
    x_flags: Tensor  # (pairs, samples, tokens): those that make up x's rows
    y_flags: Tensor
    keep: Tensor  # (pairs, rows)
    soundness: Tensor  # 1, or NaN where the masks' values are wrong and could not be read


def rows_of(runs: Sequence[Sequences], pool: Pool | None) -> tuple[LayerRows, Tensor | None]:
    """Return the rows of all these pairs of layers and, if there were any masks to check, their soundness."""
    xs, ys, keeps, soundness = [], [], [], None
    for run in runs:
        kept = None if run.rule.keeps_all() else kept_tokens(run.ys, run.rule)
        xs += _pooled(run.xs, None if kept is None else kept.x_flags, run.rule, 0, pool)
        ys += _pooled(run.ys, None if kept is None else kept.y_flags, run.rule, 1, pool)
        keeps.append(None if kept is None else kept.keep)
        if kept is not None:
            soundness = kept.soundness if soundness is None else soundness * kept.soundness
    keep = keeps[0]
    if len(runs) > 1 and soundness is not None:
        every_row = xs[0].new_ones(1, LayerRows(xs, ys, None).row_count(), dtype=torch.bool)
        keep = torch.cat(
            [every_row.expand(len(run.ys), -1) if own is None else own for run, own in zip(runs, keeps, strict=True)]
        )
    return LayerRows(xs, ys, keep), soundness


def kept_tokens(targets: Sequence[Tensor], rule: TokenRule) -> KeptTokens:
    """Apply a rule to the pairs of layers that have these ys. A wrong mask raises where it costs nothing to read."""
    device, masks = targets[0].device, [mask for mask in rule[:2] if isinstance(mask, Tensor)]
    moved = [mask.to(device) if isinstance(mask, Tensor) else None for mask in rule[:2]]
    with torch.no_grad():
        if _runs_natively(device):
            kept = KeptTokens(*_choose_tokens(targets, *moved, *rule[2:]))
        else:
            kept = KeptTokens(*reference.kept_tokens(targets, rule._replace(x_mask=moved[0], y_mask=moved[1])))
    can_read = masks and all(mask.is_cpu for mask in masks) and torch_state.is_plain_eager(*masks)
    if can_read and not (kept.soundness.is_cpu and kept.soundness.item() == 1):
        for holds, message in rule.mask_checks():
            if not holds:
                raise ValueError(message)
    return kept


def massive_tokens(tokens: Tensor, mask: Tensor | None, outliers: float) -> Tensor:
    """Return a (samples, tokens) mask of the real tokens that hold a massive activation. `mask` is boolean."""
    require_fit(mask, tokens)
    tokens = as_rows("layer", tokens.flatten(2))
    others = ~kept_tokens([tokens], token_rule(None, tokens, [None, mask], "tokens", 0, outliers)).y_flags[0]
    return others if mask is None else others & mask.to(others.device)


def pooled_rows(tokens: Tensor, mask: Tensor, pool: Pool) -> Tensor:
    """Return one layer's rows, where the boolean mask may be read: one for each sample, or for each real token."""
    if pool == "tokens":
        return tokens[mask].flatten(1)
    tokens = as_rows("layer", tokens.flatten(2) if tokens.is_floating_point() else tokens.flatten(2).float())
    rule = token_rule(None, tokens, [None, mask], pool, 0, None)
    return _pooled([tokens], kept_tokens([tokens], rule).y_flags, rule, 1, pool)[0]


def _runs_natively(device: torch.device) -> bool:
    return choice.is_native(device) and not torch_state.is_transformed()


def _pooled(layers: list[Tensor], flags: Tensor | None, rule: TokenRule, side: int, pool: Pool | None) -> list[Tensor]:
    """Return one side's rows. With `"tokens"` a layer stays as it is, and a sample's attribute goes to each token."""
    if not rule.lengths[side]:
        length = max(rule.lengths) if pool == "tokens" else 0
        return [layer.repeat_interleave(length, 0) if length else layer for layer in layers]
    if pool == "tokens":
        return layers
    if flags is None:
        flags = layers[0].new_ones(len(layers), rule.samples, rule.lengths[side], dtype=torch.bool)
    if callable(pool):
        return [pool(layer.where(real[..., None], 0), real) for layer, real in zip(layers, flags, strict=True)]
    if _runs_natively(flags.device):
        is_eager = torch_state.is_plain_eager(*layers, flags)
        return list(_EagerMeans.apply(flags, *layers) if is_eager else _token_means(layers, flags))
    return [reference.token_means(layer, real) for layer, real in zip(layers, flags, strict=True)]


def _new_flags(targets: Sequence[Tensor], *fields: Any) -> tuple[Tensor, ...]:
    rule, new = TokenRule(*fields), targets[0].new_empty
    rows = rule.samples * (max(rule.lengths) if rule.pool == "tokens" else 1)
    flags = [new((len(targets), rule.samples, length), dtype=torch.bool) for length in rule.lengths]
    return (*flags, new((len(targets), rows), dtype=torch.bool), new((), dtype=torch.float32))


def _run_choose_tokens(targets: Sequence[Tensor], *fields: Any) -> tuple[Tensor, ...]:
    rule = TokenRule(*fields)
    contracts.check_token_rule(targets, rule)
    kept = KeptTokens(*_new_flags(targets, *fields))
    if not rule.samples:  # as on a rank that has none
        return (*kept[:3], kept.soundness.fill_(1))
    x_mask = None if rule.x_mask is None else rule.x_mask.float()
    y_mask = x_mask if rule.y_mask is rule.x_mask else None if rule.y_mask is None else rule.y_mask.float()
    engine.run(
        "choose_tokens",
        targets[0].device,
        targets=[engine.Layer(target if rule.outliers else kept.soundness[None]) for target in targets],
        x_mask=x_mask,
        y_mask=y_mask,
        samples=rule.samples,
        lengths=tuple(rule.lengths),
        pool=engine.Member("Pool", rule.pool),
        skip_first=rule.skip_first,
        outliers=rule.outliers,
        **kept._asdict(),
    )
    return tuple(kept)


_choose_tokens = ops.register(
    "choose_tokens(Tensor[] targets, Tensor? x_mask, Tensor? y_mask, SymInt samples, SymInt[] lengths, str pool, "
    "int skip_first, float outliers) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_choose_tokens,
    _new_flags,
)


def _pool(layers: list[engine.Layer], flags: Tensor, backward: bool) -> None:
    _, samples, length = flags.shape
    engine.run(
        "pool_tokens", flags.device, layers=layers, flags=flags, samples=samples, length=length, backward=backward
    )


def _new_means(layers: Sequence[Tensor], flags: Tensor) -> list[Tensor]:
    return [layer.new_empty((layer.shape[0], layer.shape[2]), dtype=result_dtype(layer)) for layer in layers]


def _run_token_means(layers: Sequence[Tensor], flags: Tensor) -> list[Tensor]:
    contracts.check_flagged(layers, flags, flags.shape[1:])
    means = _new_means(layers, flags)
    _pool(list(map(engine.Layer, layers, means)), flags, backward=False)
    return means


def _new_spread(cotangents: Sequence[Tensor], flags: Tensor, narrow: Sequence[bool]) -> list[Tensor]:
    """Allocate the tokens' gradients, which are bfloat16 for the layers that are `narrow`."""
    return [
        part.new_empty((*flags.shape[1:], part.shape[1]), dtype=torch.bfloat16 if is_narrow else part.dtype)
        for part, is_narrow in zip(cotangents, narrow, strict=True)
    ]


def _run_spread_means(cotangents: Sequence[Tensor], flags: Tensor, narrow: Sequence[bool]) -> list[Tensor]:
    contracts.check_flagged(cotangents, flags, flags.shape[1:2], [torch.float32] if any(narrow) else contracts.FULL)
    gradients = _new_spread(cotangents, flags, narrow)
    _pool([engine.Layer(*pair, pair[1].dtype) for pair in zip(cotangents, gradients, strict=True)], flags, True)
    return gradients


_token_means = ops.register("token_means(Tensor[] layers, Tensor flags) -> Tensor[]", _run_token_means, _new_means)
_spread_means = ops.register(
    "spread_means(Tensor[] cotangents, Tensor flags, bool[] narrow) -> Tensor[]", _run_spread_means, _new_spread
)


def _setup_means(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.narrow = [layer.dtype == torch.bfloat16 for layer in inputs[0]]
    ctx.save_for_backward(inputs[1])


def _means_backward(ctx: Any, cotangents: Sequence[Tensor]) -> Any:
    (flags,) = ctx.saved_tensors
    if torch.is_grad_enabled() or torch_state.is_batched(cotangents[0]):  # so it must be made of torch's own ops
        shares = flags.to(cotangents[0].dtype) / flags.sum(2, keepdim=True).clamp_min(1)
        return [share[..., None] * part[:, None] for share, part in zip(shares, cotangents, strict=True)], None
    return _spread_means(cotangents, flags, ctx.narrow), None


class _EagerMeans(torch.autograd.Function):
    """The op without the dispatcher's handling of lists."""

    @staticmethod
    def forward(ctx: Any, flags: Tensor, *layers: Tensor) -> tuple[Tensor, ...]:
        _setup_means(ctx, (layers, flags), None)
        return tuple(_run_token_means(layers, flags))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        return None, *_means_backward(ctx, cotangents)[0]


torch.library.register_autograd(_token_means, _means_backward, setup_context=_setup_means)
