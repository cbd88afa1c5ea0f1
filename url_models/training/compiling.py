"""A training step's networks and loss as one compiled graph, which a GPU replays without the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from url_models.devices import world_size
from url_models.errors import UserError, first_line

_MOST_GRAPHS = 256  # torch's own limit, of 8, counts every run in the process, and then falls back to eager


def compiled(step: Callable[..., Tensor], device: torch.device) -> Callable[..., Tensor]:
    """Several processes exchange rows within a step, so they go without CUDA graphs."""
    from torch import _dynamo

    is_replayed = device.type == "cuda" and world_size() == 1
    graph = torch.compile(step, mode="reduce-overhead" if is_replayed else "default", dynamic=False)

    def run(*arguments: Any) -> Tensor:
        if is_replayed:
            torch.compiler.cudagraph_mark_step_begin()
        try:
            with _dynamo.config.patch(recompile_limit=_MOST_GRAPHS):
                return graph(*arguments)
        except _dynamo.exc.BackendCompilerFailed as error:  # as where there is no C++ compiler
            raise UserError(f"Torch can't compile this step: {first_line(error)}. Leave out --compile.") from error

    return run
