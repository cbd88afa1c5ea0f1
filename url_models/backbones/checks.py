"""Whether a network or transform can do its job, found out before the job, so that the cause can be named."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import torch
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone, eval_mode
from url_models.data.domain import Pixels
from url_models.errors import UserError, first_line, is_out_of_memory

_TRANSFORM_TRIES = 32  # so that one that acts on a tenth of its calls is nearly always caught


def probe_image() -> Pixels:
    """Fixed blocks of colour, with no symmetry. Stored classifiers depend on it."""
    return np.random.RandomState(0).randint(256, size=(6, 8, 3), dtype=np.uint8).repeat(16, 0).repeat(16, 1)


def require_repeatable(backbone: Backbone) -> None:
    """Refuse a transform or network that gives one image several answers."""
    devices = [backbone.device] if backbone.device.type == "cuda" else []
    with torch.random.fork_rng(devices), torch.no_grad(), eval_mode(backbone):
        try:
            batch = backbone.preprocess([probe_image()])
            others = [backbone.preprocess([probe_image()]) for _ in range(_TRANSFORM_TRIES)]
        except Exception:  # it may take only images of the caller's own size. Those will show any real fault
            return
        if not all(torch.equal(batch.nan_to_num(), other.nan_to_num()) for other in others):
            raise UserError(
                "The transform is random, so an image would get other features each time. "
                "Give the one for evaluation, without RandomCrop, flips or the like."
            )
        try:
            first, second = (backbone(batch.to(backbone.device, copy=True)).float() for _ in range(2))
        except Exception:
            return
    if torch.dist(first, second) > 1e-2 * first.norm():
        raise UserError(
            "The network gives one image other features on each call, even in eval mode. "
            "Look for dropout or masking that ignores `self.training`."
        )


def takes_size(network: nn.Module, size: int) -> bool:
    with suppress(AssertionError, RuntimeError, ValueError), torch.no_grad(), eval_mode(network):
        network(next(network.parameters(), torch.empty(0)).new_zeros(1, 3, size, size))
        return True
    return False


def require_input_size(backbone: Backbone, size: int) -> None:
    with as_size_error(size):
        backbone.width()


@contextmanager
def as_size_error(size: int) -> Iterator[None]:
    """Blame the image size for any error within the block."""
    try:
        yield
    except Exception as error:  # a network's own check may raise anything
        if isinstance(error, UserError) or is_out_of_memory(error):
            raise
        raise UserError(
            f"The backbone can't take images of {size} pixels: {first_line(error)}. Give another --image-size."
        ) from error


def require_gradient(backbone: Backbone, batch: Tensor, purpose: str) -> None:
    """Refuse a network whose features have no gradient, though it has weights to learn."""
    with torch.enable_grad(), eval_mode(backbone):
        learns = backbone(batch.clone()).requires_grad
    if not learns and any(weight.requires_grad for weight in backbone.parameters()):
        raise no_gradient(purpose)


def no_gradient(purpose: str) -> UserError:
    return UserError(
        f"{purpose} can't change this backbone: no gradient reaches its weights. "
        "Its forward runs under torch.no_grad, or detaches its output."
    )


def usable_rows(features: Tensor) -> Tensor:
    """Say which rows are finite. One whose norm overflows would be normalised to zeros, and tie with every class."""
    return features.detach().norm(dim=1).isfinite()  # type: ignore[no-any-return]


def require_finite(features: Tensor, owner: str) -> None:
    if rows := int((~usable_rows(features)).sum()):
        raise UserError(
            f"{owner} hold NaN or infinity, or are too large to square, in {rows} of {len(features)} rows. "
            "Check the backbone's weights."
        )
