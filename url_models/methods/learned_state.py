"""What a method learns in `train` beside the backbone: starting it, storing it, and finding it again."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from url_models.backbones.backbone import Backbone
from url_models.errors import UserError, first_line, some_of
from url_models.methods.base import Method


def needs_state(method: Method) -> bool:
    return method._tests_with_state and type(method).new_state is not Method.new_state


def start_state(method: Method, backbones: Sequence[Backbone], domains: Mapping[str, int]) -> None:
    method.domains = dict(domains)
    method.state = method.new_state(backbones)


def with_frozen_state(method: Method) -> Method:
    """Return a copy whose state stays as it is now."""
    frozen = copy.copy(method)
    frozen.state = None if method.state is None else copy.deepcopy(method.state).eval().requires_grad_(False)
    return frozen


def stored_state(method: Method) -> dict[str, Any]:
    """Return what a checkpoint or a classifier keeps under the method's name."""
    weights = {} if method.state is None else method.state.state_dict()
    return {"options": method.options, "domains": method.domains, "weights": weights}


def load_state(method: Method, stored: Mapping[str, Any]) -> None:
    try:
        (nn.Module() if method.state is None else method.state).load_state_dict(stored["weights"])
    except RuntimeError as error:
        raise UserError(
            f"The stored state of {method.name} does not fit these backbones and options: {first_line(error)}. "
            "Give its run as the only backbone, or train it again."
        ) from error


@torch.inference_mode(False)
def ready_for(method: Method, backbones: Sequence[Backbone], states: Mapping[str, Any] | None = None) -> Method:
    """Return a copy that is checked against the backbones, with the options and state that training left it.

    Those come from `states`, or else from the first backbone.
    """
    states = backbones[0].states if states is None else states
    stored = states.get(method.name)
    method = method.with_defaults(stored["options"]) if stored else copy.copy(method)
    method.require_suitable(backbones)
    if method.state is not None or not needs_state(method):
        return method
    if stored is None:
        others = f" It has that of {some_of(states)}." if states else ""
        raise UserError(
            f"{method.name} needs its learned state, which this backbone lacks.{others} "
            f"Run `url-models train --method {method.name}`, and give that run as the backbone."
        )
    for option in method.fixed_by_training:
        if (trained := stored["options"].get(option)) != getattr(method, option):
            raise UserError(f"{method.name} was trained with {option}={trained}. Leave it out, or train it again.")
    with torch.random.fork_rng([]):
        start_state(method, backbones, stored["domains"])
    load_state(method, stored)
    state: Any = method.state
    state.to(backbones[0].device).eval().requires_grad_(False)
    return method
