"""Views of an image from within one forward pass: three stages, each averaged over all positions and over a grid."""

import math
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from url_models.backbones.backbone import Backbone, eval_mode
from url_models.backbones.checks import probe_image
from url_models.errors import is_out_of_memory

STAGES, GRID = 3, 3
_MOST_STAGES = 5  # a longer list is of a transformer's blocks


class Embedded(NamedTuple):
    """One backbone's (n, d) features of some images, and its other views of them, if any."""

    final: Tensor
    views: Sequence[Tensor] = ()

    def rows(self, chosen: Any) -> "Embedded":
        return Embedded(self.final[chosen], [each[chosen] for each in self.views])


class Viewing(Backbone):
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

    def split(self, rows: Tensor) -> Embedded:
        final, *views = rows.split([rows.shape[1] - sum(self.view_widths), *self.view_widths], 1)
        return Embedded(final, views)


def viewing(backbone: Backbone, wanted: bool = True) -> Viewing:
    """With views if they are `wanted`, and the network has known stages whose outputs are maps or square grids."""
    try:
        found = Viewing(backbone, _three_of(_stages(backbone)) if wanted else [])
        if found.stages:
            with torch.no_grad(), eval_mode(backbone):
                _, *views = found.parts(backbone.preprocess([probe_image()]).to(backbone.device))
            found.view_widths = [each.shape[1] for each in views]
    except Exception as error:  # a stage may give anything, or never be called
        if is_out_of_memory(error):
            raise
        return Viewing(backbone)
    return found


def _stages(backbone: Backbone) -> list[nn.Module]:
    network: Any = backbone.network
    if isinstance(getattr(network, "feature_info", None), list):  # timm
        return [network.get_submodule(each["module"]) for each in network.feature_info]
    if backbone.origin.get("architecture") == "conv4":
        return [each for each in network if isinstance(each, nn.ReLU)]
    if backbone.origin.get("architecture") == "wide-resnet":
        return [each for each in network if hasattr(each, "shortcut")]
    for module in network.modules():
        if hasattr(module, "layer4"):  # torchvision's ResNets
            return [module.layer2, module.layer3, module.layer4]
        if type(module).__module__.startswith("transformers."):
            for name in ("stages", "layers", "layer", "blocks"):
                if isinstance(found := getattr(module, name, None), nn.ModuleList):
                    return list(found)
    return []


def _three_of(stages: list[nn.Module]) -> list[nn.Module]:
    """The last three stages, or the blocks that end each third of the depth."""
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
    """(n, channels) and (n, channels · GRID²). Adaptive pooling would give the same, but ONNX has none."""
    values = values.float()

    def bands(length: int) -> list[slice]:
        return [slice(length * band // GRID, -(-length * (band + 1) // GRID)) for band in range(GRID)]

    cells = [
        values[:, :, rows, columns].mean((2, 3))
        for rows in bands(values.shape[2])
        for columns in bands(values.shape[3])
    ]
    return [values.mean((2, 3)), torch.stack(cells, 2).flatten(1)]


def gathered(embedded: Sequence[Embedded]) -> tuple[list[Tensor], list[Tensor]]:
    """Each backbone's final features, and all their views."""
    return [each.final for each in embedded], [view for each in embedded for view in each.views]
