"""Any backbone at another image size. A transformer's positions are resampled by its own library."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from url_models.backbones.backbone import Backbone
from url_models.backbones.checks import as_size_error, require_input_size, takes_size
from url_models.backbones.inputs import as_framing, as_preprocessing
from url_models.errors import UserError
from url_models.limits import require_at_least


def at_size(backbone: Backbone, size: int | None) -> Backbone:
    """Return a backbone that sees each whole image in a square of this side. `backbone` is left as it is."""
    if size is None:
        return backbone
    require_at_least(1, image_size=size)
    if (preprocessing := as_preprocessing(backbone.preprocess)) is None:
        raise UserError("This backbone's input is not a plain square image. Leave out image_size.")
    origin = backbone.origin and backbone.origin | {"image_size": size}
    companions = [at_size(companion, size) for companion in backbone.companions]
    history: dict[str, Any] = backbone.history() | {"origin": origin, "companions": companions}
    changed = Backbone(network_for_size(backbone, size), replace(preprocessing, size=size), **history)
    changed.training = backbone.training
    require_input_size(changed, size)
    return changed


def framed(backbone: Backbone, resize: str | None, image_size: int | None) -> Backbone:
    """Return a backbone that sees images as a classifier was asked to.

    By default it sees the whole image, wherever that can be arranged.
    """
    if resize == "backbone":
        return backbone
    framing = as_framing(backbone.preprocess, resize or "squash", image_size)
    if framing is None:
        if resize or image_size:
            raise UserError("This backbone's input is not a plain square image. Leave out resize and image_size.")
        return backbone
    return Backbone(at_size(backbone, image_size).network, framing, **backbone.history())


def network_for_size(backbone: Backbone, size: int) -> nn.Module:
    """Return the network itself, or a resampled copy if it is timm's and takes only another size."""
    network = backbone.network
    if not _needs_resampling(network, size):
        return network
    name = backbone.origin.get("pretrained") or backbone.origin.get("architecture")
    if not name:  # the caller's own, which may have been built with any options
        return resample_in_place(copy.deepcopy(network), size)
    with as_size_error(size):
        return _rebuilt(name.removeprefix("timm/"), network, size).to(backbone.device).train(network.training)


def resample_in_place(network: Any, size: int) -> Any:
    """Make the caller's own timm network take this size, if it takes only another and timm can change that."""
    if hasattr(network, "set_input_size") and _needs_resampling(network, size):
        with as_size_error(size):
            network.set_input_size(img_size=(size, size))
    return network


def _needs_resampling(network: nn.Module, size: int) -> bool:
    return hasattr(network, "pretrained_cfg") and not takes_size(network, size)


@torch.random.fork_rng([])
def _rebuilt(name: str, network: Any, size: int) -> nn.Module:
    """Have timm load these weights as if they were published ones, which is when it resamples them."""
    import timm

    weights = {key: value.cpu() for key, value in network.state_dict().items()}
    heads: dict[str, torch.Tensor] = {}
    classifier = network.pretrained_cfg.get("classifier") or ()
    for layer in [classifier] if isinstance(classifier, str) else classifier:  # by which timm knows its own layout
        heads |= {f"{layer}.weight": torch.empty(1, 1), f"{layer}.bias": torch.empty(1)}
    published = {"state_dict": weights | heads, "num_classes": 1}
    rebuilt: nn.Module = timm.create_model(name, True, pretrained_cfg_overlay=published, num_classes=0, img_size=size)
    for key, value in rebuilt.state_dict().items():
        if key not in weights or (value.shape == weights[key].shape and not value.equal(weights[key].to(value))):
            raise ValueError(f"timm does not carry over its {key}")
    return rebuilt
