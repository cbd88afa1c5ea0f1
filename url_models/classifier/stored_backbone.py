"""A classifier's backbone in its file: ours whole, a hub's by name or whole, and the caller's own by fingerprint."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from url_models.backbones.backbone import Backbone, fingerprint
from url_models.backbones.checkpoints import from_checkpoint, to_checkpoint
from url_models.backbones.checks import probe_image
from url_models.backbones.loading import BackboneLike, Transform, as_backbone
from url_models.backbones.packing import packed, unpacked
from url_models.backbones.pretrained import load_pretrained
from url_models.devices import DeviceLike, choose_device
from url_models.errors import UserError

SCHEMA = {
    "checkpoint": dict | None,
    "pretrained": str | None,
    "packed?": {str: Tensor},
    "plain_pooling?": bool,
    "fingerprint": str,
    "probe": lambda probe: isinstance(probe, tuple) and list(map(type, probe)) == [list, Tensor],
}
_PROBE_TOLERANCE = 0.01  # a library's new rounding passes, and another resize, crop or normalisation doesn't


def _probe(backbone: Backbone) -> tuple[list[int], Tensor]:
    """What the preprocessing makes of a fixed image: the shape, and a thumbnail."""
    batch = backbone.preprocess([probe_image()]).float()
    return list(batch.shape), functional.adaptive_avg_pool1d(batch.flatten()[None], 256)


def described(backbone: Backbone, with_backbone: bool) -> dict[str, Any]:
    """One that came from within a file stays in it, as there may be no other copy."""
    content = {
        "checkpoint": to_checkpoint(backbone) if "architecture" in backbone.origin else None,
        "pretrained": backbone.origin.get("pretrained"),
        "plain_pooling": backbone.origin.get("plain_pooling", False),
        "fingerprint": fingerprint(backbone.network),
        "probe": _probe(backbone),
    }
    if with_backbone and backbone.origin.get("hub"):
        raise UserError(
            "A student that started from a Hugging Face model needs that model to load. Use export instead."
        )
    if content["checkpoint"] or not (with_backbone or backbone.was_packed):
        return content
    if not content["pretrained"]:
        raise UserError("Your own network can't be stored, as that would take its code. Use export instead.")
    return content | {"packed": packed(backbone)}


def restored(
    content: dict[str, Any], path: Path, source: BackboneLike | None, transform: Transform | None, device: DeviceLike
) -> Backbone:
    if source is None and content["checkpoint"]:
        source = from_checkpoint(content["checkpoint"], path).to(choose_device(device))
        source.files.clear()  # the classifier may be saved over itself
    plain_pooling = content.get("plain_pooling", content["format"] == 1)
    if source is None and "packed" in content and content["pretrained"]:
        source = unpacked(content["pretrained"], content["packed"], plain_pooling).to(choose_device(device))
    if source is None:
        if not content["pretrained"]:
            raise UserError(f"{path} was fitted on your own network. Load it in Python, with load(path, backbone=...).")
        source = load_pretrained(content["pretrained"], plain_pooling).to(choose_device(device))
    backbone = as_backbone(source, transform, device)
    name = backbone.origin.get("pretrained", "timm/")
    if plain_pooling and not backbone.origin.get("plain_pooling") and not name.startswith("timm/"):  # as it was given
        backbone = as_backbone(load_pretrained(name, plain_pooling).to(backbone.device), transform)
    if fingerprint(backbone.network) != content["fingerprint"]:
        raise UserError(f"{path} was fitted on other weights: the backbone's fingerprint differs. Fit it again.")
    (shape, thumbnail), (stored_shape, stored) = _probe(backbone), content["probe"]
    if shape != stored_shape or torch.dist(thumbnail, stored) > _PROBE_TOLERANCE * stored.norm():
        raise UserError(f"{path} was fitted with another transform. Give the same one, which must not be random.")
    return backbone
