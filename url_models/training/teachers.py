"""Frozen teachers, each checked against its domain."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.backbones.inputs import as_preprocessing
from url_models.backbones.loading import BackboneLike, as_backbone, listed, load_backbone, name_of
from url_models.data.domain import Domain
from url_models.data.loading import name_and_path
from url_models.data.preprocessing import RESIZE_METHODS, Preprocessing
from url_models.devices import place
from url_models.errors import UserError, some_of
from url_models.progress import note

TeachersLike = BackboneLike | Iterable[BackboneLike] | Mapping[str, BackboneLike | Iterable[BackboneLike]]


@dataclass
class Teacher:
    name: str
    domain: int  # the place of the one that it teaches
    network: nn.Module
    classifier: nn.Module | None = None
    backbone: Backbone | None = None  # None for a plain module, which takes the images in [−1, 1] at the student's size
    preprocessing: Preprocessing | None = None  # the backbone's, if it can be done on the device

    @torch.no_grad()
    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Features and logits of the student's images, in [−1, 1], after the teacher's own preprocessing."""
        if wanted := self.preprocessing:
            if wanted.size != images.shape[-1]:
                images = functional.interpolate(images, wanted.size, None, "bilinear", **RESIZE_METHODS[wanted.resize])
            images = wanted.recoloured(images)
        elif self.backbone:
            pixels = (127.5 * (images + 1)).round().byte().permute(0, 2, 3, 1).numpy(force=True)
            images = self.backbone.preprocess(pixels).to(images.device)
        features = (self.backbone or self.network)(images.clone()).flatten(1)  # it may change its input in place
        return features, None if self.classifier is None else self.classifier(features)


def load_teachers(sources: TeachersLike, domains: Sequence[Domain], device: torch.device) -> list[Teacher]:
    """Return copies in eval mode, in the order of the domains. One that teaches several is loaded once."""
    names, teachers, loaded = [domain.name for domain in domains], [], {}
    for number, (domain, own) in enumerate(zip(domains, _by_domain(sources, names), strict=True)):
        for source in own:
            name = name_of(source)
            if source not in loaded:
                loaded[source] = _loaded(source, name)
            teacher = Teacher(name, number, module := loaded[source])
            if isinstance(module, Backbone):
                classifier = _classifier_for(module, name, domain, names) if domain.labelled else None
                teacher = Teacher(name, number, module.network, classifier, module, as_preprocessing(module.preprocess))
            place(nn.ModuleList([teacher.network, teacher.classifier or nn.Identity()]), device).eval()
            teachers.append(teacher)
    return teachers


def _by_domain(sources: TeachersLike, names: list[str]) -> list[list[BackboneLike]]:
    if not isinstance(sources, Mapping):
        given = listed(sources)
        pairs = [
            (None, source) if isinstance(source, nn.Module) else (name_and_path(source)[0], source) for source in given
        ]
        if not any(name for name, _ in pairs):
            if len(given) == len(names) or (given and len(names) == 1):
                return [given] if len(names) == 1 else [[source] for source in given]
            raise UserError(
                f"Got {len(given)} teacher(s) for {some_of(names, 10)}. Give one for each, in that order, "
                "or name each one's domain as DOMAIN=TEACHER."
            )
        if not all(name for name, _ in pairs):
            raise UserError("Some teachers are given as DOMAIN=TEACHER, and some are not. Name the domain of each.")
        sources = {
            str(name): [str(source).partition("=")[2] for key, source in pairs if key == name] for name, _ in pairs
        }
    found = {name: listed(source) for name, source in sources.items()}
    if {name for name, own in found.items() if own} != set(names):
        raise UserError(f"The teachers are for {some_of(found)}, but the domains are {some_of(names)}.")
    return [found[name] for name in names]


def _loaded(source: BackboneLike, name: str) -> nn.Module:
    module = copy.deepcopy(source) if isinstance(source, nn.Module) else load_backbone(source)
    if hasattr(module, "pretrained_cfg"):  # timm's, which says what input it takes
        return as_backbone(module)
    if not isinstance(module, Backbone):
        note(f"The teacher {name} gets the student's images, in [−1, 1]. For other input, wrap it in um.Backbone.")
    elif module.companions:
        raise UserError(f"The teacher {name} holds {1 + len(module.companions)} backbones. Give each as a teacher.")
    return module


def _classifier_for(teacher: Backbone, name: str, domain: Domain, all_names: list[str]) -> nn.Module | None:
    classes = domain.training_classes()
    # A domain may have been renamed, unless its old name is now another's.
    renamed = [key for key, known in teacher.trained_on.items() if list(known) == classes and key not in all_names]
    key = domain.name if domain.name in teacher.trained_on else next(iter(renamed), None)
    if teacher.trained_on and key is None:
        raise UserError(
            f"The teacher {name} was trained on {some_of(teacher.trained_on)}, not on {domain.name}. "
            "Give --teachers in the order of --data."
        )
    if key is not None and (known := list(teacher.trained_on[key])) and known != classes:
        odd = some_of(sorted(set(known) ^ set(classes))) or "their order"
        raise UserError(
            f"The teacher {name} knows other training classes than {domain.name} has ({odd}). Train it again."
        )
    classifier = teacher.classifiers.get(key or "0")
    if classifier is None:
        return None
    count = classifier.to(teacher.device)(torch.zeros(1, teacher.width(), device=teacher.device)).shape[1]
    if count != len(classes):
        raise UserError(f"The teacher {name} has {count} classes, but {domain.name} has {len(classes)} for training.")
    return classifier
