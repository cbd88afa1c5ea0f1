"""Backbones in files: our checkpoints, and the URL authors'."""

from collections import defaultdict
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.backbones.networks import build_network, classifier_from
from url_models.data.preprocessing import Preprocessing
from url_models.errors import UserError, some_of
from url_models.files import read_tensors, require_format

FORMAT = 1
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
    return {
        "format": FORMAT,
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


def from_checkpoint(content: Any, path: Path, network: nn.Module | None = None) -> Backbone:
    require_format(content, path, "checkpoint", FORMAT)
    try:
        origin = content["origin"]
        if network is None:
            if "architecture" not in origin:
                raise UserError(f"{path} holds a network of your own. Load it with load_backbone(path, network=...).")
            network = build_network(origin["architecture"])
        _load_strictly(network, content["network"], path)
        return Backbone(
            network,
            Preprocessing(origin["image_size"], origin["resize"]),
            trained_on=content["trained_on"],
            classifiers={name: classifier_from(state) for name, state in content["classifiers"].items()},
            origin=origin,
        ).eval()
    except (KeyError, RuntimeError) as error:
        raise UserError(f"{path} is not a whole checkpoint: missing or unexpected entry {error}.") from error


def _load_strictly(network: nn.Module, state: dict[str, Tensor], path: Path) -> None:
    expected = network.state_dict()
    faults = {
        "missing": sorted(expected.keys() - state.keys()),
        "unexpected": sorted(state.keys() - expected.keys()),
        "wrong shape": [key for key in state if key in expected and state[key].shape != expected[key].shape],
    }
    if found := "; ".join(f"{kind}: {some_of(keys, 3)}" for kind, keys in faults.items() if keys):
        raise UserError(f"The weights in {path} belong to another network ({found}).")
    network.load_state_dict(state)


def _from_authors(content: dict[str, Any], path: Path) -> dict[str, Any]:
    """Their layout as ours. A teacher's classifier is `cls_fn.*`, and a student's are `cls_fn.N.*`."""
    network = {}
    classifiers: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in content["state_dict"].items():
        if key.startswith("cls_fn."):
            number, _, name = key.removeprefix("cls_fn.").rpartition(".")
            classifiers[int(number) if number.isdigit() else 0][name] = tensor
        else:
            network[key] = tensor
    domains = _authors_domains(content.get("args"), path, len(classifiers))
    return {
        "format": FORMAT,
        "origin": {"architecture": "resnet18", "image_size": 84, "resize": "paper"},
        "network": network,
        "trained_on": {name: [] for name in domains},
        "classifiers": {
            domains[number] if number < len(domains) else str(number): state for number, state in classifiers.items()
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
