"""Everything that a run trains, as one module whose output is the loss terms."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from url_models.adaptation.task import Task, cosine_logits
from url_models.backbones.backbone import Backbone
from url_models.backbones.networks import CLASSIFIERS
from url_models.devices import rank, world_size
from url_models.errors import UserError
from url_models.training.batches import Batch
from url_models.training.settings import Settings
from url_models.training.teachers import Teacher
from url_models.training.url_loss import FeatureLoss, URLLoss, rank_shares


class Student(nn.Module):
    """Gives `backbone` its classifiers, and trains them with it."""

    def __init__(
        self, backbone: Backbone, settings: Settings, teachers: Sequence[Teacher], feature_loss: FeatureLoss | None
    ) -> None:
        super().__init__()
        self.backbone, self.settings, self.teachers = backbone, settings, list(teachers)
        width = backbone.width()
        if settings.objective == "classification":
            build = CLASSIFIERS[settings.classifier]
            backbone.classifiers = {name: build(width, len(classes)) for name, classes in backbone.trained_on.items()}
        self.classifiers = nn.ModuleList(backbone.classifiers.values())
        self.url = self._url_loss(width, feature_loss) if teachers else None

    def _url_loss(self, width: int, own_loss: FeatureLoss | None) -> URLLoss:
        parts, domains = self.settings.loss.split("+"), list(self.settings.domains.values())
        kl_weights = [each.kl_weight * ("kl" in parts) for each in domains]
        for teacher, weight in zip(self.teachers, kl_weights, strict=True):
            if weight and teacher.classifier is None:
                raise UserError(f"The teacher {teacher.name} has no classifier for the KL term. Use --loss cka.")
        matches_features = parts != ["kl"] or own_loss is not None
        blank = torch.zeros(1, 3, self.settings.image_size, self.settings.image_size, device=self.backbone.device)
        return URLLoss(
            width,
            [teacher(blank)[0].shape[1] for teacher in self.teachers],
            feature_loss=own_loss or (parts[0] if matches_features else "cka"),
            feature_weight=[each.feature_weight * matches_features for each in domains],
            kl_weight=kl_weights,
            anneal_steps=[each.anneal * self.settings.restart for each in domains],
            group=dist.group.WORLD if world_size() > 1 else None,
        )

    def train(self, mode: bool = True) -> "Student":
        super().train(mode)
        for module in self.modules():
            if self.settings.freeze_batch_norm and isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()
        return self

    def forward(self, batch: Batch, step: int) -> Tensor:
        """(domains, terms). Their mean over the processes is the whole batch's loss."""
        sizes = batch.rank_sizes[rank()]
        with torch.autocast(batch.images.device.type, torch.bfloat16, enabled=self.settings.amp):
            # A network may change its input in place, and the teachers have yet to see it.
            rows = self.backbone(batch.images.clone() if self.teachers else batch.images)
            features = rows.float().split(sizes)
            annealing = self.url.annealing(step) if self.url else []
            taught = [
                teacher(images) if w else (None, None)
                for teacher, w, images in zip(self.teachers, annealing, batch.images.split(sizes), strict=False)
            ]
        if batch.episodes:
            return torch.stack([_prototype_loss(each, batch, number) for number, each in enumerate(features)])[:, None]
        logits = [classifier(each) for classifier, each in zip(self.classifiers, features, strict=True)]
        if self.url:
            targets, scores = zip(*taught, strict=True)
            matched = rows.bfloat16().split(sizes) if self.settings.amp else features
            return self.url.terms(matched, logits, batch.labels, targets, scores, step, batch.rank_sizes)
        losses = zip(
            rank_shares(sizes, batch.rank_sizes), map(functional.cross_entropy, logits, batch.labels), strict=True
        )
        return torch.stack([share * loss for share, loss in losses])[:, None]


def _prototype_loss(features: Tensor, batch: Batch, number: int) -> Tensor:
    """Cross-entropy of the queries' cosines to the support set's centroids (after Snell et al. 2017)."""
    if world_size() > 1:  # every process gets the whole episode, and the gradient of its own rows
        sizes = [each[number] for each in batch.rank_sizes]
        own = functional.pad(features, (0, 0, sum(sizes[: rank()]), sum(sizes[rank() + 1 :])))
        dist.all_reduce(whole := own.detach().clone())
        features = whole + world_size() * (own - own.detach())
    episode, labels = batch.episodes[number], batch.labels[number]
    support = len(episode.support)
    centroids = Task(features[:support], labels[:support], len(episode.classes)).means()
    return functional.cross_entropy(cosine_logits(features[support:], centroids), labels[support:])
