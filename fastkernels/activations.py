"""Running a model on a loader's batch, and reducing each layer's output as it appears."""

import difflib
import inspect
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

Reduced = TypeVar("Reduced")
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def first_tensor(value: Any) -> Tensor | None:
    """The tensor itself, or the first one in a tuple, list or dict that has rows."""
    if isinstance(value, Tensor):
        return value if value.ndim else None
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return next((tensor for tensor in map(first_tensor, inner) if tensor is not None), None)


def model_arguments(model: nn.Module, batch: Any) -> Arguments:
    """What of a batch is the model's input: a tuple's first item, or the items of a dict that `forward` names."""
    parameters = inspect.signature(model.forward).parameters
    if "batch" in parameters and isinstance(batch, Mapping):
        return (batch,), {}
    if isinstance(batch, tuple | list):
        return model_arguments(model, batch[0])
    if not isinstance(batch, Mapping):
        return (batch,), {}
    if named := {key: value for key, value in batch.items() if key in parameters and key != "labels"}:
        return (), named
    features = [value for value in batch.values() if isinstance(value, Tensor) and value.ndim > 1]
    if len(features) != 1:
        raise ValueError(f"can't tell the model's input among the keys {list(batch)}; pass inputs=lambda batch: ...")
    return (features[0],), {}


def _copied(value: Any, like: Tensor) -> Any:
    """On the model's device and in its precision. A copy, since a model may change its input in place."""
    if isinstance(value, Mapping):
        return {key: _copied(item, like) for key, item in value.items()}
    if not isinstance(value, Tensor):
        return value
    return value.to(
        like.device, like.dtype if value.is_floating_point() and like.is_floating_point() else None, copy=True
    )


class LayerReader(Generic[Reduced]):
    """Reduces the chosen layers' outputs within their hooks, before an in-place operation can overwrite them."""

    def __init__(self, model: nn.Module, layers: Sequence[str] | None, reduce: Callable[[Tensor], Reduced]) -> None:
        modules = dict(model.named_modules(remove_duplicate=False))
        self.model, self.reduce, self.chosen = model, reduce, layers is not None
        if layers is None:
            layers = [name for name, module in model.named_modules() if not list(module.children())]
        names = [layers] if isinstance(layers, str) else list(layers)
        for name in names:
            if name not in modules:
                owner = str(name).rpartition(".")[0]
                is_weight = name in model.state_dict() and owner
                nearest = owner if is_weight else difflib.get_close_matches(str(name), modules, 1, 0)[0]
                raise ValueError(f"{type(model).__name__} has no layer {name!r}; the nearest is {nearest!r}")
        self.layers = {name: modules[name] for name in names}
        self.left_out: set[str] = set()

    def read(self, arguments: Arguments, rows: int) -> dict[str, Reduced]:
        """By layer name, with `#2` after a module's second call. The model runs in eval mode, and is left as it was."""
        found: dict[str, Reduced] = {}
        calls: Counter[str] = Counter()

        def hook(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            calls[name] += 1
            tensor = first_tensor(output)
            if tensor is not None and len(tensor) == rows and tensor.numel():
                flat = tensor.reshape(rows, -1)
                label = name if calls[name] == 1 else f"{name}#{calls[name]}"
                found[label] = self.reduce(flat if flat.is_floating_point() else flat.float())
            elif self.chosen:
                shape = type(output).__name__ if tensor is None else tuple(tensor.shape)
                raise ValueError(f"layer {name!r}: expected an output with {rows} rows first, but got {shape}")
            else:
                self.left_out.add(name)

        like = next(self.model.parameters(), first_tensor(arguments))
        assert like is not None
        with ExitStack() as restore, torch.no_grad():
            for module in self.model.modules():
                restore.callback(setattr, module, "training", module.training)
            self.model.eval()
            for name, module in self.layers.items():
                restore.enter_context(module.register_forward_hook(partial(hook, name)))
            self.model(*(_copied(each, like) for each in arguments[0]), **_copied(arguments[1], like))
        if not found or (self.chosen and self.layers.keys() - calls.keys()):
            raise ValueError(f"these layers did not run: {sorted(self.layers.keys() - calls.keys())}")
        order = {name: place for place, name in enumerate(self.layers)}
        if self.chosen:  # in the caller's order, and otherwise in the order that they ran
            return dict(sorted(found.items(), key=lambda item: order.get(item[0].rpartition("#")[0] or item[0], 0)))
        return found
