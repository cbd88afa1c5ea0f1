"""The backbones that a run starts from: new, the caller's own, or trained already."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from url_models.backbones import ARCHITECTURES
from url_models.backbones.backbone import Backbone
from url_models.backbones.inputs import as_preprocessing
from url_models.backbones.loading import BackboneLike, as_backbones, load_backbone
from url_models.errors import UserError
from url_models.methods.base import Method
from url_models.storage.reader import user_path
from url_models.training.settings import Settings


def starting_networks(given: list[BackboneLike], method: Method, chosen: Mapping[str, Any]) -> list[nn.Module]:
    """Load the networks to start from, on the CPU unless they are the caller's own.

    There are none if one is to be built.
    """
    if len(given) > 1:
        found = as_backbones(given, device="cpu")
        if not all({"architecture", "pretrained"} & backbone.origin.keys() for backbone in found):
            raise UserError("A run stores its several backbones, so give checkpoints or pretrained models' names.")
        return [backbone.copy() for backbone in found]
    if given and isinstance(given[0], nn.Module):
        return [given[0], *getattr(given[0], "companions", [])]
    name, pretrained = chosen.get("backbone", Settings.backbone), chosen.get("pretrained")
    if name in ARCHITECTURES or not ("/" in name or user_path(name).exists()):
        if pretrained:
            raise UserError(f"{name} has no pretrained weights. Give timm/NAME, a Hugging Face model or a checkpoint.")
        if not method.trains_backbone:
            raise UserError(
                f"{method.name} leaves the backbone frozen, so it needs a trained one. "
                "Give --backbone a run, a checkpoint or a pretrained model."
            )
        return []
    if name.startswith("timm/") and method.trains_backbone and not pretrained:
        return []
    loaded = load_backbone(name)
    return [loaded, *loaded.companions]


def settings_of(start: nn.Module) -> dict[str, Any]:
    """The defaults that a trained backbone brings with it."""
    if not isinstance(start, Backbone) or not (own := as_preprocessing(start.preprocess)):
        return {}
    return {"image_size": own.size, "resize": own.resize, "pretrained": "pretrained" in start.origin}


def origin_for_training(start: nn.Module | None, settings: Settings) -> dict[str, Any]:
    """Record how to build the network again, and its input: a square, with the colours that its weights expect."""
    origin: dict[str, Any] = {"image_size": settings.image_size, "resize": settings.resize}
    if start is None:
        return origin | {"architecture": settings.backbone}
    if not isinstance(start, Backbone):
        return origin
    origin |= {key: value for key, value in start.origin.items() if key in ("architecture", "hub")}
    own = as_preprocessing(start.preprocess)
    if name := start.origin.get("pretrained"):
        if own is None:
            raise UserError(
                f"{name} does not take square RGB images, as training makes them. It can only be a teacher."
            )
        origin |= {"architecture": name, "hub": not name.startswith("timm/")}
    return origin | ({"colours": own.colours} if own and own.colours else {})
