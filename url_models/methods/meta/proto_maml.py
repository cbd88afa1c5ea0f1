"""`proto-maml`: first-order MAML from a linear head that starts as the prototypes (Triantafillou et al. 2020)."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from url_models.backbones.backbone import Backbone
from url_models.methods.meta import meta_dataset
from url_models.methods.meta.norms import follow_moments, observe, substituted, with_norms
from url_models.methods.scorers import Linear
from url_models.methods.task import Lesson, Task, widened
from url_models.presets import IMAGENET

Weights = list[Tensor]
Update = Callable[[Weights, Weights, int], Weights]  # (weights, their gradients, the step) to the next weights


def inner_loop(
    loss_of: Callable[[Weights], Tensor], weights: Weights, update: Update, steps: int, second_order: bool = False
) -> Weights:
    """Return the last weights, as a function of the first. To first order, each step's gradients are constants."""
    for step in range(steps):
        with torch.enable_grad():
            # Aliases, so that each gradient is a partial one even where one weight was computed from another.
            free = [
                weight.view_as(weight) if second_order and weight.requires_grad else weight.detach().requires_grad_()
                for weight in weights
            ]
            second = second_order and any(weight.requires_grad for weight in weights)
            gradients = torch.autograd.grad(loss_of(free), free, create_graph=second, materialize_grads=True)
        weights = update(weights, list(gradients), step)
    return weights


class InnerSteps(meta_dataset.MetaDatasetLearner):
    """A subclass writes `update`."""

    steps: int = 6
    lr: float = 0.01

    def adapted_weights(self, backbone: Backbone) -> Weights:
        return list(backbone.parameters())

    def update(self, weights: Weights, gradients: Weights, step: int) -> Weights:
        raise NotImplementedError

    def tune(self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int) -> tuple[Backbone, Linear]:
        return self.after_steps(backbone, images, labels, classes, self.steps)

    def after_steps(
        self, backbone: Backbone, images: Tensor, labels: Tensor, classes: int, steps: int, second_order: bool = False
    ) -> tuple[Backbone, Linear]:
        originals = self.adapted_weights(backbone)

        def network(weights: Weights) -> Backbone:
            return with_norms(substituted(backbone, dict(zip(originals, weights, strict=False))), moments="own")

        def support_loss(weights: Weights) -> Tensor:
            return functional.cross_entropy(Linear(*weights[-2:])(widened(network(weights)(images.clone()))), labels)

        means = Task(widened(network(originals)(images.clone())), labels, classes).means()
        first = [*originals, 2 * means, -means.square().sum(1)]  # the head comes last
        last = inner_loop(support_loss, first, self.update, steps, second_order)
        tuned = network(last)
        observe(tuned, images)
        follow_moments(backbone, tuned)
        return tuned, Linear(*last[-2:])


class ProtoMaml(InnerSteps):
    name = "proto-maml"
    training: ClassVar = meta_dataset.SMALL_DATA
    training_steps: int = 1  # inner steps in training

    def update(self, weights: Weights, gradients: Weights, step: int) -> Weights:
        return [weight - self.lr * gradient for weight, gradient in zip(weights, gradients, strict=True)]

    def episode_loss(self, backbone: Backbone, episode: Lesson) -> Tensor:
        tuned, head = self.after_steps(backbone, episode.support, episode.labels, episode.classes, self.training_steps)
        return functional.cross_entropy(head(tuned(episode.query)), episode.query_labels)

    def paper_training(self, domains: Sequence[str]) -> dict[str, Any]:
        if list(domains) == [IMAGENET]:
            rates, options = (3.63e-4, 0.648, 2500, 1.37e-5), {"lr": 0.00544, "training_steps": 6}
        else:
            rates, options = (2.98e-4, 0.766, 500, 7.16e-4), {"lr": 0.0199, "training_steps": 1}
        return meta_dataset.paper_training(domains, *rates) | {"options": options}
