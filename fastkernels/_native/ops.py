"""The native operations, registered with torch.library. Each has its kernel, fake kernel and vmap rule together.

A `run_` function trusts its arguments, and the registered kernel checks them first.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastkernels._inputs.arguments import (
    HALVES,
    WITH_BANDWIDTH,
    Request,
    positive_number,
    result_dtype,
    whole_number,
)
from fastkernels._native import contracts, engine
from fastkernels._native.contracts import FULL, results_shape

_DIFFERENTIABLE = ("hsic", "cka", "mokd", "ssl-hsic", "variance")
_FIT_LOSSES = {"mokd": "dependence", "ssl-hsic": "dependence", "centroid": "centroid", "copa": "copa"}
REQUEST = (
    "str statistic, str kernel, bool unbiased, float[] scales, float[] bases, float gamma, SymInt[]? sizes, "
    "bool? median_grad"
)
_library = torch.library.Library("fastkernels", "DEF")


def register(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.fastkernels, name).default
    for key in ("CPU", "CUDA"):
        _library.impl(name, kernel, key)
    torch.library.register_fake(op, fake, lib=_library)
    return op


def _register_batched(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Register an operation whose tensors may have any leading batch dimensions, which is all that vmap needs."""
    op = register(schema, kernel, fake)

    def batched(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        def lead(value: Any, dim: int | None) -> Any:
            if not isinstance(value, Tensor):
                return value
            return value.expand(info.batch_size, *value.shape) if dim is None else value.movedim(dim, 0)

        outputs = op(*map(lead, arguments, dims))
        return outputs, type(outputs)([0] * len(outputs))

    torch.library.register_vmap(op, batched, lib=_library)
    return op


class Outputs(NamedTuple):
    """The outputs of `dependence`.

    What was not asked for is None here, and an empty tensor from the registered operation.
    """

    result: Tensor
    x_gradient: Tensor | None
    y_gradient: Tensor | None
    bandwidth_gradient: Tensor | None  # in log(factors)
    owner: Tensor | None  # each row's problem, in a ragged batch


def gradient_dtype(rows: Tensor) -> torch.dtype:
    """A float16 gradient stays in float32 until backward has applied the loss scale, or it would underflow."""
    return torch.bfloat16 if rows.dtype == torch.bfloat16 else result_dtype(rows)


def _new_outputs(x: Tensor, y: Tensor, wanted: Sequence[bool], request: Request) -> Outputs:
    dtype, any_wanted = result_dtype(x), any(wanted)
    by_bandwidth = wanted[2] or (any_wanted and request.median_grad and request.kernel in WITH_BANDWIDTH)
    return Outputs(
        x.new_empty(contracts.value_shape(x, request), dtype=dtype),
        x.new_empty(x.shape, dtype=gradient_dtype(x)) if wanted[0] else None,
        x.new_empty(y.shape, dtype=gradient_dtype(y)) if wanted[1] else None,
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
    keep: Tensor | None = None,
) -> Outputs:
    """Run the native op.

    `wanted` asks for the gradients in x, y and the factors, of the result weighed by `weights` or by ones.
    """
    outputs, differentiates = _new_outputs(x, y, wanted, request), wanted[0] or wanted[1]
    through_median = request.median_grad and differentiates and request.kernel in WITH_BANDWIDTH
    pairs = x.new_empty((*results_shape(x, request), 2, 2), dtype=torch.int64) if through_median else None
    has_labels = not y.is_floating_point()
    engine.run(
        "dependence",
        x.device,
        plan=engine.Plan.of(request, x.shape[:-1], differentiates),
        x=[engine.Layer(x, outputs.x_gradient)],
        y=[] if has_labels else [engine.Layer(y, outputs.y_gradient)],
        labels=y if has_labels else None,
        keep=keep,
        factors=factors,
        weights=weights,
        result=outputs.result,
        bandwidth_gradient=outputs.bandwidth_gradient,
        owner=outputs.owner,
        median_pairs=pairs,
    )
    if pairs is not None and outputs.bandwidth_gradient is not None and x.numel():
        by_log = outputs.bandwidth_gradient.sum(-2)
        for side, (rows, gradient) in enumerate([(x, outputs.x_gradient), (y, outputs.y_gradient)]):
            if gradient is not None:
                _add_median_gradient(gradient, rows, pairs[..., side, :], by_log[..., side])
    return outputs


def _add_median_gradient(gradient: Tensor, rows: Tensor, pairs: Tensor, by_log: Tensor) -> None:
    """The bandwidth is proportional to D_ij of the median pair, so ∂f/∂x_i gains ∂f/∂log s · 2(x_i − x_j) / D_ij."""
    first, second = pairs.reshape(-1, 2).T
    rows, gradient = rows.flatten(0, -2), gradient.flatten(0, -2)
    # Without a pair, they are one row, which may not be a kept one.
    difference = (rows[first].double() - rows[second].double()).where((first != second)[:, None], 0)
    distance = difference.square().sum(1, keepdim=True)
    pull = (2 * by_log.reshape(-1, 1) * difference / torch.where(distance > 0, distance, 1)).to(gradient.dtype)
    gradient.index_add_(0, torch.cat([first, second]), torch.cat([pull, -pull]))


def split_fields(fields: Sequence[Any]) -> tuple[Request, Tensor | None]:
    """Unpack the last arguments of `dependence`. The dispatcher leaves out a `keep` of None."""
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
    request, keep = split_fields(fields)
    contracts.check_problem(x, factors, request, _DIFFERENTIABLE, dtypes)
    contracts.check_tensor("used", keep, x, x.shape[:-1], torch.bool)
    if keep is not None and request.sizes is not None:
        raise ValueError("used: a ragged batch keeps all its rows, so expected None")
    contracts.check_partner(x, y, dtypes, wanted)
    contracts.check_tensor("weights", weights, x, contracts.value_shape(x, request), result_dtype(x))
    return _without_none(run_dependence(x, y, factors, weights, wanted, request, keep), x)


def _fake_dependence(
    x: Tensor, y: Tensor, factors: Tensor | None, weights: Tensor | None, wanted: Sequence[bool], *fields: Any
) -> tuple[Tensor, ...]:
    return _without_none(_new_outputs(x, y, wanted, split_fields(fields)[0]), x)


# Two names for one kernel. `dependence` promises outputs in the dtype of its inputs, which halves can't keep.
# `used` is a problem's `keep`. Don't rename an argument: the code in torch.compile's cache on disk passes them by name.
_DEPENDENCE = (
    f"(Tensor x, Tensor y, Tensor? factors, Tensor? weights, bool[] wanted, {REQUEST}, Tensor? used=None) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
)
dependence = _register_batched(f"dependence{_DEPENDENCE}", partial(_checked_dependence, FULL), _fake_dependence)
half_dependence = _register_batched(
    f"half_dependence{_DEPENDENCE}", partial(_checked_dependence, (*HALVES, torch.float32)), _fake_dependence
)


def dependence_for(x: Tensor, y: Tensor) -> Any:
    """The registered operation that takes these inputs."""
    return half_dependence if x.dtype in HALVES or y.dtype in HALVES else dependence


def _copy_of_first(cotangent: Tensor, *_: Tensor | None) -> list[Tensor]:
    return [cotangent.clone()]


# A compiled backward pass refuses to be differentiated only if it has kept a tensor that needs a gradient. Otherwise
# its result passes for a constant. This makes it keep the inputs.
_tied_to = _register_batched(
    "tied_to(Tensor cotangent, Tensor x, Tensor y, Tensor? factors) -> Tensor[]", _copy_of_first, _copy_of_first
)


def tied(cotangent: Tensor, x: Tensor, y: Tensor, factors: Tensor | None) -> Tensor:
    """Return the cotangent, tied to these inputs where the backward pass is being traced."""
    return cotangent if type(cotangent) is Tensor else _tied_to(cotangent, x, y, factors)[0]


def _centred_outputs(x: Tensor, factors: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    """Allocate (matrix, unit), such that HSIC is the dot product of two inputs' matrix · unit. Not differentiable."""
    dtype = result_dtype(x)
    return x.new_empty((*x.shape[:-1], x.shape[-2]), dtype=dtype), x.new_empty(x.shape[:-2], dtype=dtype)


def run_centred_kernels(xs: Sequence[Tensor], factors: Tensor | None, request: Request) -> tuple[Tensor, Tensor]:
    """Return the same for a list of (n, d) layers, as for a batch."""
    return _run_centred(xs, xs[0].expand(len(xs), -1, -1), factors, request)


def _run_centred(
    xs: Sequence[Tensor], batch: Tensor, factors: Tensor | None, request: Request
) -> tuple[Tensor, Tensor]:
    matrix, unit = _centred_outputs(batch, factors)
    plan, layers = engine.Plan.of(request, batch.shape[:-1]), list(map(engine.Layer, xs))
    engine.run("centred_kernel", batch.device, plan=plan, x=layers, factors=factors, centred=matrix, result=unit)
    return matrix, unit


def _checked_centred_kernel(x: Tensor, factors: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    request = Request(*fields)
    if request.sizes is not None:
        raise ValueError(f"sizes: a centred kernel can't be ragged, so expected None, but got {request.sizes}")
    contracts.check_problem(x, factors, request, ["centred"], contracts.FORMATS)
    return _run_centred([x], x, factors, request)


centred_kernel = _register_batched(
    f"centred_kernel(Tensor x, Tensor? factors, {REQUEST}) -> (Tensor, Tensor)",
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
    engine.run(
        "projection",
        x.device,
        plan=engine.Plan.of(request if fit_loss == "dependence" else request._replace(statistic="mokd"), x.shape[:-1]),
        x=[engine.Layer(x)],
        labels=labels,
        factors=factors,
        fit_loss=engine.Member("FitLoss", fit_loss),
        history=history,
        steps=steps,
        rate=lr,
        weight_decay=decay,
        weight=weight,
        losses=losses,
    )
    return weight, losses


fit_projection = _register_batched(
    "fit_projection(Tensor x, Tensor labels, Tensor? factors, int steps, float lr, float weight_decay, bool history, "
    f"{REQUEST}) -> (Tensor, Tensor)",
    _fit_projection,
    _projection_outputs,
)
