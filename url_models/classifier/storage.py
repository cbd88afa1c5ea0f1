"""A classifier's file. Our backbones are stored whole, a hub's by name, and the caller's own by fingerprint alone."""

import copy
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from url_models.adaptation.methods import METHODS, Method
from url_models.adaptation.task import Scorer
from url_models.backbones.backbone import Backbone, fingerprint
from url_models.backbones.checkpoints import from_checkpoint, to_checkpoint
from url_models.backbones.checks import probe_image
from url_models.backbones.loading import BackboneLike, Transform, as_backbone
from url_models.backbones.pretrained import load_pretrained
from url_models.classifier.estimate import AccuracyEstimate
from url_models.devices import DeviceLike, choose_device
from url_models.errors import UserError, first_line
from url_models.files import Format, PathLike
from url_models.outputs import write_tensors
from url_models.schema import one_of, or_none, whole

CLASSIFIER = Format(
    "classifier",
    2,
    {
        "checkpoint": dict | None,
        "pretrained": str | None,
        "plain_pooling?": bool,
        "bit_depth?": or_none(whole(8, 16)),
        "fingerprint": str,
        "probe": lambda probe: isinstance(probe, tuple) and list(map(type, probe)) == [list, Tensor],
        "tuned": list | None,
        "method": {"name": one_of(METHODS), "options": dict, "teachers": str},
        "scorer": {"kind": one_of(Scorer.kinds)},
        "classes": [str | int | float],
        "estimate": or_none(lambda found: isinstance(found, tuple) and len(found) == 4),
    },
    "Copy it again, or fit it again.",
)
_PROBE_TOLERANCE = 0.01  # a library's new rounding passes, and another resize, crop or normalisation doesn't


class Stored(NamedTuple):
    backbone: Backbone
    tuned: Backbone  # the backbone itself, unless the method adapted a copy
    method: Method
    scorer: Scorer
    classes: np.ndarray
    estimate: AccuracyEstimate | None
    bit_depth: int | None


def _probe(backbone: Backbone) -> tuple[list[int], Tensor]:
    """What the preprocessing makes of a fixed image: the shape, and a thumbnail."""
    batch = backbone.preprocess([probe_image()]).float()
    return list(batch.shape), functional.adaptive_avg_pool1d(batch.flatten()[None], 256)


def write(path: PathLike, stored: Stored) -> None:
    backbone, classes = stored.backbone, stored.classes.tolist()
    if not all(type(each) in (str, int, float, bool) for each in classes):
        raise UserError("Only labels that are strings or numbers can be saved.")
    content = {
        "format": CLASSIFIER.newest,
        "kind": "classifier",
        "checkpoint": to_checkpoint(backbone) if "architecture" in backbone.origin else None,
        "pretrained": backbone.origin.get("pretrained"),
        "plain_pooling": backbone.origin.get("plain_pooling", False),
        "bit_depth": stored.bit_depth,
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
    content = CLASSIFIER.read_tensors(path)
    backbone = tuned = _backbone(content, path, source, transform, device)
    try:
        if content["tuned"] is not None:
            tuned = copy.deepcopy(backbone)
            tuned.network.load_state_dict(dict(zip(tuned.network.state_dict(), content["tuned"], strict=True)))
        scorer, method = Scorer.from_state(content["scorer"], backbone.device), Method(**content["method"])
        if backbone.origin and not transform:  # the width of a caller's own features may follow the image's size
            scores = scorer(tuned.embed([probe_image()]))
            if scores.shape != (1, len(content["classes"])):
                raise ValueError("its head does not match its classes")
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise CLASSIFIER.damaged(path, first_line(error)) from error
    if not scorer.is_sound():
        raise UserError(f"{path} holds a fit that diverged. Fit it again, with a lower lr.")
    estimate = content["estimate"] and AccuracyEstimate(*content["estimate"])
    return Stored(backbone, tuned, method, scorer, np.array(content["classes"]), estimate, content.get("bit_depth"))


def _backbone(
    content: dict[str, Any], path: Path, source: BackboneLike | None, transform: Transform | None, device: DeviceLike
) -> Backbone:
    if source is None and content["checkpoint"]:
        source = from_checkpoint(content["checkpoint"], path).to(choose_device(device))
        source.files.clear()  # the classifier may be saved over itself
    plain_pooling = content.get("plain_pooling", content["format"] == 1)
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
