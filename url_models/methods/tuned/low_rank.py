"""Low-rank adapters (Hu et al. 2021): each linear layer's W becomes W + B·A.

They also reach a layer whose weight is read without calling it, as in timm's BEiT, which wrapping the layer would miss.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from url_models.backbones.backbone import fingerprint_of


class _Layer(NamedTuple):
    name: str  # of the weight, within the network
    module: nn.Module


def linear_weights(network: nn.Module) -> dict[Tensor, list[_Layer]]:
    """Return each weight that can be adapted, with the layers that share it."""
    found: dict[Tensor, list[_Layer]] = defaultdict(list)
    for path, module in network.named_modules():
        if isinstance(module, nn.Linear | nn.MultiheadAttention):
            for name, weight in module.named_parameters(path, recurse=False):
                if name.endswith("weight") and weight.ndim == 2 and weight.is_floating_point():
                    found[weight].append(_Layer(name, module))
    return found


class LowRank(nn.Module):
    """A frozen network with adapters that start at zero. `sample` is a small batch of its input."""

    def __init__(self, network: nn.Module, rank: int, sample: Tensor) -> None:
        super().__init__()
        self.network, generator = network, torch.Generator().manual_seed(0)
        self.factors: dict[Tensor, tuple[Tensor, Tensor]] = {}  # A and B, by their weight
        # Beside a layer, its adapter needs no gradient of the whole weight, which saves a third of a step's work.
        self.beside: dict[nn.Module, Tensor] = {}
        self.within: dict[str, Tensor] = {}
        called = _layers_called(network, sample)
        for weight, (layer, *sharers) in linear_weights(network).items():
            outputs, inputs = weight.shape
            down = torch.randn(rank, inputs, generator=generator, device="cpu").to(weight) / inputs**0.5
            self.factors[weight] = down.requires_grad_(), weight.new_zeros(outputs, rank, requires_grad=True)
            if type(layer.module) is nn.Linear and layer.module in called and not sharers:
                self.beside[layer.module] = weight
            else:
                self.within[layer.name] = weight

    def trained(self) -> list[Tensor]:
        return [factor for pair in self.factors.values() for factor in pair]

    def forward(self, batch: Tensor) -> Any:
        joined = {
            name: weight + self.factors[weight][1] @ self.factors[weight][0] for name, weight in self.within.items()
        }
        with ExitStack() as hooks:
            for layer in self.beside:
                hooks.enter_context(layer.register_forward_hook(self._add_adapter, prepend=True))
            return torch.func.functional_call(self.network, joined, (batch.clone(),))

    def _add_adapter(self, layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        down, up = self.factors[self.beside[layer]]
        return output + functional.linear(functional.linear(inputs[0], down), up)

    def adapters(self) -> list[Tensor]:
        """Return each layer's A and Bᵀ side by side, as (rank, inputs + outputs), in the order of `linear_weights`."""
        return [torch.cat([down, up.T], 1).detach() for down, up in self.factors.values()]


def _layers_called(network: nn.Module, sample: Tensor) -> set[nn.Module]:
    called: set[nn.Module] = set()
    with torch.no_grad(), ExitStack() as hooks:
        for layer in (module for module in network.modules() if isinstance(module, nn.Linear)):
            hooks.enter_context(
                layer.register_forward_pre_hook(lambda own, inputs: called.add(own) if inputs else None)
            )
        network(sample.clone())
    return called


@torch.no_grad()
def merge(network: Any, adapters: list[Tensor]) -> None:
    """Add the adapters to the network's weights, and leave them with it as `adapters`."""
    for weight, adapter in zip(linear_weights(network), adapters, strict=True):
        down, up = adapter.to(weight).split(list(weight.shape)[::-1], 1)
        weight.addmm_(up.T, down)
    network.adapters = adapters


def stored_adapters(untuned: nn.Module, tuned: nn.Module | None) -> dict[str, Tensor]:
    """Return all that differs between the two, if `tuned` has adapters."""
    adapters = getattr(tuned, "adapters", None)
    return dict(zip(_keys(untuned), adapters, strict=True)) if isinstance(adapters, list) else {}


def merge_stored(untuned: nn.Module, stored: Mapping[str, Tensor]) -> None:
    merge(untuned.float(), [stored[key] for key in _keys(untuned)])


def _keys(network: nn.Module) -> list[str]:
    """Key each layer by its values, and then its place among its equals, since libraries rename and reorder layers."""
    keys, earlier = [], Counter[str]()
    for weight in linear_weights(network):
        digest = fingerprint_of({"weight": weight})[:16]
        keys.append(f"{digest}.{earlier[digest]}")
        earlier[digest] += 1
    return keys
