"""A run's optimisers and their schedules."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from url_models.devices import rank
from url_models.errors import UserError
from url_models.methods.meta.meta_dataset import TensorFlowAdam
from url_models.training.learner import Learner
from url_models.training.settings import Settings

_ADAMS = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "tensorflow-adam": TensorFlowAdam}


def schedule(settings: Settings, step: int) -> float:
    """Return the factor that multiplies a learning rate at this step."""
    factor = settings.decay ** (step // settings.decay_every)
    if settings.schedule == "constant":
        return factor
    period = settings.restart
    while settings.restart_growth > 1 and step >= period:
        step, period = step - period, period * settings.restart_growth
    return factor * (1 + math.cos(math.pi * (step % period) / period)) / 2


class Optimisation:
    """The optimiser that the settings name, and then any of the learner's own."""

    def __init__(self, learner: Learner) -> None:
        self.learner, settings, own = learner, learner.settings, learner.own_optimisers()
        taken = {
            weight for scheduled in own for group in scheduled.optimiser.param_groups for weight in group["params"]
        }
        self.rates = dict(own)
        if weights := [weight for weight in learner.weights() if weight not in taken]:
            self.rates = {self._optimiser(weights): lambda step: settings.lr * schedule(settings, step)} | self.rates
        if not self.rates:
            raise UserError(
                f"{learner.method.name} has no weights to train. Give it a `new_state`, or `trains_backbone`."
            )

    def _optimiser(self, weights: list[nn.Parameter]) -> torch.optim.Optimizer:
        settings, decays = self.learner.settings, self.learner.method.decays
        for weight in weights:
            # A fused kernel reads memory in order. So a weight may have no gaps, nor an old gradient in another layout.
            weight.grad = None
            if weight.stride() != torch.empty_like(weight).stride():
                weight.data = weight.data.clone()
        can_fuse = not any(weight.is_complex() for weight in weights)
        groups = [
            {"params": [weight for weight in weights if decays(weight)], "weight_decay": settings.weight_decay},
            {"params": [weight for weight in weights if not decays(weight)], "weight_decay": 0.0},
        ]
        groups = [group for group in groups if group["params"]]
        if settings.optimiser == "sgd":
            sgd = torch.optim.SGD(groups, settings.lr, settings.momentum, fused=can_fuse)
            for weight in (weight for weight in weights if weight.requires_grad and settings.momentum):
                # Zero gives the same first step. The fused kernel fails if only some weights have had a gradient.
                sgd.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
            return sgd
        return _ADAMS[settings.optimiser](groups, settings.lr, fused=can_fuse)

    def rate(self, step: int) -> float:
        """Return the first optimiser's learning rate."""
        return next(iter(self.rates.values()))(step)

    def step(self, batch: Any, step: int) -> Tensor:
        """Take one step, and return its loss terms, still on the device."""
        seed = int(np.random.SeedSequence((self.learner.settings.seed, step, rank())).generate_state(1)[0])
        torch.default_generator.manual_seed(seed)  # for dropout in a caller's network
        if (device := self.learner.backbone.device).type == "cuda":
            torch.cuda.default_generators[device.index or 0].manual_seed(seed)
        terms = self.learner.backward(batch, step)
        for optimiser, rate in self.rates.items():
            for group in optimiser.param_groups:
                group["lr"] = rate(step)
            optimiser.step()
            optimiser.zero_grad()
        return terms

    def state(self) -> dict[str, Any]:
        optimisers = [optimiser.state_dict() for optimiser in self.rates]
        return {"optimisers": optimisers, "adaptors": self.learner.adaptors().state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        for optimiser, saved in zip(self.rates, state["optimisers"], strict=True):
            optimiser.load_state_dict(saved)
        self.learner.adaptors().load_state_dict(state["adaptors"])
