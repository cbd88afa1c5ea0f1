"""A classifier's file. Our backbones are stored whole, a hub's by name, and the caller's own by fingerprint alone."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from url_models.adaptation.methods import Method
from url_models.adaptation.task import Scorer
from url_models.backbones.backbone import Backbone, fingerprint
from url_models.backbones.checkpoints import from_checkpoint, to_checkpoint
from url_models.backbones.loading import BackboneLike, Transform, as_backbone
from url_models.classifier.estimate import AccuracyEstimate
from url_models.devices import DeviceLike, choose_device
from url_models.errors import UserError
from url_models.files import PathLike, read_tensors, require_format, write_tensors

FORMAT = 1
_PROBE_TOLERANCE = 0.01  # a library's new rounding passes, and another resize, crop or normalisation doesn't


class Stored(NamedTuple):
    backbone: Backbone
    tuned: Backbone  # the backbone itself, unless the method adapted a copy
    method: Method
    scorer: Scorer
    classes: np.ndarray
    estimate: AccuracyEstimate | None


def _probe(backbone: Backbone) -> tuple[list[int], Tensor]:
    """What the preprocessing makes of a fixed image: the shape, and a thumbnail."""
    blocks = np.random.RandomState(0).randint(256, size=(6, 8, 3), dtype=np.uint8)
    batch = backbone.preprocess([blocks.repeat(16, 0).repeat(16, 1)]).float()
    return list(batch.shape), functional.adaptive_avg_pool1d(batch.flatten()[None], 256)


def write(path: PathLike, stored: Stored) -> None:
    backbone, classes = stored.backbone, stored.classes.tolist()
    if not all(type(each) in (str, int, float, bool) for each in classes):
        raise UserError("Only labels that are strings or numbers can be saved.")
    content = {
        "format": FORMAT,
        "kind": "classifier",
        "checkpoint": to_checkpoint(backbone) if "architecture" in backbone.origin else None,
        "pretrained": backbone.origin.get("pretrained"),
        "fingerprint": fingerprint(backbone.network),
        "probe": _probe(backbone),
        "tuned": None if stored.tuned is backbone else list(stored.tuned.network.state_dict().values()),
        "method": asdict(stored.method),
        "scorer": stored.scorer.state(),
        "classes": classes,
        "estimate": stored.estimate and tuple(stored.estimate),
    }
    write_tensors(path, content)


def read(path: Path, source: BackboneLike | None, transform: Transform | None, device: DeviceLike) -> Stored:
    content = read_tensors(path)
    require_format(content, path, "classifier", FORMAT)
    try:
        backbone = tuned = _backbone(content, path, source, transform, device)
        if content["tuned"] is not None:
            tuned = copy.deepcopy(backbone)
            tuned.network.load_state_dict(dict(zip(tuned.network.state_dict(), content["tuned"], strict=True)))
        scorer = Scorer.from_state(content["scorer"], backbone.device)
        estimate = content["estimate"] and AccuracyEstimate(*content["estimate"])
        return Stored(backbone, tuned, Method(**content["method"]), scorer, np.array(content["classes"]), estimate)
    except KeyError as error:
        raise UserError(f"{path} is not a whole classifier: missing or unexpected entry {error}.") from error


def _backbone(
    content: dict[str, Any], path: Path, source: BackboneLike | None, transform: Transform | None, device: DeviceLike
) -> Backbone:
    if source is None and content["checkpoint"]:
        source = from_checkpoint(content["checkpoint"], path).to(choose_device(device))
    if source is None and not (source := content["pretrained"]):
        raise UserError(f"{path} was fitted on your own network. Load it in Python, with load(path, backbone=...).")
    backbone = as_backbone(source, transform, device)
    if fingerprint(backbone.network) != content["fingerprint"]:
        raise UserError(f"{path} was fitted on other weights: the backbone's fingerprint differs. Fit it again.")
    (shape, thumbnail), (stored_shape, stored) = _probe(backbone), content["probe"]
    if shape != stored_shape or torch.dist(thumbnail, stored) > _PROBE_TOLERANCE * stored.norm():
        raise UserError(f"{path} was fitted with another transform. Give the same one, which must not be random.")
    return backbone
