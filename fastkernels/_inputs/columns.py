"""An array, a series or a data frame as columns, each of measurements or of classes.

NumPy and narwhals, which reads pandas, Polars and Arrow alike, are imported only once such an input is given.
"""

import datetime
import numbers
import re
from typing import Any, NamedTuple

from torch import Tensor

Data = Any  # a tensor, a NumPy array, or a series or frame
_TIMES = (datetime.date, datetime.time, datetime.timedelta)
_NUMBER = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?\s*")


class Column(NamedTuple):
    name: Any
    values: Any  # a NumPy array with an item for each row. Only an array's one Column may have further dimensions
    is_classes: bool


class Table(NamedTuple):
    name: str  # of the argument
    columns: list[Column]
    is_frame: bool = False
    index: Any = None  # pandas' labels of the rows

    def rows(self, places: Any) -> "Table":
        return self._replace(columns=[column._replace(values=column.values[places]) for column in self.columns])


def is_array(value: Any) -> bool:
    """Say whether the value is an array, a series or a frame."""
    return not isinstance(value, Tensor) and (hasattr(value, "__array__") or hasattr(value, "collect_schema"))


def is_frame(value: Any) -> bool:
    return is_array(value) and (hasattr(value, "columns") or hasattr(value, "column_names"))


def read(name: str, value: Data) -> Table:
    import narwhals as nw
    import numpy as np

    found = value if isinstance(value, np.ndarray) else nw.from_native(value, allow_series=True, pass_through=True)
    if isinstance(found, nw.LazyFrame):
        raise ValueError(f"{name}: expected data, but got a lazy frame; collect it first")
    if isinstance(found, nw.Series):
        return Table(name, [_read_series(name, found, None)], False, nw.maybe_get_index(found))
    if isinstance(found, nw.DataFrame):
        if not found.columns:
            raise ValueError(f"{name}: expected at least one column, but got none")
        columns = [_read_series(name, series, series.name) for series in found.iter_columns()]
        return Table(name, columns, True, nw.maybe_get_index(found))
    array, is_category = np.atleast_1d(value), getattr(getattr(value, "dtype", None), "name", "") == "category"
    missing = np.ma.getmaskarray(array)
    if array.ndim == 2 and array.dtype.kind in "OUST":  # as a frame's values are, if some of its columns are text
        return Table(name, [_column(name, at, array[:, at], missing[:, at], False) for at in range(array.shape[1])])
    return Table(name, [_column(name, None, array, missing, is_category)])


def _read_series(name: str, series: Any, label: Any) -> Column:
    import narwhals as nw
    import numpy as np

    if series.dtype.is_temporal() or series.dtype.is_nested():
        raise ValueError(
            f"{name}: expected numbers or classes{_within(label)}, but got {series.dtype}; drop it, or convert it"
        )
    is_category = series.dtype in (nw.Categorical, nw.Enum)
    column = _column(name, label, series.to_numpy(), series.is_null().to_numpy(), is_category)
    # Here, since rows may be reordered and scaled before anything else looks at them.
    if column.values.dtype.kind == "f" and not column.is_classes and np.isinf(column.values).any():
        row = np.isinf(column.values).argmax()
        raise ValueError(f"{name}: row {row}{_within(label, 'of')} has infinity; drop that row, or fill it")
    return column


def _column(name: str, label: Any, values: Any, missing: Any, is_category: bool) -> Column:
    import numpy as np

    values = np.asarray(values)
    if values.dtype == object and not is_category:
        _require_plain_cells(name, label, values)
    if not missing.any():
        missing = (values != values) | (values.dtype == object and np.equal(values, np.array(None)))
    if missing.any():
        row = np.argwhere(missing)[0, 0]
        raise ValueError(f"{name}: row {row}{_within(label, 'of')} has a missing value; drop that row, or fill it")
    if values.dtype == object and not is_category:
        is_number = [isinstance(value, numbers.Number | np.bool_) for value in values.flat]
        if any(is_number) and not all(is_number):
            text = values.flat[is_number.index(False)]
            raise ValueError(
                f"{name}: there are numbers{_within(label)}, but also {text!r}; make them all one or the other"
            )
        if all(is_number):
            inferred = np.array(values.tolist())
            values = inferred.astype(float) if inferred.dtype == object else inferred
    if values.dtype.kind not in "fiubOUST" and not is_category:
        raise ValueError(f"{name}: expected real numbers or classes{_within(label)}, but got {values.dtype}")
    is_text = values.dtype.kind in "OUST" and not is_category
    if is_text and _are_numbers_as_text(values, in_frame=label is not None):
        raise ValueError(
            f"{name}: there are numbers held as text{_within(label)}, such as {str(values.flat[0])!r}. For "
            'measurements use .astype(float), and for classes .astype("category")'
        )
    return Column(label, values, is_category or is_text)


def _require_plain_cells(name: str, label: Any, values: Any) -> None:
    """Refuse objects that would pass for classes, though they are points in time or hold several values."""
    import numpy as np

    for kind in set(map(type, values.flat)):
        is_missing = kind.__name__ == "NaTType"
        is_time = issubclass(kind, _TIMES) or kind.__name__ in ("Period", "datetime64", "timedelta64")
        if (is_time and not is_missing) or issubclass(kind, (list, tuple, set, dict, np.ndarray, Tensor)):
            raise ValueError(
                f"{name}: expected numbers or classes{_within(label)}, but got cells of the type {kind.__name__}; "
                "drop it, or convert it"
            )


def _are_numbers_as_text(values: Any, in_frame: bool) -> bool:
    """Say whether text may be measurements. Alone, whole numbers are classes, as `y.astype(str)` means them to be."""
    import numpy as np

    texts = {str(value) for value in set(values.flat)}
    if len(texts) <= 2 or not all(map(_NUMBER.fullmatch, texts)):
        return False
    found = np.array([float(text) for text in texts])
    if (found % 1).any():
        return True
    return in_frame and not are_plainly_classes(np.array([float(value) for value in values.flat]))


def are_plainly_classes(integers: Any) -> bool:
    """Say whether integers are plainly classes.

    They are with at most two values, which either reading treats alike, or as 0…k−1 or 1…k, where at least half of them
    repeat.
    """
    import numpy as np

    values, counts = np.unique(integers, return_counts=True)
    if len(values) <= 2:
        return True
    return bool(
        values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1 and 2 * (counts > 1).sum() >= len(values)
    )


def _within(label: Any, word: str = "in") -> str:
    return "" if label is None else f" {word} the column {label!r}"


def with_rows_matched(tables: list[Table]) -> list[Table]:
    """Paired data. Rows that have pandas' labels take the order of the first that do."""
    first = next((table for table in tables if table.index is not None), None)
    return [table if first is None or table.index is None else _in_order_of(first, table) for table in tables]


def _in_order_of(first: Table, table: Table) -> Table:
    if len(table.index) != len(first.index) or table.index.equals(first.index):  # other lengths are refused later
        return table
    if not (first.index.is_unique and table.index.is_unique):
        cause = "it differs, and has labels that repeat"
    elif (absent := (places := table.index.get_indexer(first.index)) < 0).any():
        cause = f"it lacks the label {first.index[absent].tolist()[0]!r}"
    else:
        return table.rows(places)
    raise ValueError(
        f"{table.name}: expected the index of {first.name}, in any order, but {cause}. If the rows are paired by "
        "position, use .reset_index(drop=True) on both"
    )


def stacked(first: Table, second: Table) -> Table:
    """Two samples' rows, one after the other. Two frames' columns are matched by name."""
    import numpy as np

    others = second.columns
    if first.is_frame and second.is_frame:
        by_name, names = {other.name: other for other in others}, [column.name for column in first.columns]
        if lone := [column for column in (*names, *by_name) if (column in names) != (column in by_name)]:
            raise ValueError(
                f"{second.name}: expected the columns of {first.name}, but only one of them has {lone[:5]}. If they "
                "are matched by position, give them the same names"
            )
        others = [by_name[name] for name in names]
    ours, others = _one_by_one(first.columns), _one_by_one(others)
    if len(ours) != len(others):
        raise ValueError(f"{second.name}: expected the width of {first.name}, {len(ours)}, but got {len(others)}")
    columns = []
    for one, other in zip(ours, others, strict=True):
        if one.is_classes != other.is_classes:
            raise ValueError(
                f"{second.name}: one sample has classes{_within(one.name)} and the other has numbers; convert one"
            )
        if one.is_classes:
            parts = [column.values.astype(object) for column in (one, other)]
            if len({isinstance(part.flat[0], numbers.Number) for part in parts if part.size}) > 1:
                raise ValueError(
                    f"{second.name}: one sample's classes{_within(one.name)} are numbers and the other's are not, "
                    f"as {parts[0].flat[0]!r} and {parts[1].flat[0]!r} are; convert one"
                )
        else:
            parts = rounded_alike(one.values, other.values)
        columns.append(one._replace(values=np.concatenate(parts)))
    return Table(first.name, columns, first.is_frame or second.is_frame)


def rounded_alike(*samples: Any) -> list[Any]:
    """Round two samples' numbers to the narrower of their floats, so that rounding doesn't pass for a difference."""
    import numpy as np

    floats = [sample.dtype for sample in samples if sample.dtype.kind == "f"]
    if not floats or samples[0].dtype == samples[1].dtype:
        return list(samples)
    narrowest, common = min(floats, key=lambda kind: kind.itemsize), np.result_type(*samples)
    with np.errstate(over="ignore"):
        rounded = [sample.astype(narrowest) for sample in samples]
    return [
        np.where(np.isinf(narrow), sample, narrow).astype(common)
        for sample, narrow in zip(samples, rounded, strict=True)
    ]


def _one_by_one(columns: list[Column]) -> list[Column]:
    """An array's one Column, as a Column for each of its columns."""
    if columns[0].values.ndim != 2:
        return columns
    return [Column(at, values, False) for at, values in enumerate(columns[0].values.T)]
