"""The backbones that a run starts from: new, the caller's own, or trained already."""

import re
from collections.abc import Mapping
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from url_models.backbones import ARCHITECTURES
from url_models.backbones.backbone import Backbone
from url_models.backbones.inputs import as_preprocessing
from url_models.backbones.loading import BackboneLike, as_backbone, as_backbones, load_backbone
from url_models.backbones.sizes import network_for_size, resample_in_place
from url_models.errors import UserError
from url_models.methods.base import Method
from url_models.storage.reader import user_path
from url_models.training.settings import Settings

_trained_when_given: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


def starting_networks(given: list[BackboneLike], method: Method, chosen: Mapping[str, Any]) -> list[nn.Module]:
    """Load the networks to start from, on the CPU unless they are the caller's own.

    There are none if one is to be built.
    """
    if len(given) > 1:
        found = as_backbones(given, device="cpu")
        if not all({"architecture", "pretrained"} & backbone.origin.keys() for backbone in found):
            raise UserError("A run stores its several backbones, so give checkpoints or pretrained models' names.")
        return [backbone.copy() for backbone in found]
    if given and isinstance(own := given[0], nn.Module):
        if hasattr(own, "pretrained_cfg") and chosen.get("pretrained", _came_trained(own)):
            return [as_backbone(own)]
        return [own, *getattr(own, "companions", [])]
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


def _came_trained(network: nn.Module) -> bool:
    """Say whether a timm network had been trained when it was first given, so that the same call can resume its run.

    Timm doesn't record that. But every norm's gains start equal, and no training leaves them so.
    """
    if network not in _trained_when_given:
        norms = [module for module in network.modules() if re.search("Norm|Scaled", type(module).__name__)]
        gains = [weight for norm in norms for weight in norm.parameters(False) if weight.squeeze().ndim == 1]
        _trained_when_given[network] = any(gain.min() < gain.max() for gain in gains)
    return _trained_when_given[network]


def is_pretrained(start: nn.Module) -> bool:
    """Say whether this is a published model, by name or as timm's own module."""
    if not isinstance(start, Backbone):
        return False
    return "pretrained" in start.origin or (not start.origin and hasattr(start.network, "pretrained_cfg"))


def settings_of(start: nn.Module) -> dict[str, Any]:
    """The defaults that a trained backbone brings with it."""
    if not isinstance(start, Backbone) or not (own := as_preprocessing(start.preprocess)):
        return {}
    return {"image_size": own.size, "resize": own.resize, "pretrained": is_pretrained(start)}


def network_to_train(start: nn.Module, size: int) -> nn.Module:
    """Return the network that has `start`'s weights and takes this size. The caller's own changes in place."""
    if not isinstance(start, Backbone):
        return resample_in_place(start, size)  # type: ignore[no-any-return]
    return network_for_size(start, size) if start.origin else network_to_train(start.network, size)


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
