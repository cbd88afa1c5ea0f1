"""Layer-by-layer CKA of two networks, over mini-batches (Nguyen, Raghu and Kornblith, ICLR 2021)."""

import os
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fastkernels._inputs.arguments import Number, require_choice, whole_number
from fastkernels._inputs.sequences import Pool
from fastkernels._progress import counted
from fastkernels.compare.activations import LayerReader
from fastkernels.compare.batches import Batch, read_batch
from fastkernels.compare.layer_kernels import LEAST_ROWS, LayerKernels, Tokens
from fastkernels.compare.layers import base_of
from fastkernels.compare.meter import CKA, cka_of_sums
from fastkernels.compare.mutual_neighbours import NeighbourMeter

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_TICKS, _MOST_NUMBERED = 40, 13  # layers along one side of the plot
_MEASURES = {"cka": "CKA", "mutual_knn": "Mutual neighbours"}
OfBatch = Callable[[Any], Any]


@dataclass(frozen=True)
class ModelComparison:
    """What `compare_models` found.

    Attributes:
        matrix: `matrix[i, j]` is the measure of `layers_a[i]` and `layers_b[j]`.
        layers_a: The first network's layers, by name.
        layers_b: The second's.
        samples: How many were counted.
        names: The networks' classes.
        sums: HSIC summed over groups of batches, for `interval`.
        tokens_left_out: `tokens_left_out[i, j]` is how many massive tokens that pair of layers lost to `outliers`.
        measure: `"cka"` or `"mutual_knn"`.

    Examples:
        >>> import torch, fastkernels as fk
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
        >>> fk.compare_models(model, model, torch.randn(3, 16, 4)).layers_a
        ['0', '1']
    """

    matrix: Tensor
    layers_a: list[str]
    layers_b: list[str]
    samples: int
    names: tuple[str, str] = ("a", "b")  # the models' classes
    sums: Sequence[Tensor] = field(default=(), repr=False)  # as in `CKA`
    tokens_left_out: Tensor = field(default_factory=lambda: torch.zeros((), dtype=torch.int64))
    measure: str = "cka"

    def interval(self, level: float = 0.95) -> tuple[Tensor, Tensor]:
        """Return each entry's bounds at this `level`, by the jackknife over batches."""
        from scipy import stats

        if not 0 < level < 1:
            raise ValueError(f"level: expected a number between 0 and 1, but got {level!r}")
        if self.measure != "cka":
            raise ValueError(f"only CKA has an interval, since {self.measure} is no sum over batches")
        if (count := len(self.sums)) < 2:
            raise ValueError("an interval needs at least 2 batches, but there was 1; use a smaller batch size")
        total = torch.stack(list(self.sums)).sum(0)
        without_each = torch.stack([cka_of_sums(total - group) for group in self.sums])
        error = ((count - 1) * without_each.var(0, correction=0)).sqrt()
        half = (float(stats.t.ppf((1 + level) / 2, count - 1)) * error).to(self.matrix)
        return (self.matrix - half).clamp(-1, 1), (self.matrix + half).clamp(-1, 1)

    def to_frame(self) -> Any:
        """A pandas frame, with a row for each of a's layers and a column for each of b's."""
        import pandas

        rows, columns = pandas.Index(self.layers_a, name=self.names[0]), pandas.Index(self.layers_b, name=self.names[1])
        return pandas.DataFrame(self.matrix.numpy(force=True), rows, columns)

    def plot(self, path: str | os.PathLike[str] | None = None, *, names: Sequence[str] | None = None) -> "Figure":
        """A heat map, saved to `path` if one is given. `names` are the two models'."""
        from matplotlib.figure import Figure

        names = names or self.names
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
        if max(self.matrix.shape) <= _MOST_NUMBERED:
            for row, values in enumerate(self.matrix.tolist()):
                for column, value in enumerate(values):
                    colour = "black" if value > 0.6 else "white"
                    axes.text(column, row, f"{value:.2f}", color=colour, ha="center", va="center", fontsize=7)
        figure.colorbar(image, label=_MEASURES[self.measure])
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
    measure: str = "cka",
    k: int = 10,
    kernel: str = "rbf",
    sigma: Number | None = None,
    scale: Number = 1.0,
    inputs: OfBatch | Sequence[OfBatch | None] | None = None,
    blocks: bool = False,
    pool: Pool | None = None,
    mask: OfBatch | Sequence[OfBatch | None] | None = None,
    outliers: float | None = 3.0,
    batch_first: bool | None = None,
    within_batches: bool = False,
    progress: bool = True,
) -> ModelComparison:
    """CKA between every layer of one network and every layer of another, over a loader's batches.

    Args:
        a: A network. Both see each batch in eval mode, and come back as they were.
        b: The other, or the same one again.
        loader: Gives shuffled batches: tensors, tuples that start with one, or dicts of keywords. One of under four
            samples is passed over.
        layers_a: Names from `named_modules()`, or patterns such as `"encoder.layer.*"`. By default, every leaf.
        layers_b: The same for `b`.
        measure: `"cka"`, or `"mutual_knn"` over all the samples, whose rows it keeps.
        k: The neighbours of `"mutual_knn"`.
        kernel: Its name, as in `cka`.
        sigma: The bandwidth, with s = scale · sigma². By default sigma² is the median squared distance.
        scale: Multiplies sigma².
        inputs: Turns a batch into a tensor, a tuple of arguments or a dict of keywords, where the guess does not fit.
            It may be a pair, for a and b.
        blocks: Default to the repeated blocks, in place of every leaf.
        pool: How (samples, tokens, width) becomes rows. `"tokens"` makes each real token a row. `"mean"`, `"first"`,
            `"last"`, or a function of the tokens and the mask, make one for each sample. By default, that is the mean
            where there is a mask, and otherwise each sample is flattened.
        mask: Gives a batch's (samples, tokens) mask, true at real tokens, or None. It may be a pair. The default is the
            batch's `attention_mask` or, with torch's opposite meaning, its `src_key_padding_mask`.
        outliers: A massive token is left out of both layers of a pair, or counts as zeros where a sample is flattened.
            Its norm is over this many times the median in its sample, and lies mostly in a few coordinates that the
            samples share. None keeps every token.
        batch_first: False if the networks' own input is (tokens, samples, ...).
        within_batches: Accept batches that differ systematically, as sorted ones do, which are otherwise refused. The
            result then leaves out how they differ.
        progress: Show a bar, where standard error is a terminal or a notebook.

    Returns:
        A `ModelComparison`, with `matrix`, `interval`, `to_frame` and `plot`.

    Examples:
        >>> import torch, fastkernels as fk
        >>> model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU())
        >>> fk.compare_models(model, model, torch.randn(3, 16, 4)).matrix.shape
        torch.Size([2, 2])
    """
    require_choice("measure", measure, tuple(_MEASURES))
    meter = CKA(kernel=kernel, sigma=sigma, scale=scale, pool=pool, outliers=outliers, within_batches=within_batches)
    neighbours = NeighbourMeter(whole_number("k", k, 1), pool == "tokens") if measure == "mutual_knn" else None
    totals = neighbours or meter
    readers = [LayerReader(model, wanted, blocks, pool == "tokens") for model, wanted in ((a, layers_a), (b, layers_b))]
    sides = list(zip((a, b), _pair("inputs", inputs), _pair("mask", mask), strict=True))
    names: list[list[str]] = []
    samples = 0
    for given in counted(loader, "comparing", progress):
        batches = [read_batch(model, given, own_inputs, own_mask, batch_first) for model, own_inputs, own_mask in sides]
        if batches[0].samples != batches[1].samples:
            raise ValueError(
                f"inputs: expected the same samples for both, but got {[batch.samples for batch in batches]}"
            )
        if batches[0].samples < (1 if neighbours else LEAST_ROWS):
            continue
        found = _read_both(meter, readers, batches, copies=bool(neighbours))
        names = names or [list(line) for line in found]
        # A layer counts only if it serves in every batch.
        places = [[at for at, name in enumerate(order) if name in own] for order, own in zip(names, found, strict=True)]
        if not all(places):
            raise ValueError(f"these layers give one row per sample in some batches only: {names[places.index([])]}")
        for reader, order, own in zip(readers, names, found, strict=True):
            reader.left_out |= set(order) ^ set(own)
        if list(map(len, places)) != list(map(len, names)):
            totals.keep_layers(*places)
            names = [[order[at] for at in kept] for order, kept in zip(names, places, strict=True)]
        totals.add(*([own[name] for name in order] for order, own in zip(names, found, strict=True)))
        samples += batches[0].samples
    if not (samples if neighbours else meter.sums):
        raise ValueError("loader: expected a batch of at least 4 rows, but got none")
    if left_out := sorted(readers[0].left_out | readers[1].left_out):
        cause = "give no row for each sample, have padding that no mask fits, or take no hooks"
        warnings.warn(f"Leaving out layers that {cause}: {left_out}.", stacklevel=2)
    sums = [group.cpu() for group in meter.sums]
    matrix = neighbours.compute() if neighbours else meter.compute()
    classes = type(base_of(a)).__name__, type(base_of(b)).__name__
    return ModelComparison(matrix, names[0], names[1], samples, classes, sums, totals.tokens_left_out, measure)


def _read_both(
    meter: CKA, readers: list[LayerReader], batches: list[Batch], copies: bool
) -> list[dict[str, LayerKernels]]:
    """Unless outputs are copied, the first model runs again if the second has massive tokens that it lacks."""

    def read(side: int, partners: set[Tokens]) -> dict[str, LayerKernels]:
        return readers[side].read(batches[side], lambda *output: meter.layer(*output).settle(partners, copies))

    first = read(0, set())
    second = read(1, {features.tokens for features in first.values()})
    partners = {features.tokens for features in second.values()}
    if not all(features.serves(partners) for features in first.values()):
        again = read(0, partners)
        first = {name: features for name, features in first.items() if name in again}
        for name, features in first.items():
            features.adopt(again[name], partners)
    return [first, second]


def _pair(name: str, value: Any) -> list[Any]:
    pair = list(value) if isinstance(value, tuple | list) else [value, value]
    if len(pair) != 2 or not all(mask is None or callable(mask) for mask in pair):
        raise ValueError(f"{name}: expected a function of the batch, or a pair of them, but got {type(value).__name__}")
    return pair
