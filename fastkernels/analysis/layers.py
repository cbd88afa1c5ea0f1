"""Which of a model's layers to read."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence

from torch import nn


def leaves(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if not list(module.children())]


def repeated_blocks(model: nn.Module) -> list[str]:
    """The outermost modules that have parts, and stand beside another of their class in a list or a Sequential."""

    def within(parent: nn.Module, prefix: str) -> Iterator[str]:
        counts = Counter(map(type, parent.children()) if isinstance(parent, nn.ModuleList | nn.Sequential) else ())
        for name, child in parent.named_children():
            if counts[type(child)] > 1 and list(child.children()) and not isinstance(child, nn.ModuleList):
                yield prefix + name
            else:
                yield from within(child, f"{prefix}{name}.")

    if not (found := list(within(model, ""))):
        raise ValueError(f"blocks: {type(model).__name__} has no repeated blocks; name its layers instead")
    return found


def matching(model: nn.Module, wanted: Sequence[str]) -> list[str]:
    """Names as they are, and patterns: `*` stands for part of a name between dots, and `**` for any."""
    names, found = [name for name, _ in model.named_modules(remove_duplicate=False)], []
    for each in map(str, wanted):
        pattern = re.escape(each).replace(r"\*\*", ".*").replace(r"\*", "[^.]*")
        matches = [each] if each in names else [name for name in names if name and re.fullmatch(pattern, name)]
        if not matches:
            owner = each.rpartition(".")[0]
            nearest = owner if owner and each in model.state_dict() else difflib.get_close_matches(each, names, 1, 0)[0]
            kind = "layer that matches" if "*" in each else "layer"
            raise ValueError(f"{type(model).__name__} has no {kind} {each!r}; the nearest is {nearest!r}")
        found += matches
    return found
