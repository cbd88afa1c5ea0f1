"""Hugging Face vision models as networks from a batch to features, each pooled as its makers pool it.

In order of preference, the features are:
1. the model's pooled output, where the checkpoint has the weights for it;
2. what its classification head is given, where it has one;
3. its class token, where it has one;
4. the mean of its tokens or of its feature map.
"""

import inspect
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones.checks import probe_image
from url_models.data.preprocessing import PillowTransform
from url_models.errors import UserError, some_of

# Loading a model runs no code from the hub. On a GPU, transformers would otherwise fetch kernels from there, and fail
# when it is offline.
NO_HUB_CODE = {"trust_remote_code": False, "use_kernels": False}
# Weights that were saved from within torch.compile or DataParallel.
_WRAPPERS = {r"^(_orig_mod\.|module\.)+": ""}


@dataclass(frozen=True)
class Processed:
    """Makes one tensor of one image. SigLIP 2's is (patches, values + 3): its mask and its grid's shape come last."""

    processor: Any

    def __call__(self, image: Image.Image) -> Tensor:
        inputs = {name: batch[0] for name, batch in self.processor(image, return_tensors="pt").items()}
        pixels: Tensor = inputs["pixel_values"]
        if "spatial_shapes" not in inputs:
            return pixels
        mask, grid = inputs["pixel_attention_mask"][:, None], inputs["spatial_shapes"].expand(len(pixels), 2)
        return torch.cat([pixels, mask, grid], 1)


def _run(model: Any, batch: Tensor) -> Any:
    if batch.ndim == 3:
        return model(batch[..., :-3], batch[..., -3].long(), batch[:, 0, -2:].long())
    options: dict[str, Any] = {}
    is_resized = getattr(model.config, "image_size", batch.shape[2]) not in (batch.shape[2], list(batch.shape[2:]))
    if is_resized and "interpolate_pos_encoding" in inspect.signature(model.forward).parameters:
        options["interpolate_pos_encoding"] = True
    if model.config.model_type == "vit_mae":  # which would shuffle its patches, even with none masked
        down, across = model.embeddings.patch_embeddings.patch_size
        order = torch.arange((batch.shape[2] // down) * (batch.shape[3] // across), device=batch.device)
        options["noise"] = order.expand(batch.shape[0], -1)
    return model(pixel_values=batch, **options)


class _ImageFeatures(nn.Module):
    def __init__(self, model: Any, plain_pooling: bool = False) -> None:
        super().__init__()
        self.model, self.plain_pooling = model, plain_pooling
        self.has_class_token = any("cls_token" in name or "class_embedding" in name for name in model.state_dict())

    def forward(self, batch: Tensor) -> Any:
        output = _run(self.model, batch)
        for name in ("pooler_output", "logits"):  # the logits are the input of a head that was taken out
            if getattr(output, name, None) is not None:
                return output[name]
        hidden = output.last_hidden_state
        if hidden.ndim == 3:
            return hidden[:, 0] if self.has_class_token or self.plain_pooling else hidden.mean(1)
        if getattr(output, "cls_token_value", None) is not None and not self.plain_pooling:
            return output.cls_token_value
        return functional.adaptive_avg_pool2d(hidden, 1)


def with_todays_names(network: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename a Hugging Face model's stored weights by transformers' own conversion, if it has renamed them since."""
    if not isinstance(network, _ImageFeatures) or weights.keys() == (names := network.state_dict().keys()):
        return weights
    own = {name.removeprefix("model."): tensor for name, tensor in weights.items()}
    with suppress(AttributeError, RuntimeError, ValueError):  # the caller then names the weights that don't fit
        converted, loading = type(network.model).from_pretrained(
            None, config=network.model.config, state_dict=own, output_loading_info=True, **NO_HUB_CODE
        )
        found = {f"model.{name}": tensor for name, tensor in converted.state_dict().items()}
        if not loading["unexpected_keys"] and not names & {f"model.{name}" for name in loading["missing_keys"]}:
            return {name: found[name] for name in names}
    return weights


def _is_about_the_checkpoint(record: logging.LogRecord) -> bool:
    """Every SigLIP draws warnings of two token numbers that are transformers' own defaults, and are never used."""
    return not re.search(r"os_token_id must be .* got 4940[67]", record.getMessage())


def from_transformers(name: str, plain_pooling: bool) -> tuple[nn.Module, PillowTransform]:
    try:
        import transformers
    except ImportError as error:
        raise UserError(
            f"{name} is not a file here. If it is a Hugging Face model, in the checkout: pip install '.[huggingface]'"
        ) from error
    logging.getLogger("transformers.configuration_utils").addFilter(_is_about_the_checkpoint)
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    transform = PillowTransform(Processed(processor))
    model = _load(transformers.AutoModel, name)
    if model.config.is_encoder_decoder and not plain_pooling:
        raise UserError(
            f"{name} is an encoder and a decoder, with no features of a whole image. Give another backbone."
        )
    is_classifier = any(
        architecture.endswith("ForImageClassification") for architecture in model.config.architectures or ()
    )
    with torch.no_grad():
        pooled = getattr(_run(model, transform([probe_image()])), "pooler_output", None)
    if pooled is None and is_classifier and not plain_pooling:
        whole = _load(transformers.AutoModelForImageClassification, name)
        if isinstance(getattr(whole, "classifier", None), nn.Linear):
            model, whole.classifier = whole, nn.Identity()
    return _ImageFeatures(model, plain_pooling), transform


def _load(kind: Any, name: str) -> Any:
    """The vision part, in float32, with none of its weights left random."""
    options = {"output_loading_info": True, **NO_HUB_CODE}
    model, loading = kind.from_pretrained(name, **options)
    if any(key.startswith(("_orig_mod.", "module.")) for key in loading["unexpected_keys"]):
        model, loading = kind.from_pretrained(name, key_mapping=_WRAPPERS, **options)
    missing = sorted(loading["missing_keys"])
    if any(key.startswith("pooler.") for key in missing):
        model.pooler, missing = None, [key for key in missing if not key.startswith("pooler.")]
    if hasattr(model, "vision_model"):
        model.vision_model.has_text_side = hasattr(model, "text_model")
        model, missing = model.vision_model, [key for key in missing if key.startswith("vision_model.")]
    # Neither of these has a part in an image's features.
    if missing := [key for key in missing if not key.endswith(("mask_token", "num_batches_tracked"))]:
        raise UserError(
            f"{name} lacks weights, which would be left random: {some_of(missing, 3)}. Save it again whole."
        )
    if model.config.model_type == "vit_mae":
        model.config.mask_ratio = model.embeddings.config.mask_ratio = 0.0
    return model.float()
