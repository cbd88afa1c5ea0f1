"""Running a model on a batch, and reducing each layer's output as it appears."""

import threading
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from fastkernels.analysis import layers
from fastkernels.analysis.batches import (
    Arguments,
    Batch,
    declared_batch_first,
    first_tensor,
    map_tensors,
    without_last_sample,
)

Reduced = TypeVar("Reduced")


class LayerReader(Generic[Reduced]):
    """Reduces the chosen layers' outputs within their hooks, before an in-place operation can overwrite them.

    `reduce` gets a (samples, ...) output and its mask, if it has one. With `needs_tokens`, others are left out.
    """

    def __init__(
        self,
        model: nn.Module,
        wanted: Sequence[str] | None,
        blocks: bool,
        reduce: Callable[[Tensor, Tensor | None], Reduced],
        needs_tokens: bool,
    ) -> None:
        self.model, self.reduce, self.needs_tokens = model, reduce, needs_tokens
        self.wanted = [wanted] if isinstance(wanted, str) else None if wanted is None else list(wanted)
        if self.wanted is None:
            self.names = layers.repeated_blocks(model) if blocks else layers.leaves(model)
        else:
            self.names = list(dict.fromkeys(layers.matching(model, self.wanted)))
        self.required = set(self.wanted or ()) & set(self.names)  # named outright, and not by a pattern
        self.left_out: set[str] = set()
        # Which dimension of each output has the samples. None until their number alone has failed to tell.
        self._probed: dict[str, int | None] | None = None

    def read(self, batch: Batch) -> dict[str, Reduced]:
        """By layer name, with `#2` after a module's second call. The model runs in eval mode, and is left as it was."""
        found: dict[str, Reduced] = {}
        shapes: dict[str, torch.Size] = {}
        doubts: list[str] = []

        def visit(name: str, label: str, output: Tensor | None) -> None:
            if output is not None and output.is_nested:  # nn.TransformerEncoder has dropped the padding
                tokens = None if batch.mask is None else (*batch.mask.shape, output.size(-1))
                output = output.to_padded_tensor(0.0, tokens)
            if output is not None:
                shapes[label] = output.shape
                if self._is_in_doubt(name, output, batch.samples):
                    doubts.append(label)
                    return
            if rows := self._usable(name, label, output, batch):
                found[label] = self.reduce(*rows)
            elif name in self.required:
                kind = "tokens" if self.needs_tokens else "rows"
                shape = "no tensor" if output is None else tuple(output.shape)
                raise ValueError(f"layer {name!r}: expected the {kind} of {batch.samples} samples, but got {shape}")
            else:
                self.left_out.add(name)

        ran = self._run(batch.arguments, visit, batch.samples)
        if doubts:
            self._probed = self._probe(batch, shapes, doubts)
            return self.read(batch)
        if absent := (self.required or (set() if found else set(self.names))) - ran:
            raise ValueError(f"these layers did not run: {sorted(absent)}")
        if not found:
            raise ValueError(f"no layer of {type(self.model).__name__} gives one row for each sample, or its tokens")
        if self.wanted is None:  # in the order that they ran, and otherwise in the caller's
            return found
        order = {name: place for place, name in enumerate(self.names)}
        return dict(sorted(found.items(), key=lambda item: order.get(item[0].rpartition("#")[0] or item[0], 0)))

    def _declared_dimension(self, name: str) -> int | None:
        """Within one of torch's sequence modules."""
        parts = name.split(".")
        owners = (self.model.get_submodule(".".join(parts[:end])) for end in range(len(parts), -1, -1))
        return next((int(not each) for each in map(declared_batch_first, owners) if each is not None), None)

    def _is_in_doubt(self, name: str, output: Tensor, samples: int) -> bool:
        may_be_sequence_first = output.ndim == 3 and output.shape[1] == samples
        return may_be_sequence_first and self._probed is None and self._declared_dimension(name) is None

    def _probe(self, batch: Batch, shapes: dict[str, torch.Size], doubts: list[str]) -> dict[str, int | None]:
        """With one sample fewer, the dimension that shrinks is theirs."""
        found: dict[str, int | None] = {}

        def visit(name: str, label: str, output: Tensor | None) -> None:
            if output is not None and not output.is_nested and label in shapes:
                pairs = list(zip(shapes[label], output.shape, strict=False))[:2]
                shrunk = (batch.samples, batch.samples - 1)
                found[label] = pairs.index(shrunk) if shrunk in pairs else None

        try:
            self._run(without_last_sample(batch), visit, batch.samples - 1)
        except Exception:  # a model's own check may raise anything
            message = f"Can't tell samples from tokens in {doubts}, so taking the first dimension for the samples."
            warnings.warn(f"{message} Use another batch size to be sure.", stacklevel=4)
            return {}
        return found

    def _usable(
        self, name: str, label: str, output: Tensor | None, batch: Batch
    ) -> tuple[Tensor, Tensor | None] | None:
        """The output with its samples first, and its mask. None if it has no rows, or its padding is elsewhere."""
        if output is None or not output.numel():
            return None
        declared = self._declared_dimension(name) if output.ndim == 3 else None
        dimension = (self._probed or {}).get(label, 0) if declared is None else declared
        if dimension is None or output.shape[dimension] != batch.samples:
            return None
        output = output.movedim(dimension, 0)
        if batch.mask is None:
            return None if self.needs_tokens and output.ndim != 3 else (output, None)
        tokens = batch.mask.shape[1]
        is_attention = output.ndim == 4 and output.shape[2:] == (tokens, tokens)
        if output.ndim > 2 and output.shape[1] == tokens and not is_attention:
            return output, batch.mask
        return None if self.needs_tokens or tokens in output.shape[2:] else (output, None)

    def _run(self, arguments: Arguments, visit: Callable[[str, str, Tensor | None], None], samples: int) -> set[str]:
        """Returns the layers that ran."""
        calls, thread = Counter[str](), threading.get_ident()
        like = next(self.model.parameters(), first_tensor(arguments))
        assert like is not None

        def hook(name: str, _module: nn.Module, _inputs: Any, output: Any) -> None:
            if threading.get_ident() == thread:  # another may be using the model too
                calls[name] += 1
                visit(name, name if calls[name] == 1 else f"{name}#{calls[name]}", first_tensor(output))

        def copied(value: Tensor) -> Tensor:
            """On the model's device and in its precision. A copy, since a model may change its input in place."""
            dtype = like.dtype if value.is_floating_point() and like.is_floating_point() else None
            return value.to(like.device, dtype, copy=True)

        with ExitStack() as restore, torch.no_grad():
            for module in self.model.modules():
                restore.callback(setattr, module, "training", module.training)
                if declared_batch_first(module) is False:
                    restore.enter_context(module.register_forward_pre_hook(partial(_require_samples, samples, thread)))
            self.model.eval()
            for name in self.names:
                restore.enter_context(self.model.get_submodule(name).register_forward_hook(partial(hook, name)))
            positional, named = map_tensors(copied, arguments)
            self.model(*positional, **named)
        return set(calls)


def _require_samples(samples: int, thread: int, module: nn.Module, inputs: tuple[Any, ...]) -> None:
    """Where a sequence-first module has as many tokens as we count samples, the count may be of tokens."""
    given = inputs[0] if inputs and threading.get_ident() == thread else None
    if isinstance(given, Tensor) and given.ndim == 3 and given.shape[0] == samples and given.shape[1] % samples:
        raise ValueError(
            f"{type(module).__name__} reads {tuple(given.shape)} as (tokens, samples, width), so the batch does not "
            f"have {samples} samples; if the model's input is sequence-first too, pass batch_first=False"
        )
