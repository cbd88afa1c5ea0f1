"""Gradient steps on a whole support set, in pieces where its activations would not fit in memory."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from url_models.progress import progress

_HOST_BYTES = 4 << 30


def activation_budget(device: torch.device) -> int:
    """Return the bytes of activations that may be held at once: on a GPU, half of what this process can still take."""
    if device.type != "cuda":
        return _HOST_BYTES
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return (torch.cuda.mem_get_info(device)[0] + cached) // 2


class InPieces:
    """Gives the features of any number of inputs like `sample`'s rows, with the gradient of one whole pass.

    Only the last piece keeps its activations. The others' are computed again, in turn, in the backward pass.
    """

    def __init__(self, embed: Callable[[Tensor], Tensor], sample: Tensor) -> None:
        self.embed = embed
        one, two = (self._bytes_kept(torch.cat([sample[:1]] * count)) for count in (1, 2))  # both count the weights
        self.size = max(1, activation_budget(sample.device) // max(1, two - one))

    def __call__(self, inputs: Tensor) -> Tensor:
        *earlier, last = inputs.tensor_split(-(-len(inputs) // self.size))
        return torch.cat([*(checkpoint(self.embed, piece, use_reentrant=False) for piece in earlier), self.embed(last)])

    @torch.enable_grad()
    def _bytes_kept(self, inputs: Tensor) -> int:
        sizes: list[int] = []
        with torch.autograd.graph.saved_tensors_hooks(lambda kept: sizes.append(kept.nbytes), lambda _: inputs):
            self.embed(inputs)
        return sum(sizes)


@torch.enable_grad()
def descend(
    loss_now: Callable[[], Tensor],
    optimiser: torch.optim.Optimizer,
    steps: int,
    rate: Callable[[int], float] | None = None,
) -> Tensor | None:
    """Take the optimiser's steps, at any `rate` for each, and return the loss before each."""
    losses = []
    for step in progress(range(steps), "adapting", leave=False, unit="step"):
        if rate:
            optimiser.param_groups[0]["lr"] = rate(step)
        optimiser.zero_grad()
        (loss := loss_now()).backward()
        optimiser.step()
        losses.append(loss.detach())
    return torch.stack(losses) if losses else None
