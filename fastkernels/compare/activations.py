"""Running a model on a batch, and reducing each layer's output as it appears."""

import sys
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fastkernels._inputs.arrays import is_classes
from fastkernels.compare import layers
from fastkernels.compare.batches import (
    Arguments,
    Batch,
    declared_batch_first,
    first_tensor,
    has_images,
    map_tensors,
    without_last_sample,
)
from fastkernels.compare.padding import Padding, tells_of_padding

Reduced = TypeVar("Reduced")
# Their outputs are (samples, channels, length), and so are later ones of the same shape.
_CHANNELS_FIRST = (nn.Conv1d, nn.ConvTranspose1d, nn.BatchNorm1d, nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveAvgPool1d)


class Output(NamedTuple):
    """One call of a layer."""

    name: str
    label: str  # the name, with `#2` after a second call
    values: Tensor | None
    layer_input: Tensor | None
    is_feature_map: bool


class LayerReader:
    """Reduces the chosen layers' outputs within their hooks, before an in-place operation can overwrite them.

    With `needs_tokens`, layers that have none are left out.
    """

    def __init__(self, model: nn.Module, wanted: Sequence[str] | None, blocks: bool, needs_tokens: bool) -> None:
        if isinstance(layers.base_of(model), torch.jit.ScriptModule):
            raise ValueError(
                "a TorchScript model takes no hooks, so its layers can't be read; give the original module"
            )
        self.model, self.needs_tokens = layers.unwrapped(model), needs_tokens
        self.wanted = [wanted] if isinstance(wanted, str) else None if wanted is None else list(wanted)
        # A leaf is a module that calls no other. It may still have children, as a quantised layer does.
        self.only_leaves = self.wanted is None and not blocks
        if self.wanted is None:
            self.layers = layers.without_repeats(
                layers.repeated_blocks(model) if blocks else layers.plain_modules(model)
            )
        else:
            self.layers = layers.matching(model, self.wanted)
        scripted = {name for name, module in self.layers.items() if isinstance(module, torch.jit.ScriptModule)}
        self.layers = {name: module for name, module in self.layers.items() if name not in scripted}
        self.required = set(self.wanted or ()) & {*self.layers, *scripted}  # named outright, and not by a pattern
        self.left_out = scripted
        self._declared: dict[nn.Module, int] = {}
        for module in self.model.modules():  # outer ones come first, so the innermost decides
            if (batch_first := declared_batch_first(module)) is not None:
                self._declared |= dict.fromkeys(module.modules(), int(not batch_first))
        self._hookable = [module for module in self.model.modules() if not isinstance(module, torch.jit.ScriptModule)]
        self._telling = [module for module in self._hookable if tells_of_padding(module)]
        # Which dimension of each output has the samples. None until their number alone has failed to tell.
        self._probed: dict[str, int | None] | None = None
        self._refused: set[str] = set()  # of the batches' extra items

    def read(self, batch: Batch, reduce: Callable[[Tensor, Tensor | None, bool], Reduced]) -> dict[str, Reduced]:
        """Return each layer's output by its label. The model runs in eval mode, and is left as it was.

        `reduce` gets a (samples, ...) output, its mask if it has one, and whether it has tokens.
        """
        batch = batch._replace(extras={key: item for key, item in batch.extras.items() if key not in self._refused})
        found: dict[str, Reduced] = {}
        shapes: dict[str, torch.Size] = {}
        doubts: list[str] = []
        padding = Padding(batch.mask, batch.samples, has_images(batch.arguments))

        def visit(output: Output) -> None:
            name, label, values = output[:3]
            if values is not None and values.is_nested:  # nn.TransformerEncoder has dropped the padding
                tokens = None if batch.mask is None else (*batch.mask.shape, values.size(-1))
                values = values.to_padded_tensor(0.0, tokens)
            if values is not None:
                shapes[label] = values.shape
                if self._is_in_doubt(name, values, batch.samples):
                    doubts.append(label)
                    return
            values = self._samples_first(name, label, values, batch.samples)
            rows = None if values is None else padding.rows_of(values, output.layer_input)
            has_tokens = rows is not None and (rows[1] is not None or (rows[0].ndim == 3 and not output.is_feature_map))
            if rows and (has_tokens or not self.needs_tokens):
                found[label] = reduce(*rows, has_tokens)
            elif name in self.required:
                kind = "tokens" if self.needs_tokens else "rows"
                shape = "no tensor" if output.values is None else tuple(shapes[label])
                cause = "" if rows or values is None else ", which no mask fits; give its mask, or None, through mask="
                raise ValueError(
                    f"layer {name!r}: expected the {kind} of {batch.samples} samples, but got {shape}{cause}"
                )
            else:
                self.left_out.add(label if name in found else name)

        try:
            ran = self._run(batch.call(), visit, batch.samples, padding if batch.finds_masks else None)
        except TypeError as error:  # the model may hand its **kwargs on to a function that doesn't take them all
            if not (refused := {key for key in batch.extras if f"argument {key!r}" in str(error)}):
                raise
            self._refused |= refused
            return self.read(batch, reduce)
        if doubts:
            self._probed = self._probe(batch, shapes, doubts)
            return self.read(batch, reduce)
        if absent := (self.required or (set() if ran else set(self.layers))) - ran:
            raise ValueError(f"these layers did not run, or take no hooks: {sorted(absent)}")
        if not found:
            raise ValueError(
                f"no layer of {type(layers.base_of(self.model)).__name__} gives one row for each sample, or tokens "
                f"that a mask fits: {sorted(self.left_out)[:5]}"
            )
        if self.wanted is None:  # in the order that they ran, and otherwise in the caller's
            return found
        order = {name: place for place, name in enumerate(self.layers)}
        return dict(sorted(found.items(), key=lambda item: order.get(item[0].rpartition("#")[0] or item[0], 0)))

    def _declared_dimension(self, name: str) -> int | None:
        """Return the samples' dimension that an enclosing sequence module of torch's declares."""
        return self._declared.get(self.layers[name])

    def _is_in_doubt(self, name: str, output: Tensor, samples: int) -> bool:
        may_be_sequence_first = output.ndim == 3 and output.shape[1] == samples
        return may_be_sequence_first and self._probed is None and self._declared_dimension(name) is None

    def _probe(self, batch: Batch, shapes: dict[str, torch.Size], doubts: list[str]) -> dict[str, int | None]:
        """Find the samples' dimension by running with one sample fewer: it is the one that shrinks."""
        found: dict[str, int | None] = {}

        def visit(output: Output) -> None:
            if output.values is not None and not output.values.is_nested and output.label in shapes:
                pairs = list(zip(shapes[output.label], output.values.shape, strict=False))[:2]
                shrunk = (batch.samples, batch.samples - 1)
                found[output.label] = pairs.index(shrunk) if shrunk in pairs else None

        try:
            self._run(without_last_sample(batch), visit, batch.samples - 1, None)
        except Exception:  # a model's own check may raise anything
            message = f"Can't tell samples from tokens in {doubts}, so taking the first dimension for the samples."
            warnings.warn(f"{message} Use another batch size to be sure.", stacklevel=4)
            return {}
        return found

    def _samples_first(self, name: str, label: str, output: Tensor | None, samples: int) -> Tensor | None:
        """Return an output with its samples first, or None if it has no row of measurements, or no class, for each."""
        if output is None or not output.numel():
            return None
        if output.is_meta:
            raise ValueError(f"layer {name!r}: its output has no data. Load the weights, or offload them with hooks")
        output = output.dequantize() if output.is_quantized else output
        if output.is_complex():
            output = torch.view_as_real(output.resolve_conj()).flatten(-2 if output.ndim > 1 else -1)
        declared = self._declared_dimension(name) if output.ndim == 3 else None
        dimension = (self._probed or {}).get(label, 0) if declared is None else declared
        if dimension is None or output.shape[dimension] != samples or (is_classes(output) and output.ndim > 1):
            return None
        return output.movedim(dimension, 0)

    def _run(
        self, arguments: Arguments, visit: Callable[[Output], None], samples: int, padding: Padding | None
    ) -> set[str]:
        """Returns the layers that ran."""
        calls, thread = Counter[str](), threading.get_ident()
        last_begun: list[str] = []
        feature_maps: set[torch.Size] = set()

        def here(hook: Callable[..., None], *leading: Any) -> Callable[..., None]:
            """Another thread may be using the model too."""
            return lambda *given: hook(*leading, *given) if threading.get_ident() == thread else None

        def begin(name: str, *_: Any) -> None:
            last_begun[:] = [name]

        def end(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
            if self.only_leaves and last_begun != [name] and layers.parts_of(module):
                return
            calls[name] += 1
            label, values = name if calls[name] == 1 else f"{name}#{calls[name]}", first_tensor(output)
            is_feature_map = values is not None and not values.is_nested and values.shape in feature_maps
            visit(Output(name, label, values, first_tensor(inputs), is_feature_map))

        with ExitStack() as restore, torch.no_grad():
            if "torch._dynamo" in sys.modules:  # compiled code calls no hook that was added after it was compiled
                restore.enter_context(torch.compiler.set_stance("force_eager"))
            for module in self.model.modules():
                restore.callback(setattr, module, "training", module.training)
            self.model.eval()
            for module in self._hookable:
                if declared_batch_first(module) is False:
                    restore.enter_context(module.register_forward_pre_hook(here(_require_samples, samples)))
                if isinstance(module, _CHANNELS_FIRST):
                    note_shape = here(lambda _module, _inputs, output: feature_maps.add(first_tensor(output).shape))  # type: ignore[union-attr]
                    restore.enter_context(module.register_forward_hook(note_shape))
            for name, module in self.layers.items():
                restore.enter_context(module.register_forward_pre_hook(here(begin, name)))
                restore.enter_context(module.register_forward_hook(here(end, name)))
            if padding is not None:
                for module in self._telling:
                    restore.enter_context(module.register_forward_pre_hook(here(padding.enter), with_kwargs=True))
                    restore.enter_context(module.register_forward_hook(here(padding.leave)))
            positional, named = map_tensors(partial(_copied, next(self.model.parameters(), None)), arguments)
            self.model(*positional, **named)
        return set(calls)


def _copied(weight: Tensor | None, value: Tensor) -> Tensor:
    """Copy an input to the weight's device and precision. A model may change its input in place.

    An offloaded weight is on no device until its layer runs, and that layer's hook then moves the input.
    """
    if weight is None:
        return value.clone()
    dtype = weight.dtype if value.is_floating_point() and weight.is_floating_point() else None
    return value.to(value.device if weight.is_meta else weight.device, dtype, copy=True)


def _require_samples(samples: int, module: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Refuse an unclear count of samples.

    Where a sequence-first module has as many tokens as we count samples, the count may be of tokens.
    """
    given = inputs[0] if inputs else None
    if isinstance(given, Tensor) and given.ndim == 3 and given.shape[0] == samples and given.shape[1] % samples:
        raise ValueError(
            f"{type(module).__name__} reads {tuple(given.shape)} as (tokens, samples, width), so the batch does not "
            f"have {samples} samples; if the model's input is sequence-first too, pass batch_first=False"
        )
