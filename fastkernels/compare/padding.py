"""Which tokens of a layer's output are real, where that is not simply the batch's mask.

A model may lengthen its tokens by a prompt, shorten them, go on to a decoder's, or have a part that reads images.
Each of those shows in the arguments that its inner modules are called with.
"""

import inspect
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import Tensor, nn

_TELLING = {"attention_mask", "encoder_hidden_states", "pixel_values", "tgt_key_padding_mask"}
Rows = tuple[Tensor, Tensor | None]  # an output and its mask


def tells_of_padding(module: nn.Module) -> bool:
    with suppress(TypeError, ValueError):  # a built-in function has no signature
        return bool(_TELLING & inspect.signature(module.forward).parameters.keys())
    return False


class Padding:
    """Tracks which tokens are padding during one forward pass. `mask` is the batch's, (samples, tokens)."""

    def __init__(self, mask: Tensor | None, samples: int, has_images: bool) -> None:
        self._mask, self._samples, self._has_images = mask, samples, has_images
        self._inner: Tensor | None = None  # the last that a module was given
        self._encoded: Tensor | None = None  # what a decoder attends to, once it has begun
        self._reading_images: nn.Module | None = None

    def enter(self, module: nn.Module, positional: tuple[Any, ...], named: dict[str, Any]) -> None:
        parameters = inspect.signature(module.forward).parameters
        given = dict(zip(parameters, positional, strict=False)) | named
        # A batch's other items may pass through **kwargs to modules that never look at them.
        pixels, words = (given.get(name) if name in parameters else None for name in ("pixel_values", "input_ids"))
        encoded = given.get("encoder_hidden_states", given.get("memory"))
        if isinstance(encoded, Tensor) and self._encoded is None:
            self._encoded, self._inner = encoded, None
        if (mask := self._mask_among(given)) is not None:
            self._inner = mask
        elif isinstance(pixels, Tensor) and words is None:
            self._reading_images = self._reading_images or module

    def leave(self, module: nn.Module, *_: Any) -> None:
        if module is self._reading_images:
            self._reading_images = None

    def rows_of(self, output: Tensor, layer_input: Tensor | None) -> Rows | None:
        """Return the rows of a samples-first output, or None if it may have padding and no mask says where."""
        is_decoders = self._encoded is not None and layer_input is not self._encoded
        masks = (
            [self._inner] if is_decoders else [self._mask] if self._encoded is not None else [self._mask, self._inner]
        )
        known = [mask for mask in masks if mask is not None]
        if output.ndim < 3 or self._reading_images is not None or (self._mask is None and not known):
            return output, None
        for mask in known:
            tokens = mask.shape[1]
            is_attention = output.ndim == 4 and output.shape[2:] == (tokens, tokens)
            if output.shape[1] == tokens and not is_attention:
                return (output, mask) if is_decoders else self._without_prompt(output, mask)
        is_feature_map = (
            output.ndim > 3
            and self._has_images
            and not any(known_mask.shape[1] in output.shape[2:] for known_mask in known)
        )
        return (output, None) if is_feature_map else None

    def _without_prompt(self, output: Tensor, mask: Tensor) -> Rows:
        """A soft prompt's tokens are the same for every sample, and would tell a mean only the sample's length."""
        own = self._mask
        if own is not None and mask.shape[1] > own.shape[1] and mask[:, -own.shape[1] :].cpu().equal(own.cpu()):
            return output[:, -own.shape[1] :], own
        return output, mask

    def _mask_among(self, given: Mapping[str, Any]) -> Tensor | None:
        """Find a padding mask among a module's arguments.

        Inner modules also get additive and four-dimensional masks under the same name.
        """
        mask, padding = given.get("attention_mask"), given.get("tgt_key_padding_mask")
        mask = padding == 0 if isinstance(padding, Tensor) and "memory" in given else mask
        if not isinstance(mask, Tensor) or mask.ndim != 2 or len(mask) != self._samples:
            return None
        return mask.bool() if ((mask == 0) | (mask == 1)).all() and mask.bool().any(1).all() else None
