"""A classifier's file. Our backbones are stored whole, a hub's by name, and the caller's own by fingerprint alone."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from url_models.adaptation.method import Method, Predictor
from url_models.adaptation.methods import METHODS, MethodLike, as_method
from url_models.adaptation.teachers import combined
from url_models.backbones.backbone import Backbone, fingerprint
from url_models.backbones.checkpoints import STATE, from_checkpoint, to_checkpoint
from url_models.backbones.checks import probe_image
from url_models.backbones.loading import BackboneLike, Transform, as_backbone, as_backbones
from url_models.backbones.pretrained import load_pretrained
from url_models.classifier.estimate import AccuracyEstimate
from url_models.devices import DeviceLike, choose_device
from url_models.errors import UserError, first_line, printable
from url_models.files import Format, PathLike
from url_models.outputs import write_tensors
from url_models.schema import or_none, whole

_BACKBONE = {
    "checkpoint": dict | None,
    "pretrained": str | None,
    "plain_pooling?": bool,
    "fingerprint": str,
    "probe": lambda probe: isinstance(probe, tuple) and list(map(type, probe)) == [list, Tensor],
}
CLASSIFIER = Format(
    "classifier",
    3,
    {
        **_BACKBONE,
        "other_backbones?": [_BACKBONE],
        "bit_depth?": or_none(whole(8, 16)),
        "tuned": list | None,
        "method": {"name": str, "options": dict, "teachers": str, "own?": bool},
        "states?": {str: STATE},
        "scorer": {"kind": str},
        "classes": [str | int | float],
        "estimate": or_none(lambda found: isinstance(found, tuple) and len(found) == 4),
    },
    "Copy it again, or fit it again.",
)
_PROBE_TOLERANCE = 0.01  # a library's new rounding passes, and another resize, crop or normalisation doesn't


class Stored(NamedTuple):
    backbones: list[Backbone]
    predictor: Predictor
    method: Method
    classes: np.ndarray
    estimate: AccuracyEstimate | None
    bit_depth: int | None


def _probe(backbone: Backbone) -> tuple[list[int], Tensor]:
    """What the preprocessing makes of a fixed image: the shape, and a thumbnail."""
    batch = backbone.preprocess([probe_image()]).float()
    return list(batch.shape), functional.adaptive_avg_pool1d(batch.flatten()[None], 256)


def _described(backbone: Backbone) -> dict[str, Any]:
    return {
        "checkpoint": to_checkpoint(backbone) if "architecture" in backbone.origin else None,
        "pretrained": backbone.origin.get("pretrained"),
        "plain_pooling": backbone.origin.get("plain_pooling", False),
        "fingerprint": fingerprint(backbone.network),
        "probe": _probe(backbone),
    }


def write(path: PathLike, stored: Stored) -> None:
    method, (tuned, scorer), classes = stored.method, stored.predictor, stored.classes.tolist()
    if not all(type(each) in (str, int, float, bool) for each in classes):
        raise UserError("Only labels that are strings or numbers can be saved.")
    if odd := [name for name, value in scorer.state().items() if not _is_plain(value)]:
        raise UserError(f"Can't save the field {odd[0]} of {method.name}'s scorer. Make it a tensor or a plain value.")
    content = {
        "format": CLASSIFIER.newest,
        "kind": "classifier",
        **_described(stored.backbones[0]),
        "other_backbones": [_described(each) for each in stored.backbones[1:]],
        "bit_depth": stored.bit_depth,
        "tuned": tuned and list(tuned.network.state_dict().values()),
        "method": {
            "name": method.name,
            "options": method.options,
            "teachers": method.teachers,
            "own": not method.is_built_in,
        },
        "states": {method.name: method.stored_state()} if method.has_state else {},
        "scorer": scorer.state(),
        "classes": classes,
        "estimate": stored.estimate and tuple(stored.estimate),
    }
    write_tensors(path, content)


def _is_plain(value: Any) -> bool:
    """Whether it loads again without pickled code."""
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain, value.items() if isinstance(value, dict) else value))
    return isinstance(value, Tensor) or type(value) in (type(None), bool, int, float, str)


def read(
    path: Path,
    sources: BackboneLike | Sequence[BackboneLike] | None,
    transform: Transform | None,
    own_method: MethodLike | None,
    device: DeviceLike,
) -> Stored:
    content = CLASSIFIER.read_tensors(path)
    method = _method(content["method"], path, own_method)
    described = [content, *({"format": content["format"], **each} for each in content.get("other_backbones", []))]
    given: list[Any] = [None] * len(described) if sources is None else as_backbones(sources, transform, device)
    if len(given) != len(described):
        raise UserError(f"{path} was fitted on {len(described)} backbone(s), but got {len(given)}. Give the same ones.")
    backbones = [
        _backbone(each, path, source, transform, device) for each, source in zip(described, given, strict=True)
    ]
    try:
        method = method.ready_for(backbones, content.get("states", {}))
        predictor = _predictor(content, method, backbones)
        if (
            all(each.origin for each in backbones) and not transform
        ):  # a caller's own features may follow the image's size
            features = [each.embed([probe_image()]) for each in ([predictor.tuned] if predictor.tuned else backbones)]
            if predictor.scorer(combined(features, method.teachers)).shape != (1, len(content["classes"])):
                raise ValueError("its head does not match its classes")
    except (AttributeError, LookupError, TypeError, ValueError, RuntimeError) as error:
        if not method.is_built_in:
            error.add_note(printable(f"This was in loading {path}, which may come from another version of the method."))
            raise
        raise CLASSIFIER.damaged(path, first_line(error)) from error
    if not predictor.scorer.is_sound():
        raise UserError(f"{path} holds a fit that diverged. Fit it again, with a lower lr.")
    estimate = content["estimate"] and AccuracyEstimate(*content["estimate"])
    return Stored(backbones, predictor, method, np.array(content["classes"]), estimate, content.get("bit_depth"))


def _method(stored: dict[str, Any], path: Path, own: MethodLike | None) -> Method:
    """The file's name for a method is never imported, so loading runs no code that the caller has not named."""
    name = stored["name"]
    if own is None and stored.get("own"):
        raise UserError(
            f"{path} was fitted with your own method, {name}. Give it again, as --method module:name or "
            "load(path, method=...)."
        )
    if own is None and name not in METHODS:
        raise CLASSIFIER.damaged(path, f"its method, {name}, is not known to this release")
    method = as_method(name if own is None else own)
    if method.name != name:
        raise UserError(f"{path} was fitted with {name}, but got {method.name}. Give the same method.")
    try:
        return method.with_options(**stored["options"], teachers=stored["teachers"])
    except (UserError, TypeError) as error:
        raise CLASSIFIER.damaged(path, first_line(error)) from error


def _predictor(content: dict[str, Any], method: Method, backbones: list[Backbone]) -> Predictor:
    tuned = None
    if content["tuned"] is not None:
        tuned = method.blank_tuned(backbones[0])
        tuned.network.load_state_dict(dict(zip(tuned.network.state_dict(), content["tuned"], strict=True)))
    return Predictor(tuned, method.restored(content["scorer"], backbones[0].device))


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
