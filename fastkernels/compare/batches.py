"""What a loader's batch holds for a model: its arguments, its number of samples and its padding."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fastkernels._inputs.sequences import checked_mask
from fastkernels.compare import layers

Arguments = tuple[tuple[Any, ...], dict[str, Any]]
_TORCH_MASKS = ("src_key_padding_mask", "key_padding_mask")  # true, or −∞, at padding


class Batch(NamedTuple):
    arguments: Arguments
    samples: int
    mask: Tensor | None  # (samples, tokens), true at real tokens
    sample_dimension: int  # of the inputs
    finds_masks: bool  # the caller gave none, so the masks of inner modules count too
    extras: dict[str, Any]  # a dict's other items, which the model may take through **kwargs

    def call(self) -> Arguments:
        return self.arguments[0], self.arguments[1] | self.extras


def first_tensor(value: Any) -> Tensor | None:
    """The tensor itself, or the first one in a tuple, list or dict that has rows."""
    if isinstance(value, Tensor):
        return value if value.ndim else None
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return next((tensor for tensor in map(first_tensor, inner) if tensor is not None), None)


def is_list_of_images(value: Any) -> bool:
    """Say whether these are images as a detector takes them: each (channels, height, width), in its own size."""
    is_list = isinstance(value, tuple | list) and len(value) > 0
    return is_list and all(isinstance(image, Tensor) and image.ndim == 3 and len(image) in (1, 3) for image in value)


def has_images(value: Any) -> bool:
    inner = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return (isinstance(value, Tensor) and value.ndim > 3) or any(map(has_images, inner))


def declared_batch_first(module: nn.Module) -> bool | None:
    """Return the `batch_first` that torch's own sequence modules within this one declare."""
    kinds = nn.Transformer | nn.TransformerEncoder | nn.TransformerDecoder | nn.TransformerEncoderLayer
    if isinstance(module, kinds | nn.TransformerDecoderLayer | nn.MultiheadAttention | nn.RNNBase):
        return next((bool(part.batch_first) for part in module.modules() if hasattr(part, "batch_first")), None)
    return None


def read_batch(
    model: nn.Module,
    batch: Any,
    inputs: Callable[[Any], Any] | None,
    mask: Callable[[Any], Tensor | None] | None,
    batch_first: bool | None,
) -> Batch:
    model = layers.base_of(model)
    arguments = _as_arguments(inputs(batch)) if inputs else _guessed_arguments(model, batch)
    if (leading := first_tensor(arguments)) is None:
        raise ValueError(f"loader: expected batches that hold a tensor, but got {type(batch).__name__}")
    found = _found_mask(model, arguments, batch, leading) if mask is None else mask(batch)
    real = None if found is None else checked_mask(found)
    first = next(iter((*arguments[0], *arguments[1].values())))
    extras = {} if inputs else _extras(model, batch, arguments)
    if is_list_of_images(first):
        return Batch(arguments, len(first), real, 0, mask is None, extras)
    is_batch_first = declared_batch_first(model) if batch_first is None else batch_first
    dimension = int(is_batch_first is False and leading.ndim > 1)
    if real is not None and len(real) != leading.shape[dimension]:
        raise ValueError(
            f"mask: expected a row for each of {leading.shape[dimension]} samples, but got {tuple(real.shape)}; "
            "if the input is (tokens, samples, ...), pass batch_first=False"
        )
    return Batch(arguments, leading.shape[dimension], real, dimension, mask is None, extras)


def _as_arguments(value: Any) -> Arguments:
    if isinstance(value, Mapping):
        return (), dict(value)
    return (tuple(value) if isinstance(value, tuple | list) and not is_list_of_images(value) else (value,)), {}


def _guessed_arguments(model: nn.Module, batch: Any) -> Arguments:
    """A tuple's first item, or the items of a dict that `forward` names."""
    if "batch" in inspect.signature(model.forward).parameters and isinstance(batch, Mapping):
        return (batch,), {}
    if is_list_of_images(batch):
        return (list(batch),), {}
    if isinstance(batch, tuple | list):
        return _guessed_arguments(model, batch[0])
    if not isinstance(batch, Mapping):
        return (batch,), {}
    taken = _keys_taken(model, batch.keys() - {"labels"}, set())
    if taken and _is_anothers_mask(batch, taken):
        taken.discard("attention_mask")
    if taken:
        return (), {key: value for key, value in batch.items() if key in taken}
    features = [value for value in batch.values() if isinstance(value, Tensor) and value.ndim > 1]
    if len(features) != 1:
        raise ValueError(f"can't tell the model's input among the keys {list(batch)}; pass inputs=lambda batch: ...")
    return (features[0],), {}


def _extras(model: nn.Module, batch: Any, arguments: Arguments) -> dict[str, Any]:
    """Return the items that `model(**batch)` would also take, but for its labels and a mask of other tokens."""
    if isinstance(batch, tuple | list):
        return _extras(model, batch[0], arguments)
    if not (isinstance(batch, Mapping) and _takes_any_keyword(model)) or any(batch is value for value in arguments[0]):
        return {}
    given = {*arguments[1], *(key for key, item in batch.items() if any(item is value for value in arguments[0]))}
    passed_over = {"labels", "attention_mask"} if _is_anothers_mask(batch, given) else {"labels"}
    return {key: value for key, value in batch.items() if isinstance(key, str) and key not in given | passed_over}


def _takes_any_keyword(module: nn.Module) -> bool:
    return any(
        parameter.kind is parameter.VAR_KEYWORD for parameter in inspect.signature(module.forward).parameters.values()
    )


def _keys_taken(module: nn.Module, keys: set[str], needed: set[str]) -> set[str]:
    """Return the keys that `forward` names.

    With `**kwargs`, add those of a wrapped model: a child that takes all of them.
    """
    taken = keys & inspect.signature(module.forward).parameters.keys()
    if _takes_any_keyword(module):
        children = [part for part in layers.parts_of(module).values() if not isinstance(part, torch.jit.ScriptModule)]
        taken = taken.union(*(_keys_taken(layers.base_of(child), keys, needed | taken) for child in children))
    return taken if needed <= taken else set()


def _is_anothers_mask(batch: Mapping[str, Any], taken: set[str]) -> bool:
    """Say whether the batch's mask fits only tokens that this model doesn't take, as a caption's does beside images."""
    shape = getattr(batch.get("attention_mask"), "shape", None)
    fitting = {
        key for key, value in batch.items() if isinstance(value, Tensor) and value.ndim < 4 and value.shape[:2] == shape
    }
    fitting -= {"attention_mask", "labels"}
    return bool(fitting) and not fitting & taken


def _found_mask(model: nn.Module, arguments: Arguments, batch: Any, leading: Tensor) -> Any:
    """Find the mask by its usual name: among the arguments, in a dict among them, or in the batch if it fits."""
    beside = batch.get("attention_mask") if isinstance(batch, Mapping) else None
    named = (
        {"attention_mask": beside} if leading.ndim < 4 and getattr(beside, "shape", None) == leading.shape[:2] else {}
    )
    for value in (*arguments[0], arguments[1]):
        named |= value if isinstance(value, Mapping) else {}
    with suppress(TypeError):  # the model's own error will say more
        named |= inspect.signature(model.forward).bind_partial(*arguments[0]).arguments
    if named.get("attention_mask") is not None:
        return named["attention_mask"]
    return next((named[name] == 0 for name in _TORCH_MASKS if named.get(name) is not None), None)


def map_tensors(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map_tensors(change, item) for item in value)
    return change(value) if isinstance(value, Tensor) else value


def without_last_sample(batch: Batch) -> Arguments:
    def shortened(tensor: Tensor) -> Tensor:
        sizes = [
            dimension
            for dimension in (batch.sample_dimension, 0)
            if dimension < tensor.ndim and tensor.shape[dimension] == batch.samples
        ]
        return tensor.narrow(sizes[0], 0, batch.samples - 1) if sizes else tensor

    def argument(value: Any) -> Any:
        return value[:-1] if is_list_of_images(value) else map_tensors(shortened, value)

    positional, keywords = batch.call()
    return tuple(map(argument, positional)), {key: argument(value) for key, value in keywords.items()}
