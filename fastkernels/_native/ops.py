"""The native operations, registered with torch.library. Each has its kernel, fake kernel and vmap rule together.

Inputs may have any leading batch dimensions, which is all that vmap needs. A `run_` function trusts its arguments,
and the registered kernel checks them first.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkernels._inputs.arguments import (
    HALVES,
    KERNELS,
    WITH_BANDWIDTH,
    Request,
    positive_number,
    result_dtype,
    whole_number,
)
from fastkernels._native import contracts, engine
from fastkernels._native.contracts import FULL, results_shape

MAX_TERMS = contracts.MAX_TERMS
_DIFFERENTIABLE = ("hsic", "cka", "mokd", "ssl-hsic", "variance")
_STATISTICS = (*_DIFFERENTIABLE, "centred", "forms", "products", "neighbours")  # in the order of the native enum
_FIT_LOSSES = {"mokd": 0, "ssl-hsic": 0, "centroid": 1, "copa": 2}  # the native FitLoss
_REQUEST = (
    "str statistic, str kernel, bool unbiased, float[] scales, float[] bases, float gamma, SymInt[]? sizes, "
    "bool? median_grad"
)
_library = torch.library.Library("fastkernels", "DEF")


def _register(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.fastkernels, name).default

    def batched(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        def lead(value: Any, dim: int | None) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)

        outputs = op(*map(lead, arguments, dims))
        return outputs, type(outputs)([0] * len(outputs))

    for key in ("CPU", "CUDA"):
        _library.impl(name, kernel, key)
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_vmap(op, batched, lib=_library)
    return op


def call_native(entry: str, request: Request, arrays: Mapping[str, Tensor | None], **fields: Any) -> None:
    """Outputs are fresh, so only inputs are ever copied here."""
    tensors = {name: tensor.contiguous() for name, tensor in arrays.items() if tensor is not None}
    x, y = tensors["x"], tensors.get("y")
    shape = x.shape
    fields |= {
        "statistic": _STATISTICS.index(request.statistic),
        "kernel": KERNELS.index(request.kernel),
        "unbiased": request.unbiased,
        "scales": request.scales,
        "bases": request.bases,
        "gamma": request.gamma,
        "sizes": request.sizes or [shape[-2]],
        "repeats": math.prod(shape[:-2]),
        "x_width": shape[-1],
        "x_format": engine.FORMATS.index(x.dtype),
    }
    if y is not None:
        fields["y_width"], fields["y_format"] = y.shape[-1], engine.FORMATS.index(y.dtype)
    engine.run(entry, tensors, fields)


class Outputs(NamedTuple):
    """The outputs of `dependence`.

    What was not asked for is None here, and an empty tensor from the registered operation.
    """

    result: Tensor
    x_gradient: Tensor | None
    y_gradient: Tensor | None
    bandwidth_gradient: Tensor | None  # in log(factors)
    owner: Tensor | None  # each row's problem, in a ragged batch


def _gradient_dtype(rows: Tensor) -> torch.dtype:
    """A float16 gradient stays in float32 until backward has applied the loss scale, or it would underflow."""
    return torch.bfloat16 if rows.dtype == torch.bfloat16 else result_dtype(rows)


def _new_outputs(x: Tensor, y: Tensor, wanted: Sequence[bool], request: Request, used: Tensor | None) -> Outputs:
    new_gradient = x.new_empty if used is None else x.new_zeros  # rows that are not in use are never written
    dtype, any_wanted = result_dtype(x), any(wanted)
    by_bandwidth = wanted[2] or (any_wanted and request.median_grad)
    return Outputs(
        x.new_empty(contracts.value_shape(x, request), dtype=dtype),
        new_gradient(x.shape, dtype=_gradient_dtype(x)) if wanted[0] else None,
        new_gradient(y.shape, dtype=_gradient_dtype(y)) if wanted[1] else None,
        x.new_empty((*results_shape(x, request), len(request.scales), 2), dtype=dtype) if by_bandwidth else None,
        x.new_empty(x.shape[:-1], dtype=torch.int64) if any_wanted and request.sizes is not None else None,
    )


def _without_none(outputs: Outputs, x: Tensor) -> tuple[Tensor, ...]:
    dtypes = [*[result_dtype(x)] * 4, torch.int64]
    return tuple(
        x.new_empty((*x.shape[:-2], 0), dtype=dtype) if output is None else output
        for output, dtype in zip(outputs, dtypes, strict=True)
    )


def run_dependence(
    x: Tensor,
    y: Tensor,
    factors: Tensor | None,
    weights: Tensor | None,
    wanted: Sequence[bool],
    request: Request,
    used: Tensor | None = None,
) -> Outputs:
    """Run the native op.

    `wanted` asks for the gradients in x, y and the factors, of the result weighed by `weights` or by ones.
    """
    outputs = _new_outputs(x, y, wanted, request, used)
    through_median = request.median_grad and (wanted[0] or wanted[1]) and request.kernel in WITH_BANDWIDTH
    pairs = x.new_empty((*results_shape(x, request), 2), dtype=torch.int64) if through_median else None
    inputs = {
        "x": x,
        "y" if y.is_floating_point() else "labels": y,
        "factors": factors,
        "weights": weights,
        "used": used,
    }
    proportional = request.median_grad is None and (wanted[0] or wanted[1])
    call_native(
        "dependence", request, {**inputs, **outputs._asdict(), "median_pairs": pairs}, proportional=proportional
    )
    if pairs is not None and outputs.bandwidth_gradient is not None and x.numel():
        by_log = outputs.bandwidth_gradient.sum(-2)
        if used is not None:  # pairs are numbered among the rows in use
            counts = used.clamp(4 if request.unbiased else 2, x.shape[-2])[..., None]
            pairs = torch.where(pairs < 0, pairs, pairs // counts * x.shape[-2] + pairs % counts)
        for side, (rows, gradient) in enumerate([(x, outputs.x_gradient), (y, outputs.y_gradient)]):
            if gradient is not None:
                _add_median_gradient(gradient, rows, pairs[..., side], by_log[..., side], outputs.owner)
    return outputs


def _add_median_gradient(gradient: Tensor, rows: Tensor, pairs: Tensor, by_log: Tensor, owner: Tensor | None) -> None:
    """The bandwidth is proportional to D_ij of the median pair, so ∂f/∂x_i gains ∂f/∂log s · 2(x_i − x_j) / D_ij."""
    bounds = torch.arange(pairs.numel() + 1, device=rows.device)
    bounds = bounds * rows.shape[-2] if owner is None else torch.searchsorted(owner.flatten(), bounds)
    starts, sizes, pairs = bounds[:-1], bounds.diff(), pairs.flatten().clamp_min(0)  # no pair: a row with itself
    first, second = starts + pairs // sizes, starts + pairs % sizes
    rows, gradient = rows.flatten(0, -2), gradient.flatten(0, -2)
    difference = rows[first].double() - rows[second].double()
    distance = difference.square().sum(1, keepdim=True)
    pull = (2 * by_log.reshape(-1, 1) * difference / torch.where(distance > 0, distance, 1)).to(gradient.dtype)
    gradient.index_add_(0, torch.cat([first, second]), torch.cat([pull, -pull]))


def split_fields(fields: Sequence[Any]) -> tuple[Request, Tensor | None]:
    """Unpack the last arguments of `dependence`. The dispatcher leaves out a `used` of None."""
    count = len(Request._fields)
    return Request(*fields[:count]), fields[count] if len(fields) > count else None


def _checked_dependence(
    dtypes: Sequence[torch.dtype],
    x: Tensor,
    y: Tensor,
    factors: Tensor | None,
    weights: Tensor | None,
    wanted: Sequence[bool],
    *fields: Any,
) -> tuple[Tensor, ...]:
    request, used = split_fields(fields)
    contracts.check_problem(x, factors, request, _DIFFERENTIABLE, dtypes)
    contracts.check_tensor("used", used, x, x.shape[:-2], torch.int64)
    if used is not None and request.sizes is not None:
        raise ValueError("used: a ragged batch counts its rows by its sizes, so expected None")
    contracts.check_partner(x, y, dtypes, wanted)
    contracts.check_tensor("weights", weights, x, contracts.value_shape(x, request), result_dtype(x))
    return _without_none(run_dependence(x, y, factors, weights, wanted, request, used), x)


def _fake_dependence(
    x: Tensor, y: Tensor, factors: Tensor | None, weights: Tensor | None, wanted: Sequence[bool], *fields: Any
) -> tuple[Tensor, ...]:
    return _without_none(_new_outputs(x, y, wanted, *split_fields(fields)), x)


# Two names for one kernel. `dependence` promises outputs in the dtype of its inputs, which halves can't keep.
_DEPENDENCE = (
    f"(Tensor x, Tensor y, Tensor? factors, Tensor? weights, bool[] wanted, {_REQUEST}, Tensor? used=None) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
dependence = _register(f"dependence{_DEPENDENCE}", partial(_checked_dependence, FULL), _fake_dependence)
half_dependence = _register(
    f"half_dependence{_DEPENDENCE}", partial(_checked_dependence, (*HALVES, torch.float32)), _fake_dependence
)


def dependence_for(x: Tensor, y: Tensor) -> Any:
    """The registered operation that takes these inputs."""
    return half_dependence if x.dtype in HALVES or y.dtype in HALVES else dependence


def _copy_of_first(cotangent: Tensor, *_: Tensor | None) -> list[Tensor]:
    return [cotangent.clone()]


# A compiled backward pass refuses to be differentiated only if it has kept a tensor that needs a gradient. Otherwise
# its result passes for a constant. This makes it keep the inputs.
tied_to = _register(
    "tied_to(Tensor cotangent, Tensor x, Tensor y, Tensor? factors) -> Tensor[]", _copy_of_first, _copy_of_first
)


def _centred_outputs(x: Tensor, factors: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    """Allocate (matrix, unit), such that HSIC is the dot product of two inputs' matrix · unit. Not differentiable."""
    dtype = result_dtype(x)
    return x.new_empty((*x.shape[:-1], x.shape[-2]), dtype=dtype), x.new_empty(x.shape[:-2], dtype=dtype)


def run_centred_kernel(x: Tensor, factors: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    matrix, unit = _centred_outputs(x, factors)
    call_native("dependence", Request(*fields), {"x": x, "factors": factors, "centred": matrix, "result": unit})
    return matrix, unit


def _checked_centred_kernel(x: Tensor, factors: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    request = Request(*fields)
    if request.sizes is not None:
        raise ValueError(f"sizes: a centred kernel can't be ragged, so expected None, but got {request.sizes}")
    contracts.check_problem(x, factors, request, ["centred"], engine.FORMATS)
    return run_centred_kernel(x, factors, *fields)


centred_kernel = _register(
    f"centred_kernel(Tensor x, Tensor? factors, {_REQUEST}) -> (Tensor, Tensor)",
    _checked_centred_kernel,
    _centred_outputs,
)


def _projection_outputs(
    x: Tensor, labels: Tensor, factors: Tensor | None, steps: int, lr: float, decay: float, history: bool, *fields: Any
) -> tuple[Tensor, Tensor]:
    """Allocate a fit's (weight, losses), which are not differentiable."""
    request, width = Request(*fields), x.shape[-1]
    results = results_shape(x, request)
    matrices = [*([steps + 1] if history else []), *([2] if request.statistic == "copa" else [])]
    return x.new_empty((*results, *matrices, width, width)), x.new_empty((*results, steps))


def _fit_projection(
    x: Tensor, labels: Tensor, factors: Tensor | None, steps: int, lr: float, decay: float, history: bool, *fields: Any
) -> tuple[Tensor, Tensor]:
    request = Request(*fields)
    contracts.check_problem(x, factors, request, list(_FIT_LOSSES), FULL)
    contracts.check_tensor("labels", labels, x, x.shape[:-1], torch.int64)
    if whole_number("steps", steps, 0) > contracts.MAX_STEPS:
        raise ValueError(f"steps: expected at most {contracts.MAX_STEPS:,}, but got {steps:,}")
    positive_number("lr", lr, or_zero=True)
    positive_number("weight_decay", decay, or_zero=True)
    weight, losses = _projection_outputs(x, labels, factors, steps, lr, decay, history, *fields)
    fit_loss = _FIT_LOSSES[request.statistic]
    call_native(
        "projection",
        request._replace(statistic="mokd") if fit_loss else request,
        {"x": x, "labels": labels, "factors": factors, "weight": weight, "losses": losses},
        fit_loss=fit_loss,
        history=history,
        steps=steps,
        rate=lr,
        weight_decay=decay,
    )
    return weight, losses


fit_projection = _register(
    "fit_projection(Tensor x, Tensor labels, Tensor? factors, int steps, float lr, float weight_decay, bool history, "
    f"{_REQUEST}) -> (Tensor, Tensor)",
    _fit_projection,
    _projection_outputs,
)
