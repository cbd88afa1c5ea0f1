"""Frozen teachers, each checked against its domain."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.backbones.loading import BackboneLike, load_backbone
from url_models.data.domain import Domain
from url_models.data.preprocessing import RESIZE_METHODS, Preprocessing
from url_models.devices import place
from url_models.errors import UserError, some_of

TeachersLike = BackboneLike | Iterable[BackboneLike] | Mapping[str, BackboneLike]


@dataclass
class Teacher:
    name: str
    network: nn.Module
    classifier: nn.Module | None = None
    backbone: Backbone | None = None  # None for a plain module, which takes the student's input

    @torch.no_grad()
    def __call__(self, images: Tensor) -> tuple[Tensor, Tensor | None]:
        """Features and logits."""
        wanted = self.backbone and self.backbone.preprocess
        if isinstance(wanted, Preprocessing) and wanted.size != images.shape[-1]:
            images = functional.interpolate(images, wanted.size, None, "bilinear", **RESIZE_METHODS[wanted.resize])
        features = self.network(images).flatten(1)
        return features, None if self.classifier is None else self.classifier(features)


def load_teachers(sources: TeachersLike, domains: Sequence[Domain], device: torch.device) -> list[Teacher]:
    """Copies in eval mode, in the order of the domains."""
    names = [domain.name for domain in domains]
    if isinstance(sources, Mapping):
        if set(sources) != set(names):
            raise UserError(f"The teachers are for {some_of(sources)}, but the domains are {some_of(names)}.")
        sources = [sources[name] for name in names]
    listed = [sources] if isinstance(sources, str | os.PathLike | nn.Module) else list(sources)
    if len(listed) != len(domains):
        raise UserError(f"Got {len(listed)} teacher(s) for {some_of(names, 10)}. Give one for each, in that order.")
    teachers = []
    for source, domain in zip(listed, domains, strict=True):
        name = type(source).__name__ if isinstance(source, nn.Module) else os.fspath(source)
        module = copy.deepcopy(source) if isinstance(source, nn.Module) else load_backbone(source)
        teacher = Teacher(name, module)
        if isinstance(module, Backbone):
            if not isinstance(module.preprocess, Preprocessing):
                raise UserError(
                    f"The teacher {name} takes other input than a student. Make one with `url-models train`."
                )
            teacher = Teacher(name, module.network, _classifier_for(module, name, domain, names), module)
        place(nn.ModuleList([teacher.network, teacher.classifier or nn.Identity()]), device).eval()
        teachers.append(teacher)
    return teachers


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
