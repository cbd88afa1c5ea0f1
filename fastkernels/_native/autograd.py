"""Derivatives of the native `dependence` operation. The first are native, and later ones come from the reference.

A scalar statistic's gradient is computed with its value, in the same pass, and backward only scales it. The
variance has several outputs to weigh, so its backward runs the operation again with the cotangent.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastkernels import reference
from fastkernels._inputs.arguments import Problem, Request
from fastkernels._native import ops, torch_state


def dependence(problem: Problem) -> Tensor:
    x, y, factors, request, keep = problem
    with_value = torch.is_grad_enabled() and request.statistic != "variance"
    wanted = [with_value and tensor is not None and tensor.requires_grad for tensor in (x, y, factors)]
    inputs = x, y, factors, keep, _Settings(wanted, request)
    result: Tensor
    if torch_state.is_plain_eager(x, y, factors, keep):
        result = _Eager.apply(*inputs)
    elif torch.compiler.is_compiling():  # which would trace a Function's backward as a constant
        result = ops.dependence_for(x, y)(x, y, factors, None, wanted, *request, keep)[0]
    else:
        result = _Dependence.apply(*inputs)[0]
    return result


class _Settings:
    """Opaque to torch, which would otherwise walk through every field on every call."""

    def __init__(self, wanted: list[bool], request: Request) -> None:
        self.wanted, self.request = wanted, request


def _save(ctx: Any, problem: Problem, wanted: list[bool], outputs: tuple[Tensor, ...]) -> None:
    ctx.settings = _Settings(wanted, problem.request)
    ctx.save_for_backward(problem.x, problem.y, problem.factors, problem.keep, *outputs[1:])
    ctx.mark_non_differentiable(*outputs[1:])
    ctx.set_materialize_grads(False)


def _weight_of_rows(weight: Tensor, owner: Tensor, request: Request) -> Tensor:
    """Return each problem's cotangent, in a shape that broadcasts over its rows."""
    if request.sizes is not None:
        return weight.gather(-1, owner % len(request.sizes)).unsqueeze(-1)
    return weight[..., None, None] if weight.ndim else weight  # a scalar does not promote a half gradient


def _gradients(ctx: Any, cotangent: Tensor | None, scale: Callable[..., Tensor] = torch.mul) -> list[Tensor | None]:
    x, y, factors, keep, *gradients, owner = ctx.saved_tensors
    request, needed = ctx.settings.request, list(ctx.needs_input_grad[:3])
    if cotangent is None:
        return [None] * 3
    weight = cotangent.detach()
    # Under vmap, a tensor that will need a gradient doesn't say so in forward.
    if all(have or not need for have, need in zip(ctx.settings.wanted, needed, strict=True)):
        by_row = _weight_of_rows(weight, owner, request)
        gradients[:2] = [scale(gradients[side], by_row) if needed[side] else None for side in range(2)]
        gradients[2] = gradients[2] * weight[..., None, None] if needed[2] else None
    else:
        inputs = [None if tensor is None else tensor.detach() for tensor in (x, y, factors)]
        again = ops.Outputs(*ops.dependence_for(x, y)(*inputs, weight, needed, *request, keep))
        gradients = [again.x_gradient, again.y_gradient, again.bandwidth_gradient]
    if needed[2]:
        gradients[2] = gradients[2] / factors.detach()
    gradients = [gradient if need else None for gradient, need in zip(gradients, needed, strict=True)]
    if not torch.is_grad_enabled():
        return gradients
    return list(_Gradients.apply(x, y, factors, cotangent, keep, _Settings(needed, request), *gradients))


class _Dependence(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, y: Tensor, factors: Tensor | None, keep: Tensor | None, settings: _Settings) -> Any:
        return ops.dependence_for(x, y)(x, y, factors, None, settings.wanted, *settings.request, keep)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        x, y, factors, keep, settings = inputs
        _save(ctx, Problem(x, y, factors, settings.request, keep), settings.wanted, output)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor, *_: Any) -> Any:
        return (*_gradients(ctx, cotangent), None, None)


class _Eager(torch.autograd.Function):
    """The op without torch.func's machinery and the dispatcher, which cost more than a small problem does."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, y: Tensor, factors: Tensor | None, keep: Tensor | None, settings: _Settings
    ) -> Tensor:
        result, *saved = ops.run_dependence(x, y, factors, None, settings.wanted, settings.request, keep)
        ctx.settings = settings
        ctx.save_for_backward(x, y, factors, keep, *saved)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        # Where this is their last use, the saved gradients are scaled in place, which spares a fresh buffer's faults.
        in_place = torch_state.may_overwrite_saved(cotangent)
        return (*_gradients(ctx, cotangent, Tensor.mul_ if in_place else torch.mul), None, None)


class _Gradients(torch.autograd.Function):
    """The native gradients, as a function of the inputs and the cotangent. It is free until differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor | None, ...]:
        return tuple(None if argument is None else argument.detach() for argument in arguments[6:])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.save_for_backward(*inputs[:5])
        ctx.settings = inputs[5]

    @staticmethod
    def backward(ctx: Any, *directions: Tensor | None) -> Any:
        *inputs, cotangent, keep = ctx.saved_tensors
        places = [place for place, wanted in enumerate(ctx.settings.wanted) if wanted]

        def value(*varied: Tensor) -> Tensor:
            x, y, factors = (dict(enumerate(inputs)) | dict(zip(places, varied, strict=True))).values()
            return reference.dependence(Problem(x, y, factors, ctx.settings.request, keep), for_derivatives=True)

        def gradients(cotangent: Tensor, *varied: Tensor) -> Any:
            return torch.func.vjp(value, *varied)[1](cotangent)

        varied = [inputs[place] for place in places]
        along = tuple(directions[place].to(inputs[place].dtype) for place in places)  # type: ignore[union-attr]
        by_cotangent, *by_varied = torch.func.vjp(gradients, cotangent, *varied)[1](along)
        by_input = dict.fromkeys(range(3)) | dict(zip(places, by_varied, strict=True))
        return (*by_input.values(), by_cotangent, *[None] * 5)


def _setup_operation(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, y, factors, weights, wanted, *fields = inputs
    request, keep = ops.split_fields(fields)
    unweighted = weights is None and request.statistic != "variance"
    _save(ctx, Problem(x, y, factors, request, keep), [unweighted and is_wanted for is_wanted in wanted], output)


def _operation_backward(ctx: Any, cotangent: Tensor, *_: Any) -> Any:
    if cotangent is not None and not torch.is_grad_enabled():
        cotangent = ops.tied(cotangent, *ctx.saved_tensors[:3])
    return (*_gradients(ctx, cotangent), *[None] * (len(ctx.needs_input_grad) - 3))


# The Function serves torch.func. This serves whatever calls the operation itself, such as a compiled graph.
for _operation in (ops.dependence, ops.half_dependence):
    torch.library.register_autograd(_operation, _operation_backward, setup_context=_setup_operation)
