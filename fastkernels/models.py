"""Layer-by-layer CKA of two networks, over mini-batches (Nguyen, Raghu and Kornblith, ICLR 2021)."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from fastkernels.activations import Arguments, LayerReader, first_tensor, model_arguments
from fastkernels.arguments import KERNELS, Number, require_choice
from fastkernels.similarity import centred_kernel, cka_from_table, hsic_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TICKS = 40


@dataclass(frozen=True)
class ModelComparison:
    """`matrix[i, j]` is the CKA of `layers_a[i]` and `layers_b[j]`, over this many `samples`."""

    matrix: Tensor
    layers_a: list[str]
    layers_b: list[str]
    samples: int

    def plot(self, path: str | os.PathLike[str] | None = None, *, names: Sequence[str] = ("a", "b")) -> "Figure":
        """A heat map, saved to `path` if one is given."""
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7.5, 6.5), layout="constrained")
        axes = figure.subplots()
        image = axes.imshow(self.matrix.numpy(force=True), "magma", vmin=0, vmax=1, origin="lower", aspect="auto")
        for axis, layers, name, turn in (
            (axes.yaxis, self.layers_a, names[0], 0),
            (axes.xaxis, self.layers_b, names[1], 90),
        ):
            ticks = range(0, len(layers), -(-len(layers) // _MOST_TICKS))
            axis.set_ticks(ticks, [layers[tick] for tick in ticks], rotation=turn, fontsize=7, parse_math=False)
            axis.set_label_text(f"Layers of {name}", parse_math=False)
        figure.colorbar(image, label="CKA")
        if path is not None:
            figure.savefig(path, dpi=150)
        return figure


def compare_models(
    a: nn.Module,
    b: nn.Module,
    loader: Iterable[Any],
    *,
    layers_a: Sequence[str] | None = None,
    layers_b: Sequence[str] | None = None,
    kernel: str = "rbf",
    sigma: Number | None = None,
    scale: Number = 1.0,
    inputs: Callable[[Any], Any] | None = None,
) -> ModelComparison:
    """Unbiased HSIC summed over the loader's batches, then normalised. Memory does not grow with the data.

    Layers are named as in `named_modules()`, and default to every leaf. Both models see each batch in eval mode.
    Batches of fewer than four rows have no unbiased estimate, and are passed over. `inputs` turns a batch into a
    tensor, a tuple of arguments or a dict of keyword arguments, where the default guess does not fit.
    """
    require_choice("kernel", kernel, KERNELS)
    reduce = partial(centred_kernel, kernel=kernel, sigma=sigma, scale=scale, unbiased=True)
    readers = LayerReader(a, layers_a, reduce), LayerReader(b, layers_b, reduce)
    names: list[list[str]] = []
    totals: list[Tensor] = []
    samples = 0
    for batch in loader:
        arguments = [_as_arguments(inputs(batch)) if inputs else model_arguments(model, batch) for model in (a, b)]
        leading = first_tensor(arguments[0])
        if leading is None:
            raise ValueError(f"loader: expected batches that hold a tensor, but got {type(batch).__name__}")
        if len(leading) < 4:
            continue
        kernels = [reader.read(each, len(leading)) for reader, each in zip(readers, arguments, strict=True)]
        names = names or [list(each) for each in kernels]
        if changed := {name for old, new in zip(names, kernels, strict=True) for name in set(old) ^ set(new)}:
            raise ValueError(f"these layers give one row per sample in some batches only: {sorted(changed)}")
        table = hsic_table(*([found[name] for name in order] for order, found in zip(names, kernels, strict=True)))
        totals = [total + part for total, part in zip(totals, table, strict=True)] if totals else list(table)
        samples += len(leading)
    if not samples:
        raise ValueError("loader: expected a batch of at least 4 rows, but got none")
    if left_out := sorted(readers[0].left_out | readers[1].left_out):
        warnings.warn(f"Leaving out layers whose output is not one row per sample: {left_out}.", stacklevel=2)
    return ModelComparison(cka_from_table(*totals).float().cpu(), names[0], names[1], samples)


def _as_arguments(value: Any) -> Arguments:
    if isinstance(value, Mapping):
        return (), dict(value)
    return (tuple(value) if isinstance(value, tuple | list) else (value,)), {}
