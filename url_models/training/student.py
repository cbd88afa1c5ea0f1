"""A backbone that takes every domain in one pass, and any teachers that it learns from."""

import math
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.backbones.networks import CLASSIFIERS
from url_models.data.episodes import Episode
from url_models.data.preprocessing import Preprocessing
from url_models.devices import rank, to_device, world_size
from url_models.errors import UserError
from url_models.methods.base import Scheduled
from url_models.methods.meta.objectives import Objective, Share
from url_models.progress import note
from url_models.training.augmentation import as_input
from url_models.training.batches import Batch
from url_models.training.compiling import compiled
from url_models.training.learner import Learner
from url_models.training.optimisation import schedule
from url_models.training.settings import Settings
from url_models.training.teachers import Teacher
from url_models.training.url_loss import FeatureLoss, URLLoss


class Student(Learner):
    """A backbone under an `Objective`.

    If the method draws batches, it gives `backbone` a classifier for each domain with labels, and trains those.
    """

    method: Objective

    def __init__(
        self,
        backbone: Backbone,
        method: Objective,
        settings: Settings,
        teachers: Sequence[Teacher] = (),
        feature_loss: FeatureLoss | None = None,
        compile: bool = False,
    ) -> None:
        super().__init__([backbone], method, settings)
        self.teachers, width = list(teachers), backbone.width()
        if method.draws == "batches":
            build = CLASSIFIERS[settings.classifier]
            backbone.classifiers = {name: build(width, count) for name, count in method.domains.items() if count}
        self.classifiers = nn.ModuleList(backbone.classifiers.values())
        self.url = self._url_loss(width, feature_loss) if teachers else None
        self._step = compiled(Student._loss_terms, backbone.device) if compile else Student._loss_terms

    def _url_loss(self, width: int, own_loss: FeatureLoss | None) -> URLLoss:
        """Build URL's loss, with one place for each teacher."""
        parts, names = self.settings.loss.split("+"), self.settings.trained_domains
        matches_features = parts != ["kl"] or own_loss is not None
        feature_weights, kl_weights, anneal_steps = [], [], []
        for teacher in self.teachers:
            domain, labelled = self.settings.domains[names[teacher.domain]], self.method.domains[names[teacher.domain]]
            if "kl" in parts and domain.kl_weight and teacher.classifier is None:
                if not matches_features:
                    raise UserError(f"The teacher {teacher.name} has no classifier for the KL term. Use --loss cka.")
                note(f"{teacher.name} has no classifier for {names[teacher.domain]}, so it teaches by features alone.")
            feature_weights.append(domain.feature_weight * matches_features)
            kl_weights.append(domain.kl_weight * ("kl" in parts and teacher.classifier is not None))
            # Without labels, the teacher is all there is to learn from.
            anneal_steps.append(domain.anneal * self.settings.restart if labelled else math.inf)
        blank = torch.zeros(1, 3, self.settings.image_size, self.settings.image_size, device=self.backbone.device)
        return URLLoss(
            width,
            [teacher(blank)[0].shape[1] for teacher in self.teachers],
            feature_loss=own_loss or (parts[0] if matches_features else "cka"),
            feature_weight=feature_weights,
            kl_weight=kl_weights,
            anneal_steps=anneal_steps,
            group=dist.group.WORLD if world_size() > 1 else None,
        )

    def weights(self) -> list[nn.Parameter]:
        return [*super().weights(), *self.classifiers.parameters()]

    def adaptors(self) -> nn.Module:
        return self.url or super().adaptors()

    def own_optimisers(self) -> list[Scheduled]:
        if self.url is None:
            return super().own_optimisers()
        adam = torch.optim.Adam(self.url.parameters(), weight_decay=self.settings.adaptor_weight_decay, fused=True)
        return [Scheduled(adam, lambda step: self.settings.adaptor_lr * schedule(self.settings, step))]

    @cached_property
    def _on_all_processes(self) -> nn.Module:
        devices = [self.backbone.device] if self.backbone.device.type == "cuda" else None
        return nn.parallel.DistributedDataParallel(self, devices)

    def backward(self, batch: Any, step: int) -> Tensor:
        annealing = self.url.annealing(step) if self.url else []
        weights = to_device(np.array(annealing, np.float32), self.backbone.device) if annealing else None
        is_teaching = tuple(w > 0 for w in annealing)
        terms: Tensor = (self._on_all_processes if world_size() > 1 else self)(batch, weights, is_teaching)
        terms.sum().backward()
        return terms.detach().clone()  # a CUDA graph writes over its output in the next step

    def forward(self, batch: Batch, weights: Tensor | None, is_teaching: tuple[bool, ...]) -> Tensor:
        """Return the loss as (domains, terms). Its mean over the processes is the whole batch's."""
        return self._step(self, batch, weights, is_teaching)

    def _loss_terms(self, batch: Batch, weights: Any, is_teaching: tuple[bool, ...]) -> Tensor:
        """The step comes in only through tensors, so a compiled graph lasts until a teacher's weight reaches 0."""
        assert isinstance(self.backbone.preprocess, Preprocessing)
        seen = as_input(batch.pixels, batch.augmentation)
        images = self.backbone.preprocess.recoloured(seen)
        with self.autocast():
            # A network may change its input in place, and the teachers have yet to see it.
            rows = self.backbone(images.clone() if self.teachers else images)
        features = rows.float().split(batch.rank_sizes[rank()])
        classifiers = [self.backbone.classifiers.get(name) for name in self.settings.trained_domains]
        if self.url:
            logits = [classifier and classifier(part) for classifier, part in zip(classifiers, features, strict=True)]
            matched = rows.bfloat16().split(batch.rank_sizes[rank()]) if self.settings.amp else features
            annealing = [weights[number] if teaches else None for number, teaches in enumerate(is_teaching)]
            return self._distillation_terms(self.url, seen, matched, logits, batch, annealing)
        sizes = map(list, zip(*batch.rank_sizes, strict=True))
        episodes: Iterable[Episode | None] = batch.episodes or repeat(None)
        shares = map(Share, features, batch.labels, sizes, classifiers, episodes)
        return torch.stack([self.method.share_loss(share) for share in shares])[:, None]

    def _distillation_terms(
        self,
        url: URLLoss,
        seen: Tensor,
        features: Sequence[Tensor],
        logits: list[Any],
        batch: Batch,
        annealing: list[Any],
    ) -> Tensor:
        images, places = seen.split(batch.rank_sizes[rank()]), [teacher.domain for teacher in self.teachers]
        with self.autocast():
            taught = [
                teacher(images[teacher.domain]) if w is not None else (None, None)
                for teacher, w in zip(self.teachers, annealing, strict=True)
            ]
        targets, scores = zip(*taught, strict=True)
        # A domain's cross-entropy counts once, with its first teacher.
        labels = [batch.labels[place] if places.index(place) == number else None for number, place in enumerate(places)]
        sizes = [[row[place] for place in places] for row in batch.rank_sizes]
        ours = [features[place] for place in places], [logits[place] for place in places]
        by_teacher = url._terms(*ours, labels, targets, scores, annealing, sizes)
        return torch.stack(
            [part.sum(0) for part in by_teacher.split([places.count(domain) for domain in range(len(images))])]
        )
