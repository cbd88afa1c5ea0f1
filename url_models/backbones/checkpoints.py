"""Backbones in files: our checkpoints, and the URL authors'."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.backbones.huggingface import with_todays_names
from url_models.backbones.networks import build_network, classifier_from
from url_models.backbones.pretrained import load_pretrained
from url_models.backbones.sizes import resample_in_place
from url_models.data.preprocessing import Preprocessing
from url_models.errors import UserError, some_of
from url_models.storage.formats import Checkpoint
from url_models.storage.reader import read_tensors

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
    """Return a backbone's checkpoint, without the states and companions that a run adds."""
    return {
        **Checkpoint.header(),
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
    stored = Checkpoint.parse(content, path)
    origin = stored.origin.model_dump(exclude_unset=True, exclude_none=True)
    if "pretrained" not in origin and not {"image_size", "resize"} <= origin.keys():
        raise Checkpoint.damaged(path, "its origin does not say what input it takes")
    size = origin.get("image_size")
    published = load_pretrained(origin["pretrained"], image_size=size) if "pretrained" in origin else None
    if network is None:
        network = published.network if published else _built(origin, path)
    elif size:
        resample_in_place(network, size)
    state = with_todays_names(network, stored.network)
    _require_same_layers(network, state, path)
    with Checkpoint.as_damage(path):
        network.load_state_dict(state)
        classifiers = {name: classifier_from(weights) for name, weights in stored.classifiers.items()}
    return Backbone(
        network,
        published.preprocess if published else preprocessing_of(origin),
        trained_on=stored.trained_on,
        classifiers=classifiers,
        origin=origin,
        files=[path],
        states={name: dict(state) for name, state in stored.states.items()},
        companions=[from_checkpoint(companion, path) for companion in stored.companions],
    ).eval()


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


def _require_same_layers(network: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    expected = network.state_dict()
    faults = {
        "missing": sorted(expected.keys() - state.keys()),
        "unexpected": sorted(map(str, state.keys() - expected.keys())),
        "wrong shape": [key for key in state if key in expected and _shape(state[key]) != _shape(expected[key])],
    }
    if found := "; ".join(f"{kind}: {some_of(keys, 3)}" for kind, keys in faults.items() if keys):
        raise UserError(f"The weights in {path} belong to another network ({found}).")


def _shape(value: Any) -> Any:
    return getattr(value, "shape", None)  # a module's extra state has none


def _from_authors(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Lay out the authors' checkpoint as ours.

    A teacher's classifier is `cls_fn.*`, and a student's are `cls_fn.N.*`.
    """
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
