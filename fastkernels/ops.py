"""The native operations, registered with torch.library. Each has its kernel, fake kernel and vmap rule together.

Inputs may have any leading batch dimensions, which is all that vmap needs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastkernels import engine
from fastkernels.arguments import KERNELS, Request

MAX_TERMS = 64  # equals kMaxTerms in csrc/common/problem.h
_STATISTICS = ("hsic", "cka", "mokd", "ssl-hsic", "variance", "centred")  # in the order of the native enum
_REQUEST = (
    "str statistic, str kernel, bool unbiased, float[] scales, float[] bases, float gamma, SymInt[]? sizes, "
    "bool median_grad"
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
        return outputs, (0,) * len(outputs)

    for key in ("CPU", "CUDA"):
        _library.impl(name, kernel, key)
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_vmap(op, batched, lib=_library)
    return op


def is_plain_eager(*tensors: Tensor | None) -> bool:
    """Whether nothing traces, transforms or intercepts this call, so that a kernel may be called directly."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or any(each is not None and (type(each) is not Tensor or each.is_meta or each.is_neg()) for each in tensors)
    )


def _results_shape(x: Tensor, request: Request) -> tuple[int, ...]:
    return (*x.shape[:-2], *([] if request.sizes is None else [len(request.sizes)]))


def _run(entry: str, request: Request, inputs: dict[str, Any], outputs: dict[str, Any], **fields: Any) -> None:
    tensors = {name: tensor.contiguous() for name, tensor in inputs.items() if tensor is not None}
    x = tensors["x"]
    engine.run(
        entry,
        tensors | {name: tensor for name, tensor in outputs.items() if tensor is not None and tensor.numel()},
        statistic=_STATISTICS.index(request.statistic),
        kernel=KERNELS.index(request.kernel),
        unbiased=request.unbiased,
        scales=request.scales,
        bases=request.bases,
        gamma=request.gamma,
        sizes=request.sizes or [x.shape[-2]],
        repeats=math.prod(x.shape[:-2]),
        x_width=x.shape[-1],
        y_width=tensors["y"].shape[-1] if "y" in tensors else 0,
        **fields,
    )


def _dependence_outputs(
    x: Tensor, y: Tensor, factors: Tensor | None, weights: Tensor | None, wanted: Sequence[bool], *fields: Any
) -> tuple[Tensor, ...]:
    """The result; its gradients in x, y and log(factors), or empty tensors; and each row's problem if ragged."""
    request = Request(*fields)
    results, terms, nothing = _results_shape(x, request), len(request.scales), (*x.shape[:-2], 0)
    return (
        x.new_empty((*results, terms, 3) if request.statistic == "variance" else results),
        x.new_empty(x.shape if wanted[0] else nothing),
        x.new_empty(y.shape if wanted[1] else nothing),
        x.new_empty((*results, terms, 2) if any(wanted) and (wanted[2] or request.median_grad) else nothing),
        x.new_empty(x.shape[:-1] if any(wanted) and request.sizes is not None else nothing, dtype=torch.int64),
    )


def run_dependence(
    x: Tensor, y: Tensor, factors: Tensor | None, weights: Tensor | None, wanted: Sequence[bool], *fields: Any
) -> tuple[Tensor, ...]:
    request = Request(*fields)
    outputs = _dependence_outputs(x, y, factors, weights, wanted, *fields)
    through_median = request.median_grad and (wanted[0] or wanted[1]) and request.kernel != "linear"
    pairs = x.new_empty((*_results_shape(x, request), 2), dtype=torch.int64) if through_median else None
    names = ("result", "x_gradient", "y_gradient", "bandwidth_gradient", "owner")
    _run(
        "dependence",
        request,
        {"x": x, "y" if y.is_floating_point() else "labels": y, "factors": factors, "weights": weights},
        {**dict(zip(names, outputs, strict=True)), "median_pairs": pairs},
    )
    for side, rows in enumerate((x, y)):
        if pairs is not None and wanted[side] and rows.numel():
            ragged = outputs[4] if request.sizes is not None else None
            _add_median_gradient(outputs[1 + side], rows, pairs[..., side], outputs[3][..., side].sum(-1), ragged)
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


dependence = _register(
    f"dependence(Tensor x, Tensor y, Tensor? factors, Tensor? weights, bool[] wanted, {_REQUEST}) "
    "-> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    run_dependence,
    _dependence_outputs,
)


def _centred_outputs(x: Tensor, factors: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    """(matrix, unit), such that HSIC is the dot product of two inputs' matrix · unit. Not differentiable."""
    return x.new_empty((*x.shape[:-1], x.shape[-2])), x.new_empty(x.shape[:-2])


def run_centred_kernel(x: Tensor, factors: Tensor | None, *fields: Any) -> tuple[Tensor, Tensor]:
    matrix, unit = _centred_outputs(x, factors)
    _run("dependence", Request(*fields), {"x": x, "factors": factors}, {"centred": matrix, "result": unit})
    return matrix, unit


centred_kernel = _register(
    f"centred_kernel(Tensor x, Tensor? factors, {_REQUEST}) -> (Tensor, Tensor)", run_centred_kernel, _centred_outputs
)


def _projection_outputs(
    x: Tensor, labels: Tensor, factors: Tensor | None, steps: int, lr: float, decay: float, history: bool, *fields: Any
) -> tuple[Tensor, Tensor]:
    """(weight, losses). Not differentiable."""
    results, width = _results_shape(x, Request(*fields)), x.shape[-1]
    return x.new_empty((*results, *([steps + 1] if history else []), width, width)), x.new_empty((*results, steps))


def _fit_projection(
    x: Tensor, labels: Tensor, factors: Tensor | None, steps: int, lr: float, decay: float, history: bool, *fields: Any
) -> tuple[Tensor, Tensor]:
    request = Request(*fields)
    weight, losses = _projection_outputs(x, labels, factors, steps, lr, decay, history, *fields)
    centroid = request.statistic == "centroid"
    _run(
        "projection",
        request._replace(statistic="mokd") if centroid else request,
        {"x": x, "labels": labels, "factors": factors},
        {"weight": weight, "losses": losses},
        centroid_loss=centroid,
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
