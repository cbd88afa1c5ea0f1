"""Everything that a run trains, as one module."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.backbones.checkpoints import from_checkpoint, to_checkpoint
from url_models.devices import world_size
from url_models.methods.base import Method, Scheduled
from url_models.methods.learned_state import load_state, stored_state
from url_models.methods.task import Lesson
from url_models.methods.training import step_share, trained_weights
from url_models.training.settings import Settings


class Learner(nn.Module):
    """A method's backbone and state. It takes a step's tasks one by one, each whole on one process."""

    def __init__(self, backbones: Sequence[Backbone], method: Method, settings: Settings) -> None:
        super().__init__()
        self.backbones, self.backbone, self.method, self.settings = list(backbones), backbones[0], method, settings
        self.state = method.state

    def train(self, mode: bool = True) -> "Learner":
        super().train(mode)
        for module in self.backbone.modules():
            frozen_norm = self.settings.freeze_batch_norm and isinstance(module, nn.modules.batchnorm._BatchNorm)
            if frozen_norm or not self.method.trains_backbone:
                module.eval()
        return self

    def weights(self) -> list[nn.Parameter]:
        """Return the weights that the run's optimiser may take."""
        return trained_weights(self.method, self.backbone)

    def own_optimisers(self) -> list[Scheduled]:
        return self.method.own_optimisers(self.settings.steps)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.backbone.device.type, torch.bfloat16, enabled=self.settings.amp)

    def backward(self, lessons: Any, step: int) -> Tensor:
        """Leave the step's gradient in the weights. Returns (domains, terms), to be averaged over the processes."""
        if step == 0:
            self._begin(lessons)
        domains = len(self.settings.trained_domains)
        terms = torch.zeros(domains, 1, device=self.backbone.device)
        for lesson in lessons:
            loss = step_share(self.method, self.backbone, lesson, self.settings.tasks or domains, self.autocast())
            loss.backward()
            terms[lesson.domain] += loss.detach()
        self._add_up_gradients()
        return terms * world_size()

    def _begin(self, lessons: list[Lesson]) -> None:
        if lessons:
            self.method.begin(self.backbone, lessons[0])
        for tensor in self.state_dict().values() if world_size() > 1 else []:
            dist.broadcast(tensor, 0)

    def _add_up_gradients(self) -> None:
        """Sum the gradients over the processes.

        A weight that no task used gets zeros, so that it decays however they were shared out.
        """
        gradients = []
        for weight in (weight for weight in self.weights() if weight.requires_grad):
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
            gradients.append(weight.grad)
        if world_size() > 1:
            dist.all_reduce(total := torch.cat([gradient.flatten() for gradient in gradients]))
            for gradient, part in zip(
                gradients, total.split([gradient.numel() for gradient in gradients]), strict=True
            ):
                gradient.copy_(part.view(gradient.shape))

    def adaptors(self) -> nn.Module:
        """Return what only training needs, and so only last.pt holds."""
        return nn.Module()

    def publish_state(self) -> None:
        """Put the method's options and state in the backbone, where `evaluate` looks for them."""
        if self.state is not None or self.method.options:
            self.backbone.states[self.method.name] = stored_state(self.method)

    def checkpoint(self) -> dict[str, Any]:
        self.publish_state()
        companions = [to_checkpoint(backbone) for backbone in self.backbones[1:]]
        return {**to_checkpoint(self.backbone), "states": self.backbone.states, "companions": companions}

    def load(self, content: dict[str, Any], path: Path) -> None:
        loaded = from_checkpoint(content | {"companions": []}, path, self.backbone.network)
        self.backbone.preprocess, self.backbone.origin = loaded.preprocess, loaded.origin  # as the weights were trained
        for name, classifier in self.backbone.classifiers.items():
            classifier.load_state_dict(loaded.classifiers[name].state_dict())
        if self.state is not None:
            load_state(self.method, loaded.states[self.method.name])
        self.publish_state()
        self.train()
