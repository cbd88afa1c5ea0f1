"""`dependence` on lists of layers, which the kernels read where they lie. Each pair of layers is one problem."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastkernels._inputs.arguments import LayerProblem, LayerRows, Request, result_dtype
from fastkernels._native import autograd, contracts, engine, ops, torch_state


def dependence(problem: LayerProblem) -> Tensor:
    (xs, ys, keep), factors, request = problem
    sides = xs, ys, [] if factors is None else [factors]
    wanted = [torch.is_grad_enabled() and any(tensor.requires_grad for tensor in side) for side in sides]
    result: Tensor
    if torch_state.is_plain_eager(*xs, *ys, factors, keep):
        result = _Eager.apply(problem, wanted, *xs, *ys, factors)
    else:
        result = _layer_dependence(xs, ys, factors, keep, wanted, *request)[0]
    return result


def _new_outputs(
    xs: Sequence[Tensor], ys: Sequence[Tensor], factors: Tensor | None, keep: Any, wanted: Sequence[bool], *fields: Any
) -> list[Tensor]:
    """Allocate the values, and then those that are wanted of the gradients in each x, each y and log(factors)."""
    sides = xs, ys, [] if factors is None else [factors]
    inputs = [tensor for side, is_wanted in zip(sides, wanted, strict=True) for tensor in side if is_wanted]
    gradients = [tensor.new_empty(tensor.shape, dtype=ops.gradient_dtype(tensor)) for tensor in inputs]
    return [xs[0].new_empty(len(xs), dtype=result_dtype(xs[0])), *gradients]


def _by_input(gradients: Sequence[Tensor], pairs: int, wanted: Sequence[bool]) -> list[list[Any]]:
    """Sort those gradients into x's, y's and the factors', with None for each that was not wanted."""
    left = iter(gradients)
    return [
        [next(left) if is_wanted else None for _ in range(count)]
        for count, is_wanted in zip((pairs, pairs, 1), wanted, strict=True)
    ]


def _run(problem: LayerProblem, wanted: Sequence[bool]) -> list[Tensor]:
    rows, factors, request = problem
    xs, ys, keep = rows
    result, *gradients = _new_outputs(xs, ys, factors, keep, wanted)
    x_gradients, y_gradients, (bandwidth_gradient,) = _by_input(gradients, len(xs), wanted)
    has_labels = not ys[0].is_floating_point()
    engine.run(
        "dependence",
        result.device,
        plan=engine.Plan.of(request, (len(xs), rows.row_count()), differentiates=wanted[0] or wanted[1]),
        x=list(map(engine.Layer, xs, x_gradients)),
        y=[] if has_labels else list(map(engine.Layer, ys, y_gradients)),
        labels=torch.stack([labels.flatten() for labels in ys]) if has_labels else None,
        keep=keep,
        factors=factors,
        weights=None,
        result=result,
        bandwidth_gradient=bandwidth_gradient,
        owner=None,
        median_pairs=None,
    )
    return [result, *gradients]


def _checked_run(
    xs: Sequence[Tensor], ys: Sequence[Tensor], factors: Tensor | None, keep: Any, wanted: Sequence[bool], *fields: Any
) -> list[Tensor]:
    problem = LayerProblem(LayerRows(list(xs), list(ys), keep), factors, Request(*fields))
    contracts.check_layers(problem, wanted)
    return _run(problem, wanted)


_layer_dependence = ops.register(
    "layer_dependence(Tensor[] xs, Tensor[] ys, Tensor? factors, Tensor? keep, bool[] wanted, "
    f"{ops.REQUEST}) -> Tensor[]",
    _checked_run,
    _new_outputs,
)


def _save(ctx: Any, problem: LayerProblem, wanted: Sequence[bool], gradients: Sequence[Tensor]) -> None:
    (xs, ys, keep), factors, ctx.request = problem
    ctx.pairs, ctx.wanted = len(xs), wanted
    ctx.save_for_backward(factors, keep, *xs, *ys, *gradients)


def _gradients(ctx: Any, cotangent: Tensor | None) -> tuple[list[Any], list[Any], Tensor | None]:
    (factors, keep, *saved), pairs = ctx.saved_tensors, ctx.pairs
    xs, ys, gradients = saved[:pairs], saved[pairs : 2 * pairs], saved[2 * pairs :]
    wanted = [is_wanted and cotangent is not None for is_wanted in ctx.wanted]
    if cotangent is not None and any(wanted):
        if torch.is_grad_enabled():
            problem = LayerProblem(LayerRows(xs, ys, keep), factors, ctx.request)
            gradients = _differentiable_gradients(problem, wanted, cotangent)
        else:
            leader = next(tensor for tensor in (*xs, *ys, factors) if tensor is not None and tensor.requires_grad)
            gradients = _weighed(gradients, ops.tied(cotangent, leader, leader, None), factors if wanted[2] else None)
    x_gradients, y_gradients, (by_factors,) = _by_input(gradients, pairs, wanted)
    return x_gradients, y_gradients, by_factors


def _weighed(gradients: list[Tensor], cotangent: Tensor, factors: Tensor | None) -> list[Tensor]:
    """Each gradient times its pair's cotangent. With `factors`, the last one is in their logarithm."""
    of_rows, by_factors = (gradients, []) if factors is None else (gradients[:-1], [gradients[-1] / factors])
    weights = list(cotangent.unbind()) * (len(of_rows) // len(cotangent))
    if not of_rows or torch_state.is_batched(cotangent):
        of_rows = list(map(torch.mul, of_rows, weights))
    elif torch_state.may_overwrite_saved(cotangent):
        torch._foreach_mul_(of_rows, weights)
    else:
        of_rows = list(torch._foreach_mul(of_rows, weights))
    return [*of_rows, *(gradient * cotangent[:, None, None] for gradient in by_factors)]


def _differentiable_gradients(problem: LayerProblem, wanted: Sequence[bool], cotangent: Tensor) -> list[Tensor]:
    """The same gradients with a graph of their own, from one pair of layers at a time."""
    (xs, ys, keep), factors, request = problem
    # Views tell apart the uses of a layer that is in several pairs.
    sides = [[tensor.view_as(tensor) for tensor in side] for side in (xs, ys, [] if factors is None else [factors])]
    inputs = [tensor.requires_grad_() for side, needs in zip(sides, wanted, strict=True) for tensor in side if needs]
    parts = LayerProblem(LayerRows(sides[0], sides[1], keep), next(iter(sides[2]), None), request).parts()
    values = torch.stack([autograd.dependence(part) for part in parts])
    return list(torch.autograd.grad(values, inputs, cotangent, create_graph=True))


class _Eager(torch.autograd.Function):
    """The op without the dispatcher, whose handling of lists costs more than a small problem does."""

    @staticmethod
    def forward(ctx: Any, problem: LayerProblem, wanted: Sequence[bool], *_: Tensor | None) -> Tensor:
        result, *gradients = _run(problem, wanted)
        _save(ctx, problem, wanted, gradients)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        x_gradients, y_gradients, by_factors = _gradients(ctx, cotangent)
        return None, None, *x_gradients, *y_gradients, by_factors


def _setup_operation(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    xs, ys, factors, keep, wanted, *fields = inputs
    _save(ctx, LayerProblem(LayerRows(xs, ys, keep), factors, Request(*fields)), wanted, output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _operation_backward(ctx: Any, cotangents: Sequence[Tensor | None]) -> Any:
    return *_gradients(ctx, cotangents[0]), *[None] * (len(ctx.needs_input_grad) - 3)


torch.library.register_autograd(_layer_dependence, _operation_backward, setup_context=_setup_operation)
