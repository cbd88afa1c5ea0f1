"""Pretrained models from timm and Hugging Face, each with the preprocessing that it was published with."""

from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from url_models.backbones.backbone import Backbone
from url_models.backbones.hub import offline_if_unreachable
from url_models.backbones.huggingface import from_transformers
from url_models.backbones.networks import build_network
from url_models.backbones.sizes import at_size
from url_models.data.preprocessing import PillowTransform, Preprocessing
from url_models.errors import UserError, first_line


def timm_transform(network: nn.Module) -> PillowTransform:
    """The network's own transform if it is timm's, and otherwise ImageNet's usual one at 224 pixels."""
    from timm import data

    published = dict(getattr(network, "pretrained_cfg", {"crop_pct": 0.875}))
    built_for = getattr(getattr(network, "patch_embed", None), "img_size", None)
    if published.get("fixed_input_size") and isinstance(built_for, tuple):  # as by create_model(img_size=...)
        published["input_size"] = (3, *built_for)
    config = data.resolve_data_config(pretrained_cfg=published)
    return PillowTransform(data.create_transform(**config), _declared(config))


def _declared(config: dict[str, Any]) -> Preprocessing | None:
    """Return timm's input as a `Preprocessing`, if it is a square that the image fills."""
    channels, height, width = config["input_size"]
    if (channels, height, len(config["mean"])) != (3, width, 3) or config["crop_mode"] == "border":
        return None
    mean, deviation = np.array(config["mean"]), np.array(config["std"])
    colours = np.column_stack([np.diag(0.5 / deviation), (0.5 - mean) / deviation])  # of a pixel in [−1, 1]
    return Preprocessing(width, "antialias", tuple(map(tuple, colours.round(6).tolist())))


@torch.random.fork_rng([])
def load_pretrained(
    name: str, plain_pooling: bool = False, weights: dict[str, Any] | None = None, image_size: int | None = None
) -> Backbone:
    """Load a timm or Hugging Face model by name.

    `plain_pooling` gives the features that classifiers of format 1 were fitted on. `weights` are timm's, offline, and
    for `image_size` if one is given.
    """
    try:
        with offline_if_unreachable(name) if weights is None else nullcontext():
            network, transform = (
                _from_timm(name, weights, image_size)
                if name.startswith("timm/")
                else from_transformers(name, plain_pooling)
            )
        origin = {"pretrained": name, "plain_pooling": True} if plain_pooling else {"pretrained": name}
        backbone = Backbone(network, transform, origin=origin, files=Path(name).glob("*")).eval()
        backbone = at_size(backbone, image_size)
        backbone.width()
    except (UserError, MemoryError):
        raise
    except Exception as error:  # a model of another kind, or a damaged file, can raise nearly anything
        raise UserError(
            f"{name} is not a file here, and did not load as a timm or Hugging Face vision model: "
            f"{first_line(error)}. Check the name and the connection."
        ) from error
    return backbone


def _from_timm(name: str, weights: dict[str, Any] | None, size: int | None) -> tuple[nn.Module, PillowTransform]:
    import timm

    if weights is None:
        network = timm.create_model(name.removeprefix("timm/"), pretrained=True, num_classes=0)
    else:
        (network := build_network(name, size)).load_state_dict(weights)
    return network, timm_transform(network)
