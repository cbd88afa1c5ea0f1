"""Which of a model's layers to read, and what they are called without the model's wrappers."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import nn

# Children that make a layer's weights, or watch its output. Any child of an adapter's layer is one too.
_HELPERS = {"parametrizations", "activation_post_process", "weight_fake_quant"}
_ADAPTED = {"base_layer", "original_module"}  # under which PEFT keeps the layer that it replaces


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model without torch.compile's and DataParallel's wrappers, which change nothing that it computes."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def base_of(model: nn.Module) -> nn.Module:
    """Return the model without PEFT's wrappers, or those that `unwrapped` removes."""
    model = unwrapped(model)
    return unwrapped(model.get_base_model()) if hasattr(type(model), "get_base_model") else model  # type: ignore[operator]


def parts_of(module: nn.Module) -> dict[str, nn.Module]:
    """Return those of a module's children that are layers in their own right."""
    if isinstance(module, torch.jit.ScriptModule) or _ADAPTED & module._modules.keys():
        return {}
    return {
        name: unwrapped(child) for name, child in module._modules.items() if child is not None and name not in _HELPERS
    }


def plain_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Return the modules by the names that they have in the plain model."""

    def within(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
        yield name, module
        for part, child in parts_of(module).items():
            yield from within(child, f"{name}.{part}".removeprefix("."))

    return dict(within(base_of(model), ""))


def repeated_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The outermost modules that have parts, and stand beside another of their class in a list or a Sequential."""

    def within(parent: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        parts = parts_of(parent)
        counts = Counter(map(type, set(parts.values())) if isinstance(parent, nn.ModuleList | nn.Sequential) else ())
        for name, child in parts.items():
            if counts[type(child)] > 1 and parts_of(child) and not isinstance(child, nn.ModuleList):
                yield prefix + name, child
            else:
                yield from within(child, f"{prefix}{name}.")

    if not (found := dict(within(base_of(model), ""))):
        raise ValueError(f"blocks: {type(base_of(model)).__name__} has no repeated blocks; name its layers instead")
    return found


def without_repeats(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """A module that has several names keeps the first."""
    names: dict[nn.Module, str] = {}
    return {name: module for name, module in modules.items() if names.setdefault(module, name) == name}


def matching(model: nn.Module, wanted: Sequence[str]) -> dict[str, nn.Module]:
    """Names as they are, and patterns: `*` stands for part of a name between dots, and `**` for any.

    Each is looked for among the plain model's names, and then among those that have the wrappers in them.
    """
    plain, wrapped = plain_modules(model), dict(model.named_modules(remove_duplicate=False))
    found: dict[str, nn.Module] = {}
    for choice in map(str, wanted):
        pattern = re.escape(choice).replace(r"\*\*", ".*").replace(r"\*", "[^.]*")
        for modules in (plain, wrapped):
            names = (
                [choice] if choice in modules else [name for name in modules if name and re.fullmatch(pattern, name)]
            )
            if names:
                found |= {name: modules[name] for name in names}
                break
        else:
            owner = choice.rpartition(".")[0]
            is_weight = owner and choice in base_of(model).state_dict()
            nearest = owner if is_weight else difflib.get_close_matches(choice, plain, 1, 0)[0]
            kind = "layer that matches" if "*" in choice else "layer"
            raise ValueError(f"{type(base_of(model)).__name__} has no {kind} {choice!r}; the nearest is {nearest!r}")
    return found
