"""Backbones in files: our checkpoints, and the URL authors'."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.backbones.networks import build_network, classifier_from
from url_models.backbones.pretrained import load_pretrained
from url_models.data.preprocessing import RESIZE_METHODS, Preprocessing
from url_models.errors import UserError, first_line, some_of
from url_models.files import Format, read_tensors
from url_models.schema import number, one_of, whole

STATE = {"options": dict, "domains": {str: whole()}, "weights": dict}  # what a method learned
CHECKPOINT = Format(
    "checkpoint",
    2,
    {
        "origin": {
            "image_size?": whole(1),
            "resize?": one_of(RESIZE_METHODS),
            "architecture?": str,
            "pretrained?": str,
            "colours?": [[number()]],
        },
        "states?": {str: STATE},
        "companions?": list,
        "network": dict,
        "trained_on": {str: [str]},
        "classifiers": {str: {"weight": lambda weight: getattr(weight, "ndim", 0) == 2}},
    },
    "Copy or download it again.",
)
# The authors' teacher folders and their domains, in the order of a student's classifiers.
_AUTHORS_DOMAINS = {
    "imagenet-net": "ilsvrc_2012",
    "omniglot-net": "omniglot",
    "aircraft-net": "aircraft",
    "birds-net": "cu_birds",
    "textures-net": "dtd",
    "quickdraw-net": "quickdraw",
    "fungi-net": "fungi",
    "vgg_flower-net": "vgg_flower",
}


def to_checkpoint(backbone: Backbone) -> dict[str, Any]:
    """Without its states and companions, which a run adds."""
    return {
        "format": CHECKPOINT.newest,
        "kind": "checkpoint",
        "origin": backbone.origin,
        "network": backbone.network.state_dict(),
        "trained_on": {name: list(classes) for name, classes in backbone.trained_on.items()},
        "classifiers": {name: classifier.state_dict() for name, classifier in backbone.classifiers.items()},
    }


def read_checkpoint(path: Path, network: nn.Module | None = None) -> Backbone:
    content = read_tensors(path)
    if isinstance(content, dict) and isinstance(content.get("state_dict"), dict):
        content = _from_authors(content, path)
    return from_checkpoint(content, path, network)


@torch.random.fork_rng([])  # the first weights, which are never used, leave the caller's random numbers alone
def from_checkpoint(content: Any, path: Path, network: nn.Module | None = None) -> Backbone:
    CHECKPOINT.check(content, path)
    origin = content["origin"]
    if "pretrained" not in origin and not {"image_size", "resize"} <= origin.keys():
        raise CHECKPOINT.damaged(path, "its origin does not say what input it takes")
    try:
        published = load_pretrained(origin["pretrained"]) if "pretrained" in origin else None
        if network is None:
            network = published.network if published else _built(origin, path)
        classifiers = {name: classifier_from(state) for name, state in content["classifiers"].items()}
        state, names = content["network"], list(network.state_dict())
        if (published or origin.get("hub")) and len(state) == len(names):  # libraries rename their weights
            state = state if state.keys() == set(names) else dict(zip(names, state.values(), strict=True))
        _load_strictly(network, state, path)
        return Backbone(
            network,
            published.preprocess if published else preprocessing_of(origin),
            trained_on=content["trained_on"],
            classifiers=classifiers,
            origin=origin,
            files=[path],
            states=content.get("states"),
            companions=[from_checkpoint(each, path) for each in content.get("companions", [])],
        ).eval()
    except RuntimeError as error:
        raise CHECKPOINT.damaged(path, first_line(error)) from error


def preprocessing_of(origin: dict[str, Any]) -> Preprocessing:
    return Preprocessing(origin["image_size"], origin["resize"], origin.get("colours"))


def _built(origin: dict[str, Any], path: Path) -> nn.Module:
    if "architecture" not in origin:
        raise UserError(f"{path} holds a network of your own. Load it with load_backbone(path, network=...).")
    try:
        if origin.get("hub"):
            return load_pretrained(origin["architecture"]).network
        return build_network(origin["architecture"], origin["image_size"])
    except UserError as error:
        raise UserError(f"{path} holds a network that can't be built here. {error}") from error


def _load_strictly(network: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    expected = network.state_dict()
    faults = {
        "missing": sorted(expected.keys() - state.keys()),
        "unexpected": sorted(map(str, state.keys() - expected.keys())),
        "wrong shape": [key for key in state if key in expected and _shape(state[key]) != _shape(expected[key])],
    }
    if found := "; ".join(f"{kind}: {some_of(keys, 3)}" for kind, keys in faults.items() if keys):
        raise UserError(f"The weights in {path} belong to another network ({found}).")
    network.load_state_dict(state)


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)  # a module's extra state has none


def _from_authors(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Their layout as ours. A teacher's classifier is `cls_fn.*`, and a student's are `cls_fn.N.*`."""
    network = {}
    classifiers: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in content["state_dict"].items():
        key = str(key).removeprefix("module.").removeprefix("_orig_mod.")  # as DataParallel and torch.compile save it
        if key.startswith("cls_fn."):
            place, _, name = key.removeprefix("cls_fn.").rpartition(".")
            classifiers[int(place) if place.isdigit() else 0][name] = tensor
        else:
            network[key] = tensor
    domains = _authors_domains(content.get("args"), path, len(classifiers))
    return {
        "format": 1,
        "origin": {"architecture": "resnet18", "image_size": 84, "resize": "paper"},
        "network": network,
        "trained_on": {name: [] for name in domains},
        "classifiers": {
            domains[place] if place < len(domains) else str(place): state for place, state in classifiers.items()
        },
    }


def _authors_domains(args: Any, path: Path, classifiers: int) -> list[str]:
    folder = path.absolute().parent.name
    if classifiers <= 1 and folder in _AUTHORS_DOMAINS:
        return [_AUTHORS_DOMAINS[folder]]
    recorded = args.get("data.train", []) if isinstance(args, dict) else []
    names = recorded.split() if isinstance(recorded, str) else list(recorded)
    if len(names) == classifiers:
        return names
    return list(_AUTHORS_DOMAINS.values()) if classifiers == len(_AUTHORS_DOMAINS) else []
