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
from url_models.storage.formats import StoredBackbone

_PROBE_TOLERANCE = 0.01  # a library's new rounding passes, and another resize, crop or normalisation doesn't


def _probe(backbone: Backbone) -> tuple[list[int], Tensor]:
    """Return what the preprocessing makes of a fixed image: the shape, and a thumbnail."""
    batch = backbone.preprocess([probe_image()]).float()
    return list(batch.shape), functional.adaptive_avg_pool1d(batch.flatten()[None], 256)


def described_backbone(backbone: Backbone, with_backbone: bool) -> dict[str, Any]:
    """Return a `StoredBackbone`'s entries. One that came from within a file stays in it: it may have no other copy."""
    content = {
        "checkpoint": to_checkpoint(backbone) if "architecture" in backbone.origin else None,
        "pretrained": backbone.origin.get("pretrained"),
        "plain_pooling": backbone.origin.get("plain_pooling", False),
        "image_size": backbone.origin.get("image_size"),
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


def restored_backbone(
    stored: StoredBackbone, path: Path, source: BackboneLike | None, transform: Transform | None, device: DeviceLike
) -> Backbone:
    """Rebuild a backbone, or take the `source` that the caller gave again, and check that it is the same."""
    plain_pooling = stored.plain_pooling
    if source is None:
        if stored.checkpoint:
            source = from_checkpoint(stored.checkpoint, path)
            source.files.clear()  # the classifier may be saved over itself
        elif not stored.pretrained:
            raise UserError(f"{path} was fitted on your own network. Load it in Python, with load(path, backbone=...).")
        elif stored.packed:
            source = unpacked(stored.pretrained, stored.packed, plain_pooling, stored.image_size)
        else:
            source = load_pretrained(stored.pretrained, plain_pooling, image_size=stored.image_size)
        source.to(choose_device(device))
    backbone = as_backbone(source, transform, device)
    name = backbone.origin.get("pretrained", "timm/")
    if plain_pooling and not backbone.origin.get("plain_pooling") and not name.startswith("timm/"):  # as it was given
        backbone = as_backbone(load_pretrained(name, plain_pooling).to(backbone.device), transform)
    if fingerprint(backbone.network) != stored.fingerprint:
        raise UserError(f"{path} was fitted on other weights: the backbone's fingerprint differs. Fit it again.")
    (shape, thumbnail), (stored_shape, expected) = _probe(backbone), stored.probe
    if (
        shape != stored_shape
        or thumbnail.shape != expected.shape
        or torch.dist(thumbnail, expected) > _PROBE_TOLERANCE * expected.norm()
    ):
        raise UserError(f"{path} was fitted with another transform. Give the same one, which must not be random.")
    return backbone
