"""From images to the features that a head takes: each backbone's final features and, if wanted, its views.

A view is one of three stages' output, averaged over all positions or over a grid. All come from one forward pass.
"""

import math
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone, eval_mode
from url_models.backbones.checks import probe_image
from url_models.data.domain import Domain, Pixels
from url_models.devices import gather, rank, world_size
from url_models.errors import first_line, is_out_of_memory, warn

STAGES, GRID = 3, 3
_MOST_STAGES = 5  # a longer list is of a transformer's blocks


class Embedding(NamedTuple):
    """One backbone's (n, d) features of some images, and any views of them."""

    final: Tensor
    views: Sequence[Tensor] = ()

    def rows(self, chosen: Any) -> "Embedding":
        return Embedding(self.final[chosen], [view[chosen] for view in self.views])

    @staticmethod
    def joined(parts: Sequence["Embedding"]) -> "Embedding":
        final, *views = map(torch.cat, zip(*((part.final, *part.views) for part in parts), strict=True))
        return Embedding(final, views)


class Embedder(nn.Module):
    """One or several backbones, each with its own preprocessing and stages. Each gives one `Embedding`."""

    def __init__(self, backbones: Sequence[Backbone], with_views: bool = False) -> None:
        super().__init__()
        self.backbones = list(backbones)
        self.networks: Any = nn.ModuleList([(_with_stages if with_views else _Staged)(one) for one in backbones])

    @property
    def view_widths(self) -> list[int]:
        return [width for network in self.networks for width in network.view_widths]

    def forward(self, batches: Sequence[Tensor]) -> list[Embedding]:
        """Embed each backbone's own preprocessed batch."""
        return [network.split(network(batch).float()) for network, batch in zip(self.networks, batches, strict=True)]

    def embed(self, images: Iterable[Pixels], amp: bool = False) -> list[Embedding]:
        """Embed one batch, in eval mode. Each image is shrunk before the next is read."""
        if len(self.networks) == 1:
            batches = [self.networks[0].preprocess(images)]
        else:
            inputs = ([network.preprocess([pixels]) for network in self.networks] for pixels in images)
            batches = list(map(torch.cat, zip(*inputs, strict=True)))
        return [
            network.split(network._embed(batch, amp)) for network, batch in zip(self.networks, batches, strict=True)
        ]

    def embed_domain(
        self, domain: Domain, numbers: np.ndarray, batch_size: int = 64, amp: bool = False
    ) -> list[Embedding]:
        """Embed a domain's images. The processes share out whole batches, so each batch is the same as on one."""
        share = batch_size * math.ceil(len(numbers) / (batch_size * world_size()))
        own, embeddings = numbers[rank() * share : (rank() + 1) * share], []
        for network in self.networks:
            rows = network.embed_domain(domain, own, batch_size, amp=amp) if len(own) else None
            if world_size() > 1:
                parts = gather(None if rows is None else rows.cpu())
                rows = torch.cat([part for part in parts if part is not None]).to(network.device)
            embeddings.append(network.split(rows))
        return embeddings


class _Staged(Backbone):
    """Gives a backbone's features with its views beside them. With no stages, it gives the features alone."""

    def __init__(self, backbone: Backbone, stages: Sequence[nn.Module] = ()) -> None:
        super().__init__(backbone.network, backbone.preprocess, **backbone.history())
        self.whole, self.stages = backbone, list(stages)
        self.view_widths: list[int] = []

    def forward(self, batch: Tensor) -> Tensor:
        return torch.cat(self.parts(batch), 1)

    def parts(self, batch: Tensor) -> list[Tensor]:
        views: dict[int, list[Tensor]] = {}
        thread, channels_last = threading.get_ident(), "NHWC" in str(getattr(self.network, "output_fmt", ""))

        def keep(number: int, stage: nn.Module, inputs: Any, output: Any) -> None:
            if threading.get_ident() == thread:  # another may be running the same network
                views[number] = _averages(_as_map(output, batch, channels_last))

        with ExitStack() as hooks:
            for number, stage in enumerate(self.stages):
                hooks.enter_context(stage.register_forward_hook(partial(keep, number)))
            final = self.whole(batch)
        return [final, *(view for number in range(len(self.stages)) for view in views[number])]

    def split(self, rows: Tensor) -> Embedding:
        final, *views = rows.split([rows.shape[1] - sum(self.view_widths), *self.view_widths], 1)
        return Embedding(final, views)


def _with_stages(backbone: Backbone) -> _Staged:
    """Attach the backbone's stages, or warn if it has no known ones whose outputs are maps or square grids."""
    try:
        if not (stages := _three_of(_stages(backbone))):
            raise LookupError("it has no three stages of a known kind")
        staged = _Staged(backbone, stages)
        with torch.no_grad(), eval_mode(backbone):
            _, *views = staged.parts(backbone.preprocess([probe_image()]).to(backbone.device))
    except Exception as error:  # a stage may give anything, or never be called
        if is_out_of_memory(error):
            raise
        name = backbone.origin.get("pretrained", type(backbone.network).__name__)
        warn(
            f"Can't read the earlier layers of {name}: {first_line(error)}. "
            "So auto sees only its final features, as whitened does."
        )
        return _Staged(backbone)
    staged.view_widths = [view.shape[1] for view in views]
    return staged


def _stages(backbone: Backbone) -> list[nn.Module]:
    network: Any = backbone.network
    if isinstance(getattr(network, "feature_info", None), list):  # timm
        return [network.get_submodule(stage["module"]) for stage in network.feature_info]
    if backbone.origin.get("architecture") == "conv4":
        return [layer for layer in network if isinstance(layer, nn.ReLU)]
    if backbone.origin.get("architecture") == "wide-resnet":
        return [block for block in network if hasattr(block, "shortcut")]
    for module in network.modules():
        if hasattr(module, "layer4"):  # torchvision's ResNets
            return [module.layer2, module.layer3, module.layer4]
        if type(module).__module__.startswith("transformers."):
            for name in ("stages", "layers", "layer", "blocks"):
                if isinstance(found := getattr(module, name, None), nn.ModuleList):
                    return list(found)
    return []


def _three_of(stages: list[nn.Module]) -> list[nn.Module]:
    """Choose the last three stages, or the blocks that end each third of the depth."""
    if len(stages) <= _MOST_STAGES:
        return stages[-STAGES:] if len(stages) >= STAGES else []
    return [stages[len(stages) * part // STAGES - 1] for part in range(1, STAGES + 1)]


def _as_map(output: Any, batch: Tensor, channels_last: bool) -> Tensor:
    """A stage's output as (n, channels, height, width)."""
    values: Tensor = output if isinstance(output, Tensor) else output[0]
    if values.ndim == 4:
        return values.permute(0, 3, 1, 2) if channels_last else values
    if batch.ndim != 4 or batch.shape[2] != batch.shape[3]:
        raise ValueError("the tokens' grid is known only for square images")
    side = math.isqrt(values.shape[1])
    return values[:, -side * side :].unflatten(1, (side, side)).permute(0, 3, 1, 2)  # class and register tokens lead


def _averages(values: Tensor) -> list[Tensor]:
    """Average a map to (n, channels) and (n, channels · GRID²).

    Adaptive pooling would give the same, but ONNX has none.
    """
    values = values.float()

    def bands(length: int) -> list[slice]:
        return [slice(length * band // GRID, -(-length * (band + 1) // GRID)) for band in range(GRID)]

    cells = [
        values[:, :, rows, columns].mean((2, 3))
        for rows in bands(values.shape[2])
        for columns in bands(values.shape[3])
    ]
    return [values.mean((2, 3)), torch.stack(cells, 2).flatten(1)]
