"""What a training step asks of a method, given whether it takes images or features, and trains its backbone."""

import torch
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.errors import UserError
from url_models.methods.base import Method
from url_models.methods.task import Lesson


def trains_on_features(method: Method) -> bool:
    """Say whether the backbone's features of an image never change, so that they can be computed once."""
    return not method.trains_backbone and not method.needs_images


def trained_weights(method: Method, backbone: Backbone) -> list[nn.Parameter]:
    of_backbone = backbone.parameters() if method.trains_backbone else []
    return [*of_backbone, *([] if method.state is None else method.state.parameters())]


def step_share(method: Method, backbone: Backbone, lesson: Lesson, tasks: int, autocast: torch.autocast) -> Tensor:
    """Return this lesson's part of the loss of a step that has `tasks` lessons. Only networks run under `autocast`."""
    if method.trains_backbone and not method.needs_images:
        with autocast:
            features = backbone(torch.cat([lesson.support, lesson.query]))
        support, query = features.float().split([len(lesson.support), len(lesson.query)])
        lesson = lesson._replace(support=support, query=query, widths=(features.shape[1],))
    with autocast if method.needs_images else torch.enable_grad():
        loss = method.episode_loss(backbone, lesson)
    if not loss.requires_grad:
        raise UserError(f"No gradient of {method.name}'s loss reaches its state or the backbone. Write it in torch.")
    return loss.float() / (1 if method._sums_tasks else tasks)
