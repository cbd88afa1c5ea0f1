"""Users' data as tensors, by one rule for what is a class and what is a measurement.

Classes are integer tensors, strings, booleans and categoricals. Integers in a frame, or in an array given as x, are
measurements. One array or series of integers as y is classes where it plainly is, and is otherwise refused.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fastkernels._inputs import columns
from fastkernels._inputs.columns import Column, Data, Table, is_array
from fastkernels._inputs.scaling import on_one_scale

MOST_ONE_HOT_ENTRIES = 1 << 27  # 1 GB in float64
_LEAST_IDENTIFIERS = 20  # rows, in which a column of classes that never repeat is taken to name them


def is_classes(value: Any) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and not value.is_complex()


def paired_tensors(
    xs: Sequence[Data],
    ys: Sequence[Data],
    standardize: Sequence[bool] = (False, False),
    names: Sequence[str] = (),
    among: Callable[[Table], tuple[Table, Any]] | None = None,
) -> list[Any]:
    """Every x and then every y, with their rows matched, on the device of any that is a tensor already.

    Each becomes rows of measurements, or integer classes. Anything unknown is left for the caller's check.
    `among` gives a larger table whose classes are to be used, and the index of this one's rows in it.
    """
    given = [*xs, *ys]
    device = next((value.device for value in given if isinstance(value, Tensor)), None)
    places = [place for place, value in enumerate(given) if is_array(value)]
    names = names or ["x"] * len(xs) + ["y"] * len(ys)
    tables = [columns.read(names[place], given[place]) for place in places]
    for place, table in zip(places, columns.with_rows_matched(tables), strict=True):
        is_y = place >= len(xs)
        whole, own = (table, ...) if among is None else among(table)
        labels = _labels(whole, is_y, is_batch=is_y and getattr(given[0], "ndim", 0) == 3)
        given[place] = (features(whole, standardize[is_y]) if labels is None else labels)[own].to(device)
    return given


def sample_tensors(x: Data, y: Data) -> tuple[Any, Any]:
    """Two samples as rows of measurements, in the same columns."""
    device = next((value.device for value in (x, y) if isinstance(value, Tensor)), None)
    if is_classes(x) and is_classes(y) and x.ndim == y.ndim == 1:
        rows = one_hot("x", torch.cat([x, y]))
        return rows[: len(x)], rows[len(x) :]
    tables = [columns.read(name, value) if is_array(value) else None for name, value in (("x", x), ("y", y))]
    if not any(table and (table.is_frame or any(column.is_classes for column in table.columns)) for table in tables):
        if tables[0] and tables[1] and len(tables[0].columns) == len(tables[1].columns) == 1:
            alike = columns.rounded_alike(tables[0].columns[0].values, tables[1].columns[0].values)
            tables = [Table(name, [Column(None, values, False)]) for name, values in zip("xy", alike, strict=True)]
        x, y = (
            value if table is None else features(table).to(device) for value, table in zip((x, y), tables, strict=True)
        )
        return x, y
    first, second = (table or as_table(name, value) for table, name, value in zip(tables, "xy", (x, y), strict=True))
    if any(isinstance(value, Tensor) for value in (x, y)):
        columns.stacked(first, second)  # for its checks. The tensor stays as it is, with any gradient
        x, y = (
            value if table is None else features(table).to(device) for value, table in zip((x, y), tables, strict=True)
        )
        return x, y
    rows, count = features(columns.stacked(first, second)).to(device), len(first.columns[0].values)
    return rows[:count], rows[count:]


def as_table(name: str, value: Data) -> Table:
    return columns.read(name, value.double().numpy(force=True) if isinstance(value, Tensor) else value)


def one_hot(name: str, labels: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The rows that classes stand for."""
    classes, numbers = labels.unique(return_inverse=True)
    if labels.numel() * len(classes) > MOST_ONE_HOT_ENTRIES:
        raise ValueError(
            f"{name}: {len(classes):,} classes in {labels.numel():,} rows are too many for one-hot rows. Drop it if it "
            "names the rows, or give it as y"
        )
    return functional.one_hot(numbers, max(1, len(classes))).to(dtype)


def feature_blocks(table: Table, standardize: bool = False, keeps_far_cells: bool = False) -> list[Tensor]:
    """Return each column as (n, width): one number, or one-hot rows.

    A frame's may be scaled to a total variance of one, as `on_one_scale` does.
    """
    import numpy as np

    kinds = [column.values.dtype for column in table.columns if not column.is_classes]
    size = max((min(8, kind.itemsize) if kind.kind == "f" else 8 for kind in kinds), default=8)
    dtype, blocks = {2: torch.float16, 4: torch.float32, 8: torch.float64}[size], []
    for column in table.columns:
        if column.is_classes:
            where = table.name if column.name is None else f"{table.name}'s column {column.name!r}"
            block = one_hot(where, class_numbers(column), dtype)
            if len(block) == block.shape[-1] >= _LEAST_IDENTIFIERS:
                raise ValueError(f"{where}: it is read as classes, but none repeats. Drop it if it names the rows")
        else:
            block = torch.from_numpy(np.array(column.values, f"f{size}", order="C"))
        block = block[:, None] if block.ndim == 1 else block
        if standardize and table.is_frame:
            block = _with_unit_variance(block) if column.is_classes else on_one_scale(block, keeps_far_cells)
        blocks.append(block)
    return blocks


def features(table: Table, standardize: bool = False, keeps_far_cells: bool = False) -> Tensor:
    blocks = feature_blocks(table, standardize, keeps_far_cells)
    return blocks[0] if len(blocks) == 1 else torch.cat(blocks, 1)


def _with_unit_variance(block: Tensor) -> Tensor:
    """Return the rows with a mean of zero and, unless its rows are all equal, a total variance of one."""
    if len(block) < 2:
        return block
    deviations = block.double() - block[:1].double()
    deviations -= deviations.mean(0)
    spread = (deviations.square().sum() / (len(block) - 1)).sqrt()
    return (deviations / torch.where(spread > 0, spread, 1)).to(torch.promote_types(block.dtype, torch.float32))


def _labels(table: Table, is_y: bool, is_batch: bool) -> Tensor | None:
    """The classes, if that is what the whole table is. With `is_batch`, they may be (batch, n)."""
    column, *others = table.columns
    values = column.values
    if others or table.is_frame:
        return None
    is_single = values.ndim == 1 or (values.ndim == 2 and (is_batch or values.shape[1] == 1))
    if not (column.is_classes or (is_single and values.dtype.kind in ("biu" if is_y else "b"))):
        return None
    if not column.is_classes and not columns.are_plainly_classes(values):
        raise ValueError(
            f"y: its integers, from {values.min()} to {values.max()}, may be measurements or classes. "
            "For measurements use y.astype(float), and for classes y.astype(str), a categorical or an integer tensor"
        )
    return class_numbers(column) if is_batch else class_numbers(column).flatten()


def class_numbers(column: Column) -> Tensor:
    """Return each row's class, as a number."""
    if column.values.dtype.kind in "biu":
        return torch.from_numpy(column.values.astype("int64"))
    numbers: dict[Any, int] = {}
    found = [numbers.setdefault(value, len(numbers)) for value in column.values.flat]
    return torch.tensor(found, dtype=torch.int64, device="cpu").view(column.values.shape)
