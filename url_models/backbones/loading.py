"""Backbones from whatever names one."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from weakref import WeakKeyDictionary

from PIL import Image
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone
from url_models.backbones.checkpoints import read_checkpoint
from url_models.backbones.checks import require_repeatable
from url_models.backbones.pretrained import load_pretrained, timm_transform
from url_models.backbones.sizes import at_size
from url_models.data.preprocessing import PillowTransform
from url_models.devices import DeviceLike, choose_device
from url_models.errors import UserError
from url_models.storage.reader import PathLike, user_path

BackboneLike = PathLike | nn.Module
Transform = Callable[[Image.Image], Tensor]
# What `train` has taught the caller's own modules, so that `evaluate` knows their training classes.
TRAINED_IN_PLACE: WeakKeyDictionary[nn.Module, dict[str, Sequence[str]]] = WeakKeyDictionary()
_CHECKPOINT_NAMES = ("best.pt", "model_best.pth.tar")
_CHECKPOINT_SUFFIXES = (".pt", ".pth", ".tar", ".ckpt")


def load_backbone(source: PathLike, *, network: nn.Module | None = None, image_size: int | None = None) -> Backbone:
    """Load a network that turns images into features, with its own preprocessing.

    Args:
        source: Our checkpoint or run folder, the URL authors' `.pth.tar`, `timm/NAME`, or a Hugging Face vision model's
            name or folder.
        network: Receives the weights of a checkpoint that was trained from your own network.
        image_size: Run it on each whole image, squashed into a square of this side, and not at its own size.

    Returns:
        A `Backbone` on the CPU, in eval mode. Of a run on several teachers, as `urt`'s is, that is the first, with the
        others as its `companions`.

    Examples:
        >>> import url_models as um
        >>> um.load_backbone("runs/alpha").embed(["new/photo.png"]).shape
        torch.Size([1, 128])
    """
    return at_size(_as_published(source, network), image_size)


def _as_published(source: PathLike, network: nn.Module | None) -> Backbone:
    path = user_path(source)
    for candidate in (path, *(path / name for name in _CHECKPOINT_NAMES)):
        if candidate.is_file():
            return read_checkpoint(candidate, network)
    if (path / "config.json").is_file():
        return load_pretrained(str(path.resolve()))
    name = os.fspath(source)
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and path.suffix not in _CHECKPOINT_SUFFIXES and not path.exists():
        return load_pretrained(name)
    raise UserError(
        f"There is no checkpoint at {name}. Give a checkpoint file, a run folder with a best.pt, "
        "timm/NAME, or a Hugging Face model as OWNER/NAME."
    )


def listed(sources: BackboneLike | Iterable[BackboneLike]) -> list[BackboneLike]:
    return [sources] if isinstance(sources, str | os.PathLike | nn.Module) else list(sources)


def name_of(source: BackboneLike) -> str:
    return type(source).__name__ if isinstance(source, nn.Module) else os.fspath(source)


def as_backbones(
    sources: BackboneLike | Iterable[BackboneLike],
    transform: Transform | None = None,
    device: DeviceLike = None,
    image_size: int | None = None,
) -> list[Backbone]:
    """Return a backbone for each source, each followed by any companions that it has."""
    if transform and image_size:
        raise UserError("Your transform decides the size of its images. Resize them there, and leave out image_size.")
    found = []
    for source in listed(sources):
        first = at_size(as_backbone(source, transform, device), image_size)
        found += [first, *(as_backbone(companion, transform, first.device) for companion in first.companions)]
    if not found:
        raise UserError("No backbone was given.")
    return found


def as_backbone(source: BackboneLike, transform: Transform | None = None, device: DeviceLike = None) -> Backbone:
    """Return `source` ready to use. A caller's module stays on its device, or is copied to the one asked for."""
    if not isinstance(source, nn.Module):
        backbone = load_backbone(source).to(choose_device(device))
    elif isinstance(source, Backbone):
        backbone = source
    else:
        backbone = Backbone(
            source,
            PillowTransform(transform) if transform else timm_transform(source),
            trained_on=TRAINED_IN_PLACE.get(source),
        )
    if transform:
        backbone = Backbone(backbone.network, PillowTransform(transform), **backbone.history())
    if device is not None and backbone.device != choose_device(device):
        backbone = backbone.copy().to(choose_device(device))
    if transform or not backbone.origin:  # a part of it is the caller's own
        require_repeatable(backbone)
    return backbone
